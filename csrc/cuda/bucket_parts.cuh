/* After the split: which part of which bucket a block takes, and where its entries lie. See
 * buckets.cuh. */
#ifndef SO_CUDA_BUCKET_PARTS_CUH
#define SO_CUDA_BUCKET_PARTS_CUH

#include "cuda/buckets.cuh"

/* The last of `count` rising values that is at most `place`; the first must be. The whole warp
 * calls this, and probes 32 of them in each round. */
static __device__ __forceinline__ uint32_t so_last_at_most(const uint32_t *values, uint32_t stride,
                                                           uint32_t count, uint32_t place) {
    uint32_t low = 0;
    while (count > 1) {
        const uint32_t step = (count + SO_WARP - 1) / SO_WARP, probe = threadIdx.x % SO_WARP * step;
        const bool at_most = probe < count && __ldg(values + (low + probe) * stride) <= place;
        const uint32_t passed = (__popc(__ballot_sync(UINT32_MAX, at_most)) - 1) * step;
        low += passed;
        count = min(step, count - passed);
    }
    return low;
}

/* The parts of one bucket. It is "crowded" if it has several. */
struct so_bucket_parts {
    uint32_t bucket, start, end;
    uint32_t count;   /* at least 1, even if the bucket is empty */
    uint32_t earlier; /* how many times `part_length` fits before the bucket */
    uint32_t cells;

    __device__ __forceinline__ so_bucket_parts(const so_buckets &buckets, uint32_t bucket)
        : bucket(bucket), start(buckets.starts[bucket * buckets.tiles]),
          end(buckets.starts[(bucket + 1) * buckets.tiles]),
          count(max((end - start + buckets.part_length - 1) / buckets.part_length, 1U)),
          earlier(start / buckets.part_length), cells(buckets.cells.divisor) {}

    /* Where a crowded bucket's part keeps a cell in a table of `partial_cells`. A first part may
     * start in the same `part_length` places as the last part of another bucket, so it takes the
     * odd row. */
    __device__ __forceinline__ uint32_t partial(uint32_t part, uint32_t cell) const {
        return (2 * (earlier + part) + (part == 0)) * cells + cell;
    }
};

/* Where a bucket is cut. */
enum so_cuts {
    SO_CUT_ANYWHERE, /* after each `part_length` entries */
    /* Between segments, so that a part's entries do not depend on their order within those. A part
     * may then be longer by up to a tile. */
    SO_CUT_BETWEEN_SEGMENTS
};

/* The block's part, if it has one. */
struct so_part {
    so_bucket_parts of;
    uint32_t index; /* within the bucket */
    bool exists;
    uint32_t start, end;
    uint32_t first, last; /* the places that this warp takes; earlier warps take earlier ones */

    static __device__ __forceinline__ uint32_t bucket_of_block(const so_buckets &buckets) {
        if (blockIdx.x < buckets.count)
            return blockIdx.x;
        return so_last_at_most(buckets.starts, buckets.tiles, buckets.count,
                               (blockIdx.x - buckets.count) * buckets.part_length);
    }

    __device__ __forceinline__ so_part(const so_buckets &buckets, so_cuts cuts)
        : of(buckets, bucket_of_block(buckets)) {
        const bool is_later = blockIdx.x >= buckets.count;
        index = is_later ? blockIdx.x - buckets.count - of.earlier : 0;
        exists = index < of.count && (index > 0) == is_later;
        if (!exists)
            return;
        const uint32_t *starts = buckets.starts + of.bucket * buckets.tiles;
        const auto start_of = [&](uint32_t part) {
            const uint32_t place = min(of.start + part * buckets.part_length, of.end);
            return cuts == SO_CUT_ANYWHERE || part == 0 || part == of.count
                       ? place
                       : starts[so_last_at_most(starts, 1, buckets.tiles, place)];
        };
        start = start_of(index), end = start_of(index + 1);
        const uint32_t share = (end - start + blockDim.x - 1) / blockDim.x * SO_WARP;
        first = min(start + threadIdx.x / SO_WARP * share, end);
        last = min(first + share, end);
    }
};

/* For a kernel that merges the parts of crowded buckets, on a grid of so_merge_grid. Each thread
 * takes one cell. It calls `take(state, load(partial), partial)` for each part in order, and then
 * `end(state, key)`. */
template <typename State, typename Load, typename Take, typename End>
static __device__ __forceinline__ void so_merge_parts(const so_buckets &buckets, State initial,
                                                      Load load, Take take, End end) {
    const so_bucket_parts parts(buckets, blockIdx.y);
    const uint32_t cell = (uint32_t)so_thread();
    if (parts.count == 1 || cell >= parts.cells)
        return;
    State state = initial;
#pragma unroll 1
    for (uint32_t first = 0; first < parts.count; first += SO_BUCKET_BATCH) {
        decltype(load(0)) loaded[SO_BUCKET_BATCH];
#pragma unroll
        for (int at = 0; at < SO_BUCKET_BATCH; ++at)
            loaded[at] = load(parts.partial(min(first + at, parts.count - 1), cell));
#pragma unroll
        for (int at = 0; at < SO_BUCKET_BATCH; ++at)
            if (first + at < parts.count)
                take(state, loaded[at], parts.partial(first + at, cell));
    }
    end(state, parts.bucket * parts.cells + cell);
}

