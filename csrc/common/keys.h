/* Gives the distinct rows of integer keys the ids 0, 1, 2, ...
 *
 * In a hash table, each key is owned by whichever of its entries arrives first, which depends on
 * the timing of threads. The other entries record how far before the owner they lie, by an atomic
 * maximum. That finds the key's first entry whatever the timing. A prefix sum over the first
 * entries then numbers the keys in order of first appearance. */
#ifndef SO_COMMON_KEYS_H
#define SO_COMMON_KEYS_H

#include "common/call.h"
#include "common/cells.h"

typedef struct so_number_job {
    scatterops_array keys;
    /* Optional: computes the keys from points first, which saves a kernel launch. */
    so_locate_job locate;
    scatterops_array mask; /* optional */
    bool skips_negative;
    bool sorted;      /* number by value; only for a single frame */
    so_frames frames; /* No key occurs in two frames. Entries outside all frames get -1. */
    int64_t size;     /* the most keys that a frame keeps */

    so_ids ids;                /* may be the keys themselves, if `distinct` has no data */
    scatterops_array distinct; /* optional, and only for one frame */
    int64_t *offsets;          /* null, or [frames + 1] the bounds of each frame's ids */
    int64_t *count;            /* receives the number of ids, if `offsets` is null */
} so_number_job;

typedef struct so_numbering {
    so_number_job job;
    int64_t length, slots;
    /* The low bits of a slot hold its owner. The others hold part of the hash. */
    uint32_t owner_mask;
    uint32_t *table; /* [slots] the owner's entry plus 1, or 0 if the slot is free */
    /* For each owner, from index -1 on: how far before it the key's first entry lies. It follows
     * the table in memory, so that one clear covers both. */
    uint32_t *earlier;
    /* [length + 1] each entry's owner; -1 for a skipped entry, and at the end */
    int32_t *owners;
    /* [length + 1] the number of first entries before each entry, which is a first entry's id. If
     * the job is sorted, that id is then replaced by the key's rank in sorted order. */
    int32_t *numbers;
} so_numbering;

SO_INLINE int64_t so_cleared_bytes(const so_numbering *numbering) {
    return (numbering->slots + 1 + numbering->length) * (int64_t)sizeof(uint32_t);
}

/* Reserves the workspace of the `number_keys` step. */
static inline so_numbering so_take_numbering(so_call *call, const so_number_job *job) {
    const int64_t length = job->keys.rows;
    so_numbering numbering = {.job = *job, .length = length, .slots = 2 * length};
    numbering.owner_mask = UINT32_MAX >> (32 - so_id_bits(length, false));
    numbering.table = (uint32_t *)so_take_workspace(call, so_cleared_bytes(&numbering));
    numbering.earlier = numbering.table + (call->sizing ? 0 : numbering.slots + 1);
    numbering.owners = (int32_t *)so_take_ids(call, length + 1, false).data;
    numbering.numbers = (int32_t *)so_take_ids(call, length + 1, false).data;
    return numbering;
}

SO_INLINE bool so_is_unmasked(const so_number_job *job, int64_t entry) {
    return !job->mask.data || ((const uint8_t *)job->mask.data)[entry * job->mask.row_stride];
}

/* Mixes one more column of a key into its hash, which starts at 0. */
SO_INLINE uint64_t so_hash(uint64_t hash, int64_t value) {
    hash = (hash ^ (uint64_t)value) * UINT64_C(0x9e3779b97f4a7c15);
    return (hash ^ hash >> 32) * UINT64_C(0xd6e8feb86659fd93);
}

/* Negative, zero or positive, as the key of entry `a` is below, at or above that of `b`. */
SO_INLINE int so_compare_keys(const scatterops_array *keys, int64_t a, int64_t b) {
    for (int64_t column = 0; column < keys->inner; ++column) {
        const int64_t of_a = so_get(so_row_of(keys, a), column);
        const int64_t of_b = so_get(so_row_of(keys, b), column);
        if (of_a != of_b)
            return of_a < of_b ? -1 : 1;
    }
    return 0;
}

