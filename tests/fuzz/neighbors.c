/* Searches, and farthest points. */
#include <math.h>

#include "arguments.h"

static const scatterops_index *any_batch(shape of, int64_t length) {
    of.length = length;
    return pick(3) == 2 ? any_index(of) : pick(2) ? plain_index(of, true) : NULL;
}

/* No memory bounds the work of a search. */
static void bound_work(double work) {
    imaginary |= !(work < 2e6);
}

void neighbors(shape of) {
    NEW(scatterops_search, search);
    NEW(scatterops_neighbors, out);
    const int64_t dims = pick(2) ? 3 : of.inner;
    search->points = *any_array(of.dtype % 4, 1, of.length, dims, 0);
    search->batch = any_batch(of, of.length);
    search->queries = pick(2) ? any_array(of.dtype % 4, 1, pick_count(), dims, 0) : NULL;
    const int64_t queries = search->queries ? search->queries->rows : search->points.rows;
    search->query_batch = search->queries ? any_batch(of, queries) : NULL;
    search->includes_self = pick(2);
    search->radius = pick_real();
    search->max_neighbors = pick(2) ? 0 : pick_count();
    search->keeps_lowest = pick(2);
    search->cell = pick(2) ? any_array(pick(4), pick(2) ? of.size : 1, 3, 3, 0) : NULL;
    search->open_axes = pick(8);
    search->pbc = pick(2) ? any_array(SCATTEROPS_BYTES1, 1, pick(2) ? of.size : 1, 3, 2) : NULL;
    bound_work((double)search->points.rows * (double)queries * (double)search->points.inner *
               (search->cell ? 10000 : 1));

    int64_t bytes = 0;
    const bool is_valid = scatterops_search_tree_bytes(&context, search, &bytes) == SCATTEROPS_OK;
    imaginary |= bytes > 1 << 20;
    /* Not an argument that the runs restore, as a refusal of the data may have changed it. */
    void *tree = scratch(is_valid && !imaginary ? (size_t)bytes : 0);
    int64_t *offsets = vector(INT64, plus_one(queries), 0);
    out->capacity = pick_count();
    out->src = vector(INT64, out->capacity, 0);
    out->dst = vector(INT64, out->capacity, 0);
    out->shifts = vector(INT32, times(out->capacity, 3), 0);
    RUN(count_neighbors, offsets, tree, search);
    if (succeeded || imaginary)
        RUN(list_neighbors, out, offsets, tree, search);
}

void farthest(shape of) {
    const scatterops_array *points = any_array(of.dtype % 4, 1, of.length, of.inner, 0);
    const scatterops_index *batch = any_batch(of, of.length);
    const int64_t clouds = batch ? of.size : 1;
    const scatterops_array *out = integers(clouds, pick_count(), 0);
    const scatterops_array *start = pick(2) ? integers(clouds, 1, of.length) : NULL;
    /* With damaged offsets, every cloud may span all the points. */
    const double passes = (double)out->inner * (double)(damaged ? clouds : 1);
    bound_work((double)points->rows * (double)points->inner * passes);
    RUN(farthest_points, out, points, batch, start);
}
