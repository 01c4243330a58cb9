/* Softmax, logsumexp and std, as common/statistics.h describes. One thread takes a whole run
 * through both passes, while its rows are in the cache. Summaries are float64. */
#include "cpu/row_loops.h"

enum { ROWS_AHEAD = 12 };

/* Some columns of the job's arrays. */
typedef struct columns {
    const so_statistic_job *job;
    const so_row_loops *loops;
    so_columns out, src, grad;
    int width;
    bool single_precision;
} columns;

static inline __attribute__((always_inline)) double value_at(const so_accumulators *accumulators,
                                                             int at, bool single_precision) {
    return single_precision ? accumulators->values.as_float[at]
                            : accumulators->values.as_double[at];
}

static inline __attribute__((always_inline)) void set_value(so_accumulators *accumulators, int at,
                                                            double value, bool single_precision) {
    if (single_precision)
        accumulators->values.as_float[at] = (float)value;
    else
        accumulators->values.as_double[at] = value;
}

/* Loads an entry's values, and its gradients if the summary has them. */
static inline void load_entry(const columns *part, so_summary_kind kind, int64_t row,
                              so_accumulators *x, so_accumulators *grad) {
    part->loops->load(x, &part->src, row);
    if (kind == SO_PRODUCTS || kind == SO_GRADIENTS)
        part->loops->load(grad, &part->grad, row);
}

SO_PREFETCHER prefetch_ahead(const so_statistic_job *job, int64_t place) {
    if (place + ROWS_AHEAD >= job->runs.length)
        return;
    const int64_t row = so_row_at(&job->runs, place + ROWS_AHEAD);
    __builtin_prefetch(so_address(&job->src, 0, row, 0));
    if (so_has_result_per_entry(job->statistic))
        __builtin_prefetch(so_address(&job->out, 0, row, 0));
}

/* Inlined with constants for `statistic` and `single`, so that its loops vectorise. */
static inline __attribute__((always_inline)) void
process_run(const columns *part, so_run run, so_statistic statistic, bool single_precision) {
    const so_statistic_job *job = part->job;
    const so_summary_kind kind = so_summary_for(statistic);
    const bool with_grad = kind == SO_PRODUCTS || kind == SO_GRADIENTS;
    so_summary_double summaries[SO_MAX_ACCUMULATORS];
    so_accumulators x;
    so_accumulators grad;
    const int width = x.width = grad.width = part->width;
    int64_t count = 0;
    do {
        const double later_fraction = kind == SO_MOMENTS ? 1 / (double)(count + 1) : 0;
        prefetch_ahead(job, run.first + count);
        load_entry(part, kind, so_row_at(&job->runs, run.first + count), &x, &grad);
        for (int at = 0; at < width; ++at) {
            const so_summary_double own =
                so_summary_of_double(kind, value_at(&x, at, single_precision),
                                     with_grad ? value_at(&grad, at, single_precision) : 0);
            summaries[at] = count ? so_merge_double(kind, summaries[at], own, (double)count,
                                                    later_fraction, single_precision)
                                  : own;
        }
    } while (++count < run.last - run.first);

    const bool group_grad = statistic.backward && !with_grad;
    if (group_grad)
        part->loops->load(&grad, &part->grad, run.group);
    for (int at = 0; at < width; ++at) {
        summaries[at] = so_finalize_double(statistic, summaries[at], count,
                                           group_grad ? value_at(&grad, at, single_precision) : 0);
        set_value(&x, at, summaries[at].first, single_precision);
    }
    if (!so_has_result_per_entry(statistic)) {
        part->loops->store(&part->out, run.group, &x);
        return;
    }
    for (int64_t place = run.first; place < run.last; ++place) {
        const int64_t row = so_row_at(&job->runs, place);
        load_entry(part, kind, row, &x, &grad);
        for (int at = 0; at < width; ++at)
            set_value(&x, at,
                      so_entry_result_double(
                          statistic, summaries[at], value_at(&x, at, single_precision),
                          with_grad ? value_at(&grad, at, single_precision) : 0, single_precision),
                      single_precision);
        part->loops->store(&part->out, row, &x);
    }
}

SO_VECTORISED __attribute__((flatten)) static void process_any_run(const columns *part,
                                                                   so_run run) {
    const so_statistic given = part->job->statistic;
#define EXPONENTIAL(KIND, BACKWARD)                                                                \
    if (part->single_precision && given.kind == SCATTEROPS_##KIND &&                               \
        given.backward == (BACKWARD)) {                                                            \
        process_run(part, run, (so_statistic){SCATTEROPS_##KIND, BACKWARD, 0}, true);              \
        return;                                                                                    \
    }
    EXPONENTIAL(SOFTMAX, false)
    EXPONENTIAL(LOG_SOFTMAX, false)
    EXPONENTIAL(LOG_SOFTMAX, true)
    EXPONENTIAL(LOGSUMEXP, false)
    EXPONENTIAL(LOGSUMEXP, true)
#undef EXPONENTIAL
    process_run(part, run, given, part->single_precision);
}

static columns columns_of(const so_statistic_job *job, int64_t outer, int64_t inner) {
    columns part = {job,
                    &so_loops[job->src.dtype],
                    so_columns_of(&job->out, outer, inner, &so_one),
                    so_columns_of(&job->src, outer, inner, &so_one),
                    .width = (int)so_min(SO_MAX_ACCUMULATORS, job->src.inner - inner),
                    .single_precision = job->src.dtype != SCATTEROPS_FLOAT64};
    if (job->grad.data)
        part.grad = so_columns_of(&job->grad, outer, inner, &so_one);
    return part;
}

static void runs_task(int64_t first, int64_t last, void *state) {
    const so_statistic_job *job = state;
    for (so_run run = so_before_runs(&job->runs, first, last); so_next_run(&job->runs, &run, last);)
        for (int64_t outer = 0; outer < job->src.outer; ++outer)
            for (int64_t inner = 0; inner < job->src.inner; inner += SO_MAX_ACCUMULATORS) {
                const columns part = columns_of(job, outer, inner);
                process_any_run(&part, run);
            }
}

static inline void set_if_ungrouped(const so_statistic_job *job, int64_t entry) {
    if (so_within(so_get(job->entries.group, entry), job->entries.size))
        return;
    for (int64_t outer = 0; outer < job->src.outer; ++outer)
        for (int64_t inner = 0; inner < job->src.inner; inner += SO_MAX_ACCUMULATORS) {
            const columns part = columns_of(job, outer, inner);
            so_accumulators accumulators;
            accumulators.width = part.width;
            for (int at = 0; at < part.width; ++at)
                set_value(&accumulators, at, so_ungrouped_value(job->statistic),
                          part.single_precision);
            part.loops->store(&part.out, entry, &accumulators);
        }
}

SO_CPU_TASK(ungrouped_task, so_statistic_job, set_if_ungrouped)

scatterops_status so_cpu_statistic(so_call *call, const so_statistic_job *given) {
    so_statistic_job job = *given;
    SO_TRY(so_ensure_ids(call, &job.runs));
    if (call->sizing)
        return SCATTEROPS_OK;
    so_cpu_will_fill(&job.out);
    SO_TRY(so_cpu_for(call, job.entries.length, SO_ELEMENTS_PER_TASK, ungrouped_task, &job));
    return so_cpu_for_rows(call, job.runs.length, &job.src, runs_task, &job);
}
