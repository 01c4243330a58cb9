/* Division by a number that a whole kernel shares, as a multiplication and a shift. A GPU has no
 * instruction for integer division, so a plain one takes about twenty instructions. */
#ifndef SO_COMMON_DIVIDER_H
#define SO_COMMON_DIVIDER_H

#include "common/base.h"

typedef struct so_divider {
    uint32_t divisor, multiplier;
    int shift;
} so_divider;

typedef struct so_division {
    uint32_t quotient, remainder;
} so_division;

/* For a divisor from 1 to 2^31 - 1. */
static inline so_divider so_divider_of(int64_t divisor) {
    int shift = 0;
    while (INT64_C(1) << shift < divisor)
        ++shift;
    const so_divider divider = {(uint32_t)divisor,
                                (uint32_t)so_ceil_div(INT64_C(1) << (31 + shift), divisor), shift};
    return divider;
}

/* Exact for a dividend under 2^31. */
SO_INLINE so_division so_divide(uint32_t dividend, so_divider by) {
    const uint32_t quotient =
        (uint32_t)((uint64_t)(dividend << 1) * by.multiplier >> 32) >> by.shift;
    const so_division division = {quotient, dividend - quotient * by.divisor};
    return division;
}

#endif
