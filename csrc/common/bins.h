/* The edges of a histogram, and the bin of a sample.
 *
 * A sample's bin is defined by comparing it with the edges. With evenly spaced edges, a
 * multiplication estimates the bin, and only a sample within rounding error of an edge needs the
 * comparison. */
#ifndef SO_COMMON_BINS_H
#define SO_COMMON_BINS_H

#include <float.h>

#include "common/fault.h"
#include "common/types.h"

/* Counts the samples in each bin, or writes each sample's bin. Without edges, as in bincount, each
 * sample is the number of its bin. */
typedef struct so_bin_job {
    scatterops_array samples;
    scatterops_bins bins;
    int64_t *counts;
    int32_t *ids; /* if not null, receives each sample's bin, and `counts` is null */
} so_bin_job;

/* The least and the greatest finite sample, as sortable bits. Those of `low` are inverted, so that
 * both fields start at 0 and are updated by an atomic maximum. */
typedef struct so_extremes {
    uint64_t low, high;
} so_extremes;

/* An unsigned integer that sorts as `value` does. For a finite value it is neither 0 nor all
 * ones. */
SO_INLINE uint64_t so_sortable_bits(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits >> 63 ? ~bits : bits | UINT64_C(1) << 63;
}

SO_INLINE double so_from_sortable_bits(uint64_t bits_to_sort) {
    const uint64_t bits = bits_to_sort >> 63 ? bits_to_sort ^ UINT64_C(1) << 63 : ~bits_to_sort;
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The extremes of samples from `low` to `high`. If low > high, there are no samples. */
SO_INLINE so_extremes so_extremes_of(double low, double high) {
    const so_extremes extremes = {low <= high ? ~so_sortable_bits(low) : 0,
                                  low <= high ? so_sortable_bits(high) : 0};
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
        low = found->high ? so_from_sortable_bits(~found->low) : 0;
        high = found->high ? so_from_sortable_bits(found->high) : 1;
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

/* X(type, its largest value, its smallest normal value, its epsilon, the rounding error of an even
 * edge in epsilons of the range's magnitude) */
#define SO_EDGE_TYPES(X)                                                                           \
    X(float, FLT_MAX, FLT_MIN, FLT_EPSILON, 2)                                                     \
    X(double, DBL_MAX, DBL_MIN, DBL_EPSILON, 8)                                                    \
    X(int64_t, INT64_MAX, 1, 1, 1)

/* Writes even edge number `at` or, if the caller gave the edges, checks it against the next. */
SO_INLINE so_index_error so_write_or_check_edge(const scatterops_bins *bins,
                                                const so_spacing *spacing, int64_t at) {
    so_index_error error = {SO_NO_FAULT, at, 0, 0};
#define SO_EDGE(E, ...)                                                                            \
    if (bins->dtype == SO_DTYPE_##E && bins->spacing != SCATTEROPS_GIVEN_EDGES)                    \
        ((E *)bins->edges)[at] =                                                                   \
            (E)(at < bins->count ? so_even_edge(spacing, (int32_t)at) : spacing->high);            \
    else if (bins->dtype == SO_DTYPE_##E && at < bins->count &&                                    \
             !(((E *)bins->edges)[at] <= ((E *)bins->edges)[at + 1]))                              \
        error.kind = SO_EDGE_FALLS;
    SO_EDGE_TYPES(SO_EDGE)
#undef SO_EDGE
    return error;
}

enum {
    /* with more even edges, computing one is cheaper than reading it */
    SO_CACHED_EDGES = 1 << 16,
    SO_EXACT_BINS = 1 << 24 /* a float holds every bin's number up to here */
};

/* The candidates for a sample's bin, from `low` to `high` inclusive. */
typedef struct so_bin_range {
    int32_t low, high;
} so_bin_range;

/* For each type of edge: so_binning holds the constants, so_is_inside tests the range,
 * so_candidate_bins estimates a sample's bin, and so_search_bin settles it by calls of
 * so_bisect. */
#define SO_BINNING(E, largest, smallest, gap, edge_gaps)                                           \
    typedef struct so_binning_##E {                                                                \
        E first, last;                                                                             \
        bool closed;                                                                               \
        E scale, margin, top; /* a bin is within the margin of (x - first) * scale */              \
        int32_t count;                                                                             \
        const E *edges; /* if null, edges are computed from `spacing` */                           \
        so_spacing spacing;                                                                        \
    } so_binning_##E;                                                                              \
                                                                                                   \
    SO_INLINE so_binning_##E so_binning_of_##E(const scatterops_bins *bins, so_spacing spacing) {  \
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
        const so_binning_##E binning = {                                                           \
            SO_DTYPE_##E != SCATTEROPS_INT64 && first < -(largest) ? -(largest) : first,           \
            last > (largest) ? (largest) : last,                                                   \
            bins->closed || last > (largest),                                                      \
            (E)(estimates ? count / span : 0),                                                     \
            (E)(estimates ? margin : 2 * count),                                                   \
            (E)so_min(bins->count - 1, SO_EXACT_BINS),                                             \
            (int32_t)bins->count,                                                                  \
            even && bins->count > SO_CACHED_EDGES ? NULL : edges,                                  \
            spacing};                                                                              \
        return binning;                                                                            \
    }                                                                                              \
                                                                                                   \
    SO_INLINE bool so_is_inside_##E(const so_binning_##E *binning, E x) {                          \
        return (x >= binning->first) &                                                             \
               ((x < binning->last) | (binning->closed & (x == binning->last)));                   \
    }                                                                                              \
                                                                                                   \
    /* The candidates are valid bins for any x. If the estimate overflows, all bins are            \
     * candidates. */                                                                              \
    SO_INLINE so_bin_range so_candidate_bins_##E(const so_binning_##E *binning, E x) {             \
        const E position =                                                                         \
            SO_DTYPE_##E == SCATTEROPS_INT64 ? 0 : (x - binning->first) * binning->scale;          \
        const E below = position - binning->margin > 0 ? position - binning->margin : 0;           \
        const E above =                                                                            \
            position + binning->margin < binning->top ? position + binning->margin : binning->top; \
        const int32_t high = (int32_t)(above < 0 ? 0 : above);                                     \
        const so_bin_range candidates = {(int32_t)(below < binning->top ? below : binning->top),   \
                                         high == SO_EXACT_BINS ? binning->count - 1 : high};       \
        return candidates;                                                                         \
    }                                                                                              \
                                                                                                   \
    /* Halves the candidates of an x within the range. A single candidate stays as it is. */       \
    SO_INLINE so_bin_range so_bisect_##E(const so_binning_##E *binning, E x,                       \
                                         so_bin_range candidates) {                                \
        const int32_t at = candidates.high - ((candidates.high - candidates.low) >> 1);            \
        const E edge =                                                                             \
            binning->edges ? binning->edges[at] : (E)so_even_edge(&binning->spacing, at);          \
        const int32_t below = -(int32_t)(x < edge); /* a mask, as a branch would mispredict */     \
        const so_bin_range half = {at + ((candidates.low - at) & below),                           \
                                   candidates.high + ((at - 1 - candidates.high) & below)};        \
        return half;                                                                               \
    }                                                                                              \
                                                                                                   \
    SO_INLINE int32_t so_search_bin_##E(const so_binning_##E *binning, E x,                        \
                                        so_bin_range candidates) {                                 \
        while (candidates.low < candidates.high)                                                   \
            candidates = so_bisect_##E(binning, x, candidates);                                    \
        return candidates.low;                                                                     \
    }
SO_EDGE_TYPES(SO_BINNING)
#undef SO_BINNING

#endif
