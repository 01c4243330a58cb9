/* libFuzzer's entry point: each input is one call of the C ABI, after those that prepare it. */
#include "arguments.h"

static void gather(shape of) {
    const scatterops_index *index = any_index(of);
    const scatterops_array *out = output(of, of.length);
    const scatterops_array *src = rows_of(of, of.size);
    const scatterops_array *arg = any_array(INT64, of.outer, of.size, of.inner, of.length);
    const scatterops_scalar *alpha = any_alpha(src->dtype);
    if (pick(2))
        RUN(gather, out, src, index, alpha);
    else
        RUN(gather_winners, out, src, index, arg);
}

static void scatter(shape of) {
    const scatterops_index *index = any_index(of);
    const scatterops_array *out = output(of, of.size);
    const scatterops_array *src = rows_of(of, of.length);
    of.dtype = src->dtype;
    const scatterops_scatter_options *options = any_options(of);
    if (pick(4) < 3)
        RUN(scatter, out, src, index, options);
    else
        RUN(scatter_backward, src, out, index, options);
}

static void rank(shape of) {
    const scatterops_index *index = any_index(of);
    const scatterops_array *out = any_array(INT64, 1, of.length, 1, 0);
    RUN(group_rank, out, index);
}

static void statistics(shape of) {
    NEW(scatterops_statistic_options, options);
    options->kind = (int32_t)mostly(pick(4));
    options->correction = pick_real();
    const scatterops_index *index = any_index(of);
    const scatterops_array *src = rows_of(of, of.length);
    const scatterops_array *result = rows_of(of, options->kind < 2 ? of.length : of.size);
    const scatterops_array *to_src = rows_of(of, of.length);
    if (pick(2))
        RUN(statistic, result, src, index, options);
    else
        RUN(statistic_backward, to_src, result, src, index, options);
}

static void indexing(shape of) {
    NEW(scatterops_tuples, tuples);
    const int columns = pick(4);
    tuples->grid_dims = pick(4);
    tuples->axis = (int32_t)mostly(pick(tuples->grid_dims + !tuples->grid_dims));
    const int dims = (tuples->grid_dims ? tuples->grid_dims - 1 : 0) + columns;
    int64_t *sizes = scratch(dims * sizeof *sizes);
    int64_t *grid = scratch(tuples->grid_dims * sizeof *grid);
    of.size = 1;
    for (int dim = 0; dim < dims; ++dim) {
        sizes[dim] = pick_count();
        of.size = times(of.size, sizes[dim]);
    }
    for (int dim = 0; dim < tuples->grid_dims; ++dim) {
        grid[dim] = pick_count();
        of.length = times(dim ? of.length : 1, grid[dim]);
    }
    tuples->repeats = mostly(pick(4));
    tuples->run = mostly(pick(4));
    tuples->as_ids = pick(2);
    tuples->values =
        *integers(of.length / (tuples->repeats > 1 ? tuples->repeats : 1), columns, pick(8));
    tuples->sizes = sizes;
    tuples->grid = grid;
    if (tuples->values.inner != columns)
        return;
    const scatterops_array *ids = integers(of.length, 1, 0);
    const scatterops_array *table = output(of, of.size);
    const scatterops_array *rows = rows_of(of, of.length);
    const scatterops_array *data = pick(2) ? rows_of(of, of.size) : pick(2) ? table : NULL;
    of.dtype = rows->dtype;
    const scatterops_scatter_options *options = any_options(of);
    RUN(tuple_ids, ids, tuples);
    RUN(ravel_index, ids, &tuples->values, sizes);
    RUN(gather_nd, rows, table, tuples);
    RUN(scatter_nd, table, data, rows, tuples, options);
}

static void histograms(shape of) {
    NEW(scatterops_bins, bins);
    bins->count = of.size;
    bins->dtype = (int32_t)mostly(pick(6));
    bins->edges = vector(bins->dtype, plus_one(of.size), 100);
    bins->spacing = (int32_t)mostly(pick(3));
    bins->closed = pick(2);
    bins->low = pick_real();
    bins->high = pick_real();
    const scatterops_array *samples = any_array(of.dtype, 1, of.length, 1, of.size);
    int64_t *counts = vector(INT64, of.size, 0);
    int32_t *ids = vector(INT32, samples->rows, 0);
    RUN(histogram, counts, samples, bins);
    bins->spacing = pick(2) ? SCATTEROPS_GIVEN_EDGES : bins->spacing; /* those just written */
    RUN(find_bins, ids, samples, bins);
    RUN(bincount, counts, of.size, samples);
}

