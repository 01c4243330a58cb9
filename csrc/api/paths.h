/* Which algorithm an operation uses. Each choice depends on types, shapes and options, and never on
 * data. */
#ifndef SO_API_PATHS_H
#define SO_API_PATHS_H

#include "common/backend.h"

typedef enum so_scatter_path {
    SO_SORT_ENTRIES, /* sort the entries by id, and fetch each row from where it lies */
    SO_SORT_ROWS,    /* sort the rows themselves, which gives the same bits */
    SO_UNSORTED,     /* no sort: atomics on CUDA, private tables on the CPU */
    SO_BUCKETS       /* on CUDA: split the terms of a sum into buckets, and add each on chip */
} so_scatter_path;

so_scatter_path so_scatter_path_of(const so_call *call, const scatterops_array *out,
                                   const scatterops_array *src, const scatterops_index *index,
                                   const scatterops_scatter_options *options);

/* Whether the `reduce_runs` step writes the rows of empty groups itself, which saves a launch. */
bool so_reduce_fills_empty(const so_call *call, const so_entries *runs);

/* Whether to visit the entries by group, which reads each source row once. */
bool so_gathers_by_group(const scatterops_array *src, bool with_arg, const scatterops_index *index);

/* Whether a gather by tuples reads its rows directly, without first turning the tuples into ids. */
bool so_gathers_by_tuples(const scatterops_array *out, const scatterops_array *src);

/* Whether a scatter by tuples adds its elements with atomics, without first making ids. */
bool so_adds_by_tuples(const so_call *call, const scatterops_array *out,
                       const scatterops_array *src, const scatterops_index *index,
                       const scatterops_scatter_options *options);

/* Whether a scatter by tuples works on whole slices along its axis, without ids. */
bool so_scatters_along_axis(const so_call *call, const so_axis_scatter_job *job,
                            const scatterops_scatter_options *options);

typedef enum so_rank_path {
    SO_RANK_BY_SORTING,  /* also for an index that is sorted already */
    SO_RANK_BY_COUNTING, /* with a counter for each id */
    SO_RANK_BY_BUCKETS   /* on CUDA: likewise, for one bucket of ids at a time */
} so_rank_path;

so_rank_path so_rank_path_of(const so_call *call, const scatterops_index *index);

/* Whether to find each group's first entries by listing them, instead of a sort. If the ids are
 * voxels, `frames` is the number of point clouds; otherwise it is 0. */
bool so_pads_by_lists(const so_call *call, const scatterops_index *index, int64_t frames);

/* Whether a tree's points are sorted along the curve, or keep their order. */
bool so_sorts_for_search(const so_call *call, const so_point_tree *tree);
bool so_sorts_for_sampling(const so_call *call, const so_farthest_job *job);

bool so_searches_by_leaves(const so_search_job *job);

#endif
