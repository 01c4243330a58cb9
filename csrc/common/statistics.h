/* Softmax, logsumexp, the standard deviation, and their gradients.
 *
 * A first pass reduces each group to a "summary" of two numbers. Summaries of parts of a group can
 * be merged, as in online softmax and in Welford's variance. The summary is then finalized: either
 * to the group's result, or to two terms from which a second pass computes each entry's result. */
#ifndef SO_COMMON_STATISTICS_H
#define SO_COMMON_STATISTICS_H

#include <math.h>

#include "common/types.h"

typedef enum so_summary_kind {
    SO_EXPONENTIALS, /* the maximum, and the sum of exp(x - maximum) */
    SO_MOMENTS,      /* the mean, and the sum of squared deviations */
    SO_PRODUCTS,     /* the sum of grad * x */
    SO_GRADIENTS     /* the sum of grad, and whether any x is above -inf */
} so_summary_kind;

typedef struct so_statistic {
    int32_t kind; /* a scatterops_statistic_kind */
    bool backward;
    double correction;
} so_statistic;

typedef struct so_statistic_job {
    so_statistic statistic;
    scatterops_array out, src;
    /* For a backward pass: a row for each entry, with the strides of src, or one for each group. */
    scatterops_array grad;
    so_entries runs;    /* sorted */
    so_entries entries; /* in the caller's order, with ids */
} so_statistic_job;

SO_INLINE bool so_is_softmax(so_statistic statistic) {
    return statistic.kind <= SCATTEROPS_LOG_SOFTMAX;
}

/* Whether the output has a row for each entry, and so takes a second pass. */
SO_INLINE bool so_has_result_per_entry(so_statistic statistic) {
    return statistic.backward || so_is_softmax(statistic);
}

SO_INLINE so_summary_kind so_summary_for(so_statistic statistic) {
    if (statistic.backward && so_is_softmax(statistic))
        return statistic.kind == SCATTEROPS_SOFTMAX ? SO_PRODUCTS : SO_GRADIENTS;
    return statistic.kind == SCATTEROPS_STD ? SO_MOMENTS : SO_EXPONENTIALS;
}

/* The result of an entry in no group. */
SO_INLINE float so_ungrouped_value(so_statistic statistic) {
    return statistic.kind == SCATTEROPS_LOG_SOFTMAX && !statistic.backward ? -INFINITY : 0;
}

#ifdef __CUDACC__
SO_INLINE float so_float32_exp(float x) {
    return expf(x);
}
#else
/* As accurate as expf, but a loop over it vectorises. */
SO_INLINE double so_float32_exp(double x) {
    const double limit = 200; /* far past the range of float32 */
    /* adding this leaves the nearest integer in the low bits */
    const double rounder = 0x1.8p52;
    const double bounded = x < -limit ? -limit : x > limit ? limit : x;
    union {
        double value;
        uint64_t bits;
    } power = {bounded * 1.4426950408889634 + rounder};
    const double rest = bounded - (power.value - rounder) * 0.6931471805599453;
    power.bits = (power.bits + 1023) << 52;
    const double square = rest * rest; /* the Taylor series, in two independent halves */
    const double low = (1 + rest) + square * (1.0 / 2 + rest * (1.0 / 6));
    const double high =
        (1.0 / 24 + rest * (1.0 / 120)) + square * (1.0 / 720 + rest * (1.0 / 5040));
    return x < -limit ? 0 : (low + square * square * high) * power.value;
}
#endif

/* The formulas for summaries of type S. `single_precision` allows exponentials that are only as
 * accurate as float32. */
