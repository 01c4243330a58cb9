/* Pairs that have been checked, in the order in which they run. */
#ifndef SO_API_PLAN_H
#define SO_API_PLAN_H

#include "api/call.h"

typedef struct so_planned {
    so_pair pair; /* without its blocks and slots */
    const so_dim *dims;
    int64_t wave;   /* it runs after every pair of an earlier one */
    int64_t bundle; /* the number of some pair in it */
} so_planned;

struct scatterops_plan {
    int64_t count; /* of pairs that are not empty */
    const so_planned *pairs;
    so_ids order;
    /* The first pair that cannot be added, and two whose targets share memory; or else -1. */
    int64_t opaque, sharing[2];
};

#endif
