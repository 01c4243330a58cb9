/* The backward functions, each checked by a plain loop. Release 0.1 has none of them. */
#ifndef RELEASE_0_1
#include <math.h>

#include "graphs.h"

static bool is_close(double got, double wanted) {
    return fabs(got - wanted) <= 1e-4 * (1 + fabs(wanted));
}

static int32_t id_at(const scatterops_index *index, int64_t entry) {
    return ((const int32_t *)index->ids)[entry];
}

/* The derivative of one element of a group's result by the same column of one of its entries. */
static double slope(int32_t reduce, int64_t entry, int64_t count, int64_t last, int64_t winner) {
    if (reduce == SCATTEROPS_SUM || reduce == SCATTEROPS_MEAN)
        return reduce == SCATTEROPS_MEAN ? 1.0 / (double)count : 1;
    return entry == (reduce == SCATTEROPS_ASSIGN ? last : winner);
}

static void test_scatter_backward(int64_t length, int32_t reduce, bool grouped, bool keeps_counts) {
    const scatterops_index plain = make_ends(length);
    const scatterops_index groups = make_edges(length).groups;
    const scatterops_index *index = grouped ? &groups : &plain;
    const scatterops_array src = numbers(length, WIDTH);
    const scatterops_array result = numbers(NODES, WIDTH);
    const scatterops_array grad = numbers(NODES, WIDTH);
    const scatterops_array to_src = numbers(length, WIDTH);
    const scatterops_array arg = guarded_array(SCATTEROPS_INT64, 1, NODES, WIDTH);
    scatterops_scatter_options options = {sizeof options, .reduce = reduce};
    if (reduce == SCATTEROPS_MAX)
        options.arg = &arg;
    if (reduce == SCATTEROPS_MEAN && keeps_counts)
        options.counts = guarded_vector(SCATTEROPS_INT32, NODES);
    EXPECT(RUN(group, &groups, &plain) == SCATTEROPS_OK);
    EXPECT(RUN(scatter, &result, &src, index, &options) == SCATTEROPS_OK);
    EXPECT(RUN(scatter_backward, &to_src, &grad, index, &options) == SCATTEROPS_OK);

    int64_t counts[NODES] = {0};
    int64_t last[NODES] = {0};
    for (int64_t entry = 0; entry < length; ++entry)
        if (id_at(&plain, entry) >= 0) {
            ++counts[id_at(&plain, entry)];
            last[id_at(&plain, entry)] = entry;
        }
    for (int group = 0; options.counts && group < NODES; ++group)
        EXPECT(options.counts[group] == counts[group]);
    for (int64_t cell = 0; cell < length * WIDTH; ++cell) {
        const int64_t entry = cell / WIDTH;
        const int64_t id = id_at(&plain, entry);
        const int64_t in_result = id * WIDTH + cell % WIDTH;
        const double wanted =
            id < 0 ? 0
                   : at(&grad, 0, in_result) * slope(reduce, entry, counts[id], last[id],
                                                     ((const int64_t *)arg.data)[in_result]);
        EXPECT(at(&to_src, 0, cell) == wanted ||
               (reduce == SCATTEROPS_MEAN && fabs(at(&to_src, 0, cell) / wanted - 1) < 1e-6));
    }
    release_buffers();
}

static void test_scatter_backward_refusals(void) {
    const scatterops_index index = make_ends(5);
    const scatterops_array grad = numbers(NODES, WIDTH);
    const scatterops_array to_src = numbers(5, WIDTH);
    scatterops_scatter_options options = {sizeof options, .reduce = SCATTEROPS_PROD};
    EXPECT_ERROR(RUN(scatter_backward, &to_src, &grad, &index, &options), VALUE, "PROD");
    options.reduce = SCATTEROPS_MAX;
    EXPECT_ERROR(RUN(scatter_backward, &to_src, &grad, &index, &options), VALUE, "arg");
    options.reduce = SCATTEROPS_SUM;
    options.counts = guarded_vector(SCATTEROPS_INT32, NODES);
    EXPECT_ERROR(RUN(scatter, &grad, &to_src, &index, &options), VALUE, "counts");
    release_buffers();
}

static void test_gather_scatter_backward(int64_t length, int32_t reduce) {
    const scatterops_index src = make_ends(length);
    const scatterops_index dst = make_ends(length);
    const scatterops_edges by_src = make_edges(length);
    const scatterops_edges by_dst = make_edges(length);
    const scatterops_array x = numbers(NODES, WIDTH);
    const scatterops_array weight = numbers(length, HEADS);
    const scatterops_array grad = numbers(NODES, WIDTH);
    const scatterops_array to_x = numbers(NODES, WIDTH);
    const scatterops_array to_weight = numbers(length, HEADS);
    EXPECT(RUN(group_edges, &by_src, &by_dst, &src, &dst) == SCATTEROPS_OK);
    scatterops_scatter_options options = {sizeof options, .reduce = reduce};
    EXPECT(RUN(gather_scatter_backward, &to_x, &to_weight, &grad, &x, &weight, &by_src, &by_dst,
               &options) == SCATTEROPS_OK);

    double degrees[NODES] = {0};
    for (int64_t edge = 0; edge < length; ++edge)
        if (id_at(&src, edge) >= 0 && id_at(&dst, edge) >= 0)
            ++degrees[id_at(&dst, edge)];
    double sums[NODES][WIDTH] = {{0}};
    for (int64_t edge = 0; edge < length; ++edge) {
        const int32_t from = id_at(&src, edge);
        const int32_t to = id_at(&dst, edge);
        double products[HEADS] = {0};
        for (int column = 0; from >= 0 && to >= 0 && column < WIDTH; ++column) {
            const double share =
                at(&grad, to, column) / (reduce == SCATTEROPS_MEAN ? degrees[to] : 1);
            sums[from][column] += share * at(&weight, edge, column / HEAD_WIDTH);
            products[column / HEAD_WIDTH] += share * at(&x, from, column);
        }
        for (int head = 0; head < HEADS; ++head)
            EXPECT(is_close(at(&to_weight, edge, head), products[head]));
    }
    for (int cell = 0; cell < NODES * WIDTH; ++cell)
        EXPECT(is_close(at(&to_x, 0, cell), sums[cell / WIDTH][cell % WIDTH]));
    EXPECT_ERROR(RUN(gather_scatter_backward, NULL, &to_weight, &grad, NULL, NULL, &by_src, &by_dst,
                     &options),
                 VALUE, "x is null");
    options.reduce = SCATTEROPS_MAX;
    EXPECT_ERROR(
        RUN(gather_scatter_backward, &to_x, NULL, &grad, NULL, NULL, &by_src, &by_dst, &options),
        VALUE, "SUM or MEAN");
    release_buffers();
}

void test_gradients(void) {
    const int64_t lengths[] = {0, 1, 50, 20000};
    const int32_t reductions[] = {SCATTEROPS_SUM, SCATTEROPS_MEAN, SCATTEROPS_MAX,
                                  SCATTEROPS_ASSIGN};
    for (int number = 0; number < COUNT(lengths); ++number) {
        for (int reduction = 0; reduction < COUNT(reductions); ++reduction)
            for (int choice = 0; choice < 4; ++choice)
                test_scatter_backward(lengths[number], reductions[reduction], choice & 1,
                                      choice & 2);
        test_gather_scatter_backward(lengths[number], SCATTEROPS_SUM);
        test_gather_scatter_backward(lengths[number], SCATTEROPS_MEAN);
    }
    test_scatter_backward_refusals();
}
#endif
