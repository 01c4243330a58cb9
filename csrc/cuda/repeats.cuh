/* Atomics on one address are serialised. These tools spare them where ids repeat: merges of a
 * warp's entries, as in a sorted index, and a block's cache of frequent ids. */
#ifndef SO_CUDA_REPEATS_CUH
#define SO_CUDA_REPEATS_CUH

#include "cuda/cuda.cuh"

/* A key names a place that entries are reduced into. This one marks a thread without an entry. */
enum : uint32_t { SO_NO_KEY = UINT32_MAX };

/* If many of a warp's threads have the same key as the thread `distance` before, merges each such
 * sequence into its first thread, and sets the others' keys to SO_NO_KEY. The whole warp calls
 * this, and so `merge(step, takes)`. That fetches the value of the thread `step` further on, and
 * merges it into the thread's own if `takes` is set. */
template <typename Merge>
static __device__ __forceinline__ void so_merge_neighbours(uint32_t &key, int distance,
                                                           Merge merge) {
    const int thread = threadIdx.x % SO_WARP;
    const bool follows = (__shfl_up_sync(UINT32_MAX, key, distance) == key) & (thread >= distance) &
                         (key != SO_NO_KEY);
    const unsigned followers = __ballot_sync(UINT32_MAX, follows);
    if (__popc(followers) < SO_MERGE_MIN_FOLLOWERS)
        return;
    unsigned reaches = followers >> distance; /* threads with the same key `step` threads on */
    for (int step = distance; reaches; reaches &= reaches >> step, step *= 2)
        merge(step, reaches >> thread & 1);
    key = follows ? SO_NO_KEY : key;
}

/* As so_merge_neighbours, for values that a whole warp reduces in one instruction. For each key
 * that many threads have, adjacent or not, all threads call `merge(takes_part)`. That gives the
 * threads with the key their joint value, and only one of them keeps its key. */
template <typename Merge>
static __device__ __forceinline__ void so_merge_frequent(uint32_t &key, Merge merge) {
    const uint32_t before = __shfl_up_sync(UINT32_MAX, key, 1); /* lane 0 gets its own */
    unsigned followers = __ballot_sync(UINT32_MAX, before == key && key != SO_NO_KEY) & ~1U;
    while (__popc(followers) >= SO_MERGE_MIN_REPEATS) {
        /* The first of two followers in a row, which skips the stray pairs of a rare key. */
        const int lane = __ffs(followers & followers >> 1) - 1;
        if (lane < 0)
            return;
        const bool takes_part = key == __shfl_sync(UINT32_MAX, key, lane);
        const unsigned peers = __ballot_sync(UINT32_MAX, takes_part);
        merge(takes_part);
        key = takes_part && threadIdx.x % SO_WARP != lane ? SO_NO_KEY : key;
        followers &= ~peers;
    }
}

/* A hash that depends on the block, so keys that collide in one block's cache do not in the
 * next's. */
static __device__ __forceinline__ uint32_t so_block_hash(uint32_t key) {
    return key * ((blockIdx.x * 2 + 1) * 0x9e3779b1U);
}

/* Whether the key may use the cache slot whose owner is in shared memory at `owner`. A free slot
 * holds SO_NO_KEY. It belongs to the first key that asks, and a frequent key nearly always does. */
static __device__ __forceinline__ bool so_claim_slot(uint32_t *owner, uint32_t key) {
    uint32_t seen = *(volatile uint32_t *)owner;
    if (seen == SO_NO_KEY)
        seen = atomicCAS(owner, SO_NO_KEY, key);
    return seen == key || seen == SO_NO_KEY;
}

#endif
