#define SO_VECTOR_LOOPS
#include "cpu/doubles.h"

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and statements */

/* Contiguous elements get a loop of their own, which the compiler vectorises. */
#define FOR_SEGMENT(T, statement)                                                                  \
    T *restrict start = (T *)array->data + head * array->outer_stride + row * array->row_stride +  \
                        first * array->inner_stride;                                               \
    const int64_t stride = array->inner_stride;                                                    \
    if (stride == 1)                                                                               \
        for (int64_t at = 0; at < count; ++at) {                                                   \
            T *element = start + at;                                                               \
            statement;                                                                             \
        }                                                                                          \
    else                                                                                           \
        for (int64_t at = 0; at < count; ++at) {                                                   \
            T *element = start + at * stride;                                                      \
            statement;                                                                             \
        }

SO_VECTORISED static void read_segment(double *restrict values, const scatterops_array *array,
                                       int64_t row, int64_t head, int64_t first, int64_t count) {
#define NUMBER(NAME, name, T, A, widen, narrow)                                                    \
    if (array->dtype == SCATTEROPS_##NAME) {                                                       \
        FOR_SEGMENT(T, values[at] = widen(*element))                                               \
    }
    SO_FLOATS(NUMBER)
#undef NUMBER
}

SO_VECTORISED static void write_segment(const scatterops_array *array, int64_t row, int64_t head,
                                        int64_t first, int64_t count,
                                        const double *restrict values) {
#define NUMBER(NAME, name, T, A, widen, narrow)                                                    \
    if (array->dtype == SCATTEROPS_##NAME) {                                                       \
        FOR_SEGMENT(T, *element = narrow((A)values[at]))                                           \
    }
    SO_FLOATS(NUMBER)
#undef NUMBER
}

/* NOLINTEND(bugprone-macro-parentheses) */

void so_read_segment(double *values, const scatterops_array *array, int64_t row,
                     so_segment segment) {
    read_segment(values, array, row, segment.head, segment.first, segment.count);
}

void so_write_segment(const scatterops_array *array, int64_t row, so_segment segment,
                      const double *values) {
    write_segment(array, row, segment.head, segment.first, segment.count, values);
}

/* How many heads follow each other in memory as one longer head would: all, or one. */
static int64_t adjacent_heads(const scatterops_array *array) {
    return array->outer_stride == array->inner * array->inner_stride ? array->outer : 1;
}

void so_read_row(double *values, const scatterops_array *array, int64_t row) {
    const int64_t heads = adjacent_heads(array);
    for (int64_t head = 0; array->data && head < array->outer; head += heads)
        read_segment(values + head * array->inner, array, row, head, 0, heads * array->inner);
}

void so_write_row(const scatterops_array *array, int64_t row, const double *values) {
    const int64_t heads = adjacent_heads(array);
    for (int64_t head = 0; array->data && head < array->outer; head += heads)
        write_segment(array, row, head, 0, heads * array->inner, values + head * array->inner);
}
