/* Grouping without a full sort: one radix partition by the high part of each entry's key, such as
 * its id. A "bucket" is a range of keys so short that a block can keep a "cell" for each key in
 * shared memory, where a second kernel finishes the bucket. Sums, ranks and histograms differ only
 * in what an entry carries, and in what a cell holds.
 *
 * The split moves an entry only within its own tile, so blocks need not know of each other. A
 * bucket is thus one "segment" of each tile. With buckets A, B and C, and two tiles of four:
 *
 *     before the split    B A C A | C B B A
 *     after it            A A B C | A B B C
 *     slot                0 1 2 3 | 4 5 6 7    where an entry lies
 *     place               0 1 3 6 | 2 4 5 7    where it would lie if buckets were contiguous
 *
 * A scan of the segments' lengths gives the places. A crowded bucket is cut into "parts" of a
 * limited number of places, and each part gets a block. */
#ifndef SO_CUDA_BUCKETS_CUH
#define SO_CUDA_BUCKETS_CUH

#include <cub/util_ptx.cuh>

#include "common/divider.h"
#include "cuda/index.cuh"
#include "cuda/repeats.cuh"

enum { SO_TILE_SLOTS = SO_SPLIT_THREADS * SO_SPLIT_ITEMS };

struct so_buckets {
    uint32_t length, tiles;
    uint32_t count;       /* of buckets */
    so_divider cells;     /* in a bucket: it turns a key into a bucket and a cell */
    uint32_t part_length; /* in entries; see so_part */
    /* [count][tiles] a segment's offset in its tile in the upper half, its length in the lower */
    uint32_t *segments;
    uint32_t *starts; /* [count * tiles + 1] the place at which each segment starts */
    uint16_t *cell_by_slot;
    void *payload_by_slot; /* what else an entry carries */

    /* One block for each bucket, and one for each `part_length` entries, which is enough for the
     * further parts of crowded buckets. */
    uint32_t blocks() const {
        return count + tiles * SO_TILE_SLOTS / part_length + 1;
    }
    /* The cells of a table that has a row for each part of each crowded bucket. */
    int64_t partial_cells() const {
        return 2 * (int64_t)(blocks() - count) * cells.divisor;
    }
};

/* Reserves the workspace of a split of `length` entries, whose keys are under `keys`. */
so_buckets so_take_buckets(so_call *call, int64_t length, int64_t keys, int64_t cells,
                           int64_t part_length, int payload_bytes);

/* Fills `starts` from `segments`. */
scatterops_status so_scan_segments(so_call *call, const so_buckets &buckets);

/* A block's dynamic shared memory. */
template <typename T>
static __device__ __forceinline__ T *so_shared_memory() {
    extern __shared__ uint4 so_dynamic_shared[];
    return (T *)so_dynamic_shared;
}

/* How many earlier entries of this warp have the same value, which is under 2^BITS. `counts` has
 * the warp's count of each value so far. The whole warp calls this, for one entry each. */
template <int BITS>
static __device__ __forceinline__ uint32_t so_count_in_order(uint16_t *counts, uint32_t value,
                                                             bool present = true) {
    /* In two halves: for 12 bits at once, CUDA 13.0 runs out of predicate registers on sm_100 and
     * sm_120, and fails to compile. */
    constexpr int LOW_BITS = BITS / 2;
    const uint32_t peers = cub::MatchAny<LOW_BITS>(value) &
                           cub::MatchAny<BITS - LOW_BITS>(value >> LOW_BITS) &
                           __ballot_sync(UINT32_MAX, present);
    const uint32_t earlier_lanes = __popc(peers & ((1U << threadIdx.x % SO_WARP) - 1));
    const uint32_t before = present ? counts[value] : 0;
    __syncwarp();
    if (present && earlier_lanes == 0)
        counts[value] = (uint16_t)(before + __popc(peers));
    __syncwarp();
    return before + earlier_lanes;
}

/* Turns each warp's count of one value into that of all earlier warps, and returns the total. */
template <int WARPS, typename Count>
static __device__ __forceinline__ uint32_t so_scan_over_warps(Count *count_of_first_warp,
                                                              uint32_t stride) {
    uint32_t total = 0;
#pragma unroll 16
    for (int warp = 0; warp < WARPS; ++warp) {
        const uint32_t count = count_of_first_warp[warp * stride];
        count_of_first_warp[warp * stride] = (Count)total;
        total += count;
    }
    return total;
}

#endif
