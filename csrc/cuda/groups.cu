/* Checks and copies sorted ids and offsets, and converts each to the other. */
#include <cub/block/block_scan.cuh>
#include <cub/device/device_scan.cuh>

#include "cuda/cub.cuh"

/* ---- Kernels ---- */

static __global__ void find_offsets(so_entries runs) {
    const int64_t first = (int64_t)blockIdx.x * SO_BLOCK;
    const so_window ids = so_narrow_search(runs.group, runs.length, first, first + SO_BLOCK - 1);
    const int64_t group = first + threadIdx.x;
    if (group <= runs.size)
        runs.offsets[group] = (int32_t)so_find(ids, group);
}

static __global__ void count_runs(so_entries runs, int32_t *counts) {
    const int64_t first = (int64_t)blockIdx.x * SO_BLOCK, group = first + threadIdx.x;
    if (runs.offsets) {
        if (group < runs.size)
            counts[group] = runs.offsets[group + 1] - runs.offsets[group];
        return;
    }
    const so_window ids = so_narrow_search(runs.group, runs.length, first, first + SO_BLOCK);
    if (group < runs.size)
        counts[group] = (int32_t)(so_find(ids, group + 1) - so_find(ids, group));
}

static __global__ void expand_offsets(so_entries runs) {
    const int64_t first = (int64_t)blockIdx.x * SO_BLOCK * SO_EXPAND_ITEMS;
    const int64_t last = so_min(first + SO_BLOCK * SO_EXPAND_ITEMS, runs.length);
    const so_window offsets = so_offsets_near(runs, first, last - 1);
    for (int64_t place = first + threadIdx.x; place < last; place += SO_BLOCK)
        so_set(runs.group, place, so_group_at(offsets, place, runs.size));
}

/* A running maximum runs after each of these two kernels, so the copy is sorted even if the input
 * is not. */

static __global__ void copy_sorted(so_entries runs, so_ids ids, so_fault_recorder recorder) {
    const int64_t place = so_thread();
    if (place >= runs.length)
        return;
    const so_index_error error = so_check_sorted_id(ids, place, runs.size);
    so_set(runs.group, place, so_record_fault(recorder, error) ? -1 : error.value);
}

static __device__ uint32_t clamped_offset(const so_entries &runs, so_offsets offsets, int64_t group,
                                          so_fault_recorder recorder) {
    const so_index_error error = so_check_offset(offsets, group, &runs);
    so_record_fault(recorder, error);
    return (uint32_t)so_max(0, so_min(error.value, runs.length));
}

static __global__ void copy_offsets(so_entries runs, so_offsets offsets,
                                    so_fault_recorder recorder) {
    if (so_thread() <= runs.size)
        runs.offsets[so_thread()] = (int32_t)clamped_offset(runs, offsets, so_thread(), recorder);
}

struct larger {
    __device__ uint32_t operator()(uint32_t a, uint32_t b) const {
        return max(a, b);
    }
};

/* One block copies a few offsets and takes their running maximum, which saves two launches. */
static __global__ void __launch_bounds__(SO_OFFSET_THREADS)
    copy_few_offsets(so_entries runs, so_offsets offsets, so_fault_recorder recorder) {
    typedef cub::BlockScan<uint32_t, SO_OFFSET_THREADS, cub::BLOCK_SCAN_WARP_SCANS> scan;
    __shared__ scan::TempStorage storage;
    __shared__ uint32_t copies[SO_OFFSET_THREADS][SO_OFFSET_ITEMS];
    uint32_t *in_order = copies[0];
#pragma unroll 4
    for (int group = threadIdx.x; group < SO_OFFSET_THREADS * SO_OFFSET_ITEMS;
         group += SO_OFFSET_THREADS)
        in_order[group] = group <= runs.size ? clamped_offset(runs, offsets, group, recorder) : 0;
    __syncthreads();
    scan(storage).InclusiveScan(copies[threadIdx.x], copies[threadIdx.x], larger());
    __syncthreads();
    for (int group = threadIdx.x; group <= runs.size; group += SO_OFFSET_THREADS)
        runs.offsets[group] = (int32_t)in_order[group];
}

/* ---- Launchers ---- */

/* Compares as unsigned numbers, among which -1 is the largest. */
static scatterops_status take_running_maximum(so_call *call, void *values, int64_t count) {
    if (count == 0)
        return SCATTEROPS_OK;
    return so_run_cub(call, [&](void *scratch, size_t &bytes) {
        return cub::DeviceScan::InclusiveScan(scratch, bytes, (uint32_t *)values,
                                              (uint32_t *)values, larger(), (uint32_t)count,
                                              so_stream(call));
    });
}

scatterops_status so_cuda_copy_sorted(so_call *call, const so_entries *runs, so_ids ids) {
    SO_TRY(so_launch(call, copy_sorted, so_blocks(runs->length, SO_BLOCK), SO_BLOCK, *runs, ids,
                     so_fault_recorder_of(call)));
    return take_running_maximum(call, runs->group.data, runs->length);
}

scatterops_status so_cuda_copy_offsets(so_call *call, const so_entries *runs, so_offsets offsets) {
    const bool is_given = offsets.given.data;
    if (is_given && runs->size < SO_OFFSET_THREADS * SO_OFFSET_ITEMS)
        return so_launch(call, copy_few_offsets, 1, SO_OFFSET_THREADS, *runs, offsets,
                         so_fault_recorder_of(call));
    SO_TRY(so_launch(call, copy_offsets, so_blocks(runs->size + 1, SO_BLOCK), SO_BLOCK, *runs,
                     offsets, so_fault_recorder_of(call)));
    return is_given ? take_running_maximum(call, runs->offsets, runs->size + 1) : SCATTEROPS_OK;
}

scatterops_status so_cuda_find_offsets(so_call *call, const so_entries *runs) {
    return so_launch(call, find_offsets, so_blocks(runs->size + 1, SO_BLOCK), SO_BLOCK, *runs);
}

scatterops_status so_cuda_count_runs(so_call *call, const so_entries *runs, int32_t *counts) {
    return so_launch(call, count_runs, so_blocks(runs->size, SO_BLOCK), SO_BLOCK, *runs, counts);
}

scatterops_status so_cuda_expand_offsets(so_call *call, const so_entries *runs) {
    return so_launch(call, expand_offsets, so_blocks(runs->length, SO_BLOCK * SO_EXPAND_ITEMS),
                     SO_BLOCK, *runs);
}
