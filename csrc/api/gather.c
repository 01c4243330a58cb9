/* Gather, and the gradients of scatter, which are gathers too. */
#include "api/groups.h"
#include "api/paths.h"
#include "api/scatter.h"
#include "common/reducers.h"
#include "common/types.h"

typedef struct gather_job {
    so_copy_rows_job copy;
    const scatterops_index *index;
    bool counts_first; /* the gradient of a mean, by a plain index whose counts are not given */
} gather_job;

/* Counts the entries of each group into workspace, as a sum of ones. */
static scatterops_status count_entries(so_call *call, const scatterops_index *index,
                                       so_group_sizes *sizes) {
    const scatterops_array one = so_int32_vector(so_take_ids(call, 1, false).data, 1);
    SO_TRY(so_fill_empty(call, &(so_entries){.size = 1}, &one, 1));
    const scatterops_scatter_options options = {.reduce = SCATTEROPS_SUM, .mode = SCATTEROPS_FILL};
    so_scatter_job sum = {
        .out = so_int32_vector(so_take_ids(call, index->size, false).data, index->size),
        .src = so_int32_vector(one.data, index->length),
        .alpha = {.integer = 1},
        .index = index,
        .options = &options};
    sum.src.row_stride = 0;
    sizes->counts = sum.out.data;
    return so_scatter_steps(call, &sum);
}

static scatterops_status gather_steps(so_call *call, const void *state) {
    const gather_job *job = state;
    so_copy_rows_job copy = job->copy;
    copy.entries = so_entries_of(job->index);
    if (job->counts_first)
        SO_TRY(count_entries(call, job->index, &copy.divisors));
    if (copy.last_only || so_gathers_by_group(&copy.src, copy.arg.data, job->index))
        SO_TRY(so_runs_of(call, job->index, &copy.entries, NULL));
    SO_TRY(so_ensure_ids(call, &copy.entries));
    return call->backend->copy_rows(call, &copy);
}

static scatterops_status check_gather(so_arguments *arguments, gather_job *job,
                                      const scatterops_array *out, const scatterops_array *src) {
    SO_TRY(so_check_array(arguments, "out", SO_WRITE, out, &job->copy.out));
    SO_TRY(so_check_array(arguments, "src", SO_READ, src, &job->copy.src));
    SO_TRY(so_check_index(arguments, "index", SO_READ, &job->index));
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
    SO_TRY(so_check_alpha(&arguments, alpha, src->dtype, &job.copy.alpha));
    job.copy.scales = alpha || out->dtype != src->dtype;
    return so_finish(&call, request, gather_steps, &job);
}

/* Checks the options of a scatter's gradient, and describes that gradient in the job. */
static scatterops_status check_gradient(so_arguments *arguments, gather_job *job,
                                        const scatterops_scatter_options *options) {
    so_call *call = arguments->call;
    const scatterops_array *grad = &job->copy.src;
    SO_ACCEPT_STRUCT(call, "options", options);
    SO_REQUIRE(call,
               so_within(options->reduce, SO_REDUCE_COUNT) && options->reduce != SCATTEROPS_PROD &&
                   options->mode == SCATTEROPS_FILL && !options->alpha,
               VALUE, "options needs FILL, a reduction other than PROD, and no alpha");
    SO_REQUIRE(call, job->copy.out.dtype == grad->dtype, TYPE,
               "out is %s, but needs the dtype of its source, %s",
               so_dtype_name(job->copy.out.dtype), so_dtype_name(grad->dtype));
    SO_TRY(so_check_counts(arguments, SO_READ, options, grad->rows));
    if (so_is_selecting(options->reduce)) {
        SO_REQUIRE(call, so_accumulator(grad->dtype) >= 0, TYPE,
                   "out is %s, but MIN and MAX need a number type", so_dtype_name(grad->dtype));
        return so_check_arg(arguments, SO_READ, options->arg, grad, &job->copy.arg);
    }
    SO_REQUIRE(call, !options->arg, VALUE, "arg is set, but needs MIN or MAX");
    job->copy.last_only = options->reduce == SCATTEROPS_ASSIGN;
    if (options->reduce == SCATTEROPS_MEAN) {
        SO_REQUIRE(call, so_is_float(grad->dtype), TYPE, "out is %s, but MEAN needs a float type",
                   so_dtype_name(grad->dtype));
        job->copy.divisors = (so_group_sizes){options->counts, job->index->offsets};
        job->counts_first = !so_has_sizes(job->copy.divisors) && grad->data;
    }
    return SCATTEROPS_OK;
}

static scatterops_status scatter_backward(const scatterops_context *context, const char *name,
                                          const scatterops_array *out, const scatterops_array *grad,
                                          const scatterops_index *index,
                                          const scatterops_scatter_options *options,
                                          so_request request) {
    so_call call;
    so_arguments arguments;
    gather_job job = {.index = index};
    SO_TRY(so_begin_checks(&arguments, &call, context, name));
    SO_TRY(check_gather(&arguments, &job, out, grad));
    SO_TRY(check_gradient(&arguments, &job, options));
    return so_finish(&call, request, gather_steps, &job);
}

static scatterops_status gather_winners(const scatterops_context *context,
                                        const scatterops_array *out, const scatterops_array *src,
                                        const scatterops_index *index, const scatterops_array *arg,
                                        so_request request) {
    const scatterops_scatter_options options = {sizeof options, SCATTEROPS_MAX, .arg = arg};
    return scatter_backward(context, "gather_winners", out, src, index, &options, request);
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

scatterops_status scatterops_scatter_backward(const scatterops_context *context,
                                              const scatterops_array *out,
                                              const scatterops_array *grad,
                                              const scatterops_index *index,
                                              const scatterops_scatter_options *options) {
    return scatter_backward(context, "scatter_backward", out, grad, index, options, SO_RUN);
}

scatterops_status scatterops_scatter_backward_workspace(
    const scatterops_context *context, const scatterops_array *out, const scatterops_array *grad,
    const scatterops_index *index, const scatterops_scatter_options *options, int64_t *bytes) {
    return scatter_backward(context, "scatter_backward", out, grad, index, options,
                            SO_QUERY(bytes));
}
