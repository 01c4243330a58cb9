#include "api/arguments.h"

static scatterops_status number_steps(so_call *call, const void *job) {
    return call->backend->number_keys(call, job);
}

static scatterops_status check_options(so_arguments *arguments, so_number_job *job,
                                       const scatterops_key_options *options) {
    so_call *call = arguments->call;
    SO_ACCEPT_STRUCT(call, "options", options);
    job->sorted = options->sorted;
    job->skips_negative = options->skips_negative;
    if (!options->mask)
        return SCATTEROPS_OK;
    SO_TRY(so_check_array(arguments, "mask", SO_READ, options->mask, &job->mask));
    SO_REQUIRE(call, job->mask.dtype == SCATTEROPS_BYTES1, TYPE, "mask needs elements of one byte");
    return so_check_shape(call, "mask", &job->mask, 1, job->keys.rows, 1);
}

static scatterops_status number_keys(const scatterops_context *context, const scatterops_array *ids,
                                     const scatterops_array *distinct, int64_t *count,
                                     const scatterops_array *keys,
                                     const scatterops_key_options *options, so_request request) {
    so_call call;
    so_arguments arguments;
    scatterops_array out;
    so_number_job job = {.count = count};
    SO_TRY(so_begin_checks(&arguments, &call, context, "number_keys"));
    SO_TRY(so_check_integers(&arguments, "keys", SO_READ, keys, SO_ANY, SO_ANY, &job.keys));
    SO_TRY(so_check_count(&call, "the number of keys", keys->rows, 0));
    SO_TRY(so_check_integers(&arguments, "ids", SO_WRITE, ids, keys->rows, 1, &out));
    SO_TRY(so_check_integers(&arguments, "distinct", SO_WRITE, distinct, SO_ANY, keys->inner,
                             &job.distinct));
    SO_TRY(so_check_count(&call, "the capacity of distinct", distinct->rows, 0));
    SO_REQUIRE(&call, distinct->dtype == keys->dtype, TYPE, "distinct needs the dtype of keys");
    SO_TRY(so_check_vector(&arguments, "count", SO_WRITE, count, SCATTEROPS_INT64, 1, 1));
    SO_TRY(check_options(&arguments, &job, options));
    job.size = distinct->rows;
    job.ids = so_first_column(&out);
    return so_finish(&call, request, number_steps, &job);
}

scatterops_status scatterops_number_keys(const scatterops_context *context,
                                         const scatterops_array *ids,
                                         const scatterops_array *distinct, int64_t *count,
                                         const scatterops_array *keys,
                                         const scatterops_key_options *options) {
    return number_keys(context, ids, distinct, count, keys, options, SO_RUN);
}

scatterops_status scatterops_number_keys_workspace(const scatterops_context *context,
                                                   const scatterops_array *ids,
                                                   const scatterops_array *distinct, int64_t *count,
                                                   const scatterops_array *keys,
                                                   const scatterops_key_options *options,
                                                   int64_t *bytes) {
    return number_keys(context, ids, distinct, count, keys, options, SO_QUERY(bytes));
}
