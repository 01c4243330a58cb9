/* Embedding bags, and their distinct ids. One thread takes a whole run, in order, so the bits never
 * depend on threads. */
#define SO_VECTOR_LOOPS
#include "cpu/row_loops.h"

/* ---- Ids ---- */

/* Checks the ids of the entries from `first` to before `last`, which may be out of range. */
static scatterops_status check_ids(so_call *call, so_entries ids, int64_t first, int64_t last) {
    for (int64_t entry = so_max(first, 0); entry < so_min(last, ids.length); ++entry) {
        const so_index_error error = so_check_bag_id(so_get(ids.group, entry), entry, ids.size);
        if (error.kind)
            return so_fail_index(call->label, error);
    }
    return SCATTEROPS_OK;
}

static void copy_id_task(int64_t first, int64_t last, void *state) {
    const so_bag_ids_job job = *(const so_bag_ids_job *)state;
    const int64_t start = so_bag_offset(&job, 0);
    const int64_t end = so_bag_offset(&job, job.bags);
    for (int64_t entry = first; entry < last; ++entry)
        so_copy_bag_id(&job, entry, start, end);
}

scatterops_status so_cpu_copy_bag_ids(so_call *call, const so_bag_ids_job *job) {
    if (call->sizing)
        return SCATTEROPS_OK;
    SO_TRY(check_ids(call, job->ids, so_bag_offset(job, 0), so_bag_offset(job, job->bags)));
    return so_cpu_for(call, job->ids.length, SO_ELEMENTS_PER_TASK, copy_id_task, job);
}

scatterops_status so_cpu_number_runs(so_call *call, const so_distinct_job *given) {
    if (call->sizing)
        return SCATTEROPS_OK;
    const so_distinct_job job = *given; /* a copy, which no store can alias */
    *job.distinct.count = 0;
    int32_t number = 0;
    for (int64_t place = 0; place < job.runs.length; ++place) {
        number += so_changes_id(&job.runs, place);
        so_record_distinct(&job, place, number);
    }
    return SCATTEROPS_OK;
}

/* ---- Reductions ---- */

/* A long sum adds up blocks of this many terms in float64. One running total would drift. */
enum { BLOCK_TERMS = 256 };

/* What a run's entries do with their rows. */
typedef enum bag_loop { ADDS, ADDS_WINNERS, KEEPS_MAX } bag_loop;

static inline int64_t source_at(const so_bag_job *job, int64_t place) {
    return so_safe_group(so_get(job->sources, so_row_at(&job->runs, place)), job->src.rows);
}

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types */

/* Reduces `width` columns of a run, from `column` on. `loop` and `stride`, that of the columns of
 * src, are constants where this is inlined, so its loops vectorise. */
#define NUMBER(NAME, name, T, A, widen, ...)                                                       \
    static inline void reduce_##name(const so_bag_job *job, bag_loop loop, int64_t stride,         \
                                     so_run run, int64_t column, int64_t width) {                  \
        so_accumulators results;                                                                   \
        A *values = results.values.as_##A;                                                         \
        double earlier_blocks[SO_MAX_ACCUMULATORS];                                                \
        int32_t *args = results.args;                                                              \
        const T *src = job->src.data;                                                              \
        const int64_t bytes = (stride == 1 ? width : 1) * (int64_t)sizeof(T);                      \
        const int64_t ahead = so_rows_ahead(bytes);                                                \
        int64_t kept = 0;                                                                          \
        for (int64_t at = 0; at < width; ++at)                                                     \
            values[at] = 0;                                                                        \
        for (int64_t place = run.first; place < run.last; ++place) {                               \
            const int64_t soon = source_at(job, so_min(place + ahead, job->runs.length - 1));      \
            if (soon >= 0)                                                                         \
                so_prefetch((const char *)(src + soon * job->src.row_stride + column * stride),    \
                            bytes);                                                                \
            const int64_t source = source_at(job, place);                                          \
            if (source < 0)                                                                        \
                continue;                                                                          \
            const int64_t entry = so_row_at(&job->runs, place);                                    \
            const T *row = src + source * job->src.row_stride + column * stride;                   \
            A factor = job->weights.data                                                           \
                           ? ((const A *)job->weights.data)[entry * job->weights.row_stride]       \
                           : 1;                                                                    \
            if (so_has_sizes(job->divisors))                                                       \
                factor = so_mean_##A(factor, so_mean_divisor(job->divisors, source));              \
            const int64_t *winners = loop == ADDS_WINNERS                                          \
                                         ? (int64_t *)so_address(&job->winners, 0, source, column) \
                                         : NULL;                                                   \
            for (int64_t at = 0; at < width; ++at) {                                               \
                const A term = factor * widen(row[at * stride]);                                   \
                if (loop == KEEPS_MAX) {                                                           \
                    const bool wins = (kept == 0) | SO_LATER_WINS(values[at], >=, term);           \
                    values[at] = wins ? term : values[at];                                         \
                    args[at] = wins ? (int32_t)entry : args[at];                                   \
                } else {                                                                           \
                    values[at] += loop == ADDS || winners[at * job->winners.inner_stride] == entry \
                                      ? term                                                       \
                                      : 0;                                                         \
                }                                                                                  \
            }                                                                                      \
            if (++kept % BLOCK_TERMS == 0 && loop != KEEPS_MAX)                                    \
                for (int64_t at = 0; at < width; ++at) {                                           \
                    earlier_blocks[at] =                                                           \
                        (kept > BLOCK_TERMS ? earlier_blocks[at] : 0) + values[at];                \
                    values[at] = 0;                                                                \
                }                                                                                  \
        }                                                                                          \
        for (int64_t at = 0; loop != KEEPS_MAX && kept >= BLOCK_TERMS && at < width; ++at)         \
            values[at] = (A)(earlier_blocks[at] + values[at]);                                     \
        for (int64_t at = 0; job->reduce == SCATTEROPS_MEAN && kept > 1 && at < width; ++at)       \
            values[at] = so_mean_##A(values[at], kept);                                            \
        const so_columns out = so_columns_of(&job->out, 0, column, NULL);                          \
        results.width = (int)width;                                                                \
        so_loops[job->out.dtype].store(&out, run.group, &results);                                 \
        for (int64_t at = 0; loop == KEEPS_MAX && job->arg.data && at < width; ++at)               \
            *(int64_t *)so_address(&job->arg, 0, run.group, column + at) = kept ? args[at] : -1;   \
        if (job->counts)                                                                           \
            job->counts[run.group] = (int32_t)kept;                                                \
    }
