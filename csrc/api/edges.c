/* Message passing: grouping edges by both ends, SpMM and SDDMM. See common/edges.h. */
#include "api/edges.h"

#include <inttypes.h>

#include "api/groups.h"
#include "api/scatter.h"

/* ---- Grouping ---- */

typedef struct grouping_job {
    so_grouped_edges by_end[2]; /* by source, and by target */
    so_copy_edges_job copy;
} grouping_job;

/* Groups the edges by one end, from the copies of both. */
static scatterops_status sort_by_end(so_call *call, so_grouped_edges edges, int32_t *own_end,
                                     int32_t *other_end) {
    const int64_t length = edges.groups->length;
    const so_copy_rows_job neighbours = {
        .out = so_int32_vector(edges.neighbours, length),
        .src = so_int32_vector(other_end, length),
        .entries = {
            .length = length, .size = length, .group = so_ids_at(edges.groups->order, false)}};
    const int64_t workspace_used = call->workspace_used;
    SO_TRY(so_sort_into(call, edges.groups, so_ids_at(own_end, false)));
    so_release_workspace(call, workspace_used);
    return call->backend->copy_rows(call, &neighbours);
}

static scatterops_status grouping_steps(so_call *call, const void *state) {
    const grouping_job *job = state;
    SO_TRY(call->backend->copy_edges(call, &job->copy));
    for (int end = 0; end < 2; ++end)
        SO_TRY(sort_by_end(call, job->by_end[end], job->copy.copies[end], job->copy.copies[!end]));
    return SCATTEROPS_OK;
}

/* The ends are copied to workspace first, so that the CPU can refuse them before it writes. */
static scatterops_status sorted_grouping_steps(so_call *call, const void *state) {
    const grouping_job *job = state;
    const so_grouped_edges by_dst = job->by_end[1];
    const so_entries runs = so_stored_runs(by_dst.groups);
    so_copy_edges_job copy = job->copy;
    for (int end = 0; end < 2; ++end)
        copy.copies[end] = so_take_ids(call, runs.length, false).data;
    SO_TRY(call->backend->copy_edges(call, &copy));
    SO_TRY(call->backend->copy_sorted(call, &runs, so_ids_at(copy.copies[1], false)));
    SO_TRY(call->backend->find_offsets(call, &runs));

    /* The order is 0, 1, 2, ..., which is how ids without data read. */
    const so_entries order = {.length = runs.length, .size = runs.length, .group = runs.entry};
    SO_TRY(call->backend->copy_sorted(call, &order, so_ids_at(NULL, false)));

    /* CUDA has left out the targets that are not sorted. This leaves out their sources too. */
    copy.ends[0].group = so_ids_at(copy.copies[0], false);
    copy.ends[1].group = runs.group;
    copy.copies[0] = by_dst.neighbours;
    copy.copies[1] = by_dst.groups->ids;
    SO_TRY(call->backend->copy_edges(call, &copy));
    return sort_by_end(call, job->by_end[0], by_dst.neighbours, by_dst.groups->ids);
}

static scatterops_status group_edges(const scatterops_context *context,
                                     const scatterops_edges *by_src, const scatterops_edges *by_dst,
                                     const scatterops_index *src, const scatterops_index *dst,
                                     so_steps *steps, so_request request) {
    so_call call;
    so_arguments arguments;
    grouping_job job;
    SO_TRY(so_begin_checks(&arguments, &call, context, "group_edges"));
    for (int end = 0; end < 2; ++end) {
        const scatterops_edges *edges = end ? by_dst : by_src;
        const scatterops_index *ids = end ? dst : src;
        SO_ACCEPT_STRUCT(&call, end ? "by_dst" : "by_src", edges);
        job.by_end[end] = (so_grouped_edges){&edges->groups, edges->neighbours};
        SO_TRY(so_check_grouping(&arguments, &job.by_end[end].groups, &ids, false));
        SO_TRY(so_check_vector(&arguments, "neighbours", SO_WRITE, edges->neighbours,
                               SCATTEROPS_INT32, ids->length, 1));
        job.copy.ends[end] = so_entries_of(ids);
        job.copy.copies[end] = edges->groups.ids;
    }
    SO_REQUIRE(&call, src->length == dst->length, VALUE,
               "dst has %" PRId64 " entries, but needs as many as src, %" PRId64, dst->length,
               src->length);
    return so_finish(&call, request, steps, &job);
}

/* ---- Checks ---- */

