#include "api/scatter.h"

#include <string.h>

#include "api/groups.h"
#include "api/paths.h"
#include "common/reducers.h"
#include "common/types.h"

/* Eight bytes of `value` as `dtype`, repeated. Opaque types are only ever filled with zeros. */
static uint64_t pattern_of(int32_t dtype, double value) {
    uint64_t pattern = 0;
#define NUMBER(NAME, name, T, A, widen, narrow)                                                    \
    if (dtype == SCATTEROPS_##NAME) {                                                              \
        const T element = (T)narrow((A)value);                                                     \
        for (size_t at = 0; at < sizeof pattern; at += sizeof element)                             \
            memcpy((char *)&pattern + at, &element, sizeof element);                               \
    }
    SO_NUMBERS(NUMBER)
#undef NUMBER
    return pattern;
}

scatterops_status so_fill_empty(so_call *call, const so_entries *runs, const scatterops_array *out,
                                double value) {
    const so_fill_job fill = {*out, *runs, pattern_of(out->dtype, value)};
    return out->data ? call->backend->fill_empty_groups(call, &fill) : SCATTEROPS_OK;
}

scatterops_status so_fill_all(so_call *call, const scatterops_array *out, double value) {
    const so_entries no_entries = {.size = out->rows};
    return so_fill_empty(call, &no_entries, out, value);
}

static scatterops_status assign_runs(so_call *call, const so_scatter_job *job, so_entries runs) {
    SO_TRY(so_ensure_ids(call, &runs));
    const so_copy_rows_job assignment = {.out = job->out,
                                         .src = job->src,
                                         .entries = runs,
                                         .assign = true,
                                         .scales = job->options->alpha ||
                                                   job->out.dtype != job->src.dtype,
                                         .alpha = job->alpha};
    return call->backend->copy_rows(call, &assignment);
}

static scatterops_status reduce_runs(so_call *call, const so_scatter_job *job, so_entries runs,
                                     bool fills_empty) {
    const bool mean = job->options->reduce == SCATTEROPS_MEAN;
    const so_reduce_job reduce = {.out = job->out,
                                  .src = job->src,
                                  .arg = job->arg,
                                  .runs = runs,
                                  .reduce = mean ? SCATTEROPS_SUM : job->options->reduce,
                                  .mean = mean,
                                  .with_old = job->options->mode == SCATTEROPS_UPDATE,
                                  .fills_empty = fills_empty,
                                  .alpha = job->alpha,
                                  .spmm = job->spmm};
    return call->backend->reduce_runs(call, &reduce);
}

static scatterops_status reduce_unsorted(so_call *call, const so_scatter_job *job,
                                         bool by_buckets) {
    const bool mean = job->options->reduce == SCATTEROPS_MEAN;
    const so_unsorted_reduce_job direct = {.out = job->out,
                                           .src = job->src,
                                           .arg = job->arg,
                                           .entries = so_entries_of(job->index),
                                           .tuples = job->tuples,
                                           .reduce = mean ? SCATTEROPS_SUM : job->options->reduce,
                                           .mean = mean,
                                           .counts = job->options->counts,
                                           .keeps_empty = job->options->mode != SCATTEROPS_FILL,
                                           .with_old = job->options->mode == SCATTEROPS_UPDATE,
                                           .by_buckets = by_buckets,
                                           .alpha = job->alpha};
    return call->backend->reduce_unsorted(call, &direct);
}

scatterops_status so_scatter_steps(so_call *call, const void *state) {
    so_scatter_job copy = *(const so_scatter_job *)state; /* the sort may move src */
    so_scatter_job *job = &copy;
    const int32_t reduce = job->options->reduce;
    const so_scatter_path path =
        so_scatter_path_of(call, &job->out, &job->src, job->index, job->options);
    if (path == SO_UNSORTED || path == SO_BUCKETS)
        return reduce_unsorted(call, job, path == SO_BUCKETS);
    so_entries runs;
    SO_TRY(so_runs_of(call, job->index, &runs, path == SO_SORT_ROWS ? &job->src : NULL));
    if (job->options->counts)
        SO_TRY(call->backend->count_runs(call, &runs, job->options->counts));
    const bool has_rows = job->out.data && job->src.data;
    const bool fills = job->options->mode == SCATTEROPS_FILL;
    if (fills && has_rows && reduce != SCATTEROPS_ASSIGN && so_reduce_fills_empty(call, &runs))
        return reduce_runs(call, job, runs, true);
    if (fills) {
        SO_TRY(so_fill_empty(call, &runs, &job->out, so_empty_value(reduce)));
        SO_TRY(so_fill_empty(call, &runs, &job->arg, -1));
    }
    if (!has_rows)
        return SCATTEROPS_OK;
    return reduce == SCATTEROPS_ASSIGN ? assign_runs(call, job, runs)
                                       : reduce_runs(call, job, runs, false);
}

