/* scatterops: gather, scatter, embedding tables, histograms, voxels and neighbors on raw pointers,
 * for CPU and CUDA.
 *
 * An operation never allocates by itself, synchronises, prints or exits. It uses only the given
 * stream, leaves the current device as it found it, and may be called from many threads at once.
 * One that refuses its arguments has changed nothing.
 *
 * Each operation NAME has a query, NAME_workspace, that checks the same arguments and gives the
 * bytes of scratch memory that the operation needs. The answer depends on types, layouts and the
 * context's device and threads, and never on data.
 *
 * A struct that starts with struct_size may gain fields at its end; the others never change. Set
 * struct_size to the sizeof that your program was compiled with. Fields that a later library has
 * and your struct lacks count as zero. */
#ifndef SCATTEROPS_H
#define SCATTEROPS_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SCATTEROPS_ABI_VERSION 1

/* The most entries in an index, and the most groups in a grouped one. */
#define SCATTEROPS_MAX_LENGTH 2147483647

/* The most dimensions in a scatterops_layout. */
#define SCATTEROPS_MAX_DIMS 64

/* The most images of a periodic cell that the radius of a search may reach. */
#define SCATTEROPS_MAX_IMAGES 1048576

/* The `device` of a call that runs on the CPU. */
#define SCATTEROPS_CPU (-1)

typedef enum scatterops_status {
    SCATTEROPS_OK = 0,
    SCATTEROPS_ERROR_VALUE = 1,        /* a wrong shape, pointer or option, or aliasing */
    SCATTEROPS_ERROR_TYPE = 2,         /* a dtype that the operation does not take */
    SCATTEROPS_ERROR_INDEX = 3,        /* an id or offset out of range or out of order */
    SCATTEROPS_ERROR_WORKSPACE = 4,    /* less workspace than the query gave */
    SCATTEROPS_ERROR_CUDA = 5,         /* a CUDA error, or a build without CUDA */
    SCATTEROPS_ERROR_PENDING_FAULT = 6 /* see stops_at_fault in scatterops_context */
} scatterops_status;

typedef enum scatterops_dtype {
    SCATTEROPS_FLOAT32 = 0,
    SCATTEROPS_FLOAT64 = 1,
    SCATTEROPS_FLOAT16 = 2,
    SCATTEROPS_BFLOAT16 = 3,
    SCATTEROPS_INT32 = 4,
    SCATTEROPS_INT64 = 5,
    /* Integers that can be copied, and be the samples of a histogram. */
    SCATTEROPS_INT8 = 16,
    SCATTEROPS_UINT8 = 17,
    SCATTEROPS_INT16 = 18,
    /* Opaque elements of 1 to 16 bytes, which can be copied but not scaled or reduced. */
    SCATTEROPS_BYTES1 = 32,
    SCATTEROPS_BYTES2 = 33,
    SCATTEROPS_BYTES4 = 34,
    SCATTEROPS_BYTES8 = 35,
    SCATTEROPS_BYTES16 = 36
} scatterops_dtype;

typedef enum scatterops_reduce {
    SCATTEROPS_SUM = 0,
    SCATTEROPS_MEAN = 1, /* an integer mean floors */
    SCATTEROPS_PROD = 2,
    SCATTEROPS_MIN = 3, /* the first position wins a tie; the first NaN beats all else */
    SCATTEROPS_MAX = 4,
    SCATTEROPS_ASSIGN = 5 /* the last position wins, as a whole row */
} scatterops_reduce;

/* What a scatter does with the values that its output already holds. */
typedef enum scatterops_mode {
    SCATTEROPS_FILL = 0,    /* write every row; an empty group gets 0, or 1 under PROD */
    SCATTEROPS_REPLACE = 1, /* overwrite the rows that the index names, and touch no other */
    /* as REPLACE, but the old value is reduced too (except under ASSIGN) */
    SCATTEROPS_UPDATE = 2
} scatterops_mode;

/* An array of outer x rows x inner elements, where an index picks among the rows. Strides count
 * elements and are not negative. `data` is aligned to one element; it may be null in an empty
 * array. */
typedef struct scatterops_array {
    void *data;
    int32_t dtype; /* a scatterops_dtype */
    int64_t outer, rows, inner;
    int64_t outer_stride, row_stride, inner_stride;
} scatterops_array;

/* The group of each of `length` entries: an id from 0 to size - 1, or -1 for none.
 *
 * A plain index sets `ids`, `dtype` and `stride`, and leaves the rest null. A grouped index has
 * `offsets`, and is filled by one of the scatterops_group functions; operations on it need no
 * sort. */
typedef struct scatterops_index {
    size_t struct_size; /* sizeof(scatterops_index) */
    int64_t length, size;
    void *ids;           /* [length] */
    int32_t dtype;       /* of ids: SCATTEROPS_INT32 or SCATTEROPS_INT64 */
    int64_t stride;      /* of ids, in elements */
    int32_t *sorted_ids; /* [length] the ids in sorted order, with -1 last */
    int32_t *order;      /* [length] the entries in that order; null if the ids came sorted */
    int32_t *offsets;    /* [size + 1] where each group starts in that order */
} scatterops_index;

/* A scale factor. Float arrays use `real` and integer arrays `integer`, unless `data` is set. That
 * points to one value on the call's device: a double for float64, a float for the other float
 * types, and an int64_t for integers. */
typedef struct scatterops_scalar {
    double real;
    int64_t integer;
    const void *data;
} scatterops_scalar;

/* Where CUDA kernels record the first bad id that they skip. */
typedef struct scatterops_fault scatterops_fault;

/* Runs task(first, last, state) on ranges that together cover [begin, end) once, and returns 0 when
 * all have finished. Ranges should hold at least `grain` items. */
typedef void (*scatterops_task)(int64_t first, int64_t last, void *state);
typedef int32_t (*scatterops_parallel_for)(int64_t begin, int64_t end, int64_t grain,
                                           scatterops_task task, void *state);

/* Returns `bytes` of workspace on `device`, or null if it cannot. The caller frees that memory once
 * the operation has finished, which on CUDA is in stream order. */
typedef void *(*scatterops_allocate)(int32_t device, int64_t bytes, void *allocator);

typedef struct scatterops_context {
    size_t struct_size;      /* sizeof(scatterops_context) */
    int32_t device;          /* a CUDA device number, or SCATTEROPS_CPU */
    void *stream;            /* a cudaStream_t */
    void *workspace;         /* on the device, at any alignment, apart from every argument */
    int64_t workspace_bytes; /* its size */
    scatterops_fault *fault; /* null: CUDA kernels skip bad ids without a record */
    scatterops_parallel_for parallel_for; /* null: CPU kernels run on the calling thread */
    int32_t threads;                      /* how many threads parallel_for has */
    const char *label; /* null, or the operation's name in messages; must outlive any fault */
    /* 1: while `fault` holds a bad id, operations do not run, and give
     * SCATTEROPS_ERROR_PENDING_FAULT. */
    int32_t stops_at_fault;
    /* Null, or called at most once in an operation, if `workspace` is too small. It saves the
     * query. */
    scatterops_allocate allocate;
    void *allocator; /* passed to allocate */
} scatterops_context;

