/* Ranks and stable sorts, by buckets. An entry's key is its id, or `size` if it is in no group.
 *
 * The split keeps each bucket's entries in order. An entry's rank is then the count of its cell in
 * earlier parts, plus that in earlier warps of its own part, plus that so far in its own warp. Its
 * place in sorted order is its group's offset plus its rank. */
#include "cuda/bucket_parts.cuh"
#include "cuda/bucket_split.cuh"

/* ---- The split ---- */

/* Entries past the end are in no group too, and so come last of all. */
struct positions {
    typedef so_stable_order order;
    typedef uint16_t payload; /* where in its tile the entry was */
    static constexpr int blocks_per_sm = SO_SPLIT_BLOCKS_PER_SM;

    so_entries entries;
    int32_t *copy; /* null, or receives the ids, with -1 in place of a bad one */
    so_fault_recorder recorder;

    __device__ __forceinline__ bool load_keys(uint32_t (&keys)[SO_SPLIT_ITEMS], uint32_t first,
                                              uint32_t length) const {
        const uint32_t size = (uint32_t)entries.size;
        so_load_ids(keys, entries, first, length, size, recorder,
                    [](uint32_t item) { return item; });
#pragma unroll
        for (int at = 0; at < SO_SPLIT_ITEMS; ++at)
            if (copy && first + at * SO_WARP < length)
                copy[first + at * SO_WARP] = keys[at] < size ? (int32_t)keys[at] : -1;
        return true;
    }

    __device__ __forceinline__ uint16_t payload_of(uint32_t entry, uint32_t) const {
        return entry % SO_TILE_SLOTS;
    }
};

/* ---- Kernels ---- */

struct ranking {
    so_buckets buckets;
    uint32_t size;
    /* Only for crowded buckets. For each part and cell: its count, and then that of the earlier
     * parts. For each key: its count. */
    uint32_t *partial_counts, *counts;
    int32_t *ranks; /* by slot; only for ranks */
    /* Only for a sort. */
    int32_t *sorted_ids, *order;
    int32_t *offsets; /* optional */
};

static __global__ void SO_LAUNCH_BOUNDS(SO_BUCKET_THREADS, SO_COUNT_BLOCKS_PER_SM)
    count_parts(const __grid_constant__ ranking plan) {
    const so_part part(plan.buckets, SO_CUT_ANYWHERE);
    if (part.exists && part.of.count > 1)
        so_count_part(plan.buckets, part, [&](uint32_t cell, uint32_t count) {
            plan.partial_counts[part.of.partial(part.index, cell)] = count;
        });
}

static __global__ void scan_parts(const __grid_constant__ ranking plan) {
    so_merge_parts(
        plan.buckets, 0U, [&](uint32_t at) { return plan.partial_counts[at]; },
        [&](uint32_t &earlier, uint32_t count, uint32_t at) {
            plan.partial_counts[at] = earlier;
            earlier += count;
        },
        [&](uint32_t count, uint32_t key) { plan.counts[key] = count; });
}

enum { RANK_WARPS = SO_RANKED_THREADS / SO_WARP };
static_assert(SO_RANKED_PART_LENGTH < 1 << 16, "a part's counts have 16 bits");

/* A block's dynamic shared memory. Cells are handled in pairs, so their number is even. */
struct rank_memory {
    uint32_t
        *shifts; /* by cell: from a rank or an offset in the part to a rank or a sorted place */
    uint16_t *offsets; /* by cell: where its entries start, if the part is sorted */
    uint16_t *counts;  /* by warp and cell */
    /* In place of `counts`, once a sort has used them: the part in sorted order. */
    uint32_t *sorted_entries;
    uint16_t *sorted_cells;

    static size_t bytes(int64_t cells, bool sorts) {
        const int64_t shifts_and_offsets = cells * (sizeof *shifts + sizeof *offsets);
        return so_max(cells * SO_RANKED_CELL_BYTES,
                      sorts ? shifts_and_offsets + SO_RANKED_SORTED_BYTES : 0);
    }

    __device__ explicit rank_memory(uint32_t cells)
        : shifts(so_shared_memory<uint32_t>()), offsets((uint16_t *)(shifts + cells)),
          counts(offsets + cells), sorted_entries((uint32_t *)counts),
          sorted_cells((uint16_t *)(sorted_entries + SO_RANKED_PART_LENGTH)) {}
};

/* Scans the counts over the warps, and sets the shifts. For a sort it also scans them over the
 * cells, within the part and within the whole bucket. */
