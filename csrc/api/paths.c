/* The sizes at which one algorithm overtakes another. docs/kernels.md has the measurements
 * behind those for CUDA. */
#include "api/paths.h"

#include "common/curve.h"
#include "common/reducers.h"
#include "common/types.h"
#include "cuda/tuning.h"

static bool on_cpu(const so_call *call) {
    return call->context->device == SCATTEROPS_CPU;
}

static bool is_half(int32_t dtype) {
    return so_element_bytes(dtype) < (int)sizeof(float);
}

static int64_t elements_of(const scatterops_array *array) {
    return array->outer * array->rows * array->inner;
}

static bool is_one_word(const scatterops_array *rows) {
    const int64_t bytes = so_row_bytes(rows);
    return rows->data && bytes <= 16 && !(bytes & (bytes - 1)) && rows->outer == 1 &&
           rows->inner_stride == 1 && rows->row_stride % rows->inner == 0 &&
           (uintptr_t)rows->data % (uintptr_t)bytes == 0;
}

/* ---- Scatters. Each `suits_` function says where one algorithm beats the sort. ---- */

enum { TABLE_ROW_ELEMENTS = 8 };

/* The CPU's tables take up to 16 bytes for each element of the output. So that time and memory
 * follow the number of entries, the output must not be much larger than the index. */
static bool suits_tables(const scatterops_array *out, const scatterops_array *src) {
    const int64_t elements = src->outer * src->inner;
    return elements <= TABLE_ROW_ELEMENTS && out->rows <= 2 * src->rows / elements;
}

/* Sizes in bytes are those of the sums, which are float32 for half types. */
enum {
    ATOMIC_ROW_BYTES = 64,         /* Atomics beat the sort for rows of up to this many bytes. */
    ATOMIC_CACHED_ROW_BYTES = 128, /* The limit while the whole output fits in the L2 cache. */
    /* The limit for rows whose width is not a multiple of 4, as those slow the tile kernel. */
    ATOMIC_ODD_WIDTH_ROW_BYTES = 256,
    /* Adding this many bytes with atomics takes less time than launching the sort's kernels. */
    ATOMIC_CALL_BYTES = 32 << 20,
    /* The same, while the whole output fits in the L2 cache. */
    ATOMIC_CACHED_CALL_BYTES = 128 << 20,
    /* Against ATOMIC_CALL_BYTES, a row of a half type counts as at least this many bytes. */
    HALF_MIN_ROW_BYTES = 128,
    /* Half types: with more bytes of sums for each entry, clearing and rounding them costs more
     * than the sort. */
    HALF_BYTES_PER_ENTRY = 48,
};

static bool may_reorder(int32_t dtype, const scatterops_scatter_options *options) {
    const bool exact = so_accumulator(dtype) == SCATTEROPS_INT64;
    return exact ? options->reduce != SCATTEROPS_MEAN : !options->deterministic;
}

static bool suits_atomics(const scatterops_array *out, const scatterops_array *src,
                          const scatterops_scatter_options *options) {
    const bool mean = options->reduce == SCATTEROPS_MEAN;
    if (!may_reorder(src->dtype, options))
        return false;
    if (out->outer * out->rows > INT32_MAX / 2 ||
        (options->mode == SCATTEROPS_FILL && !so_is_dense(out)))
        return false;
    const int64_t row_bytes = so_row_bytes(out) * (is_half(out->dtype) ? 2 : 1);
    const int64_t out_bytes = out->outer * out->rows * row_bytes;
    const int64_t rows = src->outer * src->rows;
    const bool odd_width = out->inner % 4 && options->mode == SCATTEROPS_FILL;
    if (out_bytes <= SO_CACHE_BYTES)
        return row_bytes <= (odd_width ? ATOMIC_ODD_WIDTH_ROW_BYTES : ATOMIC_CACHED_ROW_BYTES) ||
               rows <= ATOMIC_CACHED_CALL_BYTES / row_bytes;
    /* A mean takes further passes over all groups, and so does a half type unless the index is
     * short. */
    if (mean && out->rows > 4 * src->rows)
        return false;
    if (rows <= ATOMIC_CALL_BYTES / so_max(row_bytes, is_half(out->dtype) ? HALF_MIN_ROW_BYTES : 1))
        return true;
    if (is_half(out->dtype) && out_bytes / HALF_BYTES_PER_ENTRY > rows)
        return false;
    return row_bytes <= (odd_width ? ATOMIC_ODD_WIDTH_ROW_BYTES : ATOMIC_ROW_BYTES);
}

