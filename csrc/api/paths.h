/* Which way an operation goes. Each choice reads types, shapes and options, and never data. */
#ifndef SO_API_PATHS_H
#define SO_API_PATHS_H

#include "common/backend.h"

typedef enum so_scatter_path {
    SO_SORT_ENTRIES, /* sort the entries by id, and fetch each row from where it lies */
    SO_SORT_ROWS,    /* sort the rows themselves, which gives the same bits */
    SO_ACCUMULATE    /* no sort: atomics on CUDA, private tables on the CPU */
} so_scatter_path;

so_scatter_path so_scatter_path_of(const so_call *call, const scatterops_array *out,
                                   const scatterops_array *src, const scatterops_index *index,
                                   const scatterops_scatter_options *options);

/* Whether to visit the entries by group, which reads each source row once. */
bool so_gathers_by_group(const scatterops_array *src, bool with_arg, const scatterops_index *index);

/* Whether a gather by tuples reads its rows as it finds them, and makes no ids. */
bool so_looks_up(const scatterops_array *out, const scatterops_array *src);

/* Whether a scatter by tuples takes whole lines at a time, and makes no ids. */
bool so_scatters_by_lines(const so_call *call, const so_line_job *job,
                          const scatterops_scatter_options *options);

/* Whether to keep a counter for each id, and not sort. */
bool so_ranks_by_counting(const so_call *call, const scatterops_index *index);

/* Whether to find each group's first entries by lists, and not sort. `frames` is the number of
 * point clouds that the ids are the voxels of, or 0 for other ids. */
bool so_pads_by_lists(const so_call *call, const scatterops_index *index, int64_t frames);

#endif
