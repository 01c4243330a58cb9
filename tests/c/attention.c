/* Attention, and messages with a weight and a bias for each feature, checked by plain loops. */
#include <math.h>

#include "graphs.h"

#ifndef RELEASE_0_1

typedef struct graph {
    int64_t length;
    const int32_t *src, *dst; /* both are -1 for an edge that is left out */
    scatterops_edges by_src, by_dst;
} graph;

static graph make_graph(int64_t length) {
    const scatterops_index src = make_ends(length);
    const scatterops_index dst = make_ends(length);
    const scatterops_edges by_src = make_edges(length);
    const scatterops_edges by_dst = make_edges(length);
    EXPECT(RUN(group_edges, &by_src, &by_dst, &src, &dst) == SCATTEROPS_OK);
    return (graph){length, by_src.groups.ids, by_dst.groups.ids, by_src, by_dst};
}

/* Laid out as [rows, HEADS, width]. */
static scatterops_array by_heads(int64_t rows, int64_t width) {
    return (scatterops_array){numbers(rows, HEADS * width).data,
                              SCATTEROPS_FLOAT32,
                              HEADS,
                              rows,
                              width,
                              width,
                              HEADS * width,
                              1};
}

/* `column` counts across the heads. */
static float *element(const scatterops_array *array, int64_t row, int64_t column) {
    return (float *)array->data + row * array->row_stride + column;
}

static void expect_near(const scatterops_array *got, double wanted[NODES][WIDTH]) {
    for (int node = 0; node < NODES; ++node)
        for (int column = 0; column < WIDTH; ++column)
            EXPECT(fabs(*element(got, node, column) - wanted[node][column]) < 1e-3);
}

static void test_messages_by_feature(int64_t length) {
    const graph graph = make_graph(length);
    const scatterops_array x = by_heads(NODES, HEAD_WIDTH);
    const scatterops_array out = by_heads(NODES, HEAD_WIDTH);
    const scatterops_array grad = by_heads(NODES, HEAD_WIDTH);
    const scatterops_array to_x = by_heads(NODES, HEAD_WIDTH);
    const scatterops_array to_weight = by_heads(length, HEAD_WIDTH);
    const scatterops_array to_bias = numbers(length, 1);
    const int64_t bytes = (HEAD_WIDTH + 3) / 4;
    scatterops_message_options options = {.struct_size = sizeof options,
                                          .reduce = SCATTEROPS_SUM,
                                          .activation = SCATTEROPS_RELU,
                                          .weight = by_heads(length, HEAD_WIDTH),
                                          .bias = numbers(length, 1),
                                          .mask = {guarded(length * HEADS * bytes, 1),
                                                   SCATTEROPS_BYTES1, HEADS, length, bytes, bytes,
                                                   HEADS * bytes, 1}};
    EXPECT(RUN(reduce_messages, &out, &x, &graph.by_dst, &options) == SCATTEROPS_OK);
    EXPECT(RUN(reduce_messages_backward, &to_x, &to_weight, &to_bias, &grad, &x, &graph.by_src,
               &graph.by_dst, &options) == SCATTEROPS_OK);
    double sums[NODES][WIDTH] = {{0}};
    double x_sums[NODES][WIDTH] = {{0}};
    for (int64_t edge = 0; edge < length; ++edge) {
        const int32_t from = graph.src[edge];
        const int32_t to = graph.dst[edge];
        float bias_sum = 0;
        for (int column = 0; column < WIDTH; ++column) {
            const float weight = *element(&options.weight, edge, column);
            const float value = from < 0 ? 0 : *element(&x, from, column);
            const float message = weight * value + at(&options.bias, edge, 0);
            const bool passes = from >= 0 && message > 0;
            const float upstream = passes ? *element(&grad, to, column) : 0;
            EXPECT(*element(&to_weight, edge, column) == upstream * value);
            bias_sum += upstream;
            if (passes) {
                sums[to][column] += message;
                x_sums[from][column] += upstream * weight;
            }
        }
        EXPECT(at(&to_bias, edge, 0) == bias_sum);
    }
    expect_near(&out, sums);
    expect_near(&to_x, x_sums);
    if (length > 0) {
        options.bias.dtype = SCATTEROPS_FLOAT16;
        EXPECT_ERROR(RUN(reduce_messages, &out, &x, &graph.by_dst, &options), TYPE,
                     "bias is float16");
        options.mask.data = NULL;
        EXPECT_ERROR(RUN(reduce_messages_backward, &to_x, NULL, NULL, &grad, NULL, &graph.by_src,
                         &graph.by_dst, &options),
                     VALUE, "mask has no data");
    }
    release_buffers();
}

