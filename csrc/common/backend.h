/* The steps that each back end implements.
 *
 * An operation is a sequence of steps, and runs twice. In the first pass `sizing` is set, and each
 * step only reserves its workspace. In the second it runs. The same code thus sizes the workspace
 * and slices it, so the two cannot disagree. */
#ifndef SO_COMMON_BACKEND_H
#define SO_COMMON_BACKEND_H

#include "common/attention.h"
#include "common/bags.h"
#include "common/bins.h"
#include "common/call.h"
#include "common/edges.h"
#include "common/keys.h"
#include "common/messages.h"
#include "common/neighbors.h"
#include "common/optimizers.h"
#include "common/padding.h"
#include "common/pairs.h"
#include "common/statistics.h"
#include "common/tuples.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Sorts ids stably. */
typedef struct so_sort_job {
    so_ids ids;
    /* The caller sets `length` and `size`. If it also sets `offsets`, it provides all the buffers.
     * Otherwise the step points `group` and `entry` to workspace. */
    so_entries runs;
    so_ids copy; /* with `offsets`: receives the ids in the caller's order */
    /* Null, or a value of 2, 4 or 8 bytes for each entry. A back end may sort these values instead
     * of the entries. It then points `items` to the sorted values, and leaves `runs.entry` without
     * data. */
    void *items;
    int item_bytes;
    bool has_found_offsets; /* set by a back end that has filled any `runs.offsets` on its way */
} so_sort_job;

/* Whether the sorted ids need 64 bits. */
SO_INLINE bool so_sorts_int64(const so_sort_job *job) {
    return job->ids.is_int64 && !so_within(job->runs.size, INT64_C(1) << 31);
}

/* Writes each entry's rank: the number of earlier entries in its group. */
typedef struct so_rank_job {
    so_ids out;
    so_entries entries;
    bool by_buckets; /* for `rank_by_counting` on CUDA: split the entries into buckets first */
} so_rank_job;

/* Lists the entries of each group of a plain index in workspace, without a sort. Only the first
 * `limit` entries of each list are valid. */
typedef struct so_entry_list_job {
    so_entries entries;
    int64_t limit;
    int64_t *ranks; /* null, or receives each entry's rank, or -1 if that is `limit` or more */
} so_entry_list_job;

/* A gather: copies each group's row of src to its entries' rows of out. With `assign` it is the
 * reverse, and copies the row of the last entry of each run to its group. */
typedef struct so_copy_rows_job {
    scatterops_array out, src;
    so_entries entries;
    bool assign;
    bool last_only; /* in a gather by runs, all but the last entry of each get zeros */
    bool scales;    /* apply alpha, and convert to the dtype of out */
    scatterops_scalar alpha;
    /* If it has data, an element is kept only where its arg names the entry, and is 0 elsewhere. */
    scatterops_array arg;
    so_group_sizes divisors; /* optional, for floats: divide each row by the size of its group */
} so_copy_rows_job;

/* Sets the rows of empty groups to a value. It may overwrite other rows too, so it runs first. */
typedef struct so_fill_job {
    scatterops_array out;
    so_entries runs;
    uint64_t pattern; /* the bytes of the value, repeated */
} so_fill_job;

/* Reduces each run into the row of its group. */
typedef struct so_reduce_job {
    scatterops_array out, src;
    scatterops_array arg; /* optional */
    so_entries runs;
    int32_t reduce; /* not MEAN or ASSIGN */
    bool mean, with_old;
    bool fills_empty; /* also write the rows of empty groups; only on CUDA, for runs with offsets */
    scatterops_scalar alpha;
    so_spmm spmm; /* Optional, and not for PROD. Its weights replace alpha. */
} so_reduce_job;

/* Reduces rows by a plain index without sorting it: with atomics or by buckets on CUDA, and with a
 * table for each chunk of the index on the CPU. */
typedef struct so_unsorted_reduce_job {
    scatterops_array out, src;
    scatterops_array arg; /* optional */
    so_entries entries;
    const so_tuples *tuples; /* null, or for atomic sums: these name the rows, in place of ids */
    int32_t reduce;          /* SUM, MIN or MAX, or on CUDA also ASSIGN */
    bool mean;
    int32_t *counts;  /* optional, for a mean: receives the number of entries in each group */
    bool keeps_empty; /* leave the rows of empty groups as they are */
    bool with_old;    /* old values take part; needs `keeps_empty`, and is not for a mean */
    bool by_buckets;  /* for a sum on CUDA: in place of atomics, which makes it reproducible */
    scatterops_scalar alpha;
} so_unsorted_reduce_job;

/* X(name, parameters after the call). A step that reads the caller's ids or offsets checks them.
 * The CPU fails before it writes an output; CUDA skips the entry and records a fault. */
