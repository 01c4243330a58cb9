/* Rows as kernels see them. A "pack" is a few adjacent elements that are loaded and stored
 * together, and a "vector" is a pack of 16 bytes. A "team" is the threads that share one row, and a
 * "lane" is a thread's position in its team. */
#ifndef SO_CUDA_ROWS_CUH
#define SO_CUDA_ROWS_CUH

#include <type_traits>

#include "common/reducers.h"
#include "common/types.h"
#include "cuda/cuda.cuh"

enum { SO_VECTOR_BYTES = 16 };

/* clang-format off */
template <int BYTES> struct so_word;
template <> struct so_word<1> { typedef uint8_t type; };
template <> struct so_word<2> { typedef uint16_t type; };
template <> struct so_word<4> { typedef uint32_t type; };
template <> struct so_word<8> { typedef uint2 type; };
template <> struct so_word<16> { typedef uint4 type; };
/* clang-format on */

template <typename T, int V>
struct alignas(sizeof(T) * V < SO_VECTOR_BYTES ? sizeof(T) * V : SO_VECTOR_BYTES) so_pack {
    T at[V];
};

/* SO_READ_ONCE uses streaming loads, which are evicted from the cache first. */
enum so_reuse { SO_READ_AGAIN, SO_READ_ONCE };

/* Loads from memory that the kernel does not write. */
template <typename Pack, so_reuse REUSE = SO_READ_AGAIN>
static __device__ __forceinline__ Pack so_load(const char *address) {
    typedef typename so_word<alignof(Pack)>::type word;
    word words[sizeof(Pack) / sizeof(word)];
#pragma unroll
    for (int at = 0; at < SO_COUNT(words); ++at)
        words[at] = REUSE == SO_READ_ONCE ? __ldcs((const word *)address + at)
                                          : __ldg((const word *)address + at);
    Pack pack;
    memcpy(&pack, words, sizeof pack);
    return pack;
}

/* A streaming store, so that results do not evict the source from the cache. */
template <typename Pack>
static __device__ __forceinline__ void so_store(char *address, Pack pack) {
    typedef typename so_word<alignof(Pack)>::type word;
    word words[sizeof(Pack) / sizeof(word)];
    memcpy(words, &pack, sizeof pack);
#pragma unroll
    for (int at = 0; at < SO_COUNT(words); ++at)
        __stcs((word *)address + at, words[at]);
}

/* One struct for each number type. */
#define SO_NUMBER(NAME, name, T, A, widen_value, narrow_value)                                     \
    struct so_##name {                                                                             \
        typedef T stored;                                                                          \
        typedef A accumulator;                                                                     \
        static constexpr int vector = SO_VECTOR_BYTES / sizeof(T);                                 \
        static constexpr bool is_half = sizeof(T) < sizeof(float);                                 \
        static __device__ A widen(T value) {                                                       \
            return widen_value(value);                                                             \
        }                                                                                          \
        static __device__ T narrow(A value) {                                                      \
            return (T)narrow_value(value);                                                         \
        }                                                                                          \
        static __device__ A mean(A sum, int64_t count) {                                           \
            return so_mean_##A(sum, count);                                                        \
        }                                                                                          \
        static __device__ A scalar(const scatterops_scalar &value) {                               \
            return SO_SCALAR(A, value);                                                            \
        }                                                                                          \
    };
SO_NUMBERS(SO_NUMBER)
#undef SO_NUMBER

template <typename Number, int V>
using so_stored = so_pack<typename Number::stored, V>;
template <typename Number, int V>
using so_values = so_pack<typename Number::accumulator, V>;

template <typename Number, int V>
static __device__ __forceinline__ so_values<Number, V>
so_scale(so_stored<Number, V> stored, typename Number::accumulator alpha) {
    so_values<Number, V> values;
#pragma unroll
    for (int at = 0; at < V; ++at)
        values.at[at] = alpha * Number::widen(stored.at[at]);
    return values;
}

template <typename Number, int V>
static __device__ __forceinline__ so_stored<Number, V> so_narrow(so_values<Number, V> values) {
    so_stored<Number, V> stored;
#pragma unroll
    for (int at = 0; at < V; ++at)
        stored.at[at] = Number::narrow(values.at[at]);
    return stored;
}

template <typename T, int V>
static __device__ __forceinline__ so_pack<T, V> so_repeated(T value) {
    so_pack<T, V> pack;
#pragma unroll
    for (int at = 0; at < V; ++at)
        pack.at[at] = value;
    return pack;
}

/* Read and write an output. If `widens` is set, it is float32 although Number is a half type. */

template <typename Number, int V>
static __device__ __forceinline__ so_values<Number, V> so_read_out(const char *address,
                                                                   bool widens) {
    if (Number::is_half && widens)
        return *(const so_values<Number, V> *)address;
    return so_scale<Number, V>(*(const so_stored<Number, V> *)address, 1);
}

template <typename Number, int V>
static __device__ __forceinline__ void so_write_out(char *address, so_values<Number, V> values,
                                                    bool widens) {
    if (Number::is_half && widens)
        return so_store(address, values);
    so_store(address, so_narrow<Number, V>(values));
}

/* An array with strides in bytes, whose inner dimension counts packs. */
struct so_rows {
    char *data;
    int64_t outer_stride, row_stride, pack_stride;
};

static inline so_rows so_rows_of(const scatterops_array &array, int64_t elements_per_pack) {
    const int64_t bytes = so_element_bytes(array.dtype);
    return {(char *)array.data, array.outer_stride * bytes, array.row_stride * bytes,
            array.inner_stride * elements_per_pack * bytes};
}

static __device__ __forceinline__ char *so_address(const so_rows &rows, int64_t outer, int64_t row,
                                                   int64_t pack) {
    return rows.data + outer * rows.outer_stride + row * rows.row_stride + pack * rows.pack_stride;
}

/* Whether an array can be accessed in aligned packs of `elements`. An absent array can. */
static inline bool so_can_vectorize(const scatterops_array &array, int64_t elements) {
    const so_rows rows = so_rows_of(array, elements);
    const int64_t alignment = so_min(elements * so_element_bytes(array.dtype), SO_VECTOR_BYTES);
    return !array.data || elements == 1 ||
           (array.inner_stride == 1 && array.inner % elements == 0 &&
            ((int64_t)rows.data | rows.outer_stride | rows.row_stride) % alignment == 0);
}

/* The least power of two that is `count` or more, but at most `most`. */
static inline int so_power_of_two_lanes(int64_t count, int most) {
    int lanes = 1;
    while (lanes < count && lanes < most)
        lanes *= 2;
    return lanes;
}

/* The sum over each team of `lanes` threads, a power of two. The whole warp calls this. */
template <typename A>
static __device__ __forceinline__ A so_sum_of_lanes(A value, int lanes) {
    for (int distance = lanes / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(UINT32_MAX, value, distance);
    return value;
}

/* The fewest threads that cover `columns` in as few steps as `most` threads would. */
static inline int so_lanes(int64_t columns, int most) {
    return columns > 0 ? (int)so_ceil_div(columns, so_ceil_div(columns, most)) : 1;
}

#endif
