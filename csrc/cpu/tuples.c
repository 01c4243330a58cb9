/* Turns tuples of coordinates into ids, or gathers and scatters by them directly. Tuples are all
 * checked before anything is written. */
#include "cpu/cpu.h"

enum { BATCH = 256, MOST_CHUNKS = 64, TUPLES_PER_TASK = SO_ELEMENTS_PER_TASK / 4 };

/* ---- Finding rows ---- */

static inline __attribute__((always_inline)) void take_column(int64_t *restrict places,
                                                              const so_tuples *tuples, int64_t dim,
                                                              so_ids column, int count) {
    for (int at = 0; at < count; ++at)
        places[at] = so_append_coord(tuples, dim ? places[at] : 0, dim, so_get(column, at));
}

/* Ravels the coordinates of a batch of stored tuples, and returns whether any result is -1. */
SO_VECTORISED static bool find_places(int64_t *restrict places, const so_tuples *tuples,
                                      int64_t first, int count) {
    const scatterops_array *coords = &tuples->coords;
    memset(places, 0, (size_t)count * sizeof *places);
    for (int64_t dim = 0; dim < coords->inner; ++dim) {
        const so_ids column = {so_address(coords, 0, first, dim), coords->row_stride,
                               coords->dtype == SCATTEROPS_INT64};
        if (dim == 0 && column.stride == 1 && column.data)
            take_column(places, tuples, 0, so_ids_at(column.data, column.is_int64), count);
        else
            take_column(places, tuples, dim, column, count);
    }
    int64_t all = 0;
    for (int at = 0; at < count; ++at)
        all |= places[at];
    return all < 0;
}

/* Consecutive tuples that are stored side by side, and within which only the two innermost levels
 * of the grid advance. Their rows therefore follow without a division. */
typedef struct span {
    int64_t count;
    so_ids places; /* a negative one has `wrap` added, and if it is still negative names no row */
    int64_t wrap, step;
    int64_t origin, origin_step;
    int64_t period, left, jump; /* after `left` tuples, and each `period` more, the origin jumps */
} span;

/* The span that starts at `first`. Tuples of several coordinates are raveled into `buffer`; a
 * single one is read where it lies. */
static span span_at(const so_tuples *tuples, int64_t first, int64_t last, int64_t buffer[BATCH]) {
    const scatterops_array *coords = &tuples->coords;
    const uint32_t stored = so_stored_tuple(tuples, (uint32_t)first);
    span next = {.count = last - first,
                 .step = tuples->step,
                 .origin = so_origin(tuples, (uint32_t)first),
                 .origin_step = tuples->level_steps[0],
                 .period = tuples->levels ? tuples->level_sizes[0].divisor : INT64_MAX};
    next.left = next.period - first % next.period;
    if (tuples->levels > 0)
        next.jump = tuples->level_steps[1] - next.period * next.origin_step;
    if (tuples->levels > 1) {
        const int64_t both = next.period * tuples->level_sizes[1].divisor;
        next.count = so_min(next.count, both - first % both);
    }
    if (so_has_repeats(tuples))
        next.count = so_min(next.count, tuples->run.divisor - stored % tuples->run.divisor);
    if (coords->inner == 1) {
        next.places = so_first_column(coords);
        next.places.data = so_address(coords, 0, stored, 0);
        next.wrap = tuples->negatives == SO_WRAP_NEGATIVES ? tuples->shape[0] : 0;
    } else {
        next.count = so_min(next.count, BATCH);
        find_places(buffer, tuples, stored, (int)next.count);
        next.places = so_ids_at(buffer, true);
    }
    return next;
}

/* The row of a span's tuple number `at`, or -1. Call it for each in turn. */
static inline __attribute__((always_inline)) int64_t next_row(span *of, int64_t at) {
    int64_t place = of->places.is_int64
                        ? ((const int64_t *)of->places.data)[at * of->places.stride]
                        : ((const int32_t *)of->places.data)[at * of->places.stride];
    const int64_t origin = of->origin;
    of->origin += of->origin_step;
    if (--of->left == 0) {
        of->origin += of->jump;
        of->left = of->period;
    }
    if (__builtin_expect(place < 0, 0) && (place += of->wrap) < 0)
        return -1;
    return origin + place * of->step;
}

