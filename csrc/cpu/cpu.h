/* The CPU's steps, and what they share. See common/backend.h for their contracts. */
#ifndef SO_CPU_CPU_H
#define SO_CPU_CPU_H

#include "common/backend.h"
#include "common/types.h"

scatterops_status so_cpu_sort(so_call *call, so_sort_job *job);
scatterops_status so_cpu_copy_sorted(so_call *call, const so_entries *runs, so_ids ids);
scatterops_status so_cpu_copy_offsets(so_call *call, const so_entries *runs, so_ids offsets);
scatterops_status so_cpu_find_offsets(so_call *call, const so_entries *runs);
scatterops_status so_cpu_expand_offsets(so_call *call, const so_entries *runs);
scatterops_status so_cpu_rank_by_counting(so_call *call, const so_rank_job *job);
scatterops_status so_cpu_rank_runs(so_call *call, const so_rank_job *job);
scatterops_status so_cpu_list(so_call *call, const so_list_job *job, so_lists *lists);
scatterops_status so_cpu_number(so_call *call, const so_number_job *job);
scatterops_status so_cpu_ravel(so_call *call, const so_ravel_job *job);
scatterops_status so_cpu_locate(so_call *call, const so_locate_job *job);
scatterops_status so_cpu_place(so_call *call, const so_place_job *job);
scatterops_status so_cpu_pad(so_call *call, const so_pad_job *job);
scatterops_status so_cpu_move(so_call *call, const so_move_job *job);
scatterops_status so_cpu_fill(so_call *call, const so_fill_job *job);
scatterops_status so_cpu_reduce(so_call *call, const so_reduce_job *job);
scatterops_status so_cpu_accumulate(so_call *call, const so_accumulate_job *job);
scatterops_status so_cpu_copy(so_call *call, void *to, const void *from, int64_t bytes);
scatterops_status so_cpu_bin(so_call *call, const so_bin_job *job);
scatterops_status so_cpu_transfer(so_call *call, const so_pair_table *table);
scatterops_status so_cpu_join(so_call *call, const so_join_job *job);
scatterops_status so_cpu_dot(so_call *call, const so_dot_job *job);
scatterops_status so_cpu_statistic(so_call *call, const so_statistic_job *job);
scatterops_status so_cpu_look_up(so_call *call, const so_look_up_job *job);
scatterops_status so_cpu_scatter_lines(so_call *call, const so_line_job *job);

/* Compiles a function for each instruction set, and lets the loader pick one. */
#ifdef __x86_64__
#define SO_VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define SO_VECTORISED
#endif

/* Less work than this is not worth waking a thread for. */
enum { SO_ELEMENTS_PER_TASK = 1 << 15 };

/* Fails at the first id that is out of range. */
scatterops_status so_cpu_check_ids(so_call *call, const so_entries *entries);

void so_cpu_copy_ids(so_ids to, so_ids from, int64_t length);

/* Runs `task` over `count` items, on the caller's threads if there are more than `grain`. */
scatterops_status so_cpu_for(so_call *call, int64_t count, int64_t grain, scatterops_task task,
                             const void *job);

/* Likewise, for items that are rows of the shape of `rows`. */
scatterops_status so_cpu_for_rows(so_call *call, int64_t count, const scatterops_array *rows,
                                  scatterops_task task, const void *job);

/* Defines a task that calls `function(&job, item)`, on a copy of the job that no store can alias.
 */
#define SO_CPU_TASK(name, Job, function)                                                           \
    static __attribute__((flatten)) void name(int64_t first, int64_t last, void *state) {          \
        const Job job = *(const Job *)state;                                                       \
        for (int64_t item = first; item < last; ++item)                                            \
            function(&job, item);                                                                  \
    }

/* Prepares the memory of an output that is about to be written whole. */
void so_cpu_will_fill(const scatterops_array *out);

/* Rows lie anywhere in memory, so loops ask for the start of one well before its turn. */
enum { SO_LINE_BYTES = 64, SO_PREFETCH_BYTES = 1024, SO_LINES_AHEAD = 64 };

static inline int64_t so_rows_ahead(int64_t bytes) {
    return SO_LINES_AHEAD / so_ceil_div(bytes, SO_LINE_BYTES);
}

static inline __attribute__((always_inline)) void so_prefetch(const char *start, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += SO_LINE_BYTES)
        __builtin_prefetch(start + at);
}

static inline char *so_address(const scatterops_array *array, int64_t outer, int64_t row,
                               int64_t inner) {
    const int64_t offset =
        outer * array->outer_stride + row * array->row_stride + inner * array->inner_stride;
    return (char *)array->data + offset * so_element_bytes(array->dtype);
}

#endif
