/* Histograms. Each thread counts into a private table, and takes its samples in batches whose loops
 * vectorise. */
#define SO_VECTOR_LOOPS
#include "cpu/cpu.h"

enum {
    BATCH = 256,
    /* If more than 1 in this many samples need a search, the whole batch is bisected together. */
    NEAR_EDGE_FRACTION = 8,
    /* With this few bins, each has 2^COPY_BITS counters, so that equal samples do not wait for each
     * other. */
    FEW_BINS = 1024,
    COPY_BITS = 2,
    SAMPLES_PER_BIN = 4 /* the samples for each bin that make a further table worthwhile */
};

typedef struct counting {
    so_bin_job job;
    so_extremes found;
    int64_t parts, table_length;
    int copy_bits;
    int64_t *tables; /* [parts], each indexed by bin + 1 and then by copy */
    bool bad;
} counting;

/* For each type of edge: load, which widens samples to it, and find, which gives their bins. */
#define LOAD(NAME, name, T, A, widen, ...)                                                         \
    if (samples->dtype == SCATTEROPS_##NAME) {                                                     \
        const T *from = (const T *)samples->data + first * stride;                                 \
        for (int at = 0; stride == 1 && at < count; ++at)                                          \
            to[at] = widen(from[at]);                                                              \
        for (int at = 0; stride != 1 && at < count; ++at)                                          \
            to[at] = widen(from[at * stride]);                                                     \
    }
#define EDGE_TYPE(E, ...)                                                                          \
    static inline __attribute__((always_inline)) void load_##E(                                    \
        E to[], const scatterops_array *samples, int64_t first, int count) {                       \
        const int64_t stride = samples->row_stride;                                                \
        SO_SAMPLES(LOAD)                                                                           \
    }                                                                                              \
                                                                                                   \
    SO_VECTORISED static void find_##E(int32_t *restrict bins, const counting *state,              \
                                       int64_t first, int count) {                                 \
        const scatterops_bins *given = &state->job.bins;                                           \
        const so_binning_##E binning =                                                             \
            so_binning_of_##E(given, so_spacing_of(given, &state->found));                         \
        E values[BATCH];                                                                           \
        int32_t highs[BATCH];                                                                      \
        int32_t outside[BATCH];                                                                    \
        int32_t near_edge = 0;                                                                     \
        load_##E(values, &state->job.samples, first, count);                                       \
        for (int at = 0; at < count; ++at) {                                                       \
            const so_bin_range candidates = so_candidate_bins_##E(&binning, values[at]);           \
            outside[at] = (int32_t)so_is_inside_##E(&binning, values[at]) - 1;                     \
            bins[at] = candidates.low & ~outside[at];                                              \
            highs[at] = candidates.high & ~outside[at];                                            \
            near_edge += bins[at] < highs[at];                                                     \
        }                                                                                          \
        while (binning.edges && near_edge > count / NEAR_EDGE_FRACTION) {                          \
            near_edge = 0;                                                                         \
            for (int at = 0; at < count; ++at) {                                                   \
                const so_bin_range half =                                                          \
                    so_bisect_##E(&binning, values[at], (so_bin_range){bins[at], highs[at]});      \
                bins[at] = half.low;                                                               \
                highs[at] = half.high;                                                             \
                near_edge += half.low < half.high;                                                 \
            }                                                                                      \
        }                                                                                          \
        for (int at = 0; near_edge && at < count; ++at)                                            \
            if (bins[at] < highs[at]) {                                                            \
                bins[at] =                                                                         \
                    so_search_bin_##E(&binning, values[at], (so_bin_range){bins[at], highs[at]});  \
                --near_edge;                                                                       \
            }                                                                                      \
        for (int at = 0; at < count; ++at)                                                         \
            bins[at] |= outside[at];                                                               \
    }
SO_EDGE_TYPES(EDGE_TYPE) /* NOLINT(*-narrowing-conversions,*-signed-char-misuse,cert-str34-c) */
#undef EDGE_TYPE
#undef LOAD

SO_VECTORISED static void find_ids(int32_t *restrict bins, counting *state, int64_t first,
                                   int count) {
    const int64_t size = state->job.bins.count;
    int64_t ids[BATCH];
    int64_t bad = 0;
    load_int64_t(ids, &state->job.samples, first, count);
    for (int at = 0; at < count; ++at) {
        bad |= (ids[at] < -1) | (ids[at] >= size);
        bins[at] = (int32_t)so_safe_group(ids[at], size);
    }
    if (bad)
        __atomic_store_n(&state->bad, true, __ATOMIC_RELAXED);
}

