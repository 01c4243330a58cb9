/* From tuples of coordinates to the rows that they name. */
#ifndef SO_COMMON_TUPLES_H
#define SO_COMMON_TUPLES_H

#include "common/fault.h"
#include "common/types.h"

enum { SO_MAX_LEVELS = 31 }; /* each of 2 or more, within SCATTEROPS_MAX_LENGTH */

/* A tuple names row `origin + step * place`. Its place is in a row-major array of `shape`, and its
 * origin follows from where it lies in the grid of tuples. */
typedef struct so_tuples {
    scatterops_array coords;
    bool wraps; /* a negative coordinate counts from the end; otherwise its tuple names row -1 */
    int64_t step;
    /* The grid's dimensions, from the innermost: a size for each but the last, and a step. */
    int levels;
    uint32_t level_sizes[SO_MAX_LEVELS];
    int64_t level_steps[SO_MAX_LEVELS + 1];
    int64_t shape[SCATTEROPS_MAX_DIMS];
} so_tuples;

SO_INLINE int64_t so_origin(const so_tuples *tuples, uint32_t tuple) {
    int64_t origin = 0;
    for (int level = 0; level < tuples->levels; ++level) {
        origin += tuple % tuples->level_sizes[level] * tuples->level_steps[level];
        tuple /= tuples->level_sizes[level];
    }
    return origin + tuple * tuples->level_steps[tuples->levels];
}

/* Takes one more coordinate into a place that started as 0. Once -1, it stays so. */
SO_INLINE int64_t so_take_coord(const so_tuples *tuples, int64_t place, int64_t dim,
                                int64_t value) {
    const int64_t size = tuples->shape[dim];
    const int64_t coord = (int64_t)((uint64_t)value + (value < 0 && tuples->wraps ? size : 0));
    return place >= 0 && so_within(coord, size) ? place * size + coord : -1;
}

SO_INLINE int64_t so_named_row(const so_tuples *tuples, int64_t tuple, int64_t place) {
    return place < 0 ? -1 : so_origin(tuples, (uint32_t)tuple) + place * tuples->step;
}

/* Why a tuple names no row. */
SO_INLINE so_finding so_judge_tuple(const so_tuples *tuples, int64_t tuple) {
    so_finding finding = {SO_NO_FAULT, tuple, 0, 0};
    for (int64_t dim = tuples->coords.inner - 1; dim >= 0; --dim) {
        const int64_t value = so_get(so_row_of(&tuples->coords, tuple), dim);
        if (value < 0 && !tuples->wraps) {
            finding.kind = SO_NO_FAULT;
            break;
        }
        if (so_take_coord(tuples, 0, dim, value) < 0) {
            finding.kind = tuples->wraps ? SO_TUPLE_OUT_OF_RANGE : SO_COORD_OUT_OF_RANGE;
            finding.value = value;
            finding.bound = tuples->shape[dim];
        }
    }
    return finding;
}

/* Gives each tuple's row, or -1. */
typedef struct so_ravel_job {
    so_ids out;
    so_tuples tuples;
} so_ravel_job;

/* Gathers rows that are each one aligned word. */
typedef struct so_look_up_job {
    scatterops_array out, src;
    so_tuples tuples;
} so_look_up_job;

/* On CUDA, the cells of a block's lines, of 4 bytes or for sums of 8, fit in so many. It takes at
 * least so many lines that lie side by side. */
enum { SO_LINES_BYTES = 48 << 10, SO_LINES_MIN_WIDTH = 8 };

/* A scatter of single elements along one axis. `data` and `out` are dense outer x size x inner; the
 * tuples, of one coordinate, and the rows of `src` fill outer x length x inner. */
typedef struct so_line_job {
    scatterops_array out, src;
    const void *data; /* null: zeros */
    int64_t outer, size, length, inner;
    bool adds; /* on CUDA in any order; otherwise the last entry wins */
    so_tuples tuples;
} so_line_job;

#endif