SO_FLOATS(NUMBER)
#undef NUMBER

/* NOLINTEND(bugprone-macro-parentheses) */

static inline void reduce_run(const so_bag_job *job, bag_loop loop, so_run run) {
    for (int64_t column = 0; column < job->out.inner; column += SO_MAX_ACCUMULATORS) {
        const int64_t width = so_min(SO_MAX_ACCUMULATORS, job->out.inner - column);
#define NUMBER(NAME, name, ...)                                                                    \
    if (job->src.dtype == SCATTEROPS_##NAME)                                                       \
        job->src.inner_stride == 1                                                                 \
            ? reduce_##name(job, loop, 1, run, column, width)                                      \
            : reduce_##name(job, loop, job->src.inner_stride, run, column, width);
        SO_FLOATS(NUMBER)
#undef NUMBER
    }
}

/* As so_next_run, where the runs may have only offsets. */
static inline bool next_run(const so_entries *runs, so_run *run, int64_t last) {
    if (runs->group.data)
        return so_next_run(runs, run, last);
    while (++run->group < runs->size && runs->offsets[run->group] < last) {
        run->first = runs->offsets[run->group];
        run->last = runs->offsets[run->group + 1];
        if (run->first < run->last)
            return true;
    }
    return false;
}

/* Likewise for so_before_runs. */
static inline so_run before_runs(const so_entries *runs, int64_t first, int64_t last) {
    if (runs->group.data)
        return so_before_runs(runs, first, last);
    return (so_run){so_search(so_ids_at(runs->offsets, false), 0, runs->size, first) - 1, 0, 0};
}

SO_CPU_VECTORISED_TASK reduce_task(int64_t first, int64_t last, void *state) {
    const so_bag_job job = *(const so_bag_job *)state; /* a copy, which no store can alias */
    for (so_run run = before_runs(&job.runs, first, last); next_run(&job.runs, &run, last);)
        if (job.reduce == SCATTEROPS_MAX)
            reduce_run(&job, KEEPS_MAX, run);
        else if (job.winners.data)
            reduce_run(&job, ADDS_WINNERS, run);
        else
            reduce_run(&job, ADDS, run);
}

/* Checks the ids of a forward pass, and writes the results of its empty bags. */
static scatterops_status start_bags(so_call *call, const so_bag_job *job) {
    const so_entries *bags = &job->runs;
    const so_entries ids = {.length = bags->length, .size = job->src.rows, .group = job->sources};
    SO_TRY(check_ids(call, ids, bags->offsets[0], bags->offsets[bags->size]));
    if (job->counts)
        memset(job->counts, 0, (size_t)bags->size * sizeof *job->counts);
    if (job->arg.data)
        SO_TRY(so_cpu_fill_empty_groups(call, &(so_fill_job){job->arg, *bags, UINT64_MAX}));
    return so_cpu_fill_empty_groups(call, &(so_fill_job){job->out, *bags, 0});
}

scatterops_status so_cpu_reduce_bags(so_call *call, const so_bag_job *job) {
    if (call->sizing)
        return SCATTEROPS_OK;
    so_cpu_will_fill(&job->out);
    if (!job->runs.group.data)
        SO_TRY(start_bags(call, job));
    return so_cpu_for_rows(call, job->runs.length, &job->out, reduce_task, job);
}
