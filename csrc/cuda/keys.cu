/* Numbers distinct keys, as common/keys.h describes. */
#include <cub/device/device_merge_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "cuda/cooperative.cuh"
#include "cuda/cub.cuh"

/* ---- Kernels ---- */

/* The owner in a slot, which this entry becomes if the slot is free. -1 if another key has it. */
static __device__ __forceinline__ int32_t try_slot(const so_numbering &numbering, int64_t slot,
                                                   int32_t entry, uint32_t claim) {
    /* A taken slot never changes, so the L1 cache may serve it, and then serves the next slots too.
     * Reading before the atomic saves a frequent key's entries from contending for it. */
    uint32_t seen = __ldca(&numbering.table[slot]);
    if (!seen)
        seen = __ldcg(&numbering.table[slot]);
    if (!seen)
        seen = atomicCAS(&numbering.table[slot], 0, claim);
    return seen ? (int32_t)so_matching_owner(&numbering, seen, claim) : entry;
}

/* The table must have room for all keys to be distinct, but there are usually far fewer. Spread
 * over a large table, they would fall out of the cache. So there, a key first tries a few slots
 * near the table's start, and otherwise goes to the rest. */
static __device__ int32_t find_owner(const so_numbering &numbering, int32_t entry, uint64_t hash) {
    const uint32_t claim = so_slot_value(&numbering, entry, hash), high = (uint32_t)(hash >> 32);
    const uint32_t cached = numbering.slots >= 4 * SO_KEY_CACHED_SLOTS ? SO_KEY_CACHED_SLOTS : 0;
    const uint32_t rest = (uint32_t)numbering.slots - cached;
    uint32_t tries = cached ? SO_KEY_CACHED_TRIES : 0;
    uint32_t slot = __umulhi(high, cached ? cached : rest);
    for (;;) {
        const int32_t owner = try_slot(numbering, slot, entry, claim);
        if (owner >= 0)
            return owner;
        if (tries == 0)
            slot = slot + 1 == numbering.slots ? cached : slot + 1;
        else if (--tries == 0)
            slot = cached + __umulhi(high, rest);
        else /* the next of the same sector */
            slot =
                slot / SO_KEY_CACHED_TRIES * SO_KEY_CACHED_TRIES + (slot + 1) % SO_KEY_CACHED_TRIES;
    }
}

/* Among a warp's entries with the same key, only the first goes to the table. */
static __device__ __forceinline__ void insert(const so_numbering &numbering, int64_t item) {
    const so_number_job &job = numbering.job;
    const int32_t entry = (int32_t)item;
    const bool exists = item < numbering.length;
    bool takes_part = exists && so_is_unmasked(&job, entry);
    uint32_t peers = UINT32_MAX;
    uint64_t hash = 0;
    for (int64_t column = 0; column < job.keys.inner; ++column) {
        const int64_t value = exists ? so_get(so_row_of(&job.keys, entry), column) : 0;
        takes_part &= value >= 0 || !job.skips_negative;
        peers &= __match_any_sync(UINT32_MAX, value);
        hash = so_hash(hash, value);
    }
    const int leader = __ffs(peers & __ballot_sync(UINT32_MAX, takes_part)) - 1;
    int32_t owner = -1;
    if (leader == threadIdx.x % SO_WARP) {
        owner = find_owner(numbering, entry, hash);
        if (entry < owner)
            atomicMax(&numbering.earlier[owner], (uint32_t)(owner - entry));
    }
    owner = __shfl_sync(UINT32_MAX, owner, leader);
    if (item <= numbering.length)
        numbering.owners[entry] = takes_part ? owner : -1;
}

enum { OWNER_STAGES = 2 };

