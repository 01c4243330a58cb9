/* ScatterND as a plug-in calls it, and the operations by elements, each checked by a plain loop. */
#include "harness.h"

enum { HEIGHT = 6, WIDTH = 50, CELLS = HEIGHT * WIDTH };

static const int64_t sizes[] = {HEIGHT, WIDTH};

static scatterops_array numbers(int64_t rows, int64_t inner) {
    const scatterops_array array = guarded_array(SCATTEROPS_INT32, 1, rows, inner);
    for (int64_t at = 0; at < rows * inner; ++at)
        ((int32_t *)array.data)[at] = (int32_t)draw(100);
    return array;
}

/* So many tuples for each line along axis 1, or else pairs of coordinates. Gives their rows. */
static scatterops_tuples make_tuples(const int64_t *grid, bool by_elements, int64_t *rows) {
    const int64_t length = grid[0] * grid[1];
    const scatterops_tuples tuples = {
        sizeof tuples,       guarded_array(SCATTEROPS_INT64, 1, length, by_elements ? 1 : 2),
        by_elements ? 2 : 0, by_elements,
        .sizes = sizes,      .grid = grid};
    int64_t *value = tuples.values.data;
    for (int64_t at = 0; at < length; ++at) {
        const int64_t y = by_elements ? at / grid[1] : draw(HEIGHT);
        const int64_t x = draw(WIDTH);
        rows[at] = y * WIDTH + x;
        if (!by_elements)
            *value++ = y - draw(2) * HEIGHT;
        *value++ = x - draw(2) * WIDTH;
    }
    return tuples;
}

static void test_call(int64_t each, int64_t inner, bool by_elements, int32_t reduce) {
    const int64_t grid[] = {HEIGHT, each};
    const int64_t length = HEIGHT * each;
    int64_t *rows = guarded_vector(SCATTEROPS_INT64, length);
    const scatterops_tuples tuples = make_tuples(grid, by_elements, rows);
    const scatterops_array data = numbers(CELLS, inner);
    const scatterops_array out = numbers(CELLS, inner);
    const scatterops_array src = numbers(length, inner);
    const scatterops_array ids = numbers(length, 1);
    const scatterops_scatter_options options = {sizeof options, reduce, .mode = SCATTEROPS_UPDATE};
    int32_t *want = data.data;
    int32_t *updates = src.data;
    EXPECT(RUN(scatter_nd, &out, &data, &src, &tuples, &options) == SCATTEROPS_OK);
    for (int64_t at = 0; at < length * inner; ++at) {
        int32_t *cell = &want[rows[at / inner] * inner + at % inner];
        *cell = updates[at] + (reduce == SCATTEROPS_SUM ? *cell : 0);
    }
    EXPECT(!memcmp(out.data, want, (size_t)(CELLS * inner) * sizeof *want));
    EXPECT(RUN(gather_nd, &src, &out, &tuples) == SCATTEROPS_OK);
    EXPECT(RUN(tuple_ids, &ids, &tuples) == SCATTEROPS_OK);
    for (int64_t at = 0; at < length * inner; ++at)
        EXPECT(updates[at] == want[rows[at / inner] * inner + at % inner] &&
               ((int32_t *)ids.data)[at / inner] == rows[at / inner]);
    release_buffers();
}

