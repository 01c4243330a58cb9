/* Sorts ids: by radix on only the bits that they use or, for a short index, in one launch. */
#include <cub/device/device_merge_sort.cuh>
#include <cub/device/device_radix_sort.cuh>

#include "cuda/cub.cuh"

/* ---- Kernels ---- */

/* Copies the ids, with -1 in place of a bad one. If `to.entry` has data, fills it with 0, 1, 2,
 * ... */
static __global__ void prepare_sort(so_entries to, so_ids ids, so_fault_recorder recorder) {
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
        const bool bad = so_record_fault(recorder, so_check_id(values[at], places[at], to.size));
        so_set(to.group, places[at], bad ? -1 : values[at]);
        if (to.entry.data)
            so_set(to.entry, places[at], places[at]);
    }
}

typedef so_digit_tile<1024, 8> short_tile;

/* Every block ranks the whole index, and writes the entries whose ids are in its own window. */
static __global__ void __launch_bounds__(short_tile::threads)
    sort_short(so_entries to, int32_t *copy, so_entries from, so_fault_recorder recorder) {
    __shared__ short_tile::ranker::TempStorage storage;
    short_tile tile;
    int places[short_tile::items];
    tile.load(from, recorder);
    short_tile::ranker(storage).RankKeys(tile.digits, places, short_tile::as_is());
#pragma unroll
    for (int at = 0; at < short_tile::items; ++at) {
        if (!tile.in_window(tile.digits[at]))
            continue;
        const int32_t id = (int32_t)so_safe_group(tile.id_of(tile.digits[at]), from.size);
        ((int32_t *)to.group.data)[places[at]] = id;
        ((int32_t *)to.entry.data)[places[at]] = tile.place(at);
        if (copy)
            copy[tile.place(at)] = id;
    }
}

/* ---- Launchers ---- */

static scatterops_status prepare(so_call *call, const so_sort_job *job, so_entries unsorted) {
    return so_launch(call, prepare_sort, so_blocks(unsorted.length, SO_BLOCK * SO_SORT_BATCH),
                     SO_BLOCK, unsorted, job->ids, so_fault_recorder_of(call));
}

/* Sorts without changing its input, for which CUB needs a third pair of buffers. */
template <typename Item>
static scatterops_status sort_copies(so_call *call, const so_entries &runs, void *sorted_items,
                                     so_ids ids, const void *items) {
    return so_run_cub(call, [&](void *scratch, size_t &bytes) {
        return cub::DeviceRadixSort::SortPairs(scratch, bytes, (const uint32_t *)ids.data,
                                               (uint32_t *)runs.group.data, (const Item *)items,
                                               (Item *)sorted_items, (int32_t)runs.length, 0,
                                               so_id_bits(runs.size, false), so_stream(call));
    });
}

static scatterops_status sort_into_groups(so_call *call, const so_sort_job *job) {
    const so_entries &runs = job->runs;
    const so_ids entries = so_take_ids(call, runs.length, false);
    SO_TRY(prepare(call, job, {runs.length, runs.size, job->copy, entries}));
    return sort_copies<uint32_t>(call, runs, runs.entry.data, job->copy, entries.data);
}

static scatterops_status sort_items(so_call *call, so_sort_job *job) {
    so_entries &runs = job->runs;
    const so_ids copy = so_take_ids(call, runs.length, false);
    const void *items = job->items;
    runs.group = so_take_ids(call, runs.length, false);
    job->items = so_take_workspace(call, runs.length * job->item_bytes);
    SO_TRY(prepare(call, job, {runs.length, runs.size, copy}));
    const auto sort = job->item_bytes == 2   ? sort_copies<uint16_t>
                      : job->item_bytes == 4 ? sort_copies<uint32_t>
                                             : sort_copies<uint64_t>;
    return sort(call, runs, job->items, copy, items);
}

