/* Squared distances to all 32 children of a leaf or a node, in loops that vectorise. They follow
 * the arithmetic of common/neighbors.h, and only then widen the results to double. */
#ifndef SO_CPU_DISTANCES_H
#define SO_CPU_DISTANCES_H

#include "cpu/cpu.h"

/* What is measured from: a query, and the offset of one periodic image. */
typedef struct so_probe {
    double at[3], offset[3];
    double limit;
} so_probe;

enum { SO_FEATURE_CHUNK = 64 };

/* The first two give a bit for each child that is within the limit. `squares` may be null. The
 * third is for more than three dimensions: it measures from `count` queries to one leaf. */
#define SO_DISTANCES(T)                                                                            \
    static inline uint32_t so_within_limit_##T(const T *own, T limit, double *squares) {           \
        uint32_t found = 0;                                                                        \
        for (uint32_t lane = 0; lane < SO_FANOUT; ++lane)                                          \
            found |= (uint32_t)(own[lane] <= limit) << lane;                                       \
        for (int lane = 0; squares && lane < SO_FANOUT; ++lane)                                    \
            squares[lane] = own[lane];                                                             \
        return found;                                                                              \
    }                                                                                              \
                                                                                                   \
    static inline uint32_t so_measure_leaf_##T(const so_leaf_##T *leaf, const so_probe *probe,     \
                                               double *squares) {                                  \
        T own[SO_FANOUT];                                                                          \
        for (int lane = 0; lane < SO_FANOUT; ++lane) {                                             \
            const T x = leaf->at[0][lane] - (T)probe->at[0] + (T)probe->offset[0];                 \
            const T y = leaf->at[1][lane] - (T)probe->at[1] + (T)probe->offset[1];                 \
            const T z = leaf->at[2][lane] - (T)probe->at[2] + (T)probe->offset[2];                 \
            own[lane] = x * x + y * y + z * z;                                                     \
        }                                                                                          \
        return so_within_limit_##T(own, (T)probe->limit, squares);                                 \
    }                                                                                              \
                                                                                                   \
    static inline T so_gap_##T(const so_node_##T *node, const so_probe *probe, int axis,           \
                               int lane) {                                                         \
        const T below = node->low[axis][lane] - (T)probe->at[axis] + (T)probe->offset[axis];       \
        const T above = -(node->high[axis][lane] - (T)probe->at[axis] + (T)probe->offset[axis]);   \
        const T gap = below > above ? below : above;                                               \
        return gap > 0 ? gap : 0;                                                                  \
    }                                                                                              \
                                                                                                   \
    static inline uint32_t so_measure_node_##T(const so_node_##T *node, const so_probe *probe,     \
                                               double *squares) {                                  \
        T own[SO_FANOUT];                                                                          \
        for (int lane = 0; lane < SO_FANOUT; ++lane) {                                             \
            const T x = so_gap_##T(node, probe, 0, lane);                                          \
            const T y = so_gap_##T(node, probe, 1, lane);                                          \
            const T z = so_gap_##T(node, probe, 2, lane);                                          \
            own[lane] = x * x + y * y + z * z;                                                     \
        }                                                                                          \
        return so_within_limit_##T(own, (T)probe->limit, squares);                                 \
    }                                                                                              \
                                                                                                   \
    static inline void so_measure_features_##T(const so_point_tree *tree, int64_t leaf,            \
                                               const scatterops_array *queries, int64_t first,     \
                                               int count, double(*squares)[SO_FANOUT]) {           \
        const scatterops_array points = tree->points.rows;                                         \
        const scatterops_array asking = *queries;                                                  \
        T sums[SO_FANOUT][SO_FANOUT];                                                              \
        T columns[SO_FEATURE_CHUNK][SO_FANOUT];                                                    \
        memset(sums, 0, count * sizeof *sums);                                                     \
        for (int64_t start = 0; start < points.inner; start += SO_FEATURE_CHUNK) {                 \
            const int axes = (int)so_min(SO_FEATURE_CHUNK, points.inner - start);                  \
            for (int lane = 0; lane < SO_FANOUT; ++lane) {                                         \
                const int64_t row = so_min(leaf * SO_FANOUT + lane, points.rows - 1);              \
                for (int axis = 0; axis < axes; ++axis)                                            \
                    columns[axis][lane] = (T)so_coordinate(&points, row, start + axis);            \
            }                                                                                      \
            for (int query = 0; query < count; ++query) {                                          \
                T row[SO_FEATURE_CHUNK];                                                           \
                for (int axis = 0; axis < axes; ++axis)                                            \
                    row[axis] = (T)so_coordinate(&asking, first + query, start + axis);            \
                for (int axis = 0; axis < axes; ++axis)                                            \
                    for (int lane = 0; lane < SO_FANOUT; ++lane)                                   \
                        sums[query][lane] +=                                                       \
                            (columns[axis][lane] - row[axis]) * (columns[axis][lane] - row[axis]); \
            }                                                                                      \
        }                                                                                          \
        for (int query = 0; query < count; ++query)                                                \
            so_within_limit_##T(sums[query], 0, squares[query]);                                   \
    }
SO_DISTANCES(float)
SO_DISTANCES(double)
#undef SO_DISTANCES

/* Measures to the children of a leaf, which has height 0, or of a node. */
static inline uint32_t so_measure(const so_point_tree *tree, int height, int64_t node,
                                  const so_probe *probe, double *squares) {
    const void *level = tree->levels[height];
    if (so_is_double(tree))
        return height
                   ? so_measure_node_double((const so_node_double *)level + node, probe, squares)
                   : so_measure_leaf_double((const so_leaf_double *)level + node, probe, squares);
    return height ? so_measure_node_float((const so_node_float *)level + node, probe, squares)
                  : so_measure_leaf_float((const so_leaf_float *)level + node, probe, squares);
}

/* Each call is long, so inlining it would only slow the build. */
__attribute__((noinline)) SO_CPU_VECTORISED_TASK
so_measure_features(const so_point_tree *tree, int64_t leaf, const scatterops_array *queries,
                    int64_t first, int count, double (*squares)[SO_FANOUT]) {
    if (so_is_double(tree))
        so_measure_features_double(tree, leaf, queries, first, count, squares);
    else
        so_measure_features_float(tree, leaf, queries, first, count, squares);
}

/* The squared diagonal of a child's box. */
static inline double so_box_diagonal(const so_point_tree *tree, int height, int64_t node,
                                     int child) {
    const so_node_double *wide = tree->levels[height];
    const so_node_float *narrow = tree->levels[height];
    double sides[3];
    for (int axis = 0; axis < 3; ++axis)
        sides[axis] = so_is_double(tree)
                          ? wide[node].high[axis][child] - wide[node].low[axis][child]
                          : narrow[node].high[axis][child] - narrow[node].low[axis][child];
    return so_dot(sides, sides);
}

/* A bit for each child of a leaf or a node that holds a place of `range`. The node itself does. */
static inline uint32_t so_children_in(so_range range, int height, int64_t node) {
    const int shift = SO_FANOUT_BITS * height;
    const int64_t first = so_max((range.start >> shift) - node * SO_FANOUT, 0);
    const int64_t last = so_min(((range.end - 1) >> shift) - node * SO_FANOUT, SO_FANOUT - 1);
    return UINT32_MAX << first & UINT32_MAX >> (SO_FANOUT - 1 - last);
}

#endif
