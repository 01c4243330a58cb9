/* The search tree of a batch of point clouds.
 *
 * Each cloud's points are sorted by their cells along a Hilbert curve, so points that are close in
 * that order are close in space. A "place" is a position in that order, and a point's "number" is
 * its row in the caller's array. A leaf holds 32 consecutive places, and a node the bounding boxes
 * of 32 consecutive leaves or lower nodes. One warp, or a few vector instructions, thus test all
 * the children of a node at once. A leaf has as many points where they are dense as where they are
 * sparse, so the cost does not depend on a cell size.
 *
 * All clouds share one tree. Each keeps its range of places, and a search stays within that. Any
 * order gives the same pairs, so few points, and points of over three dimensions, are not sorted.
 */
#ifndef SO_COMMON_POINT_TREE_H
#define SO_COMMON_POINT_TREE_H

#include "common/lattice.h"

enum {
    SO_FANOUT_BITS = 5,
    SO_FANOUT = 1 << SO_FANOUT_BITS,
    SO_MAX_HEIGHT = 6, /* of the root; a leaf has height 0 */
};

/* A leaf holds wrapped points. One that is not finite has NaN coordinates, and ~number in place of
 * its number. A node also has the lowest number in each box. T is float, or double for float64. */
#define SO_TREE_TYPES(T)                                                                           \
    typedef struct so_leaf_##T {                                                                   \
        T at[3][SO_FANOUT];                                                                        \
        int32_t numbers[SO_FANOUT];                                                                \
    } so_leaf_##T;                                                                                 \
    typedef struct so_node_##T {                                                                   \
        T low[3][SO_FANOUT], high[3][SO_FANOUT];                                                   \
        int32_t lowest[SO_FANOUT];                                                                 \
    } so_node_##T;
SO_TREE_TYPES(float)
SO_TREE_TYPES(double)

/* The places of one cloud. */
typedef struct so_range {
    int32_t cloud, start, end;
} so_range;

/* Rows of coordinates, and their clouds: sorted ids, offsets, or with neither all in cloud 0. */
typedef struct so_points {
    scatterops_array rows;
    so_entries batch;
} so_points;

typedef struct so_point_tree {
    so_points points;
    so_lattice_job periodic;
    int32_t height;
    void *levels[SO_MAX_HEIGHT + 1]; /* by height: the leaves, and then the nodes */
    int32_t (*wraps)[3];             /* by number, as so_wrap gives them; null without a cell */

    /* Without `has_queries`, the points are their own queries, and are taken in sorted order. */
    bool has_queries;
    so_points queries;
    so_range *ranges;     /* null, or where each query searches; empty if it is not finite */
    int64_t *crowded_sum; /* with `ranges`; see so_search_job */
} so_point_tree;

/* How many leaves, or nodes of a height, hold `length` places. Height -1 gives the places. */
SO_INLINE int64_t so_nodes_at(int64_t length, int height) {
    return ((length - 1) >> (SO_FANOUT_BITS * (height + 1))) + 1;
}

/* The height of the lowest leaf or node that holds a whole range. */
SO_INLINE int so_common_height(so_range range) {
    int height = 0;
    for (uint32_t differs = (uint32_t)(range.start ^ (range.end - 1)); differs >>= SO_FANOUT_BITS;)
        ++height;
    return height;
}

SO_INLINE bool so_is_double(const so_point_tree *tree) {
    return tree->points.rows.dtype == SCATTEROPS_FLOAT64;
}

/* Whether the leaves hold all coordinates. If not, only their numbers are of use. */
SO_INLINE bool so_is_spatial(const so_point_tree *tree) {
    return tree->points.rows.inner <= 3;
}

SO_INLINE int32_t *so_leaf_numbers(const so_point_tree *tree, int64_t leaf) {
    return so_is_double(tree) ? ((so_leaf_double *)tree->levels[0])[leaf].numbers
                              : ((so_leaf_float *)tree->levels[0])[leaf].numbers;
}

SO_INLINE int32_t so_number_at(const so_point_tree *tree, int64_t place) {
    const int32_t stored = so_leaf_numbers(tree, place >> SO_FANOUT_BITS)[place & (SO_FANOUT - 1)];
    return stored < 0 ? ~stored : stored;
}

/* ---- Clouds ---- */

/* The cloud of a row, or -1. */
SO_INLINE int64_t so_cloud_of(const so_entries *batch, int64_t row) {
    if (batch->group.data)
        return so_safe_group(so_get(batch->group, row), batch->size);
    const so_frames frames = {batch->size, so_ids_at(batch->offsets, false)};
    return so_frame_of(frames, row);
}

/* This stays within the rows even if the batch is not sorted. */
SO_INLINE so_range so_range_of(const so_entries *batch, int64_t cloud) {
    so_range range = {0, 0, 0};
    if (!so_within(cloud, batch->size))
        return range;
    int64_t start = 0;
    int64_t end = batch->length;
    if (batch->group.data) {
        start = so_search(batch->group, 0, end, cloud);
        end = so_search(batch->group, start, end, cloud + 1);
    } else if (batch->offsets) {
        start = so_max(0, so_min(batch->offsets[cloud], end));
        end = so_max(start, so_min(batch->offsets[cloud + 1], end));
    }
    range.cloud = (int32_t)so_min(cloud, INT32_MAX);
    range.start = (int32_t)start;
    range.end = (int32_t)end;
    return range;
}

