#include "api/groups.h"

#include <inttypes.h>

#include "common/types.h"

so_entries so_entries_of(const scatterops_index *index) {
    return (so_entries){.length = index->length,
                        .size = index->size,
                        .group = {index->ids, index->stride, index->dtype == SCATTEROPS_INT64},
                        .offsets = index->order ? NULL : index->offsets};
}

so_entries so_stored_runs(const scatterops_index *groups) {
    return (so_entries){.length = groups->length,
                        .size = groups->size,
                        .group = so_ids_at(groups->sorted_ids, false),
                        .entry = so_ids_at(groups->order, false),
                        .offsets = groups->offsets};
}

scatterops_status so_runs_of(so_call *call, const scatterops_index *index, so_entries *runs,
                             scatterops_array *rows_to_sort) {
    so_sort_job job = {.ids = so_entries_of(index).group, .runs = so_stored_runs(index)};
    if (rows_to_sort) {
        job.items = rows_to_sort->data;
        job.item_bytes = (int)so_row_bytes(rows_to_sort);
    }
    if (!index->offsets)
        SO_TRY(call->backend->sort(call, &job));
    if (rows_to_sort)
        rows_to_sort->data = job.items;
    *runs = job.runs;
    return SCATTEROPS_OK;
}

typedef struct group_job {
    const scatterops_index *groups;
    so_ids input;
} group_job;

scatterops_status so_sort_into(so_call *call, const scatterops_index *groups, so_ids ids) {
    so_sort_job sort = {
        .ids = ids, .runs = so_stored_runs(groups), .copy = so_ids_at(groups->ids, false)};
    SO_TRY(call->backend->sort(call, &sort));
    return sort.has_found_offsets ? SCATTEROPS_OK : call->backend->find_offsets(call, &sort.runs);
}

static scatterops_status sort_steps(so_call *call, const void *state) {
    const group_job *job = state;
    return so_sort_into(call, job->groups, job->input);
}

static scatterops_status sorted_steps(so_call *call, const void *state) {
    const group_job *job = state;
    const so_entries runs = so_stored_runs(job->groups);
    SO_TRY(call->backend->copy_sorted(call, &runs, job->input));
    return call->backend->find_offsets(call, &runs);
}

static scatterops_status offsets_steps(so_call *call, const void *state) {
    const group_job *job = state;
    const so_entries runs = so_stored_runs(job->groups);
    return call->backend->copy_offsets(call, &runs, (so_offsets){.given = job->input});
}

scatterops_status so_check_grouping(so_arguments *arguments, const scatterops_index **given_groups,
                                    const scatterops_index **given_index, bool sorted) {
    SO_TRY(so_check_index(arguments, "groups", SO_WRITE, given_groups));
    SO_TRY(so_check_index(arguments, "index", SO_READ, given_index));
    const scatterops_index *groups = *given_groups;
    const scatterops_index *index = *given_index;
    SO_REQUIRE(arguments->call, !index->offsets, VALUE, "index is grouped, but needs to be plain");
    SO_REQUIRE(arguments->call, groups->length == index->length && groups->size == index->size,
               VALUE,
               "groups has length %" PRId64 " and size %" PRId64 ", but needs those of index",
               groups->length, groups->size);
    SO_REQUIRE(arguments->call, groups->length == 0 || (groups->ids && !groups->order == sorted),
               VALUE, "groups needs ids, sorted_ids, and %s order", sorted ? "a null" : "an");
    return SCATTEROPS_OK;
}

static scatterops_status group_ids(const scatterops_context *context,
                                   const scatterops_index *groups, const scatterops_index *index,
                                   bool sorted, so_request request) {
    so_call call;
    so_arguments arguments;
    SO_TRY(so_begin_checks(&arguments, &call, context, sorted ? "group_sorted" : "group"));
    SO_TRY(so_check_grouping(&arguments, &groups, &index, sorted));
    const group_job job = {groups, so_entries_of(index).group};
    return so_finish(&call, request, sorted ? sorted_steps : sort_steps, &job);
}

static scatterops_status group_offsets(const scatterops_context *context,
                                       const scatterops_index *groups,
                                       const scatterops_array *given, so_request request) {
    so_call call;
    so_arguments arguments;
    scatterops_array offsets;
    SO_TRY(so_begin_checks(&arguments, &call, context, "group_offsets"));
    SO_TRY(so_check_index(&arguments, "groups", SO_WRITE, &groups));
    SO_TRY(so_check_integers(&arguments, "offsets", SO_READ, given, groups->size + 1, 1, &offsets));
    SO_REQUIRE(&call, !groups->ids, VALUE, "groups has ids, but needs only offsets");
    const group_job job = {groups, so_first_column(&offsets)};
    return so_finish(&call, request, offsets_steps, &job);
}

scatterops_status scatterops_group(const scatterops_context *context,
                                   const scatterops_index *groups, const scatterops_index *index) {
    return group_ids(context, groups, index, false, SO_RUN);
}

scatterops_status scatterops_group_workspace(const scatterops_context *context,
                                             const scatterops_index *groups,
                                             const scatterops_index *index, int64_t *bytes) {
    return group_ids(context, groups, index, false, SO_QUERY(bytes));
}

scatterops_status scatterops_group_sorted(const scatterops_context *context,
                                          const scatterops_index *groups,
                                          const scatterops_index *index) {
    return group_ids(context, groups, index, true, SO_RUN);
}

scatterops_status scatterops_group_sorted_workspace(const scatterops_context *context,
                                                    const scatterops_index *groups,
                                                    const scatterops_index *index, int64_t *bytes) {
    return group_ids(context, groups, index, true, SO_QUERY(bytes));
}

scatterops_status scatterops_group_offsets(const scatterops_context *context,
                                           const scatterops_index *groups,
                                           const scatterops_array *offsets) {
    return group_offsets(context, groups, offsets, SO_RUN);
}

scatterops_status scatterops_group_offsets_workspace(const scatterops_context *context,
                                                     const scatterops_index *groups,
                                                     const scatterops_array *offsets,
                                                     int64_t *bytes) {
    return group_offsets(context, groups, offsets, SO_QUERY(bytes));
}
