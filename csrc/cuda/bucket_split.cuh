/* The split into buckets: each block arranges one tile of entries by bucket. See buckets.cuh. */
#ifndef SO_CUDA_BUCKET_SPLIT_CUH
#define SO_CUDA_BUCKET_SPLIT_CUH

#include <cub/block/block_scan.cuh>

#include "cuda/buckets.cuh"

/* The two ways to arrange a tile by bucket. Both `count` an item of each thread, give the `total`
 * of the thread's own bucket, take that bucket's offset, and then find each item's new offset. An
 * item is its bucket in the upper half and its cell in the lower. */

/* Entries of one bucket keep their order. */
struct so_stable_order {
    enum { WARPS = SO_SPLIT_THREADS / SO_WARP, RANK_SHIFT = SO_BUCKET_BITS + SO_RANKED_CELL_BITS };
    uint16_t counts[WARPS][SO_MAX_BUCKETS];
    uint16_t offsets[SO_MAX_BUCKETS];

    /* To save registers, this repacks the item as its rank in its warp, its bucket and its cell. */
    __device__ __forceinline__ void count(uint32_t &item) {
        const uint32_t bucket = item >> 16;
        const uint32_t rank =
            so_count_in_order<SO_BUCKET_BITS>(counts[threadIdx.x / SO_WARP], bucket);
        item = rank << RANK_SHIFT | bucket << SO_RANKED_CELL_BITS | (item & UINT16_MAX);
    }
    __device__ __forceinline__ uint32_t total() {
        return so_scan_over_warps<WARPS>(&counts[0][threadIdx.x], SO_MAX_BUCKETS);
    }
    __device__ __forceinline__ void set_offset(uint32_t offset, uint32_t) {
        offsets[threadIdx.x] = (uint16_t)offset;
    }
    __device__ __forceinline__ uint32_t offset_of(uint32_t &item) {
        const uint32_t bucket = item >> SO_RANKED_CELL_BITS & (SO_MAX_BUCKETS - 1);
        const uint32_t rank = item >> RANK_SHIFT;
        item &= (1 << SO_RANKED_CELL_BITS) - 1;
        return offsets[bucket] + counts[threadIdx.x / SO_WARP][bucket] + rank;
    }
};

/* Entries of one bucket come in any order, which is faster. Those without a key go last. */
struct so_any_order {
    uint32_t cursors[SO_MAX_BUCKETS + 4]; /* one more for those, and padded to whole vectors */

    __device__ __forceinline__ void count(uint32_t &item) {
        atomicAdd(&cursors[item >> 16], 1);
    }
    __device__ __forceinline__ uint32_t total() {
        return cursors[threadIdx.x];
    }
    __device__ __forceinline__ void set_offset(uint32_t offset, uint32_t total) {
        cursors[threadIdx.x] = offset;
        if (threadIdx.x == SO_MAX_BUCKETS - 1)
            cursors[SO_MAX_BUCKETS] = offset + total;
    }
    __device__ __forceinline__ uint32_t offset_of(uint32_t &item) {
        const uint32_t bucket = item >> 16, lane = threadIdx.x % SO_WARP;
        if (__any_sync(UINT32_MAX, bucket != __shfl_sync(UINT32_MAX, bucket, 0)))
            return atomicAdd(&cursors[bucket], 1);
        /* Sorted ids would serialise those atomics. */
        const uint32_t first = lane ? 0 : atomicAdd(&cursors[bucket], SO_WARP);
        return __shfl_sync(UINT32_MAX, first, 0) + lane;
    }
};

struct so_no_payload {};

template <typename Source>
struct so_split_memory {
    static constexpr bool has_payload = !std::is_empty_v<typename Source::payload>;
    alignas(16) uint16_t cells[SO_TILE_SLOTS];
    alignas(16) typename Source::payload payloads[has_payload ? SO_TILE_SLOTS : 1];
    alignas(16) typename Source::order order;
    typename cub::BlockScan<uint32_t, SO_SPLIT_THREADS, cub::BLOCK_SCAN_WARP_SCANS>::TempStorage
        scan;
};

template <typename T>
static __device__ __forceinline__ void so_write_tile(void *to, const T (&tile)[SO_TILE_SLOTS]) {
    constexpr int VECTORS = sizeof tile / sizeof(uint4);
#pragma unroll
    for (int first = 0; first < VECTORS; first += SO_SPLIT_THREADS)
        ((uint4 *)to)[(size_t)blockIdx.x * VECTORS + first + threadIdx.x] =
            ((const uint4 *)tile)[first + threadIdx.x];
}

/* A Source has an `order` and a `payload` type, and these functions:
 *
 * - load_keys(keys, first, length) gives the keys of entries first, first + 32, and so on. Under
 *   so_any_order, an entry that is dropped or past the end has SO_NO_KEY. It returns false, in all
 *   threads, if it has dealt with the whole tile itself.
 * - payload_of(entry, length), unless it has so_no_payload. The entry may be past the end. */
