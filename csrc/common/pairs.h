/* Copies or adds many pairs of arrays, with the work split evenly by bytes.
 *
 * The address space is cut into aligned chunks, and one block handles one chunk of a target. Dense
 * targets that overlap form an "overlap group": one block handles the same chunk of all of them,
 * pair after pair, which keeps their order. A strided target is cut as if it were dense. */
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
    uint32_t first_block;         /* the block that handles the first chunk of dst */
    uint32_t end_block;           /* one past the last block of its overlap group */
    uint16_t first_dim;           /* the slot of its innermost dimension; the others follow */
    uint8_t dims;                 /* 0 if both arrays are dense */
    uint8_t dtype;                /* of src */
    uint8_t dst_bytes, src_bytes; /* of an element; a wider dst is float32 */
} so_pair;

typedef union so_slot {
    so_pair pair;
    so_dim dim;
} so_slot;

typedef struct so_pair_work {
    int32_t pairs, slots; /* the first slots hold pairs, and the rest their dimensions */
    uint32_t blocks;
    bool adds;
    scatterops_scalar alpha; /* its `data`, if set, points to a double */
} so_pair_work;

/* The pairs of one kernel launch. */
typedef struct so_pair_table {
    so_pair_work work;
    so_slot slots[SO_TABLE_SLOTS];
} so_pair_table;

/* A cast alone would be undefined for NaN, and outside the range of int64_t. */
SO_INLINE int64_t so_integer_alpha(scatterops_scalar alpha) {
    if (!alpha.data)
        return alpha.integer;
    const double value = *(const double *)alpha.data;
    if (value >= 0x1p63)
        return INT64_MAX;
    return value > -0x1p63 ? (int64_t)value : INT64_MIN;
}

/* The value of alpha as accumulator type A. */
#define SO_PAIR_ALPHA(A, alpha)                                                                    \
    ((A)0.5 == 0    ? (A)so_integer_alpha(alpha)                                                   \
     : (alpha).data ? (A) * (const double *)(alpha).data                                           \
                    : (A)(alpha).real)

/* The first pair of the overlap group that a block handles. */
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

/* The elements of a pair that a block handles. A count of 0 or less means none. */
typedef struct so_element_range {
    int64_t first, count;
} so_element_range;

SO_INLINE so_element_range so_block_range(const so_pair *pair, uint32_t block) {
    const int64_t start = ((int64_t)block - pair->first_block) * SO_CHUNK_BYTES -
                          (int64_t)((uintptr_t)pair->dst % SO_CHUNK_BYTES);
    const int shift =
        pair->dst_bytes / 2 - pair->dst_bytes / 8 - pair->dst_bytes / 16 * 2; /* log2 */
    const int64_t first = so_max(start, 0) >> shift;
    const so_element_range range = {
        first, so_min(so_max(start + SO_CHUNK_BYTES, 0) >> shift, pair->length) - first};
    return range;
}

/* The addresses of one element in the target and in the source. */
typedef struct so_addresses {
    char *to;
    const char *from;
} so_addresses;

SO_INLINE so_addresses so_addresses_of(const so_pair *pair, const so_slot *slots, int64_t element) {
    so_addresses addresses = {pair->dst, pair->src};
    if (!pair->dims) {
        addresses.to += element * pair->dst_bytes;
        addresses.from += element * pair->src_bytes;
    }
    for (int at = 0; at < pair->dims; ++at) {
        const so_dim dim = slots[pair->first_dim + at].dim;
        const int64_t rest = at + 1 < pair->dims ? element / dim.size : 0;
        addresses.to += (element - rest * dim.size) * dim.dst_stride;
        addresses.from += (element - rest * dim.size) * dim.src_stride;
        element = rest;
    }
    return addresses;
}

#endif
