/* float16 and bfloat16, held as their bits, to and from float. Rounds to nearest, ties to even. */
#ifndef SO_COMMON_HALF_H
#define SO_COMMON_HALF_H

#include <string.h>

#include "common/base.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>

SO_INLINE float so_from_float16(uint16_t bits) {
    return __half2float(__half_raw{bits});
}

SO_INLINE uint16_t so_to_float16(float value) {
    return __half_raw(__float2half_rn(value)).x;
}

SO_INLINE float so_from_bfloat16(uint16_t bits) {
    return __bfloat162float(__nv_bfloat16_raw{bits});
}

SO_INLINE uint16_t so_to_bfloat16(float value) {
    return __nv_bfloat16_raw(__float2bfloat16_rn(value)).x;
}

#else

SO_INLINE float so_float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

SO_INLINE uint32_t so_bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Drops the low `count` bits, rounding. A carry out of the mantissa raises the exponent. */
SO_INLINE uint32_t so_round_off(uint32_t bits, uint32_t count) {
    return (bits + (1U << (count - 1)) - 1 + ((bits >> count) & 1)) >> count;
}

/* The difference between the exponent biases of float and float16, in a float's exponent field. */
#define SO_REBIAS ((127U - 15U) << 23)

/* A branch is faster in scalar code, but stops a loop from vectorising. Files whose loops should
 * vectorise define SO_VECTOR_LOOPS, and get a bit mask instead. */
SO_INLINE uint32_t so_select(bool usually, uint32_t then, uint32_t otherwise) {
#ifdef SO_VECTOR_LOOPS
    const uint32_t mask = -(uint32_t)usually;
    return (then & mask) | (otherwise & ~mask);
#else
    return __builtin_expect(usually, 1) ? then : otherwise;
#endif
}

SO_INLINE float so_from_float16(uint16_t bits) {
    const uint32_t sign = (uint32_t)(bits & 0x8000U) << 16;
    const int32_t magnitude = bits & 0x7fff;
    const uint32_t subnormal = so_bits_of((float)magnitude * 0x1p-24F);
    const uint32_t rebias = magnitude >= 0x7c00 ? 2 * SO_REBIAS : SO_REBIAS; /* inf and NaN */
    const uint32_t normal = ((uint32_t)magnitude << 13) + rebias;
    return so_float_of(sign | so_select(magnitude >= 0x0400, normal, subnormal));
}

SO_INLINE uint16_t so_to_float16(float value) {
    const uint32_t sign = (so_bits_of(value) >> 16) & 0x8000U;
    const uint32_t magnitude = so_bits_of(value) & 0x7fffffffU;
    /* Floats next to 0.5 are 2^-24 apart, as subnormals are. */
    const uint32_t subnormal = so_bits_of(so_float_of(magnitude) + 0.5F) - so_bits_of(0.5F);
    const uint32_t normal = so_round_off(magnitude - SO_REBIAS, 13);
    const uint32_t finite = so_select(magnitude >= so_bits_of(0x1p-14F), normal, subnormal);
    const uint32_t beyond = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
    return (uint16_t)(sign | so_select(magnitude < so_bits_of(0x1p16F), finite, beyond));
}

SO_INLINE float so_from_bfloat16(uint16_t bits) {
    return so_float_of((uint32_t)bits << 16);
}

SO_INLINE uint16_t so_to_bfloat16(float value) {
    return (uint16_t)(value != value ? 0x7fc0U : so_round_off(so_bits_of(value), 16));
}

#endif
#endif
