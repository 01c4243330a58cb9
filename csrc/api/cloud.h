/* From the caller's grid and cloud to what kernels read. */
#ifndef SO_API_CLOUD_H
#define SO_API_CLOUD_H

#include "api/arguments.h"

/* Checks a point cloud. The values of its offsets are checked later, by so_copy_frames. */
scatterops_status so_check_cloud(so_arguments *arguments, const scatterops_cloud *given,
                                 so_cloud *checked);

/* For a batch, checks the offsets and copies them to workspace, and makes the cloud use the
 * copy. */
scatterops_status so_copy_frames(so_call *call, so_cloud *cloud);

static inline int64_t so_coord_columns(const so_cloud *cloud) {
    return cloud->frames.offsets.data ? 4 : 3;
}

#endif