template <bool SORTS>
static __device__ __forceinline__ void scan_counts(const ranking &plan, const so_part &part,
                                                   const rank_memory &memory) {
    typedef cub::BlockScan<uint64_t, SO_RANKED_THREADS, cub::BLOCK_SCAN_WARP_SCANS> scanner;
    __shared__ scanner::TempStorage storage;
    const uint32_t pairs = part.of.cells / 2, first_key = part.of.bucket * part.of.cells;
    const bool crowded = part.of.count > 1;
    /* The bucket's count is in the upper half of each of these, and the part's in the lower. */
    uint64_t before = (uint64_t)part.of.start << 32;
    for (uint32_t pair = threadIdx.x; pair - threadIdx.x < pairs; pair += SO_RANKED_THREADS) {
        uint64_t counts[2] = {}, starts[2], all;
        uint32_t in_earlier_parts[2] = {};
        const uint32_t both =
            pair < pairs ? so_scan_over_warps<RANK_WARPS>((uint32_t *)memory.counts + pair, pairs)
                         : 0;
        for (uint32_t at = 0, cell = 2 * pair; at < 2 && pair < pairs; ++at, ++cell) {
            const uint32_t in_part = at ? both >> 16 : both & UINT16_MAX;
            counts[at] =
                (uint64_t)(crowded ? plan.counts[first_key + cell] : in_part) << 32 | in_part;
            if (crowded)
                in_earlier_parts[at] = plan.partial_counts[part.of.partial(part.index, cell)];
        }
        if (SORTS)
            scanner(storage).ExclusiveSum(counts, starts, all);
        for (uint32_t at = 0, cell = 2 * pair; at < 2 && pair < pairs; ++at, ++cell) {
            const uint64_t start = SORTS ? before + starts[at] : 0;
            memory.offsets[cell] = (uint16_t)start;
            memory.shifts[cell] = (uint32_t)(start >> 32) + in_earlier_parts[at] - (uint32_t)start;
            if (plan.offsets && part.index == 0 && first_key + cell <= plan.size)
                plan.offsets[first_key + cell] = (int32_t)(start >> 32);
        }
        before += SORTS ? all : 0;
        __syncthreads();
    }
}

/* A block keeps its whole part in registers. */
template <bool SORTS>
static __global__ void SO_LAUNCH_BOUNDS(SO_RANKED_THREADS, 1)
    rank_parts(const __grid_constant__ ranking plan) {
    const so_buckets &buckets = plan.buckets;
    const so_part part(buckets, SO_CUT_ANYWHERE);
    if (!part.exists)
        return;
    const uint32_t cells = part.of.cells, first_key = part.of.bucket * cells;
    const rank_memory memory(cells);
    uint16_t *own_counts = memory.counts + threadIdx.x / SO_WARP * cells;
    /* An item is its cell in the lower half, and in the upper its rank in its warp, and later its
     * offset in the part. A slot is later replaced by its entry. */
    uint32_t slots[SO_RANKED_ITEMS], items[SO_RANKED_ITEMS];
    so_segment_cursor cursor(buckets, part);
    so_next_slots(slots, cursor, part.first, part.last);
    so_load_by_slot(items, buckets.cell_by_slot, slots, 0U);
    for (uint32_t pair = threadIdx.x % SO_WARP; pair < cells / 2; pair += SO_WARP)
        ((uint32_t *)own_counts)[pair] = 0;
    __syncwarp();
#pragma unroll
    for (int at = 0; at < SO_RANKED_ITEMS; ++at)
        if (part.first + at * SO_WARP < part.last)
            items[at] |= so_count_in_order<SO_RANKED_CELL_BITS>(own_counts, items[at],
                                                                slots[at] != SO_NO_KEY)
                         << 16;
#pragma unroll
    for (int at = 0; SORTS && at < SO_RANKED_ITEMS; ++at)
        if (slots[at] != SO_NO_KEY)
            slots[at] = slots[at] / SO_TILE_SLOTS * SO_TILE_SLOTS +
                        __ldg((const uint16_t *)buckets.payload_by_slot + slots[at]);
    __syncthreads();
    scan_counts<SORTS>(plan, part, memory);
#pragma unroll
    for (int at = 0; at < SO_RANKED_ITEMS; ++at) {
        const uint32_t cell = items[at] & UINT16_MAX;
        if (slots[at] == SO_NO_KEY)
            continue;
        items[at] += (own_counts[cell] + (SORTS ? memory.offsets[cell] : 0)) << 16;
        if (!SORTS)
            plan.ranks[slots[at]] = first_key + cell < plan.size
                                        ? (int32_t)(memory.shifts[cell] + (items[at] >> 16))
                                        : -1;
    }
    if (!SORTS)
        return;

    /* Entries are sorted in shared memory first, as single writes to random places are slow. */
    __syncthreads();
#pragma unroll
    for (int at = 0; at < SO_RANKED_ITEMS; ++at)
        if (slots[at] != SO_NO_KEY) {
            memory.sorted_entries[items[at] >> 16] = slots[at];
            memory.sorted_cells[items[at] >> 16] = (uint16_t)items[at];
        }
    __syncthreads();
#pragma unroll 4
    for (uint32_t at = threadIdx.x; at < part.end - part.start; at += SO_RANKED_THREADS) {
        const uint32_t cell = memory.sorted_cells[at], place = memory.shifts[cell] + at;
        if (place >= buckets.length)
            continue;
        plan.order[place] = (int32_t)memory.sorted_entries[at];
        plan.sorted_ids[place] = first_key + cell < plan.size ? (int32_t)(first_key + cell) : -1;
    }
}