typedef struct tuple_check {
    const so_tuples *tuples;
    bool bad;
} tuple_check;

static void check_task(int64_t first, int64_t last, void *state) {
    tuple_check *check = state;
    int64_t places[BATCH];
    for (; first < last; first += BATCH) {
        const int count = (int)so_min(BATCH, last - first);
        if (!find_places(places, check->tuples, first, count))
            continue;
        for (int at = 0; at < count; ++at)
            if (places[at] < 0 && so_check_coordinates(check->tuples, first + at).kind)
                __atomic_store_n(&check->bad, true, __ATOMIC_RELAXED);
    }
}

/* Checks the tuples, and then runs a task. */
static scatterops_status run_checked(so_call *call, const so_tuples *tuples, int64_t count,
                                     int64_t grain, scatterops_task task, const void *job) {
    if (call->sizing)
        return SCATTEROPS_OK;
    tuple_check check = {tuples, false};
    SO_TRY(so_cpu_for(call, tuples->coords.rows, TUPLES_PER_TASK, check_task, &check));
    for (int64_t tuple = 0; check.bad && tuple < tuples->coords.rows; ++tuple)
        if (so_check_coordinates(tuples, tuple).kind)
            return so_fail_index(call->label, so_check_coordinates(tuples, tuple));
    return so_cpu_for(call, count, grain, task, job);
}

/* Runs a statement for each `tuple` from `first` to `last`, with its `row`. */
#define EACH_ROW(tuples, first, last, statement)                                                   \
    for (int64_t start = (first), count = 0; start < (last); start += count) {                     \
        int64_t buffer[BATCH];                                                                     \
        const span found = span_at(tuples, start, last, buffer);                                   \
        span own = found; /* whose address stays here, so that it can be kept in registers */      \
        count = own.count;                                                                         \
        for (int64_t tuple = start; tuple < start + count; ++tuple) {                              \
            const int64_t row = next_row(&own, tuple - start);                                     \
            statement;                                                                             \
        }                                                                                          \
    }

/* ---- Steps ---- */

static void ravel_task(int64_t first, int64_t last, void *state) {
    const so_ravel_job *job = state;
    const so_ids out = job->out;
    EACH_ROW(&job->tuples, first, last, so_set(out, tuple, row))
}

scatterops_status so_cpu_ravel_tuples(so_call *call, const so_ravel_job *job) {
    return run_checked(call, &job->tuples, job->tuples.length, TUPLES_PER_TASK, ravel_task, job);
}

typedef struct words {
    char *data;
    int64_t step; /* in bytes */
} words;

static words words_of(const scatterops_array *array) {
    return (words){array->data, array->row_stride * so_element_bytes(array->dtype)};
}

static void gather_task(int64_t first, int64_t last, void *state) {
    const so_tuple_gather_job *job = state;
    const words out = words_of(&job->out);
    const words src = words_of(&job->src);
    static const char zeros[16];
#define WIDTH(bytes)                                                                               \
    if (so_row_bytes(&job->src) == (bytes))                                                        \
    EACH_ROW(                                                                                      \
        &job->tuples, first, last,                                                                 \
        memcpy(out.data + tuple * out.step, row < 0 ? zeros : src.data + row * src.step, bytes))
    SO_WIDTHS(WIDTH)
#undef WIDTH
}

scatterops_status so_cpu_gather_by_tuples(so_call *call, const so_tuple_gather_job *job) {
    return run_checked(call, &job->tuples, job->out.rows, TUPLES_PER_TASK, gather_task, job);
}

/* Float32 is added by `add_widened`, and half types take another path. */
static bool adds_in_place(int32_t dtype) {
    return dtype != SCATTEROPS_FLOAT32 && so_element_bytes(dtype) >= (int)sizeof(float);
}

