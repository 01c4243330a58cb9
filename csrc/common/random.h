/* Random bits that need no state beyond a seed, so that any thread can draw those of any element.
 */
#ifndef SO_COMMON_RANDOM_H
#define SO_COMMON_RANDOM_H

#include "common/base.h"

/* The multiplications of SplitMix64. The upper half of the result is the better mixed. */
SO_INLINE uint64_t so_random_bits(int64_t seed, int64_t number) {
    uint64_t bits = ((uint64_t)seed + (uint64_t)number) * UINT64_C(0x9E3779B97F4A7C15);
    bits = (bits ^ bits >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    return (bits ^ bits >> 27) * UINT64_C(0x94D049BB133111EB);
}

#endif
