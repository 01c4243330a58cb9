/* Message passing: the core's reduction, reading each edge's row from its other end. */
#include <inttypes.h>

#include "api/groups.h"
#include "api/scatter.h"

typedef struct edges_job {
    const scatterops_edges *sides[2];
    so_join_job join;
} edges_job;

static scatterops_array vector_of(void *values, int64_t length) {
    return (scatterops_array){length ? values : NULL, SCATTEROPS_INT32, 1, length, 1, 0, 1, 1};
}

static scatterops_status edges_steps(so_call *call, const void *state) {
    const edges_job *job = state;
    SO_TRY(call->backend->join(call, &job->join));
    for (int side = 0; side < 2; ++side) {
        const scatterops_index *groups = &job->sides[side]->groups;
        const int64_t length = groups->length;
        const so_move_job neighbours = {.out = vector_of(job->sides[side]->neighbours, length),
                                        .src = vector_of(job->join.copies[!side], length),
                                        .entries = {.length = length,
                                                    .size = length,
                                                    .group = so_ids_at(groups->order, false)}};
        /* Both sorts share one workspace. */
        const int64_t taken = call->taken;
        SO_TRY(so_sort_into(call, groups, so_ids_at(groups->ids, false)));
        SO_TRY(call->backend->move(call, &neighbours));
        so_give_back(call, taken);
    }
    return SCATTEROPS_OK;
}

static scatterops_status group_edges(const scatterops_context *context,
                                     const scatterops_edges *by_src, const scatterops_edges *by_dst,
                                     const scatterops_index *src, const scatterops_index *dst,
                                     so_request request) {
    so_call call;
    so_arguments arguments;
    edges_job job = {.sides = {by_src, by_dst}};
    SO_TRY(so_begin_checks(&arguments, &call, context, "group_edges"));
    for (int side = 0; side < 2; ++side) {
        const scatterops_edges *edges = job.sides[side];
        const scatterops_index *ends = side ? dst : src;
        SO_REQUIRE_STRUCT(&call, side ? "by_dst" : "by_src", edges);
        SO_TRY(so_check_grouping(&arguments, &edges->groups, ends, false));
        SO_TRY(so_check_vector(&arguments, "neighbours", SO_WRITE, edges->neighbours,
                               SCATTEROPS_INT32, ends->length, 1));
        job.join.ends[side] = so_entries_of(ends);
        job.join.copies[side] = edges->groups.ids;
    }
    SO_REQUIRE(&call, src->length == dst->length, VALUE,
               "dst has %" PRId64 " entries, but needs as many as src, %" PRId64, dst->length,
               src->length);
    return so_finish(&call, request, edges_steps, &job);
}

/* Checks the edges, and the rows at their two ends. */
static scatterops_status check_ends(so_arguments *arguments, const scatterops_edges *edges,
                                    const char *name, so_access access,
                                    const scatterops_array *given_own, scatterops_array *own,
                                    const scatterops_array *given_x, scatterops_array *x) {
    so_call *call = arguments->call;
    SO_REQUIRE_STRUCT(call, "edges", edges);
    const scatterops_index *groups = &edges->groups;
    SO_TRY(so_check_index(arguments, "edges", SO_READ, groups));
    SO_REQUIRE(call, groups->offsets && (groups->order || groups->length == 0), VALUE,
               "edges has no order, but needs to come from scatterops_group_edges");
    SO_TRY(so_check_vector(arguments, "neighbours", SO_READ, edges->neighbours, SCATTEROPS_INT32,
                           groups->length, 1));
    SO_TRY(so_check_array(arguments, name, access, given_own, own));
    SO_TRY(so_check_array(arguments, "x", SO_READ, given_x, x));
    SO_REQUIRE(call, own->dtype == x->dtype && so_accumulator(x->dtype) >= 0, TYPE,
               "%s is %s and x %s, but both need the same number type", name,
               so_dtype_name(own->dtype), so_dtype_name(x->dtype));
    SO_TRY(so_check_count(call, "the number of rows of x", x->rows, 0));
    SO_TRY(so_check_shape(call, "x", x, 1, x->rows, x->inner));
    return so_check_shape(call, name, own, 1, groups->size, x->inner);
}

/* Checks an array with a value for each edge and head. */
static scatterops_status check_by_edge(so_arguments *arguments, const char *name, so_access access,
                                       const scatterops_array *given, int64_t length,
                                       const scatterops_array *x, scatterops_array *clean) {
    so_call *call = arguments->call;
    SO_TRY(so_check_array(arguments, name, access, given, clean));
    SO_REQUIRE(call, clean->dtype == so_accumulator(x->dtype), TYPE, "%s is %s, but needs to be %s",
               name, so_dtype_name(clean->dtype), so_dtype_name(so_accumulator(x->dtype)));
    SO_REQUIRE(call, clean->inner ? x->inner % clean->inner == 0 : x->inner == 0, VALUE,
               "%s has %" PRId64 " heads, but they need to divide the %" PRId64 " columns of x",
               name, clean->inner, x->inner);
    return so_check_shape(call, name, clean, 1, length, clean->inner);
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
                             &job.links.weights));
    job.index = &edges->groups;
    job.links.neighbours = edges->neighbours;
    if (job.index->length == 0)
        job.src.data = NULL; /* nothing is read */
    return so_finish(&call, request, so_scatter_steps, &job);
}

static scatterops_status dot_steps(so_call *call, const void *job) {
    return ((const so_dot_job *)job)->out.data ? call->backend->dot(call, job) : SCATTEROPS_OK;
}

static scatterops_status edge_dots(const scatterops_context *context, const scatterops_array *out,
                                   const scatterops_array *own, const scatterops_array *x,
                                   const scatterops_edges *edges, so_request request) {
    so_call call;
    so_arguments arguments;
    so_dot_job job;
    SO_TRY(so_begin_checks(&arguments, &call, context, "edge_dots"));
    SO_TRY(check_ends(&arguments, edges, "own", SO_READ, own, &job.own, x, &job.x));
    SO_REQUIRE(&call, so_accumulator(x->dtype) != SCATTEROPS_INT64, TYPE,
               "x is %s, but needs a float type", so_dtype_name(x->dtype));
    SO_TRY(check_by_edge(&arguments, "out", SO_WRITE, out, edges->groups.length, x, &job.out));
    SO_TRY(so_runs_of(&call, &edges->groups, &job.runs, NULL));
    job.neighbours = edges->neighbours;
    return so_finish(&call, request, dot_steps, &job);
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
                                       const scatterops_array *out, const scatterops_array *own,
                                       const scatterops_array *x, const scatterops_edges *edges) {
    return edge_dots(context, out, own, x, edges, SO_RUN);
}

scatterops_status scatterops_edge_dots_workspace(const scatterops_context *context,
                                                 const scatterops_array *out,
                                                 const scatterops_array *own,
                                                 const scatterops_array *x,
                                                 const scatterops_edges *edges, int64_t *bytes) {
    return edge_dots(context, out, own, x, edges, SO_QUERY(bytes));
}
