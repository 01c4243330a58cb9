/* Neighbor search and farthest point sampling. See common/neighbors.h. */
#include <float.h>
#include <inttypes.h>

#include "api/paths.h"
#include "api/point_tree.h"

/* ---- Checks of a search ---- */

static scatterops_status check_queries(so_arguments *arguments, const scatterops_search *search,
                                       so_point_tree *tree) {
    so_call *call = arguments->call;
    tree->has_queries = search->queries != NULL;
    tree->queries = tree->points;
    if (!search->queries) {
        SO_REQUIRE(call, !search->query_batch, VALUE, "query_batch is given, but queries is not");
        return SCATTEROPS_OK;
    }
    SO_TRY(so_check_points(arguments, "queries", search->queries, "query_batch",
                           search->query_batch, &tree->queries));
    return so_check_matches(call, "queries", search->queries, &search->points,
                            search->queries->rows);
}

/* With a cell for each cloud, an id without a cell is a bad id. */
static scatterops_status limit_clouds(so_call *call, so_entries *batch, int64_t cells) {
    if (batch->group.data || batch->length == 0)
        batch->size = so_min(batch->size, cells);
    SO_REQUIRE(call, batch->size <= cells, VALUE,
               "there are %" PRId64 " clouds, but cell or pbc describes %" PRId64, batch->size,
               cells);
    return SCATTEROPS_OK;
}

static scatterops_status check_cells(so_arguments *arguments, const scatterops_search *search,
                                     so_point_tree *tree) {
    so_call *call = arguments->call;
    so_lattice_job *job = &tree->periodic;
    *job = (so_lattice_job){.open_axes = search->open_axes, .radius = search->radius};
    SO_TRY(so_check_array(arguments, "cell", SO_READ, search->cell, &job->cell));
    SO_REQUIRE(call, so_is_float(job->cell.dtype), TYPE, "cell is %s, but needs a float type",
               so_dtype_name(job->cell.dtype));
    SO_TRY(so_check_shape(call, "cell", &job->cell, job->cell.outer, 3, 3));
    SO_REQUIRE(call, search->points.inner == 3, VALUE,
               "points has %" PRId64 " dimensions, but a cell needs 3", search->points.inner);
    SO_REQUIRE(call, isfinite(search->radius), VALUE, "a cell needs a finite radius");
    job->count = job->cell.outer;
    if (search->pbc) {
        SO_TRY(so_check_array(arguments, "pbc", SO_READ, search->pbc, &job->pbc));
        SO_REQUIRE(call, job->pbc.dtype == SCATTEROPS_BYTES1, TYPE,
                   "pbc needs elements of one byte");
        job->count = job->count == 1 ? job->pbc.rows : job->count;
        SO_TRY(so_check_shape(call, "pbc", &job->pbc, 1, job->pbc.rows == 1 ? 1 : job->count, 3));
    }
    SO_TRY(so_check_count(call, "the number of cells", job->count, 0));
    if (job->count == 1)
        return SCATTEROPS_OK;
    SO_REQUIRE(call, search->batch, VALUE,
               "cell or pbc describes %" PRId64 " clouds, which needs a batch", job->count);
    SO_TRY(limit_clouds(call, &tree->points.batch, job->count));
    return limit_clouds(call, &tree->queries.batch, job->count);
}

/* The largest squared distance that is under the radius. */
static double limit_of(double radius, bool is_double) {
    const double square = radius * radius;
    if (radius == 0 || isinf(radius))
        return radius == 0 ? -1 : radius;
    if (is_double)
        return nextafter(square, 0);
    const float rounded = (float)fmin(square, FLT_MAX);
    return rounded < square ? rounded : nextafterf(rounded, 0);
}

/* Lays the tree out from `start`, or only measures it if that is null. Returns its bytes. */
static int64_t lay_out(so_point_tree *tree, bool is_periodic, char *start) {
    so_call memory;
    memory.sizing = !start;
    memory.workspace = start ? start + -(uintptr_t)start % SO_WORKSPACE_ALIGNMENT : NULL;
    memory.workspace_used = memory.workspace_peak = 0;
    so_take_point_tree(&memory, tree);
    tree->ranges = so_take_workspace(&memory, tree->queries.rows.rows * (int64_t)sizeof(so_range));
    tree->crowded_sum = so_take_workspace(&memory, sizeof(int64_t));
    if (is_periodic) {
        tree->wraps =
            so_take_workspace(&memory, tree->points.rows.rows * (int64_t)sizeof *tree->wraps);
        tree->periodic.lattices =
            so_take_workspace(&memory, tree->periodic.count * (int64_t)sizeof(so_lattice));
    }
    return memory.workspace_peak + SO_WORKSPACE_ALIGNMENT - 1;
}

