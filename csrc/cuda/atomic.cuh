/* Atomic additions and maxima that return nothing (PTX `red`). In a kernel that has a fence
 * anywhere, as so_record_fault does, atomicAdd compiles to the returning instruction, which is a
 * third slower. */
#ifndef SO_CUDA_ATOMIC_CUH
#define SO_CUDA_ATOMIC_CUH

#include "cuda/rows.cuh"

/* Integers are added in their own width, which wraps to the same result. */
template <typename Number>
using so_sum_type = std::conditional_t<
    std::is_floating_point_v<typename Number::accumulator>, typename Number::accumulator,
    std::conditional_t<sizeof(typename Number::stored) == 4, unsigned, unsigned long long>>;

#define SO_ADD(T, suffix, constraint)                                                              \
    static __device__ __forceinline__ void so_add(T *to, T value) {                                \
        asm volatile("red.global.add." suffix " [%0], %1;" ::"l"(to), constraint(value));          \
    }
SO_ADD(float, "f32", "f")
SO_ADD(double, "f64", "d")
SO_ADD(unsigned, "u32", "r")
SO_ADD(unsigned long long, "u64", "l")
#undef SO_ADD

static __device__ __forceinline__ void so_raise(unsigned *to, unsigned value) {
    asm volatile("red.global.max.u32 [%0], %1;" ::"l"(to), "r"(value));
}

static __device__ __forceinline__ void so_raise(unsigned long long *to, unsigned long long value) {
    asm volatile("red.global.max.u64 [%0], %1;" ::"l"(to), "l"(value));
}

template <typename T, int V>
static __device__ __forceinline__ void so_add(T *to, so_pack<T, V> pack) {
#pragma unroll
    for (int at = 0; at < V; ++at)
        so_add(to + at, pack.at[at]);
}

#if __CUDA_ARCH__ >= 900
static __device__ __forceinline__ void so_add(float *to, so_pack<float, 4> pack) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(pack.at[0]),
                 "f"(pack.at[1]), "f"(pack.at[2]), "f"(pack.at[3]));
}
#endif

#endif