template <typename Source>
static __global__ void SO_LAUNCH_BOUNDS(SO_SPLIT_THREADS, Source::blocks_per_sm)
    split_tiles(const __grid_constant__ so_buckets buckets, const __grid_constant__ Source source) {
    static_assert(SO_SPLIT_THREADS == SO_MAX_BUCKETS, "each thread scans one bucket");
    typedef so_split_memory<Source> Memory;
    Memory &memory = *so_shared_memory<Memory>();
    for (int at = threadIdx.x; at < sizeof memory.order / sizeof(uint4); at += SO_SPLIT_THREADS)
        ((uint4 *)&memory.order)[at] = uint4();

    /* Each warp has consecutive entries. */
    const uint32_t lane = threadIdx.x % SO_WARP;
    const uint32_t first =
        blockIdx.x * SO_TILE_SLOTS + (threadIdx.x - lane) * SO_SPLIT_ITEMS + lane;
    uint32_t items[SO_SPLIT_ITEMS];
    typename Source::payload payloads[SO_SPLIT_ITEMS];
    if (!source.load_keys(items, first, buckets.length)) {
        if (threadIdx.x < buckets.count)
            buckets.segments[threadIdx.x * buckets.tiles + blockIdx.x] = 0;
        return;
    }
#pragma unroll
    for (int at = 0; at < SO_SPLIT_ITEMS; ++at)
        if constexpr (Memory::has_payload)
            payloads[at] = source.payload_of(first + at * SO_WARP, buckets.length);
    __syncthreads();
#pragma unroll
    for (int at = 0; at < SO_SPLIT_ITEMS; ++at) {
        const so_division key = so_divide(items[at], buckets.cells);
        items[at] =
            items[at] == SO_NO_KEY ? SO_MAX_BUCKETS << 16 : key.quotient << 16 | key.remainder;
        memory.order.count(items[at]);
    }
    __syncthreads();

    const uint32_t total = memory.order.total();
    uint32_t offset;
    cub::BlockScan<uint32_t, SO_SPLIT_THREADS, cub::BLOCK_SCAN_WARP_SCANS>(memory.scan)
        .ExclusiveSum(total, offset);
    memory.order.set_offset(offset, total);
    if (threadIdx.x < buckets.count)
        buckets.segments[threadIdx.x * buckets.tiles + blockIdx.x] = offset << 16 | total;
    __syncthreads();
#pragma unroll
    for (int at = 0; at < SO_SPLIT_ITEMS; ++at) {
        const uint32_t slot = memory.order.offset_of(items[at]);
        memory.cells[slot] = (uint16_t)items[at];
        if constexpr (Memory::has_payload)
            memory.payloads[slot] = payloads[at];
    }
    __syncthreads();
    so_write_tile(buckets.cell_by_slot, memory.cells);
    if constexpr (Memory::has_payload)
        so_write_tile(buckets.payload_by_slot, memory.payloads);
}

template <typename Source>
static scatterops_status so_split(so_call *call, const so_buckets &buckets, const Source &source) {
    const so_block block(SO_SPLIT_THREADS, sizeof(so_split_memory<Source>));
    SO_TRY(so_allow_shared(call, split_tiles<Source>, block.shared_bytes));
    SO_TRY(so_launch(call, split_tiles<Source>, buckets.tiles, block, buckets, source));
    return so_scan_segments(call, buckets);
}

/* For a Source: loads the ids of a thread's entries, each checked against `size`. An id that is -1
 * or bad, or is past the end, becomes `otherwise`. `entry_of` turns an item into an entry. */
template <typename EntryOf>
static __device__ __forceinline__ void
so_load_ids(uint32_t (&ids)[SO_SPLIT_ITEMS], const so_entries &entries, uint32_t first,
            uint32_t length, uint32_t otherwise, so_fault_recorder recorder, EntryOf entry_of) {
    const auto entry_at = [&](int at) { return entry_of(min(first + at * SO_WARP, length - 1)); };
    int bad = -1;
    const auto load = [&](const auto *data) {
        int64_t values[SO_SPLIT_ITEMS];
#pragma unroll
        for (int at = 0; at < SO_SPLIT_ITEMS; ++at)
            values[at] = __ldcs(data + entry_at(at) * entries.group.stride);
#pragma unroll
        for (int at = SO_SPLIT_ITEMS - 1; at >= 0; --at) {
            const bool good = so_within(values[at], entries.size);
            bad = good || values[at] == -1 ? bad : at;
            ids[at] = good && first + at * SO_WARP < length ? (uint32_t)values[at] : otherwise;
        }
    };
    if (entries.group.is_int64)
        load((const int64_t *)entries.group.data);
    else
        load((const int32_t *)entries.group.data);
    if (bad >= 0)
        so_record_fault(recorder, so_check_id(so_get(entries.group, entry_at(bad)), entry_at(bad),
                                              entries.size));
}

#endif