/* ---- The library ---- */

/* The SCATTEROPS_ABI_VERSION that the library was built with. */
int32_t scatterops_abi_version(void);

/* The back ends, as text: "CPU only", or the CUDA version and architectures. */
const char *scatterops_build_info(void);

/* The message of the last call that failed on this thread. */
const char *scatterops_last_error(void);

/* The bytes of workspace that were needed by the last call on this thread that had too little. A
 * caller may try an operation with the workspace that it has, instead of a query. */
int64_t scatterops_last_workspace(void);

/* ---- Bad ids on CUDA ---- */

/* Allocates a record in pinned host memory, for kernels on one device. Safe during a capture. */
scatterops_status scatterops_fault_create(int32_t device, scatterops_fault **fault);

/* Frees a record that no queued kernel or live graph refers to. Null is allowed. */
scatterops_status scatterops_fault_destroy(scatterops_fault *fault);

/* Whether a fault has been recorded so far. Does not wait for the device. */
int32_t scatterops_fault_pending(const scatterops_fault *fault);

/* Returns SCATTEROPS_ERROR_INDEX, with a message, if a fault is pending, and clears it. Wait for
 * the device first, or a kernel that is still running may record its next bad id. The fault of a
 * periodic cell gives SCATTEROPS_ERROR_VALUE. */
scatterops_status scatterops_fault_take(scatterops_fault *fault);

/* ---- Aliasing ---- */

/* Memory with any number of dimensions, for callers that copy it to make a scatterops_array. */
typedef struct scatterops_layout {
    const void *data;
    int32_t element_bytes, dims;
    const int64_t *sizes, *strides; /* [dims], in elements */
} scatterops_layout;

/* Sets *shared to whether `a` and `b` have a byte in common or, if `b` is null, whether two
 * elements of `a` do. If a search of a million steps cannot decide, the answer is yes. */
scatterops_status scatterops_overlap(const scatterops_layout *a, const scatterops_layout *b,
                                     int32_t *shared);

/* ---- Grouping ----
 * The caller sets `length`, `size` and the buffers of `groups`, with int32 ids of stride 1; the
 * function fills the buffers. They share no memory with each other or with the input. */

/* Sorts a plain index, stably. Fills ids, sorted_ids, order and offsets. */
scatterops_status scatterops_group(const scatterops_context *context,
                                   const scatterops_index *groups, const scatterops_index *index);
scatterops_status scatterops_group_workspace(const scatterops_context *context,
                                             const scatterops_index *groups,
                                             const scatterops_index *index, int64_t *bytes);

/* Takes a plain index that is sorted already, with any -1 last. Fills sorted_ids, which `ids` also
 * points to, and offsets. On CUDA, entries from the first bad one on are in no group. */
scatterops_status scatterops_group_sorted(const scatterops_context *context,
                                          const scatterops_index *groups,
                                          const scatterops_index *index);
scatterops_status scatterops_group_sorted_workspace(const scatterops_context *context,
                                                    const scatterops_index *groups,
                                                    const scatterops_index *index, int64_t *bytes);

/* Takes 1 x (size + 1) x 1 int32 or int64 offsets, and fills offsets alone. Entries outside them
 * are in no group. On CUDA, a bad offset is clamped between the one before it and `length`. */
scatterops_status scatterops_group_offsets(const scatterops_context *context,
                                           const scatterops_index *groups,
                                           const scatterops_array *offsets);
scatterops_status scatterops_group_offsets_workspace(const scatterops_context *context,
                                                     const scatterops_index *groups,
                                                     const scatterops_array *offsets,
                                                     int64_t *bytes);

/* ---- Rank ---- */

/* out[0, i, 0] = how many entries before i are in its group, or -1 where it is in none. `out` is
 * int64, 1 x length x 1. Time and workspace are bounded by the length, so `size` may be INT64_MAX,
 * which here admits every id from 0 on, itself too. A smaller size is faster. */
scatterops_status scatterops_group_rank(const scatterops_context *context,
                                        const scatterops_array *out, const scatterops_index *index);
scatterops_status scatterops_group_rank_workspace(const scatterops_context *context,
                                                  const scatterops_array *out,
                                                  const scatterops_index *index, int64_t *bytes);

/* ---- Gather and scatter ----
 * `out` has the dtype of `src`, or float32 where that is a half type. A scatter also takes a
 * float32 `src` into an `out` of a half type, and rounds once. No output may share an element with
 * itself or with another argument. A null `alpha` means 1. */

/* out[:, i, :] = alpha * src[:, id of i, :], or zeros where entry i is in no group. */
scatterops_status scatterops_gather(const scatterops_context *context, const scatterops_array *out,
                                    const scatterops_array *src, const scatterops_index *index,
                                    const scatterops_scalar *alpha);
scatterops_status scatterops_gather_workspace(const scatterops_context *context,
                                              const scatterops_array *out,
                                              const scatterops_array *src,
                                              const scatterops_index *index,
                                              const scatterops_scalar *alpha, int64_t *bytes);

/* The gradient of MIN and MAX: a gather that keeps an element only where `arg`, int64 and shaped as
 * `src`, names entry i, and writes zero elsewhere. `out` has the dtype of `src`. */
scatterops_status scatterops_gather_winners(const scatterops_context *context,
                                            const scatterops_array *out,
                                            const scatterops_array *src,
                                            const scatterops_index *index,
                                            const scatterops_array *arg);
scatterops_status scatterops_gather_winners_workspace(const scatterops_context *context,
                                                      const scatterops_array *out,
                                                      const scatterops_array *src,
                                                      const scatterops_index *index,
                                                      const scatterops_array *arg, int64_t *bytes);

typedef struct scatterops_scatter_options {
    size_t struct_size;             /* sizeof(scatterops_scatter_options) */
    int32_t reduce;                 /* a scatterops_reduce */
    int32_t mode;                   /* a scatterops_mode */
    int32_t deterministic;          /* 0 allows float results to differ from run to run */
    const scatterops_scalar *alpha; /* scales src before the reduction */
    /* Null, or for MIN and MAX an int64 array shaped as `out`. Each row that is written gets the
     * winning entries, and -1 for an empty group or where the old value won. */
    const scatterops_array *arg;
    /* Null, or for MEAN [size] on the device: receives the number of entries in each group. */
    int32_t *counts;
} scatterops_scatter_options;

/* out[:, g, :] = the reduction of alpha * src[:, i, :] over the entries i of group g. */
scatterops_status scatterops_scatter(const scatterops_context *context, const scatterops_array *out,
                                     const scatterops_array *src, const scatterops_index *index,
                                     const scatterops_scatter_options *options);
