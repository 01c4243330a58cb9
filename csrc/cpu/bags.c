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

enum {
    /* A long sum adds up blocks of this many terms in float64. One running total would drift. */
    BLOCK_TERMS = 256,
    /* The results of this many columns stay in registers for a whole block. */
    REGISTER_COLUMNS = 64,
};

/* What a run's entries do with their rows. */
typedef enum bag_loop { ADDS, ADDS_WINNERS, KEEPS_MAX } bag_loop;

/* Consecutive entries of a run, without those that are skipped, and the rows that they read. */
typedef struct bag_block {
    int count;
    int32_t entries[BLOCK_TERMS];
    int64_t sources[BLOCK_TERMS];
    int64_t prefetched[BLOCK_TERMS]; /* rows that later entries read */
} bag_block;

static inline int64_t source_at(const so_bag_job *job, int64_t place) {
    return so_safe_group(so_get(job->sources, so_row_at(&job->runs, place)), job->src.rows);
}

/* Fills `block` from the start of `run`, and returns the first place that it has not taken. */
static inline int64_t take_block(const so_bag_job *job, so_run run, bag_block *block,
                                 int64_t width) {
    const int64_t bytes = so_min(width, REGISTER_COLUMNS) * so_element_bytes(job->src.dtype);
    const int64_t ahead = so_rows_ahead(so_max(bytes, 1));
    int count = 0;
    int64_t place = run.first;
    for (; place < run.last && count < BLOCK_TERMS; ++place) {
        const int64_t source = source_at(job, place);
        if (source < 0)
            continue;
        const int64_t soon = source_at(job, so_min(place + ahead, job->runs.length - 1));
        block->prefetched[count] = so_max(soon, 0);
        block->entries[count] = (int32_t)so_row_at(&job->runs, place);
        block->sources[count++] = source;
    }
    block->count = count;
    return place;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and statements */

/* Runs `statement` for `width` columns of each row of the block, from column `start` of the results
 * on. It reduces `value` into `values[at]`, and may update `args[at]`. Keep the prefetch in this
 * loop: it also stops gcc's unroll-and-jam, after which the inner loop would not vectorise. */
#define FOR_BLOCK(T, A, widen, width, stride, statement)                                           \
    for (int term = 0; term < block->count; ++term) {                                              \
        const int64_t source = block->sources[term];                                               \
        const int32_t entry = block->entries[term];                                                \
        const T *first_row = (const T *)src.data + (column + start) * (stride);                    \
        const T *row = first_row + source * src.row_stride;                                        \
        so_prefetch((const char *)(first_row + block->prefetched[term] * src.row_stride),          \
                    ((stride) == 1 ? (width) : 1) * (int64_t)sizeof(T));                           \
        A factor = weights.data ? ((const A *)weights.data)[entry * weights.row_stride] : 1;       \
        if (so_has_sizes(job->divisors))                                                           \
            factor = so_mean_##A(factor, so_mean_divisor(job->divisors, source));                  \
        for (int64_t at = 0; at < (width); ++at) {                                                 \
            const A value = factor * widen(row[at * (stride)]);                                    \
            statement                                                                              \
        }                                                                                          \
    }

/* Defines one case of reduce_block. Contiguous rows are taken REGISTER_COLUMNS at a time, if that
 * divides their width. */
#define DEFINE_LOOP(name, T, A, widen, loop, statement)                                            \
    SO_VECTORISED static void name##_##loop(so_accumulators *restrict results,                     \
                                            const so_bag_job *job, const bag_block *block,         \
                                            int64_t column) {                                      \
        const scatterops_array src = job->src;                                                     \
        const scatterops_array weights = job->weights;                                             \
        const int64_t width = results->width;                                                      \
        int64_t start = 0;                                                                         \
        if (src.inner_stride != 1 || width % REGISTER_COLUMNS) {                                   \
            A *values = results->values.as_##A;                                                    \
            __attribute__((unused)) int32_t *args = results->args;                                 \
            for (int64_t at = 0; loop != KEEPS_MAX && at < width; ++at)                            \
                values[at] = 0;                                                                    \
            FOR_BLOCK(T, A, widen, width, src.inner_stride, statement)                             \
            return;                                                                                \
        }                                                                                          \
        for (; start < width; start += REGISTER_COLUMNS) {                                         \
            A values[REGISTER_COLUMNS];                                                            \
            int32_t args[REGISTER_COLUMNS];                                                        \
            for (int64_t at = 0; at < REGISTER_COLUMNS; ++at) {                                    \
                values[at] = loop == KEEPS_MAX ? results->values.as_##A[start + at] : 0;           \
                args[at] = loop == KEEPS_MAX ? results->args[start + at] : 0;                      \
            }                                                                                      \
            FOR_BLOCK(T, A, widen, REGISTER_COLUMNS, 1, statement)                                 \
            for (int64_t at = 0; at < REGISTER_COLUMNS; ++at) {                                    \
                results->values.as_##A[start + at] = values[at];                                   \
                if (loop == KEEPS_MAX)                                                             \
                    results->args[start + at] = args[at];                                          \
            }                                                                                      \
        }                                                                                          \
    }

