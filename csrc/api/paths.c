/* The crossovers. docs/benchmarks.md has the measurements behind those for CUDA. */
#include "api/paths.h"

#include "common/reducers.h"
#include "common/types.h"
#include "cuda/tuning.h"

enum {
    /* CUDA. Bytes are those of the sums, which are float32 for half types. */
    ATOMIC_ROW_BYTES = 64,           /* atomics beat the sort on rows up to so wide */
    ATOMIC_CACHED_ROW_BYTES = 128,   /* or so wide, while all the sums stay in the L2 cache */
    ATOMIC_RAGGED_ROW_BYTES = 256,   /* or so wide, if not whole vectors, which slows the tiles */
    SHORT_BYTES = 32 << 20,          /* adding so much takes less than the sort's launches do */
    SHORT_CACHED_BYTES = 128 << 20,  /* or so much, while all the sums stay in the cache */
    SHORT_ROW_BYTES = 128,           /* the least that a row of a half type counts as in that */
    HALF_BYTES_PER_ENTRY = 48,       /* clearing and rounding more costs more than the sort does */
    COUNTED_IDS = 2040,              /* counting beats the sort on so many ids at any length */
    COUNTED_SHORT_WORK = 1800 << 20, /* and on more, up to this product of ids and entries */
    LISTED_FRAME = 512 << 10,        /* a crowded group's list costs by the span of its entries */
    LISTED_ENTRIES = 8 << 20,        /* which this bounds, however uneven the frames are */
    LINE_ENTRIES = 32 << 10, /* one block takes so many in about the time of a sort's launches */
    LINE_BLOCKS = 64,        /* with more, it takes so many blocks to fill the device */

    /* The CPU. */
    TABLE_ROW_ELEMENTS = 8,  /* tables beat the sort on rows up to so wide */
    RUNNING_TERMS = 1 << 14, /* a running total of more would round too much */
    LISTED_GROUPS = 1 << 20, /* so many counters stay in the cache */

    BY_GROUP_ROW_BYTES = 128, /* rows that are written out of order must fill cache lines */
};

static bool on_cpu(const so_call *call) {
    return call->context->device == SCATTEROPS_CPU;
}

static bool is_half(int32_t dtype) {
    return so_element_bytes(dtype) < (int)sizeof(float);
}

/* The tables have up to 16 bytes an element, and must cost by the entries. */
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
    const bool ragged = out->inner % 4 && options->mode == SCATTEROPS_FILL;
    if (out_bytes <= SO_CACHE_BYTES)
        return row_bytes <= (ragged ? ATOMIC_RAGGED_ROW_BYTES : ATOMIC_CACHED_ROW_BYTES) ||
               rows <= SHORT_CACHED_BYTES / row_bytes;
    /* A mean takes further passes over all groups, and so does a half type unless it is short. */
    if (mean && out->rows > 4 * src->rows)
        return false;
    if (rows <= SHORT_BYTES / so_max(row_bytes, is_half(out->dtype) ? SHORT_ROW_BYTES : 1))
        return true;
    if (is_half(out->dtype) && out_bytes / HALF_BYTES_PER_ENTRY > rows)
        return false;
    return row_bytes <= (ragged ? ATOMIC_RAGGED_ROW_BYTES : ATOMIC_ROW_BYTES);
}

static bool accumulates(const so_call *call, const scatterops_array *out,
                        const scatterops_array *src, const scatterops_scatter_options *options) {
    const bool direct =
        options->reduce == SCATTEROPS_SUM || (on_cpu(call) && so_chooses(options->reduce));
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

/* A random read of a row this narrow costs more than moving it in every pass of the sort. */
static bool suits_carrying(const scatterops_array *src) {
    return is_one_word(src) && so_is_dense(src) && so_row_bytes(src) >= 2 && so_row_bytes(src) <= 8;
}

so_scatter_path so_scatter_path_of(const so_call *call, const scatterops_array *out,
                                   const scatterops_array *src, const scatterops_index *index,
                                   const scatterops_scatter_options *options) {
    if (index->offsets || !out->data || !src->data)
        return SO_SORT_ENTRIES;
    if (accumulates(call, out, src, options))
        return SO_ACCUMULATE;
    return !on_cpu(call) && !options->arg && suits_carrying(src) ? SO_SORT_ROWS : SO_SORT_ENTRIES;
}

bool so_gathers_by_group(const scatterops_array *src, bool with_arg,
                         const scatterops_index *index) {
    if (!index->order || !src->data)
        return false;
    const int64_t row_bytes = so_row_bytes(src);
    const int64_t arg_bytes = with_arg ? src->inner * (int64_t)sizeof(int64_t) : 0;
    return row_bytes >= BY_GROUP_ROW_BYTES && src->rows * (row_bytes + arg_bytes) >= SO_CACHE_BYTES;
}

bool so_looks_up(const scatterops_array *out, const scatterops_array *src) {
    return out->dtype == src->dtype && is_one_word(out) && is_one_word(src);
}

bool so_scatters_by_lines(const so_call *call, const so_line_job *job,
                          const scatterops_scatter_options *options) {
    const scatterops_array *out = &job->out;
    if (job->size == 0 || options->alpha || out->dtype != job->src.dtype ||
        out->outer * out->inner > 1 || !so_is_dense(out))
        return false;
    /* It writes all of `out`, so it is not for an update in place. */
    if (options->mode != SCATTEROPS_FILL && !job->data)
        return false;
    if (job->adds ? options->mode == SCATTEROPS_REPLACE : options->reduce != SCATTEROPS_ASSIGN)
        return false;
    if (on_cpu(call)) /* where the sums are running totals in `out` itself */
        return !job->adds || (!is_half(out->dtype) && job->length <= RUNNING_TERMS);
    if (job->adds && !may_reorder(out->dtype, options))
        return false;
    const int64_t cell_bytes = job->adds ? so_max(so_element_bytes(out->dtype), 4) : 4;
    const int64_t width = so_min(job->inner, SO_LINES_MIN_WIDTH);
    return job->size <= SO_LINES_BYTES / cell_bytes / width &&
           job->length * width <= so_max(LINE_ENTRIES, job->src.rows / LINE_BLOCKS);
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
    if (on_cpu(call))
        return index->size <= LISTED_GROUPS && index->length <= LISTED_ENTRIES;
    /* Lists pay where neighbours share ids and few groups are crowded, as in a scan of points. */
    return frames > 0 && index->length <= so_min(frames * LISTED_FRAME, LISTED_ENTRIES);
}
