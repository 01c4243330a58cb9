/* Rows of any float type and any strides, as contiguous doubles. Code that computes on these is the
 * same for every type, and its long sums do not drift. */
#ifndef SO_CPU_DOUBLES_H
#define SO_CPU_DOUBLES_H

#include "cpu/cpu.h"

/* Columns [first, first + count) of one head of a row. */
typedef struct so_segment {
    int64_t head, first, count;
} so_segment;

void so_read_segment(double *values, const scatterops_array *array, int64_t row,
                     so_segment segment);
void so_write_segment(const scatterops_array *array, int64_t row, so_segment segment,
                      const double *values);

/* The same for all heads of a row, one after the other. These do nothing for an absent array. */
void so_read_row(double *values, const scatterops_array *array, int64_t row);
void so_write_row(const scatterops_array *array, int64_t row, const double *values);

static inline double so_dot_product(const double *a, const double *b, int64_t count) {
    enum { LANES = 8 }; /* fixed, so that every instruction set adds in the same order */
    double sums[LANES] = {0};
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES)
        for (int lane = 0; lane < LANES; ++lane)
            sums[lane] += a[at + lane] * b[at + lane];
    double rest = 0;
    for (; at < count; ++at)
        rest += a[at] * b[at];
    for (int lane = 0; lane < LANES / 2; ++lane)
        sums[lane] += sums[lane + LANES / 2];
    return rest + ((sums[0] + sums[2]) + (sums[1] + sums[3]));
}

static inline void so_add_scaled(double *restrict sums, double factor, const double *values,
                                 int64_t count) {
    for (int64_t at = 0; at < count; ++at)
        sums[at] += factor * values[at];
}

/* Loops prefetch the rows of the edge that is this many places ahead. */
enum { SO_EDGES_AHEAD = 4 };

SO_PREFETCHER so_prefetch_row(const scatterops_array *array, int64_t row) {
    if (array->data && array->inner_stride == 1 && array->outer_stride <= array->inner) {
        const int64_t elements = (array->outer - 1) * array->outer_stride + array->inner;
        so_prefetch(so_address(array, 0, row, 0),
                    so_min(elements * so_element_bytes(array->dtype), SO_PREFETCH_BYTES));
    }
}

#endif
