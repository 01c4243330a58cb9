/* Embedding bags, their gradients, and the distinct ids that a sparse gradient has rows for. */
#include <inttypes.h>

#include "api/groups.h"
#include "api/scatter.h"

/* ---- Checks ---- */

/* A checked scatterops_bag_options. */
typedef struct bag_options {
    int32_t reduce;
    scatterops_array weight, arg;
    int32_t *bounds, *counts;
} bag_options;

/* Checks an array of floats with a row for each bag, or for each row of the table. */
static scatterops_status check_matrix(so_arguments *arguments, const char *name, so_access access,
                                      const scatterops_array *given, scatterops_array *checked) {
    so_call *call = arguments->call;
    SO_TRY(so_check_array(arguments, name, access, given, checked));
    SO_REQUIRE(call, so_is_float(checked->dtype), TYPE, "%s is %s, but needs a float type", name,
               so_dtype_name(checked->dtype));
    SO_TRY(so_check_count(call, "the number of rows", checked->rows, 0));
    return so_check_shape(call, name, checked, 1, checked->rows, checked->inner);
}

/* `by_bag` is the result or its gradient. `access` is that to what the forward call saves. */
static scatterops_status check_options(so_arguments *arguments, so_access access,
                                       const scatterops_bag_options *given,
                                       const scatterops_array *by_bag, int64_t length,
                                       bag_options *checked) {
    so_call *call = arguments->call;
    SO_ACCEPT_STRUCT(call, "options", given);
    const int32_t reduce = given->reduce;
    *checked = (bag_options){reduce, .bounds = given->bounds, .counts = given->counts};
    SO_REQUIRE(call,
               reduce == SCATTEROPS_SUM || reduce == SCATTEROPS_MEAN || reduce == SCATTEROPS_MAX,
               VALUE, "reduce is %d, but needs to be SUM, MEAN or MAX", reduce);
    if (given->weight.data)
        SO_TRY(so_check_exactly(arguments, "weight", SO_READ, &given->weight,
                                so_shaped(so_accumulator(by_bag->dtype), 1, length, 1),
                                &checked->weight));
    if (given->bounds)
        SO_TRY(so_check_vector(arguments, "bounds", access, given->bounds, SCATTEROPS_INT32,
                               by_bag->rows + 1, 1));
    if (given->counts) {
        SO_REQUIRE(call, reduce != SCATTEROPS_MAX, VALUE, "counts is set, but needs SUM or MEAN");
        SO_TRY(so_check_vector(arguments, "counts", access, given->counts, SCATTEROPS_INT32,
                               by_bag->rows, 1));
    }
    if (!given->arg.data)
        return SCATTEROPS_OK;
    SO_REQUIRE(call, reduce == SCATTEROPS_MAX, VALUE, "arg is set, but needs MAX");
    return so_check_arg(arguments, access, &given->arg, by_bag, &checked->arg);
}

/* As with SO_ACCEPT_STRUCT, `*ids` may be set to a copy. */
static scatterops_status check_ids(so_arguments *arguments, const scatterops_index **ids,
                                   bool are_in_bags) {
    so_call *call = arguments->call;
    SO_TRY(so_check_index(arguments, "ids", SO_READ, ids));
    SO_REQUIRE(call, !(*ids)->offsets, VALUE, "ids is grouped, but needs to be plain");
    return are_in_bags ? so_check_count(call, "the size of ids", (*ids)->size, 0) : SCATTEROPS_OK;
}

/* A call that reads it needs only `order` and `numbers`. */
static scatterops_status check_distinct(so_arguments *arguments, so_access access,
                                        const scatterops_distinct *given, int64_t length,
                                        scatterops_distinct *checked) {
    SO_ACCEPT_STRUCT(arguments->call, "distinct", given);
    *checked = *given;
    SO_TRY(so_check_vector(arguments, "order", access, given->order, SCATTEROPS_INT32, length, 1));
    SO_TRY(
        so_check_vector(arguments, "numbers", access, given->numbers, SCATTEROPS_INT32, length, 1));
    if (access == SO_READ)
        return SCATTEROPS_OK;
    SO_TRY(so_check_vector(arguments, "count", access, given->count, SCATTEROPS_INT64, 1, 1));
    return so_check_vector(arguments, "the distinct ids", access, given->ids, SCATTEROPS_INT64,
                           length, 1);
}