scatterops_status
scatterops_scatter_workspace(const scatterops_context *context, const scatterops_array *out,
                             const scatterops_array *src, const scatterops_index *index,
                             const scatterops_scatter_options *options, int64_t *bytes);

/* The gradient of `src` in a scatter under FILL without alpha, from `grad`, the gradient of its
 * result. `out` is shaped as src, and has the dtype of `grad`. `options` are those of the scatter,
 * for any reduction but PROD, and here its outputs are read:
 * - MIN and MAX need `arg`.
 * - MEAN needs a float type. Without `counts`, it counts the entries of a plain index again. */
scatterops_status scatterops_scatter_backward(const scatterops_context *context,
                                              const scatterops_array *out,
                                              const scatterops_array *grad,
                                              const scatterops_index *index,
                                              const scatterops_scatter_options *options);
scatterops_status scatterops_scatter_backward_workspace(
    const scatterops_context *context, const scatterops_array *out, const scatterops_array *grad,
    const scatterops_index *index, const scatterops_scatter_options *options, int64_t *bytes);

/* ---- Embedding tables ----
 * A table is 1 x rows x width of a float type, and `ids` is a plain index whose size is its number
 * of rows. A bag is consecutive entries of `ids`. An id of -1 is padding, and an id that is in no
 * bag is ignored. Results are the same in every run. */

typedef struct scatterops_bag_options {
    size_t struct_size; /* sizeof(scatterops_bag_options) */
    int32_t reduce;     /* SUM, MEAN or MAX */
    /* Optional, and left out by null data: 1 x length x 1 of the table's accumulator, which is
     * float64 for a float64 table and otherwise float32. It scales each entry's row. */
    scatterops_array weight;

    /* The rest is optional too. The forward call writes it, and the backward call reads it. */
    int32_t *bounds;      /* [bags + 1] a copy of the offsets, with the last one filled in */
    int32_t *counts;      /* for SUM and MEAN: [bags] the entries that are not padding */
    scatterops_array arg; /* for MAX: int64, shaped as `out`; the winning entries, or -1 */
} scatterops_bag_options;

/* out[0, b, :] = the reduction of the table's rows that bag b names, or 0 if it names none.
 * `offsets` is 1 x (bags + 1) x 1, as for scatterops_group_offsets. It may lack its last value,
 * which is then the length of `ids`. If it is null, all bags have the same length. */
scatterops_status
scatterops_embedding_bag(const scatterops_context *context, const scatterops_array *out,
                         const scatterops_array *table, const scatterops_index *ids,
                         const scatterops_array *offsets, const scatterops_bag_options *options);
scatterops_status
scatterops_embedding_bag_workspace(const scatterops_context *context, const scatterops_array *out,
                                   const scatterops_array *table, const scatterops_index *ids,
                                   const scatterops_array *offsets,
                                   const scatterops_bag_options *options, int64_t *bytes);

/* The distinct ids of an index, which a sparse gradient has rows for. Each has a number, from 0 in
 * rising order of the ids. All buffers are on the device, but `count` may also be in pinned host
 * memory. */
typedef struct scatterops_distinct {
    size_t struct_size; /* sizeof(scatterops_distinct) */
    int64_t *count;     /* one value: how many there are */
    int64_t *ids;       /* [length], of which the first `count` are written */
    int32_t *order;     /* [length] the entries, sorted by id, with padding last */
    int32_t *numbers;   /* [length] in that order, the number of each entry's id, or -1 */
} scatterops_distinct;

/* Fills `distinct`, at a cost that does not depend on the table's number of rows. If `offsets` is
 * not null, it is as for a scatterops_embedding_bag of `bags` bags, and the entries in no bag count
 * as padding. Only its two ends are read, and they are not checked. */
scatterops_status scatterops_distinct_ids(const scatterops_context *context,
                                          const scatterops_distinct *distinct,
                                          const scatterops_index *ids,
                                          const scatterops_array *offsets, int64_t bags);
scatterops_status scatterops_distinct_ids_workspace(const scatterops_context *context,
                                                    const scatterops_distinct *distinct,
                                                    const scatterops_index *ids,
                                                    const scatterops_array *offsets, int64_t bags,
                                                    int64_t *bytes);

/* The gradients of the table and the weight, either of which may be null, from `grad`, that of the
 * result. grad_table has the dtype of `grad`, or float32 where that is a half type. `options` are
 * those of the forward call, with its `bounds`, and its `counts` for MEAN or `arg` for MAX.
 * Without `bounds`, each entry is a bag, as in a gather. `table` is read only for grad_weight,
 * which needs `bounds`, and SUM or MEAN. */
scatterops_status scatterops_embedding_bag_backward(const scatterops_context *context,
                                                    const scatterops_array *grad_table,
                                                    const scatterops_array *grad_weight,
                                                    const scatterops_array *grad,
                                                    const scatterops_array *table,
                                                    const scatterops_index *ids,
                                                    const scatterops_bag_options *options);
scatterops_status scatterops_embedding_bag_backward_workspace(
    const scatterops_context *context, const scatterops_array *grad_table,
    const scatterops_array *grad_weight, const scatterops_array *grad,
    const scatterops_array *table, const scatterops_index *ids,
    const scatterops_bag_options *options, int64_t *bytes);

/* The same gradient of the table, but only its rows for the distinct ids. `values` has exactly as
 * many rows as their count, which the caller reads first. `length` is that of the index. */
scatterops_status scatterops_embedding_bag_sparse_backward(
    const scatterops_context *context, const scatterops_array *values, const scatterops_array *grad,
    const scatterops_distinct *distinct, int64_t length, const scatterops_bag_options *options);
scatterops_status scatterops_embedding_bag_sparse_backward_workspace(
    const scatterops_context *context, const scatterops_array *values, const scatterops_array *grad,
    const scatterops_distinct *distinct, int64_t length, const scatterops_bag_options *options,
    int64_t *bytes);

/* The formulas are those of torch.optim's SGD, Adagrad and SparseAdam. */
typedef enum scatterops_optimizer {
    SCATTEROPS_SGD = 0,
    SCATTEROPS_ADAGRAD = 1,
    SCATTEROPS_ROWWISE_ADAGRAD = 2, /* a row's one state adds the mean of its squared gradients */
    SCATTEROPS_SPARSE_ADAM = 3
} scatterops_optimizer;