scatterops_status so_check_edges(so_arguments *arguments, const char *name,
                                 const scatterops_edges *given, so_grouped_edges *checked) {
    SO_ACCEPT_STRUCT(arguments->call, name, given);
    *checked = (so_grouped_edges){&given->groups, given->neighbours};
    SO_TRY(so_check_index(arguments, name, SO_READ, &checked->groups));
    const scatterops_index *groups = checked->groups;
    SO_REQUIRE(arguments->call, groups->offsets && (groups->order || groups->length == 0), VALUE,
               "%s has no order, but needs to come from scatterops_group_edges", name);
    return so_check_vector(arguments, "neighbours", SO_READ, given->neighbours, SCATTEROPS_INT32,
                           groups->length, 1);
}

scatterops_status so_check_graph(so_arguments *arguments, const scatterops_edges *given_by_src,
                                 const scatterops_edges *given_by_dst, so_grouped_edges *by_src,
                                 so_grouped_edges *by_dst) {
    SO_TRY(so_check_edges(arguments, "by_src", given_by_src, by_src));
    SO_TRY(so_check_edges(arguments, "by_dst", given_by_dst, by_dst));
    SO_REQUIRE(arguments->call, by_src->groups->length == by_dst->groups->length, VALUE,
               "by_src and by_dst need the same number of edges");
    return SCATTEROPS_OK;
}

scatterops_status so_check_node_rows(so_arguments *arguments, const char *name,
                                     const scatterops_array *given, scatterops_array *checked) {
    SO_TRY(so_check_array(arguments, name, SO_READ, given, checked));
    SO_REQUIRE(arguments->call, so_is_float(checked->dtype), TYPE,
               "%s is %s, but needs a float type", name, so_dtype_name(checked->dtype));
    SO_TRY(so_check_count(arguments->call, "the number of heads", checked->outer, 0));
    SO_TRY(so_check_count(arguments->call, "the width", checked->inner, 0));
    SO_TRY(so_check_count(arguments->call, "heads x width", checked->outer * checked->inner, 0));
    return so_check_count(arguments->call, "the number of nodes", checked->rows, 0);
}

so_adjacency so_adjacency_of(so_grouped_edges edges, int64_t other_nodes) {
    return (so_adjacency){so_stored_runs(edges.groups), edges.neighbours, other_nodes};
}

/* Checks the array whose rows the edges' neighbours name. */
static scatterops_status check_sources(so_arguments *arguments, const char *name,
                                       const scatterops_array *given, scatterops_array *checked) {
    so_call *call = arguments->call;
    SO_TRY(so_check_array(arguments, name, SO_READ, given, checked));
    SO_REQUIRE(call, so_accumulator(checked->dtype) >= 0, TYPE, "%s is %s, but needs a number type",
               name, so_dtype_name(checked->dtype));
    SO_TRY(so_check_count(call, "the number of nodes", checked->rows, 0));
    return so_check_shape(call, name, checked, 1, checked->rows, checked->inner);
}

/* Checks an array with a row for each edge, and a column for each head of `x`. */
static scatterops_status check_by_edge(so_arguments *arguments, const char *name, so_access access,
                                       const scatterops_array *given, int64_t length,
                                       const scatterops_array *x, scatterops_array *checked) {
    so_call *call = arguments->call;
    SO_TRY(so_check_array(arguments, name, access, given, checked));
    SO_REQUIRE(call, checked->dtype == so_accumulator(x->dtype), TYPE,
               "%s is %s, but needs to be %s", name, so_dtype_name(checked->dtype),
               so_dtype_name(so_accumulator(x->dtype)));
    SO_REQUIRE(call, checked->inner ? x->inner % checked->inner == 0 : x->inner == 0, VALUE,
               "%s has %" PRId64 " heads, but they need to divide the %" PRId64 " columns of x",
               name, checked->inner, x->inner);
    return so_check_shape(call, name, checked, 1, length, checked->inner);
}

/* ---- SpMM and SDDMM ---- */

/* Completes an SpMM whose `src` is checked already. */
static scatterops_status check_spmm(so_arguments *arguments, so_scatter_job *job,
                                    so_grouped_edges edges, const scatterops_array *weight) {
    job->index = edges.groups;
    job->spmm.neighbours = edges.neighbours;
    if (weight)
        SO_TRY(check_by_edge(arguments, "weight", SO_READ, weight, edges.groups->length, &job->src,
                             &job->spmm.weights));
    if (edges.groups->length == 0)
        job->src.data = NULL; /* nothing is read */
    return SCATTEROPS_OK;
}

/* Completes an SDDMM whose `at_dst` and `x` are checked already. `name` is that of its output. */
static scatterops_status check_sddmm(so_arguments *arguments, so_sddmm_job *job,
                                     so_grouped_edges edges, const char *name,
                                     const scatterops_array *out) {
    SO_REQUIRE(arguments->call, so_is_float(job->x.dtype), TYPE, "x is %s, but needs a float type",
               so_dtype_name(job->x.dtype));
    job->neighbours = edges.neighbours;
    SO_TRY(so_runs_of(arguments->call, edges.groups, &job->runs, NULL));
    return check_by_edge(arguments, name, SO_WRITE, out, edges.groups->length, &job->x, &job->out);
}

