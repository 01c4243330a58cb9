/* Whether strided layouts share memory. */
#ifndef SO_API_OVERLAP_H
#define SO_API_OVERLAP_H

#include "common/base.h"

/* The bytes from a layout's first to past its last: 0 if it is empty, and -1 if a size or a stride
 * is negative or it is too large to exist. The tests below take only layouts that passed this. */
int64_t so_extent(const scatterops_layout *layout);

bool so_overlap(const scatterops_layout *a, const scatterops_layout *b);
bool so_overlaps_itself(const scatterops_layout *a);

#endif