#define SO_SUMMARIES(S)                                                                            \
    typedef struct so_summary_##S {                                                                \
        S first, second;                                                                           \
    } so_summary_##S;                                                                              \
                                                                                                   \
    SO_INLINE S so_exp_##S(S x, bool single_precision) {                                           \
        return single_precision ? (S)so_float32_exp(x) : (S)exp((double)x);                        \
    }                                                                                              \
                                                                                                   \
    SO_INLINE so_summary_##S so_summary_of_##S(so_summary_kind kind, S x, S grad) {                \
        const so_summary_##S summary = {                                                           \
            kind == SO_PRODUCTS    ? grad * x                                                      \
            : kind == SO_GRADIENTS ? grad                                                          \
                                   : x,                                                            \
            (S)(kind == SO_GRADIENTS ? x != -INFINITY : kind == SO_EXPONENTIALS)};                 \
        return summary;                                                                            \
    }                                                                                              \
                                                                                                   \
    /* `count` is the number of entries in `a`, and `later_fraction` the fraction of all entries   \
     * that are in `b`. */                                                                         \
    SO_INLINE so_summary_##S so_merge_##S(so_summary_kind kind, so_summary_##S a,                  \
                                          so_summary_##S b, S count, S later_fraction,             \
                                          bool single_precision) {                                 \
        so_summary_##S both = {a.first + b.first, a.second + b.second};                            \
        const S step = a.first == b.first ? 0 : b.first - a.first;                                 \
        if (kind == SO_EXPONENTIALS) {                                                             \
            const S rescale = so_exp_##S(step > 0 ? -step : step, single_precision);               \
            both.first = step > 0 ? b.first : a.first;                                             \
            both.second =                                                                          \
                (step > 0 ? a.second : b.second) * rescale + (step > 0 ? b.second : a.second);     \
        } else if (kind == SO_MOMENTS) {                                                           \
            both.first = a.first + step * later_fraction;                                          \
            both.second += /* NaN if the mean is infinite */                                       \
                step * step * count * later_fraction + (both.first - both.first);                  \
        }                                                                                          \
        return both;                                                                               \
    }                                                                                              \
                                                                                                   \
    /* Gives the group's result in `first`, or the two terms for a second pass. `grad` is the      \
     * gradient of the group's result. */                                                          \
    SO_INLINE so_summary_##S so_finalize_##S(so_statistic statistic, so_summary_##S summary,       \
                                             int64_t count, S grad) {                              \
        const so_summary_kind kind = so_summary_for(statistic);                                    \
        const so_summary_##S zeros = {0, 0};                                                       \
        if (kind == SO_MOMENTS) {                                                                  \
            const S degrees_of_freedom = (S)((double)count - statistic.correction);                \
            if (degrees_of_freedom <= 0 || summary.second == 0)                                    \
                return zeros;                                                                      \
            const S deviation = (S)sqrt((double)(summary.second / degrees_of_freedom));            \
            summary.first = statistic.backward ? summary.first : deviation;                        \
            summary.second = grad / (degrees_of_freedom * deviation);                              \
        } else if (kind == SO_EXPONENTIALS && !so_has_result_per_entry(statistic)) {               \
            summary.first += (S)log((double)summary.second);                                       \
        } else if (kind == SO_EXPONENTIALS) {                                                      \
            if (summary.first == -INFINITY && summary.second == summary.second)                    \
                return zeros;                                                                      \
            const S sum = summary.first == INFINITY ? (S)NAN : summary.second;                     \
            summary.second = statistic.kind == SCATTEROPS_LOG_SOFTMAX                              \
                                 ? (S)log((double)sum)                                             \
                                 : (statistic.backward ? grad : 1) / sum;                          \
        }                                                                                          \
        return summary;                                                                            \
    }                                                                                              \
                                                                                                   \
    /* The second pass. `grad` is the gradient of the entry's result. */                           \
    SO_INLINE S so_entry_result_##S(so_statistic statistic, so_summary_##S terms, S x, S grad,     \
                                    bool single_precision) {                                       \
        const so_summary_kind kind = so_summary_for(statistic);                                    \
        if (kind == SO_PRODUCTS)                                                                   \
            return x * (grad - terms.first);                                                       \
        if (kind == SO_GRADIENTS)                                                                  \
            return terms.second > 0 ? grad - so_exp_##S(x, single_precision) * terms.first : 0;    \
        if (kind == SO_MOMENTS)                                                                    \
            return terms.second == 0 ? 0 : (x - terms.first) * terms.second;                       \
        if (statistic.kind == SCATTEROPS_LOG_SOFTMAX)                                              \
            return x - terms.first - terms.second;                                                 \
        return so_exp_##S(x - terms.first, single_precision) * terms.second;                       \
    }
SO_SUMMARIES(float)  /* NOLINT(misc-redundant-expression) */
SO_SUMMARIES(double) /* NOLINT(misc-redundant-expression) */
#undef SO_SUMMARIES

#endif