/* Gives the bytes of the tree too. */
static scatterops_status check_search(so_arguments *arguments, const scatterops_search *search,
                                      so_search_job *job, int64_t *tree_bytes) {
    so_call *call = arguments->call;
    so_point_tree *tree = &job->tree;
    SO_ACCEPT_STRUCT(call, "search", search);
    SO_TRY(so_check_points(arguments, "points", &search->points, "batch", search->batch,
                           &tree->points));
    SO_TRY(check_queries(arguments, search, tree));
    SO_REQUIRE(call, search->radius >= 0, VALUE, "radius is %g, but needs to be 0 or more",
               search->radius);
    SO_TRY(so_check_count(call, "max_neighbors", search->max_neighbors, 0));
    if (search->cell)
        SO_TRY(check_cells(arguments, search, tree));
    job->limit = limit_of(search->radius, so_is_double(tree));
    job->max_neighbors = search->max_neighbors == 0 ? SO_NO_CAP : search->max_neighbors;
    job->keeps_lowest = search->keeps_lowest;
    job->skips_self = !search->queries && !search->includes_self;
    job->by_leaves = so_searches_by_leaves(job);
    *tree_bytes = lay_out(tree, search->cell != NULL, NULL);
    return SCATTEROPS_OK;
}

/* Checks the search, and the two buffers that one call writes and the other reads. */
static scatterops_status check_counted(so_arguments *arguments, so_access access, void *offsets,
                                       void *tree, const scatterops_search *search,
                                       so_search_job *job) {
    int64_t tree_bytes;
    SO_TRY(check_search(arguments, search, job, &tree_bytes));
    SO_TRY(so_check_vector(arguments, "offsets", access, offsets, SCATTEROPS_INT64,
                           job->tree.queries.rows.rows + 1, 1));
    SO_TRY(so_check_vector(arguments, "tree", access, tree, SCATTEROPS_BYTES1, tree_bytes, 1));
    job->offsets = offsets;
    lay_out(&job->tree, job->tree.periodic.lattices != NULL, tree);
    return SCATTEROPS_OK;
}

/* ---- Searching ---- */

scatterops_status scatterops_search_tree_bytes(const scatterops_context *context,
                                               const scatterops_search *search, int64_t *bytes) {
    so_call call;
    so_arguments arguments;
    so_search_job job = {0};
    SO_TRY(so_begin_checks(&arguments, &call, context, "search_tree_bytes"));
    SO_REQUIRE(&call, bytes, VALUE, "bytes is null");
    return check_search(&arguments, search, &job, bytes);
}

static scatterops_status count_steps(so_call *call, const void *state) {
    const so_search_job *job = state;
    SO_TRY(so_build_point_tree(call, &job->tree, so_sorts_for_search(call, &job->tree)));
    return call->backend->count_neighbors(call, job);
}

static scatterops_status count_neighbors(const scatterops_context *context, int64_t *offsets,
                                         void *tree, const scatterops_search *search,
                                         so_request request) {
    so_call call;
    so_arguments arguments;
    so_search_job job = {0};
    SO_TRY(so_begin_checks(&arguments, &call, context, "count_neighbors"));
    SO_TRY(check_counted(&arguments, SO_WRITE, offsets, tree, search, &job));
    return so_finish(&call, request, count_steps, &job);
}

static scatterops_status list_steps(so_call *call, const void *job) {
    return call->backend->list_neighbors(call, job);
}