typedef struct scatterops_optimizer_options {
    size_t struct_size; /* sizeof(scatterops_optimizer_options) */
    int32_t optimizer;  /* a scatterops_optimizer */
    /* The state, read and written: of the table's shape, and its accumulator's dtype. */
    scatterops_array squares; /* not for SGD; of width 1 for ROWWISE_ADAGRAD */
    scatterops_array means;   /* for SPARSE_ADAM */
    int64_t step;             /* the number of this step, from 1; not for SGD */
    double grad_factor;       /* multiplies the gradient first: -1 maximizes; 0 counts as 1 */
    double lr, eps;
    double lr_decay;     /* for the two Adagrads */
    double beta1, beta2; /* for SPARSE_ADAM */
    /* One value on the device, which seeds the stochastic rounding of a half table. With a null
     * seed, the table is rounded to nearest. */
    const int64_t *seed;
} scatterops_optimizer_options;

/* Updates the rows of `table` that `rows` names, and their state, by the rows of `grad`. That has
 * the table's dtype, or float32 beside a half table. `rows` is a plain index whose ids rise, with
 * any -1 last, or null for every row. An id that does not rise is treated as a bad id is. */
scatterops_status scatterops_optimizer_step(const scatterops_context *context,
                                            const scatterops_array *table,
                                            const scatterops_array *grad,
                                            const scatterops_index *rows,
                                            const scatterops_optimizer_options *options);
scatterops_status scatterops_optimizer_step_workspace(
    const scatterops_context *context, const scatterops_array *table, const scatterops_array *grad,
    const scatterops_index *rows, const scatterops_optimizer_options *options, int64_t *bytes);

/* ---- Edges ---- */

/* A graph's edges, grouped by one of their ends: CSR by target, or CSC by source. */
typedef struct scatterops_edges {
    size_t struct_size;      /* sizeof(scatterops_edges) */
    int32_t *neighbours;     /* [length] the other end of each edge, in sorted order */
    scatterops_index groups; /* has an order; this field stays last, so that it can grow */
} scatterops_edges;

/* Takes the ends of the edges as two plain indices, and fills both as scatterops_group would. An
 * edge with -1 or a bad id at either end is in no group at both. */
scatterops_status scatterops_group_edges(const scatterops_context *context,
                                         const scatterops_edges *by_src,
                                         const scatterops_edges *by_dst,
                                         const scatterops_index *src, const scatterops_index *dst);
scatterops_status scatterops_group_edges_workspace(const scatterops_context *context,
                                                   const scatterops_edges *by_src,
                                                   const scatterops_edges *by_dst,
                                                   const scatterops_index *src,
                                                   const scatterops_index *dst, int64_t *bytes);

/* The same for edges that are sorted by target already, as those of a search are, which saves one
 * of the two sorts. An edge with -1 at either end must come last. An unsorted target is treated as
 * in scatterops_group_sorted. */
scatterops_status scatterops_group_sorted_edges(const scatterops_context *context,
                                                const scatterops_edges *by_src,
                                                const scatterops_edges *by_dst,
                                                const scatterops_index *src,
                                                const scatterops_index *dst);
scatterops_status scatterops_group_sorted_edges_workspace(const scatterops_context *context,
                                                          const scatterops_edges *by_src,
                                                          const scatterops_edges *by_dst,
                                                          const scatterops_index *src,
                                                          const scatterops_index *dst,
                                                          int64_t *bytes);

/* Sparse-dense matrix product (SpMM): scatterops_scatter of weight * x[neighbour] by the groups,
 * for SUM, MEAN, MIN or MAX, without an alpha. `x` is 1 x nodes x (heads x width). `weight` is
 * null, or 1 x length x heads in the caller's order of edges, with the accumulator's dtype: float32
 * for float32 and half types, float64 for float64, and int64 for integers. An arg names an edge. */
scatterops_status scatterops_gather_scatter(const scatterops_context *context,
                                            const scatterops_array *out, const scatterops_array *x,
                                            const scatterops_edges *edges,
                                            const scatterops_array *weight,
                                            const scatterops_scatter_options *options);
scatterops_status
scatterops_gather_scatter_workspace(const scatterops_context *context, const scatterops_array *out,
                                    const scatterops_array *x, const scatterops_edges *edges,
                                    const scatterops_array *weight,
                                    const scatterops_scatter_options *options, int64_t *bytes);

/* Sampled dense-dense product (SDDMM): out[0, e, h] = the dot product of at_dst[group of e] and
 * x[neighbour of e] within head h, or 0 for an edge in no group. `at_dst` and `x` are floats of one
 * dtype. Python's edge_dot takes them in the other order. */
scatterops_status scatterops_edge_dots(const scatterops_context *context,
                                       const scatterops_array *out, const scatterops_array *at_dst,
                                       const scatterops_array *x, const scatterops_edges *edges);
scatterops_status scatterops_edge_dots_workspace(const scatterops_context *context,
                                                 const scatterops_array *out,
                                                 const scatterops_array *at_dst,
                                                 const scatterops_array *x,
                                                 const scatterops_edges *edges, int64_t *bytes);

/* The gradients of scatterops_gather_scatter's `x` and `weight`, either of which may be null, from
 * `grad`, that of its float result. `by_dst` and `options` are those of the forward call, which was
 * a SUM or MEAN under FILL. `x` is read only for grad_weight, and `weight` only for grad_x. */
scatterops_status scatterops_gather_scatter_backward(
    const scatterops_context *context, const scatterops_array *grad_x,
    const scatterops_array *grad_weight, const scatterops_array *grad, const scatterops_array *x,
    const scatterops_array *weight, const scatterops_edges *by_src, const scatterops_edges *by_dst,
    const scatterops_scatter_options *options);
scatterops_status scatterops_gather_scatter_backward_workspace(
    const scatterops_context *context, const scatterops_array *grad_x,
    const scatterops_array *grad_weight, const scatterops_array *grad, const scatterops_array *x,
    const scatterops_array *weight, const scatterops_edges *by_src, const scatterops_edges *by_dst,
    const scatterops_scatter_options *options, int64_t *bytes);

/* ---- Messages with a weight or a bias for each feature ----
 * Here an array is heads x rows x width, and a row is a node's or, in the caller's order, an
 * edge's. An optional array is left out by a null pointer or, where a struct holds the array
 * itself, by null data. Results are the same in every run. */

typedef enum scatterops_activation {
    SCATTEROPS_NO_ACTIVATION = 0,
    SCATTEROPS_RELU = 1
} scatterops_activation;

typedef struct scatterops_message_options {
    size_t struct_size; /* sizeof(scatterops_message_options) */
    int32_t reduce;     /* SUM, MEAN, MIN or MAX */
    int32_t activation; /* a scatterops_activation, applied to each message */
    /* Optional, with a row for each edge. One head, or a width of 1, is broadcast. Both have one
     * dtype: that of `x`, or a half type beside a float32 `x`. */
    scatterops_array weight, bias;
    /* Optional: BYTES1, heads x edges x ceil(width / 4), where column c of a message has bit c % 4
     * of byte c / 4. With RELU, it receives a 1 for each element that the ReLU passes. Without,
     * it is read, and the elements whose bit is 0 become 0. */
    scatterops_array mask;
    /* Optional for MIN and MAX: int64, shaped as `out`. It receives the winning edges, or -1. */
    scatterops_array arg;
} scatterops_message_options;

