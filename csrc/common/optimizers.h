/* An optimizer's step on some rows of a table: the arithmetic of one element. */
#ifndef SO_COMMON_OPTIMIZERS_H
#define SO_COMMON_OPTIMIZERS_H

#include <math.h>

#include "common/fault.h"
#include "common/random.h"
#include "common/types.h"

/* X(enum suffix, ...) for each scatterops_optimizer. */
#define SO_OPTIMIZERS(X, ...)                                                                      \
    X(SGD, __VA_ARGS__)                                                                            \
    X(ADAGRAD, __VA_ARGS__) X(ROWWISE_ADAGRAD, __VA_ARGS__) X(SPARSE_ADAM, __VA_ARGS__)

/* The numbers that all elements of a step share. */
typedef struct so_step_constants {
    double grad_factor;
    double rate; /* the learning rate, with Adagrad's decay or Adam's bias correction */
    double eps;
    double mean_gain, square_gain; /* Adam's 1 - beta1 and 1 - beta2 */
} so_step_constants;

typedef struct so_optimizer_job {
    int32_t optimizer; /* a scatterops_optimizer */
    scatterops_array table, squares, means;
    scatterops_array grad;
    so_entries rows; /* the table's row for each row of grad */
    so_step_constants constants;
    const int64_t *seed; /* on the device; null to round to nearest */
} so_optimizer_job;

/* Whether the optimizer has that state for each element. */
#define SO_HAS_SQUARES(optimizer)                                                                  \
    ((optimizer) == SCATTEROPS_ADAGRAD || (optimizer) == SCATTEROPS_SPARSE_ADAM)
#define SO_HAS_MEANS(optimizer) ((optimizer) == SCATTEROPS_SPARSE_ADAM)

/* Ids must rise, which shows that no two threads get the same row. */
SO_INLINE so_index_error so_check_rising_id(so_ids ids, int64_t position, int64_t size) {
    so_index_error error = so_check_sorted_id(ids, position, size);
    if (!error.kind && error.value >= 0 && position > 0 &&
        so_get(ids, position - 1) == error.value) {
        error.kind = SO_ID_UNSORTED;
        error.bound = error.value;
    }
    return error.kind == SO_ID_UNSORTED ? so_error_as(SO_ID_NOT_RISING, error) : error;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type */

/* so_stepped_A gives an element's new value, and updates its state. Under row-wise Adagrad,
 * `square` is the state of the whole row, which so_row_square_A has updated already. */
#define SO_DEFINE_STEP(A, root)                                                                    \
    SO_INLINE A so_stepped_##A(int32_t optimizer, const so_step_constants *constants, A value,     \
                               A grad, A *square, A *mean) {                                       \
        A direction = grad *= (A)constants->grad_factor;                                           \
        if (optimizer == SCATTEROPS_ADAGRAD)                                                       \
            *square += grad * grad;                                                                \
        if (optimizer == SCATTEROPS_SPARSE_ADAM) {                                                 \
            direction = *mean += (grad - *mean) * (A)constants->mean_gain;                         \
            *square += (grad * grad - *square) * (A)constants->square_gain;                        \
        }                                                                                          \
        if (optimizer != SCATTEROPS_SGD)                                                           \
            direction /= root(*square) + (A)constants->eps;                                        \
        return value - (A)constants->rate * direction;                                             \
    }                                                                                              \
    SO_INLINE A so_row_square_##A(const so_step_constants *constants, A square,                    \
                                  double sum_of_squares, int64_t width) {                          \
        const double factor = constants->grad_factor;                                              \
        return square + (A)(factor * factor * sum_of_squares / (double)width);                     \
    }
SO_DEFINE_STEP(float, sqrtf)
SO_DEFINE_STEP(double, sqrt)
#undef SO_DEFINE_STEP

/* NOLINTEND(bugprone-macro-parentheses) */

/* ---- Stochastic rounding ---- */

/* One draw serves this many adjacent columns, with 16 bits for each. */
enum { SO_COLUMNS_PER_DRAW = 4 };

SO_INLINE uint64_t so_draw(int64_t seed, int64_t row, int64_t width, int64_t column) {
    const int64_t draws = (width + SO_COLUMNS_PER_DRAW - 1) / SO_COLUMNS_PER_DRAW;
    const uint64_t bits = so_random_bits(seed, row * draws + column / SO_COLUMNS_PER_DRAW);
    return bits ^ bits >> 31;
}

/* The column's share of a draw, as a number that is uniform between 0 and 1. */
SO_INLINE float so_uniform(uint64_t draw, int64_t column) {
    return ((float)(uint16_t)(draw >> column % SO_COLUMNS_PER_DRAW * 16) + 0.5F) * 0x1p-16F;
}

/* so_round_randomly_NAME picks one of the two numbers of a half type around `value`, with chances
 * that make `value` the expected result. A `uniform` of 1 picks the nearer one. */
#define SO_DEFINE_ROUNDING(name)                                                                   \
    SO_INLINE uint16_t so_round_randomly_##name(float value, float uniform) {                      \
        const uint16_t nearer = so_to_##name(value);                                               \
        const float rounded = so_from_##name(nearer);                                              \
        /* Adding 1 to the bits gives the next number away from zero. */                           \
        const uint16_t farther = (uint16_t)(nearer + (fabsf(value) > fabsf(rounded) ? 1 : -1));    \
        const float gap = fabsf(so_from_##name(farther) - rounded);                                \
        return uniform * gap < fabsf(value - rounded) ? farther : nearer;                          \
    }
SO_DEFINE_ROUNDING(float16)
SO_DEFINE_ROUNDING(bfloat16)
#undef SO_DEFINE_ROUNDING

/* The other float types are their own accumulators. */
#define so_round_randomly_float32(value, uniform) (value)
#define so_round_randomly_float64(value, uniform) (value)

#endif
