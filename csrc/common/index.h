/* An index as kernels read it. These words are used throughout:
 *
 * An "entry" is a position in the caller's index, and its "id" names the group that it belongs to.
 * Once the entries are sorted by id, a "place" is a position in that sorted order, and a "run" is
 * the consecutive places of one group. For ids 2, 0, 2 the sorted entries are 1, 0, 2, and the run
 * of group 2 is places 1 and 2. */
#ifndef SO_COMMON_INDEX_H
#define SO_COMMON_INDEX_H

#include "common/base.h"

/* A strided vector of int32 or int64. If `data` is null, it reads as 0, 1, 2, ... */
typedef struct so_ids {
    void *data;
    int64_t stride;
    bool is_int64;
} so_ids;

/* The entries of an index, in the order in which a kernel visits them: the caller's, or sorted. */
typedef struct so_entries {
    int64_t length, size;
    so_ids group; /* The id at each place. It has no data if only the offsets are known. */
    /* The entry at each place. It has no data if entries are in the caller's order. */
    so_ids entry;
    int32_t *offsets; /* null, or the place at which each run starts */
} so_entries;

SO_INLINE so_ids so_ids_at(void *data, bool is_int64) {
    const so_ids ids = {data, 1, is_int64};
    return ids;
}

SO_INLINE int64_t so_get(so_ids ids, int64_t at) {
    if (!ids.data)
        return at;
    return ids.is_int64 ? ((const int64_t *)ids.data)[at * ids.stride]
                        : ((const int32_t *)ids.data)[at * ids.stride];
}

SO_INLINE void so_set(so_ids ids, int64_t at, int64_t value) {
    if (ids.is_int64)
        ((int64_t *)ids.data)[at * ids.stride] = value;
    else
        ((int32_t *)ids.data)[at * ids.stride] = (int32_t)value;
}

SO_INLINE bool so_within(int64_t value, int64_t bound) {
    return (uint64_t)value < (uint64_t)bound;
}

/* The size of an index in which every int64 from 0 on is an id: 2^63, as so_within reads it. Only
 * the sort and the rank of sorted entries take it. */
#define SO_UNBOUNDED INT64_MIN

/* A grouped index may have been loaded from a damaged file. So kernels pass its ids and entries
 * through these two functions before they use them as addresses. */

SO_INLINE int64_t so_safe_group(int64_t id, int64_t size) {
    return so_within(id, size) ? id : -1;
}

SO_INLINE int64_t so_safe_entry(int64_t entry, int64_t length) {
    return so_within(entry, length) ? entry : 0;
}

/* Whether `place`, which is in the run of `group`, is the last of that run. */
SO_INLINE bool so_ends_run(const so_entries *runs, int64_t place, int64_t group) {
    return place + 1 == runs->length || so_get(runs->group, place + 1) != group;
}

/* The number of entries in each group: stored as such, or as the differences of offsets. */
typedef struct so_group_sizes {
    const int32_t *counts, *offsets; /* one of them, or neither where the sizes are optional */
} so_group_sizes;

SO_INLINE bool so_has_sizes(so_group_sizes sizes) {
    return sizes.counts || sizes.offsets;
}

/* What a group's mean divides by: its size, but at least 1. */
SO_INLINE int64_t so_mean_divisor(so_group_sizes sizes, int64_t group) {
    return so_max(sizes.counts ? sizes.counts[group]
                               : (int64_t)sizes.offsets[group + 1] - sizes.offsets[group],
                  1);
}

/* How many low bits of an id a radix sort must read. With these bits all set, -1 is larger than
 * every valid id, and so sorts last. */
SO_INLINE int so_id_bits(int64_t size, bool is_int64) {
    int bits = 1;
    while (bits < (is_int64 ? 64 : 32) && size >> bits)
        ++bits;
    return bits;
}

/* Binary search: the first place in [low, high) that holds `value` or more, or else `high`. -1
 * counts as the largest value. */
SO_INLINE int64_t so_search(so_ids sorted, int64_t low, int64_t high, int64_t value) {
    while (low < high) {
        const int64_t middle = (low + high) >> 1;
        if (so_within(so_get(sorted, middle), value))
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Consecutive ranges of entries that are processed separately, such as the point clouds of a
 * batch. */
typedef struct so_frames {
    int64_t count;
    so_ids offsets; /* [count + 1] sorted bounds. Without data, one frame holds all entries. */
} so_frames;

/* The frame that holds an entry, or -1 if there is none. */
SO_INLINE int64_t so_frame_of(so_frames frames, int64_t entry) {
    if (!frames.offsets.data)
        return 0;
    const int64_t next = so_search(frames.offsets, 0, frames.count + 1, entry + 1);
    return so_safe_group(next - 1, frames.count);
}

#endif
