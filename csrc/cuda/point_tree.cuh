/* What the kernels on a point tree share: its types, distances, and reductions over a warp. */
#ifndef SO_CUDA_POINT_TREE_CUH
#define SO_CUDA_POINT_TREE_CUH

#include <type_traits>

#include "cuda/cuda.cuh"

static_assert((int)SO_FANOUT == SO_WARP, "each lane takes one child");

template <typename T>
using so_leaf = std::conditional_t<std::is_same_v<T, float>, so_leaf_float, so_leaf_double>;
template <typename T>
using so_node = std::conditional_t<std::is_same_v<T, float>, so_node_float, so_node_double>;

static __device__ __forceinline__ int so_lane() {
    return threadIdx.x % SO_WARP;
}

template <typename T>
static __device__ __forceinline__ T so_warp_min(T value) {
#if __CUDA_ARCH__ >= 800
    if constexpr (std::is_integral_v<T> && sizeof(T) == 4)
        value = __reduce_min_sync(UINT32_MAX, value);
    else
#endif
        for (int step = SO_WARP / 2; step > 0; step /= 2)
            value = min(value, __shfl_xor_sync(UINT32_MAX, value, step));
    return value;
}

/* A squared distance as an integer of the same order. */
static __device__ __forceinline__ int32_t so_ordered(float square) {
    return __float_as_int(square);
}
static __device__ __forceinline__ long long so_ordered(double square) {
    return __double_as_longlong(square);
}

template <typename T>
struct so_box {
    T low[3], high[3];
    uint32_t lowest;

    static __device__ __forceinline__ so_box empty() {
        return {{INFINITY, INFINITY, INFINITY}, {-INFINITY, -INFINITY, -INFINITY}, INT32_MAX};
    }

    /* The box of the child at position `child` below the nodes of `height`; at 0, that of a point.
     */
    static __device__ __forceinline__ so_box of(const so_point_tree &tree, int height,
                                                uint32_t child) {
        const uint32_t parent = child / SO_FANOUT, lane = child % SO_FANOUT;
        const so_leaf<T> &leaf = ((const so_leaf<T> *)tree.levels[0])[parent];
        const so_node<T> &node = ((const so_node<T> *)tree.levels[height])[parent];
        so_box box;
#pragma unroll
        for (int axis = 0; axis < 3; ++axis) {
            box.low[axis] = height ? node.low[axis][lane] : leaf.at[axis][lane];
            box.high[axis] = height ? node.high[axis][lane] : box.low[axis];
        }
        box.lowest = height ? node.lowest[lane] : leaf.numbers[lane];
        return box;
    }

    __device__ __forceinline__ T squared_diagonal() const {
        const T x = high[0] - low[0], y = high[1] - low[1], z = high[2] - low[2];
        return x * x + y * y + z * z;
    }

    /* A point that is not finite adds nothing. */
    __device__ __forceinline__ void add(const so_box &other) {
#pragma unroll
        for (int axis = 0; axis < 3; ++axis) {
            low[axis] = fmin(low[axis], other.low[axis]);
            high[axis] = fmax(high[axis], other.high[axis]);
        }
        lowest = min(lowest, other.lowest);
    }
};

/* What is measured from: a query and, if PERIODIC, the offset of one image. */
template <typename T, bool PERIODIC = false>
struct so_probe {
    T at[3], offset[3];

    __device__ __forceinline__ T along(int axis, T coordinate) const {
        return PERIODIC ? coordinate - at[axis] + offset[axis] : coordinate - at[axis];
    }

    __device__ __forceinline__ T square_to(const T (&point)[3]) const {
        const T x = along(0, point[0]), y = along(1, point[1]), z = along(2, point[2]);
        return x * x + y * y + z * z;
    }

    __device__ __forceinline__ T square_to(const so_box<T> &box) const {
        T gaps[3];
#pragma unroll
        for (int axis = 0; axis < 3; ++axis)
            gaps[axis] = fmax(fmax(along(axis, box.low[axis]), -along(axis, box.high[axis])), (T)0);
        return gaps[0] * gaps[0] + gaps[1] * gaps[1] + gaps[2] * gaps[2];
    }
};

/* As so_coordinate, but it spares float32 the way through float64. */
template <typename T>
static __device__ __forceinline__ T so_coordinate_as(const scatterops_array &rows, int64_t row,
                                                     int64_t axis) {
    const int64_t at = row * rows.row_stride + axis * rows.inner_stride;
    if (std::is_same_v<T, double> || rows.dtype == SCATTEROPS_FLOAT32)
        return ((const T *)rows.data)[at];
    const uint16_t bits = ((const uint16_t *)rows.data)[at];
    return rows.dtype == SCATTEROPS_FLOAT16 ? so_from_float16(bits) : so_from_bfloat16(bits);
}

#endif