/* What an entry writes to a free slot. */
SO_INLINE uint32_t so_slot_value(const so_numbering *numbering, int64_t entry, uint64_t hash) {
    return ((uint32_t)hash & ~numbering->owner_mask) | (uint32_t)(entry + 1);
}

/* The owner in slot value `seen`, if it has the same key as the entry in `claim`, or else -1. The
 * hash bits rule out most other keys without reading them. */
SO_INLINE int64_t so_matching_owner(const so_numbering *numbering, uint32_t seen, uint32_t claim) {
    const uint32_t mask = numbering->owner_mask;
    const int64_t owner = (seen & mask) - 1;
    return (seen ^ claim) <= mask &&
                   !so_compare_keys(&numbering->job.keys, owner, (claim & mask) - 1)
               ? owner
               : -1;
}

/* Whether no earlier entry has the same key. It has no branch, so that a scan can have many of
 * these loads in flight. An entry after its owner is not the first, and spares the random read. */
SO_INLINE bool so_is_first(const so_numbering *numbering, int64_t entry) {
    const int64_t owner = numbering->owners[entry];
    return owner - numbering->earlier[owner < entry ? -1 : owner] == entry;
}

/* The first entry with the same key as this one, or -1. The keys must have their numbers. */
SO_INLINE int64_t so_first_of(const so_numbering *numbering, int64_t entry) {
    const int64_t owner = numbering->owners[entry];
    /* Most owners are first entries. Their numbers tell so, and are about to be read anyway. */
    const int32_t *numbers = numbering->numbers;
    if (owner < 0 || (!numbering->job.sorted && numbers[owner + 1] != numbers[owner]))
        return owner;
    return owner - numbering->earlier[owner];
}

/* How many keys the frames before this one have, kept or not. */
SO_INLINE int64_t so_keys_before(const so_numbering *numbering, int64_t frame) {
    return numbering->numbers[so_get(numbering->job.frames.offsets, frame)];
}

/* The number of ids of the frame that ends at offsets[offset]. */
SO_INLINE int64_t so_kept_in_frame_before(const so_numbering *numbering, int64_t offset) {
    if (offset == 0)
        return 0;
    const int64_t keys = so_keys_before(numbering, offset) - so_keys_before(numbering, offset - 1);
    return so_min(keys, numbering->job.size);
}

/* How many times to call so_write_numbering: for each entry, and for each row of `distinct`. */
SO_INLINE int64_t so_numbering_items(const so_numbering *numbering) {
    return so_max(1, so_max(numbering->length, numbering->job.distinct.rows));
}

SO_INLINE void so_write_entry_id(const so_numbering *numbering, int64_t entry) {
    const so_number_job *job = &numbering->job;
    const int64_t first = so_first_of(numbering, entry);
    const int64_t frame = so_frame_of(job->frames, entry);
    int64_t id = first < 0 ? -1 : numbering->numbers[first];
    int64_t start = 0;
    if (frame >= 0 && job->frames.offsets.data) {
        id -= so_keys_before(numbering, frame);
        start = job->offsets[frame];
    }
    const bool kept = so_within(id, job->size);
    so_set(job->ids, entry, kept ? start + id : -1);
    if (job->distinct.data && kept && first == entry)
        for (int64_t column = 0; column < job->distinct.inner; ++column)
            so_set(so_row_of(&job->distinct, id), column,
                   so_get(so_row_of(&job->keys, entry), column));
}

/* Writes one item of the results. The keys must have their numbers, and any frames their
 * offsets. */
SO_INLINE void so_write_numbering(const so_numbering *numbering, int64_t item) {
    const so_number_job *job = &numbering->job;
    const int64_t count = so_min(numbering->numbers[numbering->length], job->size);
    if (item < numbering->length)
        so_write_entry_id(numbering, item);
    if (job->distinct.data && item < job->distinct.rows && item >= count)
        for (int64_t column = 0; column < job->distinct.inner; ++column)
            so_set(so_row_of(&job->distinct, item), column, -1);
    if (item > 0 || job->frames.offsets.data)
        return;
    if (job->offsets)
        job->offsets[0] = 0;
    *(job->offsets ? job->offsets + 1 : job->count) = count;
}

#endif
