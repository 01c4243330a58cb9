/* Message passing and the statistics, each checked by a plain loop. */
#include <math.h>

#include "graphs.h"

static void test_messages(int64_t length) {
    const scatterops_index src = make_ends(length);
    const scatterops_index dst = make_ends(length);
    const scatterops_edges by_src = make_edges(length);
    const scatterops_edges by_dst = make_edges(length);
    const scatterops_array x = numbers(NODES, WIDTH);
    const scatterops_array at_dst = numbers(NODES, WIDTH);
    const scatterops_array out = numbers(NODES, WIDTH);
    const scatterops_array dots = numbers(length, HEADS);
    scatterops_array weight = numbers(length, HEADS);
    scatterops_scatter_options options = {sizeof options, SCATTEROPS_SUM, SCATTEROPS_FILL,
                                          .deterministic = 1};
    EXPECT(RUN(group_edges, &by_src, &by_dst, &src, &dst) == SCATTEROPS_OK);
    EXPECT(RUN(gather_scatter, &out, &x, &by_dst, &weight, &options) == SCATTEROPS_OK);
    EXPECT(RUN(edge_dots, &dots, &at_dst, &x, &by_dst) == SCATTEROPS_OK);
    float sums[NODES][WIDTH] = {{0}};
    for (int64_t edge = 0; edge < length; ++edge) {
        const int32_t from = ((const int32_t *)src.ids)[edge];
        const int32_t to = ((const int32_t *)dst.ids)[edge];
        float products[HEADS] = {0};
        for (int column = 0; from >= 0 && to >= 0 && column < WIDTH; ++column) {
            sums[to][column] += at(&weight, edge, column / HEAD_WIDTH) * at(&x, from, column);
            products[column / HEAD_WIDTH] += at(&at_dst, to, column) * at(&x, from, column);
        }
        EXPECT(at(&dots, edge, 0) == products[0] && at(&dots, edge, 1) == products[1]);
    }
    for (int cell = 0; cell < NODES * WIDTH; ++cell)
        EXPECT(at(&out, 0, cell) == sums[cell / WIDTH][cell % WIDTH]);
    EXPECT_ERROR(RUN(gather_scatter, &x, &x, &by_dst, NULL, &options), VALUE,
                 "out shares memory with x");
    weight.dtype = SCATTEROPS_INT32;
    EXPECT_ERROR(RUN(gather_scatter, &out, &x, &by_dst, &weight, &options), TYPE,
                 "weight is int32");
    options.reduce = SCATTEROPS_PROD;
    EXPECT_ERROR(RUN(gather_scatter, &out, &x, &by_dst, NULL, &options), VALUE, "needs SUM");
    release_buffers();
}

/* A softmax is exp(x - logsumexp), and the gradient of that is the softmax. */
static void test_statistics(int64_t length) {
    const scatterops_index index = make_ends(length);
    const scatterops_array x = numbers(length, WIDTH);
    const scatterops_array shares = numbers(length, WIDTH);
    const scatterops_array slopes = numbers(length, WIDTH);
    const scatterops_array totals = numbers(NODES, WIDTH);
    const scatterops_array grad = numbers(NODES, WIDTH);
    scatterops_statistic_options options = {sizeof options, SCATTEROPS_SOFTMAX, 0};
    EXPECT(RUN(statistic, &shares, &x, &index, &options) == SCATTEROPS_OK);
    options.kind = SCATTEROPS_LOGSUMEXP;
    EXPECT(RUN(statistic, &totals, &x, &index, &options) == SCATTEROPS_OK);
    EXPECT(RUN(statistic_backward, &slopes, &grad, &x, &index, &options) == SCATTEROPS_OK);
    double sums[NODES][WIDTH] = {{0}};
    for (int64_t cell = 0; cell < length * WIDTH; ++cell) {
        const int32_t id = ((const int32_t *)index.ids)[cell / WIDTH];
        const int64_t column = cell % WIDTH;
        const float share = id < 0 ? 0 : expf(at(&x, 0, cell) - at(&totals, id, column));
        EXPECT(fabsf(at(&shares, 0, cell) - share) <= 1e-5F * share);
        EXPECT(fabsf(at(&slopes, 0, cell) - (id < 0 ? 0 : share * at(&grad, id, column))) <=
               1e-4F * share);
        if (id >= 0)
            sums[id][column] += share;
    }
    for (int cell = 0; cell < NODES * WIDTH; ++cell)
        EXPECT(fabs(sums[cell / WIDTH][cell % WIDTH] - (at(&totals, 0, cell) > -INFINITY)) < 1e-5);
    options.kind = 4;
    EXPECT_ERROR(RUN(statistic, &totals, &x, &index, &options), VALUE, "kind is 4");
    release_buffers();
}

void test_edges(void) {
    const int64_t lengths[] = {0, 1, 50, 20000};
    for (int number = 0; number < COUNT(lengths); ++number) {
        test_messages(lengths[number]);
        test_statistics(lengths[number]);
    }
}
