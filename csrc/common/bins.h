/* The edges of a histogram, and the bin of a sample.
 *
 * The edges alone decide a bin. Between even ones, a product first narrows it down to the bins that
 * rounding leaves in doubt, which is nearly always one. */
#ifndef SO_COMMON_BINS_H
#define SO_COMMON_BINS_H

#include <float.h>

#include "common/fault.h"
#include "common/types.h"

/* Counts the samples in each bin, or gives each its bin. Without edges, a sample is an id. */
typedef struct so_bin_job {
    scatterops_array samples;
    scatterops_bins bins;
    int64_t *counts;
    int32_t *ids; /* in place of counts */
} so_bin_job;

/* The least and the greatest finite sample, as marks that only ever rise from 0. */
typedef struct so_extremes {
    uint64_t low, high;
} so_extremes;

/* A number that sorts as the value does, and is neither 0 nor all ones. */
SO_INLINE uint64_t so_mark(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits >> 63 ? ~bits : bits | UINT64_C(1) << 63;
}

SO_INLINE double so_marked(uint64_t mark) {
    const uint64_t bits = mark >> 63 ? mark ^ UINT64_C(1) << 63 : ~mark;
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Of samples from `low` to `high`; there are none if those are the wrong way round. */
SO_INLINE so_extremes so_extremes_of(double low, double high) {
    const so_extremes extremes = {low <= high ? ~so_mark(low) : 0, low <= high ? so_mark(high) : 0};
    return extremes;
}

/* Even edges, as NumPy's linspace makes them. A range too wide for a double is halved. */
typedef struct so_spacing {
    double low, step, unit, high;
} so_spacing;

SO_INLINE so_spacing so_spacing_of(const scatterops_bins *bins, const so_extremes *found) {
    double low = bins->low;
    double high = bins->high;
    if (bins->spacing == SCATTEROPS_FOUND_RANGE) {
        low = found->high ? so_marked(~found->low) : 0;
        high = found->high ? so_marked(found->high) : 1;
    }
    if (low == high) {
        low -= 0.5;
        high += 0.5;
    }
    const double unit = high - low > DBL_MAX ? 2 : 1;
    const so_spacing spacing = {low / unit, (high / unit - low / unit) / (double)bins->count, unit,
                                high};
    return spacing;
}

/* For any edge but the last, which is `high`. */
SO_INLINE double so_even_edge(const so_spacing *spacing, int32_t at) {
    const double edge = (at * spacing->step + spacing->low) * spacing->unit;
    return edge < spacing->high ? edge : spacing->high;
}

/* X(type, its largest value, its smallest normal one, the gap after 1, how many such gaps at the
 * range's magnitude an even edge can be off) */
#define SO_EDGE_TYPES(X)                                                                           \
    X(float, FLT_MAX, FLT_MIN, FLT_EPSILON, 2)                                                     \
    X(double, DBL_MAX, DBL_MIN, DBL_EPSILON, 8)                                                    \
    X(int64_t, INT64_MAX, 1, 1, 1)

/* Writes an even edge, or judges a given one against the next. */
SO_INLINE so_finding so_settle_edge(const scatterops_bins *bins, const so_spacing *spacing,
                                    int64_t at) {
    so_finding finding = {SO_NO_FAULT, at, 0, 0};
#define SO_EDGE(E, ...)                                                                            \
    if (bins->dtype == SO_DTYPE_##E && bins->spacing != SCATTEROPS_GIVEN_EDGES)                    \
        ((E *)bins->edges)[at] =                                                                   \
            (E)(at < bins->count ? so_even_edge(spacing, (int32_t)at) : spacing->high);            \
    else if (bins->dtype == SO_DTYPE_##E && at < bins->count &&                                    \
             !(((E *)bins->edges)[at] <= ((E *)bins->edges)[at + 1]))                              \
        finding.kind = SO_EDGE_FALLS;
    SO_EDGE_TYPES(SO_EDGE)
#undef SO_EDGE
    return finding;
}

enum {
    SO_CACHED_EDGES = 1 << 16, /* more even edges are computed again, and not read */
    SO_EXACT_BINS = 1 << 24    /* a float holds every bin's number up to here */
};

/* The bins that a sample may be in. */
typedef struct so_doubt {
    int32_t low, high;
} so_doubt;

/* For each type of edge: a rule, so_rule_of, so_is_inside, so_doubt_of, so_halve and so_decide. */
#define SO_RULE(E, largest, smallest, gap, edge_gaps)                                              \
    typedef struct so_rule_##E {                                                                   \
        E first, last;                                                                             \
        bool closed;                                                                               \
        E scale, margin, top; /* a bin is within the margin of (x - first) * scale */              \
        int32_t count;                                                                             \
        const E *edges; /* null: compute them */                                                   \
        so_spacing spacing;                                                                        \
    } so_rule_##E;                                                                                 \
                                                                                                   \
    SO_INLINE so_rule_##E so_rule_of_##E(const scatterops_bins *bins, so_spacing spacing) {        \
        const E *edges = (const E *)bins->edges;                                                   \
        const bool even = bins->spacing != SCATTEROPS_GIVEN_EDGES;                                 \
        const E first = edges[0];                                                                  \
        const E last = edges[bins->count];                                                         \
        const double count = (double)bins->count;                                                  \
        const double span = (double)last - (double)first;                                          \
        const double magnitude = (double)(last + first > 0 ? last : -first) + (smallest);          \
        const double margin = (gap) * ((edge_gaps) * (magnitude / span) + 3) * count;              \
        const bool estimates = even && span < (double)(largest) / 8 && margin < count &&           \
                               count / span < (double)(largest);                                   \
        const so_rule_##E rule = {                                                                 \
            SO_DTYPE_##E != SCATTEROPS_INT64 && first < -(largest) ? -(largest) : first,           \
            last > (largest) ? (largest) : last,                                                   \
            bins->closed || last > (largest),                                                      \
            (E)(estimates ? count / span : 0),                                                     \
            (E)(estimates ? margin : 2 * count),                                                   \
            (E)so_min(bins->count - 1, SO_EXACT_BINS),                                             \
            (int32_t)bins->count,                                                                  \
            even && bins->count > SO_CACHED_EDGES ? NULL : edges,                                  \
            spacing};                                                                              \
        return rule;                                                                               \
    }                                                                                              \
                                                                                                   \
    SO_INLINE bool so_is_inside_##E(const so_rule_##E *rule, E x) {                                \
        return (x >= rule->first) & ((x < rule->last) | (rule->closed & (x == rule->last)));       \
    }                                                                                              \
                                                                                                   \
    /* Gives bins that exist for any x. A NaN from an overflow leaves all of them in doubt. */     \
    SO_INLINE so_doubt so_doubt_of_##E(const so_rule_##E *rule, E x) {                             \
        const E position = SO_DTYPE_##E == SCATTEROPS_INT64 ? 0 : (x - rule->first) * rule->scale; \
        const E below = position - rule->margin > 0 ? position - rule->margin : 0;                 \
        const E above = position + rule->margin < rule->top ? position + rule->margin : rule->top; \
        const int32_t high = (int32_t)(above < 0 ? 0 : above);                                     \
        const so_doubt doubt = {(int32_t)(below < rule->top ? below : rule->top),                  \
                                high == SO_EXACT_BINS ? rule->count - 1 : high};                   \
        return doubt;                                                                              \
    }                                                                                              \
                                                                                                   \
    /* Keeps a bin that is certain, for an x inside. */                                            \
    SO_INLINE so_doubt so_halve_##E(const so_rule_##E *rule, E x, so_doubt doubt) {                \
        const int32_t at = doubt.high - ((doubt.high - doubt.low) >> 1);                           \
        const E edge = rule->edges ? rule->edges[at] : (E)so_even_edge(&rule->spacing, at);        \
        const int32_t below = -(int32_t)(x < edge); /* a mask, as a branch would be a guess */     \
        const so_doubt half = {at + ((doubt.low - at) & below),                                    \
                               doubt.high + ((at - 1 - doubt.high) & below)};                      \
        return half;                                                                               \
    }                                                                                              \
                                                                                                   \
    SO_INLINE int32_t so_decide_##E(const so_rule_##E *rule, E x, so_doubt doubt) {                \
        while (doubt.low < doubt.high)                                                             \
            doubt = so_halve_##E(rule, x, doubt);                                                  \
        return doubt.low;                                                                          \
    }
SO_EDGE_TYPES(SO_RULE)
#undef SO_RULE

#endif
