/* The argument checks that operations share. */
#ifndef SO_API_ARGUMENTS_H
#define SO_API_ARGUMENTS_H

#include "api/call.h"

/* The memory that a call's arguments cover. Each check below adds its argument, and refuses it if
 * it overlaps an earlier one and either is an output. */
typedef struct so_arguments {
    so_call *call;
    int count;
    struct so_region {
        const char *name;
        bool written;
        scatterops_array array;
        uintptr_t start, end; /* the addresses that it spans */
    } regions[32];
} so_arguments;

typedef enum so_access { SO_READ, SO_WRITE } so_access;

/* so_begin, for a call with arguments to check. */
scatterops_status so_begin_checks(so_arguments *arguments, so_call *call,
                                  const scatterops_context *context, const char *name);

/* Checks `given`, and copies it to `checked`. There, a dimension of size 1 has a standard stride,
 * and an empty array has null data. */
scatterops_status so_check_array(so_arguments *arguments, const char *name, so_access access,
                                 const scatterops_array *given, scatterops_array *checked);

/* Checks a 1 x rows x inner array of int32 or int64. A size of SO_ANY may be anything. */
enum { SO_ANY = -1 };
scatterops_status so_check_integers(so_arguments *arguments, const char *name, so_access access,
                                    const scatterops_array *given, int64_t rows, int64_t inner,
                                    scatterops_array *checked);

scatterops_status so_check_vector(so_arguments *arguments, const char *name, so_access access,
                                  void *data, int32_t dtype, int64_t length, int64_t stride);

scatterops_status so_check_shape(so_call *call, const char *name, const scatterops_array *array,
                                 int64_t outer, int64_t rows, int64_t inner);

/* Checks a count that is called `name`: from `least` to SCATTEROPS_MAX_LENGTH. */
scatterops_status so_check_count(so_call *call, const char *name, int64_t count, int64_t least);

/* Checks that an array has the dtype and the shape of `like`, but for its number of rows. */
scatterops_status so_check_matches(so_call *call, const char *name, const scatterops_array *array,
                                   const scatterops_array *like, int64_t rows);

/* so_check_array, and then so_check_matches. */
scatterops_status so_check_like(so_arguments *arguments, const char *name, so_access access,
                                const scatterops_array *given, const scatterops_array *like,
                                int64_t rows, scatterops_array *checked);

/* Checks an array that needs exactly the dtype and the shape of `wanted`. */
scatterops_status so_check_exactly(so_arguments *arguments, const char *name, so_access access,
                                   const scatterops_array *given, scatterops_array wanted,
                                   scatterops_array *checked);

static inline scatterops_array so_shaped(int32_t dtype, int64_t outer, int64_t rows,
                                         int64_t inner) {
    return (scatterops_array){.dtype = dtype, .outer = outer, .rows = rows, .inner = inner};
}

/* Checks an int64 array of the same shape as `like`. */
scatterops_status so_check_arg(so_arguments *arguments, so_access access,
                               const scatterops_array *given, const scatterops_array *like,
                               scatterops_array *checked);

/* Checks an index. As with SO_ACCEPT_STRUCT, `*given` may be set to a copy. */
scatterops_status so_check_index(so_arguments *arguments, const char *name, so_access access,
                                 const scatterops_index **given);

/* Checks a scale factor for an array of `dtype`. Null stands for 1. */
scatterops_status so_check_alpha(so_arguments *arguments, const scatterops_scalar *given,
                                 int32_t dtype, scatterops_scalar *checked);

/* Checks that the shapes and dtypes of `out` and `src` fit each other and the index. If `scatters`,
 * then `src` has a row for each entry and `out` for each group; otherwise it is the reverse. */
scatterops_status so_check_rows(so_call *call, const scatterops_array *out,
                                const scatterops_array *src, const scatterops_index *index,
                                bool scatters);

/* `length` int32 values as an array, in the form that so_check_array gives. */
static inline scatterops_array so_int32_vector(void *values, int64_t length) {
    return (scatterops_array){length ? values : NULL, SCATTEROPS_INT32, 1, length, 1, 0, 1, 1};
}

const char *so_dtype_name(int32_t dtype);

#endif
