/* The arguments that several operations take: rows, indices and options. */
#ifndef ARGUMENTS_H
#define ARGUMENTS_H

#include "inputs.h"

enum { FLOAT32 = SCATTEROPS_FLOAT32, INT32 = SCATTEROPS_INT32, INT64 = SCATTEROPS_INT64 };

/* A struct that starts with its size, and lasts as long as the input does. Now and then it claims
 * to lack its last field, as that of an earlier release may. */
#define NEW(type, name)                                                                            \
    type *const name = scratch(sizeof(type));                                                      \
    (name)->struct_size = (size_t)mostly((int64_t)sizeof(type) - (pick(64) == 63 ? 8 : 0))

/* What most operations draw first. */
typedef struct shape {
    int64_t length, size, outer, inner;
    int32_t dtype;
} shape;

int64_t plus_one(int64_t count);
int64_t times(int64_t a, int64_t b);
scatterops_array *rows_of(shape of, int64_t rows);
scatterops_array *integers(int64_t rows, int64_t inner, int64_t bound);
scatterops_array *offsets_for(int64_t size, int64_t length);
scatterops_index *plain_index(shape of, bool sorted);
scatterops_index *buffers(shape of, bool with_ids, bool with_order);
scatterops_index *any_index(shape of);
scatterops_scalar *any_alpha(int32_t dtype);
scatterops_scatter_options *any_options(shape of);
scatterops_array *output(shape of, int64_t rows);

/* The operations along edges. */
void messages(shape of);
void messages_by_feature(shape of);
void attention(shape of);

void neighbors(shape of);
void farthest(shape of);

void bags(shape of);
void optimizers(shape of);

#endif
