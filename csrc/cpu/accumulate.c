/* Sums narrow rows without a sort. Each chunk of the entries has a table of its own, and the tables
 * are then added in order. The chunks follow from the shapes, so threads change no bit. Floats are
 * added as doubles, since one running float32 sum would stop growing at 2^24. */
#include <math.h>

#include "common/reducers.h"
#include "cpu/cpu.h"

enum { MAX_TABLES = 32, ENTRIES_PER_CELL = 8, LINE_CELLS = 8 };

typedef struct tables {
    so_accumulate_job job;
    int64_t count;
    int64_t width; /* cells for a group: its elements and, for a mean, its count */
    int64_t cells; /* in a table, which shares no cache line with the next */
    void *memory;
    bool bad_id;
} tables;

/* The cell for each accumulator, and what adds nothing to it. For floats that is the negative zero,
 * which so marks a row to leave alone. */
typedef double cell_float;
typedef double cell_double;
typedef int64_t cell_int64_t;
#define NOTHING(A) ((cell_##A) - 0.0)
#define IS_NOTHING(A, cell)                                                                        \
    ((cell) == 0 && !signbit((double)(cell)) == !signbit((double)NOTHING(A)))
#define MEAN_float so_mean_double
#define MEAN_double so_mean_double
#define MEAN_int64_t so_mean_int64_t

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types */

#define DEFINE_ADD(NAME, name, T, A, widen, narrow)                                                \
    static inline __attribute__((always_inline)) bool add_rows_##name(                             \
        const tables *all, int64_t chunk, int64_t outers, int64_t inners, bool mean) {             \
        const scatterops_array src = all->job.src;                                                 \
        const so_entries entries = all->job.entries;                                               \
        const A alpha = SO_SCALAR(A, all->job.alpha);                                              \
        cell_##A *restrict table = (cell_##A *)all->memory + chunk * all->cells;                   \
        for (int64_t at = 0, cells = all->cells; at < cells; ++at)                                 \
            table[at] = NOTHING(A);                                                                \
        const int64_t end = entries.length * (chunk + 1) / all->count;                             \
        for (int64_t row = entries.length * chunk / all->count; row < end; ++row) {                \
            const int64_t id = so_get(entries.group, row);                                         \
            if (__builtin_expect(!so_within(id, entries.size), 0)) {                               \
                if (id != -1)                                                                      \
                    return false;                                                                  \
                continue;                                                                          \
            }                                                                                      \
            cell_##A *cell = table + id * (outers * inners + mean);                                \
            const T *from = (const T *)src.data + row * src.row_stride;                            \
            for (int64_t outer = 0; outer < outers; ++outer)                                       \
                for (int64_t inner = 0; inner < inners; ++inner)                                   \
                    *cell++ +=                                                                     \
                        alpha *                                                                    \
                        (A)widen(from[outer * src.outer_stride + inner * src.inner_stride]);       \
            if (mean)                                                                              \
                *cell += 1;                                                                        \
        }                                                                                          \
        return true;                                                                               \
    }                                                                                              \
    static void add_##name(int64_t first, int64_t last, void *state) {                             \
        tables *all = state;                                                                       \
        const scatterops_array *src = &all->job.src;                                               \
        for (int64_t chunk = first; chunk < last; ++chunk)                                         \
            if (!(all->width == 1                                                                  \
                      ? add_rows_##name(all, chunk, 1, 1, false)                                   \
                      : add_rows_##name(all, chunk, src->outer, src->inner, all->job.mean)))       \
                __atomic_store_n(&all->bad_id, true, __ATOMIC_RELAXED);                            \
    }

#define DEFINE_FINISH(NAME, name, T, A, widen, narrow)                                             \
    static inline cell_##A total_##name(const tables *all, int64_t at) {                           \
        cell_##A total = NOTHING(A);                                                               \
        for (int64_t table = 0; table < all->count; ++table)                                       \
            total += ((const cell_##A *)all->memory)[table * all->cells + at];                     \
        return total;                                                                              \
    }                                                                                              \
    static void finish_##name(int64_t first, int64_t last, void *state) {                          \
        const tables all = *(const tables *)state;                                                 \
        const scatterops_array out = all.job.out;                                                  \
        for (int64_t column = 0; column < out.outer * out.inner; ++column) {                       \
            T *to = (T *)so_address(&out, column / out.inner, 0, column % out.inner);              \
            for (int64_t id = first; id < last; ++id) {                                            \
                cell_##A total = total_##name(&all, id * all.width + column);                      \
                if (all.job.with_old && IS_NOTHING(A, total))                                      \
                    continue;                                                                      \
                total += all.job.with_old ? (A)widen(to[id * out.row_stride]) : 0;                 \
                if (all.job.mean)                                                                  \
                    total = MEAN_##A(                                                              \
                        total, so_max((int64_t)total_##name(&all, (id + 1) * all.width - 1), 1));  \
                to[id * out.row_stride] = (T)narrow((A)total);                                     \
            }                                                                                      \
        }                                                                                          \
    }

/* NOLINTEND(bugprone-macro-parentheses) */

SO_NUMBERS(DEFINE_ADD)
SO_NUMBERS(DEFINE_FINISH)

typedef struct task_pair {
    scatterops_task add, finish;
} task_pair;

#define LIST_TASKS(NAME, name, ...) [SCATTEROPS_##NAME] = {add_##name, finish_##name},
static const task_pair tasks[] = {SO_NUMBERS(LIST_TASKS)};

scatterops_status so_cpu_accumulate(so_call *call, const so_accumulate_job *job) {
    tables all = {.job = *job, .width = job->src.outer * job->src.inner + job->mean};
    all.cells = so_ceil_div(job->entries.size * all.width, LINE_CELLS) * LINE_CELLS;
    const int64_t fewest_entries =
        so_max(all.cells * ENTRIES_PER_CELL / all.width, so_max(all.cells, SO_ELEMENTS_PER_TASK));
    all.count = so_max(1, so_min(job->entries.length / fewest_entries, MAX_TABLES));
    while (all.count & (all.count - 1)) /* a power of two splits evenly among most pools */
        --all.count;
    all.memory = so_take(call, all.count * all.cells * (int64_t)sizeof(double));
    if (call->sizing)
        return SCATTEROPS_OK;
    SO_TRY(so_cpu_for(call, all.count, 1, tasks[job->src.dtype].add, &all));
    if (all.bad_id)
        return so_cpu_check_ids(call, &job->entries);
    return so_cpu_for_rows(call, job->entries.size, &job->out, tasks[job->out.dtype].finish, &all);
}
