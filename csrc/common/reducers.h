/* The reductions. A mean is a sum that is divided when it is stored, and assignment is a copy. */
#ifndef SO_COMMON_REDUCERS_H
#define SO_COMMON_REDUCERS_H

#include "common/base.h"

/* Reductions that combine all entries by an operator: X(enum suffix, operator, identity, ...). An
 * empty group gets the identity. Further arguments are passed on to X. */
#define SO_ARITHMETIC_REDUCTIONS(X, ...)                                                           \
    X(SUM, +, 0, __VA_ARGS__)                                                                      \
    X(PROD, *, 1, __VA_ARGS__)

/* Reductions that select one entry: X(enum suffix, comparison by which the earlier entry stays,
 * ...). An empty group gets 0. */
#define SO_SELECTING_REDUCTIONS(X, ...)                                                            \
    X(MIN, <=, __VA_ARGS__)                                                                        \
    X(MAX, >=, __VA_ARGS__)

/* One past the last scatterops_reduce. */
#define SO_ONE_MORE(...) +1 /* NOLINT(bugprone-macro-parentheses) */
enum {
    SO_REDUCE_COUNT = 2 /* MEAN and ASSIGN */ SO_ARITHMETIC_REDUCTIONS(SO_ONE_MORE, )
        SO_SELECTING_REDUCTIONS(SO_ONE_MORE, )
};
#undef SO_ONE_MORE

/* Whether a later entry replaces an earlier one. A NaN replaces any number, and then stays. */
#define SO_LATER_WINS(earlier, stays, later) (!((earlier)stays(later)) & ((earlier) == (earlier)))

SO_INLINE bool so_is_selecting(int32_t reduce) {
#define SO_SELECTING(NAME, ...) || reduce == SCATTEROPS_##NAME
    return false SO_SELECTING_REDUCTIONS(SO_SELECTING, );
#undef SO_SELECTING
}

SO_INLINE int so_empty_value(int32_t reduce) {
#define SO_ARITHMETIC(NAME, op, identity, ...)                                                     \
    if (reduce == SCATTEROPS_##NAME)                                                               \
        return identity;
    SO_ARITHMETIC_REDUCTIONS(SO_ARITHMETIC, )
#undef SO_ARITHMETIC
    return 0;
}

/* The mean, for each accumulator type. The integer one rounds down. */

SO_INLINE float so_mean_float(float sum, int64_t count) {
    return sum / (float)count;
}

SO_INLINE double so_mean_double(double sum, int64_t count) {
    return sum / (double)count;
}

SO_INLINE int64_t so_mean_int64_t(int64_t sum, int64_t count) {
    const int64_t quotient = sum / count;
    return quotient - (quotient * count > sum);
}

#endif
