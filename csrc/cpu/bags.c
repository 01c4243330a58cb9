/* Embedding bags, and their distinct ids. One thread takes a whole run, in order, so the bits never
 * depend on threads. */
#define SO_VECTOR_LOOPS
#include "cpu/row_loops.h"

/* ---- Ids ---- */

static scatterops_status check_ids_in_bags(so_call *call, so_entries ids, const so_entries *bags) {
    const int64_t first = so_max(bags->offsets[0], 0);
    const int64_t last = so_min(bags->offsets[bags->size], ids.length);
    for (int64_t entry = first; entry < last; ++entry) {
        const so_index_error error = so_check_bag_id(so_get(ids.group, entry), entry, ids.size);
        if (error.kind)
            return so_fail_index(call->label, error);
    }
    return SCATTEROPS_OK;
}

SO_CPU_TASK(copy_id_task, so_bag_ids_job, so_copy_bag_id)

scatterops_status so_cpu_copy_bag_ids(so_call *call, const so_bag_ids_job *job) {
    if (call->sizing)
        return SCATTEROPS_OK;
    SO_TRY(check_ids_in_bags(call, job->ids, &job->bags));
    return so_cpu_for(call, job->ids.length, SO_ELEMENTS_PER_TASK, copy_id_task, job);
}

scatterops_status so_cpu_number_runs(so_call *call, const so_distinct_job *job) {
    if (call->sizing)
        return SCATTEROPS_OK;
    const so_entries *runs = &job->runs;
    const int64_t end = so_search(runs->group, 0, runs->length, runs->size);
    int32_t number = 0;
    for (int64_t place = 0; place < runs->length; ++place) {
        number += place < end && so_follows_a_run(runs, place);
        so_set(job->groups.group, place, place < end ? number : -1);
        so_record_distinct(job, place, number);
    }
    *job->count = end ? number + 1 : 0;
    for (int64_t group = *job->count; group <= job->groups.size; ++group)
        so_record_unused(job, group, end);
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
#define NUMBER(NAME, name, T, A, widen, narrow)                                                    \
    static inline void reduce_##name(const so_bag_job *job, bag_loop loop, int64_t stride,         \
                                     so_run run, int64_t column, int64_t width) {                  \
        _Alignas(SO_CACHE_LINE_BYTES) A values[SO_MAX_ACCUMULATORS];                               \
        double earlier_blocks[SO_MAX_ACCUMULATORS];                                                \
        int32_t args[SO_MAX_ACCUMULATORS];                                                         \
        const T *src = job->src.data ? (const T *)job->src.data + column * stride : NULL;          \
        const int64_t bytes = (stride == 1 ? width : 1) * (int64_t)sizeof(T);                      \
        const int64_t ahead = so_rows_ahead(bytes);                                                \
        int64_t kept = 0;                                                                          \
        for (int64_t at = 0; at < width; ++at)                                                     \
            values[at] = 0;                                                                        \
        for (int64_t place = run.first; place < run.last; ++place) {                               \
            const int64_t soon = source_at(job, so_min(place + ahead, job->runs.length - 1));      \
            if (soon >= 0)                                                                         \
                so_prefetch((const char *)(src + soon * job->src.row_stride), bytes);              \
            const int64_t source = source_at(job, place);                                          \
            if (source < 0)                                                                        \
                continue;                                                                          \
            const int64_t entry = so_row_at(&job->runs, place);                                    \
            const T *row = src + source * job->src.row_stride;                                     \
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
        T *out =                                                                                   \
            (T *)job->out.data + run.group * job->out.row_stride + column * job->out.inner_stride; \
        for (int64_t at = 0; at < width; ++at)                                                     \
            out[at * job->out.inner_stride] = narrow(values[at]);                                  \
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
    if (job->out.dtype == SCATTEROPS_##NAME)                                                       \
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
        run->first = so_max(runs->offsets[run->group], 0);
        run->last = so_min(runs->offsets[run->group + 1], runs->length);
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

scatterops_status so_cpu_reduce_bags(so_call *call, const so_bag_job *job) {
    if (call->sizing)
        return SCATTEROPS_OK;
    const so_entries *runs = &job->runs;
    const so_entries sources = {
        .length = runs->length, .size = job->src.rows, .group = job->sources};
    if (!runs->group.data) /* otherwise this is a backward pass, whose sources are our own */
        SO_TRY(check_ids_in_bags(call, sources, runs));
    SO_TRY(so_cpu_fill_empty_groups(call, &(so_fill_job){job->out, *runs, 0}));
    if (job->arg.data)
        SO_TRY(so_cpu_fill_empty_groups(call, &(so_fill_job){job->arg, *runs, UINT64_MAX}));
    if (job->counts)
        memset(job->counts, 0, (size_t)runs->size * sizeof *job->counts);
    return so_cpu_for_rows(call, runs->length, &job->out, reduce_task, job);
}
