/* libFuzzer's entry point: each input is one call of the C ABI, after those that prepare it. */
#include "inputs.h"

enum { FLOAT32 = SCATTEROPS_FLOAT32, INT32 = SCATTEROPS_INT32, INT64 = SCATTEROPS_INT64 };

/* A struct that starts with its size, and lasts as long as the input does. Now and then it claims
 * to lack its last field, as that of an earlier release may. */
#define NEW(type, name)                                                                            \
    type *const name = scratch(sizeof(type));                                                      \
    (name)->struct_size = (size_t)mostly((int64_t)sizeof(type) - (pick(64) == 63 ? 8 : 0))

/* What most operations draw first. */
typedef struct shape {
    int64_t length, size, outer, inner;
    int32_t dtype;
} shape;

static int64_t plus_one(int64_t count) {
    return (int64_t)((uint64_t)count + 1);
}

static int64_t times(int64_t a, int64_t b) {
    return (int64_t)((uint64_t)a * (uint64_t)b);
}

static scatterops_array *rows_of(shape of, int64_t rows) {
    return any_array(of.dtype, of.outer, rows, of.inner, 100);
}

static scatterops_array *integers(int64_t rows, int64_t inner, int64_t bound) {
    return any_array(pick_integers(), 1, rows, inner, bound);
}

static scatterops_array *offsets_for(int64_t size, int64_t length) {
    scatterops_array *offsets = integers(plus_one(size), 1, plus_one(length));
    put_in_order(offsets);
    return offsets;
}

/* ---- Indices and options ---- */

static scatterops_index *plain_index(shape of, bool sorted) {
    NEW(scatterops_index, index);
    const scatterops_array *ids = integers(of.length, 1, of.size);
    if (sorted)
        put_in_order(ids);
    index->length = ids->rows;
    index->size = mostly(of.size);
    index->ids = ids->outer > 0 && ids->inner > 0 ? ids->data : NULL;
    index->dtype = ids->dtype;
    index->stride = ids->row_stride;
    imaginary |= ids->outer != 1 || ids->inner != 1;
    return index;
}

/* Its contents are any numbers, as those of a damaged file would be. */
static scatterops_index *buffers(shape of, bool with_ids, bool with_order) {
    NEW(scatterops_index, groups);
    *groups = (scatterops_index){groups->struct_size,
                                 of.length,
                                 of.size,
                                 NULL,
                                 INT32,
                                 1,
                                 NULL,
                                 NULL,
                                 vector(INT32, plus_one(of.size), plus_one(of.length))};
    groups->ids = groups->sorted_ids = with_ids ? vector(INT32, of.length, of.size) : NULL;
    if (with_order) {
        groups->sorted_ids = vector(INT32, of.length, of.size);
        groups->order = vector(INT32, of.length, of.length);
    }
    return groups;
}

static scatterops_index *any_index(shape of) {
    const int form = pick(8);
    if (form < 3)
        return plain_index(of, false);
    damaged = form == 3;
    if (damaged)
        return buffers(of, pick(2), pick(2));
    scatterops_index *groups = buffers(of, form != 4, form > 5);
    if (form == 4) {
        const scatterops_array *offsets = offsets_for(of.size, of.length);
        RUN(group_offsets, groups, offsets);
    } else if (form == 5) {
        const scatterops_index *index = plain_index(of, true);
        RUN(group_sorted, groups, index);
    } else {
        const scatterops_index *index = plain_index(of, false);
        RUN(group, groups, index);
    }
    damaged = !succeeded;
    return groups;
}

static scatterops_scalar *any_alpha(int32_t dtype) {
    if (pick(4) < 3)
        return NULL;
    scatterops_scalar *alpha = scratch(sizeof *alpha);
    alpha->real = pick_real();
    alpha->integer = pick_count();
    const bool narrow = dtype != SCATTEROPS_FLOAT64 && dtype < INT32;
    alpha->data = pick(2) ? vector(narrow ? FLOAT32 : SCATTEROPS_FLOAT64, 1, 0) : NULL;
    return alpha;
}

static scatterops_scatter_options *any_options(shape of) {
    NEW(scatterops_scatter_options, options);
    options->reduce = (int32_t)mostly(pick(6));
    options->mode = (int32_t)mostly(pick(3));
    options->deterministic = pick(2);
    options->alpha = any_alpha(of.dtype);
    options->arg = pick(4) == 3 ? any_array(INT64, of.outer, of.size, of.inner, 0) : NULL;
    options->counts = pick(8) == 7 ? vector(INT32, of.size, of.length) : NULL;
    return options;
}

static scatterops_array *output(shape of, int64_t rows) {
    of.dtype = pick(8) == 7 ? FLOAT32 : of.dtype;
    return rows_of(of, rows);
}

/* ---- Operations ---- */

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

static scatterops_edges *edges_for(shape of) {
    NEW(scatterops_edges, edges);
    edges->groups = *buffers(of, true, true);
    edges->neighbours = vector(INT32, of.length, of.size);
    return edges;
}

static void messages(shape of) {
    of.outer = 1;
    imaginary |= (double)of.length * (double)of.inner > 1e6; /* no memory bounds this work */
    shape sources = of;
    sources.size = pick_count();
    const scatterops_edges *by_src = edges_for(sources);
    const scatterops_edges *by_dst = edges_for(of);
    const scatterops_index *src = plain_index(sources, false);
    const scatterops_index *dst = plain_index(of, false);
    RUN(group_edges, by_src, by_dst, src, dst);
    damaged = !succeeded;
    const scatterops_array *at_dst = rows_of(of, of.size);
    const scatterops_array *x = rows_of(of, sources.size);
    const scatterops_array *weight = any_array(pick(6), 1, of.length, pick(4), 5);
    const scatterops_scatter_options *options = any_options(of);
    const int choice = pick(4);
    if (choice == 3) {
        const scatterops_array *to_x = pick(4) ? rows_of(of, sources.size) : NULL;
        const scatterops_array *to_weight =
            pick(2) ? any_array(weight->dtype, 1, of.length, weight->inner, 5) : NULL;
        const scatterops_array *given = pick(2) ? weight : NULL;
        RUN(gather_scatter_backward, to_x, to_weight, at_dst, x, given, by_src, by_dst,
            options->reduce);
    } else if (choice)
        RUN(gather_scatter, at_dst, x, by_dst, choice == 1 ? weight : NULL, options);
    else
        RUN(edge_dots, weight, at_dst, x, by_dst);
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
    tuples->values = *integers(of.length, columns, pick(8));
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
    static void (*const operations[])(shape) = {gather,     scatter,  rank,       messages,
                                                statistics, indexing, histograms, pairs,
                                                keys,       padding,  voxels};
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
