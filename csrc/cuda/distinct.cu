/* The distinct ids of a batch of bags. A scan numbers the runs of the sorted ids. */
#include <cub/device/device_scan.cuh>

#include "cuda/cub.cuh"

/* ---- Kernels ---- */

static __global__ void copy_bag_ids(const __grid_constant__ so_bag_ids_job job,
                                    so_fault_recorder recorder) {
    if (so_thread() < job.ids.length)
        so_record_fault(recorder, so_copy_bag_id(&job, so_thread()));
}

struct follows_a_run {
    so_entries runs;
    __device__ int32_t operator()(int64_t place) const {
        return so_follows_a_run(&runs, place);
    }
};

/* Each thread takes the place and the group of its number. The scan has left each place's run in
 * `groups.group`. That changes only at places that are in no group, which no other thread reads. */
static __global__ void record_distinct(const __grid_constant__ so_distinct_job job) {
    const so_entries &runs = job.runs;
    int32_t *sorted_numbers = (int32_t *)job.groups.group.data;
    int64_t end = runs.length;
    if (end > 0 && so_get(runs.group, end - 1) < 0)
        end = so_find(so_narrow_search(runs.group, runs.length, runs.size, runs.size), runs.size);
    const int64_t at = so_thread(), count = end ? sorted_numbers[end - 1] + 1 : 0;
    if (at < runs.length)
        so_record_distinct(&job, at, sorted_numbers[at]);
    if (at >= end && at < runs.length)
        sorted_numbers[at] = -1;
    if (at >= count && at <= job.groups.size)
        so_record_unused(&job, at, end);
    if (at == 0)
        *job.count = count;
}

/* ---- Launchers ---- */

scatterops_status so_cuda_copy_bag_ids(so_call *call, const so_bag_ids_job *job) {
    return so_launch(call, copy_bag_ids, so_blocks(job->ids.length, SO_BLOCK), SO_BLOCK, *job,
                     so_fault_recorder_of(call));
}

scatterops_status so_cuda_number_runs(so_call *call, const so_distinct_job *job) {
    const int64_t length = job->runs.length;
    if (length > 0)
        SO_TRY(so_run_cub(call, [&](void *scratch, size_t &bytes) {
            return cub::DeviceScan::InclusiveSum(
                scratch, bytes, so_values_of(follows_a_run{job->runs}),
                (int32_t *)job->groups.group.data, (uint32_t)length, so_stream(call));
        }));
    return so_launch(call, record_distinct,
                     so_blocks(so_max(length, job->groups.size + 1), SO_BLOCK), SO_BLOCK, *job);
}
