#include "api/groups.h"
#include "api/scatter.h"

typedef struct statistic_call {
    so_statistic_job job;
    const scatterops_index *index;
} statistic_call;

static scatterops_status statistic_steps(so_call *call, const void *state) {
    const scatterops_index *index = ((const statistic_call *)state)->index;
    so_statistic_job job = ((const statistic_call *)state)->job;
    SO_TRY(so_runs_of(call, index, &job.runs, NULL));
    if (!so_has_result_per_entry(job.statistic)) {
        SO_TRY(so_fill_empty(call, &job.runs, &job.out,
                             job.statistic.kind == SCATTEROPS_STD ? 0 : -INFINITY));
    } else {
        job.entries = so_entries_of(index);
        SO_TRY(so_ensure_ids(call, &job.entries));
    }
    return job.src.data && job.out.data ? call->backend->statistic(call, &job) : SCATTEROPS_OK;
}

static scatterops_status check_options(so_call *call, const scatterops_statistic_options *options,
                                       so_statistic *statistic) {
    SO_ACCEPT_STRUCT(call, "options", options);
    SO_REQUIRE(call, so_within(options->kind, SCATTEROPS_STD + 1), VALUE,
               "kind is %d, but needs to be a scatterops_statistic_kind", options->kind);
    SO_REQUIRE(call, isfinite(options->correction), VALUE,
               "correction is %g, but needs to be finite", options->correction);
    statistic->kind = options->kind;
    statistic->correction = options->correction;
    return SCATTEROPS_OK;
}

static scatterops_status check_grad(so_arguments *arguments, const scatterops_array *given,
                                    const scatterops_index *index, so_statistic_job *job) {
    const scatterops_array *grad = &job->grad;
    const scatterops_array *src = &job->src;
    const bool by_entry = so_is_softmax(job->statistic);
    SO_TRY(so_check_like(arguments, "grad", SO_READ, given, src,
                         by_entry ? index->length : index->size, &job->grad));
    SO_REQUIRE(arguments->call,
               !by_entry ||
                   (grad->outer_stride == src->outer_stride &&
                    grad->row_stride == src->row_stride && grad->inner_stride == src->inner_stride),
               VALUE, "grad has other strides than the saved result, but needs the same");
    return SCATTEROPS_OK;
}

static scatterops_status statistic(const scatterops_context *context, bool backward,
                                   const scatterops_array *out, const scatterops_array *grad,
                                   const scatterops_array *src, const scatterops_index *index,
                                   const scatterops_statistic_options *options,
                                   so_request request) {
    so_call call;
    so_arguments arguments;
    statistic_call state = {.job.statistic.backward = backward};
    so_statistic_job *job = &state.job;
    SO_TRY(so_begin_checks(&arguments, &call, context, "statistic"));
    SO_TRY(check_options(&call, options, &job->statistic));
    SO_TRY(so_check_index(&arguments, "index", SO_READ, &index));
    state.index = index;
    SO_TRY(so_check_count(&call, "the size", index->size, 0));
    SO_TRY(so_check_array(&arguments, "src", SO_READ, src, &job->src));
    SO_REQUIRE(&call, so_is_float(src->dtype), TYPE, "src is %s, but needs a float type",
               so_dtype_name(src->dtype));
    SO_TRY(so_check_shape(&call, "src", src, src->outer, index->length, src->inner));
    SO_TRY(so_check_like(&arguments, "out", SO_WRITE, out, src,
                         so_has_result_per_entry(job->statistic) ? index->length : index->size,
                         &job->out));
    if (backward)
        SO_TRY(check_grad(&arguments, grad, index, job));
    return so_finish(&call, request, statistic_steps, &state);
}

scatterops_status scatterops_statistic(const scatterops_context *context,
                                       const scatterops_array *out, const scatterops_array *src,
                                       const scatterops_index *index,
                                       const scatterops_statistic_options *options) {
    return statistic(context, false, out, NULL, src, index, options, SO_RUN);
}

scatterops_status
scatterops_statistic_workspace(const scatterops_context *context, const scatterops_array *out,
                               const scatterops_array *src, const scatterops_index *index,
                               const scatterops_statistic_options *options, int64_t *bytes) {
    return statistic(context, false, out, NULL, src, index, options, SO_QUERY(bytes));
}

scatterops_status scatterops_statistic_backward(const scatterops_context *context,
                                                const scatterops_array *out,
                                                const scatterops_array *grad,
                                                const scatterops_array *saved,
                                                const scatterops_index *index,
                                                const scatterops_statistic_options *options) {
    return statistic(context, true, out, grad, saved, index, options, SO_RUN);
}

scatterops_status scatterops_statistic_backward_workspace(
    const scatterops_context *context, const scatterops_array *out, const scatterops_array *grad,
    const scatterops_array *saved, const scatterops_index *index,
    const scatterops_statistic_options *options, int64_t *bytes) {
    return statistic(context, true, out, grad, saved, index, options, SO_QUERY(bytes));
}