static scatterops_status gather_scatter(const scatterops_context *context,
                                        const scatterops_array *out, const scatterops_array *x,
                                        const scatterops_edges *given,
                                        const scatterops_array *weight,
                                        const scatterops_scatter_options *options,
                                        so_request request) {
    so_call call;
    so_arguments arguments;
    so_grouped_edges edges;
    so_scatter_job job = {.options = options};
    SO_TRY(so_begin_checks(&arguments, &call, context, "gather_scatter"));
    SO_TRY(so_check_edges(&arguments, "edges", given, &edges));
    SO_TRY(so_check_array(&arguments, "out", SO_WRITE, out, &job.out));
    SO_TRY(check_sources(&arguments, "x", x, &job.src));
    SO_TRY(so_check_matches(&call, "out", &job.out, &job.src, edges.groups->size));
    SO_TRY(so_check_options(&arguments, &job));
    SO_REQUIRE(&call,
               options->reduce != SCATTEROPS_PROD && options->reduce != SCATTEROPS_ASSIGN &&
                   !options->alpha,
               VALUE, "options needs SUM, MEAN, MIN or MAX, and no alpha");
    SO_TRY(check_spmm(&arguments, &job, edges, weight));
    return so_finish(&call, request, so_scatter_steps, &job);
}

static scatterops_status sddmm_steps(so_call *call, const void *job) {
    return ((const so_sddmm_job *)job)->out.data ? call->backend->sddmm(call, job) : SCATTEROPS_OK;
}

static scatterops_status edge_dots(const scatterops_context *context, const scatterops_array *out,
                                   const scatterops_array *at_dst, const scatterops_array *x,
                                   const scatterops_edges *given, so_request request) {
    so_call call;
    so_arguments arguments;
    so_grouped_edges edges;
    so_sddmm_job job = {0};
    SO_TRY(so_begin_checks(&arguments, &call, context, "edge_dots"));
    SO_TRY(so_check_edges(&arguments, "edges", given, &edges));
    SO_TRY(check_sources(&arguments, "x", x, &job.x));
    SO_TRY(so_check_like(&arguments, "at_dst", SO_READ, at_dst, &job.x, edges.groups->size,
                         &job.at_dst));
    SO_TRY(check_sddmm(&arguments, &job, edges, "out", out));
    return so_finish(&call, request, sddmm_steps, &job);
}

/* ---- Gradients ---- */

/* The gradient of x is an SpMM along the reversed edges, and that of the weight an SDDMM. A job
 * whose `out` has no data is skipped. */
typedef struct backward_job {
    so_scatter_job to_x;
    so_sddmm_job to_weight;
} backward_job;

static scatterops_status backward_steps(so_call *call, const void *state) {
    const backward_job *job = state;
    if (job->to_x.out.data)
        SO_TRY(so_scatter_steps(call, &job->to_x));
    return sddmm_steps(call, &job->to_weight);
}

static scatterops_status
gather_scatter_backward(const scatterops_context *context, const scatterops_array *grad_x,
                        const scatterops_array *grad_weight, const scatterops_array *given_grad,
                        const scatterops_array *x, const scatterops_array *weight,
                        const scatterops_edges *given_by_src, const scatterops_edges *given_by_dst,
                        const scatterops_scatter_options *options, so_request request) {
    so_call call;
    so_arguments arguments;
    so_grouped_edges by_src;
    so_grouped_edges by_dst;
    scatterops_array grad;
    SO_TRY(so_begin_checks(&arguments, &call, context, "gather_scatter_backward"));
    SO_ACCEPT_STRUCT(&call, "options", options);
    const bool mean = options->reduce == SCATTEROPS_MEAN;
    SO_REQUIRE(&call,
               (mean || options->reduce == SCATTEROPS_SUM) && options->mode == SCATTEROPS_FILL &&
                   !options->alpha,
               VALUE, "options needs SUM or MEAN, FILL, and no alpha");
    SO_TRY(so_check_graph(&arguments, given_by_src, given_by_dst, &by_src, &by_dst));
    SO_TRY(check_sources(&arguments, "grad", given_grad, &grad));
    SO_TRY(so_check_shape(&call, "grad", &grad, 1, by_dst.groups->size, grad.inner));
    SO_REQUIRE(&call, so_is_float(grad.dtype), TYPE, "grad is %s, but needs a float type",
               so_dtype_name(grad.dtype));

    const so_group_sizes divisors = {.offsets = mean ? by_dst.groups->offsets : NULL};
    const int64_t sources = by_src.groups->size;
    const scatterops_scatter_options sum = {.reduce = SCATTEROPS_SUM, .mode = SCATTEROPS_FILL};
    backward_job job = {
        .to_x = {.src = grad, .alpha = {.real = 1}, .options = &sum, .spmm.divisors = divisors},
        .to_weight = {.at_dst = grad, .divisors = divisors}};
    if (grad_x) {
        SO_TRY(
            so_check_like(&arguments, "grad_x", SO_WRITE, grad_x, &grad, sources, &job.to_x.out));
        SO_TRY(check_spmm(&arguments, &job.to_x, by_src, weight));
    }
    if (grad_weight) {
        SO_TRY(so_check_like(&arguments, "x", SO_READ, x, &grad, sources, &job.to_weight.x));
        SO_TRY(check_sddmm(&arguments, &job.to_weight, by_dst, "grad_weight", grad_weight));
    }
    return so_finish(&call, request, backward_steps, &job);
}