/* out[:, g, :] = the reduction of weight * x[:, neighbour, :] + bias, after any ReLU or mask, over
 * the edges of group g, or 0 if it has none. `x` has a float type, and `out` the same. */
scatterops_status scatterops_reduce_messages(const scatterops_context *context,
                                             const scatterops_array *out, const scatterops_array *x,
                                             const scatterops_edges *edges,
                                             const scatterops_message_options *options);
scatterops_status
scatterops_reduce_messages_workspace(const scatterops_context *context, const scatterops_array *out,
                                     const scatterops_array *x, const scatterops_edges *edges,
                                     const scatterops_message_options *options, int64_t *bytes);

/* The gradients of a SUM or MEAN of messages, from `grad`, that of its result. Each output is null,
 * or has the shape and dtype of its input. `x` is read only for grad_weight. `options` are those of
 * the forward call, whose bias is not read. After a ReLU, they need the mask that it wrote. */
scatterops_status scatterops_reduce_messages_backward(
    const scatterops_context *context, const scatterops_array *grad_x,
    const scatterops_array *grad_weight, const scatterops_array *grad_bias,
    const scatterops_array *grad, const scatterops_array *x, const scatterops_edges *by_src,
    const scatterops_edges *by_dst, const scatterops_message_options *options);
scatterops_status scatterops_reduce_messages_backward_workspace(
    const scatterops_context *context, const scatterops_array *grad_x,
    const scatterops_array *grad_weight, const scatterops_array *grad_bias,
    const scatterops_array *grad, const scatterops_array *x, const scatterops_edges *by_src,
    const scatterops_edges *by_dst, const scatterops_message_options *options, int64_t *bytes);

/* ---- Attention ----
 * Arrays are as for messages. Each edge and head has a score and a message. A target's result is
 * the sum of its edges' messages, weighted by the softmax of their scores; it is 0 if the target
 * has no edge, or only scores of -inf. */

/* Unless stated, `key` and `value` are read at an edge's source, and `query` at its target. */
typedef enum scatterops_score {
    /* score = leaky_relu(key + query + bias), where key and query have width 1; message = value */
    SCATTEROPS_GAT = 0,
    /* score = vector . leaky_relu(value + query + edge_features); message = value */
    SCATTEROPS_GATV2 = 1,
    /* score = scale * query . (key + edge_features) + bias; message = value + edge_features */
    SCATTEROPS_DOT = 2,
    /* GAT among one set of nodes. Here key and query are the layer's vectors, of heads x 1 x width:
     * score = leaky_relu(key . value[source] + query . value[target] + bias); message = value */
    SCATTEROPS_GAT_VECTORS = 3
} scatterops_score;

/* The inputs of attention, or their gradients. An array that the score does not name has null data,
 * and `bias` and `edge_features` are optional. `value` has a float type. The key and query of GAT
 * and GAT_VECTORS, `vector` and `bias` have its accumulator's dtype, and the others its own. Those
 * two scores also give the key and query other shapes than the ones below. */
typedef struct scatterops_attention_arrays {
    size_t struct_size;             /* sizeof(scatterops_attention_arrays) */
    scatterops_array value, key;    /* heads x sources x width */
    scatterops_array query;         /* heads x targets x width */
    scatterops_array vector;        /* heads x 1 x width */
    scatterops_array bias;          /* heads x edges x 1 */
    scatterops_array edge_features; /* heads x edges x width */
} scatterops_attention_arrays;

typedef struct scatterops_attention_options {
    size_t struct_size; /* sizeof(scatterops_attention_options) */
    int32_t score;      /* a scatterops_score */
    double factor;      /* the scale of DOT, or the negative slope of the others */
    /* From 0 to 1: the share of weights that become 0 after the softmax. The others are divided by
     * 1 - dropout. */
    double dropout;
    const int64_t *seed; /* with dropout: one value on the device, which decides the mask */
} scatterops_attention_options;

/* `out` is heads x targets x width, with the dtype of the value. The other two outputs have the
 * accumulator's dtype. `normalizers` is heads x targets x 2, and receives what the backward pass
 * needs of the softmax. `weights` is null or heads x edges x 1, and receives the weights before
 * dropout, with 0 for an edge in no group. */
scatterops_status
scatterops_attention(const scatterops_context *context, const scatterops_array *out,
                     const scatterops_array *normalizers, const scatterops_array *weights,
                     const scatterops_attention_arrays *inputs, const scatterops_edges *by_dst,
                     const scatterops_attention_options *options);
scatterops_status
scatterops_attention_workspace(const scatterops_context *context, const scatterops_array *out,
                               const scatterops_array *normalizers, const scatterops_array *weights,
                               const scatterops_attention_arrays *inputs,
                               const scatterops_edges *by_dst,
                               const scatterops_attention_options *options, int64_t *bytes);

/* Fills those of `grads` that have data, from `grad`, the gradient of `out`, and `grad_weights`,
 * which is null or that of `weights`. The other arguments are as in the forward call. */
scatterops_status scatterops_attention_backward(
    const scatterops_context *context, const scatterops_attention_arrays *grads,
    const scatterops_array *grad, const scatterops_array *normalizers,
    const scatterops_array *grad_weights, const scatterops_attention_arrays *inputs,
    const scatterops_edges *by_src, const scatterops_edges *by_dst,
    const scatterops_attention_options *options);
scatterops_status scatterops_attention_backward_workspace(
    const scatterops_context *context, const scatterops_attention_arrays *grads,
    const scatterops_array *grad, const scatterops_array *normalizers,
    const scatterops_array *grad_weights, const scatterops_attention_arrays *inputs,
    const scatterops_edges *by_src, const scatterops_edges *by_dst,
    const scatterops_attention_options *options, int64_t *bytes);

/* ---- Softmax and other statistics of floats ----
 * All arrays have one dtype. Results are the same in every run. */

typedef enum scatterops_statistic_kind {
    /* These give a row for each entry. An entry in no group, or in a group of only -inf, gets 0, or
     * -inf under LOG_SOFTMAX. */
    SCATTEROPS_SOFTMAX = 0,
    SCATTEROPS_LOG_SOFTMAX = 1,
    /* These give one for each group. */
    SCATTEROPS_LOGSUMEXP = 2, /* -inf if it is empty */
    SCATTEROPS_STD = 3        /* 0 if it has no more entries than the correction */
} scatterops_statistic_kind;

typedef struct scatterops_statistic_options {
    size_t struct_size; /* sizeof(scatterops_statistic_options) */
    int32_t kind;       /* a scatterops_statistic_kind */
    double correction;  /* for STD, which divides by the count less this */
} scatterops_statistic_options;