/* Undoes the split of one tile, for its ranks. */
static __global__ void __launch_bounds__(SO_SPLIT_THREADS)
    unsplit_ranks(const __grid_constant__ ranking plan, so_ids out) {
    __shared__ int32_t by_entry[SO_TILE_SLOTS];
    const uint32_t first = blockIdx.x * SO_TILE_SLOTS + threadIdx.x;
    const uint16_t *origins = (const uint16_t *)plan.buckets.payload_by_slot;
#pragma unroll
    for (int at = 0; at < SO_TILE_SLOTS; at += SO_SPLIT_THREADS)
        by_entry[__ldcs(origins + first + at)] = __ldcs(plan.ranks + first + at);
    __syncthreads();
#pragma unroll
    for (int at = 0; at < SO_TILE_SLOTS; at += SO_SPLIT_THREADS)
        if (first + at < plan.buckets.length)
            so_set(out, first + at, by_entry[threadIdx.x + at]);
}

/* ---- Launchers ---- */

/* `plan` has only its outputs set. `copy` is as in `positions`. */
template <bool SORTS>
static scatterops_status split_and_rank(so_call *call, ranking *plan, const so_entries &entries,
                                        int32_t *copy) {
    const int64_t keys = entries.size + 1, cells = so_ceil_div(keys, 2 * SO_MAX_BUCKETS) * 2;
    const so_buckets buckets = so_take_buckets(call, entries.length, keys, cells,
                                               SO_RANKED_PART_LENGTH, sizeof(positions::payload));
    plan->buckets = buckets;
    plan->size = (uint32_t)entries.size;
    plan->partial_counts = (uint32_t *)so_take_ids(call, buckets.partial_cells(), false).data;
    plan->counts = (uint32_t *)so_take_ids(call, buckets.count * cells, false).data;
    if (!SORTS)
        plan->ranks =
            (int32_t *)so_take_ids(call, (int64_t)buckets.tiles * SO_TILE_SLOTS, false).data;
    SO_TRY(so_split(call, buckets, positions{entries, copy, so_fault_recorder_of(call)}));
    SO_TRY(so_launch(call, count_parts, buckets.blocks(),
                     so_block(SO_BUCKET_THREADS, cells * sizeof(uint32_t)), *plan));
    SO_TRY(so_launch(call, scan_parts, so_merge_grid(buckets), SO_BLOCK, *plan));
    SO_TRY(so_allow_shared(call, rank_parts<SORTS>,
                           so_cuda_shared_bytes(call) - SO_RANKED_STATIC_BYTES));
    return so_launch(call, rank_parts<SORTS>, buckets.blocks(),
                     so_block(SO_RANKED_THREADS, rank_memory::bytes(cells, SORTS)), *plan);
}

scatterops_status so_cuda_rank_by_buckets(so_call *call, const so_rank_job *job) {
    ranking plan = {};
    SO_TRY(split_and_rank<false>(call, &plan, job->entries, nullptr));
    return so_launch(call, unsplit_ranks, plan.buckets.tiles, SO_SPLIT_THREADS, plan, job->out);
}

scatterops_status so_cuda_sort_by_buckets(so_call *call, so_sort_job *job) {
    so_entries &runs = job->runs;
    if (!runs.offsets) {
        runs.group = so_take_ids(call, runs.length, false);
        runs.entry = so_take_ids(call, runs.length, false);
    }
    ranking plan = {.sorted_ids = (int32_t *)runs.group.data,
                    .order = (int32_t *)runs.entry.data,
                    .offsets = runs.offsets};
    job->has_found_offsets = true;
    return split_and_rank<true>(call, &plan, {runs.length, runs.size, job->ids},
                                (int32_t *)job->copy.data);
}
