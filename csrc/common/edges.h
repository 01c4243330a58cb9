/* Edges: rows that entries read in place of their own. */
#ifndef SO_COMMON_EDGES_H
#define SO_COMMON_EDGES_H

#include "common/fault.h"
#include "common/types.h"

/* Makes a reduction read the row of src at the other end of each edge. */
typedef struct so_links {
    int32_t *neighbours;      /* by sorted place; null: an entry reads its own row */
    scatterops_array weights; /* optional: 1 x length x heads of the accumulator, by entry */
} so_links;

SO_INLINE int64_t so_head_width(const so_links *links, const scatterops_array *src) {
    return links->weights.data ? src->inner / links->weights.inner : src->inner;
}

/* Copies both ends of each edge, as -1 unless both are in a group. */
typedef struct so_join_job {
    so_entries ends[2];
    int32_t *copies[2];
} so_join_job;

/* Returns the fault of either end. */
SO_INLINE so_finding so_join(const so_join_job *job, int64_t edge) {
    const so_finding a = so_judge_id(so_get(job->ends[0].group, edge), edge, job->ends[0].size);
    const so_finding b = so_judge_id(so_get(job->ends[1].group, edge), edge, job->ends[1].size);
    const bool kept = so_within(a.value, a.bound) && so_within(b.value, b.bound);
    job->copies[0][edge] = kept ? (int32_t)a.value : -1;
    job->copies[1][edge] = kept ? (int32_t)b.value : -1;
    return a.kind ? a : b;
}

/* Gives each edge and head the dot product of its group's row of `own` and its neighbour's of `x`.
 */
typedef struct so_dot_job {
    scatterops_array out, own, x;
    so_entries runs;
    const int32_t *neighbours;
} so_dot_job;

#endif
