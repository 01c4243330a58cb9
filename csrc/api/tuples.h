/* From the caller's tuples to what kernels read. */
#ifndef SO_API_TUPLES_H
#define SO_API_TUPLES_H

#include "api/arguments.h"

/* Checks tuples. Also sets the length, size and dtype of the plain index that they stand for. */
scatterops_status so_check_tuples(so_arguments *arguments, const scatterops_tuples *given,
                                  so_tuples *checked, scatterops_index *index);

/* Computes the ids of that index, in workspace. */
scatterops_status so_ravel_into(so_call *call, const so_tuples *tuples, scatterops_index *index);

#endif
