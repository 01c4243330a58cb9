/* Message passing: grouping edges by both ends, SpMM and SDDMM. See common/edges.h. */
#include <inttypes.h>

#include "api/groups.h"
#include "api/scatter.h"

typedef struct edges_job {
    const scatterops_edges *by_end[2];
    so_copy_edges_job copy_edges;
} edges_job;

static scatterops_array vector_of(void *values, int64_t length) {
    return (scatterops_array){length ? values : NULL, SCATTEROPS_INT32, 1, length, 1, 0, 1, 1};
}

static scatterops_status edges_steps(so_call *call, const void *state) {
    const edges_job *job = state;
    SO_TRY(call->backend->copy_edges(call, &job->copy_edges));
    for (int end = 0; end < 2; ++end) {
        const scatterops_index *groups = &job->by_end[end]->groups;
        const int64_t length = groups->length;
        const so_copy_rows_job neighbours = {.out = vector_of(job->by_end[end]->neighbours, length),
                                             .src = vector_of(job->copy_edges.copies[!end], length),
                                             .entries = {.length = length,
                                                         .size = length,
                                                         .group = so_ids_at(groups->order, false)}};
        /* Both sorts share one workspace. */
        const int64_t workspace_used = call->workspace_used;
        SO_TRY(so_sort_into(call, groups, so_ids_at(groups->ids, false)));
        SO_TRY(call->backend->copy_rows(call, &neighbours));
        so_release_workspace(call, workspace_used);
    }
    return SCATTEROPS_OK;
}

static scatterops_status group_edges(const scatterops_context *context,
                                     const scatterops_edges *by_src, const scatterops_edges *by_dst,
                                     const scatterops_index *src, const scatterops_index *dst,
                                     so_request request) {
    so_call call;
    so_arguments arguments;
    edges_job job = {.by_end = {by_src, by_dst}};
    SO_TRY(so_begin_checks(&arguments, &call, context, "group_edges"));
    for (int end = 0; end < 2; ++end) {
        const scatterops_edges *edges = job.by_end[end];
        const scatterops_index *ends = end ? dst : src;
        SO_REQUIRE_STRUCT(&call, end ? "by_dst" : "by_src", edges);
        SO_TRY(so_check_grouping(&arguments, &edges->groups, ends, false));
        SO_TRY(so_check_vector(&arguments, "neighbours", SO_WRITE, edges->neighbours,
                               SCATTEROPS_INT32, ends->length, 1));
        job.copy_edges.ends[end] = so_entries_of(ends);
        job.copy_edges.copies[end] = edges->groups.ids;
    }
    SO_REQUIRE(&call, src->length == dst->length, VALUE,
               "dst has %" PRId64 " entries, but needs as many as src, %" PRId64, dst->length,
               src->length);
    return so_finish(&call, request, edges_steps, &job);
}

/* Checks the edges, the array `name` with a row for each target, and `x` with one for each
 * source. */
static scatterops_status check_ends(so_arguments *arguments, const scatterops_edges *edges,
                                    const char *name, so_access access,
                                    const scatterops_array *given_at_dst, scatterops_array *at_dst,
                                    const scatterops_array *given_x, scatterops_array *x) {
    so_call *call = arguments->call;
    SO_REQUIRE_STRUCT(call, "edges", edges);
    const scatterops_index *groups = &edges->groups;
    SO_TRY(so_check_index(arguments, "edges", SO_READ, groups));
    SO_REQUIRE(call, groups->offsets && (groups->order || groups->length == 0), VALUE,
               "edges has no order, but needs to come from scatterops_group_edges");
    SO_TRY(so_check_vector(arguments, "neighbours", SO_READ, edges->neighbours, SCATTEROPS_INT32,
                           groups->length, 1));
    SO_TRY(so_check_array(arguments, name, access, given_at_dst, at_dst));
    SO_TRY(so_check_array(arguments, "x", SO_READ, given_x, x));
    SO_REQUIRE(call, at_dst->dtype == x->dtype && so_accumulator(x->dtype) >= 0, TYPE,
               "%s is %s and x %s, but both need the same number type", name,
               so_dtype_name(at_dst->dtype), so_dtype_name(x->dtype));
    SO_TRY(so_check_count(call, "the number of rows of x", x->rows, 0));
    SO_TRY(so_check_shape(call, "x", x, 1, x->rows, x->inner));
    return so_check_shape(call, name, at_dst, 1, groups->size, x->inner);
}

/* Checks an array with a value for each edge and head. */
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

static scatterops_status gather_scatter(const scatterops_context *context,
                                        const scatterops_array *out, const scatterops_array *x,
                                        const scatterops_edges *edges,
                                        const scatterops_array *weight,
                                        const scatterops_scatter_options *options,
                                        so_request request) {
    so_call call;
    so_arguments arguments;
    so_scatter_job job = {.options = options};
    SO_TRY(so_begin_checks(&arguments, &call, context, "gather_scatter"));
    SO_TRY(check_ends(&arguments, edges, "out", SO_WRITE, out, &job.out, x, &job.src));
    SO_TRY(so_check_options(&arguments, &job));
    SO_REQUIRE(&call,
               options->reduce != SCATTEROPS_PROD && options->reduce != SCATTEROPS_ASSIGN &&
                   !options->alpha,
               VALUE, "options needs SUM, MEAN, MIN or MAX, and no alpha");
    if (weight)
        SO_TRY(check_by_edge(&arguments, "weight", SO_READ, weight, edges->groups.length, x,
                             &job.spmm.weights));
    job.index = &edges->groups;
    job.spmm.neighbours = edges->neighbours;
    if (job.index->length == 0)
        job.src.data = NULL; /* nothing is read */
    return so_finish(&call, request, so_scatter_steps, &job);
}

static scatterops_status sddmm_steps(so_call *call, const void *job) {
    return ((const so_sddmm_job *)job)->out.data ? call->backend->sddmm(call, job) : SCATTEROPS_OK;
}

static scatterops_status edge_dots(const scatterops_context *context, const scatterops_array *out,
                                   const scatterops_array *at_dst, const scatterops_array *x,
                                   const scatterops_edges *edges, so_request request) {
    so_call call;
    so_arguments arguments;
    so_sddmm_job job;
    SO_TRY(so_begin_checks(&arguments, &call, context, "edge_dots"));
    SO_TRY(check_ends(&arguments, edges, "own", SO_READ, at_dst, &job.at_dst, x, &job.x));
    SO_REQUIRE(&call, so_accumulator(x->dtype) != SCATTEROPS_INT64, TYPE,
               "x is %s, but needs a float type", so_dtype_name(x->dtype));
    SO_TRY(check_by_edge(&arguments, "out", SO_WRITE, out, edges->groups.length, x, &job.out));
    SO_TRY(so_runs_of(&call, &edges->groups, &job.runs, NULL));
    job.neighbours = edges->neighbours;
    return so_finish(&call, request, sddmm_steps, &job);
}

scatterops_status scatterops_group_edges(const scatterops_context *context,
                                         const scatterops_edges *by_src,
                                         const scatterops_edges *by_dst,
                                         const scatterops_index *src, const scatterops_index *dst) {
    return group_edges(context, by_src, by_dst, src, dst, SO_RUN);
}

scatterops_status scatterops_group_edges_workspace(const scatterops_context *context,
                                                   const scatterops_edges *by_src,
                                                   const scatterops_edges *by_dst,
                                                   const scatterops_index *src,
                                                   const scatterops_index *dst, int64_t *bytes) {
    return group_edges(context, by_src, by_dst, src, dst, SO_QUERY(bytes));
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
