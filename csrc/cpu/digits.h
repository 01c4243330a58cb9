/* Counts one radix digit of the ids in each chunk of an index, for the sort and for ranks. The
 * results of those do not depend on the number of chunks. */
#ifndef SO_CPU_DIGITS_H
#define SO_CPU_DIGITS_H

#include "cpu/cpu.h"

typedef struct so_digits {
    so_entries from;
    int shift, bits;
    int64_t chunks;
    int32_t *counts; /* by chunk and then by digit */
} so_digits;

/* Chooses the chunks, and reserves workspace for their counters. */
so_digits so_take_digits(so_call *call, so_entries from, int bits);

scatterops_status so_count_digits(so_call *call, const so_digits *digits);

static inline int32_t *so_counts_of(const so_digits *digits, int64_t chunk) {
    return digits->counts + (chunk << digits->bits);
}

static inline uint64_t so_digit_of(const so_digits *digits, int64_t id) {
    return (uint64_t)id >> digits->shift & ((UINT64_C(1) << digits->bits) - 1);
}

static inline int64_t so_chunk_start(const so_digits *digits, int64_t chunk) {
    return digits->from.length * chunk / digits->chunks;
}

#endif