scatterops_status scatterops_statistic(const scatterops_context *context,
                                       const scatterops_array *out, const scatterops_array *src,
                                       const scatterops_index *index,
                                       const scatterops_statistic_options *options);
scatterops_status
scatterops_statistic_workspace(const scatterops_context *context, const scatterops_array *out,
                               const scatterops_array *src, const scatterops_index *index,
                               const scatterops_statistic_options *options, int64_t *bytes);

/* out = the gradient of `src`, from that of the result. `saved` is the result of either softmax,
 * with the strides of `grad`, and otherwise `src`. */
scatterops_status scatterops_statistic_backward(const scatterops_context *context,
                                                const scatterops_array *out,
                                                const scatterops_array *grad,
                                                const scatterops_array *saved,
                                                const scatterops_index *index,
                                                const scatterops_statistic_options *options);
scatterops_status scatterops_statistic_backward_workspace(
    const scatterops_context *context, const scatterops_array *out, const scatterops_array *grad,
    const scatterops_array *saved, const scatterops_index *index,
    const scatterops_statistic_options *options, int64_t *bytes);

/* ---- ONNX indexing ---- */

/* Tuples of k coordinates, each of which names a row of an array whose rows fill the shape `sizes`.
 * A negative coordinate counts from the end. One that is out of range is treated as a bad id is.
 *
 * ScatterND, and GatherND without batches, have no grid. Otherwise the tuples themselves fill the
 * shape `grid`, and a tuple takes the place of its own coordinate along `axis`:
 * - GatherND with batches: `grid` is the batch sizes and then the tuples in each; `axis` is last.
 * - ScatterElements and GatherElements: `grid` is the shape of the indices, and k is 1. */
typedef struct scatterops_tuples {
    size_t struct_size;      /* sizeof(scatterops_tuples) */
    scatterops_array values; /* 1 x length x k of int32 or int64 */
    int32_t grid_dims, axis; /* 0 and 0 without a grid */
    /* On the host: [k], or with a grid [grid_dims - 1 + k]; and [grid_dims]. */
    const int64_t *sizes, *grid;
    /* Broadcasting, unless `repeats` is 0 or 1: the tuples in `values` are seen as [n, run], and
     * are expanded to [n, repeats, run]. An index of [B, 1, N] in a grid of [B, C, N] has C repeats
     * and a run of N. An error gives a tuple's position in `values`. */
    int64_t repeats, run;
    /* 1: as in an index, negative coordinates do not wrap, and a -1 skips its tuple. */
    int64_t as_ids;
} scatterops_tuples;

/* ids[0, i, 0] = the row that tuple i names. `ids` is int32, if that holds every row, or int64. */
scatterops_status scatterops_tuple_ids(const scatterops_context *context,
                                       const scatterops_array *ids,
                                       const scatterops_tuples *tuples);
scatterops_status scatterops_tuple_ids_workspace(const scatterops_context *context,
                                                 const scatterops_array *ids,
                                                 const scatterops_tuples *tuples, int64_t *bytes);

/* scatterops_gather, by tuples. */
scatterops_status scatterops_gather_nd(const scatterops_context *context,
                                       const scatterops_array *out, const scatterops_array *src,
                                       const scatterops_tuples *tuples);
scatterops_status scatterops_gather_nd_workspace(const scatterops_context *context,
                                                 const scatterops_array *out,
                                                 const scatterops_array *src,
                                                 const scatterops_tuples *tuples, int64_t *bytes);

/* scatterops_scatter, by tuples; ONNX's mode is UPDATE. Where `data` is not null, it is first
 * copied to `out`. Both are then dense, of one shape and dtype, and the same array or else apart.
 */
scatterops_status scatterops_scatter_nd(const scatterops_context *context,
                                        const scatterops_array *out, const scatterops_array *data,
                                        const scatterops_array *src,
                                        const scatterops_tuples *tuples,
                                        const scatterops_scatter_options *options);
scatterops_status
scatterops_scatter_nd_workspace(const scatterops_context *context, const scatterops_array *out,
                                const scatterops_array *data, const scatterops_array *src,
                                const scatterops_tuples *tuples,
                                const scatterops_scatter_options *options, int64_t *bytes);

/* ---- Histograms ----
 * `samples` is 1 x length x 1, of any length. `counts` is [count] on the device. */

typedef enum scatterops_spacing {
    SCATTEROPS_GIVEN_EDGES = 0, /* the edges are read; a NaN or a fall is treated as a bad id is */
    SCATTEROPS_GIVEN_RANGE = 1, /* evenly spaced edges from `low` to `high` are written */
    /* the same over the range of the finite samples, or 0 to 1 if none */
    SCATTEROPS_FOUND_RANGE = 2
} scatterops_spacing;

/* A finite sample x is in bin i if edges[i] <= x < edges[i + 1], compared in the edges' dtype. That
 * is float64, float32 for floats no wider, or int64 for given edges of int64 samples. Even edges
 * are NumPy's, and an empty range is first widened by 0.5 to each side. */
typedef struct scatterops_bins {
    size_t struct_size; /* sizeof(scatterops_bins) */
    int64_t count;
    void *edges;     /* [count + 1] on the device */
    int32_t dtype;   /* of edges */
    int32_t spacing; /* a scatterops_spacing */
    int32_t closed;  /* 1: the last bin includes its upper edge */
    double low, high;
} scatterops_bins;

/* counts[i] = the number of samples in bin i. */
scatterops_status scatterops_histogram(const scatterops_context *context, int64_t *counts,
                                       const scatterops_array *samples,
                                       const scatterops_bins *bins);
scatterops_status scatterops_histogram_workspace(const scatterops_context *context, int64_t *counts,
                                                 const scatterops_array *samples,
                                                 const scatterops_bins *bins, int64_t *bytes);

/* ids[i] = the bin of sample i, or -1. A scatter of weights by these is a weighted histogram. */
scatterops_status scatterops_find_bins(const scatterops_context *context, int32_t *ids,
                                       const scatterops_array *samples,
                                       const scatterops_bins *bins);
scatterops_status scatterops_find_bins_workspace(const scatterops_context *context, int32_t *ids,
                                                 const scatterops_array *samples,
                                                 const scatterops_bins *bins, int64_t *bytes);

/* counts[i] = the number of samples that are i. They are integers, under the rules for ids. */
scatterops_status scatterops_bincount(const scatterops_context *context, int64_t *counts,
                                      int64_t count, const scatterops_array *samples);
scatterops_status scatterops_bincount_workspace(const scatterops_context *context, int64_t *counts,
                                                int64_t count, const scatterops_array *samples,
                                                int64_t *bytes);

/* ---- Many tensors ---- */

/* A target and its source, of one shape. The target has the source's dtype, or float32 where that
 * is a half type. */
