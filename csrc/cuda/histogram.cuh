/* What the two ways to count a histogram share: histogram.cu and bucket_histogram.cu. */
#ifndef SO_CUDA_HISTOGRAM_CUH
#define SO_CUDA_HISTOGRAM_CUH

#include "cuda/atomic.cuh"

struct so_bin_plan {
    so_bin_job job;
    so_extremes *found; /* null unless the range is to be found */
    int slot_bits;      /* log2 of the slots in the cache of frequent bins */
    so_fault_recorder recorder;
};

static __device__ __forceinline__ void so_add_to_bin(const so_bin_plan &plan, uint32_t bin,
                                                     uint32_t count) {
    if (count)
        so_add((unsigned long long *)plan.job.counts + bin, (unsigned long long)count);
}

bool so_counts_by_buckets(const so_bin_job *job);

/* Adds to the counts, which have been cleared. The edges have been written. */
scatterops_status so_count_by_buckets(so_call *call, const so_bin_plan &plan);

#endif
