/* The distinct ids of a batch of bags. A scan numbers the runs of the sorted ids. */
#include <cub/device/device_scan.cuh>

#include "cuda/cub.cuh"

/* ---- Kernels ---- */

static __global__ void copy_bag_ids(const __grid_constant__ so_bag_ids_job job,
                                    so_fault_recorder recorder) {
    const int64_t first = so_bag_offset(&job, 0), last = so_bag_offset(&job, job.bags);
    if (so_thread() < job.ids.length)
        so_record_fault(recorder, so_copy_bag_id(&job, so_thread(), first, last));
}

struct changes_id {
    so_entries runs;
    __device__ int32_t operator()(int64_t place) const {
        return so_changes_id(&runs, place);
    }
};

/* The scan has left the count of earlier runs in `numbers`. */
static __global__ void record_distinct(const __grid_constant__ so_distinct_job job) {
    if (so_thread() < job.runs.length)
        so_record_distinct(&job, so_thread(), job.distinct.numbers[so_thread()]);
}

/* ---- Launchers ---- */

scatterops_status so_cuda_copy_bag_ids(so_call *call, const so_bag_ids_job *job) {
    return so_launch(call, copy_bag_ids, so_blocks(job->ids.length, SO_BLOCK), SO_BLOCK, *job,
                     so_fault_recorder_of(call));
}

scatterops_status so_cuda_number_runs(so_call *call, const so_distinct_job *job) {
    const int64_t length = job->runs.length;
    if (length == 0)
        return so_clear(call, job->distinct.count, sizeof *job->distinct.count);
    SO_TRY(so_run_cub(call, [&](void *scratch, size_t &bytes) {
        return cub::DeviceScan::InclusiveSum(scratch, bytes, so_values_of(changes_id{job->runs}),
                                             job->distinct.numbers, (uint32_t)length,
                                             so_stream(call));
    }));
    return so_launch(call, record_distinct, so_blocks(length, SO_BLOCK), SO_BLOCK, *job);
}
