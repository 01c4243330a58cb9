/* Grouping: a radix sort on only the bits that ids use, checked copies, and offsets. */
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "cuda/index.cuh"

/* ---- Kernels ---- */

/* Copies the ids, with -1 for a bad one, and numbers them. */
static __global__ void prepare_sort(so_entries to, so_ids ids, so_recorder recorder) {
    const int64_t first = (int64_t)blockIdx.x * SO_BLOCK * SO_SORT_BATCH + threadIdx.x;
    int32_t places[SO_SORT_BATCH];
    int64_t values[SO_SORT_BATCH];
#pragma unroll
    for (int at = 0; at < SO_SORT_BATCH; ++at)
        places[at] = (int32_t)so_min(first + at * SO_BLOCK, to.length - 1);
    so_get_many(values, ids, places);
#pragma unroll
    for (int at = 0; at < SO_SORT_BATCH; ++at) {
        if (first + at * SO_BLOCK >= to.length)
            break;
        const bool bad = so_record(recorder, so_judge_id(values[at], places[at], to.size));
        so_set(to.group, places[at], bad ? -1 : values[at]);
        so_set(to.entry, places[at], places[at]);
    }
}

static __global__ void find_offsets(so_entries runs) {
    const int64_t first = (int64_t)blockIdx.x * SO_BLOCK;
    const so_window ids = so_narrow(runs.group, runs.length, first, first + SO_BLOCK - 1);
    const int64_t group = first + threadIdx.x;
    if (group <= runs.size)
        runs.offsets[group] = (int32_t)so_find(ids, group);
}

static __global__ void expand_offsets(so_entries runs) {
    const int64_t first = (int64_t)blockIdx.x * SO_BLOCK;
    const so_window offsets = so_offsets_near(runs, first, first + SO_BLOCK - 1);
    const int64_t place = first + threadIdx.x;
    if (place < runs.length)
        so_set(runs.group, place, so_group_at(offsets, place, runs.size));
}

/* A running maximum follows these two, so that the copy rises whatever the caller gave. */

static __global__ void copy_sorted(so_entries runs, so_ids ids, so_recorder recorder) {
    const int64_t place = (int64_t)blockIdx.x * SO_BLOCK + threadIdx.x;
    if (place >= runs.length)
        return;
    const so_finding finding = so_judge_sorted_id(ids, place, runs.size);
    so_set(runs.group, place, so_record(recorder, finding) ? -1 : finding.value);
}

static __global__ void copy_offsets(so_entries runs, so_ids offsets, so_recorder recorder) {
    const int64_t group = (int64_t)blockIdx.x * SO_BLOCK + threadIdx.x;
    if (group > runs.size)
        return;
    const so_finding finding = so_judge_offset(offsets, group, runs.length);
    so_record(recorder, finding);
    runs.offsets[group] = (int32_t)so_max(0, so_min(finding.value, runs.length));
}

struct larger {
    __device__ uint32_t operator()(uint32_t a, uint32_t b) const {
        return max(a, b);
    }
};

/* ---- Launchers ---- */

/* Calls a CUB algorithm to size its scratch memory and then, unless sizing, to run. */
template <typename Algorithm>
static scatterops_status run_cub(so_call *call, Algorithm algorithm) {
    size_t bytes = 0;
    SO_TRY(so_cuda_status(call->label, algorithm(nullptr, bytes)));
    void *scratch = so_take(call, (int64_t)bytes);
    return call->sizing ? SCATTEROPS_OK : so_cuda_status(call->label, algorithm(scratch, bytes));
}

template <typename Key>
static scatterops_status sort_pairs(so_call *call, const so_entries &to, const so_entries &from) {
    return run_cub(call, [&](void *scratch, size_t &bytes) {
        return cub::DeviceRadixSort::SortPairs(
            scratch, bytes, (const Key *)from.group.data, (Key *)to.group.data,
            (const int32_t *)from.entry.data, (int32_t *)to.entry.data, (int32_t)to.length, 0,
            so_id_bits(to.size), so_stream(call));
    });
}

scatterops_status so_cuda_sort(so_call *call, const so_entries *runs, so_ids copy, so_ids ids) {
    if (runs->length == 0)
        return SCATTEROPS_OK;
    so_entries unsorted = *runs;
    unsorted.group = copy;
    unsorted.entry.data = so_take(call, runs->length * so_id_bytes(runs->entry));
    SO_TRY(so_launch(call, prepare_sort, so_blocks(runs->length, SO_BLOCK * SO_SORT_BATCH),
                     SO_BLOCK, unsorted, ids, so_recorder_of(call)));
    return copy.wide ? sort_pairs<uint64_t>(call, *runs, unsorted)
                     : sort_pairs<uint32_t>(call, *runs, unsorted);
}

/* As unsigned numbers, among which -1 is the largest. */
static scatterops_status take_running_maximum(so_call *call, void *values, int64_t count) {
    if (count == 0)
        return SCATTEROPS_OK;
    return run_cub(call, [&](void *scratch, size_t &bytes) {
        return cub::DeviceScan::InclusiveScan(scratch, bytes, (uint32_t *)values,
                                              (uint32_t *)values, larger(), (uint32_t)count,
                                              so_stream(call));
    });
}

scatterops_status so_cuda_copy_sorted(so_call *call, const so_entries *runs, so_ids ids) {
    SO_TRY(so_launch(call, copy_sorted, so_blocks(runs->length, SO_BLOCK), SO_BLOCK, *runs, ids,
                     so_recorder_of(call)));
    return take_running_maximum(call, runs->group.data, runs->length);
}

scatterops_status so_cuda_copy_offsets(so_call *call, const so_entries *runs, so_ids offsets) {
    SO_TRY(so_launch(call, copy_offsets, so_blocks(runs->size + 1, SO_BLOCK), SO_BLOCK, *runs,
                     offsets, so_recorder_of(call)));
    return take_running_maximum(call, runs->offsets, runs->size + 1);
}

scatterops_status so_cuda_find_offsets(so_call *call, const so_entries *runs) {
    return so_launch(call, find_offsets, so_blocks(runs->size + 1, SO_BLOCK), SO_BLOCK, *runs);
}

scatterops_status so_cuda_expand_offsets(so_call *call, const so_entries *runs) {
    return so_launch(call, expand_offsets, so_blocks(runs->length, SO_BLOCK), SO_BLOCK, *runs);
}