#ifndef RELEASE_0_1
/* One line of ids, with some -1, serves all lines. */
static void test_broadcast_ids(int64_t each, int64_t inner) {
    const int64_t grid[] = {HEIGHT, each};
    const scatterops_tuples tuples = {
        sizeof tuples,     guarded_array(SCATTEROPS_INT32, 1, each, 1),
        .grid_dims = 2,    .axis = 1,
        .sizes = sizes,    .grid = grid,
        .repeats = HEIGHT, .run = each,
        .as_ids = 1};
    int32_t *ids = tuples.values.data;
    for (int64_t at = 0; at < each; ++at)
        ids[at] = (int32_t)draw(WIDTH + 1) - 1;
    const scatterops_array data = numbers(CELLS, inner);
    const scatterops_array out = numbers(CELLS, inner);
    const scatterops_array src = numbers(HEIGHT * each, inner);
    const scatterops_scatter_options options = {sizeof options, SCATTEROPS_SUM,
                                                .mode = SCATTEROPS_UPDATE};
    int32_t *want = data.data;
    int32_t *updates = src.data;
    EXPECT(RUN(scatter_nd, &out, &data, &src, &tuples, &options) == SCATTEROPS_OK);
    for (int64_t at = 0; at < HEIGHT * each * inner; ++at) {
        const int64_t id = ids[at / inner % each];
        if (id >= 0)
            want[(at / inner / each * WIDTH + id) * inner + at % inner] += updates[at];
    }
    EXPECT(!memcmp(out.data, want, (size_t)(CELLS * inner) * sizeof *want));
    EXPECT(RUN(gather_nd, &src, &out, &tuples) == SCATTEROPS_OK);
    for (int64_t at = 0; at < HEIGHT * each * inner; ++at) {
        const int64_t id = ids[at / inner % each];
        EXPECT(updates[at] ==
               (id < 0 ? 0 : want[(at / inner / each * WIDTH + id) * inner + at % inner]));
    }
    release_buffers();
}
#endif

#define REFUSED(spoil, status, text)                                                               \
    {                                                                                              \
        int64_t grid[] = {HEIGHT, 2};                                                              \
        int64_t rows[2 * HEIGHT];                                                                  \
        scatterops_tuples tuples = make_tuples(grid, true, rows);                                  \
        scatterops_array data = numbers(CELLS, 1);                                                 \
        scatterops_array out = numbers(CELLS, 1);                                                  \
        scatterops_array src = numbers(COUNT(rows), 1);                                            \
        const scatterops_scatter_options options = {sizeof options, SCATTEROPS_MAX,                \
                                                    .mode = SCATTEROPS_UPDATE};                    \
        (void)(spoil);                                                                             \
        EXPECT_ERROR(RUN(scatter_nd, &out, &data, &src, &tuples, &options), status, text);         \
        release_buffers();                                                                         \
    }

void test_indexing(void) {
    const int64_t lengths[] = {0, 1, 77, 3000};
    for (int at = 0; at < COUNT(lengths); ++at)
        for (int options = 0; options < 8; ++options)
            test_call(lengths[at], options & 1 ? 3 : 1, options & 2,
                      options & 4 ? SCATTEROPS_SUM : SCATTEROPS_ASSIGN);
#ifndef RELEASE_0_1
    for (int at = 1; at < COUNT(lengths); ++at)
        for (int inner = 1; inner <= 3; inner += 2)
            test_broadcast_ids(lengths[at], inner);
    REFUSED(tuples.repeats = -1, VALUE, "repeats is -1")
    REFUSED((tuples.repeats = 2, tuples.run = 5), VALUE, "run is 5")
    REFUSED((tuples.repeats = INT32_MAX, tuples.run = 1), VALUE, "tuples with their repeats")
    REFUSED((tuples.as_ids = 1, memset(tuples.values.data, 0, sizeof rows),
             *(int64_t *)tuples.values.data = -2),
            INDEX, "index holds -2 at position 0")
#endif
    REFUSED(tuples.struct_size = 8, VALUE, "tuples has struct_size 8")
    REFUSED(tuples.axis = 2, VALUE, "axis is 2")
    REFUSED(tuples.sizes = NULL, VALUE, "sizes is null")
    REFUSED(tuples.grid_dims = 70, VALUE, "the limit is 64")
    REFUSED(grid[1] = 3, VALUE, "grid has 18 cells")
    REFUSED((grid[0] = COUNT(rows), grid[1] = 1), VALUE, "grid has 12 in dimension 0")
    REFUSED(out.rows = 5, VALUE, "out is 1 x 5 x 1")
    REFUSED(data.dtype = SCATTEROPS_FLOAT32, TYPE, "data is float32")
    REFUSED(data.row_stride = 0, VALUE, "need to be dense")
    REFUSED(data.data = (int32_t *)out.data + 1, VALUE, "out shares memory with data")
    REFUSED(((int64_t *)tuples.values.data)[3] = WIDTH, INDEX, "indices holds 50 at position 3")
}
