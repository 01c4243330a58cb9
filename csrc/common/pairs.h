/* Copies or adds many pairs of arrays, with the work split by bytes.
 *
 * Memory is cut into aligned chunks, and a block takes one chunk of a target. Dense targets that
 * overlap form a bundle: a block takes one chunk of all of them, pair after pair. A target with
 * gaps is cut as if it had none. */
#ifndef SO_COMMON_PAIRS_H
#define SO_COMMON_PAIRS_H

#include "common/types.h"

enum {
    SO_CHUNK_BYTES = 16 << 10,
    SO_TABLE_SLOTS = 800 /* what fits in a kernel's parameters */
};

typedef struct so_dim {
    int64_t size, dst_stride, src_stride; /* in bytes */
} so_dim;

typedef struct so_pair {
    char *dst;
    const char *src;
    int64_t length;
    uint32_t first_block;         /* that has the chunk in which dst starts */
    uint32_t end_block;           /* of its bundle */
    uint16_t first_dim;           /* a slot; they go from the innermost */
    uint8_t dims;                 /* 0: both are dense */
    uint8_t dtype;                /* of src */
    uint8_t dst_bytes, src_bytes; /* of an element; a wider dst is float32 */
} so_pair;

typedef union so_slot {
    so_pair pair;
    so_dim dim;
} so_slot;

typedef struct so_pair_work {
    int32_t pairs, slots; /* the pairs come first */
    uint32_t blocks;
    bool adds;
    scatterops_scalar alpha; /* whose data is a double */
} so_pair_work;

/* Pairs that can run at once. */
typedef struct so_pair_table {
    so_pair_work work;
    so_slot slots[SO_TABLE_SLOTS];
} so_pair_table;

/* As accumulator type A. */
#define SO_PAIR_ALPHA(A, alpha)                                                                    \
    ((alpha).data  ? (A) * (const double *)(alpha).data                                            \
     : (A)0.5 == 0 ? (A)(alpha).integer                                                            \
                   : (A)(alpha).real)

/* The first pair of a block's bundle. */
SO_INLINE int so_first_pair(const so_pair_work *work, const so_slot *slots, uint32_t block) {
    int low = 0;
    for (int high = work->pairs - 1; low < high;) {
        const int middle = (low + high) >> 1;
        if (slots[middle].pair.end_block <= block)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* The elements of a pair that a block takes. The count may be negative. */
typedef struct so_piece {
    int64_t first, count;
} so_piece;

SO_INLINE so_piece so_piece_of(const so_pair *pair, uint32_t block) {
    const int64_t start = ((int64_t)block - pair->first_block) * SO_CHUNK_BYTES -
                          (int64_t)((uintptr_t)pair->dst % SO_CHUNK_BYTES);
    const int shift =
        pair->dst_bytes / 2 - pair->dst_bytes / 8 - pair->dst_bytes / 16 * 2; /* log2 */
    const int64_t first = so_max(start, 0) >> shift;
    const so_piece piece = {
        first, so_min(so_max(start + SO_CHUNK_BYTES, 0) >> shift, pair->length) - first};
    return piece;
}

/* Where an element of a pair is. */
typedef struct so_ends {
    char *to;
    const char *from;
} so_ends;

SO_INLINE so_ends so_ends_of(const so_pair *pair, const so_slot *slots, int64_t element) {
    so_ends ends = {pair->dst, pair->src};
    if (!pair->dims) {
        ends.to += element * pair->dst_bytes;
        ends.from += element * pair->src_bytes;
    }
    for (int at = 0; at < pair->dims; ++at) {
        const so_dim dim = slots[pair->first_dim + at].dim;
        const int64_t rest = at + 1 < pair->dims ? element / dim.size : 0;
        ends.to += (element - rest * dim.size) * dim.dst_stride;
        ends.from += (element - rest * dim.size) * dim.src_stride;
        element = rest;
    }
    return ends;
}

#endif
