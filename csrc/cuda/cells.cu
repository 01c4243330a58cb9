/* Points to cells. */
#include "cuda/cuda.cuh"

static __global__ void locate(const __grid_constant__ so_locate_job job) {
    if (so_thread() < job.out.rows)
        so_locate_point(&job, so_thread());
}

scatterops_status so_cuda_locate_points(so_call *call, const so_locate_job *job) {
    return so_launch(call, locate, so_blocks(job->out.rows, SO_BLOCK), SO_BLOCK, *job);
}
