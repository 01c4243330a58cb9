/* Messages with a weight or a bias for each feature. Arrays are heads x rows x width, and an array
 * without data is absent. */
#ifndef SO_COMMON_MESSAGES_H
#define SO_COMMON_MESSAGES_H

#include "common/edges.h"

enum { SO_MASK_COLUMNS = 4 }; /* the columns that share a byte of a ReLU's mask */

/* Reduces weight * x[neighbour] + bias over each node's edges. */
typedef struct so_message_job {
    scatterops_array out, x;
    /* Of `edge_dtype`, and with the heads and width of x: what is broadcast has stride 0. */
    scatterops_array weight, bias;
    int32_t edge_dtype;
    scatterops_array mask, arg; /* as in scatterops_message_options */
    bool relu;
    int32_t reduce;
    so_adjacency edges;
    so_group_sizes divisors; /* optional: each row of x is divided by its size here */
} so_message_job;

/* An edge's "masked gradient" is that of its target, after the mask and a mean's division. It is
 * the gradient of the bias, and times x[source] that of the weight. Those two keep their own
 * shapes, and are summed over what was broadcast. */
typedef struct so_message_gradient_job {
    /* The gradient of x: a sum of messages along the reversed edges, whose `x` is the gradient of
     * the result. Its `out` may be absent. */
    so_message_job to_x;
    scatterops_array x, grad_weight, grad_bias;
    const int32_t *sources, *targets; /* of the edges, in the caller's order */
} so_message_gradient_job;

#endif