#define NUMBER(NAME, name, T, A, widen, ...)                                                       \
    DEFINE_LOOP(name, T, A, widen, ADDS, { values[at] += value; })                                 \
    DEFINE_LOOP(name, T, A, widen, ADDS_WINNERS, {                                                 \
        const int64_t *winners =                                                                   \
            (const int64_t *)job->winners.data + source * job->winners.row_stride;                 \
        values[at] +=                                                                              \
            winners[(column + start + at) * job->winners.inner_stride] == entry ? value : 0;       \
    })                                                                                             \
    DEFINE_LOOP(name, T, A, widen, KEEPS_MAX, {                                                    \
        const bool wins = SO_LATER_WINS(values[at], >=, value);                                    \
        values[at] = wins ? value : values[at];                                                    \
        args[at] = wins ? entry : args[at];                                                        \
    })
SO_FLOATS(NUMBER)
#undef NUMBER

/* Sets `results` to a block's sums, or updates their maxima, for the columns from `column` on. */
static inline void reduce_block(so_accumulators *results, const so_bag_job *job, bag_loop loop,
                                const bag_block *block, int64_t column) {
#define NUMBER(NAME, name, ...)                                                                    \
    if (job->src.dtype == SCATTEROPS_##NAME)                                                       \
        (loop == ADDS        ? name##_ADDS                                                         \
         : loop == KEEPS_MAX ? name##_KEEPS_MAX                                                    \
                             : name##_ADDS_WINNERS)(results, job, block, column);
    SO_FLOATS(NUMBER)
#undef NUMBER
}

/* Reduces a run into `results`, for the columns from `column` on. Returns how many of its entries
 * were not skipped. */
#define DEFINE_REDUCE(A)                                                                           \
    static inline int64_t reduce_as_##A(so_accumulators *results, const so_bag_job *job,           \
                                        bag_loop loop, so_run run, int64_t column) {               \
        const int width = results->width;                                                          \
        A *values = results->values.as_##A;                                                        \
        double earlier_blocks[SO_MAX_ACCUMULATORS];                                                \
        bag_block block;                                                                           \
        int64_t kept = 0;                                                                          \
        do {                                                                                       \
            for (int at = 0; loop != KEEPS_MAX && kept && at < width; ++at)                        \
                earlier_blocks[at] = (kept > BLOCK_TERMS ? earlier_blocks[at] : 0) + values[at];   \
            run.first = take_block(job, run, &block, width);                                       \
            for (int at = 0; loop == KEEPS_MAX && !kept && at < width; ++at) {                     \
                values[at] = block.count ? -INFINITY : 0;                                          \
                results->args[at] = block.count ? block.entries[0] : -1;                           \
            }                                                                                      \
            reduce_block(results, job, loop, &block, column);                                      \
            kept += block.count;                                                                   \
        } while (run.first < run.last);                                                            \
        for (int at = 0; loop != KEEPS_MAX && kept > block.count && at < width; ++at)              \
            values[at] = (A)(earlier_blocks[at] + values[at]);                                     \
        return kept;                                                                               \
    }
DEFINE_REDUCE(float)
DEFINE_REDUCE(double)

/* NOLINTEND(bugprone-macro-parentheses) */

static inline void reduce_run(const so_bag_job *job, bag_loop loop, so_run run) {
    const so_row_loops *out_loops = &so_loops[job->out.dtype];
    for (int64_t column = 0; column < job->out.inner; column += SO_MAX_ACCUMULATORS) {
        so_accumulators results;
        results.width = (int)so_min(SO_MAX_ACCUMULATORS, job->out.inner - column);
        const int64_t kept = job->src.dtype == SCATTEROPS_FLOAT64
                                 ? reduce_as_double(&results, job, loop, run, column)
                                 : reduce_as_float(&results, job, loop, run, column);
        if (job->reduce == SCATTEROPS_MEAN && kept > 1)
            out_loops->divide(&results, kept);
        const so_columns out = so_columns_of(&job->out, 0, column, NULL);
        out_loops->store(&out, run.group, &results);
        for (int at = 0; loop == KEEPS_MAX && job->arg.data && at < results.width; ++at)
            *(int64_t *)so_address(&job->arg, 0, run.group, column + at) = results.args[at];
        if (job->counts)
            job->counts[run.group] = (int32_t)kept;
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