/* Views of two pools, so that many share memory. */
static void pairs(shape of) {
    enum { POOL = 2048, DIMS = 3 };
    const int count = pick(12);
    scatterops_pair *list = scratch(count * sizeof *list);
    char *pools[] = {vector(SCATTEROPS_BYTES16, POOL, 64), vector(SCATTEROPS_BYTES16, POOL, 64)};
    if (!pools[0] || !pools[1])
        return;
    for (scatterops_pair *pair = list; pair < list + count; ++pair) {
        int64_t *numbers = scratch(sizeof *numbers * 3 * DIMS);
        for (int at = 0; at < 3 * DIMS; ++at)
            numbers[at] = at < DIMS ? pick(6) : pick(64);
        pair->dst = pools[0] + (ptrdiff_t)pick(256) * 8;
        pair->src = pools[pick(16) < 15] + (ptrdiff_t)pick(256) * 8;
        pair->src_dtype = pick(4) ? of.dtype : pick_dtype();
        pair->dst_dtype = pick(8) == 7 ? FLOAT32 : pair->src_dtype;
        pair->length = pick_count();
        imaginary |= pair->length > POOL / 2;
        pair->dims = pick(DIMS + 1);
        pair->sizes = numbers;
        pair->dst_strides = numbers + DIMS;
        pair->src_strides = numbers + DIMS + DIMS;
    }
    const scatterops_plan *plan = NULL;
    RUN(plan_pairs, &plan, list, count);
    const scatterops_scalar *alpha = any_alpha(SCATTEROPS_FLOAT64);
    RUN(copy_many, plan);
    RUN(add_many, plan, alpha);
}

static void keys(shape of) {
    NEW(scatterops_key_options, options);
    options->sorted = pick(2);
    options->skips_negative = pick(2);
    options->mask = pick(2) ? any_array(SCATTEROPS_BYTES1, 1, of.length, 1, 2) : NULL;
    const scatterops_array *given = integers(of.length, of.inner, pick_count());
    const scatterops_array *distinct = any_array(given->dtype, 1, of.size, of.inner, 0);
    const scatterops_array *ids = integers(of.length, 1, 0);
    int64_t *count = vector(INT64, 1, 0);
    RUN(number_keys, ids, distinct, count, given, options);
}

static void padding(shape of) {
    const scatterops_index *index = any_index(of);
    const scatterops_array *padded = any_array(of.dtype, of.size, pick_count(), of.inner, 100);
    const scatterops_array *rows = any_array(of.dtype, 1, of.length, of.inner, 100);
    const scatterops_array *counts = pick(2) ? integers(of.size, 1, 0) : NULL;
    const void *fill = pick(2) ? vector(SCATTEROPS_BYTES16, 1, 100) : NULL;
    if (pick(2))
        RUN(to_padded, padded, counts, rows, index, fill);
    else
        RUN(from_padded, rows, padded, index);
}

static void voxels(shape of) {
    NEW(scatterops_cloud, cloud);
    NEW(scatterops_voxels, out);
    cloud->points = *any_array(of.dtype, 1, of.length, mostly(3 + pick(3)), 0);
    for (int axis = 0; axis < 3; ++axis) {
        cloud->grid.voxel_size[axis] = pick(4) == 3 ? (float)pick_real() : 2;
        cloud->grid.low[axis] = pick(4) == 3 ? (float)pick_real() : -3;
        cloud->grid.high[axis] = pick(4) == 3 ? (float)pick_real() : 11;
    }
    if (pick(2)) {
        scatterops_grid64 *grid = scratch(sizeof *grid);
        for (int axis = 0; axis < 3; ++axis) {
            grid->voxel_size[axis] = pick(4) == 3 ? pick_real() : 2.1;
            grid->low[axis] = pick(4) == 3 ? pick_real() : -3.1;
            grid->high[axis] = pick(4) == 3 ? pick_real() : 11.1;
        }
        cloud->grid64 = grid;
        (void)scatterops_grid64_shape(grid, scratch(3 * sizeof(int32_t)));
    }
    cloud->offsets = pick(2) ? offsets_for(pick_count(), of.length) : NULL;
    const int64_t length = cloud->points.rows;
    const int columns = cloud->offsets ? 4 : 3;
    out->max_voxels = pick_count();
    out->inverse = vector(INT64, length, of.size);
    out->offsets = vector(INT64, cloud->offsets ? cloud->offsets->rows : 2, of.size);
    out->max_points = pick_count();
    out->capacity = of.size;
    out->mean = pick(2);
    const int64_t kept = times(of.size, out->mean ? 1 : out->max_points);
    out->features = vector(cloud->points.dtype, times(kept, cloud->points.inner), 0);
    out->coords = vector(INT32, times(of.size, columns), 0);
    out->counts = vector(INT32, of.size, 0);
    out->slot = vector(INT64, length, 0);
    const scatterops_array *coords = integers(length, columns, 0);
    RUN(voxel_coords, coords, cloud);
    if (pick(4) < 3)
        RUN(number_voxels, out, cloud);
    RUN(fill_voxels, out, cloud);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t count) {
    static void (*const operations[])(shape) = {
        gather,     scatter,   rank,     messages, statistics, indexing,
        histograms, pairs,     keys,     padding,  voxels,     messages_by_feature,
        attention,  neighbors, farthest, bags,     optimizers};
    begin_input(bytes, count);
    const int operation = pick(COUNT(operations));
    shape of;
    of.length = pick_count();
    of.size = pick_count();
    of.outer = pick(4) == 3 ? pick_count() : 1;
    of.inner = pick(2) ? pick_count() : 1;
    of.dtype = pick_dtype();
    operations[operation](of);
    end_input();
    return 0;
}
