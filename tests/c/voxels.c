/* Voxels, keys and padding, each checked by a search through the earlier points. */
#include <string.h>

#include "harness.h"

enum { COLUMNS = 5, SIDE = 4, FRAMES = 3, MAX_POINTS = 3, MAX_VOXELS = 20 };

/* Points in the middle of cells, a few of them past the grid. */
static scatterops_cloud make_cloud(int64_t length, const scatterops_array *offsets) {
    const scatterops_cloud cloud = {
        sizeof cloud, .points = guarded_array(SCATTEROPS_FLOAT32, 1, length, COLUMNS),
        .grid = {{1, 1, 1}, {0, 0, 0}, {SIDE, SIDE, SIDE}}, .offsets = offsets};
    for (int64_t at = 0; at < length * COLUMNS; ++at)
        ((float *)cloud.points.data)[at] = (float)draw(SIDE + 1) + 0.5F;
    for (int frame = 0; frame <= FRAMES; ++frame)
        ((int32_t *)offsets->data)[frame] = (int32_t)(length * frame / FRAMES);
    return cloud;
}

static scatterops_voxels make_voxels(int64_t length) {
    const int64_t capacity = (int64_t)FRAMES * MAX_VOXELS;
    return (scatterops_voxels){
        .struct_size = sizeof(scatterops_voxels),
        .max_voxels = MAX_VOXELS,
        .inverse = guarded_vector(SCATTEROPS_INT64, length),
        .offsets = guarded_vector(SCATTEROPS_INT64, FRAMES + 1),
        .max_points = MAX_POINTS,
        .capacity = capacity,
        .features = guarded_vector(SCATTEROPS_FLOAT32, capacity * MAX_POINTS * COLUMNS),
        .coords = guarded_vector(SCATTEROPS_INT32, capacity * 4),
        .counts = guarded_vector(SCATTEROPS_INT32, capacity),
        .slot = guarded_vector(SCATTEROPS_INT64, length)};
}

static bool same(const void *a, int64_t row_a, const void *b, int64_t row_b, int64_t words) {
    return !memcmp((const char *)a + row_a * words * 4, (const char *)b + row_b * words * 4,
                   (size_t)words * 4);
}

static void check_voxels(const scatterops_voxels *voxels, const scatterops_array *points,
                         const int32_t *coords) {
    int64_t made[FRAMES] = {0};
    for (int64_t point = 0; point < points->rows; ++point) {
        const int32_t frame = coords[point * 4];
        int64_t rank = 0;
        int64_t voxel = -1;
        for (int64_t earlier = 0; earlier < point; ++earlier)
            if (same(coords, earlier, coords, point, 4) && rank++ == 0)
                voxel = voxels->inverse[earlier];
        if (frame >= 0 && rank == 0 && made[frame] < MAX_VOXELS)
            voxel = voxels->offsets[frame] + made[frame]++;
        const bool kept = voxel >= 0 && rank < MAX_POINTS;
        EXPECT(voxels->inverse[point] == voxel && voxels->slot[point] == (kept ? rank : -1));
        EXPECT(!kept ||
               (same(voxels->features, voxel * MAX_POINTS + rank, points->data, point, COLUMNS) &&
                same(voxels->coords, voxel, coords, point, 4) && voxels->counts[voxel] > rank));
    }
    EXPECT(voxels->offsets[FRAMES] == made[0] + made[1] + made[2]);
}

/* Numbering the coordinates by value orders them as their places on a canvas. */
static void test_keys(const scatterops_array *coords) {
    const int64_t shape[] = {FRAMES, SIDE, SIDE, SIDE};
    const scatterops_array places = guarded_array(SCATTEROPS_INT64, 1, coords->rows, 1);
    const scatterops_array ids = guarded_array(SCATTEROPS_INT32, 1, coords->rows, 1);
    const scatterops_array distinct = guarded_array(SCATTEROPS_INT32, 1, coords->rows, 4);
    const scatterops_key_options options = {sizeof options, 1, 1, NULL};
    int64_t *count = guarded_vector(SCATTEROPS_INT64, 1);
    EXPECT(RUN(ravel_index, &places, coords, shape) == SCATTEROPS_OK);
    EXPECT(RUN(number_keys, &ids, &distinct, count, coords, &options) == SCATTEROPS_OK);
    const int64_t *place = places.data;
    const int32_t *id = ids.data;
    for (int64_t at = 1; at < coords->rows; ++at) {
        EXPECT((id[at] < id[at - 1]) == (place[at] < place[at - 1]) && id[at] < *count);
        EXPECT(id[at] < 0 ? place[at] == -1 : same(distinct.data, id[at], coords->data, at, 4));
    }
}