static double dot(const scatterops_array *a, int64_t a_row, const scatterops_array *b,
                  int64_t b_row, int head) {
    double sum = 0;
    for (int column = head * HEAD_WIDTH; column < (head + 1) * HEAD_WIDTH; ++column)
        sum += (double)*element(a, a_row, column) * *element(b, b_row, column);
    return sum;
}

static void test_dot_attention(int64_t length) {
    const graph graph = make_graph(length);
    scatterops_attention_arrays inputs = {.struct_size = sizeof inputs,
                                          .value = by_heads(NODES, HEAD_WIDTH),
                                          .key = by_heads(NODES, HEAD_WIDTH),
                                          .query = by_heads(NODES, HEAD_WIDTH)};
    const scatterops_attention_arrays grads = {.struct_size = sizeof grads,
                                               .value = by_heads(NODES, HEAD_WIDTH),
                                               .query = by_heads(NODES, HEAD_WIDTH)};
    const scatterops_array out = by_heads(NODES, HEAD_WIDTH);
    const scatterops_array grad = by_heads(NODES, HEAD_WIDTH);
    const scatterops_array normalizers = by_heads(NODES, 2);
    const scatterops_array weights = by_heads(length, 1);
    scatterops_attention_options options = {
        .struct_size = sizeof options, .score = SCATTEROPS_DOT, .factor = 0.125};
    EXPECT(RUN(attention, &out, &normalizers, &weights, &inputs, &graph.by_dst, &options) ==
           SCATTEROPS_OK);
    EXPECT(RUN(attention_backward, &grads, &grad, &normalizers, NULL, &inputs, &graph.by_src,
               &graph.by_dst, &options) == SCATTEROPS_OK);

    double totals[NODES][HEADS] = {{0}};
    double sums[NODES][WIDTH] = {{0}};
    double to_value[NODES][WIDTH] = {{0}};
    double to_query[NODES][WIDTH] = {{0}};
    for (int pass = 0; pass < 2; ++pass)
        for (int64_t cell = 0; cell < length * HEADS; ++cell) {
            const int32_t from = graph.src[cell / HEADS];
            const int32_t to = graph.dst[cell / HEADS];
            const int head = (int)(cell % HEADS);
            if (from < 0) {
                EXPECT(*element(&weights, 0, cell) == 0);
                continue;
            }
            const double power =
                exp(options.factor * dot(&inputs.query, to, &inputs.key, from, head));
            if (pass == 0) {
                totals[to][head] += power;
                continue;
            }
            const double weight = power / totals[to][head];
            const double to_score = weight * (dot(&grad, to, &inputs.value, from, head) -
                                              dot(&grad, to, &out, to, head));
            EXPECT(fabs(*element(&weights, 0, cell) - weight) < 1e-5 * weight);
            for (int column = head * HEAD_WIDTH; column < (head + 1) * HEAD_WIDTH; ++column) {
                sums[to][column] += weight * *element(&inputs.value, from, column);
                to_value[from][column] += weight * *element(&grad, to, column);
                to_query[to][column] +=
                    to_score * options.factor * *element(&inputs.key, from, column);
            }
        }
    expect_near(&out, sums);
    expect_near(&grads.value, to_value);
    expect_near(&grads.query, to_query);

#define ATTEND(result) RUN(attention, result, &normalizers, NULL, &inputs, &graph.by_dst, &options)
    EXPECT_ERROR(ATTEND(&inputs.key), VALUE, "key shares memory with out");
    options.score = SCATTEROPS_GAT;
    EXPECT_ERROR(ATTEND(&out), VALUE, "key is 2 x 9 x 6, but needs to be 2 x 9 x 1");
    options.score = SCATTEROPS_GATV2;
    EXPECT_ERROR(ATTEND(&out), VALUE, "key has data, but this score has no such input");
    options.dropout = 0.5;
    EXPECT_ERROR(ATTEND(&out), VALUE, "seed is at");
    options.dropout = 2;
    EXPECT_ERROR(ATTEND(&out), VALUE, "dropout is 2");
#undef ATTEND
    release_buffers();
}

