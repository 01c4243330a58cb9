#define SO_VECTOR_LOOPS
#include "cpu/row_loops.h"

#include "common/types.h"

/* REGISTER_BYTES of accumulators fit in registers. Moving them there and back pays from
 * MIN_REGISTER_ROWS rows on. */
enum { REGISTER_BYTES = 256, MIN_REGISTER_ROWS = 2 };

/* Prefetches the row that is read some places after `place`. */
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
        A alpha =                                                                                  \
            from->weights ? *(const A *)(from->weights + entry * from->weight_stride) : common;    \
        if (so_has_sizes(from->divisors))                                                          \
            alpha /= (A)so_mean_divisor(from->divisors, row);                                      \
        prefetch(from, &entries, place, width, sizeof(T));                                         \
        statement                                                                                  \
    }

/* `statement` reduces `value` into `values[at]`, and updates `args[at]` if `with_args`. Contiguous
 * rows are taken REGISTER_BYTES of accumulators at a time, which stay in registers. */
#define DEFINE_REDUCE(function, T, A, widen, with_args, statement)                                 \
    SO_VECTORISED static void any_##function(so_accumulators *restrict accumulators,               \
                                             const so_columns *from, const so_entries *runs,       \
                                             int64_t first, int64_t last) {                        \
        const int width = accumulators->width;                                                     \
        A *values = accumulators->values.as_##A;                                                   \
        __attribute__((unused)) int32_t *args = accumulators->args;                                \
        FOR_PLACES(T, A, FOR_ROW(T, A, widen, statement))                                          \
    }                                                                                              \
    SO_VECTORISED static void function(so_accumulators *restrict accumulators,                     \
                                       const so_columns *given, const so_entries *runs,            \
                                       int64_t first, int64_t last) {                              \
        enum { width = REGISTER_BYTES / sizeof(A) };                                               \
        if (given->inner_stride != 1 || accumulators->width % width ||                             \
            last - first < MIN_REGISTER_ROWS) {                                                    \
            any_##function(accumulators, given, runs, first, last);                                \
            return;                                                                                \
        }                                                                                          \
        for (int64_t start = 0; start < accumulators->width; start += width) {                     \
            so_columns part = *given;                                                              \
            const so_columns *from = &part;                                                        \
            part.data = (T *)given->data + start;                                                  \
            part.inner_stride = 1;                                                                 \
            A values[width];                                                                       \
            int32_t args[width];                                                                   \
            for (int at = 0; at < width; ++at) {                                                   \
                values[at] = accumulators->values.as_##A[start + at];                              \
                args[at] = with_args ? accumulators->args[start + at] : 0;                         \
            }                                                                                      \
            FOR_PLACES(T, A, FOR_ROW(T, A, widen, statement))                                      \
            for (int at = 0; at < width; ++at) {                                                   \
                accumulators->values.as_##A[start + at] = values[at];                              \
                if (with_args)                                                                     \
                    accumulators->args[start + at] = args[at];                                     \
            }                                                                                      \
        }                                                                                          \
    }

#define DEFINE_ARITHMETIC(REDUCE, op, identity, name, T, A, widen)                                 \
    DEFINE_REDUCE(reduce_##name##_##REDUCE, T, A, widen, false, values[at] = values[at] op value)

#define DEFINE_SELECTING(REDUCE, stays, name, T, A, widen)                                         \
    DEFINE_REDUCE(reduce_##name##_##REDUCE, T, A, widen, true, {                                   \
        const bool wins = SO_LATER_WINS(values[at], stays, value);                                 \
        values[at] = wins ? value : values[at];                                                    \
        args[at] = wins ? (int32_t)entry : args[at];                                               \
    })

#define DEFINE_LOOPS(NAME, name, T, A, widen, narrow)                                              \
    SO_VECTORISED static void load_##name(so_accumulators *restrict accumulators,                  \
                                          const so_columns *from, int64_t row) {                   \
        const A alpha = SO_SCALAR(A, *from->alpha);                                                \
        const int width = accumulators->width;                                                     \
        FOR_ROW(T, A, widen, accumulators->values.as_##A[at] = value)                              \
    }                                                                                              \
    SO_VECTORISED static void store_##name(const so_columns *to, int64_t row,                      \
                                           const so_accumulators *accumulators) {                  \
        T *restrict target = (T *)to->data + row * to->row_stride;                                 \
        const int64_t stride = to->inner_stride;                                                   \
        for (int at = 0; at < accumulators->width; ++at)                                           \
            target[at * stride] = (T)narrow(accumulators->values.as_##A[at]);                      \
    }                                                                                              \
    SO_VECTORISED static void divide_##name(so_accumulators *accumulators, int64_t count) {        \
        for (int at = 0; at < accumulators->width; ++at)                                           \
            accumulators->values.as_##A[at] = so_mean_##A(accumulators->values.as_##A[at], count); \
    }                                                                                              \
    SO_ARITHMETIC_REDUCTIONS(DEFINE_ARITHMETIC, name, T, A, widen)                                 \
    SO_SELECTING_REDUCTIONS(DEFINE_SELECTING, name, T, A, widen)

/* NOLINTEND(bugprone-macro-parentheses) */

SO_NUMBERS(DEFINE_LOOPS)

#define LIST_SELECTING(REDUCE, stays, name) [SCATTEROPS_##REDUCE] = reduce_##name##_##REDUCE,
#define LIST_ARITHMETIC(REDUCE, op, identity, name) LIST_SELECTING(REDUCE, op, name)
#define LIST_LOOPS(NAME, name, ...)                                                                \
    [SCATTEROPS_##NAME] = {load_##name,                                                            \
                           store_##name,                                                           \
                           divide_##name,                                                          \
                           {SO_ARITHMETIC_REDUCTIONS(LIST_ARITHMETIC, name)                        \
                                SO_SELECTING_REDUCTIONS(LIST_SELECTING, name)}},

const so_row_loops so_loops[] = {SO_NUMBERS(LIST_LOOPS)};
