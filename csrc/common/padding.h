/* Groups as rows of one capacity. */
#ifndef SO_COMMON_PADDING_H
#define SO_COMMON_PADDING_H

#include "common/cells.h"

/* Each group's entries, at the places from its start to its end. Unlike runs, lists may lie in any
 * order. */
typedef struct so_lists {
    int64_t length, size;
    so_ids entry; /* at each place */
    const int32_t *starts, *ends;
    uint32_t start_stride; /* 1 or 2 */
} so_lists;

/* For runs with offsets. */
SO_INLINE so_lists so_lists_of(so_entries runs) {
    const so_lists lists = {runs.length, runs.size, runs.entry, runs.offsets, runs.offsets + 1, 1};
    return lists;
}

/* Gives each group the rows of its first `capacity` entries, or their mean. */
typedef struct so_pad_job {
    scatterops_array out; /* dense: size x capacity x inner, or size x 1 x inner for means */
    scatterops_array src;
    so_lists lists;
    int64_t capacity;
    bool mean;           /* of floats */
    uint64_t pattern[2]; /* the bytes of the padding, repeated */
    so_ids counts;       /* optional */
    /* Optional: gets the cell of each group's first point. The cloud's frames are of groups. */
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

SO_INLINE int64_t so_member(const so_pad_job *job, so_span span, int64_t slot) {
    return so_safe_entry(so_get(job->lists.entry, span.start + slot), job->lists.length);
}

/* Writes a group's count and coordinates. */
SO_INLINE void so_describe(const so_pad_job *job, int64_t group) {
    const so_span span = so_span_of(job, group);
    if (job->counts.data)
        so_set(job->counts, group, span.count);
    if (!job->coords.data)
        return;
    so_cell cell = {-1, -1, -1, -1};
    if (span.count > 0)
        cell =
            so_cell_of(&job->cloud, so_member(job, span, 0), so_frame_of(job->cloud.frames, group));
    so_write_cell(&job->coords, group, cell);
}

/* Turns ranks into id * id_step + rank * rank_step, and into -1 from the limit on. */
typedef struct so_place_job {
    int64_t *ranks;
    so_entries entries;
    int64_t limit, id_step, rank_step;
} so_place_job;

SO_INLINE void so_place(const so_place_job *job, int64_t entry) {
    const int64_t id = so_get(job->entries.group, entry);
    const int64_t rank = job->ranks[entry];
    const bool kept = so_within(id, job->entries.size) && so_within(rank, job->limit);
    job->ranks[entry] = kept ? id * job->id_step + rank * job->rank_step : -1;
}

#endif