SO_INLINE so_index_error so_check_batch(const so_entries *batch, int64_t row, bool of_queries) {
    so_index_error error = {SO_NO_FAULT, 0, 0, 0};
    if (batch->group.data)
        error = so_check_sorted_id(batch->group, row, batch->size);
    if (error.kind == SO_ID_UNSORTED)
        return so_error_as(of_queries ? SO_QUERY_BATCH_UNSORTED : SO_BATCH_UNSORTED, error);
    return so_error_as(of_queries ? SO_QUERY_BATCH_OUT_OF_RANGE : SO_BATCH_OUT_OF_RANGE, error);
}

/* Null without a cell, and for cloud -1. */
SO_INLINE const so_lattice *so_lattice_of(const so_point_tree *tree, int64_t cloud) {
    const int64_t number = tree->periodic.count == 1 ? 0 : cloud;
    const bool exists = tree->periodic.lattices && cloud >= 0 && number < tree->periodic.count;
    return exists ? tree->periodic.lattices + number : NULL;
}

/* ---- Points ---- */

typedef struct so_point {
    double at[3]; /* wrapped; zeros stand for missing dimensions */
    int32_t wraps[3];
    bool is_valid;
    bool is_too_far; /* from its cell, and so not valid */
} so_point;

SO_INLINE double so_coordinate(const scatterops_array *rows, int64_t row, int64_t axis) {
    return so_float_at(rows, row * rows->row_stride + axis * rows->inner_stride);
}

/* Reads only the first three dimensions. */
SO_INLINE so_point so_load_point(const scatterops_array *rows, int64_t row,
                                 const so_lattice *lattice) {
    so_point point = {{0, 0, 0}, {0, 0, 0}, !lattice || lattice->is_valid, false};
    for (int axis = 0; axis < 3; ++axis) {
        point.at[axis] = axis < rows->inner ? so_coordinate(rows, row, axis) : 0;
        point.is_valid &= isfinite(point.at[axis]) != 0;
    }
    point.is_too_far = lattice && point.is_valid && !so_wrap(lattice, point.at, point.wraps);
    point.is_valid &= !point.is_too_far;
    return point;
}

/* As so_load_point, but it tests all dimensions, and finds the lattice. */
SO_INLINE so_point so_checked_point(const so_point_tree *tree, const scatterops_array *rows,
                                    int64_t row, int64_t cloud) {
    so_point point = so_load_point(rows, row, so_lattice_of(tree, cloud));
    for (int64_t axis = 3; axis < rows->inner; ++axis)
        point.is_valid &= isfinite(so_coordinate(rows, row, axis)) != 0;
    return point;
}

/* ---- Building ---- */

typedef struct so_tree_job {
    so_point_tree tree;
    int cell_bits; /* for each axis, in a key */
    int64_t *keys; /* by number: what the points are sorted by */
    so_ids order;  /* the number at each place; it has no data if the points are not sorted */
} so_tree_job;

/* Sets the range of query `item`, and returns any error in it. */
SO_INLINE so_index_error so_prepare_query(const so_tree_job *job, int64_t item) {
    const so_point_tree *tree = &job->tree;
    const int64_t number = tree->has_queries ? item : so_get(job->order, item);
    const int64_t cloud = so_cloud_of(&tree->queries.batch, item);
    const so_point query = so_checked_point(tree, &tree->queries.rows, number, cloud);
    tree->ranges[item] = so_range_of(&tree->points.batch, query.is_valid ? cloud : -1);
    const so_index_error too_far = {SO_QUERY_TOO_FAR, number, 0, SO_MAX_SHIFT};
    const so_index_error error = so_check_batch(&tree->queries.batch, item, true);
    const so_index_error none = {SO_NO_FAULT, 0, 0, 0};
    return !tree->has_queries ? none : query.is_too_far ? too_far : error;
}

/* Writes the point at a place to its leaf, and returns any error in it. A place past the last
 * point gets one that is not finite. */
SO_INLINE so_index_error so_place_point(const so_tree_job *job, int64_t place) {
    const so_point_tree *tree = &job->tree;
    so_point point = {{0, 0, 0}, {0, 0, 0}, false, false};
    so_index_error error = {SO_NO_FAULT, 0, 0, 0};
    int64_t number = 0;
    if (place < tree->points.rows.rows) {
        number = so_get(job->order, place);
        point = so_checked_point(tree, &tree->points.rows, number,
                                 so_cloud_of(&tree->points.batch, place));
        const so_index_error too_far = {SO_POINT_TOO_FAR, number, 0, SO_MAX_SHIFT};
        error = point.is_too_far ? too_far : so_check_batch(&tree->points.batch, place, false);
        for (int axis = 0; tree->wraps && axis < 3; ++axis)
            tree->wraps[number][axis] = point.wraps[axis];
    }
    const int64_t leaf = place >> SO_FANOUT_BITS;
    const int64_t lane = place & (SO_FANOUT - 1);
    so_leaf_numbers(tree, leaf)[lane] = (int32_t)(point.is_valid ? number : ~number);
    for (int axis = 0; axis < 3; ++axis) {
        const double at = point.is_valid ? point.at[axis] : NAN;
        if (so_is_double(tree))
            ((so_leaf_double *)tree->levels[0])[leaf].at[axis][lane] = at;
        else
            ((so_leaf_float *)tree->levels[0])[leaf].at[axis][lane] = (float)at;
    }
    return error;
}

#endif