enum {
    BUCKET_SUM_LENGTH = 16 << 10, /* A shorter index is sorted in one launch. */
    BUCKET_ROW_ELEMENTS = 4,      /* Each element takes 8 bytes of workspace. */
};

/* Time and memory must follow the number of entries, so there are no more sums than entries. */
static bool suits_buckets(const scatterops_array *out, const scatterops_array *src) {
    if (so_accumulator(src->dtype) != SCATTEROPS_FLOAT32 || src->outer > 1 ||
        src->inner > BUCKET_ROW_ELEMENTS)
        return false;
    return src->rows > BUCKET_SUM_LENGTH && elements_of(src) <= INT32_MAX &&
           elements_of(out) <= so_min(src->rows, (int64_t)SO_MAX_BUCKETS * SO_FIXED_POINT_CELLS);
}

enum {
    SELECT_ROW_ELEMENTS = 8,         /* A min or max has rows of up to this many elements, */
    SELECT_CALL_ELEMENTS = 10 << 20, /* or up to this many elements in all. */
    SELECT_CELLS_PER_ENTRY = 4,      /* The table of winners has up to 8 bytes in a cell. */
};

/* A table has a cell for the winner of each group, or under min and max of each output element. A
 * cell packs a position with a value of at most 4 bytes, which leaves no room for scaling it. */
static bool suits_selecting(const scatterops_array *out, const scatterops_array *src,
                            const scatterops_scatter_options *options) {
    const bool assigns = options->reduce == SCATTEROPS_ASSIGN;
    const int64_t cells = assigns ? out->rows : elements_of(out);
    if (options->alpha || cells > SELECT_CELLS_PER_ENTRY * src->rows ||
        cells * (assigns ? 4 : 8) > SO_CACHE_BYTES)
        return false;
    if (assigns)
        return out->dtype == src->dtype && elements_of(out) <= INT32_MAX;
    return so_element_bytes(src->dtype) <= 4 && elements_of(src) <= INT32_MAX &&
           (src->outer * src->inner <= SELECT_ROW_ELEMENTS ||
            elements_of(src) <= SELECT_CALL_ELEMENTS);
}

/* A random read of such a narrow row costs more than moving the row in every pass of the sort. */
static bool suits_sorting_rows(const scatterops_array *src) {
    return is_one_word(src) && so_is_dense(src) && so_row_bytes(src) >= 2 && so_row_bytes(src) <= 8;
}

so_scatter_path so_scatter_path_of(const so_call *call, const scatterops_array *out,
                                   const scatterops_array *src, const scatterops_index *index,
                                   const scatterops_scatter_options *options) {
    if (index->offsets || !out->data || !src->data || so_narrows(out->dtype, src->dtype))
        return SO_SORT_ENTRIES;
    const bool fills = options->mode == SCATTEROPS_FILL;
    const bool updates = options->mode == SCATTEROPS_UPDATE;
    const bool selects = so_is_selecting(options->reduce);
    const bool sums = options->reduce == SCATTEROPS_SUM
                          ? fills || updates
                          : options->reduce == SCATTEROPS_MEAN && fills;
    /* Tables and atomic sums take old values only if `out` has the accumulator's precision. */
    const bool accumulates = fills || (updates && !is_half(out->dtype));
    if (on_cpu(call))
        return (sums || selects) && accumulates && suits_tables(out, src) ? SO_UNSORTED
                                                                          : SO_SORT_ENTRIES;
    if ((selects || options->reduce == SCATTEROPS_ASSIGN) && suits_selecting(out, src, options))
        return SO_UNSORTED;
    if (sums && accumulates && suits_atomics(out, src, options))
        return SO_UNSORTED;
    if (sums && suits_buckets(out, src))
        return SO_BUCKETS;
    return !options->arg && suits_sorting_rows(src) ? SO_SORT_ROWS : SO_SORT_ENTRIES;
}

