/* Searches and farthest points, checked by brute force. Coordinates are small integers, so that
 * every distance is exact. */
#include "harness.h"

#ifndef RELEASE_0_1

#include <math.h>

enum { SIDE = 16, SQUARED_RADIUS = 7 };

static scatterops_array make_points(int64_t length, int64_t dims) {
    const scatterops_array points = guarded_array(SCATTEROPS_FLOAT32, 1, length, dims);
    for (int64_t at = 0; at < length * dims; ++at)
        ((float *)points.data)[at] = (float)draw(dims > 3 ? 4 : SIDE);
    return points;
}

/* `shift` is null, or counts cubes of SIDE. */
static float square_of(const scatterops_array *points, int64_t src, int64_t dst,
                       const int32_t *shift) {
    const float *at = points->data;
    float square = 0;
    for (int64_t axis = 0; axis < points->inner; ++axis) {
        const float difference = at[src * points->inner + axis] - at[dst * points->inner + axis] +
                                 (float)(shift ? shift[axis] * SIDE : 0);
        square += difference * difference;
    }
    return square;
}

/* The cell is more than twice the radius, so only the nearest image can count. */
static int64_t count_by_hand(const scatterops_search *search, int64_t dst) {
    const float *at = search->points.data;
    int64_t count = 0;
    for (int64_t src = 0; src < search->points.rows; ++src) {
        int32_t shift[3];
        for (int axis = 0; search->cell && axis < 3; ++axis)
            shift[axis] = (int32_t)roundf((at[dst * 3 + axis] - at[src * 3 + axis]) / SIDE);
        count += src != dst &&
                 square_of(&search->points, src, dst, search->cell ? shift : NULL) < SQUARED_RADIUS;
    }
    return search->max_neighbors > 0 && count > search->max_neighbors ? search->max_neighbors
                                                                      : count;
}

static void test_search(int64_t length, int64_t dims, bool is_periodic, int64_t max_neighbors) {
    const scatterops_array cell = guarded_array(SCATTEROPS_FLOAT32, 1, 3, 3);
    for (int at = 0; at < 9; ++at)
        ((float *)cell.data)[at] = at % 4 ? 0 : SIDE;
    const scatterops_search search = {
        sizeof search, make_points(length, dims), .radius = sqrt(SQUARED_RADIUS - 0.5),
        .max_neighbors = max_neighbors, .cell = is_periodic ? &cell : NULL};
    int64_t bytes = 0;
    EXPECT(scatterops_search_tree_bytes(&context, &search, &bytes) == SCATTEROPS_OK);
    void *tree = guarded(bytes, 3);
    int64_t *offsets = guarded_vector(SCATTEROPS_INT64, length + 1);
    EXPECT(RUN(count_neighbors, offsets, tree, &search) == SCATTEROPS_OK);

    const int64_t count = offsets[length];
    scatterops_neighbors out = {sizeof out, count + 1, guarded_vector(SCATTEROPS_INT64, count + 1),
                                guarded_vector(SCATTEROPS_INT64, count + 1),
                                guarded_vector(SCATTEROPS_INT32, 3 * (count + 1))};
    EXPECT(RUN(list_neighbors, &out, offsets, tree, &search) == SCATTEROPS_OK);
    for (int64_t dst = 0; dst < length; ++dst) {
        EXPECT(offsets[dst + 1] - offsets[dst] == count_by_hand(&search, dst));
        for (int64_t pair = offsets[dst]; pair < offsets[dst + 1]; ++pair) {
            const int32_t *shift = is_periodic ? out.shifts + 3 * pair : NULL;
            EXPECT(out.dst[pair] == dst &&
                   square_of(&search.points, out.src[pair], dst, shift) < SQUARED_RADIUS);
            EXPECT(pair == offsets[dst] || out.src[pair] != out.src[pair - 1]);
        }
    }
    EXPECT(out.src[count] == -1 && out.dst[count] == -1);
    out.capacity = count / 2;
    if (count > 0)
        EXPECT_ERROR(RUN(list_neighbors, &out, offsets, tree, &search), INDEX, "capacity");
    release_buffers();
}

static void test_farthest(int64_t length, int64_t dims) {
    enum { SAMPLES = 12 };
    const scatterops_array points = make_points(length, dims);
    const scatterops_array out = guarded_array(SCATTEROPS_INT32, 1, 1, SAMPLES);
    EXPECT(RUN(farthest_points, &out, &points, NULL, NULL) == SCATTEROPS_OK);
    const int32_t *chosen = out.data;
    for (int step = 0; step < SAMPLES; ++step) {
        int64_t best = -1;
        float farthest = -1;
        for (int64_t point = 0; step < length && point < length; ++point) {
            float square = INFINITY;
            for (int earlier = 0; earlier < step; ++earlier)
                square = fminf(square, point == chosen[earlier]
                                           ? -1
                                           : square_of(&points, point, chosen[earlier], NULL));
            best = square > farthest ? point : best;
            farthest = fmaxf(farthest, square);
        }
        EXPECT(chosen[step] == best);
    }
    release_buffers();
}

void test_neighbors(void) {
    const int64_t lengths[] = {0, 5, 1100};
    for (int at = 0; at < COUNT(lengths); ++at) {
        for (int64_t cap = 0; cap <= 9; cap += 9) {
            test_search(lengths[at], 3, false, cap);
            test_search(lengths[at], 3, true, cap);
            test_search(lengths[at] / 4, 5, false, cap);
        }
        test_farthest(lengths[at] * 5, 3);
        test_farthest(lengths[at], 5);
    }
}

#endif
