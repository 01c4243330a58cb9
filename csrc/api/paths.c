/* The sizes at which one algorithm overtakes another. docs/kernels.md has the measurements
 * behind those for CUDA. */
#include "api/paths.h"

#include "common/reducers.h"
#include "common/types.h"
#include "cuda/tuning.h"

enum {
    /* CUDA. Sizes in bytes are those of the sums, which are float32 for half types. */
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
    /* For ranks, counting beats the sort with up to this many ids, at any length. */
    COUNTED_IDS = 2040,
    /* With more ids, it does while ids times entries is at most this. */
    COUNTED_SHORT_WORK = 1800 << 20,
    /* The longest frame to use entry lists for. A crowded voxel's list costs in proportion to the
     * range of its points. */
    LISTED_FRAME = 512 << 10,
    /* The most points in all frames, which bounds that range where frames are uneven. */
    LISTED_ENTRIES = 8 << 20,
    /* One block scatters this many entries along an axis in about the time of a sort's launches. */
    AXIS_BLOCK_ENTRIES = 32 << 10,
    /* With longer slices, it pays only if at least this many blocks share the work. */
    AXIS_MIN_BLOCKS = 64,

    /* The CPU. */
    TABLE_ROW_ELEMENTS = 8,  /* Tables beat the sort for rows of up to this many elements. */
    RUNNING_TERMS = 1 << 14, /* A running total of more terms than this would round too much. */
    LISTED_GROUPS = 1 << 20, /* Counters for this many groups stay in the cache. */

    /* A gather in sorted order writes its rows at random, so they must fill whole cache lines. */
    BY_GROUP_ROW_BYTES = 128,
};

static bool on_cpu(const so_call *call) {
    return call->context->device == SCATTEROPS_CPU;
}

static bool is_half(int32_t dtype) {
    return so_element_bytes(dtype) < (int)sizeof(float);
}

/* A table takes up to 16 bytes for each element of the output. So that time and memory follow the
 * number of entries, the output must not be much larger than the index. */
static bool suits_tables(const scatterops_array *out, const scatterops_array *src) {
    const int64_t elements = src->outer * src->inner;
    return elements <= TABLE_ROW_ELEMENTS && out->rows <= 2 * src->rows / elements;
}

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

static bool skips_sort(const so_call *call, const scatterops_array *out,
                       const scatterops_array *src, const scatterops_scatter_options *options) {
    const bool direct =
        options->reduce == SCATTEROPS_SUM || (on_cpu(call) && so_is_selecting(options->reduce));
    const bool fills = options->mode == SCATTEROPS_FILL;
    const bool updates = options->mode == SCATTEROPS_UPDATE && direct && !is_half(out->dtype);
    if (!updates && !(fills && (direct || options->reduce == SCATTEROPS_MEAN)))
        return false;
    return on_cpu(call) ? suits_tables(out, src) : suits_atomics(out, src, options);
}

static bool is_one_word(const scatterops_array *rows) {
    const int64_t bytes = so_row_bytes(rows);
    return rows->data && bytes <= 16 && !(bytes & (bytes - 1)) && rows->outer == 1 &&
           rows->inner_stride == 1 && rows->row_stride % rows->inner == 0 &&
           (uintptr_t)rows->data % (uintptr_t)bytes == 0;
}

/* A random read of such a narrow row costs more than moving the row in every pass of the sort. */
static bool suits_sorting_rows(const scatterops_array *src) {
    return is_one_word(src) && so_is_dense(src) && so_row_bytes(src) >= 2 && so_row_bytes(src) <= 8;
}

so_scatter_path so_scatter_path_of(const so_call *call, const scatterops_array *out,
                                   const scatterops_array *src, const scatterops_index *index,
                                   const scatterops_scatter_options *options) {
    if (index->offsets || !out->data || !src->data)
        return SO_SORT_ENTRIES;
    if (skips_sort(call, out, src, options))
        return SO_UNSORTED;
    return !on_cpu(call) && !options->arg && suits_sorting_rows(src) ? SO_SORT_ROWS
                                                                     : SO_SORT_ENTRIES;
}

bool so_reduce_fills_empty(const so_call *call, const so_entries *runs) {
    return !on_cpu(call) && runs->offsets && runs->size <= SO_FILL_FEW;
}

bool so_gathers_by_group(const scatterops_array *src, bool with_arg,
                         const scatterops_index *index) {
    if (!index->order || !src->data)
        return false;
    const int64_t row_bytes = so_row_bytes(src);
    const int64_t arg_bytes = with_arg ? src->inner * (int64_t)sizeof(int64_t) : 0;
    return row_bytes >= BY_GROUP_ROW_BYTES && src->rows * (row_bytes + arg_bytes) >= SO_CACHE_BYTES;
}

bool so_gathers_by_tuples(const scatterops_array *out, const scatterops_array *src) {
    return out->dtype == src->dtype && is_one_word(out) && is_one_word(src);
}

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
    if (on_cpu(call)) /* there, the sums are running totals in `out` itself */
        return !job->adds || (!is_half(out->dtype) && job->length <= RUNNING_TERMS);
    if (job->adds && !may_reorder(out->dtype, options))
        return false;
    const int64_t cell_bytes = job->adds ? so_max(so_element_bytes(out->dtype), 4) : 4;
    const int64_t width = so_min(job->inner, SO_AXIS_MIN_SLICES);
    return job->size <= SO_AXIS_SHARED_BYTES / cell_bytes / width &&
           job->length * width <= so_max(AXIS_BLOCK_ENTRIES, job->src.rows / AXIS_MIN_BLOCKS);
}

bool so_ranks_by_counting(const so_call *call, const scatterops_index *index) {
    if (index->offsets)
        return false;
    if (on_cpu(call))
        return index->size <= 2 * index->length;
    /* The second bound keeps the counters within 16 bytes an entry and 4 a group. */
    return index->size <= COUNTED_IDS ||
           (index->size <= 16384 && index->size * index->length <= COUNTED_SHORT_WORK);
}

bool so_pads_by_lists(const so_call *call, const scatterops_index *index, int64_t frames) {
    if (index->offsets)
        return false;
    if (on_cpu(call)) /* The CPU builds each group's list by counting. */
        return index->size <= LISTED_GROUPS && index->length <= LISTED_ENTRIES;
    /* Lists are faster where neighbouring entries share ids and few groups are crowded, as in a
     * LiDAR scan. */
    return frames > 0 && index->length <= so_min(frames * LISTED_FRAME, LISTED_ENTRIES);
}
