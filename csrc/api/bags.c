/* Embedding bags, their gradients, and the distinct ids that a sparse gradient has rows for. */
#include <inttypes.h>

#include "api/groups.h"
#include "api/scatter.h"

/* ---- Checks ---- */

/* A checked scatterops_bag_options. */
typedef struct bag_options {
    int32_t reduce;
    scatterops_array weight, arg;
    int32_t *offsets, *counts;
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
    *checked = (bag_options){reduce, .offsets = given->offsets, .counts = given->counts};
    SO_REQUIRE(call,
               reduce == SCATTEROPS_SUM || reduce == SCATTEROPS_MEAN || reduce == SCATTEROPS_MAX,
               VALUE, "reduce is %d, but needs to be SUM, MEAN or MAX", reduce);
    if (given->weight.data)
        SO_TRY(so_check_exactly(arguments, "weight", SO_READ, &given->weight,
                                so_shaped(so_accumulator(by_bag->dtype), 1, length, 1),
                                &checked->weight));
    if (given->offsets)
        SO_TRY(so_check_vector(arguments, "the saved offsets", access, given->offsets,
                               SCATTEROPS_INT32, by_bag->rows + 1, 1));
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

static scatterops_status check_plain(so_call *call, const scatterops_index *ids) {
    SO_REQUIRE(call, !ids->offsets, VALUE, "ids is grouped, but needs to be plain");
    return SCATTEROPS_OK;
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
static scatterops_status keep_ids_in_bags(so_call *call, scatterops_index *ids, so_entries bags) {
    const so_bag_ids_job job = {so_take_ids(call, ids->length, false).data, so_entries_of(ids),
                                bags};
    ids->ids = job.copy;
    ids->dtype = SCATTEROPS_INT32;
    ids->stride = 1;
    return call->backend->copy_bag_ids(call, &job);
}

/* ---- The forward pass ---- */

typedef struct forward_job {
    so_bag_job bags;
    so_offsets offsets;
    int32_t *saved_offsets; /* optional */
} forward_job;

/* The offsets are saved last, so that the CPU can refuse a bad id before it writes an output. */
static scatterops_status forward_steps(so_call *call, const void *state) {
    const forward_job *forward = state;
    so_bag_job job = forward->bags;
    const int64_t bytes = (job.runs.size + 1) * (int64_t)sizeof(int32_t);
    job.runs.offsets = so_take_workspace(call, bytes);
    SO_TRY(call->backend->copy_offsets(call, &job.runs, forward->offsets));
    SO_TRY(reduce_bags(call, &job));
    if (!forward->saved_offsets)
        return SCATTEROPS_OK;
    return call->backend->copy_bytes(call, forward->saved_offsets, job.runs.offsets, bytes);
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
    SO_TRY(so_check_index(&arguments, "ids", SO_READ, &ids));
    SO_TRY(check_plain(&call, ids));
    SO_TRY(check_matrix(&arguments, "out", SO_WRITE, out, &job->out));
    SO_TRY(so_check_count(&call, "the size of ids", ids->size, 0));
    SO_TRY(so_check_like(&arguments, "table", SO_READ, table, out, ids->size, &job->src));
    SO_TRY(check_offsets(&arguments, offsets, out->rows, ids->length, &forward.offsets));
    SO_TRY(check_options(&arguments, SO_WRITE, given, out, ids->length, &options));
    job->runs = (so_entries){.length = ids->length, .size = out->rows};
    forward.saved_offsets = options.offsets;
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
    const scatterops_index *ids;
    so_entries bags;
    so_bag_job to_table;
    so_sddmm_job to_weight;
} backward_job;

static scatterops_status backward_steps(so_call *call, const void *state) {
    backward_job job = *(const backward_job *)state;
    scatterops_index ids = *job.ids;
    if (!ids.offsets)
        SO_TRY(keep_ids_in_bags(call, &ids, job.bags));
    SO_TRY(so_ensure_ids(call, &job.bags));
    if (job.to_table.out.data) {
        job.to_table.sources = job.bags.group;
        SO_TRY(so_runs_of(call, &ids, &job.to_table.runs, NULL));
        SO_TRY(so_ensure_ids(call, &job.to_table.runs));
        SO_TRY(reduce_bags(call, &job.to_table));
    }
    job.to_weight.runs = job.bags;
    job.to_weight.neighbours = ids.ids;
    return job.to_weight.out.data ? call->backend->sddmm(call, &job.to_weight) : SCATTEROPS_OK;
}

static scatterops_status
embedding_bag_backward(const scatterops_context *context, const scatterops_array *grad_table,
                       const scatterops_array *grad_weight, const scatterops_array *given_grad,
                       const scatterops_array *table, const scatterops_index *ids,
                       const scatterops_bag_options *given, so_request request) {
    so_call call;
    so_arguments arguments;
    scatterops_array grad;
    bag_options options;
    SO_TRY(so_begin_checks(&arguments, &call, context, "embedding_bag_backward"));
    SO_TRY(so_check_index(&arguments, "ids", SO_READ, &ids));
    SO_TRY(so_check_count(&call, "the size of ids", ids->size, 0));
    SO_TRY(check_matrix(&arguments, "grad", SO_READ, given_grad, &grad));
    SO_TRY(check_options(&arguments, SO_READ, given, &grad, ids->length, &options));
    const bool mean = options.reduce == SCATTEROPS_MEAN;
    const bool max = options.reduce == SCATTEROPS_MAX;
    SO_REQUIRE(&call,
               options.offsets &&
                   (!grad.data || (mean ? options.counts != NULL : !max) || options.arg.data),
               VALUE,
               "options needs what the forward call saved: offsets, and counts for MEAN or arg for "
               "MAX");

    const so_group_sizes divisors = {.counts = mean ? options.counts : NULL};
    backward_job job = {
        .ids = ids,
        .bags = {.length = ids->length, .size = grad.rows, .offsets = options.offsets},
        .to_table = {.src = grad,
                     .weights = options.weight,
                     .reduce = SCATTEROPS_SUM,
                     .divisors = divisors,
                     .winners = options.arg},
        .to_weight = {.at_dst = grad, .divisors = divisors}};
    if (grad_table)
        SO_TRY(so_check_like(&arguments, "grad_table", SO_WRITE, grad_table, &grad, ids->size,
                             &job.to_table.out));
    if (grad_weight) {
        SO_REQUIRE(&call, !max, VALUE, "grad_weight is set, but needs SUM or MEAN");
        SO_TRY(check_plain(&call, ids));
        SO_TRY(
            so_check_like(&arguments, "table", SO_READ, table, &grad, ids->size, &job.to_weight.x));
        SO_TRY(so_check_exactly(&arguments, "grad_weight", SO_WRITE, grad_weight,
                                so_shaped(so_accumulator(grad.dtype), 1, ids->length, 1),
                                &job.to_weight.out));
    }
    return so_finish(&call, request, backward_steps, &job);
}

/* ---- Distinct ids ---- */

typedef struct grouping_job {
    const scatterops_index *ids;
    so_entries bags; /* optional */
    so_distinct_job distinct;
} grouping_job;

static scatterops_status grouping_steps(so_call *call, const void *state) {
    grouping_job job = *(const grouping_job *)state;
    scatterops_index ids = *job.ids;
    if (job.bags.offsets)
        SO_TRY(keep_ids_in_bags(call, &ids, job.bags));
    SO_TRY(so_runs_of(call, &ids, &job.distinct.runs, NULL));
    return call->backend->number_runs(call, &job.distinct);
}

static scatterops_status group_distinct(const scatterops_context *context,
                                        const scatterops_index *groups, int64_t *distinct,
                                        int64_t *count, const scatterops_index *ids,
                                        const scatterops_index *bags, so_request request) {
    so_call call;
    so_arguments arguments;
    SO_TRY(so_begin_checks(&arguments, &call, context, "group_distinct"));
    SO_TRY(so_check_index(&arguments, "groups", SO_WRITE, &groups));
    SO_TRY(so_check_index(&arguments, "ids", SO_READ, &ids));
    SO_TRY(check_plain(&call, ids));
    const int64_t most = so_min(ids->length, ids->size);
    SO_REQUIRE(&call, groups->length == ids->length && groups->size >= most, VALUE,
               "groups has length %" PRId64 " and size %" PRId64 ", but needs length %" PRId64
               " and a size of %" PRId64 " or more",
               groups->length, groups->size, ids->length, most);
    SO_REQUIRE(&call, groups->length == 0 || groups->order, VALUE,
               "groups needs ids, sorted_ids, and an order");
    SO_TRY(so_check_vector(&arguments, "distinct", SO_WRITE, distinct, SCATTEROPS_INT64,
                           groups->size, 1));
    SO_TRY(so_check_vector(&arguments, "count", SO_WRITE, count, SCATTEROPS_INT64, 1, 1));
    grouping_job job = {.ids = ids,
                        .distinct = {.groups = so_stored_runs(groups),
                                     .numbers = groups->ids,
                                     .distinct = distinct,
                                     .count = count}};
    if (bags) {
        SO_TRY(so_check_index(&arguments, "bags", SO_READ, &bags));
        SO_TRY(so_check_count(&call, "the size of ids", ids->size, 0));
        SO_REQUIRE(&call, bags->offsets && !bags->order && bags->length == ids->length, VALUE,
                   "bags needs offsets, no order, and the length of ids");
        job.bags = so_stored_runs(bags);
    }
    return so_finish(&call, request, grouping_steps, &job);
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

scatterops_status scatterops_group_distinct(const scatterops_context *context,
                                            const scatterops_index *groups, int64_t *distinct,
                                            int64_t *count, const scatterops_index *ids,
                                            const scatterops_index *bags) {
    return group_distinct(context, groups, distinct, count, ids, bags, SO_RUN);
}

scatterops_status scatterops_group_distinct_workspace(
    const scatterops_context *context, const scatterops_index *groups, int64_t *distinct,
    int64_t *count, const scatterops_index *ids, const scatterops_index *bags, int64_t *bytes) {
    return group_distinct(context, groups, distinct, count, ids, bags, SO_QUERY(bytes));
}
