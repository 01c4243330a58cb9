/* Ranks entries within their groups. Among few ids: count each id in each tile, scan the counts,
 * and add an entry's rank within its tile. Otherwise: its distance from the start of its run. */
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "cuda/cub.cuh"

/* ---- Kernels ---- */

typedef so_digit_tile<SO_RANK_THREADS, 9> rank_tile;

/* `counts` is indexed by id, and then by tile. */
static __global__ void __launch_bounds__(rank_tile::threads)
    count_tiles(uint32_t *counts, so_entries entries) {
    __shared__ uint32_t by_digit[rank_tile::digit_count];
    for (int digit = threadIdx.x; digit < rank_tile::digit_count; digit += rank_tile::threads)
        by_digit[digit] = 0;
    rank_tile tile;
    tile.load(entries, {});
    __syncthreads();
#pragma unroll
    for (int at = 0; at < rank_tile::items; ++at)
        if (tile.in_window(tile.digits[at]))
            atomicAdd(&by_digit[tile.digits[at]], 1);
    __syncthreads();
    for (int digit = threadIdx.x; digit < rank_tile::digit_count; digit += rank_tile::threads)
        if (tile.in_window(digit) && tile.id_of(digit) < entries.size)
            counts[(int64_t)tile.id_of(digit) * gridDim.x + blockIdx.x] = by_digit[digit];
}

/* `before` is the exclusive prefix sum of the counts, or null if there is only one tile. */
static __global__ void SO_LAUNCH_BOUNDS(rank_tile::threads, SO_RANK_BLOCKS_PER_SM)
    rank_tiles(so_rank_job job, const uint32_t *before, so_fault_recorder recorder) {
    constexpr int OWN = rank_tile::ranker::BINS_TRACKED_PER_THREAD;
    __shared__ rank_tile::ranker::TempStorage storage;
    __shared__ int32_t shifts[rank_tile::digit_count]; /* from a place in the tile to a rank */
    int earlier[OWN] = {}, starts[OWN], places[rank_tile::items];
#pragma unroll
    for (int at = 0; at < OWN; ++at) {
        const int64_t id = rank_tile::id_of(threadIdx.x * OWN + at);
        if (before && so_within(id, job.entries.size))
            earlier[at] = before[id * gridDim.x + blockIdx.x] - before[id * gridDim.x];
    }
    rank_tile tile;
    tile.load(job.entries, recorder);
    rank_tile::ranker(storage).RankKeys(tile.digits, places, rank_tile::as_is(), starts);
    static_assert(OWN * rank_tile::threads == rank_tile::digit_count, "threads share the digits");
#pragma unroll
    for (int at = 0; at < OWN; ++at)
        shifts[threadIdx.x * OWN + at] = earlier[at] - starts[at];
    __syncthreads();
#pragma unroll
    for (int at = 0; at < rank_tile::items; ++at) {
        const uint32_t digit = tile.digits[at];
        if (tile.in_window(digit))
            ((int64_t *)job.out.data)[tile.place(at) * job.out.stride] =
                tile.id_of(digit) < job.entries.size ? places[at] + shifts[digit] : -1;
    }
}

/* Writes each rank to its entry in the output or, if `by_place` is not null, to its sorted place
 * there. */
static __global__ void rank_runs(so_rank_job job, int32_t *by_place) {
    const so_entries &runs = job.entries;
    const int64_t first = (int64_t)blockIdx.x * SO_BLOCK;
    const int64_t place = so_min(first + threadIdx.x, runs.length - 1);
    const int64_t id = so_safe_group(so_get(runs.group, place), runs.size);
    int64_t start;
    if (runs.offsets) {
        start = runs.offsets[so_max(id, 0)];
    } else {
        /* Only a run that began long before the block needs a search of the whole index. */
        so_window near = {runs.group, so_max(first - SO_BLOCK, 0), place};
        const int64_t early = so_get(runs.group, near.low);
        if (early == so_get(runs.group, first)) {
            const so_window far = so_narrow_search(runs.group, near.low, early, early);
            near = id == early ? far : near;
        }
        start = so_find(near, id);
    }
    if (first + threadIdx.x >= runs.length)
        return;
    const int64_t rank = id < 0 ? -1 : place - start;
    if (by_place)
        by_place[place] = (int32_t)rank;
    else
        so_set(job.out, so_safe_entry(so_get(runs.entry, place), runs.length), rank);
}

static __global__ void scatter_ranks(so_rank_job job, const int32_t *entries,
                                     const int32_t *ranks) {
    const int64_t place = so_thread();
    if (place < job.entries.length)
        so_set(job.out, so_safe_entry(__ldcs(entries + place), job.entries.length),
               __ldcs(ranks + place));
}

/* ---- Launchers ---- */

scatterops_status so_cuda_rank_by_counting(so_call *call, const so_rank_job *job) {
    if (job->by_buckets)
        return so_cuda_rank_by_buckets(call, job);
    const dim3 grid = rank_tile::grid(job->entries);
    const int64_t cells = grid.x * job->entries.size;
    uint32_t *counts = nullptr;
    if (grid.x > 1 && cells > 0) {
        counts = (uint32_t *)so_take_workspace(call, cells * sizeof *counts);
        SO_TRY(so_launch(call, count_tiles, grid, rank_tile::threads, counts, job->entries));
        SO_TRY(so_run_cub(call, [&](void *scratch, size_t &bytes) {
            return cub::DeviceScan::ExclusiveSum(scratch, bytes, counts, counts, (uint32_t)cells,
                                                 so_stream(call));
        }));
    }
    return so_launch(call, rank_tiles, grid, rank_tile::threads, *job, (const uint32_t *)counts,
                     so_fault_recorder_of(call));
}

/* Small writes all over a large output would each fetch a sector from memory. So one radix pass
 * first brings together the ranks that go to the same part of the output. */
scatterops_status so_cuda_rank_runs(so_call *call, const so_rank_job *job) {
    const so_entries &runs = job->entries;
    const unsigned blocks = so_blocks(runs.length, SO_BLOCK);
    if (runs.length <= SO_RANK_DIRECT_LENGTH || !runs.entry.data || job->out.stride != 1)
        return so_launch(call, rank_runs, blocks, SO_BLOCK, *job, (int32_t *)nullptr);
    int32_t *by_place = (int32_t *)job->out.data;
    /* Without offsets, the sorted ids are in workspace that is free to reuse by then. If they are
     * int64, it has room for both buffers. */
    int32_t *entries =
        (int32_t *)(runs.offsets ? so_take_workspace(call, runs.length * 4) : runs.group.data);
    int32_t *ranks = runs.group.is_int64 ? entries + runs.length
                                         : (int32_t *)so_take_workspace(call, runs.length * 4);
    const int bits = so_id_bits(runs.length - 1, false);
    SO_TRY(so_launch(call, rank_runs, blocks, SO_BLOCK, *job, by_place));
    SO_TRY(so_run_cub(call, [&](void *scratch, size_t &bytes) {
        return cub::DeviceRadixSort::SortPairs(scratch, bytes, (const uint32_t *)runs.entry.data,
                                               (uint32_t *)entries, (const uint32_t *)by_place,
                                               (uint32_t *)ranks, (int32_t)runs.length, bits - 8,
                                               bits, so_stream(call));
    }));
    return so_launch(call, scatter_ranks, blocks, SO_BLOCK, *job, (const int32_t *)entries,
                     (const int32_t *)ranks);
}