template <typename Key>
static scatterops_status sort_entries(so_call *call, so_sort_job *job) {
    constexpr bool is_int64 = sizeof(Key) == 8;
    so_entries &runs = job->runs;
    runs.group = so_take_ids(call, runs.length, is_int64);
    runs.entry = so_take_ids(call, runs.length, false);
    cub::DoubleBuffer<Key> ids((Key *)runs.group.data,
                               (Key *)so_take_ids(call, runs.length, is_int64).data);
    cub::DoubleBuffer<uint32_t> entries((uint32_t *)runs.entry.data,
                                        (uint32_t *)so_take_ids(call, runs.length, false).data);
    SO_TRY(prepare(call, job, runs));
    SO_TRY(so_run_cub(call, [&](void *scratch, size_t &bytes) {
        return cub::DeviceRadixSort::SortPairs(scratch, bytes, ids, entries, (int32_t)runs.length,
                                               0, so_id_bits(runs.size, is_int64), so_stream(call));
    }));
    runs.group.data = ids.Current();
    runs.entry.data = entries.Current();
    return SCATTEROPS_OK;
}

/* As unsigned numbers, among which -1 is the largest. */
struct lower_id {
    __device__ bool operator()(uint64_t a, uint64_t b) const {
        return a < b;
    }
};

static scatterops_status sort_by_merging(so_call *call, so_sort_job *job) {
    so_entries &runs = job->runs;
    runs.group = so_take_ids(call, runs.length, true);
    runs.entry = so_take_ids(call, runs.length, false);
    SO_TRY(prepare(call, job, runs));
    return so_run_cub(call, [&](void *scratch, size_t &bytes) {
        return cub::DeviceMergeSort::StableSortPairs(
            scratch, bytes, (uint64_t *)runs.group.data, (uint32_t *)runs.entry.data,
            (int32_t)runs.length, lower_id(), so_stream(call));
    });
}

static scatterops_status sort_in_one_launch(so_call *call, so_sort_job *job) {
    so_entries &runs = job->runs;
    if (!runs.offsets) {
        runs.group = so_take_ids(call, runs.length, false);
        runs.entry = so_take_ids(call, runs.length, false);
    }
    return so_launch(call, sort_short, short_tile::grid(runs), short_tile::threads, runs,
                     (int32_t *)job->copy.data, so_entries{runs.length, runs.size, job->ids},
                     so_fault_recorder_of(call));
}

/* The radix sort is faster again once the average bucket is too long for one block. */
static bool sorts_by_buckets(const so_call *call, const so_entries &runs) {
    return runs.length >= SO_SORT_BUCKET_LENGTH &&
           runs.length <= SO_MAX_BUCKETS * SO_RANKED_PART_LENGTH &&
           runs.size >= SO_SORT_BUCKET_IDS &&
           runs.size <= runs.length / SO_SORT_BUCKET_GROUP_SIZE &&
           runs.size <= so_most_ranked_ids(so_cuda_shared_bytes(call), true);
}

scatterops_status so_cuda_sort(so_call *call, so_sort_job *job) {
    if (job->runs.length == 0)
        return SCATTEROPS_OK;
    if (job->runs.length <= short_tile::entries && so_within(job->runs.size, SO_SORT_SHORT_IDS + 1))
        return sort_in_one_launch(call, job);
    if (!job->items && sorts_by_buckets(call, job->runs))
        return so_cuda_sort_by_buckets(call, job);
    if (job->runs.offsets)
        return sort_into_groups(call, job);
    if (so_sorts_int64(job) && job->runs.length <= SO_MERGE_SORT_LENGTH &&
        so_id_bits(job->runs.size, true) > SO_MERGE_SORT_BITS)
        return sort_by_merging(call, job);
    if (so_sorts_int64(job))
        return sort_entries<uint64_t>(call, job);
    return job->items ? sort_items(call, job) : sort_entries<uint32_t>(call, job);
}