/* Checks the offsets, which may be null, of `bags` bags among `length` entries. */
static scatterops_status check_offsets(so_arguments *arguments, const scatterops_array *given,
                                       int64_t bags, int64_t length, so_offsets *checked) {
    so_call *call = arguments->call;
    if (!given) {
        SO_REQUIRE(call, bags ? length % bags == 0 : length == 0, VALUE,
                   "offsets is null, but %" PRId64 " ids do not make %" PRId64 " equal bags",
                   length, bags);
        *checked = (so_offsets){0};
        return SCATTEROPS_OK;
    }
    scatterops_array offsets;
    const bool lacks_last = given->rows == bags;
    SO_TRY(
        so_check_integers(arguments, "offsets", SO_READ, given, bags + !lacks_last, 1, &offsets));
    *checked = (so_offsets){so_first_column(&offsets), lacks_last};
    return SCATTEROPS_OK;
}

/* ---- Steps that the operations share ---- */

static scatterops_status reduce_bags(so_call *call, const so_bag_job *job) {
    if (job->out.data && job->runs.length > 0)
        return call->backend->reduce_bags(call, job);
    const scatterops_array counts = so_int32_vector(job->counts, job->counts ? job->runs.size : 0);
    SO_TRY(so_fill_all(call, &counts, 0));
    SO_TRY(so_fill_all(call, &job->arg, -1));
    return so_fill_all(call, &job->out, 0);
}

/* Points `ids` to a copy in workspace, in which the entries that are in no bag have -1. */
static scatterops_status keep_ids_in_bags(so_call *call, scatterops_index *ids, so_offsets offsets,
                                          int64_t bags) {
    const so_bag_ids_job job = {so_take_ids(call, ids->length, false).data, so_entries_of(ids),
                                offsets, bags};
    ids->ids = job.copy;
    ids->dtype = SCATTEROPS_INT32;
    ids->stride = 1;
    return call->backend->copy_bag_ids(call, &job);
}

/* ---- The forward pass ---- */

typedef struct forward_job {
    so_bag_job bags;
    so_offsets offsets;
    int32_t *bounds; /* optional */
} forward_job;

/* The GPU writes the bounds directly to their output. The CPU must refuse a bad id before it writes
 * any output, and so copies them there last. */
static scatterops_status forward_steps(so_call *call, const void *state) {
    const forward_job *forward = state;
    so_bag_job job = forward->bags;
    const int64_t bytes = (job.runs.size + 1) * (int64_t)sizeof(int32_t);
    const bool is_direct = forward->bounds && call->context->device != SCATTEROPS_CPU;
    job.runs.offsets = is_direct ? forward->bounds : so_take_workspace(call, bytes);
    SO_TRY(call->backend->copy_offsets(call, &job.runs, forward->offsets));
    SO_TRY(reduce_bags(call, &job));
    if (is_direct || !forward->bounds)
        return SCATTEROPS_OK;
    return call->backend->copy_bytes(call, forward->bounds, job.runs.offsets, bytes);
}