static inline dim3 so_merge_grid(const so_buckets &buckets) {
    return dim3(so_blocks(buckets.cells.divisor, SO_BLOCK), buckets.count);
}

/* Walks through a bucket's segments, to turn a warp's rising places into slots. Each lane holds one
 * of the next 32 segments. */
struct so_segment_cursor {
    const uint32_t *starts, *segments; /* the bucket's */
    uint32_t tiles, next_tile;
    uint32_t own_end, own_shift; /* a slot is a place plus its segment's shift */
    uint32_t waiting;            /* the lanes whose segments lie ahead, and are not empty */
    uint32_t end, shift;         /* of the current segment */

    __device__ __forceinline__ so_segment_cursor(const so_buckets &buckets, const so_part &part)
        : starts(buckets.starts + part.of.bucket * buckets.tiles),
          segments(buckets.segments + part.of.bucket * buckets.tiles), tiles(buckets.tiles),
          next_tile(tiles), waiting(0), end(part.first), shift(0) {}

    __device__ __forceinline__ void load_next() {
        const uint32_t tile = next_tile + threadIdx.x % SO_WARP;
        const uint32_t segment = tile < tiles ? __ldg(segments + tile) : 0;
        const uint32_t start = tile < tiles ? __ldg(starts + tile) : 0;
        own_end = start + (segment & UINT16_MAX);
        own_shift = tile * SO_TILE_SLOTS + (segment >> 16) - start;
        waiting = __ballot_sync(UINT32_MAX, own_end != start);
        next_tile += SO_WARP;
    }

    /* The slot of this lane's place among the next 32, which end at `limit`. */
    __device__ __forceinline__ uint32_t slot_of(uint32_t place, uint32_t limit) {
        uint32_t slot = place + shift;
        while (end < limit) {
            if (!waiting) {
                load_next();
                if (!waiting) { /* at the start, or in a long stretch of empty segments */
                    next_tile = so_last_at_most(starts, 1, tiles, end);
                    continue;
                }
            }
            const int lane = __ffs(waiting) - 1;
            waiting &= waiting - 1;
            shift = __shfl_sync(UINT32_MAX, own_shift, lane);
            slot = place >= end ? place + shift : slot;
            end = __shfl_sync(UINT32_MAX, own_end, lane);
        }
        return slot;
    }
};

/* The slots of the warp's next entries, from place `first` on: slots[0] has the first 32, one in
 * each lane, and so on. A lane without an entry gets SO_NO_KEY. */
template <int N>
static __device__ __forceinline__ void
so_next_slots(uint32_t (&slots)[N], so_segment_cursor &cursor, uint32_t first, uint32_t last) {
#pragma unroll
    for (int at = 0; at < N; ++at) {
        const uint32_t place = first + at * SO_WARP + threadIdx.x % SO_WARP;
        const uint32_t slot = cursor.slot_of(place, min(first + (at + 1) * SO_WARP, last));
        slots[at] = place < last ? slot : SO_NO_KEY;
    }
}

/* Calls `visit(slots)` for each batch of the warp's entries. */
template <typename Visit>
static __device__ __forceinline__ void so_each_batch_of(const so_buckets &buckets,
                                                        const so_part &part, Visit visit) {
    so_segment_cursor cursor(buckets, part);
#pragma unroll 1
    for (uint32_t first = part.first; first < part.last; first += SO_WARP * SO_BUCKET_BATCH) {
        uint32_t slots[SO_BUCKET_BATCH];
        so_next_slots(slots, cursor, first, part.last);
        visit(slots);
    }
}

/* Loads a batch of values by slot, with `absent` where there is no entry. */
template <typename Value, typename Stored, int N>
static __device__ __forceinline__ void so_load_by_slot(Value (&values)[N], const Stored *by_slot,
                                                       const uint32_t (&slots)[N], Value absent) {
#pragma unroll
    for (int at = 0; at < N; ++at)
        values[at] = slots[at] == SO_NO_KEY ? absent : (Value)__ldg(by_slot + slots[at]);
}

/* Counts the entries of each cell in the block's part, and calls `take(cell, count)` for each. It
 * needs 4 bytes of dynamic shared memory for each cell. */
template <typename Take>
static __device__ __forceinline__ void so_count_part(const so_buckets &buckets, const so_part &part,
                                                     Take take) {
    uint32_t *counts = so_shared_memory<uint32_t>();
    for (uint32_t cell = threadIdx.x; cell < buckets.cells.divisor; cell += blockDim.x)
        counts[cell] = 0;
    __syncthreads();
    so_each_batch_of(buckets, part, [&](const auto &slots) {
        uint32_t cells[SO_BUCKET_BATCH];
        so_load_by_slot(cells, buckets.cell_by_slot, slots, (uint32_t)SO_NO_KEY);
#pragma unroll
        for (int at = 0; at < SO_BUCKET_BATCH; ++at)
            if (cells[at] != SO_NO_KEY)
                atomicAdd(&counts[cells[at]], 1);
    });
    __syncthreads();
    for (uint32_t cell = threadIdx.x; cell < buckets.cells.divisor; cell += blockDim.x)
        take(cell, counts[cell]);
}

#endif
