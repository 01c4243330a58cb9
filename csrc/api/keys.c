#include <inttypes.h>

#include "api/arguments.h"

so_numbering so_take_numbering(so_call *call, const so_number_job *job) {
    const int64_t length = job->keys.rows;
    so_numbering numbering = {.job = *job, .length = length, .slots = 2 * length};
    numbering.owner_mask = UINT32_MAX >> (32 - so_id_bits(length, false));
    numbering.table = so_take(call, so_cleared_bytes(&numbering));
    numbering.earlier = numbering.table + (call->sizing ? 0 : numbering.slots + 1);
    numbering.owners = so_take_ids(call, length + 1, false).data;
    numbering.numbers = so_take_ids(call, length + 1, false).data;
    return numbering;
}

static scatterops_status number_steps(so_call *call, const void *job) {
    return call->backend->number(call, job);
}

static scatterops_status check_options(so_arguments *arguments, so_number_job *job,
                                       const scatterops_key_options *options) {
    so_call *call = arguments->call;
    SO_REQUIRE_STRUCT(call, "options", options);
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

static scatterops_status ravel_steps(so_call *call, const void *job) {
    return call->backend->ravel(call, job);
}

static scatterops_status check_canvas(so_call *call, so_ravel_job *job, const int64_t *shape) {
    const int64_t dims = job->coords.inner;
    SO_REQUIRE(call, dims <= SCATTEROPS_MAX_DIMS, VALUE,
               "coords has %" PRId64 " columns, but the limit is %d", dims, SCATTEROPS_MAX_DIMS);
    SO_REQUIRE(call, shape, VALUE, "shape is null");
    int64_t cells = 1;
    for (int64_t dim = 0; dim < dims; ++dim) {
        job->shape[dim] = shape[dim];
        SO_REQUIRE(call, shape[dim] >= 0, VALUE,
                   "shape holds %" PRId64 ", but needs sizes of 0 or more", shape[dim]);
        SO_REQUIRE(call, !__builtin_mul_overflow(cells, so_max(shape[dim], 1), &cells), VALUE,
                   "shape has 2^63 cells or more, but their places need to fit in int64");
    }
    return SCATTEROPS_OK;
}

static scatterops_status ravel_index(const scatterops_context *context,
                                     const scatterops_array *given, const scatterops_array *coords,
                                     const int64_t *shape, so_request request) {
    so_call call;
    so_arguments arguments;
    scatterops_array out;
    so_ravel_job job = {0};
    SO_TRY(so_begin_checks(&arguments, &call, context, "ravel_index"));
    SO_TRY(so_check_integers(&arguments, "coords", SO_READ, coords, SO_ANY, SO_ANY, &job.coords));
    SO_TRY(so_check_count(&call, "the number of coords", coords->rows, 0));
    SO_TRY(so_check_integers(&arguments, "out", SO_WRITE, given, coords->rows, 1, &out));
    SO_REQUIRE(&call, out.dtype == SCATTEROPS_INT64, TYPE, "out is int32, but needs to be int64");
    SO_TRY(check_canvas(&call, &job, shape));
    job.out = so_first_column(&out);
    return so_finish(&call, request, ravel_steps, &job);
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