static scatterops_status embedding_bag(const scatterops_context *context,
                                       const scatterops_array *out, const scatterops_array *table,
                                       const scatterops_index *ids, const scatterops_array *offsets,
                                       const scatterops_bag_options *given, so_request request) {
    so_call call;
    so_arguments arguments;
    bag_options options;
    forward_job forward = {0};
    so_bag_job *job = &forward.bags;
    SO_TRY(so_begin_checks(&arguments, &call, context, "embedding_bag"));
    SO_TRY(check_ids(&arguments, &ids, true));
    SO_TRY(check_matrix(&arguments, "out", SO_WRITE, out, &job->out));
    SO_TRY(so_check_like(&arguments, "table", SO_READ, table, out, ids->size, &job->src));
    SO_TRY(check_offsets(&arguments, offsets, out->rows, ids->length, &forward.offsets));
    SO_TRY(check_options(&arguments, SO_WRITE, given, out, ids->length, &options));
    job->runs = (so_entries){.length = ids->length, .size = out->rows};
    forward.bounds = options.bounds;
    job->sources = so_entries_of(ids).group;
    job->weights = options.weight;
    job->reduce = options.reduce;
    job->counts = options.counts;
    job->arg = options.arg;
    return so_finish(&call, request, forward_steps, &forward);
}

/* ---- The backward pass ---- */

/* The gradient of the table reduces the bags' gradients by id, and that of the weight is an SDDMM.
 * A job whose `out` has no data is skipped. */
typedef struct backward_job {
    const scatterops_index *ids; /* null for a sparse gradient, whose runs are given */
    so_entries bags;             /* without offsets, each entry is a bag */
    so_bag_job to_table;
    so_sddmm_job to_weight;
} backward_job;

static scatterops_status dense_steps(so_call *call, const void *state) {
    backward_job job = *(const backward_job *)state;
    scatterops_index ids = *job.ids;
    const so_offsets offsets = {.given = so_ids_at(job.bags.offsets, false)};
    SO_TRY(keep_ids_in_bags(call, &ids, offsets, job.bags.size));
    SO_TRY(so_ensure_ids(call, &job.bags));
    if (job.to_table.out.data) {
        job.to_table.sources = job.bags.group;
        SO_TRY(so_runs_of(call, &ids, &job.to_table.runs, NULL));
        SO_TRY(so_fill_empty(call, &job.to_table.runs, &job.to_table.out, 0));
        SO_TRY(reduce_bags(call, &job.to_table));
    }
    job.to_weight.runs = job.bags;
    job.to_weight.neighbours = ids.ids;
    return job.to_weight.out.data ? call->backend->sddmm(call, &job.to_weight) : SCATTEROPS_OK;
}

static scatterops_status sparse_steps(so_call *call, const void *state) {
    backward_job job = *(const backward_job *)state;
    SO_TRY(so_ensure_ids(call, &job.bags));
    job.to_table.sources = job.bags.group;
    return reduce_bags(call, &job.to_table);
}

/* Checks what both kinds of backward call read. */
static scatterops_status check_backward(so_arguments *arguments, const scatterops_array *given_grad,
                                        const scatterops_bag_options *given, int64_t length,
                                        backward_job *job) {
    so_call *call = arguments->call;
    scatterops_array grad;
    bag_options options;
    SO_TRY(check_matrix(arguments, "grad", SO_READ, given_grad, &grad));
    SO_TRY(check_options(arguments, SO_READ, given, &grad, length, &options));
    SO_REQUIRE(call, options.bounds || grad.rows == length, VALUE,
               "options has no bounds, so grad needs a row for each of %" PRId64 " entries",
               length);
    const bool mean = options.reduce == SCATTEROPS_MEAN;
    const bool has_saved = mean ? options.counts != NULL : options.arg.data != NULL;
    SO_REQUIRE(call, options.reduce == SCATTEROPS_SUM || has_saved || !grad.data, VALUE,
               "options needs what the forward call saved: counts for MEAN, or arg for MAX");
    const so_group_sizes divisors = {.counts = mean ? options.counts : NULL};
    job->bags = (so_entries){.length = length, .size = grad.rows, .offsets = options.bounds};
    job->to_table = (so_bag_job){.src = grad,
                                 .weights = options.weight,
                                 .reduce = SCATTEROPS_SUM,
                                 .divisors = divisors,
                                 .winners = options.arg};
    job->to_weight = (so_sddmm_job){.at_dst = grad, .divisors = divisors};
    return SCATTEROPS_OK;
}

