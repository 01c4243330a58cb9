/* What the kernels of a neighbor search share: neighbors.cu and leaf_search.cu. */
#ifndef SO_CUDA_SEARCH_CUH
#define SO_CUDA_SEARCH_CUH

#include "cuda/point_tree.cuh"

/* Whether the child at position `child` below the nodes of `height` has a place of the range. */
static __device__ __forceinline__ bool so_holds_some_of(so_range range, int height,
                                                        uint32_t child) {
    const uint32_t first = range.start >> SO_FANOUT_BITS * height;
    return child - first <= ((range.end - 1) >> SO_FANOUT_BITS * height) - first;
}

/* See SO_CROWDED_QUERY. */
static __device__ __forceinline__ bool so_has_too_many_pairs(const so_search_job &job) {
    return *(volatile int64_t *)job.tree.crowded_sum > SCATTEROPS_MAX_LENGTH;
}

static __device__ __forceinline__ void so_write_count(const so_search_job &job, int32_t query,
                                                      int64_t count) {
    job.offsets[query] = count;
    if (count >= SO_CROWDED_QUERY)
        atomicAdd((unsigned long long *)job.tree.crowded_sum, count);
}

/* What the grid writes besides its queries' counts or pairs. */
template <bool LISTS>
static __device__ __forceinline__ void so_finish_result(const so_search_job &job,
                                                        so_fault_recorder recorder) {
    const int64_t thread = (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (!LISTS) {
        if (thread == 0)
            job.offsets[job.tree.queries.rows.rows] = 0;
        return;
    }
    if (thread == 0)
        so_record_fault(recorder, so_check_capacity(&job));
#pragma unroll 1
    for (int64_t pair = so_min(so_pair_count(&job), job.capacity) + thread; pair < job.capacity;
         pair += (int64_t)gridDim.x * blockDim.x)
        so_write_padding(&job, pair);
}

static inline scatterops_status so_launch_search(so_call *call,
                                                 void (*kernel)(so_search_job, so_fault_recorder),
                                                 unsigned threads, int queries_in_block,
                                                 const so_search_job *job) {
    const int64_t for_queries = so_blocks(job->tree.queries.rows.rows, queries_in_block);
    const int64_t for_padding = job->capacity / SO_SEARCH_PADDING + 1;
    return so_launch(call, kernel, (unsigned)so_max(for_queries, for_padding), threads, *job,
                     so_fault_recorder_of(call));
}

scatterops_status so_search_by_leaves(so_call *call, const so_search_job *job, bool lists);

#endif
