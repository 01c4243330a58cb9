/* The typed loops. They work on a strip: some adjacent columns of one row, held as accumulators.
 * All other CPU code is the same for every type. */
#ifndef SO_CPU_STRIP_H
#define SO_CPU_STRIP_H

#include "common/reducers.h"
#include "cpu/cpu.h"

enum { SO_STRIP_WIDTH = 256 };

typedef struct so_strip {
    _Alignas(SO_LINE_BYTES) union {
        float as_float[SO_STRIP_WIDTH];
        double as_double[SO_STRIP_WIDTH];
        int64_t as_int64_t[SO_STRIP_WIDTH];
    } values;
    int32_t args[SO_STRIP_WIDTH]; /* kept by SO_CHOICES only */
    int width;
} so_strip;

/* The same columns in every row of an array. */
typedef struct so_columns {
    void *data; /* the first column of row 0 */
    int64_t row_stride, inner_stride;
    const scatterops_scalar *alpha; /* scales what is read */
    /* Null, or as in so_links: by place, which of so many rows is read; and by entry, its alpha. */
    const int32_t *neighbours;
    int64_t rows;
    const char *weights;
    int64_t weight_stride; /* in bytes */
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

/* A task takes the runs that start among its places. This gives a run before the first of them. */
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

/* Folds in the rows that `runs` has at places [first, last). */
typedef void so_fold(so_strip *strip, const so_columns *from, const so_entries *runs, int64_t first,
                     int64_t last);

typedef struct so_strip_loops {
    void (*load)(so_strip *strip, const so_columns *from, int64_t row);
    void (*store)(const so_columns *to, int64_t row, const so_strip *strip);
    void (*divide)(so_strip *strip, int64_t count);
    so_fold *fold[SO_REDUCE_COUNT]; /* by reducer */
} so_strip_loops;

/* By number type. */
extern const so_strip_loops so_loops[];

#endif