/* Checks the output for the table's gradient, which is called `name`. */
static scatterops_status check_by_row(so_arguments *arguments, const char *name,
                                      const scatterops_array *given, so_bag_job *job) {
    SO_TRY(check_matrix(arguments, name, SO_WRITE, given, &job->out));
    SO_REQUIRE(arguments->call, so_output_accepts(given->dtype, job->src.dtype), TYPE,
               "%s is %s, but needs the dtype of grad, %s", name, so_dtype_name(given->dtype),
               so_dtype_name(job->src.dtype));
    return so_check_shape(arguments->call, name, given, 1, given->rows, job->src.inner);
}

static scatterops_status
embedding_bag_backward(const scatterops_context *context, const scatterops_array *grad_table,
                       const scatterops_array *grad_weight, const scatterops_array *grad,
                       const scatterops_array *table, const scatterops_index *ids,
                       const scatterops_bag_options *options, so_request request) {
    so_call call;
    so_arguments arguments;
    SO_TRY(so_begin_checks(&arguments, &call, context, "embedding_bag_backward"));
    SO_TRY(check_ids(&arguments, &ids, true));
    backward_job job = {.ids = ids};
    SO_TRY(check_backward(&arguments, grad, options, ids->length, &job));
    if (grad_table) {
        SO_TRY(check_by_row(&arguments, "grad_table", grad_table, &job.to_table));
        SO_TRY(so_check_shape(&call, "grad_table", grad_table, 1, ids->size, grad->inner));
    }
    if (grad_weight) {
        SO_REQUIRE(&call, options->reduce != SCATTEROPS_MAX && job.bags.offsets, VALUE,
                   "grad_weight is set, but needs SUM or MEAN, and bounds");
        SO_TRY(
            so_check_like(&arguments, "table", SO_READ, table, grad, ids->size, &job.to_weight.x));
        SO_TRY(so_check_exactly(&arguments, "grad_weight", SO_WRITE, grad_weight,
                                so_shaped(so_accumulator(grad->dtype), 1, ids->length, 1),
                                &job.to_weight.out));
    }
    return so_finish(&call, request, dense_steps, &job);
}

static scatterops_status
embedding_bag_sparse_backward(const scatterops_context *context, const scatterops_array *values,
                              const scatterops_array *grad, const scatterops_distinct *given,
                              int64_t length, const scatterops_bag_options *options,
                              so_request request) {
    so_call call;
    so_arguments arguments;
    scatterops_distinct distinct;
    backward_job job = {0};
    SO_TRY(so_begin_checks(&arguments, &call, context, "embedding_bag_sparse_backward"));
    SO_TRY(so_check_count(&call, "length", length, 0));
    SO_TRY(check_distinct(&arguments, SO_READ, given, length, &distinct));
    SO_TRY(check_backward(&arguments, grad, options, length, &job));
    SO_TRY(check_by_row(&arguments, "values", values, &job.to_table));
    job.to_table.runs = (so_entries){length, values->rows, so_ids_at(distinct.numbers, false),
                                     so_ids_at(distinct.order, false), NULL};
    return so_finish(&call, request, sparse_steps, &job);
}

/* ---- Distinct ids ---- */

typedef struct distinct_job {
    const scatterops_index *ids;
    bool has_offsets;
    so_offsets offsets;
    int64_t bags;
    scatterops_distinct distinct;
} distinct_job;

static scatterops_status distinct_steps(so_call *call, const void *state) {
    const distinct_job *job = state;
    scatterops_index ids = *job->ids;
    so_distinct_job numbering = {.distinct = job->distinct};
    if (job->has_offsets)
        SO_TRY(keep_ids_in_bags(call, &ids, job->offsets, job->bags));
    SO_TRY(so_runs_of(call, &ids, &numbering.runs, NULL));
    return call->backend->number_runs(call, &numbering);
}

