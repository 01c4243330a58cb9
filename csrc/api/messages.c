/* Messages with a weight or a bias for each feature. See common/messages.h. */
#include "api/edges.h"
#include "api/scatter.h"
#include "common/reducers.h"

/* ---- Checks ---- */

/* Checks an optional weight or bias, or its gradient, against the job's `x`. The first that is
 * given sets the job's `edge_dtype`. */
static scatterops_status check_by_edge(so_arguments *arguments, so_message_job *job,
                                       const char *name, so_access access,
                                       const scatterops_array *given, scatterops_array *checked) {
    if (!given || !given->data)
        return SCATTEROPS_OK;
    const scatterops_array *x = &job->x;
    if (job->edge_dtype < 0)
        job->edge_dtype = so_output_accepts(x->dtype, given->dtype) ? given->dtype : x->dtype;
    const scatterops_array wanted =
        so_shaped(job->edge_dtype, given->outer == 1 ? 1 : x->outer, job->edges.runs.length,
                  given->inner == 1 ? 1 : x->inner);
    return so_check_exactly(arguments, name, access, given, wanted, checked);
}

/* Checks the job's weight or bias, and broadcasts it to the heads and width of `x`. */
static scatterops_status check_operand(so_arguments *arguments, so_message_job *job,
                                       const char *name, const scatterops_array *given,
                                       scatterops_array *checked) {
    SO_TRY(check_by_edge(arguments, job, name, SO_READ, given, checked));
    if (checked->inner != job->x.inner)
        checked->inner_stride = 0;
    checked->outer = job->x.outer; /* a single head has stride 0 already */
    checked->inner = job->x.inner;
    return SCATTEROPS_OK;
}

static scatterops_status check_mask(so_arguments *arguments, so_message_job *job,
                                    const scatterops_array *given) {
    if (!given->data)
        return SCATTEROPS_OK;
    const scatterops_array wanted =
        so_shaped(SCATTEROPS_BYTES1, job->x.outer, job->edges.runs.length,
                  so_ceil_div(job->x.inner, SO_MASK_COLUMNS));
    return so_check_exactly(arguments, "mask", job->relu ? SO_WRITE : SO_READ, given, wanted,
                            &job->mask);
}

/* As with SO_ACCEPT_STRUCT, `*options` may be set to a copy. */
static scatterops_status accept_options(so_call *call, const scatterops_message_options **options) {
    SO_ACCEPT_STRUCT(call, "options", *options);
    SO_REQUIRE(call, so_within((*options)->activation, SCATTEROPS_RELU + 1), VALUE,
               "activation is %d, but needs to be a scatterops_activation", (*options)->activation);
    return SCATTEROPS_OK;
}

static bool has_messages(const so_message_job *job) {
    return job->x.data && !so_is_edgeless(&job->edges);
}

/* ---- Forward ---- */

static scatterops_status message_steps(so_call *call, const void *state) {
    const so_message_job *job = state;
    if (has_messages(job))
        return call->backend->reduce_messages(call, job);
    if (job->relu)
        SO_TRY(so_fill_all(call, &job->mask, 0));
    SO_TRY(so_fill_all(call, &job->arg, -1));
    return so_fill_all(call, &job->out, 0);
}

static scatterops_status reduce_messages(const scatterops_context *context,
                                         const scatterops_array *out, const scatterops_array *x,
                                         const scatterops_edges *given,
                                         const scatterops_message_options *options,
                                         so_request request) {
    so_call call;
    so_arguments arguments;
    so_grouped_edges edges;
    SO_TRY(so_begin_checks(&arguments, &call, context, "reduce_messages"));
    SO_TRY(accept_options(&call, &options));
    so_message_job job = {.edge_dtype = -1,
                          .relu = options->activation == SCATTEROPS_RELU,
                          .reduce = options->reduce};
    SO_REQUIRE(&call,
               job.reduce == SCATTEROPS_SUM || job.reduce == SCATTEROPS_MEAN ||
                   so_is_selecting(job.reduce),
               VALUE, "reduce is %d, but needs to be SUM, MEAN, MIN or MAX", job.reduce);
    SO_TRY(so_check_edges(&arguments, "edges", given, &edges));
    SO_TRY(so_check_node_rows(&arguments, "x", x, &job.x));
    job.edges = so_adjacency_of(edges, job.x.rows);
    SO_TRY(so_check_like(&arguments, "out", SO_WRITE, out, &job.x, edges.groups->size, &job.out));
    SO_TRY(check_operand(&arguments, &job, "weight", &options->weight, &job.weight));
    SO_TRY(check_operand(&arguments, &job, "bias", &options->bias, &job.bias));
    SO_TRY(check_mask(&arguments, &job, &options->mask));
    if (options->arg.data) {
        SO_REQUIRE(&call, so_is_selecting(job.reduce), VALUE, "arg is set, but needs MIN or MAX");
        SO_TRY(so_check_arg(&arguments, SO_WRITE, &options->arg, &job.out, &job.arg));
    }
    if (job.edge_dtype < 0)
        job.edge_dtype = job.x.dtype;
    return so_finish(&call, request, message_steps, &job);
}

