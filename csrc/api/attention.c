/* Attention along edges. See common/attention.h. */
#include <math.h>

#include "api/edges.h"
#include "api/scatter.h"

/* ---- Checks ---- */

typedef enum usage { UNUSED, OPTIONAL, NEEDED } usage;

/* Checks the inputs against `value`, which is checked already. With SO_WRITE it checks their
 * gradients, which are all optional. */
static scatterops_status check_arrays(so_arguments *arguments, so_access access,
                                      const so_attention *attention,
                                      const scatterops_attention_arrays *given,
                                      scatterops_attention_arrays *checked) {
    const scatterops_array value = attention->inputs.value;
    const int32_t wide = so_accumulator(value.dtype);
    const int64_t heads = value.outer;
    const int64_t edges = attention->by_dst.runs.length;
    const bool has_vectors = attention->score == SCATTEROPS_GAT_VECTORS;
    const bool is_gat = attention->score == SCATTEROPS_GAT || has_vectors;
    const bool is_gatv2 = attention->score == SCATTEROPS_GATV2;
    const int32_t key_dtype = is_gat ? wide : value.dtype;
    const int64_t key_width = is_gat && !has_vectors ? 1 : value.inner;
    const int64_t key_rows = has_vectors ? 1 : value.rows;
    const int64_t query_rows = has_vectors ? 1 : attention->by_dst.runs.size;
#define ARRAY(field) {#field, "the gradient of " #field}, &given->field, &checked->field
    const struct {
        const char *names[2]; /* by access */
        const scatterops_array *given;
        scatterops_array *checked;
        usage usage;
        scatterops_array wanted;
    } arrays[] = {
        {ARRAY(value), NEEDED, value},
        {ARRAY(key), is_gatv2 ? UNUSED : NEEDED, so_shaped(key_dtype, heads, key_rows, key_width)},
        {ARRAY(query), NEEDED, so_shaped(key_dtype, heads, query_rows, key_width)},
        {ARRAY(vector), is_gatv2 ? NEEDED : UNUSED, so_shaped(wide, heads, 1, value.inner)},
        {ARRAY(bias), is_gatv2 ? UNUSED : OPTIONAL, so_shaped(wide, heads, edges, 1)},
        {ARRAY(edge_features), is_gat ? UNUSED : OPTIONAL,
         so_shaped(value.dtype, heads, edges, value.inner)}};
#undef ARRAY
    for (int at = access == SO_READ ? 1 : 0; at < SO_COUNT(arrays); ++at) {
        const char *name = arrays[at].names[access];
        if (!arrays[at].given->data && (arrays[at].usage != NEEDED || access == SO_WRITE))
            continue;
        SO_REQUIRE(arguments->call, arrays[at].usage != UNUSED, VALUE,
                   "%s has data, but this score has no such input", name);
        SO_TRY(so_check_exactly(arguments, name, access, arrays[at].given, arrays[at].wanted,
                                arrays[at].checked));
    }
    return SCATTEROPS_OK;
}

static scatterops_status check_options(so_arguments *arguments, so_attention *attention,
                                       const scatterops_attention_options *options) {
    so_call *call = arguments->call;
    SO_ACCEPT_STRUCT(call, "options", options);
    const double rate = options->dropout;
    SO_REQUIRE(call, so_within(options->score, SCATTEROPS_GAT_VECTORS + 1), VALUE,
               "score is %d, but needs to be a scatterops_score", options->score);
    SO_REQUIRE(call, rate >= 0 && rate <= 1, VALUE, "dropout is %g, but needs to be from 0 to 1",
               rate);
    attention->score = options->score;
    attention->factor = options->factor;
    attention->dropout = (so_dropout){.seed = rate > 0 ? options->seed : NULL,
                                      .threshold = (uint64_t)ceil(rate * 0x1p32),
                                      .scale = rate < 1 ? 1 / (1 - rate) : 0};
    return rate > 0 ? so_check_vector(arguments, "seed", SO_READ, (void *)options->seed,
                                      SCATTEROPS_INT64, 1, 1)
                    : SCATTEROPS_OK;
}

static scatterops_status check_inputs(so_arguments *arguments, so_attention *attention,
                                      const scatterops_attention_arrays *inputs,
                                      so_grouped_edges by_dst) {
    SO_ACCEPT_STRUCT(arguments->call, "inputs", inputs);
    SO_TRY(so_check_node_rows(arguments, "value", &inputs->value, &attention->inputs.value));
    attention->by_dst = so_adjacency_of(by_dst, inputs->value.rows);
    if (attention->score == SCATTEROPS_GAT_VECTORS) /* which reads it at the targets too */
        SO_TRY(so_check_shape(arguments->call, "value", &inputs->value, inputs->value.outer,
                              by_dst.groups->size, inputs->value.inner));
    return check_arrays(arguments, SO_READ, attention, inputs, &attention->inputs);
}

/* The results of the forward pass; or, for the backward pass, the normalizers and the gradients of
 * the other two. */
typedef struct results {
    scatterops_array out, weights;
} results;

