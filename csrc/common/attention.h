/* Attention along edges. Arrays are heads x rows x width, and an array without data is absent.
 *
 * No pass keeps anything for each edge; each computes the scores anew, with the same roundings.
 *
 * 1. The forward pass goes through each target's edges with an online softmax. It saves the
 *    target's normalizers: its largest score, and 1 over the sum of exp(score - largest). One
 *    logsumexp would lose that sum beside a large score, such as a mask of -1e9.
 * 2. The backward pass by target finds `mean_grad`: the mean of the weights' gradients, weighted by
 *    the weights. A score's gradient is weight * (weight's gradient - mean_grad). The query's is a
 *    sum of those times the score's derivative by the query. As mean_grad is known only after the
 *    last edge, that sum is kept in two parts, of which the second is then multiplied by mean_grad.
 * 3. The backward pass by source gives all the other gradients. */
#ifndef SO_COMMON_ATTENTION_H
#define SO_COMMON_ATTENTION_H

#include "common/edges.h"
#include "common/random.h"

typedef struct so_dropout {
    const int64_t *seed; /* on the device; null without dropout */
    uint64_t threshold;  /* a weight is kept if its 32 random bits are at least this */
    double scale;        /* of the weights that are kept */
} so_dropout;

/* Whether dropout keeps weight number `edge * heads + head`. */
SO_INLINE bool so_dropout_keeps(const so_dropout *dropout, int64_t seed, int64_t number) {
    return so_random_bits(seed, number) >> 32 >= dropout->threshold;
}

/* What every pass reads. */
typedef struct so_attention {
    scatterops_attention_arrays inputs;
    int32_t score; /* a scatterops_score; no back end gets GAT_VECTORS */
    double factor;
    so_dropout dropout;
    so_adjacency by_dst;
    scatterops_array normalizers; /* which the forward pass writes */
} so_attention;

typedef struct so_attention_job {
    so_attention attention;
    scatterops_array out, weights;
    const int32_t *targets; /* of the edges, in the caller's order */
} so_attention_job;

typedef struct so_attention_gradient_job {
    so_attention attention;
    so_adjacency by_src;
    scatterops_array grad, grad_weights;
    /* Here the vector's gradient has a row for each source. A later step adds those up. */
    scatterops_attention_arrays grads;
} so_attention_gradient_job;

/* GAT_VECTORS is GAT, after a step that scores each node: a score is the dot product of the node's
 * value and a vector. There is one of each for both ends of an edge, the source first. */
enum { SO_ENDS = 2 };

typedef struct so_node_score_job {
    scatterops_array value, vectors[SO_ENDS];
    scatterops_array scores[SO_ENDS]; /* written; the backward step reads their gradients here */
    /* Optional outputs of the backward step, which adds to `grad_value`. */
    scatterops_array grad_value, grad_vectors[SO_ENDS];
} so_node_score_job;

/* A vector's gradient is summed in chunks of this many nodes, so its order is reproducible. */
SO_INLINE int64_t so_score_chunk_nodes(int64_t nodes) {
    enum { FEWEST_NODES = 32, MOST_CHUNKS = 1024 };
    return so_max(FEWEST_NODES, so_ceil_div(nodes, MOST_CHUNKS));
}

#endif
