/* Tables of minima and maxima. */
#include "cpu/tables.h"

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and operators */

/* A cell for each accumulator type. Its entry is NONE until a row reaches it, and OLD for the
 * output's old value. */
enum { OLD = -1, NONE = -2 };
#define DEFINE_CELL(A)                                                                             \
    typedef struct extreme_##A {                                                                   \
        A value;                                                                                   \
        int32_t entry;                                                                             \
    } extreme_##A;
DEFINE_CELL(float)
DEFINE_CELL(double)
DEFINE_CELL(int64_t)

#define WINS(earlier, stays, later)                                                                \
    (((earlier).entry == NONE) | SO_LATER_WINS((earlier).value, stays, later))

#define DEFINE_TASKS(REDUCE, stays, name, T, A, widen, narrow)                                     \
    SO_DEFINE_TABLE_TASK(                                                                          \
        compare_##name##_##REDUCE, T, A, widen, extreme_##A, ((extreme_##A){0, NONE}),             \
        if (WINS(*cell, stays, value)) *cell = ((extreme_##A){value, (int32_t)row}), (void)0)      \
    static void finish_##name##_##REDUCE(int64_t first, int64_t last, void *state) {               \
        const so_tables all = *(const so_tables *)state;                                           \
        const scatterops_array out = all.job.out;                                                  \
        for (int64_t column = 0; column < all.width; ++column) {                                   \
            const int64_t outer = column / out.inner;                                              \
            const int64_t inner = column % out.inner;                                              \
            T *to = (T *)so_address(&out, outer, 0, inner);                                        \
            int64_t *args =                                                                        \
                all.job.arg.data ? (int64_t *)so_address(&all.job.arg, outer, 0, inner) : NULL;    \
            for (int64_t id = first; id < last; ++id) {                                            \
                const extreme_##A *cell =                                                          \
                    (const extreme_##A *)all.memory + id * all.width + column;                     \
                extreme_##A best = *cell;                                                          \
                for (int64_t table = 1; table < all.count; ++table) {                              \
                    const extreme_##A next = cell[table * all.cells];                              \
                    best = (next.entry != NONE) & WINS(best, stays, next.value) ? next : best;     \
                }                                                                                  \
                if (all.job.with_old) {                                                            \
                    if (best.entry == NONE)                                                        \
                        continue;                                                                  \
                    const extreme_##A old = {(A)widen(to[id * out.row_stride]), OLD};              \
                    best = WINS(old, stays, best.value) ? best : old;                              \
                }                                                                                  \
                to[id * out.row_stride] = (T)narrow(best.value);                                   \
                if (args)                                                                          \
                    args[id * all.job.arg.row_stride] = so_max(best.entry, -1);                    \
            }                                                                                      \
        }                                                                                          \
    }

/* NOLINTEND(bugprone-macro-parentheses) */

#define DEFINE_FOR_TYPE(NAME, ...) SO_SELECTING_REDUCTIONS(DEFINE_TASKS, __VA_ARGS__)
SO_NUMBERS(DEFINE_FOR_TYPE)

#define LIST_TASKS(REDUCE, stays, name, A)                                                         \
    [SCATTEROPS_##                                                                                 \
        REDUCE] = {compare_##name##_##REDUCE, finish_##name##_##REDUCE, sizeof(extreme_##A)},
#define LIST_FOR_TYPE(NAME, name, T, A, ...)                                                       \
    [SCATTEROPS_##NAME] = {SO_SELECTING_REDUCTIONS(LIST_TASKS, name, A)},
const so_table_tasks so_min_max_tasks[][SO_REDUCE_COUNT] = {SO_NUMBERS(LIST_FOR_TYPE)};