static scatterops_status check_results(so_arguments *arguments, so_access access,
                                       so_attention *attention, const scatterops_array *out,
                                       const scatterops_array *normalizers,
                                       const scatterops_array *weights, results *checked) {
    const scatterops_array *value = &attention->inputs.value;
    const so_entries *runs = &attention->by_dst.runs;
    const int32_t wide = so_accumulator(value->dtype);
    const bool is_forward = access == SO_WRITE;
    *checked = (results){0};
    SO_TRY(so_check_like(arguments, is_forward ? "out" : "grad", access, out, value, runs->size,
                         &checked->out));
    if (weights)
        SO_TRY(so_check_exactly(arguments, is_forward ? "weights" : "grad_weights", access, weights,
                                so_shaped(wide, value->outer, runs->length, 1), &checked->weights));
    return so_check_exactly(arguments, "normalizers", access, normalizers,
                            so_shaped(wide, value->outer, runs->size, 2), &attention->normalizers);
}

static bool has_scores(const so_attention *attention) {
    return attention->inputs.value.outer > 0 && !so_is_edgeless(&attention->by_dst);
}

/* An array in workspace of the accumulator's type, with the heads and rows of `value`. */
static scatterops_array take_by_node(so_call *call, const scatterops_array *value, int64_t width) {
    const int32_t wide = so_accumulator(value->dtype);
    const int64_t columns = value->outer * width;
    void *data = so_take_workspace(call, value->rows * columns * so_element_bytes(wide));
    return (scatterops_array){data, wide, value->outer, value->rows, width, width, columns, 1};
}

/* Turns GAT_VECTORS into GAT, with its scores in workspace. */
static scatterops_status score_nodes(so_call *call, so_attention *attention) {
    scatterops_attention_arrays *inputs = &attention->inputs;
    so_node_score_job job = {.value = inputs->value, .vectors = {inputs->key, inputs->query}};
    inputs->key = job.scores[0] = take_by_node(call, &inputs->value, 1);
    inputs->query = job.scores[1] = take_by_node(call, &inputs->value, 1);
    attention->score = SCATTEROPS_GAT;
    const int64_t used = call->workspace_used;
    SO_TRY(call->backend->score_nodes(call, &job));
    so_release_workspace(call, used);
    return SCATTEROPS_OK;
}

/* ---- Forward ---- */

static scatterops_status attend_along_edges(so_call *call, so_attention_job job) {
    if (job.attention.score == SCATTEROPS_GAT_VECTORS)
        SO_TRY(score_nodes(call, &job.attention));
    return call->backend->attention(call, &job);
}

static scatterops_status attention_steps(so_call *call, const void *state) {
    const so_attention_job *job = state;
    if (has_scores(&job->attention))
        return attend_along_edges(call, *job);
    SO_TRY(so_fill_all(call, &job->attention.normalizers, 0));
    SO_TRY(so_fill_all(call, &job->weights, 0));
    return so_fill_all(call, &job->out, 0);
}

static scatterops_status attend(const scatterops_context *context, const scatterops_array *out,
                                const scatterops_array *normalizers,
                                const scatterops_array *weights,
                                const scatterops_attention_arrays *inputs,
                                const scatterops_edges *given_by_dst,
                                const scatterops_attention_options *options, so_request request) {
    so_call call;
    so_arguments arguments;
    so_grouped_edges by_dst;
    results outputs;
    so_attention_job job = {0};
    SO_TRY(so_begin_checks(&arguments, &call, context, "attention"));
    SO_TRY(check_options(&arguments, &job.attention, options));
    SO_TRY(so_check_edges(&arguments, "by_dst", given_by_dst, &by_dst));
    SO_TRY(check_inputs(&arguments, &job.attention, inputs, by_dst));
    SO_TRY(
        check_results(&arguments, SO_WRITE, &job.attention, out, normalizers, weights, &outputs));
    job.out = outputs.out;
    job.weights = outputs.weights;
    job.targets = by_dst.groups->ids;
    return so_finish(&call, request, attention_steps, &job);
}

/* ---- Backward ---- */

static scatterops_status fill_with_zeros(so_call *call, const scatterops_attention_arrays *grads) {
    const scatterops_array *arrays[] = {&grads->value,  &grads->key,  &grads->query,
                                        &grads->vector, &grads->bias, &grads->edge_features};
    for (int at = 0; at < SO_COUNT(arrays); ++at)
        SO_TRY(so_fill_all(call, arrays[at], 0));
    return SCATTEROPS_OK;
}

/* The backward pass gives the vector's gradient in parts, one for each source, and the segmented
 * reduction adds them up as a single run. */
static scatterops_status gatv2_gradients(so_call *call, so_attention_gradient_job job) {
    const scatterops_array total = job.grads.vector;
    const int64_t sources = job.by_src.runs.size;
    job.grads.vector = take_by_node(call, &job.attention.inputs.value, total.inner);
    SO_TRY(call->backend->attention_gradients(call, &job));
    const so_ids zeros = {.data = job.by_src.runs.offsets, .stride = 0}; /* the first offset is 0 */
    const so_reduce_job sum = {.out = total,
                               .src = job.grads.vector,
                               .runs = {.length = sources, .size = 1, .group = zeros},
                               .reduce = SCATTEROPS_SUM,
                               .alpha = {.real = 1}};
    return call->backend->reduce_runs(call, &sum);
}