/* Padding by `inverse` gives the voxels again, and its inverse the kept points. */
static void test_padding(const scatterops_voxels *voxels, const scatterops_array *points) {
    const scatterops_index index = {
        sizeof index,           .length = points->rows,    .size = voxels->capacity,
        .ids = voxels->inverse, .dtype = SCATTEROPS_INT64, .stride = 1};
    const scatterops_array padded =
        guarded_array(SCATTEROPS_FLOAT32, index.size, MAX_POINTS, COLUMNS);
    const scatterops_array rows = guarded_array(SCATTEROPS_FLOAT32, 1, index.length, COLUMNS);
    const float zeros[COLUMNS] = {0};
    EXPECT(RUN(to_padded, &padded, NULL, points, &index, zeros) == SCATTEROPS_OK);
    EXPECT(same(padded.data, 0, voxels->features, 0, index.size * MAX_POINTS * COLUMNS));
    EXPECT(RUN(from_padded, &rows, &padded, &index) == SCATTEROPS_OK);
    for (int64_t at = 0; at < index.length; ++at)
        EXPECT(voxels->slot[at] < 0 ? same(rows.data, at, zeros, 0, COLUMNS)
                                    : same(rows.data, at, points->data, at, COLUMNS));
}

static void test_cloud(int64_t length) {
    const scatterops_array offsets = guarded_array(SCATTEROPS_INT32, 1, FRAMES + 1, 1);
    const scatterops_array coords = guarded_array(SCATTEROPS_INT32, 1, length, 4);
    const scatterops_cloud cloud = make_cloud(length, &offsets);
    const scatterops_voxels voxels = make_voxels(length);
    EXPECT(RUN(voxel_coords, &coords, &cloud) == SCATTEROPS_OK);
    EXPECT(RUN(number_voxels, &voxels, &cloud) == SCATTEROPS_OK);
    EXPECT(RUN(fill_voxels, &voxels, &cloud) == SCATTEROPS_OK);
    check_voxels(&voxels, &cloud.points, coords.data);
    test_keys(&coords);
    test_padding(&voxels, &cloud.points);
    release_buffers();
}

#ifndef RELEASE_0_1
/* float32 has steps of 0.5 at this y. */
static void test_map_coordinates(void) {
    const scatterops_grid64 grid = {{0.1, 0.1, 0.1}, {0, 4649776.3, 0}, {10, 4649786.4, 10}};
    const double point[] = {1.05, 4649776.35, 2.05};
    const scatterops_array coords = guarded_array(SCATTEROPS_INT32, 1, 1, 3);
    scatterops_cloud cloud = {sizeof cloud, .points = guarded_array(SCATTEROPS_INT64, 1, 1, 3),
                              .grid64 = &grid};
    cloud.points.dtype = SCATTEROPS_FLOAT64;
    memcpy(cloud.points.data, point, sizeof point);
    int32_t shape[3];
    EXPECT(scatterops_grid64_shape(&grid, shape) == SCATTEROPS_OK);
    EXPECT(same(shape, 0, (const int32_t[]){100, 101, 100}, 0, 3));
    EXPECT(RUN(voxel_coords, &coords, &cloud) == SCATTEROPS_OK);
    EXPECT(same(coords.data, 0, (const int32_t[]){20, 0, 10}, 0, 3));
    release_buffers();
}
#endif

#define REFUSED(spoil, status, text)                                                               \
    {                                                                                              \
        scatterops_array offsets = guarded_array(SCATTEROPS_INT32, 1, FRAMES + 1, 1);              \
        scatterops_cloud cloud = make_cloud(90, &offsets);                                         \
        scatterops_voxels voxels = make_voxels(90);                                                \
        EXPECT(RUN(number_voxels, &voxels, &cloud) == SCATTEROPS_OK);                              \
        (void)(spoil);                                                                             \
        EXPECT_ERROR(RUN(fill_voxels, &voxels, &cloud), status, text);                             \
        release_buffers();                                                                         \
    }

void test_voxels(void) {
    const int64_t lengths[] = {0, 1, 33, 9000};
    for (int at = 0; at < COUNT(lengths); ++at)
        test_cloud(lengths[at]);
#ifndef RELEASE_0_1
    test_map_coordinates();
#endif
    REFUSED(cloud.points.inner = 2, VALUE, "columns of points is 2")
    REFUSED(cloud.points.dtype = SCATTEROPS_INT32, TYPE, "points is int32")
    REFUSED(cloud.grid.voxel_size[1] = 0, VALUE, "voxel_size is 0 in y")
    REFUSED(cloud.struct_size = 8, VALUE, "cloud has struct_size 8")
    REFUSED(offsets.rows = 0, VALUE, "the number of offsets is 0")
    REFUSED(voxels.max_points = 0, VALUE, "max_points is 0")
    REFUSED(voxels.counts = NULL, VALUE, "counts is at")
    REFUSED(voxels.slot = voxels.inverse, VALUE, "inverse shares memory with slot")
    REFUSED(voxels.capacity = 2, INDEX, "out of range for size 2")
}
