#include "api/rank.h"

#include "api/arguments.h"
#include "api/groups.h"
#include "api/paths.h"

scatterops_status so_rank(so_call *call, so_ids out, const scatterops_index *index) {
    const so_rank_path path = so_rank_path_of(call, index);
    so_rank_job rank = {out, so_entries_of(index), path == SO_RANK_BY_BUCKETS};
    if (index->length == 0)
        return SCATTEROPS_OK;
    if (path != SO_RANK_BY_SORTING)
        return call->backend->rank_by_counting(call, &rank);
    scatterops_index to_sort = *index;
    if (index->size == INT64_MAX)
        to_sort.size = SO_UNBOUNDED; /* so that INT64_MAX itself is an id */
    SO_TRY(so_runs_of(call, &to_sort, &rank.entries, NULL));
    SO_TRY(so_ensure_ids(call, &rank.entries));
    return call->backend->rank_runs(call, &rank);
}

typedef struct rank_job {
    so_ids out;
    const scatterops_index *index;
} rank_job;

static scatterops_status rank_steps(so_call *call, const void *state) {
    const rank_job *job = state;
    return so_rank(call, job->out, job->index);
}

static scatterops_status group_rank(const scatterops_context *context,
                                    const scatterops_array *given, const scatterops_index *index,
                                    so_request request) {
    so_call call;
    so_arguments arguments;
    scatterops_array out;
    SO_TRY(so_begin_checks(&arguments, &call, context, "group_rank"));
    SO_TRY(so_check_array(&arguments, "out", SO_WRITE, given, &out));
    SO_TRY(so_check_index(&arguments, "index", SO_READ, &index));
    SO_REQUIRE(&call, out.dtype == SCATTEROPS_INT64, TYPE, "out is %s, but needs to be int64",
               so_dtype_name(out.dtype));
    SO_TRY(so_check_shape(&call, "out", &out, 1, index->length, 1));
    const rank_job job = {so_first_column(&out), index};
    return so_finish(&call, request, rank_steps, &job);
}

scatterops_status scatterops_group_rank(const scatterops_context *context,
                                        const scatterops_array *out,
                                        const scatterops_index *index) {
    return group_rank(context, out, index, SO_RUN);
}

scatterops_status scatterops_group_rank_workspace(const scatterops_context *context,
                                                  const scatterops_array *out,
                                                  const scatterops_index *index, int64_t *bytes) {
    return group_rank(context, out, index, SO_QUERY(bytes));
}