/* GAT's backward pass gives the gradients of the nodes' scores, and those give the rest. */
static scatterops_status gat_vector_gradients(so_call *call, so_attention_gradient_job job) {
    const scatterops_attention_arrays *inputs = &job.attention.inputs;
    so_node_score_job by_node = {.value = inputs->value,
                                 .vectors = {inputs->key, inputs->query},
                                 .grad_value = job.grads.value,
                                 .grad_vectors = {job.grads.key, job.grads.query}};
    SO_TRY(score_nodes(call, &job.attention));
    job.grads.key = by_node.scores[0] = take_by_node(call, &by_node.value, 1);
    job.grads.query = by_node.scores[1] = take_by_node(call, &by_node.value, 1);
    SO_TRY(call->backend->attention_gradients(call, &job));
    if (by_node.value.inner == 0) /* the value and the vectors have no elements */
        return SCATTEROPS_OK;
    return call->backend->node_score_gradients(call, &by_node);
}

static scatterops_status gradient_steps(so_call *call, const void *state) {
    const so_attention_gradient_job *job = state;
    if (!has_scores(&job->attention))
        return fill_with_zeros(call, &job->grads);
    if (job->attention.score == SCATTEROPS_GAT_VECTORS)
        return gat_vector_gradients(call, *job);
    return job->grads.vector.data ? gatv2_gradients(call, *job)
                                  : call->backend->attention_gradients(call, job);
}

static scatterops_status
attend_backward(const scatterops_context *context, const scatterops_attention_arrays *grads,
                const scatterops_array *grad, const scatterops_array *normalizers,
                const scatterops_array *grad_weights, const scatterops_attention_arrays *inputs,
                const scatterops_edges *given_by_src, const scatterops_edges *given_by_dst,
                const scatterops_attention_options *options, so_request request) {
    so_call call;
    so_arguments arguments;
    so_grouped_edges by_src;
    so_grouped_edges by_dst;
    results upstream;
    so_attention_gradient_job job = {0};
    SO_TRY(so_begin_checks(&arguments, &call, context, "attention_backward"));
    SO_ACCEPT_STRUCT(&call, "grads", grads);
    SO_TRY(check_options(&arguments, &job.attention, options));
    SO_TRY(so_check_graph(&arguments, given_by_src, given_by_dst, &by_src, &by_dst));
    SO_TRY(check_inputs(&arguments, &job.attention, inputs, by_dst));
    const scatterops_array *value = &job.attention.inputs.value;
    SO_TRY(so_check_shape(&call, "value", value, value->outer, by_src.groups->size, value->inner));
    SO_TRY(check_results(&arguments, SO_READ, &job.attention, grad, normalizers, grad_weights,
                         &upstream));
    SO_TRY(check_arrays(&arguments, SO_WRITE, &job.attention, grads, &job.grads));
    job.grad = upstream.out;
    job.grad_weights = upstream.weights;
    job.by_src = so_adjacency_of(by_src, by_dst.groups->size);
    return so_finish(&call, request, gradient_steps, &job);
}

/* ---- Entry points ---- */

scatterops_status
scatterops_attention(const scatterops_context *context, const scatterops_array *out,
                     const scatterops_array *normalizers, const scatterops_array *weights,
                     const scatterops_attention_arrays *inputs, const scatterops_edges *by_dst,
                     const scatterops_attention_options *options) {
    return attend(context, out, normalizers, weights, inputs, by_dst, options, SO_RUN);
}

scatterops_status
scatterops_attention_workspace(const scatterops_context *context, const scatterops_array *out,
                               const scatterops_array *normalizers, const scatterops_array *weights,
                               const scatterops_attention_arrays *inputs,
                               const scatterops_edges *by_dst,
                               const scatterops_attention_options *options, int64_t *bytes) {
    return attend(context, out, normalizers, weights, inputs, by_dst, options, SO_QUERY(bytes));
}

scatterops_status scatterops_attention_backward(
    const scatterops_context *context, const scatterops_attention_arrays *grads,
    const scatterops_array *grad, const scatterops_array *normalizers,
    const scatterops_array *grad_weights, const scatterops_attention_arrays *inputs,
    const scatterops_edges *by_src, const scatterops_edges *by_dst,
    const scatterops_attention_options *options) {
    return attend_backward(context, grads, grad, normalizers, grad_weights, inputs, by_src, by_dst,
                           options, SO_RUN);
}

scatterops_status scatterops_attention_backward_workspace(
    const scatterops_context *context, const scatterops_attention_arrays *grads,
    const scatterops_array *grad, const scatterops_array *normalizers,
    const scatterops_array *grad_weights, const scatterops_attention_arrays *inputs,
    const scatterops_edges *by_src, const scatterops_edges *by_dst,
    const scatterops_attention_options *options, int64_t *bytes) {
    return attend_backward(context, grads, grad, normalizers, grad_weights, inputs, by_src, by_dst,
                           options, SO_QUERY(bytes));
}
