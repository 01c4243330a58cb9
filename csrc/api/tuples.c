#include "api/tuples.h"

#include <inttypes.h>

static scatterops_status check_sizes(so_call *call, const char *name, const int64_t *sizes,
                                     int64_t dims, int64_t *cells) {
    SO_REQUIRE(call, dims <= SCATTEROPS_MAX_DIMS, VALUE,
               "%s has %" PRId64 " dimensions, but the limit is %d", name, dims,
               SCATTEROPS_MAX_DIMS);
    SO_REQUIRE(call, sizes || dims == 0, VALUE, "%s is null", name);
    int64_t bound = 1;
    *cells = 1;
    for (int64_t dim = 0; dim < dims; ++dim) {
        SO_REQUIRE(call, sizes[dim] >= 0, VALUE,
                   "%s holds %" PRId64 ", but needs sizes of 0 or more", name, sizes[dim]);
        SO_REQUIRE(call, !__builtin_mul_overflow(bound, so_max(sizes[dim], 1), &bound), VALUE,
                   "%s has 2^63 cells or more, but their places need to fit in int64", name);
        *cells *= sizes[dim];
    }
    return SCATTEROPS_OK;
}

/* Adds a dimension of the grid, from the innermost on, and merges it with the last if they are
 * contiguous. */
static void add_level(so_tuples *tuples, int64_t *last_size, int64_t size, int64_t step) {
    if (size == 1)
        return;
    if (*last_size > 1 && step != tuples->level_steps[tuples->levels] * *last_size) {
        tuples->level_sizes[tuples->levels++] = so_divider_of(*last_size);
        *last_size = 1;
    }
    if (*last_size == 1)
        tuples->level_steps[tuples->levels] = step;
    *last_size *= size;
}

static scatterops_status check_grid(so_call *call, const scatterops_tuples *given,
                                    so_tuples *checked) {
    const int64_t columns = checked->coords.inner;
    int64_t length = 0;
    SO_TRY(check_sizes(call, "grid", given->grid, given->grid_dims, &length));
    SO_REQUIRE(call, length == checked->length, VALUE,
               "grid has %" PRId64 " cells, but needs one for each of %" PRId64 " tuples", length,
               checked->length);
    int64_t step = 1;
    int64_t last_size = 1;
    for (int dim = given->grid_dims - 1; dim >= 0 && length > 0; --dim) {
        if (dim == given->axis) {
            add_level(checked, &last_size, given->grid[dim], 0);
            checked->step = step;
            for (int64_t column = 0; column < columns; ++column)
                step *= checked->shape[column];
            continue;
        }
        const int64_t size = given->sizes[dim < given->axis ? dim : dim - 1 + columns];
        SO_REQUIRE(call, given->grid[dim] <= size, VALUE,
                   "grid has %" PRId64
                   " in dimension %d, but needs at most the size there, %" PRId64,
                   given->grid[dim], dim, size);
        add_level(checked, &last_size, given->grid[dim], step);
        step *= size;
    }
    return SCATTEROPS_OK;
}

static scatterops_status check_coords(so_arguments *arguments, const char *name,
                                      const scatterops_array *given, so_tuples *checked) {
    *checked = (so_tuples){.step = 1};
    SO_TRY(so_check_integers(arguments, name, SO_READ, given, SO_ANY, SO_ANY, &checked->coords));
    SO_TRY(so_check_count(arguments->call, "the number of coordinates", given->inner, 0));
    checked->length = given->rows;
    return so_check_count(arguments->call, "the number of tuples", given->rows, 0);
}

static scatterops_status check_repeats(so_call *call, const scatterops_tuples *given,
                                       so_tuples *checked) {
    const int64_t stored = checked->coords.rows;
    SO_TRY(so_check_count(call, "repeats", given->repeats, 0));
    if (given->repeats <= 1 || stored == 0)
        return SCATTEROPS_OK;
    SO_REQUIRE(call, given->run > 0 && stored % given->run == 0, VALUE,
               "run is %" PRId64 ", but needs to divide the number of stored tuples, %" PRId64,
               given->run, stored);
    checked->length = stored * given->repeats;
    checked->run = so_divider_of(given->run);
    checked->repeats = so_divider_of(given->repeats);
    return so_check_count(call, "the number of tuples with their repeats", checked->length, 0);
}

static void take_shape(so_tuples *tuples, const int64_t *sizes, int first) {
    for (int64_t column = 0; column < tuples->coords.inner; ++column)
        tuples->shape[column] = sizes[first + column];
}

