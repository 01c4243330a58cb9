/* Small helpers that compile as C11 and as CUDA. */
#ifndef SO_COMMON_BASE_H
#define SO_COMMON_BASE_H

#include <stdbool.h>
#include <stdint.h>

#include "scatterops.h"

#ifdef __CUDACC__
#define SO_INLINE static __host__ __device__ __forceinline__
#else
#define SO_INLINE static inline
#endif

/* Returns from the calling function if the status is an error. */
#define SO_TRY(expression)                                                                         \
    do {                                                                                           \
        const scatterops_status so_status = (expression);                                          \
        if (so_status != SCATTEROPS_OK)                                                            \
            return so_status;                                                                      \
    } while (0)

#define SO_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

SO_INLINE int64_t so_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

SO_INLINE int64_t so_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

SO_INLINE int64_t so_ceil_div(int64_t a, int64_t b) {
    return a / b + (a % b > 0);
}

SO_INLINE int64_t so_gcd(int64_t a, int64_t b) {
    while (b) {
        const int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

#endif
