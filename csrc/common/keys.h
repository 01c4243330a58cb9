/* Numbers the distinct rows of integer keys.
 *
 * A hash table gives each key an owner: whichever of its entries comes to the table first. The
 * others note how much earlier than the owner they are, which finds the key's first entry whatever
 * the timing. A scan over first entries then numbers the keys. */
#ifndef SO_COMMON_KEYS_H
#define SO_COMMON_KEYS_H

#include "common/cells.h"

typedef struct so_number_job {
    scatterops_array keys;
    so_locate_job locate;  /* optional: makes the keys, which spares a launch of its own */
    scatterops_array mask; /* optional */
    bool skips_negative;
    bool sorted;      /* only for one frame */
    so_frames frames; /* no key is in two, and entries in none take no part */
    int64_t size;     /* the most keys that a frame keeps */

    so_ids ids;                /* may be the keys themselves, if `distinct` has no data */
    scatterops_array distinct; /* optional, and only for one frame */
    int64_t *offsets;          /* null, or [frames + 1] the bounds of each frame's ids */
    int64_t *count;            /* in place of `offsets`, for one frame */
} so_number_job;

typedef struct so_numbering {
    so_number_job job;
    int64_t length, slots;
    uint32_t owner_mask; /* the low bits of a slot; the others come from the hash */
    uint32_t *table;     /* [slots] an owner plus 1, or 0 */
    uint32_t *earlier;   /* by owner, from -1 on. It follows the table, and both start as zeros. */
    int32_t *owners;     /* [length + 1] -1 for an entry that takes no part, and last */
    int32_t *numbers;    /* [length + 1] how many first entries are before; by value once sorted */
} so_numbering;

SO_INLINE int64_t so_cleared_bytes(const so_numbering *numbering) {
    return (numbering->slots + 1 + numbering->length) * (int64_t)sizeof(uint32_t);
}

SO_INLINE bool so_is_unmasked(const so_number_job *job, int64_t entry) {
    return !job->mask.data || ((const uint8_t *)job->mask.data)[entry * job->mask.row_stride];
}

/* Takes one more column into a hash that started as 0. */
SO_INLINE uint64_t so_hash(uint64_t hash, int64_t value) {
    hash = (hash ^ (uint64_t)value) * UINT64_C(0x9e3779b97f4a7c15);
    return (hash ^ hash >> 32) * UINT64_C(0xd6e8feb86659fd93);
}

SO_INLINE int64_t so_first_slot(const so_numbering *numbering, uint64_t hash) {
    return (int64_t)((hash >> 32) * (uint64_t)numbering->slots >> 32);
}

SO_INLINE int64_t so_next_slot(const so_numbering *numbering, int64_t slot) {
    return slot + 1 == numbering->slots ? 0 : slot + 1;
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
SO_INLINE uint32_t so_claim(const so_numbering *numbering, int64_t entry, uint64_t hash) {
    return ((uint32_t)hash & ~numbering->owner_mask) | (uint32_t)(entry + 1);
}

/* The owner in a slot, if it has the key of the entry that would make `claim`, or else -1. The bits
 * of the hash mostly spare a read of another key. */
SO_INLINE int64_t so_match(const so_numbering *numbering, uint32_t seen, uint32_t claim) {
    const uint32_t mask = numbering->owner_mask;
    const int64_t owner = (seen & mask) - 1;
    return (seen ^ claim) <= mask &&
                   !so_compare_keys(&numbering->job.keys, owner, (claim & mask) - 1)
               ? owner
               : -1;
}

/* The first entry with the key of this one, or -1. With no branch, a scan has many in flight. */
SO_INLINE int64_t so_first_of(const so_numbering *numbering, int64_t entry) {
    const int64_t owner = numbering->owners[entry];
    return owner - numbering->earlier[owner];
}

/* How many keys the frames before this one have, kept or not. */
SO_INLINE int64_t so_keys_before(const so_numbering *numbering, int64_t frame) {
    return numbering->numbers[so_get(numbering->job.frames.offsets, frame)];
}

/* What the frame that ends at an offset adds to the ids. */
SO_INLINE int64_t so_kept_at(const so_numbering *numbering, int64_t offset) {
    if (offset == 0)
        return 0;
    const int64_t keys = so_keys_before(numbering, offset) - so_keys_before(numbering, offset - 1);
    return so_min(keys, numbering->job.size);
}

/* How many items so_label takes. */
SO_INLINE int64_t so_label_count(const so_numbering *numbering) {
    return so_max(1, so_max(numbering->length, numbering->job.distinct.rows));
}

SO_INLINE void so_label_entry(const so_numbering *numbering, int64_t entry) {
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

/* Writes the results, once the keys have their numbers and any frames their offsets. */
SO_INLINE void so_label(const so_numbering *numbering, int64_t item) {
    const so_number_job *job = &numbering->job;
    const int64_t count = so_min(numbering->numbers[numbering->length], job->size);
    if (item < numbering->length)
        so_label_entry(numbering, item);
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
