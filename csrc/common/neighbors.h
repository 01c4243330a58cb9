/* Neighbor search and farthest point sampling, on the tree of point_tree.h.
 *
 * Both devices must find the same pairs, so they compute a squared distance in the same way: in the
 * tree's type, as ((point - query) + image offset)^2, added in the order of the axes. The distance
 * to a box is computed likewise. Rounding never reverses an order, so that is a true lower bound.
 */
#ifndef SO_COMMON_NEIGHBORS_H
#define SO_COMMON_NEIGHBORS_H

#include "common/point_tree.h"

/* A search runs twice: it counts each query's pairs and, once there is room for them, lists them.
 */
typedef struct so_search_job {
    so_point_tree tree;
    double limit;          /* the largest squared distance of a pair, exact in the tree's type */
    int64_t max_neighbors; /* SO_NO_CAP if there is none */
    bool keeps_lowest, skips_self;
    bool by_leaves;   /* on CUDA: a warp takes the 32 queries of a leaf, and not one */
    int64_t *offsets; /* [queries + 1] by number: first the counts, and then their prefix sum */

    /* Only for listing. */
    int64_t capacity;
    int64_t *src, *dst;
    int32_t (*shifts)[3]; /* null without a cell */
} so_search_job;

#define SO_NO_CAP INT64_MAX

/* A query with this many pairs adds them to the tree's `crowded_sum`. Once that is past the limit
 * of a result, the remaining queries count nothing, so that a hopeless search ends soon. */
enum { SO_CROWDED_QUERY = 1024 };

/* A selection first visits the box with the least squared distance plus this share of its squared
 * diagonal. That only changes how soon it finds its pairs. */
#define SO_BOX_SIZE_WEIGHT 0.004F

typedef struct so_query {
    int32_t number;
    int32_t place; /* if it is one of the points, or else -1 */
    so_range range;
    const so_lattice *lattice;
    so_point point;
    so_images images;
} so_query;

SO_INLINE so_query so_query_at(const so_search_job *job, int64_t item, bool is_periodic) {
    const so_point_tree *tree = &job->tree;
    so_query query;
    query.number = tree->has_queries ? (int32_t)item : so_number_at(tree, item);
    query.place = tree->has_queries ? -1 : (int32_t)item;
    query.range = tree->ranges[item];
    const bool wraps = is_periodic && query.range.start < query.range.end;
    query.lattice = wraps ? so_lattice_of(tree, query.range.cloud) : NULL;
    query.point = so_load_point(&tree->queries.rows, query.number, query.lattice);
    query.images = so_images_near(query.lattice, query.point.at);
    return query;
}

/* Where a query's pairs go. They end at the capacity. */
typedef struct so_pair_range {
    int64_t next, end;
} so_pair_range;

SO_INLINE so_pair_range so_pairs_of(const so_search_job *job, int64_t query) {
    const so_pair_range pairs = {so_max(0, so_min(job->offsets[query], job->capacity)),
                                 so_max(0, so_min(job->offsets[query + 1], job->capacity))};
    return pairs;
}

/* `shift` is null without a cell. It is that of the image, plus the query's wraps. */
SO_INLINE void so_write_pair(const so_search_job *job, int64_t pair, int32_t src, int32_t dst,
                             const int32_t *shift) {
    int32_t total[3];
    for (int axis = 0; shift && axis < 3; ++axis)
        total[axis] = shift[axis] - job->tree.wraps[src][axis];
    job->src[pair] = src;
    job->dst[pair] = dst;
    for (int axis = 0; shift && axis < 3; ++axis)
        job->shifts[pair][axis] = total[axis];
}

SO_INLINE void so_write_neighbor(const so_search_job *job, const so_query *query, int64_t pair,
                                 int32_t src, const so_image *image) {
    int32_t shift[3];
    for (int axis = 0; axis < 3; ++axis)
        shift[axis] = image->shift[axis] + query->point.wraps[axis];
    so_write_pair(job, pair, src, query->number, query->lattice ? shift : NULL);
}

/* For a pair that has been selected under a cap, which keeps only its image's number. */
SO_INLINE void so_write_selected(const so_search_job *job, const so_query *query, int64_t pair,
                                 int32_t src, int32_t image_number) {
    const so_image image = so_image_at(query->lattice, &query->images, image_number);
    so_write_neighbor(job, query, pair, src, &image);
}

SO_INLINE void so_write_padding(const so_search_job *job, int64_t pair) {
    job->src[pair] = -1;
    job->dst[pair] = -1;
    for (int axis = 0; job->shifts && axis < 3; ++axis)
        job->shifts[pair][axis] = 0;
}

SO_INLINE int64_t so_pair_count(const so_search_job *job) {
    return so_max(job->offsets[job->tree.queries.rows.rows], 0);
}

SO_INLINE so_index_error so_check_capacity(const so_search_job *job) {
    const int64_t count = so_pair_count(job);
    const so_index_error error = {count > job->capacity ? SO_TOO_MANY_PAIRS : SO_NO_FAULT, 0, count,
                                  job->capacity};
    return error;
}

/* ---- Farthest points ---- */

typedef struct so_farthest_job {
    so_point_tree tree;
    scatterops_array out; /* 1 x clouds x count */
    so_ids start;         /* optional */
} so_farthest_job;

/* The number that a cloud is asked to start at, or -1. */
SO_INLINE int64_t so_start_of(const so_farthest_job *job, int64_t cloud) {
    return job->start.data ? so_get(job->start, cloud) : -1;
}

SO_INLINE so_index_error so_check_start(const so_farthest_job *job, int64_t cloud, so_range range) {
    const int64_t start = so_start_of(job, cloud);
    const bool good = start == -1 || (start >= range.start && start < range.end);
    const so_index_error error = {good ? SO_NO_FAULT : SO_START_OUTSIDE, cloud, start, cloud};
    return error;
}

/* The point that a cloud starts at, or -1 for its first finite one. */
SO_INLINE int32_t so_first_chosen(const so_farthest_job *job, int64_t cloud, so_range range) {
    const int64_t start = so_start_of(job, cloud);
    const bool serves = start >= range.start && start < range.end &&
                        so_checked_point(&job->tree, &job->tree.points.rows, start, cloud).is_valid;
    return serves ? (int32_t)start : -1;
}

#endif
