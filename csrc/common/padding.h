/* Padding: each group's rows are copied to a block of the same capacity. */
#ifndef SO_COMMON_PADDING_H
#define SO_COMMON_PADDING_H

#include "common/cells.h"

/* The entries of group g are at places starts[g] to ends[g] - 1. Unlike sorted runs, the lists of
 * different groups may lie in memory in any order. */
typedef struct so_entry_lists {
    int64_t length, size;
    so_ids entry; /* the entry at each place */
    const int32_t *starts, *ends;
    uint32_t start_stride; /* 2 where the starts alternate with other counters, else 1 */
} so_entry_lists;

/* Sorted runs as lists. The runs need their offsets. */
SO_INLINE so_entry_lists so_entry_lists_of(so_entries runs) {
    const so_entry_lists lists = {runs.length,  runs.size,        runs.entry,
                                  runs.offsets, runs.offsets + 1, 1};
    return lists;
}

/* Copies the rows of each group's first `capacity` entries to `out`, or writes their mean. */
typedef struct so_pad_job {
    scatterops_array out; /* dense: size x capacity x inner, or size x 1 x inner for means */
    scatterops_array src;
    so_entry_lists lists;
    int64_t capacity;
    bool mean;           /* only for float types */
    uint64_t pattern[2]; /* the bytes of the padding, repeated */
    so_ids counts;       /* optional: receives how many rows each group keeps */
    /* Optional, for voxels: receives the cell of each group's first point. Here the frames of
     * `cloud` are ranges of voxels, and not of points. */
    scatterops_array coords;
    so_cloud cloud;
} so_pad_job;

/* The places of the entries that a group keeps. */
typedef struct so_span {
    int32_t start, count;
} so_span;

SO_INLINE so_span so_span_of(const so_pad_job *job, int64_t group) {
    const int32_t start = job->lists.starts[(size_t)(uint32_t)group * job->lists.start_stride];
    const int32_t length = (int32_t)job->lists.length;
    const int32_t end = job->lists.ends[group] < length ? job->lists.ends[group] : length;
    const int32_t count = start < 0 || end < start ? 0 : end - start;
    const so_span span = {start, count < (int32_t)job->capacity ? count : (int32_t)job->capacity};
    return span;
}

SO_INLINE int64_t so_listed_entry(const so_pad_job *job, so_span span, int64_t slot) {
    return so_safe_entry(so_get(job->lists.entry, span.start + slot), job->lists.length);
}

SO_INLINE void so_write_count_and_coords(const so_pad_job *job, int64_t group) {
    const so_span span = so_span_of(job, group);
    if (job->counts.data)
        so_set(job->counts, group, span.count);
    if (!job->coords.data)
        return;
    so_cell cell = {-1, -1, -1, -1};
    if (span.count > 0)
        cell = so_cell_of(&job->cloud, so_listed_entry(job, span, 0),
                          so_frame_of(job->cloud.frames, group));
    so_write_cell(&job->coords, group, cell);
}

/* Replaces each entry's rank by its row in a padded array, id * id_step + rank * rank_step. An
 * entry whose rank is `limit` or more gets -1. */
typedef struct so_ranks_to_rows_job {
    int64_t *ranks;
    so_entries entries;
    int64_t limit, id_step, rank_step;
} so_ranks_to_rows_job;

SO_INLINE void so_rank_to_row(const so_ranks_to_rows_job *job, int64_t entry) {
    const int64_t id = so_get(job->entries.group, entry);
    const int64_t rank = job->ranks[entry];
    const bool kept = so_within(id, job->entries.size) && so_within(rank, job->limit);
    job->ranks[entry] = kept ? id * job->id_step + rank * job->rank_step : -1;
}

#endif
