/* ONNX's gathers and scatters. Tuples are turned into ids, and gather or scatter does the rest. */
#include "api/groups.h"
#include "api/paths.h"
#include "api/scatter.h"
#include "api/tuples.h"

typedef struct gather_job {
    so_tuple_gather_job rows;
    scatterops_index index;
} gather_job;

static scatterops_status gather_steps(so_call *call, const void *state) {
    const so_tuple_gather_job *rows = &((const gather_job *)state)->rows;
    if (so_gathers_by_tuples(&rows->out, &rows->src))
        return call->backend->gather_by_tuples(call, rows);
    scatterops_index index = ((const gather_job *)state)->index;
    SO_TRY(so_ravel_into(call, &rows->tuples, &index));
    const so_copy_rows_job copy = {.out = rows->out,
                                   .src = rows->src,
                                   .entries = so_entries_of(&index),
                                   .scales = rows->out.dtype != rows->src.dtype,
                                   .alpha = {.real = 1}};
    return call->backend->copy_rows(call, &copy);
}

static scatterops_status gather_nd(const scatterops_context *context, const scatterops_array *out,
                                   const scatterops_array *src, const scatterops_tuples *tuples,
                                   so_request request) {
    so_call call;
    so_arguments arguments;
    gather_job job;
    SO_TRY(so_begin_checks(&arguments, &call, context, "gather_nd"));
    SO_TRY(so_check_array(&arguments, "out", SO_WRITE, out, &job.rows.out));
    SO_TRY(so_check_array(&arguments, "src", SO_READ, src, &job.rows.src));
    SO_TRY(so_check_tuples(&arguments, tuples, &job.rows.tuples, &job.index));
    SO_TRY(so_check_rows(&call, out, src, &job.index, false));
    return so_finish(&call, request, gather_steps, &job);
}

typedef struct update_job {
    so_scatter_job scatter;
    /* Both paths use its tuples and data. Its size is 0 unless this is a scatter along an axis. */
    so_axis_scatter_job slices;
} update_job;

static scatterops_status update_steps(so_call *call, const void *state) {
    const update_job *job = state;
    so_scatter_job scatter = job->scatter;
    if (so_scatters_along_axis(call, &job->slices, scatter.options))
        return call->backend->scatter_along_axis(call, &job->slices);
    scatterops_index index = *scatter.index;
    const scatterops_array *out = &scatter.out;
    if (so_adds_by_tuples(call, out, &scatter.src, &index, scatter.options))
        scatter.tuples = &job->slices.tuples;
    else
        SO_TRY(so_ravel_into(call, &job->slices.tuples, &index));
    if (job->slices.data)
        SO_TRY(call->backend->copy_bytes(call, out->data, job->slices.data,
                                         out->outer * out->rows * so_row_bytes(out)));
    scatter.index = &index;
    return so_scatter_steps(call, &scatter);
}

/* Checks `data`, and notes it in the job unless `out` holds those values already. */
static scatterops_status check_data(so_arguments *arguments, const scatterops_array *given,
                                    update_job *job) {
    so_call *call = arguments->call;
    const scatterops_array *out = &job->scatter.out;
    scatterops_array data;
    so_arguments alone = {.call = call};
    const bool in_place = given->data == out->data;
    SO_TRY(so_check_array(in_place ? &alone : arguments, "data", SO_READ, given, &data));
    SO_REQUIRE(call, data.dtype == out->dtype, TYPE, "data is %s, but needs the dtype of out, %s",
               so_dtype_name(data.dtype), so_dtype_name(out->dtype));
    SO_TRY(so_check_shape(call, "data", &data, out->outer, out->rows, out->inner));
    SO_REQUIRE(call, !data.data || (so_is_dense(&data) && so_is_dense(out)), VALUE,
               "data or out has gaps or is transposed, but both need to be dense");
    if (!in_place && job->scatter.options->mode != SCATTEROPS_FILL)
        job->slices.data = data.data;
    return SCATTEROPS_OK;
}

/* Describes the call as a scatter along one axis, if each tuple has one coordinate and the grid
 * covers all of the other dimensions. */
static void find_slices(update_job *job, const scatterops_tuples *tuples) {
    so_axis_scatter_job *slices = &job->slices;
    slices->out = job->scatter.out;
    slices->src = job->scatter.src;
    slices->adds = job->scatter.options->reduce == SCATTEROPS_SUM;
    if (tuples->values.inner != 1 || !slices->out.data || !slices->src.data)
        return;
    for (int dim = 0; dim < tuples->grid_dims; ++dim)
        if (dim != tuples->axis && tuples->grid[dim] != tuples->sizes[dim])
            return;
    slices->size = slices->tuples.shape[0];
    slices->inner = slices->tuples.step;
    slices->outer = slices->out.rows / slices->size / slices->inner;
    slices->length = slices->src.rows / slices->outer / slices->inner;
}

static scatterops_status scatter_nd(const scatterops_context *context, const scatterops_array *out,
                                    const scatterops_array *data, const scatterops_array *src,
                                    const scatterops_tuples *tuples,
                                    const scatterops_scatter_options *options, so_request request) {
    so_call call;
    so_arguments arguments;
    scatterops_index index;
    update_job job = {.scatter = {.index = &index, .options = options}};
    SO_TRY(so_begin_checks(&arguments, &call, context, "scatter_nd"));
    SO_ACCEPT_STRUCT(&call, "tuples", tuples);
    SO_TRY(so_check_tuples(&arguments, tuples, &job.slices.tuples, &index));
    SO_TRY(so_check_scatter(&arguments, &job.scatter, out, src));
    if (data)
        SO_TRY(check_data(&arguments, data, &job));
    find_slices(&job, tuples);
    return so_finish(&call, request, update_steps, &job);
}

scatterops_status scatterops_gather_nd(const scatterops_context *context,
                                       const scatterops_array *out, const scatterops_array *src,
                                       const scatterops_tuples *tuples) {
    return gather_nd(context, out, src, tuples, SO_RUN);
}

scatterops_status scatterops_gather_nd_workspace(const scatterops_context *context,
                                                 const scatterops_array *out,
                                                 const scatterops_array *src,
                                                 const scatterops_tuples *tuples, int64_t *bytes) {
    return gather_nd(context, out, src, tuples, SO_QUERY(bytes));
}

scatterops_status scatterops_scatter_nd(const scatterops_context *context,
                                        const scatterops_array *out, const scatterops_array *data,
                                        const scatterops_array *src,
                                        const scatterops_tuples *tuples,
                                        const scatterops_scatter_options *options) {
    return scatter_nd(context, out, data, src, tuples, options, SO_RUN);
}

scatterops_status
scatterops_scatter_nd_workspace(const scatterops_context *context, const scatterops_array *out,
                                const scatterops_array *data, const scatterops_array *src,
                                const scatterops_tuples *tuples,
                                const scatterops_scatter_options *options, int64_t *bytes) {
    return scatter_nd(context, out, data, src, tuples, options, SO_QUERY(bytes));
}