static scatterops_status distinct_ids(const scatterops_context *context,
                                      const scatterops_distinct *distinct,
                                      const scatterops_index *ids, const scatterops_array *offsets,
                                      int64_t bags, so_request request) {
    so_call call;
    so_arguments arguments;
    SO_TRY(so_begin_checks(&arguments, &call, context, "distinct_ids"));
    SO_TRY(check_ids(&arguments, &ids, offsets));
    distinct_job job = {.ids = ids, .has_offsets = offsets, .bags = bags};
    SO_TRY(check_distinct(&arguments, SO_WRITE, distinct, ids->length, &job.distinct));
    if (offsets) {
        SO_TRY(so_check_count(&call, "bags", bags, 0));
        SO_TRY(check_offsets(&arguments, offsets, bags, ids->length, &job.offsets));
    }
    return so_finish(&call, request, distinct_steps, &job);
}

/* ---- Entry points ---- */

scatterops_status
scatterops_embedding_bag(const scatterops_context *context, const scatterops_array *out,
                         const scatterops_array *table, const scatterops_index *ids,
                         const scatterops_array *offsets, const scatterops_bag_options *options) {
    return embedding_bag(context, out, table, ids, offsets, options, SO_RUN);
}

scatterops_status
scatterops_embedding_bag_workspace(const scatterops_context *context, const scatterops_array *out,
                                   const scatterops_array *table, const scatterops_index *ids,
                                   const scatterops_array *offsets,
                                   const scatterops_bag_options *options, int64_t *bytes) {
    return embedding_bag(context, out, table, ids, offsets, options, SO_QUERY(bytes));
}

scatterops_status scatterops_embedding_bag_backward(const scatterops_context *context,
                                                    const scatterops_array *grad_table,
                                                    const scatterops_array *grad_weight,
                                                    const scatterops_array *grad,
                                                    const scatterops_array *table,
                                                    const scatterops_index *ids,
                                                    const scatterops_bag_options *options) {
    return embedding_bag_backward(context, grad_table, grad_weight, grad, table, ids, options,
                                  SO_RUN);
}

scatterops_status scatterops_embedding_bag_backward_workspace(
    const scatterops_context *context, const scatterops_array *grad_table,
    const scatterops_array *grad_weight, const scatterops_array *grad,
    const scatterops_array *table, const scatterops_index *ids,
    const scatterops_bag_options *options, int64_t *bytes) {
    return embedding_bag_backward(context, grad_table, grad_weight, grad, table, ids, options,
                                  SO_QUERY(bytes));
}

scatterops_status scatterops_embedding_bag_sparse_backward(
    const scatterops_context *context, const scatterops_array *values, const scatterops_array *grad,
    const scatterops_distinct *distinct, int64_t length, const scatterops_bag_options *options) {
    return embedding_bag_sparse_backward(context, values, grad, distinct, length, options, SO_RUN);
}

scatterops_status scatterops_embedding_bag_sparse_backward_workspace(
    const scatterops_context *context, const scatterops_array *values, const scatterops_array *grad,
    const scatterops_distinct *distinct, int64_t length, const scatterops_bag_options *options,
    int64_t *bytes) {
    return embedding_bag_sparse_backward(context, values, grad, distinct, length, options,
                                         SO_QUERY(bytes));
}

scatterops_status scatterops_distinct_ids(const scatterops_context *context,
                                          const scatterops_distinct *distinct,
                                          const scatterops_index *ids,
                                          const scatterops_array *offsets, int64_t bags) {
    return distinct_ids(context, distinct, ids, offsets, bags, SO_RUN);
}

scatterops_status scatterops_distinct_ids_workspace(const scatterops_context *context,
                                                    const scatterops_distinct *distinct,
                                                    const scatterops_index *ids,
                                                    const scatterops_array *offsets, int64_t bags,
                                                    int64_t *bytes) {
    return distinct_ids(context, distinct, ids, offsets, bags, SO_QUERY(bytes));
}