static __global__ void SO_COOPERATIVE_BOUNDS
find_owners(const __grid_constant__ so_numbering numbering, int stage) {
    const so_locate_job &locate = numbering.job.locate;
    const auto prepare = [&] {
        so_grid_stride_loop(locate.out.rows, [&](int64_t point) {
            if (point < locate.out.rows)
                so_locate_point(&locate, point);
        });
        so_clear_vectors(numbering.table, so_cleared_bytes(&numbering));
    };
    so_run_stages(stage, prepare, [&] {
        so_grid_stride_loop(numbering.length + 1, [&](int64_t item) { insert(numbering, item); });
    });
}

/* The hash table is no longer needed, and is reused: for the keys' first entries, padded with
 * -1. */
static __global__ void collect_firsts(const __grid_constant__ so_numbering numbering) {
    const int64_t entry = so_thread();
    if (entry >= numbering.length)
        return;
    int32_t *firsts = (int32_t *)numbering.table;
    if (numbering.numbers[entry + 1] != numbering.numbers[entry])
        firsts[numbering.numbers[entry]] = (int32_t)entry;
    if (entry >= numbering.numbers[numbering.length])
        firsts[entry] = -1;
}

static __global__ void renumber(const __grid_constant__ so_numbering numbering) {
    if (so_thread() < numbering.numbers[numbering.length])
        numbering.numbers[numbering.table[so_thread()]] = (int32_t)so_thread();
}

static __global__ void write_ids(const __grid_constant__ so_numbering numbering) {
    so_write_numbering(&numbering, so_thread());
}

struct is_first {
    so_numbering numbering;
    __host__ __device__ int32_t operator()(int64_t entry) const {
        return so_is_first(&numbering, entry);
    }
};

struct kept_at {
    so_numbering numbering;
    __host__ __device__ int64_t operator()(int64_t offset) const {
        return so_kept_in_frame_before(&numbering, offset);
    }
};

/* Orders entries, with -1 last. CUB may also hand it the unset items of a partial tile. */
struct by_key {
    scatterops_array keys;
    __device__ bool operator()(int32_t a, int32_t b) const {
        return so_within(a, keys.rows) &&
               (!so_within(b, keys.rows) || so_compare_keys(&keys, a, b) < 0);
    }
};

/* ---- Launchers ---- */

static scatterops_status renumber_by_value(so_call *call, const so_numbering &numbering) {
    const unsigned blocks = so_blocks(numbering.length, SO_BLOCK);
    SO_TRY(so_launch(call, collect_firsts, blocks, SO_BLOCK, numbering));
    SO_TRY(so_run_cub(call, [&](void *scratch, size_t &bytes) {
        return cub::DeviceMergeSort::SortKeys(scratch, bytes, (int32_t *)numbering.table,
                                              numbering.length, by_key{numbering.job.keys},
                                              so_stream(call));
    }));
    return so_launch(call, renumber, blocks, SO_BLOCK, numbering);
}

scatterops_status so_cuda_number_keys(so_call *call, const so_number_job *job) {
    const so_numbering numbering = so_take_numbering(call, job);
    SO_TRY(so_launch_stages(call, find_owners, OWNER_STAGES, numbering.length + 1, numbering));
    SO_TRY(so_run_cub(call, [&](void *scratch, size_t &bytes) {
        return cub::DeviceScan::ExclusiveSum(scratch, bytes, so_values_of(is_first{numbering}),
                                             numbering.numbers, (uint32_t)numbering.length + 1,
                                             so_stream(call));
    }));
    if (job->sorted && numbering.length > 0)
        SO_TRY(renumber_by_value(call, numbering));
    if (job->frames.offsets.data)
        SO_TRY(so_run_cub(call, [&](void *scratch, size_t &bytes) {
            return cub::DeviceScan::InclusiveSum(scratch, bytes, so_values_of(kept_at{numbering}),
                                                 job->offsets, (uint32_t)job->frames.count + 1,
                                                 so_stream(call));
        }));
    return so_launch(call, write_ids, so_blocks(so_numbering_items(&numbering), SO_BLOCK), SO_BLOCK,
                     numbering);
}
