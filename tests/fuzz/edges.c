/* The operations along edges. */
#include <math.h>

#include "arguments.h"

static scatterops_edges *edges_for(shape of) {
    NEW(scatterops_edges, edges);
    edges->groups = *buffers(of, true, true);
    edges->neighbours = vector(INT32, of.length, of.size);
    return edges;
}

/* `of.length` edges to `of.size` targets. */
typedef struct graph {
    int64_t sources;
    const scatterops_edges *by_src, *by_dst;
} graph;

static graph any_graph(shape of) {
    /* No memory bounds this work. */
    imaginary |= (double)of.length * fmax((double)of.outer, 1) * fmax((double)of.inner, 1) > 1e6;
    shape sources = of;
    sources.size = pick(2) ? pick_count() : of.size;
    const scatterops_edges *by_src = edges_for(sources);
    const scatterops_edges *by_dst = edges_for(of);
    const bool is_sorted = pick(4) == 3;
    const scatterops_index *src = plain_index(sources, false);
    const scatterops_index *dst = plain_index(of, is_sorted);
    if (is_sorted)
        RUN(group_sorted_edges, by_src, by_dst, src, dst);
    else
        RUN(group_edges, by_src, by_dst, src, dst);
    damaged = !succeeded;
    return (graph){sources.size, by_src, by_dst};
}

void messages(shape of) {
    of.outer = 1;
    const graph graph = any_graph(of);
    const scatterops_array *at_dst = rows_of(of, of.size);
    const scatterops_array *x = rows_of(of, graph.sources);
    const scatterops_array *weight = any_array(pick(6), 1, of.length, pick(4), 5);
    const scatterops_scatter_options *options = any_options(of);
    const int choice = pick(4);
    if (choice == 3) {
        const scatterops_array *to_x = pick(4) ? rows_of(of, graph.sources) : NULL;
        const scatterops_array *to_weight =
            pick(2) ? any_array(weight->dtype, 1, of.length, weight->inner, 5) : NULL;
        const scatterops_array *given = pick(2) ? weight : NULL;
        RUN(gather_scatter_backward, to_x, to_weight, at_dst, x, given, graph.by_src, graph.by_dst,
            options);
    } else if (choice)
        RUN(gather_scatter, at_dst, x, graph.by_dst, choice == 1 ? weight : NULL, options);
    else
        RUN(edge_dots, weight, at_dst, x, graph.by_dst);
}

static const scatterops_array absent;

/* A weight or bias, or its gradient. */
static const scatterops_array *by_edge(shape of, int32_t dtype) {
    const int64_t heads = pick(2) ? of.outer : 1;
    const int64_t width = pick(2) ? of.inner : 1;
    return any_array(dtype, heads, of.length, width, 0);
}

void messages_by_feature(shape of) {
    of.dtype = pick(8) ? pick(4) : of.dtype;
    const graph graph = any_graph(of);
    const int32_t edge_dtype = pick(4) == 3 ? pick(4) : of.dtype;
    const int64_t mask_bytes = of.inner / 4 + (of.inner % 4 > 0);
    NEW(scatterops_message_options, options);
    options->reduce = (int32_t)mostly(pick(5));
    options->activation = (int32_t)mostly(pick(2));
    options->weight = pick(2) ? *by_edge(of, edge_dtype) : absent;
    options->bias = pick(2) ? *by_edge(of, edge_dtype) : absent;
    options->mask =
        pick(2) ? *any_array(SCATTEROPS_BYTES1, of.outer, of.length, mask_bytes, 256) : absent;
    options->arg = pick(4) == 3 ? *any_array(INT64, of.outer, of.size, of.inner, 0) : absent;
    const scatterops_array *at_dst = rows_of(of, of.size);
    const scatterops_array *x = rows_of(of, graph.sources);
    if (pick(2)) {
        RUN(reduce_messages, at_dst, x, graph.by_dst, options);
        return;
    }
    const scatterops_array *to_x = pick(4) ? rows_of(of, graph.sources) : NULL;
    const scatterops_array *to_weight = pick(2) ? by_edge(of, edge_dtype) : NULL;
    const scatterops_array *to_bias = pick(2) ? by_edge(of, edge_dtype) : NULL;
    RUN(reduce_messages_backward, to_x, to_weight, to_bias, at_dst, x, graph.by_src, graph.by_dst,
        options);
}

static int32_t accumulator_of(int32_t dtype) {
    return dtype == SCATTEROPS_FLOAT64 ? dtype : FLOAT32;
}

/* Mostly the arrays that the score takes. Of their gradients, some are left out. */
static const scatterops_attention_arrays *attention_arrays(shape of, int64_t sources, int32_t score,
                                                           bool are_gradients) {
    NEW(scatterops_attention_arrays, arrays);
    const int32_t wide = accumulator_of(of.dtype);
    const bool has_vectors = score == SCATTEROPS_GAT_VECTORS;
    const bool is_gat = has_vectors || score == SCATTEROPS_GAT;
    const shape keys =
        is_gat ? (shape){.outer = of.outer, .inner = has_vectors ? of.inner : 1, .dtype = wide}
               : of;
    const int left_out = are_gradients ? pick(16) : 0;
    if (!(left_out & 1))
        arrays->value = *rows_of(of, sources);
    if (!(left_out & 2))
        arrays->query = *rows_of(keys, has_vectors ? 1 : of.size);
    if (!(left_out & 4) && mostly(score) != SCATTEROPS_GATV2)
        arrays->key = *rows_of(keys, has_vectors ? 1 : sources);
    if (!(left_out & 8) && mostly(score) == SCATTEROPS_GATV2)
        arrays->vector = *any_array(wide, of.outer, 1, of.inner, 0);
    if (pick(2) && mostly(score) != SCATTEROPS_GATV2)
        arrays->bias = *any_array(wide, of.outer, of.length, 1, 0);
    if (pick(2) && !mostly(is_gat))
        arrays->edge_features = *rows_of(of, of.length);
    return arrays;
}

void attention(shape of) {
    of.dtype = pick(8) ? pick(4) : of.dtype;
    const graph graph = any_graph(of);
    NEW(scatterops_attention_options, options);
    options->score = (int32_t)mostly(pick(4));
    options->factor = pick_real();
    options->dropout = pick(2) ? pick_real() / 8 : 0;
    options->seed = vector(INT64, 1, 1000);
    const int32_t wide = accumulator_of(of.dtype);
    const scatterops_attention_arrays *inputs =
        attention_arrays(of, graph.sources, options->score, false);
    const scatterops_array *out = rows_of(of, of.size);
    const scatterops_array *normalizers = any_array(wide, of.outer, of.size, 2, 0);
    const scatterops_array *weights = pick(2) ? any_array(wide, of.outer, of.length, 1, 0) : NULL;
    RUN(attention, out, normalizers, weights, inputs, graph.by_dst, options);
    const scatterops_attention_arrays *grads =
        attention_arrays(of, graph.sources, options->score, true);
    RUN(attention_backward, grads, out, normalizers, weights, inputs, graph.by_src, graph.by_dst,
        options);
}