static void scatter_entries(const so_axis_scatter_job *job, int64_t first, int64_t last) {
    const words out = words_of(&job->out);
    const words src = words_of(&job->src);
#define WIDTH(bytes)                                                                               \
    if (!job->adds && so_row_bytes(&job->src) == (bytes))                                          \
    EACH_ROW(&job->tuples, first, last,                                                            \
             if (row >= 0) memcpy(out.data + row * out.step, src.data + tuple * src.step, bytes))
#define NUMBER(NAME, name, T, ...)                                                                 \
    if (job->adds && job->src.dtype == SCATTEROPS_##NAME && adds_in_place(SCATTEROPS_##NAME))      \
    EACH_ROW(&job->tuples, first, last,                                                            \
             if (row >= 0)((T *)out.data)[row] += *(const T *)(src.data + tuple * src.step))
    SO_WIDTHS(WIDTH)
    SO_NUMBERS(NUMBER)
#undef WIDTH
#undef NUMBER
}

/* One thread copies a slice and applies its entries in order, while the slice is in its cache. */
static void slices_task(int64_t first, int64_t last, void *state) {
    const so_axis_scatter_job *job = state;
    const int64_t bytes = job->size * job->inner * so_row_bytes(&job->out);
    const int64_t entries = job->length * job->inner;
    const int64_t step = so_ceil_div(TUPLES_PER_TASK, job->size * job->inner);
    for (; first < last; first += step) {
        const int64_t count = so_min(step, last - first);
        char *to = (char *)job->out.data + first * bytes;
        if (job->data)
            memcpy(to, (const char *)job->data + first * bytes, (size_t)(count * bytes));
        else
            memset(to, 0, (size_t)(count * bytes));
        scatter_entries(job, first * entries, (first + count) * entries);
    }
}

/* Sums of float32 are made in float64, as a running total of thousands of terms would lose digits.
 * Each chunk of the slices has room for the sums of `step` slices at a time. */
typedef struct widened_sums {
    const so_axis_scatter_job *job;
    int64_t chunks, step;
    double *sums;
} widened_sums;

static void add_widened(const so_axis_scatter_job *job, double *sums, int64_t first_slice,
                        int64_t slices) {
    const int64_t first_cell = first_slice * job->size * job->inner;
    const int64_t cells = slices * job->size * job->inner;
    const int64_t entries = job->length * job->inner;
    const float *src = job->src.data;
    const int64_t stride = job->src.row_stride;
    for (int64_t cell = 0; cell < cells; ++cell)
        sums[cell] = job->data ? ((const float *)job->data)[first_cell + cell] : 0;
    EACH_ROW(&job->tuples, first_slice * entries, (first_slice + slices) * entries,
             if (row >= 0) sums[row - first_cell] += src[tuple * stride])
    for (int64_t cell = 0; cell < cells; ++cell)
        ((float *)job->out.data)[first_cell + cell] = (float)sums[cell];
}

static void widened_task(int64_t first, int64_t last, void *state) {
    const widened_sums *all = state;
    const so_axis_scatter_job *job = all->job;
    double *sums = all->sums + first * all->step * job->size * job->inner;
    const int64_t end = job->outer * last / all->chunks;
    for (int64_t slice = job->outer * first / all->chunks; slice < end; slice += all->step)
        add_widened(job, sums, slice, so_min(all->step, end - slice));
}

scatterops_status so_cpu_scatter_along_axis(so_call *call, const so_axis_scatter_job *job) {
    const int64_t grain = so_ceil_div(TUPLES_PER_TASK, so_max(job->size, job->length) * job->inner);
    if (!call->sizing)
        so_cpu_will_fill(&job->out);
    if (!job->adds || job->src.dtype != SCATTEROPS_FLOAT32)
        return run_checked(call, &job->tuples, job->outer, grain, slices_task, job);
    widened_sums all = {.job = job, .step = so_min(grain, job->outer)};
    all.chunks = so_min(job->outer / all.step, MOST_CHUNKS);
    all.sums = so_take_workspace(call, all.chunks * all.step * job->size * job->inner *
                                           (int64_t)sizeof(double));
    return run_checked(call, &job->tuples, all.chunks, 1, widened_task, &all);
}
