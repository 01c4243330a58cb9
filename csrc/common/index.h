/* An index as kernels read it. */
#ifndef SO_COMMON_INDEX_H
#define SO_COMMON_INDEX_H

#include "common/base.h"

/* A vector of int32 or int64. With no data it counts 0, 1, 2, ... */
typedef struct so_ids {
    void *data;
    int64_t stride;
    bool wide;
} so_ids;

/* Entries in the order in which a kernel visits them. Once sorted, each group is one run. */
typedef struct so_entries {
    int64_t length, size;
    so_ids group;     /* the id at each place; no data where only the offsets tell it */
    so_ids entry;     /* the entry at each place */
    int32_t *offsets; /* null, or the place at which each run starts */
} so_entries;

SO_INLINE so_ids so_ids_at(void *data, bool wide) {
    const so_ids ids = {data, 1, wide};
    return ids;
}

SO_INLINE int64_t so_get(so_ids ids, int64_t at) {
    if (!ids.data)
        return at;
    return ids.wide ? ((const int64_t *)ids.data)[at * ids.stride]
                    : ((const int32_t *)ids.data)[at * ids.stride];
}

SO_INLINE void so_set(so_ids ids, int64_t at, int64_t value) {
    if (ids.wide)
        ((int64_t *)ids.data)[at * ids.stride] = value;
    else
        ((int32_t *)ids.data)[at * ids.stride] = (int32_t)value;
}

SO_INLINE bool so_within(int64_t value, int64_t bound) {
    return (uint64_t)value < (uint64_t)bound;
}

/* A grouped index may have come from a damaged file, so its contents never address memory
 * unchecked either: they pass through these two. */

SO_INLINE int64_t so_safe_group(int64_t id, int64_t size) {
    return so_within(id, size) ? id : -1;
}

SO_INLINE int64_t so_safe_entry(int64_t entry, int64_t length) {
    return so_within(entry, length) ? entry : 0;
}

/* How many low bits a sort must read. All ones is past every id, which puts -1 last. */
SO_INLINE int so_id_bits(int64_t size, bool wide) {
    int bits = 1;
    while (size >> bits && (wide || bits < 32))
        ++bits;
    return bits;
}

/* The first place in [low, high) that holds `value` or more, or else `high`. -1 is the largest. */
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

/* Stretches of entries that are treated apart, such as the point clouds of a batch. */
typedef struct so_frames {
    int64_t count;
    so_ids offsets; /* [count + 1], rising; no data: one frame holds all */
} so_frames;

/* -1 for an entry in no frame. */
SO_INLINE int64_t so_frame_of(so_frames frames, int64_t entry) {
    if (!frames.offsets.data)
        return 0;
    const int64_t next = so_search(frames.offsets, 0, frames.count + 1, entry + 1);
    return so_safe_group(next - 1, frames.count);
}

#endif