typedef struct scatterops_pair {
    void *dst;
    const void *src;
    int32_t dst_dtype, src_dtype;
    int64_t length; /* the elements of each, where `dims` is 0 and both are dense */
    int32_t dims;
    const int64_t *sizes, *dst_strides, *src_strides; /* [dims], in elements */
} scatterops_pair;

/* Pairs that have been checked. It refers to their memory, but not to their structs. */
typedef struct scatterops_plan scatterops_plan;

/* Checks the pairs, and plans their order. It refuses a source that shares memory with a target;
 * the query does not test that. The context must be for the CPU, wherever the pairs are. The plan
 * is stored in the workspace, and is valid for as long as that is kept. */
scatterops_status scatterops_plan_pairs(const scatterops_context *context,
                                        const scatterops_plan **plan, const scatterops_pair *pairs,
                                        int64_t count);
scatterops_status scatterops_plan_pairs_workspace(const scatterops_context *context,
                                                  const scatterops_plan **plan,
                                                  const scatterops_pair *pairs, int64_t count,
                                                  int64_t *bytes);

/* dst = src, for each pair. Refuses targets that share memory. */
scatterops_status scatterops_copy_many(const scatterops_context *context,
                                       const scatterops_plan *plan);
scatterops_status scatterops_copy_many_workspace(const scatterops_context *context,
                                                 const scatterops_plan *plan, int64_t *bytes);

/* dst += alpha * src, for each pair; targets that share memory get their sources in order. Here the
 * `data` of alpha is a double, whatever the dtypes; for integers it is clamped to int64_t. */
scatterops_status scatterops_add_many(const scatterops_context *context,
                                      const scatterops_plan *plan, const scatterops_scalar *alpha);
scatterops_status scatterops_add_many_workspace(const scatterops_context *context,
                                                const scatterops_plan *plan,
                                                const scatterops_scalar *alpha, int64_t *bytes);

/* ---- Keys ---- */

typedef struct scatterops_key_options {
    size_t struct_size;           /* sizeof(scatterops_key_options) */
    int32_t sorted;               /* 0: number in order of first appearance; 1: by value */
    int32_t skips_negative;       /* 1: skip rows that hold a negative value */
    const scatterops_array *mask; /* null, or 1 x length x 1 BYTES1; skip rows where it is 0 */
} scatterops_key_options;

/* Numbers the distinct rows of `keys`, 1 x length x columns of int32 or int64, from 0. `distinct`
 * is 1 x capacity x columns of the same dtype, and receives the distinct rows that fit, followed by
 * rows of -1. `count`, on the device, receives how many fit. `ids`, 1 x length x 1 of int32 or
 * int64, receives each row's number, or -1 if the row is skipped or its number does not fit. */
scatterops_status scatterops_number_keys(const scatterops_context *context,
                                         const scatterops_array *ids,
                                         const scatterops_array *distinct, int64_t *count,
                                         const scatterops_array *keys,
                                         const scatterops_key_options *options);
scatterops_status scatterops_number_keys_workspace(const scatterops_context *context,
                                                   const scatterops_array *ids,
                                                   const scatterops_array *distinct, int64_t *count,
                                                   const scatterops_array *keys,
                                                   const scatterops_key_options *options,
                                                   int64_t *bytes);

/* out[0, i, 0] = the place of row i of `coords`, 1 x length x dims of int32 or int64, in a
 * row-major array of `shape`, [dims] on the host; -1 if the row holds a negative value. `out` is
 * int64. A value past its size is treated as a bad id is. */
scatterops_status scatterops_ravel_index(const scatterops_context *context,
                                         const scatterops_array *out,
                                         const scatterops_array *coords, const int64_t *shape);
scatterops_status scatterops_ravel_index_workspace(const scatterops_context *context,
                                                   const scatterops_array *out,
                                                   const scatterops_array *coords,
                                                   const int64_t *shape, int64_t *bytes);

/* ---- Padding ----
 * `padded` is size x capacity x inner, and `rows` 1 x length x inner of the same dtype. */

/* padded[g, p, :] = the row of entry number p of group g, or else `fill`: one element on the host,
 * or null for zeros. `padded` has no gaps. `counts` is null, or 1 x size x 1 of int32 or int64, and
 * gets the number of rows that each group keeps. */
scatterops_status scatterops_to_padded(const scatterops_context *context,
                                       const scatterops_array *padded,
                                       const scatterops_array *counts, const scatterops_array *rows,
                                       const scatterops_index *index, const void *fill);
scatterops_status
scatterops_to_padded_workspace(const scatterops_context *context, const scatterops_array *padded,
                               const scatterops_array *counts, const scatterops_array *rows,
                               const scatterops_index *index, const void *fill, int64_t *bytes);

/* The inverse. An entry in no group, or past the capacity of its group, gets zeros. */
scatterops_status scatterops_from_padded(const scatterops_context *context,
                                         const scatterops_array *rows,
                                         const scatterops_array *padded,
                                         const scatterops_index *index);
scatterops_status scatterops_from_padded_workspace(const scatterops_context *context,
                                                   const scatterops_array *rows,
                                                   const scatterops_array *padded,
                                                   const scatterops_index *index, int64_t *bytes);

/* ---- Voxels ---- */

/* A point's cell is floor((p - low) / voxel_size), in float32, or in float64 for such points. */
typedef struct scatterops_grid {
    float voxel_size[3], low[3], high[3]; /* x, y, z */
} scatterops_grid;

/* Checks a grid, and gives its cells along x, y and z: (high - low) / voxel_size, rounded. */
scatterops_status scatterops_grid_shape(const scatterops_grid *grid, int32_t *shape);

/* A grid for float64 points, such as map coordinates, whose bounds float32 would move. */
typedef struct scatterops_grid64 {
    double voxel_size[3], low[3], high[3]; /* x, y, z */
} scatterops_grid64;

/* As scatterops_grid_shape of the values rounded to float32, so that points of any type share one
 * shape. But where that rounding changes the length of an axis by over a hundredth of a cell, its
 * cells are counted in float64. */
scatterops_status scatterops_grid64_shape(const scatterops_grid64 *grid, int32_t *shape);

/* One frame of points, or a batch of them. */
typedef struct scatterops_cloud {
    size_t struct_size;      /* sizeof(scatterops_cloud) */
    scatterops_array points; /* 1 x length x columns of floats, which start with x, y, z */
    scatterops_grid grid;
    /* Null for one frame, or the 1 x (frames + 1) x 1 int32 or int64 bounds of the frames, as for
     * scatterops_group_offsets. Voxel coordinates are z, y, x for one frame, and frame, z, y, x
     * with offsets. */
    const scatterops_array *offsets;
    /* Null, or on the host a grid that takes the place of `grid`. Unless the points are float64,
     * its values are first rounded to float32. */
    const scatterops_grid64 *grid64;
} scatterops_cloud;

