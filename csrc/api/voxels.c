#include "api/cloud.h"
#include "api/padding.h"

static scatterops_array dense(void *data, int32_t dtype, int64_t outer, int64_t rows,
                              int64_t inner) {
    return (scatterops_array){data, dtype, outer, rows, inner, rows * inner, inner, 1};
}

static scatterops_status coords_steps(so_call *call, const void *state) {
    so_locate_job job = *(const so_locate_job *)state;
    SO_TRY(so_copy_frames(call, &job.cloud));
    return call->backend->locate_points(call, &job);
}

static scatterops_status voxel_coords(const scatterops_context *context,
                                      const scatterops_array *coords, const scatterops_cloud *cloud,
                                      so_request request) {
    so_call call;
    so_arguments arguments;
    so_locate_job job;
    SO_TRY(so_begin_checks(&arguments, &call, context, "voxel_coords"));
    SO_TRY(so_check_cloud(&arguments, cloud, &job.cloud));
    SO_TRY(so_check_integers(&arguments, "coords", SO_WRITE, coords, job.cloud.points.rows,
                             so_coord_columns(&job.cloud), &job.out));
    return so_finish(&call, request, coords_steps, &job);
}

/* Checks the cloud, and the buffers that one call writes and the other reads. */
static scatterops_status check_numbers(so_arguments *arguments, so_access access,
                                       const scatterops_voxels *voxels,
                                       const scatterops_cloud *given, so_cloud *cloud) {
    SO_TRY(so_check_cloud(arguments, given, cloud));
    SO_TRY(so_check_vector(arguments, "inverse", access, voxels->inverse, SCATTEROPS_INT64,
                           cloud->points.rows, 1));
    return so_check_vector(arguments, "the voxels' offsets", access, voxels->offsets,
                           SCATTEROPS_INT64, cloud->frames.count + 1, 1);
}

typedef struct number_job {
    const scatterops_voxels *voxels;
    so_cloud cloud;
} number_job;

/* `inverse` first holds the points' keys, which are then replaced by the voxels' numbers. */
static scatterops_status number_steps(so_call *call, const void *state) {
    const number_job *job = state;
    const scatterops_voxels *voxels = job->voxels;
    so_locate_job locate = {dense(voxels->inverse, SCATTEROPS_INT64, 1, job->cloud.points.rows, 1),
                            job->cloud};
    SO_TRY(so_copy_frames(call, &locate.cloud));
    const so_number_job number = {.keys = locate.out,
                                  .locate = locate,
                                  .skips_negative = true,
                                  .frames = locate.cloud.frames,
                                  .size = voxels->max_voxels,
                                  .ids = so_first_column(&locate.out),
                                  .offsets = voxels->offsets};
    return call->backend->number_keys(call, &number);
}

static scatterops_status number_voxels(const scatterops_context *context,
                                       const scatterops_voxels *voxels,
                                       const scatterops_cloud *cloud, so_request request) {
    so_call call;
    so_arguments arguments;
    number_job job;
    SO_TRY(so_begin_checks(&arguments, &call, context, "number_voxels"));
    SO_ACCEPT_STRUCT(&call, "voxels", voxels);
    job.voxels = voxels;
    SO_TRY(check_numbers(&arguments, SO_WRITE, voxels, cloud, &job.cloud));
    SO_TRY(so_check_count(&call, "max_voxels", voxels->max_voxels, 0));
    return so_finish(&call, request, number_steps, &job);
}

static scatterops_status check_results(so_arguments *arguments, const scatterops_voxels *voxels,
                                       so_pad_job *pad) {
    const scatterops_array *points = &pad->cloud.points;
    SO_TRY(so_check_count(arguments->call, "max_points", voxels->max_points, 1));
    SO_TRY(so_check_count(arguments->call, "the capacity", voxels->capacity, 0));
    pad->out = dense(voxels->features, points->dtype, voxels->capacity,
                     voxels->mean ? 1 : voxels->max_points, points->inner);
    pad->coords =
        dense(voxels->coords, SCATTEROPS_INT32, 1, voxels->capacity, so_coord_columns(&pad->cloud));
    SO_TRY(so_check_array(arguments, "features", SO_WRITE, &pad->out, &pad->out));
    SO_TRY(so_check_array(arguments, "coords", SO_WRITE, &pad->coords, &pad->coords));
    SO_TRY(so_check_vector(arguments, "counts", SO_WRITE, voxels->counts, SCATTEROPS_INT32,
                           voxels->capacity, 1));
    return so_check_vector(arguments, "slot", SO_WRITE, voxels->slot, SCATTEROPS_INT64,
                           points->rows, 1);
}

static scatterops_status fill_voxels(const scatterops_context *context,
                                     const scatterops_voxels *voxels, const scatterops_cloud *cloud,
                                     so_request request) {
    so_call call;
    so_arguments arguments;
    so_pad_job pad = {0};
    SO_TRY(so_begin_checks(&arguments, &call, context, "fill_voxels"));
    SO_ACCEPT_STRUCT(&call, "voxels", voxels);
    SO_TRY(check_numbers(&arguments, SO_READ, voxels, cloud, &pad.cloud));
    SO_TRY(check_results(&arguments, voxels, &pad));
    pad.src = pad.cloud.points;
    pad.capacity = voxels->max_points;
    pad.mean = voxels->mean;
    pad.counts = so_ids_at(voxels->counts, false);
    if (pad.cloud.frames.offsets.data)
        pad.cloud.frames.offsets = so_ids_at(voxels->offsets, true);
    const scatterops_index index = {.length = pad.src.rows,
                                    .size = voxels->capacity,
                                    .ids = voxels->inverse,
                                    .dtype = SCATTEROPS_INT64,
                                    .stride = 1};
    const so_padding job = {pad, &index, pad.cloud.frames.count, voxels->slot};
    return so_finish(&call, request, so_padding_steps, &job);
}

scatterops_status scatterops_voxel_coords(const scatterops_context *context,
                                          const scatterops_array *coords,
                                          const scatterops_cloud *cloud) {
    return voxel_coords(context, coords, cloud, SO_RUN);
}

scatterops_status scatterops_voxel_coords_workspace(const scatterops_context *context,
                                                    const scatterops_array *coords,
                                                    const scatterops_cloud *cloud, int64_t *bytes) {
    return voxel_coords(context, coords, cloud, SO_QUERY(bytes));
}

scatterops_status scatterops_number_voxels(const scatterops_context *context,
                                           const scatterops_voxels *voxels,
                                           const scatterops_cloud *cloud) {
    return number_voxels(context, voxels, cloud, SO_RUN);
}

scatterops_status scatterops_number_voxels_workspace(const scatterops_context *context,
                                                     const scatterops_voxels *voxels,
                                                     const scatterops_cloud *cloud,
                                                     int64_t *bytes) {
    return number_voxels(context, voxels, cloud, SO_QUERY(bytes));
}

scatterops_status scatterops_fill_voxels(const scatterops_context *context,
                                         const scatterops_voxels *voxels,
                                         const scatterops_cloud *cloud) {
    return fill_voxels(context, voxels, cloud, SO_RUN);
}

scatterops_status scatterops_fill_voxels_workspace(const scatterops_context *context,
                                                   const scatterops_voxels *voxels,
                                                   const scatterops_cloud *cloud, int64_t *bytes) {
    return fill_voxels(context, voxels, cloud, SO_QUERY(bytes));
}
