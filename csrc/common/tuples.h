/* From tuples of coordinates to the rows that they name. */
#ifndef SO_COMMON_TUPLES_H
#define SO_COMMON_TUPLES_H

#include "common/divider.h"
#include "common/fault.h"
#include "common/types.h"

enum { SO_MAX_LEVELS = 31 }; /* enough, as each level has a size of 2 or more */

/* What a negative coordinate means. */
typedef enum so_negatives {
    SO_SKIP_NEGATIVES, /* its tuple names row -1 */
    SO_SKIP_MINUS_ONE, /* likewise, but any other than -1 is a fault */
    SO_WRAP_NEGATIVES  /* it counts from the end */
} so_negatives;

/* The coordinates of a tuple are raveled to a "place" in a row-major array of `shape`, and the
 * tuple names row `origin + step * place`. The origin depends on where the tuple itself lies in its
 * grid: for GatherND with batches, it is the first row of the tuple's batch. */
typedef struct so_tuples {
    scatterops_array coords; /* the stored tuples */
    int64_t length;          /* the number of tuples, with their repeats */
    /* If that is more than are stored: how many consecutive ones are repeated, and how often. */
    so_divider run, repeats;
    so_negatives negatives;
    int64_t step;
    /* The dimensions of the grid, from the innermost, with contiguous ones merged. Each has a step
     * in rows, and each but the outermost has a size. */
    int levels;
    so_divider level_sizes[SO_MAX_LEVELS];
    int64_t level_steps[SO_MAX_LEVELS + 1];
    int64_t shape[SCATTEROPS_MAX_DIMS];
} so_tuples;

SO_INLINE bool so_has_repeats(const so_tuples *tuples) {
    return tuples->length > tuples->coords.rows;
}

/* The row of `coords` that holds a tuple. */
SO_INLINE uint32_t so_stored_tuple(const so_tuples *tuples, uint32_t tuple) {
    if (!so_has_repeats(tuples))
        return tuple;
    const so_division in_run = so_divide(tuple, tuples->run);
    return so_divide(in_run.quotient, tuples->repeats).quotient * tuples->run.divisor +
           in_run.remainder;
}

SO_INLINE int64_t so_origin(const so_tuples *tuples, uint32_t tuple) {
    int64_t origin = 0;
    for (int level = 0; level < tuples->levels; ++level) {
        const so_division division = so_divide(tuple, tuples->level_sizes[level]);
        origin += division.remainder * tuples->level_steps[level];
        tuple = division.quotient;
    }
    return origin + tuple * tuples->level_steps[tuples->levels];
}

/* Ravels one more coordinate into `place`, which starts at 0. The result is -1 if this coordinate
 * or an earlier one is out of range. */
SO_INLINE int64_t so_append_coord(const so_tuples *tuples, int64_t place, int64_t dim,
                                  int64_t value) {
    const int64_t size = tuples->shape[dim];
    const bool wraps = tuples->negatives == SO_WRAP_NEGATIVES;
    const int64_t coord = (int64_t)((uint64_t)value + (value < 0 && wraps ? size : 0));
    return place >= 0 && so_within(coord, size) ? place * size + coord : -1;
}

SO_INLINE int64_t so_tuple_row(const so_tuples *tuples, int64_t tuple, int64_t place) {
    return place < 0 ? -1 : so_origin(tuples, (uint32_t)tuple) + place * tuples->step;
}

/* Finds the first coordinate of a stored tuple that is out of range, if any. */
SO_INLINE so_index_error so_check_coordinates(const so_tuples *tuples, int64_t tuple) {
    so_index_error error = {SO_NO_FAULT, tuple, 0, 0};
    for (int64_t dim = tuples->coords.inner - 1; dim >= 0; --dim) {
        const int64_t value = so_get(so_row_of(&tuples->coords, tuple), dim);
        if (tuples->negatives == SO_SKIP_MINUS_ONE && value == -1)
            continue;
        if (tuples->negatives == SO_SKIP_NEGATIVES && value < 0) {
            error.kind = SO_NO_FAULT;
            break;
        }
        if (so_append_coord(tuples, 0, dim, value) < 0) {
            error.kind = tuples->negatives == SO_WRAP_NEGATIVES   ? SO_TUPLE_OUT_OF_RANGE
                         : tuples->negatives == SO_SKIP_MINUS_ONE ? SO_ID_OUT_OF_RANGE
                                                                  : SO_COORD_OUT_OF_RANGE;
            error.value = value;
            error.bound = tuples->shape[dim];
        }
    }
    return error;
}

/* Writes the row that each tuple names, or -1. */
typedef struct so_ravel_job {
    so_ids out;
    so_tuples tuples;
} so_ravel_job;

/* Gathers by tuples in one pass. Each row must be one aligned word of up to 16 bytes. */
typedef struct so_tuple_gather_job {
    scatterops_array out, src;
    so_tuples tuples;
} so_tuple_gather_job;

/* On CUDA, a block's slices must fit in SO_AXIS_SHARED_BYTES of shared memory, at 4 bytes an
 * element, or 8 for 64-bit sums. It takes at least SO_AXIS_MIN_SLICES neighbouring slices, so that
 * its loads coalesce. */
enum { SO_AXIS_SHARED_BYTES = 48 << 10, SO_AXIS_MIN_SLICES = 8 };

/* A scatter of single elements along one axis, as in ScatterElements. A "slice" is the elements
 * that differ only in their position along that axis. `data` and `out` are dense, outer x size x
 * inner. The tuples have one coordinate; they and `src` are outer x length x inner. */
typedef struct so_axis_scatter_job {
    scatterops_array out, src;
    const void *data; /* the values that `out` starts from; null for zeros */
    int64_t outer, size, length, inner;
    bool adds; /* Add the entries, on CUDA in any order. Otherwise the last entry wins. */
    so_tuples tuples;
} so_axis_scatter_job;

#endif
