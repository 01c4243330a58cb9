#define SO_VECTOR_LOOPS
#include "cpu/strip.h"

#include "common/types.h"

/* Fewer than HELD_ROWS do not repay the moves into registers and back. */
enum { HELD_BYTES = 256, HELD_ROWS = 2 };

/* Asks for the row that comes some way after `place`. */
SO_PREFETCHER prefetch(const so_columns *from, const so_entries *runs, int64_t place, int64_t width,
                       int64_t element) {
    const int64_t bytes = from->inner_stride == 1 ? width * element : element;
    place += so_rows_ahead(bytes);
    if (runs->entry.data && place < runs->length)
        so_prefetch((const char *)from->data +
                        so_source_at(from, runs, place) * from->row_stride * element,
                    bytes);
}

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and operators */

/* Runs `statement` with `value` as each scaled element of `row`. Contiguous rows get their own
 * loop, which the compiler vectorises. */
#define FOR_ROW(T, A, widen, statement)                                                            \
    const T *restrict source = (const T *)from->data + row * from->row_stride;                     \
    if (from->inner_stride == 1)                                                                   \
        for (int at = 0; at < width; ++at) {                                                       \
            const A value = alpha * (A)widen(source[at]);                                          \
            statement;                                                                             \
        }                                                                                          \
    else                                                                                           \
        for (int at = 0; at < width; ++at) {                                                       \
            const A value = alpha * (A)widen(source[at * from->inner_stride]);                     \
            statement;                                                                             \
        }

/* Runs `statement` for each place, with its `entry`, the `row` that it reads and its `alpha`. */
#define FOR_PLACES(T, A, statement)                                                                \
    const A common = SO_SCALAR(A, *from->alpha);                                                   \
    const so_entries entries = *runs;                                                              \
    prefetch(from, &entries, first - 1, width, sizeof(T)); /* for the row that was loaded */       \
    for (int64_t place = first; place < last; ++place) {                                           \
        const int64_t entry = so_row_at(&entries, place);                                          \
        const int64_t row = from->neighbours ? so_source_at(from, &entries, place) : entry;        \
        const A alpha =                                                                            \
            from->weights ? *(const A *)(from->weights + entry * from->weight_stride) : common;    \
        prefetch(from, &entries, place, width, sizeof(T));                                         \
        statement                                                                                  \
    }

/* `statement` folds `value` into `values[at]`, and into `args[at]` if `with_args`. Contiguous rows
 * are taken HELD_BYTES of accumulators at a time, which stay in registers. */
#define DEFINE_FOLD(function, T, A, widen, with_args, statement)                                   \
    SO_VECTORISED static void any_##function(so_strip *restrict strip, const so_columns *from,     \
                                             const so_entries *runs, int64_t first,                \
                                             int64_t last) {                                       \
        const int width = strip->width;                                                            \
        A *values = strip->values.as_##A;                                                          \
        __attribute__((unused)) int32_t *args = strip->args;                                       \
        FOR_PLACES(T, A, FOR_ROW(T, A, widen, statement))                                          \
    }                                                                                              \
    SO_VECTORISED static void function(so_strip *restrict strip, const so_columns *given,          \
                                       const so_entries *runs, int64_t first, int64_t last) {      \
        enum { width = HELD_BYTES / sizeof(A) };                                                   \
        if (given->inner_stride != 1 || strip->width % width || last - first < HELD_ROWS) {        \
            any_##function(strip, given, runs, first, last);                                       \
            return;                                                                                \
        }                                                                                          \
        for (int start = 0; start < strip->width; start += width) {                                \
            so_columns part = *given;                                                              \
            const so_columns *from = &part;                                                        \
            part.data = (T *)given->data + start;                                                  \
            part.inner_stride = 1;                                                                 \
            A values[width];                                                                       \
            int32_t args[width];                                                                   \
            for (int at = 0; at < width; ++at) {                                                   \
                values[at] = strip->values.as_##A[start + at];                                     \
                args[at] = with_args ? strip->args[start + at] : 0;                                \
            }                                                                                      \
            FOR_PLACES(T, A, FOR_ROW(T, A, widen, statement))                                      \
            for (int at = 0; at < width; ++at) {                                                   \
                strip->values.as_##A[start + at] = values[at];                                     \
                if (with_args)                                                                     \
                    strip->args[start + at] = args[at];                                            \
            }                                                                                      \
        }                                                                                          \
    }

#define DEFINE_COMBINING(REDUCE, op, identity, name, T, A, widen)                                  \
    DEFINE_FOLD(fold_##name##_##REDUCE, T, A, widen, false, values[at] = values[at] op value)

#define DEFINE_CHOOSING(REDUCE, stays, name, T, A, widen)                                          \
    DEFINE_FOLD(fold_##name##_##REDUCE, T, A, widen, true, {                                       \
        const bool wins = SO_LATER_WINS(values[at], stays, value);                                 \
        values[at] = wins ? value : values[at];                                                    \
        args[at] = wins ? (int32_t)entry : args[at];                                               \
    })

#define DEFINE_LOOPS(NAME, name, T, A, widen, narrow)                                              \
    SO_VECTORISED static void load_##name(so_strip *restrict strip, const so_columns *from,        \
                                          int64_t row) {                                           \
        const A alpha = SO_SCALAR(A, *from->alpha);                                                \
        const int width = strip->width;                                                            \
        FOR_ROW(T, A, widen, strip->values.as_##A[at] = value)                                     \
    }                                                                                              \
    SO_VECTORISED static void store_##name(const so_columns *to, int64_t row,                      \
                                           const so_strip *strip) {                                \
        T *restrict target = (T *)to->data + row * to->row_stride;                                 \
        const int64_t stride = to->inner_stride;                                                   \
        for (int at = 0; at < strip->width; ++at)                                                  \
            target[at * stride] = (T)narrow(strip->values.as_##A[at]);                             \
    }                                                                                              \
    SO_VECTORISED static void divide_##name(so_strip *strip, int64_t count) {                      \
        for (int at = 0; at < strip->width; ++at)                                                  \
            strip->values.as_##A[at] = so_mean_##A(strip->values.as_##A[at], count);               \
    }                                                                                              \
    SO_FOLDS(DEFINE_COMBINING, name, T, A, widen)                                                  \
    SO_CHOICES(DEFINE_CHOOSING, name, T, A, widen)

/* NOLINTEND(bugprone-macro-parentheses) */

SO_NUMBERS(DEFINE_LOOPS)

#define LIST_CHOOSING(REDUCE, stays, name) [SCATTEROPS_##REDUCE] = fold_##name##_##REDUCE,
#define LIST_COMBINING(REDUCE, op, identity, name) LIST_CHOOSING(REDUCE, op, name)
#define LIST_LOOPS(NAME, name, ...)                                                                \
    [SCATTEROPS_##NAME] = {load_##name,                                                            \
                           store_##name,                                                           \
                           divide_##name,                                                          \
                           {SO_FOLDS(LIST_COMBINING, name) SO_CHOICES(LIST_CHOOSING, name)}},

const so_strip_loops so_loops[] = {SO_NUMBERS(LIST_LOOPS)};
