/* Points to cells, and cells to places. */
#include "cuda/cuda.cuh"

static __global__ void locate(const __grid_constant__ so_locate_job job) {
    if (so_thread() < job.out.rows)
        so_locate(&job, so_thread());
}

static __global__ void ravel(const __grid_constant__ so_ravel_job job, so_recorder recorder) {
    if (so_thread() >= job.coords.rows)
        return;
    const so_finding finding = so_ravel(&job, so_thread());
    so_set(job.out, so_thread(), so_record(recorder, finding) ? -1 : finding.value);
}

scatterops_status so_cuda_locate(so_call *call, const so_locate_job *job) {
    return so_launch(call, locate, so_blocks(job->out.rows, SO_BLOCK), SO_BLOCK, *job);
}

scatterops_status so_cuda_ravel(so_call *call, const so_ravel_job *job) {
    return so_launch(call, ravel, so_blocks(job->coords.rows, SO_BLOCK), SO_BLOCK, *job,
                     so_recorder_of(call));
}