bool so_reduce_fills_empty(const so_call *call, const so_entries *runs) {
    return !on_cpu(call) && runs->offsets && runs->size <= SO_FILL_FEW;
}

/* ---- Gathers ---- */

/* A gather in sorted order writes its rows at random, so they must fill whole cache lines. */
enum { BY_GROUP_ROW_BYTES = 128 };

bool so_gathers_by_group(const scatterops_array *src, bool with_arg,
                         const scatterops_index *index) {
    if (!index->order || !src->data)
        return false;
    const int64_t row_bytes = so_row_bytes(src);
    const int64_t arg_bytes = with_arg ? src->inner * (int64_t)sizeof(int64_t) : 0;
    return row_bytes >= BY_GROUP_ROW_BYTES && src->rows * (row_bytes + arg_bytes) >= SO_CACHE_BYTES;
}

/* ---- Tuples of coordinates ---- */

bool so_gathers_by_tuples(const scatterops_array *out, const scatterops_array *src) {
    return out->dtype == src->dtype && is_one_word(out) && is_one_word(src);
}

bool so_adds_by_tuples(const so_call *call, const scatterops_array *out,
                       const scatterops_array *src, const scatterops_index *index,
                       const scatterops_scatter_options *options) {
    return !on_cpu(call) && options->reduce == SCATTEROPS_SUM && !is_half(src->dtype) &&
           src->outer * src->inner == 1 &&
           so_scatter_path_of(call, out, src, index, options) == SO_UNSORTED;
}

enum {
    /* One block scatters this many entries along an axis in about the time of a sort's launches. */
    AXIS_BLOCK_ENTRIES = 32 << 10,
    /* With longer slices, it pays only if at least this many blocks share the work. */
    AXIS_MIN_BLOCKS = 64,
    /* The CPU adds along an axis of up to RUNNING_TERMS as a running total. It adds float32 in
     * float64, so that may be longer, if threads have RUNNING_MIN_OUTER slices to share. */
    RUNNING_TERMS = 1 << 14,
    RUNNING_MIN_OUTER = 8,
};

bool so_scatters_along_axis(const so_call *call, const so_axis_scatter_job *job,
                            const scatterops_scatter_options *options) {
    const scatterops_array *out = &job->out;
    if (job->size == 0 || options->alpha || out->dtype != job->src.dtype ||
        out->outer * out->inner > 1 || !so_is_dense(out))
        return false;
    /* This path writes all of `out`, which would be wasteful for an update in place. */
    if (options->mode != SCATTEROPS_FILL && !job->data)
        return false;
    if (job->adds ? options->mode == SCATTEROPS_REPLACE : options->reduce != SCATTEROPS_ASSIGN)
        return false;
    if (on_cpu(call)) /* there, the sums are running totals */
        return !job->adds || (!is_half(out->dtype) && job->length <= RUNNING_TERMS) ||
               (out->dtype == SCATTEROPS_FLOAT32 && job->outer >= RUNNING_MIN_OUTER);
    if (job->adds && !may_reorder(out->dtype, options))
        return false;
    const int64_t cell_bytes = job->adds ? so_max(so_element_bytes(out->dtype), 4) : 4;
    const int64_t width = so_min(job->inner, SO_AXIS_MIN_SLICES);
    return job->size <= SO_AXIS_SHARED_BYTES / cell_bytes / width &&
           job->length * width <= so_max(AXIS_BLOCK_ENTRIES, job->src.rows / AXIS_MIN_BLOCKS);
}

/* ---- Ranks and padding ---- */

