/* Reading and searching an index with few round trips to memory. */
#ifndef SO_CUDA_INDEX_CUH
#define SO_CUDA_INDEX_CUH

#include "cuda/cuda.cuh"

/* so_get for N places, with all the loads in flight together. They are streaming loads, so that the
 * index does not evict rows from the cache. */
template <int N>
static __device__ __forceinline__ void so_get_many(int64_t (&values)[N], so_ids ids,
                                                   const int32_t (&places)[N]) {
    if (!ids.data) {
#pragma unroll
        for (int at = 0; at < N; ++at)
            values[at] = places[at];
    } else if (ids.is_int64) {
#pragma unroll
        for (int at = 0; at < N; ++at)
            values[at] = __ldcs((const int64_t *)ids.data + places[at] * ids.stride);
    } else {
#pragma unroll
        for (int at = 0; at < N; ++at)
            values[at] = __ldcs((const int32_t *)ids.data + places[at] * ids.stride);
    }
}

/* Part of a sorted vector. */
struct so_window {
    so_ids sorted;
    int64_t low, high;
};

/* Narrows a sorted vector to the part in which so_search would find the values from `least` to
 * `most`. The whole block calls this. Each round probes SO_BLOCK places, which replaces eight
 * bisections. */
static __device__ __forceinline__ so_window so_narrow_search(so_ids sorted, int64_t length,
                                                             int64_t least, int64_t most) {
    so_window window = {sorted, 0, length};
    for (int round = 0; round < 2 && window.high - window.low > SO_BLOCK; ++round) {
        const int64_t step = so_ceil_div(window.high - window.low, SO_BLOCK);
        const int64_t place = window.low + (threadIdx.x + 1) * step - 1;
        const int64_t probe = place < window.high ? so_get(sorted, place) : -1;
        const int below_least = __syncthreads_count(so_within(probe, least));
        const int below_most = __syncthreads_count(so_within(probe, most));
        window.high = so_min(window.high, window.low + (below_most + 1) * step - 1);
        window.low += below_least * step;
    }
    return window;
}

static __device__ __forceinline__ int64_t so_find(so_window window, int64_t value) {
    return so_search(window.sorted, window.low, window.high, value);
}

/* The window of the offsets that so_group_at needs for places from `first` to `last`. */
static __device__ __forceinline__ so_window so_offsets_near(const so_entries &runs, int64_t first,
                                                            int64_t last) {
    return so_narrow_search(so_ids_at(runs.offsets, false), runs.size + 1, first + 1, last + 1);
}

static __device__ __forceinline__ int64_t so_group_at(so_window offsets, int64_t place,
                                                      int64_t size) {
    return so_safe_group(so_find(offsets, place + 1) - 1, size);
}

#endif
