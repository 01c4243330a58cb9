/* Hands a reduction without a sort to its algorithm. */
#include "cuda/cuda.cuh"

scatterops_status so_cuda_reduce_unsorted(so_call *call, const so_unsorted_reduce_job *job) {
    if (job->reduce != SCATTEROPS_SUM)
        return so_cuda_select(call, job);
    return job->by_buckets ? so_cuda_sum_by_buckets(call, job) : so_cuda_sum_by_atomics(call, job);
}