scatterops_status so_check_tuples(so_arguments *arguments, const scatterops_tuples *given,
                                  so_tuples *checked, scatterops_index *index) {
    so_call *call = arguments->call;
    SO_ACCEPT_STRUCT(call, "tuples", given);
    SO_TRY(check_coords(arguments, "tuples", &given->values, checked));
    SO_TRY(check_repeats(call, given, checked));
    SO_REQUIRE(call, given->grid_dims >= 0 && so_within(given->axis, so_max(given->grid_dims, 1)),
               VALUE, "axis is %d, but grid has %d dimensions", given->axis, given->grid_dims);
    *index = (scatterops_index){sizeof *index, .length = checked->length, .stride = 1};
    const int64_t dims = so_max(given->grid_dims, 1) - 1 + checked->coords.inner;
    SO_TRY(check_sizes(call, "sizes", given->sizes, dims, &index->size));
    index->dtype = index->size > INT32_MAX ? SCATTEROPS_INT64 : SCATTEROPS_INT32;
    checked->negatives = given->as_ids ? SO_SKIP_MINUS_ONE : SO_WRAP_NEGATIVES;
    take_shape(checked, given->sizes, given->axis);
    return given->grid_dims ? check_grid(call, given, checked) : SCATTEROPS_OK;
}

scatterops_status so_ravel_into(so_call *call, const so_tuples *tuples, scatterops_index *index) {
    const so_ravel_job job = {so_take_ids(call, index->length, index->dtype == SCATTEROPS_INT64),
                              *tuples};
    index->ids = job.out.data;
    return call->backend->ravel_tuples(call, &job);
}

static scatterops_status ravel_steps(so_call *call, const void *job) {
    return call->backend->ravel_tuples(call, job);
}

static scatterops_status check_ids(so_arguments *arguments, const char *name,
                                   const scatterops_array *given, bool is_int64,
                                   so_ravel_job *job) {
    scatterops_array out;
    SO_TRY(so_check_integers(arguments, name, SO_WRITE, given, job->tuples.length, 1, &out));
    job->out = so_first_column(&out);
    SO_REQUIRE(arguments->call, job->out.is_int64 || !is_int64, TYPE,
               "%s is int32, but needs to be int64", name);
    return SCATTEROPS_OK;
}

static scatterops_status tuple_ids(const scatterops_context *context, const scatterops_array *ids,
                                   const scatterops_tuples *tuples, so_request request) {
    so_call call;
    so_arguments arguments;
    so_ravel_job job;
    scatterops_index index;
    SO_TRY(so_begin_checks(&arguments, &call, context, "tuple_ids"));
    SO_TRY(so_check_tuples(&arguments, tuples, &job.tuples, &index));
    SO_TRY(check_ids(&arguments, "ids", ids, index.dtype == SCATTEROPS_INT64, &job));
    return so_finish(&call, request, ravel_steps, &job);
}

static scatterops_status ravel_index(const scatterops_context *context, const scatterops_array *out,
                                     const scatterops_array *coords, const int64_t *shape,
                                     so_request request) {
    so_call call;
    so_arguments arguments;
    so_ravel_job job;
    int64_t cells = 0;
    SO_TRY(so_begin_checks(&arguments, &call, context, "ravel_index"));
    SO_TRY(check_coords(&arguments, "coords", coords, &job.tuples));
    SO_TRY(check_ids(&arguments, "out", out, true, &job));
    SO_TRY(check_sizes(&call, "shape", shape, coords->inner, &cells));
    take_shape(&job.tuples, shape, 0);
    return so_finish(&call, request, ravel_steps, &job);
}

scatterops_status scatterops_tuple_ids(const scatterops_context *context,
                                       const scatterops_array *ids,
                                       const scatterops_tuples *tuples) {
    return tuple_ids(context, ids, tuples, SO_RUN);
}

scatterops_status scatterops_tuple_ids_workspace(const scatterops_context *context,
                                                 const scatterops_array *ids,
                                                 const scatterops_tuples *tuples, int64_t *bytes) {
    return tuple_ids(context, ids, tuples, SO_QUERY(bytes));
}

scatterops_status scatterops_ravel_index(const scatterops_context *context,
                                         const scatterops_array *out,
                                         const scatterops_array *coords, const int64_t *shape) {
    return ravel_index(context, out, coords, shape, SO_RUN);
}

scatterops_status scatterops_ravel_index_workspace(const scatterops_context *context,
                                                   const scatterops_array *out,
                                                   const scatterops_array *coords,
                                                   const int64_t *shape, int64_t *bytes) {
    return ravel_index(context, out, coords, shape, SO_QUERY(bytes));
}
