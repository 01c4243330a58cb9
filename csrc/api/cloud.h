/* From the caller's grid and cloud to what kernels read. */
#ifndef SO_API_CLOUD_H
#define SO_API_CLOUD_H

#include "api/arguments.h"

/* The frames of `clean` have the caller's offsets, whose values are not yet checked. */
scatterops_status so_check_cloud(so_arguments *arguments, const scatterops_cloud *given,
                                 so_cloud *clean);

/* Points the frames of a batch to a checked copy of their offsets, in workspace. */
scatterops_status so_copy_frames(so_call *call, so_cloud *cloud);

static inline int64_t so_coord_columns(const so_cloud *cloud) {
    return cloud->frames.offsets.data ? 4 : 3;
}

#endif