enum {
    /* Buckets are fastest from this many entries on, if there are more than this many ids. */
    BUCKET_RANK_LENGTH = 1 << 20,
    BUCKET_RANK_IDS = 1020,
    COUNTED_IDS = 2040, /* Counting beats the sort with up to this many ids, at any length. */
    /* With more ids, it does while ids times entries is at most this. */
    COUNTED_SHORT_WORK = 1800 << 20,
};

so_rank_path so_rank_path_of(const so_call *call, const scatterops_index *index) {
    const int64_t size = index->size;
    const int64_t length = index->length;
    if (index->offsets)
        return SO_RANK_BY_SORTING;
    if (on_cpu(call))
        return size <= 2 * length ? SO_RANK_BY_COUNTING : SO_RANK_BY_SORTING;
    if (length >= BUCKET_RANK_LENGTH && size > BUCKET_RANK_IDS &&
        size <= so_min(length, so_most_ranked_ids(so_cuda_shared_bytes(call), false)))
        return SO_RANK_BY_BUCKETS;
    /* The second bound keeps the counters within 16 bytes an entry and 4 a group. */
    const bool counts =
        size <= COUNTED_IDS || (size <= 16384 && size * length <= COUNTED_SHORT_WORK);
    return counts ? SO_RANK_BY_COUNTING : SO_RANK_BY_SORTING;
}

enum {
    /* The longest frame to use entry lists for. A crowded voxel's list costs in proportion to the
     * range of its points. */
    LISTED_FRAME = 512 << 10,
    /* The most points in all frames, which bounds that range where frames are uneven. */
    LISTED_ENTRIES = 8 << 20,
    LISTED_GROUPS = 1 << 20, /* On the CPU, counters for this many groups stay in the cache. */
};

bool so_pads_by_lists(const so_call *call, const scatterops_index *index, int64_t frames) {
    if (index->offsets)
        return false;
    if (on_cpu(call)) /* The CPU builds each group's list by counting. */
        return index->size <= LISTED_GROUPS && index->length <= LISTED_ENTRIES;
    /* Lists are faster where neighbouring entries share ids and few groups are crowded, as in a
     * LiDAR scan. */
    return frames > 0 && index->length <= so_min(frames * LISTED_FRAME, LISTED_ENTRIES);
}

/* ---- Neighbors ---- */

enum {
    /* On CUDA, testing all pairs of this many points costs less than the sort's launches. One warp
     * takes a query, so more points are sorted even for few queries. */
    UNSORTED_POINTS = 4 << 10,
    /* On the CPU, a sort costs about as much as this many queries or samples. */
    UNSORTED_QUERIES = 64,
    /* On CUDA, sampling sorts if the average cloud is larger than this. It also does if it takes so
     * many samples that the sort hardly counts, as a batch may have one large cloud. */
    SAMPLED_UNSORTED = 4096,
    UNSORTED_SAMPLES = 768,
    /* With fewer points, a warp for each leaf is too few warps to fill the GPU. */
    LEAF_SEARCH_POINTS = 40 << 10,
};

bool so_sorts_for_search(const so_call *call, const so_point_tree *tree) {
    const int64_t points = tree->points.rows.rows;
    const int64_t queries = tree->queries.rows.rows;
    if (points < SO_SMALL_CLOUD)
        return false;
    if (on_cpu(call))
        return queries > UNSORTED_QUERIES;
    return points * so_max(points, queries) > (int64_t)UNSORTED_POINTS * UNSORTED_POINTS;
}

bool so_searches_by_leaves(const so_search_job *job) {
    return !job->tree.has_queries && job->max_neighbors == SO_NO_CAP && so_is_spatial(&job->tree) &&
           job->tree.points.rows.rows >= LEAF_SEARCH_POINTS;
}

bool so_sorts_for_sampling(const so_call *call, const so_farthest_job *job) {
    const so_entries *batch = &job->tree.points.batch;
    if (on_cpu(call))
        return job->out.inner > UNSORTED_QUERIES;
    return batch->length > SAMPLED_UNSORTED * (job->out.inner > UNSORTED_SAMPLES ? 1 : batch->size);
}