/* ---- Entry points ---- */

scatterops_status scatterops_group_edges(const scatterops_context *context,
                                         const scatterops_edges *by_src,
                                         const scatterops_edges *by_dst,
                                         const scatterops_index *src, const scatterops_index *dst) {
    return group_edges(context, by_src, by_dst, src, dst, grouping_steps, SO_RUN);
}

scatterops_status scatterops_group_edges_workspace(const scatterops_context *context,
                                                   const scatterops_edges *by_src,
                                                   const scatterops_edges *by_dst,
                                                   const scatterops_index *src,
                                                   const scatterops_index *dst, int64_t *bytes) {
    return group_edges(context, by_src, by_dst, src, dst, grouping_steps, SO_QUERY(bytes));
}

scatterops_status scatterops_group_sorted_edges(const scatterops_context *context,
                                                const scatterops_edges *by_src,
                                                const scatterops_edges *by_dst,
                                                const scatterops_index *src,
                                                const scatterops_index *dst) {
    return group_edges(context, by_src, by_dst, src, dst, sorted_grouping_steps, SO_RUN);
}

scatterops_status scatterops_group_sorted_edges_workspace(const scatterops_context *context,
                                                          const scatterops_edges *by_src,
                                                          const scatterops_edges *by_dst,
                                                          const scatterops_index *src,
                                                          const scatterops_index *dst,
                                                          int64_t *bytes) {
    return group_edges(context, by_src, by_dst, src, dst, sorted_grouping_steps, SO_QUERY(bytes));
}

scatterops_status scatterops_gather_scatter(const scatterops_context *context,
                                            const scatterops_array *out, const scatterops_array *x,
                                            const scatterops_edges *edges,
                                            const scatterops_array *weight,
                                            const scatterops_scatter_options *options) {
    return gather_scatter(context, out, x, edges, weight, options, SO_RUN);
}

scatterops_status
scatterops_gather_scatter_workspace(const scatterops_context *context, const scatterops_array *out,
                                    const scatterops_array *x, const scatterops_edges *edges,
                                    const scatterops_array *weight,
                                    const scatterops_scatter_options *options, int64_t *bytes) {
    return gather_scatter(context, out, x, edges, weight, options, SO_QUERY(bytes));
}

scatterops_status scatterops_edge_dots(const scatterops_context *context,
                                       const scatterops_array *out, const scatterops_array *at_dst,
                                       const scatterops_array *x, const scatterops_edges *edges) {
    return edge_dots(context, out, at_dst, x, edges, SO_RUN);
}

scatterops_status scatterops_edge_dots_workspace(const scatterops_context *context,
                                                 const scatterops_array *out,
                                                 const scatterops_array *at_dst,
                                                 const scatterops_array *x,
                                                 const scatterops_edges *edges, int64_t *bytes) {
    return edge_dots(context, out, at_dst, x, edges, SO_QUERY(bytes));
}

scatterops_status scatterops_gather_scatter_backward(
    const scatterops_context *context, const scatterops_array *grad_x,
    const scatterops_array *grad_weight, const scatterops_array *grad, const scatterops_array *x,
    const scatterops_array *weight, const scatterops_edges *by_src, const scatterops_edges *by_dst,
    const scatterops_scatter_options *options) {
    return gather_scatter_backward(context, grad_x, grad_weight, grad, x, weight, by_src, by_dst,
                                   options, SO_RUN);
}

scatterops_status scatterops_gather_scatter_backward_workspace(
    const scatterops_context *context, const scatterops_array *grad_x,
    const scatterops_array *grad_weight, const scatterops_array *grad, const scatterops_array *x,
    const scatterops_array *weight, const scatterops_edges *by_src, const scatterops_edges *by_dst,
    const scatterops_scatter_options *options, int64_t *bytes) {
    return gather_scatter_backward(context, grad_x, grad_weight, grad, x, weight, by_src, by_dst,
                                   options, SO_QUERY(bytes));
}
