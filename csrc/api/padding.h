#ifndef SO_API_PADDING_H
#define SO_API_PADDING_H

#include "common/backend.h"

typedef struct so_padding {
    so_pad_job pad; /* the steps fill in its lists */
    const scatterops_index *index;
    int64_t frames; /* as for so_pads_by_lists */
    /* Null, or for a plain index: receives each entry's rank, or -1 if it is not kept. */
    int64_t *slots;
} so_padding;

/* The steps that group an index and pad its rows, for an so_padding. */
scatterops_status so_padding_steps(so_call *call, const void *state);

#endif