/* Gives each point's coordinates, or all -1 outside. `coords` is 1 x length x 3 or 4 integers. */
scatterops_status scatterops_voxel_coords(const scatterops_context *context,
                                          const scatterops_array *coords,
                                          const scatterops_cloud *cloud);
scatterops_status scatterops_voxel_coords_workspace(const scatterops_context *context,
                                                    const scatterops_array *coords,
                                                    const scatterops_cloud *cloud, int64_t *bytes);

/* Voxelization takes two calls. Between them, the caller may read the number of voxels and allocate
 * exactly that many. A capacity of frames x max_voxels always suffices. The buffers are
 * contiguous. */
typedef struct scatterops_voxels {
    size_t struct_size; /* sizeof(scatterops_voxels) */

    /* For scatterops_number_voxels. */
    int64_t max_voxels; /* in each frame */
    int64_t *inverse;   /* [length] each point's voxel, or -1 */
    int64_t *offsets;   /* [frames + 1] the bounds of each frame's voxels */

    /* For scatterops_fill_voxels, which reads the two buffers above. */
    int64_t max_points; /* in each voxel */
    int64_t capacity;   /* in voxels */
    int32_t mean;       /* 1: features are the means of the kept points, [capacity, columns] */
    void *features;     /* [capacity, max_points, columns] of the points' dtype, padded with 0 */
    int32_t *coords;    /* [capacity, 3 or 4], and -1 past the last voxel */
    int32_t *counts;    /* [capacity] kept points */
    int64_t *slot;      /* [length] each point's place in its voxel, or -1 */
} scatterops_voxels;

/* Numbers the first max_voxels voxels of each frame, in order of first appearance. */
scatterops_status scatterops_number_voxels(const scatterops_context *context,
                                           const scatterops_voxels *voxels,
                                           const scatterops_cloud *cloud);
scatterops_status scatterops_number_voxels_workspace(const scatterops_context *context,
                                                     const scatterops_voxels *voxels,
                                                     const scatterops_cloud *cloud, int64_t *bytes);

/* Gives each voxel its first max_points points. A voxel number past the capacity is reported as a
 * bad id. */
scatterops_status scatterops_fill_voxels(const scatterops_context *context,
                                         const scatterops_voxels *voxels,
                                         const scatterops_cloud *cloud);
scatterops_status scatterops_fill_voxels_workspace(const scatterops_context *context,
                                                   const scatterops_voxels *voxels,
                                                   const scatterops_cloud *cloud, int64_t *bytes);

/* ---- Neighbors ----
 * Points are 1 x length x dimensions of a float type, and a point is named by its row. One with NaN
 * or infinity has no neighbors, and is none. Squared distances are added axis by axis, in float32,
 * or in float64 for float64 points. The lower row wins a tie.
 *
 * A batch gives each point's cloud. It is null for a single cloud, or a plain or grouped index
 * whose ids are sorted, with any -1 last. Other ids, and a bad cell, are treated as bad ids are. */

typedef struct scatterops_search {
    size_t struct_size; /* sizeof(scatterops_search) */
    scatterops_array points;
    const scatterops_index *batch;
    /* Null, or rows like the points. If it is null, each point is a query, and is not its own
     * neighbor unless `includes_self` is 1. Its periodic images are. */
    const scatterops_array *queries;
    const scatterops_index *query_batch;
    int32_t includes_self;

    double radius;         /* a pair's distance is under this; INFINITY is allowed without a cell */
    int64_t max_neighbors; /* keep this many of each query's pairs, nearest first; 0 keeps all */
    int32_t keeps_lowest;  /* 1: keep the points of the lowest rows instead, in rising order */

    /* Null, or (1 or clouds) x 3 x 3 floats, whose rows are lattice vectors. */
    const scatterops_array *cell;
    /* All three vectors are periodic, unless one of the next two says otherwise. */
    int32_t open_axes; /* for all clouds alike: bit i is set if vector i is not periodic */
    /* For flags that differ between clouds, or lie on the device: null, or 1 x (1 or clouds) x 3
     * BYTES1, with 0 for a vector that is not periodic. */
    const scatterops_array *pbc;
} scatterops_search;

/* Pairs, by rising query. A pair's vector is points[src] + shifts * cell - queries[dst]. */
typedef struct scatterops_neighbors {
    size_t struct_size; /* sizeof(scatterops_neighbors) */
    int64_t capacity;
    int64_t *src, *dst; /* [capacity] the point and the query; -1 past the last pair */
    int32_t *shifts;    /* [capacity, 3], and 0 past the last pair; only with a cell */
} scatterops_neighbors;

/* A search takes two calls with the same `search`, `offsets` and `tree`. Between them, the caller
 * may read the number of pairs and allocate exactly that many, but changes none of the three or the
 * data that they point to. `tree` is memory on the device, at any alignment. This gives its bytes.
 */
scatterops_status scatterops_search_tree_bytes(const scatterops_context *context,
                                               const scatterops_search *search, int64_t *bytes);

/* Fills `tree`, and `offsets`, [queries + 1], with where each query's pairs start. The last is the
 * number of pairs. If that is over SCATTEROPS_MAX_LENGTH, the counting may have stopped early. */
scatterops_status scatterops_count_neighbors(const scatterops_context *context, int64_t *offsets,
                                             void *tree, const scatterops_search *search);
scatterops_status scatterops_count_neighbors_workspace(const scatterops_context *context,
                                                       int64_t *offsets, void *tree,
                                                       const scatterops_search *search,
                                                       int64_t *bytes);

/* Writes the pairs. More pairs than the capacity are reported as a bad id is; CUDA then writes the
 * first ones. */
scatterops_status scatterops_list_neighbors(const scatterops_context *context,
                                            const scatterops_neighbors *out, const int64_t *offsets,
                                            const void *tree, const scatterops_search *search);
scatterops_status scatterops_list_neighbors_workspace(const scatterops_context *context,
                                                      const scatterops_neighbors *out,
                                                      const int64_t *offsets, const void *tree,
                                                      const scatterops_search *search,
                                                      int64_t *bytes);

/* Farthest point sampling. `out` is 1 x clouds x count of int32 or int64, where clouds is the size
 * of `batch`, or 1. Each cloud gets its first point, then each time the point that is farthest from
 * all so far, and -1 once it has run out. `start` is null, or 1 x clouds x 1 integers: the row
 * of the point to begin at, or -1 for the cloud's first. */
scatterops_status scatterops_farthest_points(const scatterops_context *context,
                                             const scatterops_array *out,
                                             const scatterops_array *points,
                                             const scatterops_index *batch,
                                             const scatterops_array *start);
scatterops_status
scatterops_farthest_points_workspace(const scatterops_context *context, const scatterops_array *out,
                                     const scatterops_array *points, const scatterops_index *batch,
                                     const scatterops_array *start, int64_t *bytes);

#ifdef __cplusplus
}
#endif

#endif
