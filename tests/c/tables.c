/* A training step of an embedding table, checked by hand. Values are small integers, so that every
 * sum is exact. */
#include "harness.h"

#ifndef RELEASE_0_1

enum { WIDTH = 12 };

static scatterops_array small_integers(int64_t rows, int64_t width) {
    const scatterops_array array = guarded_array(SCATTEROPS_FLOAT32, 1, rows, width);
    for (int64_t at = 0; at < rows * width; ++at)
        ((float *)array.data)[at] = (float)(draw(7) - 3);
    return array;
}

static float *row_of(const scatterops_array *array, int64_t row) {
    return (float *)array->data + row * array->inner;
}

static scatterops_index plain_index(int64_t *ids, int64_t length, int64_t size) {
    return (scatterops_index){sizeof(scatterops_index), length, size, .ids = ids,
                              SCATTEROPS_INT64,         1};
}

/* Bags of `bag_length`, after one entry that is in none and whose id is bad. */
static void test_step(int64_t rows, int64_t bags, int64_t bag_length) {
    const int64_t length = 1 + bags * bag_length;
    const scatterops_array table = small_integers(rows, WIDTH);
    const scatterops_array weight = small_integers(length, 1);
    const scatterops_array grad = small_integers(bags, WIDTH);
    const scatterops_array starts = guarded_array(SCATTEROPS_INT64, 1, bags, 1);
    int64_t *values_of_ids = guarded_vector(SCATTEROPS_INT64, length);
    for (int64_t entry = 0; entry < length; ++entry)
        values_of_ids[entry] = entry ? draw(rows + 1) - 1 : rows;
    for (int64_t bag = 0; bag < bags; ++bag)
        ((int64_t *)starts.data)[bag] = 1 + bag * bag_length;
    const scatterops_index ids = plain_index(values_of_ids, length, rows);

    const scatterops_array out = guarded_array(SCATTEROPS_FLOAT32, 1, bags, WIDTH);
    const scatterops_array to_table = guarded_array(SCATTEROPS_FLOAT32, 1, rows, WIDTH);
    const scatterops_array to_weight = guarded_array(SCATTEROPS_FLOAT32, 1, length, 1);
    const scatterops_bag_options options = {sizeof options, SCATTEROPS_SUM, weight,
                                            .bounds = guarded_vector(SCATTEROPS_INT32, bags + 1)};
    const scatterops_distinct distinct = {sizeof distinct, guarded_vector(SCATTEROPS_INT64, 1),
                                          guarded_vector(SCATTEROPS_INT64, length),
                                          guarded_vector(SCATTEROPS_INT32, length),
                                          guarded_vector(SCATTEROPS_INT32, length)};
    EXPECT(RUN(embedding_bag, &out, &table, &ids, &starts, &options) == SCATTEROPS_OK);
    EXPECT(RUN(embedding_bag_backward, &to_table, &to_weight, &grad, &table, &ids, &options) ==
           SCATTEROPS_OK);
    EXPECT(RUN(distinct_ids, &distinct, &ids, &starts, bags) == SCATTEROPS_OK);
    const scatterops_array values = guarded_array(SCATTEROPS_FLOAT32, 1, *distinct.count, WIDTH);
    EXPECT(RUN(embedding_bag_sparse_backward, &values, &grad, &distinct, length, &options) ==
           SCATTEROPS_OK);

    /* Each entry takes back what it has added, which leaves zeros. */
    const scatterops_array stepped = guarded_array(SCATTEROPS_FLOAT32, 1, rows, WIDTH);
    for (int64_t at = 0; at < rows * WIDTH; ++at)
        row_of(&stepped, 0)[at] = row_of(&table, 0)[at] - 2 * row_of(&to_table, 0)[at];
    for (int64_t entry = 1; entry < length; ++entry) {
        const int64_t id = values_of_ids[entry];
        const int64_t bag = (entry - 1) / bag_length;
        for (int column = 0; id >= 0 && column < WIDTH; ++column) {
            row_of(&out, bag)[column] -= *row_of(&weight, entry) * row_of(&table, id)[column];
            row_of(&to_table, id)[column] -= *row_of(&weight, entry) * row_of(&grad, bag)[column];
            *row_of(&to_weight, entry) -= row_of(&grad, bag)[column] * row_of(&table, id)[column];
        }
    }
    const scatterops_array *results[] = {&out, &to_table, &to_weight};
    for (int result = 0; result < COUNT(results); ++result)
        for (int64_t at = 0; at < results[result]->rows * results[result]->inner; ++at)
            EXPECT(row_of(results[result], 0)[at] == 0);

    const scatterops_index touched = plain_index(distinct.ids, *distinct.count, rows);
    const scatterops_optimizer_options sgd = {sizeof sgd, SCATTEROPS_SGD, .lr = 2};
    EXPECT(RUN(optimizer_step, &table, &values, &touched, &sgd) == SCATTEROPS_OK);
    for (int64_t at = 0; at < rows * WIDTH; ++at)
        EXPECT(row_of(&table, 0)[at] == row_of(&stepped, 0)[at]);
    release_buffers();
}

static void test_table_refusals(void) {
    const scatterops_array table = small_integers(3, WIDTH);
    const scatterops_array two_rows = small_integers(2, WIDTH);
    int64_t *repeated = guarded_vector(SCATTEROPS_INT64, 3);
    repeated[0] = repeated[1] = repeated[2] = 1;
    const scatterops_index two = plain_index(repeated, 2, 3);
    const scatterops_index three = plain_index(repeated, 3, 3);
    const scatterops_bag_options mean = {sizeof mean, .reduce = SCATTEROPS_MEAN};
    EXPECT_ERROR(RUN(embedding_bag, &two_rows, &table, &three, NULL, &mean), VALUE, "equal bags");
    EXPECT_ERROR(RUN(embedding_bag_backward, &table, NULL, &two_rows, NULL, &two, &mean), VALUE,
                 "counts for MEAN");
    scatterops_optimizer_options step = {sizeof step, SCATTEROPS_ADAGRAD, .step = 1, .lr = 1};
    EXPECT_ERROR(RUN(optimizer_step, &table, &two_rows, &two, &step), VALUE, "squares");
    step.optimizer = SCATTEROPS_SGD;
    EXPECT_ERROR(RUN(optimizer_step, &table, &two_rows, &two, &step), INDEX, "distinct and sorted");
    release_buffers();
}

void test_tables(void) {
    test_step(5, 3, 2);
    test_step(20000, 9000, 4);
    test_step(7, 2, 30000);
    test_table_refusals();
}

#endif