/* GAT_VECTORS against GAT, with the scores and the chain rule worked out here. */
static void test_gat_vectors(int64_t length) {
    const graph graph = make_graph(length);
    const scatterops_array grad = by_heads(NODES, HEAD_WIDTH);
    const scatterops_array value = by_heads(NODES, HEAD_WIDTH);
    const scatterops_array normalizers = by_heads(NODES, 2);
    scatterops_attention_options options = {.struct_size = sizeof options, .factor = 0.25};
    scatterops_attention_arrays inputs[2];
    scatterops_attention_arrays grads[2];
    scatterops_array outs[2];
    for (int by_scores = 0; by_scores < 2; ++by_scores) {
        const int64_t rows = by_scores ? NODES : 1;
        const int64_t width = by_scores ? 1 : HEAD_WIDTH;
        scatterops_attention_arrays *given = &inputs[by_scores];
        *given = (scatterops_attention_arrays){.struct_size = sizeof *given,
                                               .value = value,
                                               .key = by_heads(rows, width),
                                               .query = by_heads(rows, width)};
        grads[by_scores] = (scatterops_attention_arrays){.struct_size = sizeof *given,
                                                         .value = by_heads(NODES, HEAD_WIDTH),
                                                         .key = by_heads(rows, width),
                                                         .query = by_heads(rows, width)};
        for (int cell = 0; by_scores && cell < NODES * HEADS; ++cell) {
            *element(&given->key, 0, cell) =
                (float)dot(&value, cell / HEADS, &inputs[0].key, 0, cell % HEADS);
            *element(&given->query, 0, cell) =
                (float)dot(&value, cell / HEADS, &inputs[0].query, 0, cell % HEADS);
        }
        outs[by_scores] = by_heads(NODES, HEAD_WIDTH);
        options.score = by_scores ? SCATTEROPS_GAT : SCATTEROPS_GAT_VECTORS;
        EXPECT(RUN(attention, &outs[by_scores], &normalizers, NULL, given, &graph.by_dst,
                   &options) == SCATTEROPS_OK);
        EXPECT(RUN(attention_backward, &grads[by_scores], &grad, &normalizers, NULL, given,
                   &graph.by_src, &graph.by_dst, &options) == SCATTEROPS_OK);
    }
    for (int column = 0; column < WIDTH; ++column) {
        double to_key = 0;
        double to_query = 0;
        for (int node = 0; node < NODES; ++node) {
            const double to_src = *element(&grads[1].key, node, column / HEAD_WIDTH);
            const double to_dst = *element(&grads[1].query, node, column / HEAD_WIDTH);
            const double to_value = *element(&grads[1].value, node, column) +
                                    to_src * *element(&inputs[0].key, 0, column) +
                                    to_dst * *element(&inputs[0].query, 0, column);
            EXPECT(*element(&outs[0], node, column) == *element(&outs[1], node, column));
            EXPECT(fabs(*element(&grads[0].value, node, column) - to_value) < 1e-3);
            to_key += to_src * *element(&value, node, column);
            to_query += to_dst * *element(&value, node, column);
        }
        EXPECT(fabs(*element(&grads[0].key, 0, column) - to_key) < 1e-3);
        EXPECT(fabs(*element(&grads[0].query, 0, column) - to_query) < 1e-3);
    }
    options.score = SCATTEROPS_GAT_VECTORS;
    inputs[0].value.rows = NODES - 1;
    EXPECT_ERROR(RUN(attention, &outs[0], &normalizers, NULL, &inputs[0], &graph.by_dst, &options),
                 VALUE, "value is 2 x 8 x 6, but needs to be 2 x 9 x 6");
    release_buffers();
}

void test_attention(void) {
    const int64_t lengths[] = {0, 1, 50, 20000};
    for (int number = 0; number < COUNT(lengths); ++number) {
        test_messages_by_feature(lengths[number]);
        test_dot_attention(lengths[number]);
        test_gat_vectors(lengths[number]);
    }
}
#endif
