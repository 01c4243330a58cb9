/* The loops that depend on the number type. Each works on the accumulators of up to
 * SO_MAX_ACCUMULATORS adjacent columns, so the code that calls them is the same for every type. */
#ifndef SO_CPU_ROW_LOOPS_H
#define SO_CPU_ROW_LOOPS_H

#include "common/reducers.h"
#include "cpu/cpu.h"

enum { SO_MAX_ACCUMULATORS = 256 };

typedef struct so_accumulators {
    _Alignas(SO_CACHE_LINE_BYTES) union {
        float as_float[SO_MAX_ACCUMULATORS];
        double as_double[SO_MAX_ACCUMULATORS];
        int64_t as_int64_t[SO_MAX_ACCUMULATORS];
    } values;
    int32_t args[SO_MAX_ACCUMULATORS]; /* only for min and max */
    int width;
} so_accumulators;

static const scatterops_scalar so_one = {.real = 1, .integer = 1};

/* A range of columns, in every row of an array. */
typedef struct so_columns {
    void *data; /* the first column of row 0 */
    int64_t row_stride, inner_stride;
    const scatterops_scalar *alpha; /* scales what is read */
    /* For an SpMM, as in so_spmm: the row to read at each place, of `rows` in all, and each entry's
     * weight, which replaces alpha. Otherwise null. */
    const int32_t *neighbours;
    int64_t rows;
    const char *weights;
    int64_t weight_stride; /* in bytes */
    so_group_sizes divisors;
} so_columns;

static inline so_columns so_columns_of(const scatterops_array *array, int64_t outer, int64_t inner,
                                       const scatterops_scalar *alpha) {
    return (so_columns){so_address(array, outer, 0, inner), array->row_stride, array->inner_stride,
                        .alpha = alpha};
}

static inline int64_t so_row_at(const so_entries *runs, int64_t place) {
    return so_safe_entry(so_get(runs->entry, place), runs->length);
}

static inline int64_t so_source_at(const so_columns *from, const so_entries *runs, int64_t place) {
    return from->neighbours ? so_safe_entry(from->neighbours[place], from->rows)
                            : so_row_at(runs, place);
}

/* The places of a group's entries. */
typedef struct so_run {
    int64_t group, first, last;
} so_run;

/* A task handles the runs that start among its places. This gives an empty run just before the
 * first of them, for so_next_run. */
static inline so_run so_before_runs(const so_entries *runs, int64_t first, int64_t last) {
    while (first > 0 && first < last &&
           so_get(runs->group, first) == so_get(runs->group, first - 1))
        ++first;
    return (so_run){-1, first, first};
}

/* Moves on to the next run of a group, and returns whether it starts before `last`. */
static inline bool so_next_run(const so_entries *runs, so_run *run, int64_t last) {
    while (run->last < last) {
        *run = (so_run){so_get(runs->group, run->last), run->last, run->last + 1};
        while (run->last < runs->length && so_get(runs->group, run->last) == run->group)
            ++run->last;
        if (so_within(run->group, runs->size))
            return true;
    }
    return false;
}

/* Reduces the rows at places [first, last) into the accumulators. */
typedef void so_reduce_rows(so_accumulators *accumulators, const so_columns *from,
                            const so_entries *runs, int64_t first, int64_t last);

typedef struct so_row_loops {
    void (*load)(so_accumulators *accumulators, const so_columns *from, int64_t row);
    void (*store)(const so_columns *to, int64_t row, const so_accumulators *accumulators);
    void (*divide)(so_accumulators *accumulators, int64_t count);
    so_reduce_rows *reduce[SO_REDUCE_COUNT]; /* by reducer */
} so_row_loops;

/* By number type. */
extern const so_row_loops so_loops[];

#endif