#define SO_STEPS(X)                                                                                \
    X(sort, so_sort_job *job)                                                                      \
    /* Copy the caller's sorted ids to runs->group, or offsets to runs->offsets. */                \
    X(copy_sorted, const so_entries *runs, so_ids ids)                                             \
    X(copy_offsets, const so_entries *runs, so_offsets offsets)                                    \
    /* Fill runs->offsets from runs->group, or the reverse. */                                     \
    X(find_offsets, const so_entries *runs)                                                        \
    X(expand_offsets, const so_entries *runs)                                                      \
    /* Write the length of each group's run. */                                                    \
    X(count_runs, const so_entries *runs, int32_t *counts)                                         \
    /* Rank a plain index with a counter for each id, or runs by their places. */                  \
    X(rank_by_counting, const so_rank_job *job)                                                    \
    X(rank_runs, const so_rank_job *job)                                                           \
    X(list_entries, const so_entry_list_job *job, so_entry_lists *lists)                           \
    X(number_keys, const so_number_job *job)                                                       \
    X(ravel_tuples, const so_ravel_job *job)                                                       \
    X(locate_points, const so_locate_job *job)                                                     \
    X(ranks_to_rows, const so_ranks_to_rows_job *job)                                              \
    X(pad, const so_pad_job *job)                                                                  \
    X(copy_rows, const so_copy_rows_job *job)                                                      \
    X(fill_empty_groups, const so_fill_job *job)                                                   \
    X(reduce_runs, const so_reduce_job *job)                                                       \
    X(reduce_unsorted, const so_unsorted_reduce_job *job)                                          \
    X(copy_bytes, void *to, const void *from, int64_t bytes)                                       \
    X(copy_bag_ids, const so_bag_ids_job *job)                                                     \
    X(reduce_bags, const so_bag_job *job)                                                          \
    X(number_runs, const so_distinct_job *job)                                                     \
    X(optimizer_step, const so_optimizer_job *job)                                                 \
    X(bin_samples, const so_bin_job *job)                                                          \
    X(copy_or_add_pairs, const so_pair_table *table)                                               \
    X(copy_edges, const so_copy_edges_job *job)                                                    \
    X(sddmm, const so_sddmm_job *job)                                                              \
    /* These write every element of their outputs. The graph has edges, sources and targets. */    \
    X(reduce_messages, const so_message_job *job)                                                  \
    X(message_gradients, const so_message_gradient_job *job)                                       \
    X(attention, const so_attention_job *job)                                                      \
    X(attention_gradients, const so_attention_gradient_job *job)                                   \
    X(score_nodes, const so_node_score_job *job)                                                   \
    X(node_score_gradients, const so_node_score_job *job)                                          \
    X(statistic, const so_statistic_job *job)                                                      \
    X(prepare_lattices, const so_lattice_job *job)                                                 \
    X(curve_keys, const so_tree_job *job)                                                          \
    X(build_point_tree, const so_tree_job *job)                                                    \
    X(count_neighbors, const so_search_job *job)                                                   \
    X(list_neighbors, const so_search_job *job)                                                    \
    X(farthest_points, const so_farthest_job *job)                                                 \
    /* These work on tuples directly, without a pass that turns them into ids. */                  \
    X(gather_by_tuples, const so_tuple_gather_job *job)                                            \
    X(scatter_along_axis, const so_axis_scatter_job *job)

/* What a call must put back, if it had to switch to its device. */
typedef struct so_previous_device {
    bool switched;
    void *context; /* a CUcontext; null if the thread had none */
} so_previous_device;

typedef struct so_backend {
    /* Make the call's device current, and put the previous one back. Null on the CPU. */
    scatterops_status (*enter)(so_call *call, so_previous_device *previous);
    scatterops_status (*leave)(so_call *call, so_previous_device previous);
#define SO_STEP(name, ...) scatterops_status (*(name))(so_call * call, __VA_ARGS__);
    SO_STEPS(SO_STEP)
#undef SO_STEP
} so_backend;

/* If only the offsets of the runs are known, writes their ids to workspace too. */
static inline scatterops_status so_ensure_ids(so_call *call, so_entries *runs) {
    if (runs->group.data || !runs->offsets)
        return SCATTEROPS_OK;
    runs->group = so_take_ids(call, runs->length, false);
    return call->backend->expand_offsets(call, runs);
}

extern const so_backend so_cpu_backend;

/* The most shared memory that a block can have on the call's GPU. */
int so_cuda_shared_bytes(const so_call *call);

/* In a build without CUDA, these fail with a message that says what to install. */
extern const so_backend so_cuda_backend;
scatterops_status so_cuda_pin(so_call *call, void **memory, size_t bytes);
scatterops_status so_cuda_unpin(const char *label, void *memory);

#ifdef __cplusplus
}
#endif

#endif