/* ---- Backward ---- */

static scatterops_status gradient_steps(so_call *call, const void *state) {
    const so_message_gradient_job *job = state;
    if (has_messages(&job->to_x))
        return call->backend->message_gradients(call, job);
    SO_TRY(so_fill_all(call, &job->grad_weight, 0));
    SO_TRY(so_fill_all(call, &job->grad_bias, 0));
    return so_fill_all(call, &job->to_x.out, 0);
}

static scatterops_status
reduce_messages_backward(const scatterops_context *context, const scatterops_array *grad_x,
                         const scatterops_array *grad_weight, const scatterops_array *grad_bias,
                         const scatterops_array *grad, const scatterops_array *x,
                         const scatterops_edges *given_by_src, const scatterops_edges *given_by_dst,
                         const scatterops_message_options *options, so_request request) {
    so_call call;
    so_arguments arguments;
    so_grouped_edges by_src;
    so_grouped_edges by_dst;
    so_message_gradient_job job = {.to_x = {.edge_dtype = -1, .reduce = SCATTEROPS_SUM}};
    so_message_job *to_x = &job.to_x;
    SO_TRY(so_begin_checks(&arguments, &call, context, "reduce_messages_backward"));
    SO_TRY(accept_options(&call, &options));
    SO_REQUIRE(&call, options->reduce == SCATTEROPS_SUM || options->reduce == SCATTEROPS_MEAN,
               VALUE, "reduce is %d, but needs to be SUM or MEAN", options->reduce);
    SO_TRY(so_check_graph(&arguments, given_by_src, given_by_dst, &by_src, &by_dst));
    const int64_t sources = by_src.groups->size;
    const int64_t targets = by_dst.groups->size;
    SO_TRY(so_check_node_rows(&arguments, "grad", grad, &to_x->x));
    SO_TRY(so_check_shape(&call, "grad", grad, grad->outer, targets, grad->inner));
    to_x->edges = so_adjacency_of(by_src, targets);
    job.sources = by_src.groups->ids;
    job.targets = by_dst.groups->ids;
    SO_REQUIRE(&call,
               options->activation != SCATTEROPS_RELU || options->mask.data || !has_messages(to_x),
               VALUE, "activation is RELU, but mask has no data");
    if (options->reduce == SCATTEROPS_MEAN)
        to_x->divisors.offsets = by_dst.groups->offsets;
    SO_TRY(check_mask(&arguments, to_x, &options->mask));
    if (grad_x) {
        SO_TRY(so_check_like(&arguments, "grad_x", SO_WRITE, grad_x, grad, sources, &to_x->out));
        SO_TRY(check_operand(&arguments, to_x, "weight", &options->weight, &to_x->weight));
    }
    SO_TRY(check_by_edge(&arguments, to_x, "grad_weight", SO_WRITE, grad_weight, &job.grad_weight));
    SO_TRY(check_by_edge(&arguments, to_x, "grad_bias", SO_WRITE, grad_bias, &job.grad_bias));
    if (job.grad_weight.data)
        SO_TRY(so_check_like(&arguments, "x", SO_READ, x, grad, sources, &job.x));
    if (to_x->edge_dtype < 0)
        to_x->edge_dtype = grad->dtype;
    return so_finish(&call, request, gradient_steps, &job);
}

/* ---- Entry points ---- */

scatterops_status scatterops_reduce_messages(const scatterops_context *context,
                                             const scatterops_array *out, const scatterops_array *x,
                                             const scatterops_edges *edges,
                                             const scatterops_message_options *options) {
    return reduce_messages(context, out, x, edges, options, SO_RUN);
}

scatterops_status
scatterops_reduce_messages_workspace(const scatterops_context *context, const scatterops_array *out,
                                     const scatterops_array *x, const scatterops_edges *edges,
                                     const scatterops_message_options *options, int64_t *bytes) {
    return reduce_messages(context, out, x, edges, options, SO_QUERY(bytes));
}

scatterops_status scatterops_reduce_messages_backward(
    const scatterops_context *context, const scatterops_array *grad_x,
    const scatterops_array *grad_weight, const scatterops_array *grad_bias,
    const scatterops_array *grad, const scatterops_array *x, const scatterops_edges *by_src,
    const scatterops_edges *by_dst, const scatterops_message_options *options) {
    return reduce_messages_backward(context, grad_x, grad_weight, grad_bias, grad, x, by_src,
                                    by_dst, options, SO_RUN);
}

scatterops_status scatterops_reduce_messages_backward_workspace(
    const scatterops_context *context, const scatterops_array *grad_x,
    const scatterops_array *grad_weight, const scatterops_array *grad_bias,
    const scatterops_array *grad, const scatterops_array *x, const scatterops_edges *by_src,
    const scatterops_edges *by_dst, const scatterops_message_options *options, int64_t *bytes) {
    return reduce_messages_backward(context, grad_x, grad_weight, grad_bias, grad, x, by_src,
                                    by_dst, options, SO_QUERY(bytes));
}
