/* Pairs that have been checked, in the order in which they run. */
#ifndef SO_API_PLAN_H
#define SO_API_PLAN_H

#include "api/call.h"

typedef struct so_planned {
    so_pair pair; /* its blocks and slots are set when it is put in a table */
    const so_dim *dims;
    /* Pairs run in waves. A strided target that overlaps an earlier one goes in a later wave. */
    int64_t wave;
    int64_t overlap_group; /* the number of one pair of the group, the same for all of them */
} so_planned;

struct scatterops_plan {
    int64_t count; /* of pairs that are not empty */
    const so_planned *pairs;
    so_ids order;
    /* `opaque` is the first pair whose dtype cannot be added, and `sharing` two pairs whose targets
     * overlap. They are -1 if there are none. */
    int64_t opaque, sharing[2];
};

#endif
