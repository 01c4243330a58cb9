/* Message passing. Reducing the source rows of each target's edges is a sparse-dense matrix product
 * (SpMM). A dot product of the rows at both ends of each edge is a sampled dense-dense product
 * (SDDMM). */
#ifndef SO_COMMON_EDGES_H
#define SO_COMMON_EDGES_H

#include "common/fault.h"
#include "common/types.h"

/* A graph's edges, grouped by one end. */
typedef struct so_adjacency {
    so_entries runs;
    int32_t *neighbours; /* the other end of the edge at each place */
    int64_t other_nodes; /* the number of nodes at that end */
} so_adjacency;

/* Whether no edge can have both ends, so that every result is 0. */
SO_INLINE bool so_is_edgeless(const so_adjacency *edges) {
    return edges->runs.length == 0 || edges->runs.size == 0 || edges->other_nodes == 0;
}

SO_INLINE int64_t so_edge_at(const so_adjacency *edges, int64_t place) {
    return so_safe_entry(((const int32_t *)edges->runs.entry.data)[place], edges->runs.length);
}

SO_INLINE int64_t so_neighbour_at(const so_adjacency *edges, int64_t place) {
    return so_safe_entry(edges->neighbours[place], edges->other_nodes);
}

/* The node that the edge at `place` is grouped by, or -1 if the edge is left out. */
SO_INLINE int64_t so_node_at(const so_adjacency *edges, int64_t place) {
    return so_safe_group(((const int32_t *)edges->runs.group.data)[place], edges->runs.size);
}

/* Turns a reduction into an SpMM: each edge reads the row of src at its other end. */
typedef struct so_spmm {
    /* The row to read at each sorted place. If null, each entry reads its own row. */
    int32_t *neighbours;
    /* Optional: 1 x edges x heads, of the accumulator's type, in the caller's order of edges. */
    scatterops_array weights;
    /* Optional, for the gradient of a mean of floats: each row of src is divided by its size here.
     */
    so_group_sizes divisors;
} so_spmm;

SO_INLINE int64_t so_head_width(const so_spmm *spmm, const scatterops_array *src) {
    return spmm->weights.data ? src->inner / spmm->weights.inner : src->inner;
}

/* Copies the source and target ids of the edges. If either is -1 or bad, both become -1. */
typedef struct so_copy_edges_job {
    so_entries ends[2];
    int32_t *copies[2];
} so_copy_edges_job;

/* Copies one edge, and returns the error of whichever end is out of range. */
SO_INLINE so_index_error so_copy_edge(const so_copy_edges_job *job, int64_t edge) {
    const so_index_error a = so_check_id(so_get(job->ends[0].group, edge), edge, job->ends[0].size);
    const so_index_error b = so_check_id(so_get(job->ends[1].group, edge), edge, job->ends[1].size);
    const bool kept = so_within(a.value, a.bound) && so_within(b.value, b.bound);
    job->copies[0][edge] = kept ? (int32_t)a.value : -1;
    job->copies[1][edge] = kept ? (int32_t)b.value : -1;
    return a.kind ? so_error_as(SO_SRC_OUT_OF_RANGE, a) : so_error_as(SO_DST_OUT_OF_RANGE, b);
}

/* For each edge and head, the dot product of `at_dst` at its target and `x` at its source. */
typedef struct so_sddmm_job {
    scatterops_array out, at_dst, x;
    so_entries runs;
    const int32_t *neighbours;
    so_group_sizes divisors; /* optional, by target */
} so_sddmm_job;

/* A dot product is added up in blocks of this many terms for each partial sum, and the blocks in
 * float64. One running total would drift on a long row. */
enum { SO_DOT_BLOCK = 128 };

/* What to divide the dot product of an edge by. Its `group` may be -1. */
SO_INLINE int64_t so_sddmm_divisor(const so_sddmm_job *job, int64_t group) {
    return so_has_sizes(job->divisors) && group >= 0 ? so_mean_divisor(job->divisors, group) : 1;
}

#endif
