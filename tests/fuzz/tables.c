/* Embedding bags, their gradients, and optimizers. */
#include "arguments.h"

static int32_t accumulator_of(int32_t dtype) {
    return dtype == SCATTEROPS_FLOAT64 ? dtype : FLOAT32;
}

static shape matrix_of(shape of) {
    of.outer = 1;
    of.dtype = pick(8) ? pick(4) : of.dtype;
    return of;
}

static const scatterops_bag_options *any_bag_options(shape of, int64_t count) {
    NEW(scatterops_bag_options, options);
    options->reduce = pick(5);
    const bool is_max = options->reduce == SCATTEROPS_MAX;
    if (pick(2))
        options->weight = *any_array(accumulator_of(of.dtype), 1, of.length, 1, 0);
    options->bounds = pick(4) ? vector(INT32, plus_one(count), of.length) : NULL;
    options->counts = pick(8) > (is_max ? 6 : 0) ? vector(INT32, count, 5) : NULL;
    if (pick(8) > (is_max ? 0 : 6))
        options->arg = *any_array(INT64, 1, count, of.inner, of.length);
    return options;
}

void bags(shape of) {
    of = matrix_of(of);
    imaginary |= (double)of.length * (double)of.inner > 1e6; /* no memory bounds this work */
    const int64_t count = pick_count();
    const scatterops_index *ids = plain_index(of, false);
    const scatterops_array *table = rows_of(of, of.size);
    const scatterops_array *by_bag = rows_of(of, count);
    const scatterops_array *offsets =
        pick(4) ? offsets_for(count > 0 ? count - pick(2) : count, of.length) : NULL;
    const scatterops_bag_options *options = any_bag_options(of, by_bag->rows);
    RUN(embedding_bag, by_bag, table, ids, offsets, options);
    damaged |= !succeeded;
    if (pick(2)) {
        const scatterops_array *to_table = pick(4) ? output(of, of.size) : NULL;
        const scatterops_array *to_weight =
            pick(2) ? any_array(accumulator_of(of.dtype), 1, of.length, 1, 0) : NULL;
        RUN(embedding_bag_backward, to_table, to_weight, by_bag, table, ids, options);
        return;
    }
    NEW(scatterops_distinct, distinct);
    of.length = ids->length; /* which sizes these buffers, even if it is a wrong one */
    distinct->count = vector(INT64, 1, of.length);
    distinct->ids = vector(INT64, of.length, 0);
    distinct->order = vector(INT32, of.length, of.length);
    distinct->numbers = vector(INT32, of.length, of.length);
    RUN(distinct_ids, distinct, ids, offsets, count);
    damaged |= !succeeded;
    const scatterops_array *values = output(of, succeeded ? *distinct->count : pick_count());
    RUN(embedding_bag_sparse_backward, values, by_bag, distinct, of.length, options);
}

void optimizers(shape of) {
    of = matrix_of(of);
    NEW(scatterops_optimizer_options, options);
    options->optimizer = (int32_t)mostly(pick(4));
    const int64_t width = options->optimizer == SCATTEROPS_ROWWISE_ADAGRAD ? 1 : of.inner;
    options->squares = *any_array(accumulator_of(of.dtype), 1, of.size, width, 0);
    options->means = *any_array(accumulator_of(of.dtype), 1, of.size, of.inner, 0);
    options->step = pick_count();
    options->grad_factor = pick(2) ? 1 : pick_real();
    options->lr = pick_real();
    options->eps = pick_real();
    options->lr_decay = pick_real();
    options->beta1 = pick(4) ? 0.9 : pick_real();
    options->beta2 = pick(4) ? 0.99 : pick_real();
    options->seed = pick(2) ? vector(INT64, 1, 100) : NULL;
    const scatterops_index *rows = pick(4) ? plain_index(of, true) : NULL;
    const scatterops_array *table = rows_of(of, of.size);
    const scatterops_array *grad = output(of, rows ? of.length : of.size);
    RUN(optimizer_step, table, grad, rows, options);
}
