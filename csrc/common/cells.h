/* The cell of a point. */
#ifndef SO_COMMON_CELLS_H
#define SO_COMMON_CELLS_H

#include "common/types.h"

/* A checked scatterops_cloud. */
typedef struct so_cloud {
    scatterops_array points;
    /* x, y, z. They are float32 values unless the points are float64. */
    double low[3], voxel_size[3];
    int32_t shape[3];
    so_frames frames;
} so_cloud;

/* All fields are -1 for a point outside the grid. */
typedef struct so_cell {
    int32_t frame, z, y, x;
} so_cell;

/* A point's position along an axis, in cells. This must be a true division: multiplying by the
 * reciprocal rounds differently, and moves some points of real scans to the next cell. */
SO_INLINE double so_position(const so_cloud *cloud, int64_t point, int axis) {
    const scatterops_array *points = &cloud->points;
    const int64_t at = point * points->row_stride + axis * points->inner_stride;
#define SO_NUMBER(NAME, name, T, A, widen, ...)                                                    \
    if (points->dtype == SCATTEROPS_##NAME)                                                        \
        return (double)((widen(((const T *)points->data)[at]) - (A)cloud->low[axis]) /             \
                        (A)cloud->voxel_size[axis]);
    SO_FLOATS(SO_NUMBER)
#undef SO_NUMBER
    return -1;
}

SO_INLINE so_cell so_cell_of(const so_cloud *cloud, int64_t point, int64_t frame) {
    const double x = so_position(cloud, point, 0);
    const double y = so_position(cloud, point, 1);
    const double z = so_position(cloud, point, 2);
    so_cell cell = {-1, -1, -1, -1};
    /* The comparisons are false for NaN. The casts round down, as no position is negative. */
    if (frame >= 0 && x >= 0 && y >= 0 && z >= 0 && x < cloud->shape[0] && y < cloud->shape[1] &&
        z < cloud->shape[2]) {
        const so_cell inside = {(int32_t)frame, (int32_t)z, (int32_t)y, (int32_t)x};
        cell = inside;
    }
    return cell;
}

/* If `coords` has four columns, the first is the frame. */
SO_INLINE void so_write_cell(const scatterops_array *coords, int64_t row, so_cell cell) {
    const so_ids to = so_row_of(coords, row);
    if (coords->inner == 4)
        so_set(to, 0, cell.frame);
    so_set(to, coords->inner - 3, cell.z);
    so_set(to, coords->inner - 2, cell.y);
    so_set(to, coords->inner - 1, cell.x);
}

/* Writes each point's cell coordinates or, if `out` has one column, one key for its frame and
 * cell. */
typedef struct so_locate_job {
    scatterops_array out;
    so_cloud cloud;
} so_locate_job;

SO_INLINE void so_locate_point(const so_locate_job *job, int64_t point) {
    const so_cloud *cloud = &job->cloud;
    const so_cell cell = so_cell_of(cloud, point, so_frame_of(cloud->frames, point));
    if (job->out.inner > 1) {
        so_write_cell(&job->out, point, cell);
        return;
    }
    const int64_t line =
        ((int64_t)cell.frame * cloud->shape[2] + cell.z) * cloud->shape[1] + cell.y;
    so_set(so_first_column(&job->out), point,
           cell.frame < 0 ? -1 : line * cloud->shape[0] + cell.x);
}

#endif