static scatterops_status list_neighbors(const scatterops_context *context,
                                        const scatterops_neighbors *out, const int64_t *offsets,
                                        const void *tree, const scatterops_search *search,
                                        so_request request) {
    so_call call;
    so_arguments arguments;
    so_search_job job = {0};
    SO_TRY(so_begin_checks(&arguments, &call, context, "list_neighbors"));
    SO_TRY(check_counted(&arguments, SO_READ, (void *)offsets, (void *)tree, search, &job));
    SO_ACCEPT_STRUCT(&call, "out", out);
    SO_TRY(so_check_count(&call, "capacity", out->capacity, 0));
    SO_TRY(
        so_check_vector(&arguments, "src", SO_WRITE, out->src, SCATTEROPS_INT64, out->capacity, 1));
    SO_TRY(
        so_check_vector(&arguments, "dst", SO_WRITE, out->dst, SCATTEROPS_INT64, out->capacity, 1));
    if (job.tree.wraps) {
        SO_TRY(so_check_vector(&arguments, "shifts", SO_WRITE, out->shifts, SCATTEROPS_INT32,
                               3 * out->capacity, 1));
        job.shifts = (int32_t(*)[3])out->shifts;
    }
    job.capacity = out->capacity;
    job.src = out->src;
    job.dst = out->dst;
    return so_finish(&call, request, list_steps, &job);
}

/* ---- Farthest points ---- */

static scatterops_status farthest_steps(so_call *call, const void *state) {
    so_farthest_job job = *(const so_farthest_job *)state;
    so_take_point_tree(call, &job.tree);
    SO_TRY(so_build_point_tree(call, &job.tree, so_sorts_for_sampling(call, &job)));
    return call->backend->farthest_points(call, &job);
}

static scatterops_status farthest_points(const scatterops_context *context,
                                         const scatterops_array *out,
                                         const scatterops_array *points,
                                         const scatterops_index *batch,
                                         const scatterops_array *start, so_request request) {
    so_call call;
    so_arguments arguments;
    so_farthest_job job = {0};
    SO_TRY(so_begin_checks(&arguments, &call, context, "farthest_points"));
    SO_TRY(so_check_points(&arguments, "points", points, "batch", batch, &job.tree.points));
    const int64_t clouds = job.tree.points.batch.size;
    SO_TRY(so_check_count(&call, "the number of clouds", clouds, 0));
    SO_TRY(so_check_integers(&arguments, "out", SO_WRITE, out, clouds, SO_ANY, &job.out));
    SO_TRY(so_check_count(&call, "count", out->inner, 0));
    if (start) {
        scatterops_array checked;
        SO_TRY(so_check_integers(&arguments, "start", SO_READ, start, clouds, 1, &checked));
        job.start = so_first_column(&checked);
    }
    return so_finish(&call, request, farthest_steps, &job);
}

/* ---- The C functions ---- */

scatterops_status scatterops_count_neighbors(const scatterops_context *context, int64_t *offsets,
                                             void *tree, const scatterops_search *search) {
    return count_neighbors(context, offsets, tree, search, SO_RUN);
}

scatterops_status scatterops_count_neighbors_workspace(const scatterops_context *context,
                                                       int64_t *offsets, void *tree,
                                                       const scatterops_search *search,
                                                       int64_t *bytes) {
    return count_neighbors(context, offsets, tree, search, SO_QUERY(bytes));
}

scatterops_status scatterops_list_neighbors(const scatterops_context *context,
                                            const scatterops_neighbors *out, const int64_t *offsets,
                                            const void *tree, const scatterops_search *search) {
    return list_neighbors(context, out, offsets, tree, search, SO_RUN);
}

scatterops_status scatterops_list_neighbors_workspace(const scatterops_context *context,
                                                      const scatterops_neighbors *out,
                                                      const int64_t *offsets, const void *tree,
                                                      const scatterops_search *search,
                                                      int64_t *bytes) {
    return list_neighbors(context, out, offsets, tree, search, SO_QUERY(bytes));
}

scatterops_status scatterops_farthest_points(const scatterops_context *context,
                                             const scatterops_array *out,
                                             const scatterops_array *points,
                                             const scatterops_index *batch,
                                             const scatterops_array *start) {
    return farthest_points(context, out, points, batch, start, SO_RUN);
}

scatterops_status
scatterops_farthest_points_workspace(const scatterops_context *context, const scatterops_array *out,
                                     const scatterops_array *points, const scatterops_index *batch,
                                     const scatterops_array *start, int64_t *bytes) {
    return farthest_points(context, out, points, batch, start, SO_QUERY(bytes));
}
