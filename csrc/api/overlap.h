/* Whether strided layouts share memory. */
#ifndef SO_API_OVERLAP_H
#define SO_API_OVERLAP_H

#include "common/base.h"

/* The number of bytes that a layout spans: 0 if it is empty, and -1 if a size or stride is negative
 * or it is too large to exist. The overlap tests below need an extent of 0 or more. */
int64_t so_extent(const scatterops_layout *layout);

bool so_overlap(const scatterops_layout *a, const scatterops_layout *b);
bool so_overlaps_itself(const scatterops_layout *a);

#endif
