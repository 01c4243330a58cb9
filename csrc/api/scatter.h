#ifndef SO_API_SCATTER_H
#define SO_API_SCATTER_H

#include "api/arguments.h"

typedef struct so_scatter_job {
    scatterops_array out, src, arg;
    scatterops_scalar alpha;
    const scatterops_index *index;
    const scatterops_scatter_options *options;
    const so_tuples *tuples; /* null, or replaces the ids if so_adds_by_tuples allows it */
    so_spmm spmm;            /* optional, and only with a grouped index */
} so_scatter_job;

/* Checks `out`, `src` and the options against the index's length and size, and fills the job. */
scatterops_status so_check_scatter(so_arguments *arguments, so_scatter_job *job,
                                   const scatterops_array *out, const scatterops_array *src);

/* Checks only the options. */
scatterops_status so_check_options(so_arguments *arguments, so_scatter_job *job);

/* Checks `options->counts`, if it is set, for an index of `size` groups. */
scatterops_status so_check_counts(so_arguments *arguments, so_access access,
                                  const scatterops_scatter_options *options, int64_t size);

/* Sets the rows of empty groups to `value`. */
scatterops_status so_fill_empty(so_call *call, const so_entries *runs, const scatterops_array *out,
                                double value);

/* Sets all rows to `value`. */
scatterops_status so_fill_all(so_call *call, const scatterops_array *out, double value);

/* The steps of an so_scatter_job. */
scatterops_status so_scatter_steps(so_call *call, const void *state);

#endif