static void find(int32_t *bins, counting *state, int64_t first, int count) {
    if (!state->job.bins.edges) {
        find_ids(bins, state, first, count);
        return;
    }
#define EDGE_TYPE(E, ...)                                                                          \
    if (state->job.bins.dtype == SO_DTYPE_##E)                                                     \
        find_##E(bins, state, first, count);
    SO_EDGE_TYPES(EDGE_TYPE)
#undef EDGE_TYPE
}

/* ---- Tasks ---- */

static void raise_to(uint64_t *bits_to_sort, uint64_t value) {
    for (uint64_t seen = 0; seen < value;)
        if (__atomic_compare_exchange_n(bits_to_sort, &seen, value, false, __ATOMIC_RELAXED,
                                        __ATOMIC_RELAXED))
            break;
}

/* Keeps extremes for each position in a batch, as one running minimum would not vectorise. */
SO_VECTORISED static void extremes_task(int64_t first, int64_t last, void *memory) {
    counting *state = memory;
    double values[BATCH];
    double lows[BATCH];
    double highs[BATCH];
    for (int at = 0; at < BATCH; ++at) {
        lows[at] = DBL_MAX;
        highs[at] = -DBL_MAX;
    }
    for (; first < last; first += BATCH) {
        const int count = (int)so_min(BATCH, last - first);
        load_double(values, &state->job.samples, first, count);
        for (int at = 0; at < count; ++at) {
            lows[at] = ((values[at] < lows[at]) & (values[at] >= -DBL_MAX)) ? values[at] : lows[at];
            highs[at] =
                ((values[at] > highs[at]) & (values[at] <= DBL_MAX)) ? values[at] : highs[at];
        }
    }
    for (int at = 1; at < BATCH; ++at) {
        lows[0] = lows[at] < lows[0] ? lows[at] : lows[0];
        highs[0] = highs[at] > highs[0] ? highs[at] : highs[0];
    }
    const so_extremes own = so_extremes_of(lows[0], highs[0]);
    raise_to(&state->found.low, own.low);
    raise_to(&state->found.high, own.high);
}

static void ids_task(int64_t first, int64_t last, void *memory) {
    counting *state = memory;
    for (; first < last; first += BATCH)
        find(state->job.ids + first, state, first, (int)so_min(BATCH, last - first));
}

SO_VECTORISED static void count_batch(int64_t *table, const int32_t *bins, int count,
                                      int copy_bits) {
    uint32_t places[BATCH];
    for (int at = 0; at < count; ++at)
        places[at] =
            ((uint32_t)bins[at] + 1) << copy_bits | ((uint32_t)at & ((1U << copy_bits) - 1));
#pragma GCC unroll 8
    for (int at = 0; at < count; ++at)
        ++table[places[at]];
}

static void count_task(int64_t part, int64_t last_part, void *memory) {
    counting *state = memory;
    const scatterops_array *samples = &state->job.samples;
    const int64_t share = so_ceil_div(samples->rows, state->parts);
    int32_t bins[BATCH] = {0};
    for (; part < last_part; ++part) {
        int64_t *table = state->tables + part * state->table_length;
        const int64_t last = so_min((part + 1) * share, samples->rows);
        memset(table, 0, (size_t)state->table_length * sizeof *table);
        for (int64_t first = part * share; first < last; first += BATCH) {
            const int count = (int)so_min(BATCH, last - first);
            find(bins, state, first, count);
            if (samples->row_stride == 1 && first + 3 * (int64_t)BATCH <= last)
                so_prefetch(so_address(samples, 0, first + 2 * (int64_t)BATCH, 0),
                            BATCH * so_row_bytes(samples));
            count_batch(table, bins, count, state->copy_bits);
        }
    }
}

static inline void add_up(const counting *state, int64_t bin) {
    const int64_t *first = state->tables + ((bin + 1) << state->copy_bits);
    int64_t total = 0;
    for (int64_t part = 0; part < state->parts; ++part)
        for (int copy = 0; copy < 1 << state->copy_bits; ++copy)
            total += first[part * state->table_length + copy];
    state->job.counts[bin] = total;
}

SO_CPU_TASK(add_up_task, counting, add_up)

/* ---- The step ---- */

static scatterops_status write_or_check_edges(so_call *call, counting *state) {
    const scatterops_bins *bins = &state->job.bins;
    if (bins->spacing == SCATTEROPS_FOUND_RANGE)
        SO_TRY(
            so_cpu_for(call, state->job.samples.rows, SO_ELEMENTS_PER_TASK, extremes_task, state));
    const so_spacing spacing = so_spacing_of(bins, &state->found);
    for (int64_t at = 0; at <= bins->count; ++at) {
        const so_index_error error = so_write_or_check_edge(bins, &spacing, at);
        if (error.kind)
            return so_fail_index(call->label, error);
    }
    return SCATTEROPS_OK;
}

static so_index_error first_bad_id(const so_bin_job *job) {
    for (int64_t at = 0;; ++at) {
        int64_t id = 0;
        load_int64_t(&id, &job->samples, at, 1);
        const so_index_error error = so_check_id(id, at, job->bins.count);
        if (error.kind || at + 1 == job->samples.rows)
            return error;
    }
}

scatterops_status so_cpu_bin_samples(so_call *call, const so_bin_job *job) {
    const int64_t length = job->samples.rows;
    const int64_t count = job->bins.count;
    const bool copied = count <= FEW_BINS && length >= SO_ELEMENTS_PER_TASK;
    const int64_t most_parts = length / so_max(SO_ELEMENTS_PER_TASK, SAMPLES_PER_BIN * count);
    counting state = {.job = *job,
                      .parts = so_max(1, so_min(call->context->threads, most_parts)),
                      .copy_bits = copied ? COPY_BITS : 0};
    /* One cache line is added, so that no two threads write to the same one. */
    state.table_length =
        ((count + 1) << state.copy_bits) + SO_CACHE_LINE_BYTES / (int64_t)sizeof(int64_t);
    if (!job->ids)
        state.tables =
            so_take_workspace(call, state.parts * state.table_length * (int64_t)sizeof(int64_t));
    if (call->sizing)
        return SCATTEROPS_OK;
    if (job->bins.edges)
        SO_TRY(write_or_check_edges(call, &state));
    if (job->ids)
        return so_cpu_for(call, length, SO_ELEMENTS_PER_TASK, ids_task, &state);
    SO_TRY(so_cpu_for(call, state.parts, 1, count_task, &state));
    if (state.bad)
        return so_fail_index(call->label, first_bad_id(job));
    return job->counts ? so_cpu_for(call, count, SO_ELEMENTS_PER_TASK, add_up_task, &state)
                       : SCATTEROPS_OK;
}
