/* The steps that a back end provides, and what it may ask of the API layer.
 *
 * An operation is a sequence of steps, and runs twice: first with `sizing` set, when each step only
 * takes its workspace, and then for real. So the query and the slicing cannot disagree. */
#ifndef SO_COMMON_BACKEND_H
#define SO_COMMON_BACKEND_H

#include "common/bins.h"
#include "common/edges.h"
#include "common/fault.h"
#include "common/keys.h"
#include "common/padding.h"
#include "common/pairs.h"
#include "common/statistics.h"
#include "common/tuples.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct so_call {
    const char *label;
    const scatterops_context *context;
    const struct so_backend *backend;
    bool sizing;
    int64_t taken, peak; /* bytes of workspace now, and at most */
} so_call;

/* Takes aligned workspace. While sizing, the result is not null, but must not be used. */
void *so_take(so_call *call, int64_t bytes);

/* Lets later steps use again what has been taken since `taken`. */
static inline void so_give_back(so_call *call, int64_t taken) {
    call->taken = taken;
}

static inline so_ids so_take_ids(so_call *call, int64_t length, bool wide) {
    return so_ids_at(so_take(call, length * (wide ? 8 : 4)), wide);
}

/* Takes the workspace of the `number` step. */
so_numbering so_take_numbering(so_call *call, const so_number_job *job);

/* Set the thread's message, and return the status. */
scatterops_status so_fail(const char *label, scatterops_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
scatterops_status so_fail_finding(const char *label, so_finding finding);

/* Sorts ids stably. */
typedef struct so_sort_job {
    so_ids ids;
    /* `length` and `size` are given. With `offsets`, so are all the buffers; without, the step
     * points `group` and `entry` to workspace. */
    so_entries runs;
    so_ids copy; /* with `offsets`: gets the ids in their first order */
    /* Null, or an item of 2, 4 or 8 bytes for each entry. A step that sorts the items in place of
     * the entries points this to the result, and leaves `runs.entry` without data. */
    void *items;
    int item_bytes;
} so_sort_job;

/* Whether the sorted ids need 64 bits. */
SO_INLINE bool so_sorts_wide(const so_sort_job *job) {
    return job->ids.wide && job->runs.size > INT32_MAX;
}

/* Gives each entry the number of earlier ones in its group. */
typedef struct so_rank_job {
    so_ids out;
    so_entries entries;
} so_rank_job;

/* Lists the entries of each group of a plain index in workspace, without a sort. Only the first
 * `limit` of a list are set. */
typedef struct so_list_job {
    so_entries entries;
    int64_t limit;
    int64_t *ranks; /* null, or gets each entry's rank, and -1 from the limit on */
} so_list_job;

/* Copies a row for each place: from its group to its entry or, under `assign`, from the last entry
 * of each run to its group. */
typedef struct so_move_job {
    scatterops_array out, src;
    so_entries entries;
    bool assign;
    bool scales; /* apply alpha, and convert to the dtype of out */
    scatterops_scalar alpha;
    scatterops_array arg; /* with data: keep only the elements whose arg names the entry */
} so_move_job;

/* Sets the rows of the groups that have no run, or all their elements' args. It may set the other
 * rows too. */
typedef struct so_fill_job {
    scatterops_array out;
    so_entries runs;
    uint64_t pattern; /* the bytes of the value, repeated */
} so_fill_job;

/* Reduces each run into the row of its group. */
typedef struct so_reduce_job {
    scatterops_array out, src;
    scatterops_array arg; /* no data: not wanted */
    so_entries runs;
    int32_t reduce; /* one of SO_FOLDS or SO_CHOICES */
    bool mean, with_old;
    scatterops_scalar alpha;
    so_links links; /* not for PROD; a weight takes the place of alpha */
} so_reduce_job;

/* Reduces rows by a plain index, without sorting. */
typedef struct so_accumulate_job {
    scatterops_array out, src;
    scatterops_array arg; /* optional */
    so_entries entries;
    int32_t reduce; /* SUM or, on the CPU, one of SO_CHOICES */
    bool mean;
    bool with_old; /* not for a mean, or an `out` of a half type; without it, fills `out` */
    scatterops_scalar alpha;
} so_accumulate_job;

/* X(name, parameters after the call). A step that reads the caller's ids or offsets checks them:
 * the CPU fails before it writes an output, and CUDA skips and records. */
#define SO_STEPS(X)                                                                                \
    X(sort, so_sort_job *job)                                                                      \
    /* Copy the caller's sorted ids to runs->group, or offsets to runs->offsets. */                \
    X(copy_sorted, const so_entries *runs, so_ids ids)                                             \
    X(copy_offsets, const so_entries *runs, so_ids offsets)                                        \
    /* Fill runs->offsets from runs->group, or the reverse. */                                     \
    X(find_offsets, const so_entries *runs)                                                        \
    X(expand_offsets, const so_entries *runs)                                                      \
    /* Rank a plain index with a counter for each id, or runs by their places. */                  \
    X(rank_by_counting, const so_rank_job *job)                                                    \
    X(rank_runs, const so_rank_job *job)                                                           \
    X(list, const so_list_job *job, so_lists *lists)                                               \
    X(number, const so_number_job *job)                                                            \
    X(ravel, const so_ravel_job *job)                                                              \
    X(locate, const so_locate_job *job)                                                            \
    X(place, const so_place_job *job)                                                              \
    X(pad, const so_pad_job *job)                                                                  \
    X(move, const so_move_job *job)                                                                \
    X(fill, const so_fill_job *job)                                                                \
    X(reduce, const so_reduce_job *job)                                                            \
    X(accumulate, const so_accumulate_job *job)                                                    \
    X(copy, void *to, const void *from, int64_t bytes)                                             \
    X(bin, const so_bin_job *job)                                                                  \
    X(transfer, const so_pair_table *table)                                                        \
    X(join, const so_join_job *job)                                                                \
    X(dot, const so_dot_job *job)                                                                  \
    X(statistic, const so_statistic_job *job)                                                      \
    /* These spare a pass over ids, and the second a sort. */                                      \
    X(look_up, const so_look_up_job *job)                                                          \
    X(scatter_lines, const so_line_job *job)

typedef struct so_backend {
    /* Make the call's device current, and put the previous one back. Null on the CPU. */
    scatterops_status (*enter)(so_call *call, int *previous);
    scatterops_status (*leave)(so_call *call, int previous);
#define SO_STEP(name, ...) scatterops_status (*(name))(so_call * call, __VA_ARGS__);
    SO_STEPS(SO_STEP)
#undef SO_STEP
} so_backend;

/* Gives runs that have only offsets their ids too, in workspace. */
scatterops_status so_need_ids(so_call *call, so_entries *runs);

extern const so_backend so_cpu_backend;

/* In a build without CUDA, these fail with advice. */
extern const so_backend so_cuda_backend;
scatterops_status so_cuda_pin(so_call *call, void **memory, size_t bytes);
scatterops_status so_cuda_unpin(const char *label, void *memory);

#ifdef __cplusplus
}
#endif

#endif
