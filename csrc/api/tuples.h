/* From the caller's tuples to what kernels read. */
#ifndef SO_API_TUPLES_H
#define SO_API_TUPLES_H

#include "api/arguments.h"

/* Also gives the length and the size of the plain index that the tuples stand for, and its dtype.
 */
scatterops_status so_check_tuples(so_arguments *arguments, const scatterops_tuples *given,
                                  so_tuples *clean, scatterops_index *index);

/* Gives that index its ids, in workspace. */
scatterops_status so_ravel_into(so_call *call, const so_tuples *tuples, scatterops_index *index);

#endif