scatterops_status so_check_counts(so_arguments *arguments, so_access access,
                                  const scatterops_scatter_options *options, int64_t size) {
    if (!options->counts)
        return SCATTEROPS_OK;
    SO_REQUIRE(arguments->call, options->reduce == SCATTEROPS_MEAN, VALUE,
               "counts is set, but needs MEAN");
    return so_check_vector(arguments, "counts", access, options->counts, SCATTEROPS_INT32, size, 1);
}

scatterops_status so_check_options(so_arguments *arguments, so_scatter_job *job) {
    so_call *call = arguments->call;
    SO_ACCEPT_STRUCT(call, "options", job->options);
    const scatterops_scatter_options *options = job->options;
    SO_REQUIRE(call, so_within(options->reduce, SO_REDUCE_COUNT), VALUE,
               "reduce is %d, but needs to be a scatterops_reduce", options->reduce);
    SO_REQUIRE(call, options->mode >= SCATTEROPS_FILL && options->mode <= SCATTEROPS_UPDATE, VALUE,
               "mode is %d, but needs to be a scatterops_mode", options->mode);
    SO_REQUIRE(call, options->reduce == SCATTEROPS_ASSIGN || so_accumulator(job->src.dtype) >= 0,
               TYPE, "src is %s, but a reduction needs a number type",
               so_dtype_name(job->src.dtype));
    SO_TRY(so_check_alpha(arguments, options->alpha, job->src.dtype, &job->alpha));
    SO_TRY(so_check_counts(arguments, SO_WRITE, options, job->out.rows));
    if (!options->arg)
        return SCATTEROPS_OK;
    SO_REQUIRE(call, so_is_selecting(options->reduce), VALUE, "arg is set, but needs MIN or MAX");
    return so_check_arg(arguments, SO_WRITE, options->arg, &job->out, &job->arg);
}

scatterops_status so_check_scatter(so_arguments *arguments, so_scatter_job *job,
                                   const scatterops_array *out, const scatterops_array *src) {
    SO_TRY(so_check_array(arguments, "out", SO_WRITE, out, &job->out));
    SO_TRY(so_check_array(arguments, "src", SO_READ, src, &job->src));
    SO_TRY(so_check_rows(arguments->call, out, src, job->index, true));
    return so_check_options(arguments, job);
}

static scatterops_status scatter(const scatterops_context *context, const scatterops_array *out,
                                 const scatterops_array *src, const scatterops_index *index,
                                 const scatterops_scatter_options *options, so_request request) {
    so_call call;
    so_arguments arguments;
    so_scatter_job job = {.index = index, .options = options};
    SO_TRY(so_begin_checks(&arguments, &call, context, "scatter"));
    SO_TRY(so_check_index(&arguments, "index", SO_READ, &job.index));
    SO_TRY(so_check_scatter(&arguments, &job, out, src));
    return so_finish(&call, request, so_scatter_steps, &job);
}

scatterops_status scatterops_scatter(const scatterops_context *context, const scatterops_array *out,
                                     const scatterops_array *src, const scatterops_index *index,
                                     const scatterops_scatter_options *options) {
    return scatter(context, out, src, index, options, SO_RUN);
}

scatterops_status
scatterops_scatter_workspace(const scatterops_context *context, const scatterops_array *out,
                             const scatterops_array *src, const scatterops_index *index,
                             const scatterops_scatter_options *options, int64_t *bytes) {
    return scatter(context, out, src, index, options, SO_QUERY(bytes));
}
