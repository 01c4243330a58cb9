#include "api/arguments.h"
#include "api/groups.h"
#include "api/paths.h"
#include "common/types.h"

typedef struct gather_job {
    so_copy_rows_job move;
    const scatterops_index *index;
} gather_job;

static scatterops_status gather_steps(so_call *call, const void *state) {
    const gather_job *job = state;
    so_copy_rows_job move = job->move;
    move.entries = so_entries_of(job->index);
    if (so_gathers_by_group(&move.src, move.arg.data, job->index))
        SO_TRY(so_runs_of(call, job->index, &move.entries, NULL));
    SO_TRY(so_ensure_ids(call, &move.entries));
    return call->backend->copy_rows(call, &move);
}

static scatterops_status check_gather(so_arguments *arguments, gather_job *job,
                                      const scatterops_array *out, const scatterops_array *src) {
    SO_TRY(so_check_array(arguments, "out", SO_WRITE, out, &job->move.out));
    SO_TRY(so_check_array(arguments, "src", SO_READ, src, &job->move.src));
    SO_TRY(so_check_index(arguments, "index", SO_READ, job->index));
    return so_check_rows(arguments->call, out, src, job->index, false);
}

static scatterops_status gather(const scatterops_context *context, const scatterops_array *out,
                                const scatterops_array *src, const scatterops_index *index,
                                const scatterops_scalar *alpha, so_request request) {
    so_call call;
    so_arguments arguments;
    gather_job job = {.index = index};
    SO_TRY(so_begin_checks(&arguments, &call, context, "gather"));
    SO_TRY(check_gather(&arguments, &job, out, src));
    SO_TRY(so_check_alpha(&arguments, alpha, src->dtype, &job.move.alpha));
    job.move.scales = alpha || out->dtype != src->dtype;
    return so_finish(&call, request, gather_steps, &job);
}

static scatterops_status gather_winners(const scatterops_context *context,
                                        const scatterops_array *out, const scatterops_array *src,
                                        const scatterops_index *index, const scatterops_array *arg,
                                        so_request request) {
    so_call call;
    so_arguments arguments;
    gather_job job = {.index = index};
    SO_TRY(so_begin_checks(&arguments, &call, context, "gather_winners"));
    SO_TRY(check_gather(&arguments, &job, out, src));
    SO_TRY(so_check_arg(&arguments, SO_READ, arg, src, &job.move.arg));
    SO_REQUIRE(&call, out->dtype == src->dtype && so_accumulator(src->dtype) >= 0, TYPE,
               "out is %s and src %s, but both need the same number type",
               so_dtype_name(out->dtype), so_dtype_name(src->dtype));
    return so_finish(&call, request, gather_steps, &job);
}

scatterops_status scatterops_gather(const scatterops_context *context, const scatterops_array *out,
                                    const scatterops_array *src, const scatterops_index *index,
                                    const scatterops_scalar *alpha) {
    return gather(context, out, src, index, alpha, SO_RUN);
}

scatterops_status scatterops_gather_workspace(const scatterops_context *context,
                                              const scatterops_array *out,
                                              const scatterops_array *src,
                                              const scatterops_index *index,
                                              const scatterops_scalar *alpha, int64_t *bytes) {
    return gather(context, out, src, index, alpha, SO_QUERY(bytes));
}

scatterops_status scatterops_gather_winners(const scatterops_context *context,
                                            const scatterops_array *out,
                                            const scatterops_array *src,
                                            const scatterops_index *index,
                                            const scatterops_array *arg) {
    return gather_winners(context, out, src, index, arg, SO_RUN);
}

scatterops_status scatterops_gather_winners_workspace(const scatterops_context *context,
                                                      const scatterops_array *out,
                                                      const scatterops_array *src,
                                                      const scatterops_index *index,
                                                      const scatterops_array *arg, int64_t *bytes) {
    return gather_winners(context, out, src, index, arg, SO_QUERY(bytes));
}
