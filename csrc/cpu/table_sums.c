/* Tables of sums. Floats are added as doubles, since one running float32 sum would stop growing at
 * 2^24. */
#include <math.h>

#include "cpu/tables.h"

/* The cell type for each accumulator, and its initial value. For floats that is -0.0, which any
 * addition but of -0.0 changes. So a cell that still holds it marks an old value to leave alone. */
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
    SO_DEFINE_TABLE_TASK(add_##name, T, A, widen, cell_##A, NOTHING(A), *cell += value, *cell += 1)

#define DEFINE_FINISH(NAME, name, T, A, widen, narrow)                                             \
    static inline cell_##A total_##name(const so_tables *all, int64_t at) {                        \
        cell_##A total = NOTHING(A);                                                               \
        for (int64_t table = 0; table < all->count; ++table)                                       \
            total += ((const cell_##A *)all->memory)[table * all->cells + at];                     \
        return total;                                                                              \
    }                                                                                              \
    static void finish_##name(int64_t first, int64_t last, void *state) {                          \
        const so_tables all = *(const so_tables *)state;                                           \
        const scatterops_array out = all.job.out;                                                  \
        for (int64_t column = 0; column < out.outer * out.inner; ++column) {                       \
            T *to = (T *)so_address(&out, column / out.inner, 0, column % out.inner);              \
            for (int64_t id = first; id < last; ++id) {                                            \
                cell_##A total = total_##name(&all, id * all.width + column);                      \
                if (all.job.with_old && IS_NOTHING(A, total))                                      \
                    continue;                                                                      \
                total += all.job.with_old ? (A)widen(to[id * out.row_stride]) : 0;                 \
                if (all.job.mean) {                                                                \
                    const int64_t count = (int64_t)total_##name(&all, (id + 1) * all.width - 1);   \
                    total = MEAN_##A(total, so_max(count, 1));                                     \
                    if (all.job.counts)                                                            \
                        all.job.counts[id] = (int32_t)count;                                       \
                }                                                                                  \
                to[id * out.row_stride] = (T)narrow((A)total);                                     \
            }                                                                                      \
        }                                                                                          \
    }

/* NOLINTEND(bugprone-macro-parentheses) */

SO_NUMBERS(DEFINE_ADD)
SO_NUMBERS(DEFINE_FINISH)

#define LIST_TASKS(NAME, name, T, A, ...)                                                          \
    [SCATTEROPS_##NAME] = {add_##name, finish_##name, sizeof(cell_##A)},
const so_table_tasks so_sum_tasks[] = {SO_NUMBERS(LIST_TASKS)};
