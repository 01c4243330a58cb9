#ifndef SO_API_RANK_H
#define SO_API_RANK_H

#include "common/backend.h"

/* The steps of scatterops_group_rank. `out` is int64. */
scatterops_status so_rank(so_call *call, so_ids out, const scatterops_index *index);

#endif
