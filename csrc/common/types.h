/* The element types. Every kernel and table is made from these lists. */
#ifndef SO_COMMON_TYPES_H
#define SO_COMMON_TYPES_H

#include "common/half.h"
#include "common/index.h"

#define SO_SAME(value) (value)

/* X(enum suffix, name, stored type, accumulator type, conversion to that, conversion back) */
#define SO_FLOATS(X)                                                                               \
    X(FLOAT32, float32, float, float, SO_SAME, SO_SAME)                                            \
    X(FLOAT64, float64, double, double, SO_SAME, SO_SAME)                                          \
    X(FLOAT16, float16, uint16_t, float, so_from_float16, so_to_float16)                           \
    X(BFLOAT16, bfloat16, uint16_t, float, so_from_bfloat16, so_to_bfloat16)
#define SO_NUMBERS(X)                                                                              \
    SO_FLOATS(X)                                                                                   \
    X(INT32, int32, int32_t, int64_t, SO_SAME, SO_SAME)                                            \
    X(INT64, int64, int64_t, int64_t, SO_SAME, SO_SAME)

/* The types that a histogram's samples may have, in the same format. */
#define SO_SAMPLES(X)                                                                              \
    SO_NUMBERS(X)                                                                                  \
    X(INT8, int8, int8_t, int64_t, SO_SAME, SO_SAME)                                               \
    X(UINT8, uint8, uint8_t, int64_t, SO_SAME, SO_SAME)                                            \
    X(INT16, int16, int16_t, int64_t, SO_SAME, SO_SAME)

/* X(bytes), widest first: the sizes of the opaque dtypes, and of the words that rows are copied
 * in. */
#define SO_WIDTHS(X) X(16) X(8) X(4) X(2) X(1)

/* The dtype of each accumulator. */
#define SO_DTYPE_float SCATTEROPS_FLOAT32
#define SO_DTYPE_double SCATTEROPS_FLOAT64
#define SO_DTYPE_int64_t SCATTEROPS_INT64

/* The value of a scatterops_scalar as accumulator type A. */
#define SO_SCALAR(A, scalar)                                                                       \
    ((scalar).data                      ? *(const A *)(scalar).data                                \
     : SO_DTYPE_##A == SCATTEROPS_INT64 ? (A)(scalar).integer                                      \
                                        : (A)(scalar).real)

/* The bytes of one element, or 0 if `dtype` is not a valid scatterops_dtype. */
SO_INLINE int so_element_bytes(int32_t dtype) {
#define SO_NUMBER(NAME, name, T, ...)                                                              \
    if (dtype == SCATTEROPS_##NAME)                                                                \
        return (int)sizeof(T);
#define SO_OPAQUE(bytes)                                                                           \
    if (dtype == SCATTEROPS_BYTES##bytes)                                                          \
        return bytes;
    SO_SAMPLES(SO_NUMBER)
    SO_WIDTHS(SO_OPAQUE)
#undef SO_NUMBER
#undef SO_OPAQUE
    return 0;
}

SO_INLINE int64_t so_row_bytes(const scatterops_array *array) {
    return array->inner * so_element_bytes(array->dtype);
}

/* The element at an offset in an array of any float type. */
SO_INLINE double so_float_at(const scatterops_array *array, int64_t offset) {
#define SO_NUMBER(NAME, name, T, A, widen, ...)                                                    \
    if (array->dtype == SCATTEROPS_##NAME)                                                         \
        return widen(((const T *)array->data)[offset]);
    SO_FLOATS(SO_NUMBER)
#undef SO_NUMBER
    return 0;
}

/* A row, and a column, of an int32 or int64 array whose `outer` is 1. */

SO_INLINE so_ids so_row_of(const scatterops_array *array, int64_t row) {
    const bool is_int64 = array->dtype == SCATTEROPS_INT64;
    const so_ids ids = {(char *)array->data + row * array->row_stride * (is_int64 ? 8 : 4),
                        array->inner_stride, is_int64};
    return ids;
}

SO_INLINE so_ids so_first_column(const scatterops_array *array) {
    const so_ids ids = {array->data, array->row_stride, array->dtype == SCATTEROPS_INT64};
    return ids;
}

SO_INLINE bool so_is_dense(const scatterops_array *array) {
    return array->inner_stride == 1 && (array->rows == 1 || array->row_stride == array->inner) &&
           (array->outer == 1 || array->outer_stride == array->rows * array->inner);
}

/* The dtype in which `dtype` is scaled and reduced, or -1 if it can only be copied. */
SO_INLINE int32_t so_accumulator(int32_t dtype) {
#define SO_NUMBER(NAME, name, T, A, ...)                                                           \
    if (dtype == SCATTEROPS_##NAME)                                                                \
        return SO_DTYPE_##A;
    SO_NUMBERS(SO_NUMBER)
#undef SO_NUMBER
    return -1;
}

SO_INLINE bool so_is_float(int32_t dtype) {
    return so_accumulator(dtype) == SCATTEROPS_FLOAT32 ||
           so_accumulator(dtype) == SCATTEROPS_FLOAT64;
}

/* Whether a half type goes into float32, and the reverse. */

SO_INLINE bool so_widens(int32_t out, int32_t src) {
    return out != src && out == SCATTEROPS_FLOAT32 && so_accumulator(src) == SCATTEROPS_FLOAT32;
}

SO_INLINE bool so_narrows(int32_t out, int32_t src) {
    return so_widens(src, out); /* NOLINT(readability-suspicious-call-argument) */
}

/* An output has the dtype of its source, or is float32 for a source of a half type. */
SO_INLINE bool so_output_accepts(int32_t out, int32_t src) {
    return out == src || so_widens(out, src);
}

#endif
