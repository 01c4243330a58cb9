/* Reduces narrow rows without a sort. Each chunk of the entries is reduced into a private table
 * with a cell for each output element, and the tables are then combined in order. The chunks depend
 * only on the shapes, so the number of threads does not change the result. */
#ifndef SO_CPU_TABLES_H
#define SO_CPU_TABLES_H

#include "common/reducers.h"
#include "cpu/cpu.h"

typedef struct so_tables {
    so_unsorted_reduce_job job;
    int64_t count;
    int64_t width; /* cells for a group: its elements and, for a mean, its count */
    int64_t cells; /* in a table, rounded up so that no two tables share a cache line */
    void *memory;
    bool bad_id;
} so_tables;

/* The tasks take an so_tables. */
typedef struct so_table_tasks {
    scatterops_task reduce_chunks; /* over chunks, for the type of src */
    scatterops_task finish;        /* over groups, for the type of out */
    int64_t cell_bytes;
} so_table_tasks;

/* By number type. */
extern const so_table_tasks so_sum_tasks[];
extern const so_table_tasks so_min_max_tasks[][SO_REDUCE_COUNT];

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and statements */

/* Defines a task that reduces its chunks into their tables. The statement `update_cell` can use an
 * element's `cell`, `value` and `row`. For a mean, `update_count` then runs with `cell` at the
 * group's count. */
#define SO_DEFINE_TABLE_TASK(function, T, A, widen, Cell, blank, update_cell, update_count)        \
    static inline __attribute__((always_inline)) bool function##_rows(                             \
        const so_tables *all, int64_t chunk, int64_t outers, int64_t inners, bool mean) {          \
        const scatterops_array src = all->job.src;                                                 \
        const so_entries entries = all->job.entries;                                               \
        const A alpha = SO_SCALAR(A, all->job.alpha);                                              \
        Cell *restrict table = (Cell *)all->memory + chunk * all->cells;                           \
        for (int64_t at = 0, cells = all->cells; at < cells; ++at)                                 \
            table[at] = blank;                                                                     \
        const int64_t end = entries.length * (chunk + 1) / all->count;                             \
        for (int64_t row = entries.length * chunk / all->count; row < end; ++row) {                \
            const int64_t id = so_get(entries.group, row);                                         \
            if (__builtin_expect(!so_within(id, entries.size), 0)) {                               \
                if (id != -1)                                                                      \
                    return false;                                                                  \
                continue;                                                                          \
            }                                                                                      \
            Cell *cell = table + id * (outers * inners + mean);                                    \
            const T *from = (const T *)src.data + row * src.row_stride;                            \
            for (int64_t outer = 0; outer < outers; ++outer)                                       \
                for (int64_t inner = 0; inner < inners; ++inner, ++cell) {                         \
                    const A value =                                                                \
                        alpha *                                                                    \
                        (A)widen(from[outer * src.outer_stride + inner * src.inner_stride]);       \
                    update_cell;                                                                   \
                }                                                                                  \
            if (mean)                                                                              \
                update_count;                                                                      \
        }                                                                                          \
        return true;                                                                               \
    }                                                                                              \
    static void function(int64_t first, int64_t last, void *state) {                               \
        so_tables *all = state;                                                                    \
        const scatterops_array *src = &all->job.src;                                               \
        for (int64_t chunk = first; chunk < last; ++chunk)                                         \
            if (!(all->width == 1                                                                  \
                      ? function##_rows(all, chunk, 1, 1, false)                                   \
                      : function##_rows(all, chunk, src->outer, src->inner, all->job.mean)))       \
                __atomic_store_n(&all->bad_id, true, __ATOMIC_RELAXED);                            \
    }

/* NOLINTEND(bugprone-macro-parentheses) */

#endif
