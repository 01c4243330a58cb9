#include "api/cloud.h"

#include <inttypes.h>
#include <math.h>

static scatterops_grid64 widened(const scatterops_grid *grid) {
    scatterops_grid64 wide;
    for (int axis = 0; axis < 3; ++axis) {
        wide.voxel_size[axis] = grid->voxel_size[axis];
        wide.low[axis] = grid->low[axis];
        wide.high[axis] = grid->high[axis];
    }
    return wide;
}

/* Describes one axis in `cloud`. Unless `in_float64`, the grid's values count as rounded to
 * float32.
 */
static scatterops_status check_axis(so_call *call, const scatterops_grid64 *grid, int axis,
                                    bool in_float64, so_cloud *cloud) {
    const char name = "xyz"[axis];
    const float size32 = (float)grid->voxel_size[axis];
    const float low32 = (float)grid->low[axis];
    const float high32 = (float)grid->high[axis];
    const double size = in_float64 ? grid->voxel_size[axis] : size32;
    const double low = in_float64 ? grid->low[axis] : low32;
    const double high = in_float64 ? grid->high[axis] : high32;
    SO_REQUIRE(call, size32 > 0 && isfinite(size32), VALUE,
               "voxel_size is %g in %c, but needs to be positive and finite in float32", size32,
               name);
    SO_REQUIRE(call, grid->low[axis] < grid->high[axis] && isfinite(low32) && isfinite(high32),
               VALUE,
               "point_range goes from %g to %g in %c, but needs to rise, and be finite in float32",
               low32, high32, name);
    SO_REQUIRE(call, low < high, VALUE,
               "point_range is empty in %c once it is rounded to float32, so the points need to be "
               "float64",
               name);
    const bool float32_suffices = fabs((double)high32 - low32 - (high - low)) <= size / 100;
    const double quotient = float32_suffices ? (high32 - low32) / size32 : (high - low) / size;
    SO_REQUIRE(call, quotient >= 0.5 && quotient < INT32_MAX, VALUE,
               "the grid has %g cells in %c, but needs from 1 to %d", quotient, name, INT32_MAX);
    cloud->shape[axis] = (int32_t)(2 * quotient - (int32_t)quotient); /* a half rounds up */
    cloud->low[axis] = low;
    cloud->voxel_size[axis] = size;
    return SCATTEROPS_OK;
}

static scatterops_status check_grid(so_call *call, const scatterops_grid64 *grid, bool in_float64,
                                    int64_t frames, so_cloud *cloud) {
    int64_t keys = so_max(frames, 1);
    bool fits = true;
    for (int axis = 0; axis < 3; ++axis) {
        SO_TRY(check_axis(call, grid, axis, in_float64, cloud));
        fits &= !__builtin_mul_overflow(keys, cloud->shape[axis], &keys);
    }
    SO_REQUIRE(call, fits, VALUE,
               "the grid has %d x %d x %d cells in each of %" PRId64
               " frame(s), but 64-bit keys need fewer than 2^63 in all",
               cloud->shape[0], cloud->shape[1], cloud->shape[2], frames);
    return SCATTEROPS_OK;
}

scatterops_status scatterops_grid64_shape(const scatterops_grid64 *grid, int32_t *shape) {
    so_call call = {.label = "VoxelGrid"};
    so_cloud cloud;
    SO_REQUIRE(&call, grid && shape, VALUE, "grid or shape is null");
    SO_TRY(check_grid(&call, grid, true, 1, &cloud));
    memcpy(shape, cloud.shape, sizeof cloud.shape);
    return SCATTEROPS_OK;
}

scatterops_status scatterops_grid_shape(const scatterops_grid *grid, int32_t *shape) {
    if (!grid)
        return scatterops_grid64_shape(NULL, shape);
    const scatterops_grid64 wide = widened(grid);
    return scatterops_grid64_shape(&wide, shape);
}

static scatterops_status check_frames(so_arguments *arguments, const scatterops_array *given,
                                      so_frames *frames) {
    *frames = (so_frames){.count = 1};
    if (!given)
        return SCATTEROPS_OK;
    scatterops_array offsets;
    SO_TRY(so_check_integers(arguments, "offsets", SO_READ, given, SO_ANY, 1, &offsets));
    *frames = (so_frames){offsets.rows - 1, so_first_column(&offsets)};
    return so_check_count(arguments->call, "the number of offsets", offsets.rows, 1);
}

scatterops_status so_check_cloud(so_arguments *arguments, const scatterops_cloud *given,
                                 so_cloud *checked) {
    so_call *call = arguments->call;
    const scatterops_array *points = &checked->points;
    SO_ACCEPT_STRUCT(call, "cloud", given);
    SO_TRY(so_check_array(arguments, "points", SO_READ, &given->points, &checked->points));
    SO_REQUIRE(call, so_is_float(points->dtype), TYPE, "points is %s, but needs a float type",
               so_dtype_name(points->dtype));
    SO_TRY(so_check_shape(call, "points", points, 1, points->rows, points->inner));
    SO_TRY(so_check_count(call, "the number of points", points->rows, 0));
    SO_TRY(so_check_count(call, "the number of columns of points", points->inner, 3));
    SO_TRY(check_frames(arguments, given->offsets, &checked->frames));
    const scatterops_grid64 grid = given->grid64 ? *given->grid64 : widened(&given->grid);
    return check_grid(call, &grid, points->dtype == SCATTEROPS_FLOAT64, checked->frames.count,
                      checked);
}

scatterops_status so_copy_frames(so_call *call, so_cloud *cloud) {
    const so_frames given = cloud->frames;
    if (!given.offsets.data)
        return SCATTEROPS_OK;
    cloud->frames.offsets = so_take_ids(call, given.count + 1, false);
    const so_entries runs = {
        .length = cloud->points.rows, .size = given.count, .offsets = cloud->frames.offsets.data};
    return call->backend->copy_offsets(call, &runs, (so_offsets){.given = given.offsets});
}
