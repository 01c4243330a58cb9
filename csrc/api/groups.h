/* From the caller's index to what kernels read. */
#ifndef SO_API_GROUPS_H
#define SO_API_GROUPS_H

#include "api/arguments.h"

/* The entries in the caller's order. */
so_entries so_entries_of(const scatterops_index *index);

/* The entries of a grouped index, sorted by group. */
so_entries so_stored_runs(const scatterops_index *groups);

/* The entries sorted by group. A plain index is sorted into workspace; a grouped one is sorted
 * already. If `rows_to_sort` is not null, the sort may move these dense rows instead of the
 * entries, and then points the array to the sorted rows. */
scatterops_status so_runs_of(so_call *call, const scatterops_index *index, so_entries *runs,
                             scatterops_array *rows_to_sort);

/* Checks the buffers of `groups` against the plain index that is to fill them. */
scatterops_status so_check_grouping(so_arguments *arguments, const scatterops_index **given_groups,
                                    const scatterops_index **given_index, bool sorted);

/* Sorts `ids` into the buffers of `groups`. `ids` may be the buffer `groups->ids` itself. */
scatterops_status so_sort_into(so_call *call, const scatterops_index *groups, so_ids ids);

#endif
