#include <math.h>

#include "api/arguments.h"

/* The dtype that a sample is widened to, or -1 if `dtype` cannot be a sample. */
static int32_t value_type(int32_t dtype) {
#define SAMPLE(NAME, name, T, A, ...)                                                              \
    if (dtype == SCATTEROPS_##NAME)                                                                \
        return SO_DTYPE_##A;
    SO_SAMPLES(SAMPLE)
#undef SAMPLE
    return -1;
}

static scatterops_status check_samples(so_arguments *arguments, const scatterops_array *given,
                                       so_bin_job *job) {
    so_call *call = arguments->call;
    SO_TRY(so_check_array(arguments, "samples", SO_READ, given, &job->samples));
    SO_REQUIRE(call, value_type(given->dtype) >= 0, TYPE,
               "samples is opaque bytes, but needs numbers");
    return so_check_shape(call, "samples", given, 1, given->rows, 1);
}

static scatterops_status check_range(so_call *call, const scatterops_bins *bins) {
    const bool narrow = bins->dtype == SCATTEROPS_FLOAT32;
    const bool finite = narrow ? isfinite((float)bins->low) && isfinite((float)bins->high)
                               : isfinite(bins->low) && isfinite(bins->high);
    SO_REQUIRE(call, finite && bins->low <= bins->high, VALUE,
               "range goes from %g to %g, but needs to be finite in %s, and not to fall", bins->low,
               bins->high, so_dtype_name(bins->dtype));
    return SCATTEROPS_OK;
}

static scatterops_status check_bins(so_arguments *arguments, const scatterops_bins *bins,
                                    so_bin_job *job) {
    so_call *call = arguments->call;
    SO_ACCEPT_STRUCT(call, "bins", bins);
    SO_TRY(so_check_count(call, "the number of bins", bins->count, 1));
    SO_REQUIRE(call, so_within(bins->spacing, SCATTEROPS_FOUND_RANGE + 1), VALUE,
               "spacing is %d, but needs to be a scatterops_spacing", bins->spacing);
    const bool given = bins->spacing == SCATTEROPS_GIVEN_EDGES;
    const int32_t dtype = job->samples.dtype;
    SO_REQUIRE(call,
               bins->dtype == SCATTEROPS_FLOAT64 ||
                   (bins->dtype == SCATTEROPS_FLOAT32 && value_type(dtype) == SCATTEROPS_FLOAT32) ||
                   (bins->dtype == SCATTEROPS_INT64 && dtype == SCATTEROPS_INT64 && given),
               TYPE, "edges is %s, which samples of %s cannot be compared in; use float64",
               so_dtype_name(bins->dtype), so_dtype_name(dtype));
    job->bins = *bins;
    SO_TRY(so_check_vector(arguments, "edges", given ? SO_READ : SO_WRITE, bins->edges, bins->dtype,
                           bins->count + 1, 1));
    return bins->spacing == SCATTEROPS_GIVEN_RANGE ? check_range(call, bins) : SCATTEROPS_OK;
}

static scatterops_status bin_steps(so_call *call, const void *job) {
    return call->backend->bin_samples(call, job);
}

static scatterops_status histogram(const scatterops_context *context, int64_t *counts,
                                   const scatterops_array *samples, const scatterops_bins *bins,
                                   so_request request) {
    so_call call;
    so_arguments arguments;
    so_bin_job job = {.counts = counts};
    SO_TRY(so_begin_checks(&arguments, &call, context, "histogram"));
    SO_TRY(check_samples(&arguments, samples, &job));
    SO_TRY(check_bins(&arguments, bins, &job));
    SO_TRY(
        so_check_vector(&arguments, "counts", SO_WRITE, counts, SCATTEROPS_INT64, bins->count, 1));
    return so_finish(&call, request, bin_steps, &job);
}

static scatterops_status find_bins(const scatterops_context *context, int32_t *ids,
                                   const scatterops_array *samples, const scatterops_bins *bins,
                                   so_request request) {
    so_call call;
    so_arguments arguments;
    so_bin_job job = {.ids = ids};
    SO_TRY(so_begin_checks(&arguments, &call, context, "find_bins"));
    SO_TRY(check_samples(&arguments, samples, &job));
    SO_TRY(check_bins(&arguments, bins, &job));
    SO_TRY(so_check_vector(&arguments, "ids", SO_WRITE, ids, SCATTEROPS_INT32, samples->rows, 1));
    return so_finish(&call, request, bin_steps, &job);
}

static scatterops_status bincount(const scatterops_context *context, int64_t *counts, int64_t count,
                                  const scatterops_array *samples, so_request request) {
    so_call call;
    so_arguments arguments;
    so_bin_job job = {.bins = {.count = count, .dtype = SCATTEROPS_INT64}, .counts = counts};
    SO_TRY(so_begin_checks(&arguments, &call, context, "bincount"));
    SO_TRY(check_samples(&arguments, samples, &job));
    SO_REQUIRE(&call, value_type(samples->dtype) == SCATTEROPS_INT64, TYPE,
               "samples is %s, but needs integers", so_dtype_name(samples->dtype));
    SO_TRY(so_check_count(&call, "the number of bins", count, 0));
    SO_TRY(so_check_vector(&arguments, "counts", SO_WRITE, counts, SCATTEROPS_INT64, count, 1));
    return so_finish(&call, request, bin_steps, &job);
}

scatterops_status scatterops_histogram(const scatterops_context *context, int64_t *counts,
                                       const scatterops_array *samples,
                                       const scatterops_bins *bins) {
    return histogram(context, counts, samples, bins, SO_RUN);
}

scatterops_status scatterops_histogram_workspace(const scatterops_context *context, int64_t *counts,
                                                 const scatterops_array *samples,
                                                 const scatterops_bins *bins, int64_t *bytes) {
    return histogram(context, counts, samples, bins, SO_QUERY(bytes));
}

scatterops_status scatterops_find_bins(const scatterops_context *context, int32_t *ids,
                                       const scatterops_array *samples,
                                       const scatterops_bins *bins) {
    return find_bins(context, ids, samples, bins, SO_RUN);
}

scatterops_status scatterops_find_bins_workspace(const scatterops_context *context, int32_t *ids,
                                                 const scatterops_array *samples,
                                                 const scatterops_bins *bins, int64_t *bytes) {
    return find_bins(context, ids, samples, bins, SO_QUERY(bytes));
}

scatterops_status scatterops_bincount(const scatterops_context *context, int64_t *counts,
                                      int64_t count, const scatterops_array *samples) {
    return bincount(context, counts, count, samples, SO_RUN);
}

scatterops_status scatterops_bincount_workspace(const scatterops_context *context, int64_t *counts,
                                                int64_t count, const scatterops_array *samples,
                                                int64_t *bytes) {
    return bincount(context, counts, count, samples, SO_QUERY(bytes));
}
