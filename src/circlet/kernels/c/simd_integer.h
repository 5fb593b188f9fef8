/* Integer arithmetic for the int8 kernels. Sums wrap, as they do in LiteRT.
 *
 * Products are formed from int16 values, two to a lane; with one lane, one at a time. */
#ifndef CIRCLET_SIMD_INTEGER_H
#define CIRCLET_SIMD_INTEGER_H

#include "simd_bytes.h"

#if LANES == 1
#define HALVES 1

CIRCLET_INLINE ivec i_splat(int32_t value) { return value; }
CIRCLET_INLINE ivec i_add(ivec a, ivec b) { return (ivec)((uint32_t)a + (uint32_t)b); }
CIRCLET_INLINE ivec i_shift_left(ivec a, ivec bits) { return (ivec)((uint32_t)a << bits); }
CIRCLET_INLINE ivec i_less(ivec a, ivec b) { return -(a < b); }
CIRCLET_INLINE ivec i_max(ivec a, ivec b) { return a > b ? a : b; }
CIRCLET_INLINE ivec i_min(ivec a, ivec b) { return a < b ? a : b; }
CIRCLET_INLINE ivec i_load(const int32_t *from, int count) { return count ? *from : 0; }
CIRCLET_INLINE void i_store(int32_t *to, ivec value) { *to = value; }
CIRCLET_INLINE int32_t i_sum_lanes(ivec a) { return a; }
CIRCLET_INLINE ivec i_low_half(ivec a) { return a; }
CIRCLET_INLINE ivec i_load_halves(const int16_t *from) { return *from; }
CIRCLET_INLINE ivec i_widen_bytes(const int8_t *from, int count) { return count ? *from : 0; }
CIRCLET_INLINE ivec i_dot(ivec sum, ivec a, ivec b) { return i_add(sum, a * b); }

CIRCLET_INLINE ivec i_multiply_high(ivec a, ivec b) {
    return (ivec)(((int64_t)a * b + (1 << 30)) >> 31);
}

#else
#define HALVES (2 * LANES)

typedef int16_t hvec __attribute__((vector_size(4 * LANES)));
typedef int8_t bvec __attribute__((vector_size(2 * LANES)));

CIRCLET_INLINE ivec i_splat(int32_t value) { return (ivec){0} + value; }
CIRCLET_INLINE ivec i_add(ivec a, ivec b) { return (ivec)((uvec)a + (uvec)b); }
CIRCLET_INLINE ivec i_shift_left(ivec a, ivec bits) { return (ivec)((uvec)a << (uvec)bits); }
CIRCLET_INLINE ivec i_less(ivec a, ivec b) { return a < b; }
CIRCLET_INLINE void i_store(int32_t *to, ivec value) { memcpy(to, &value, sizeof value); }

/* A small value as the pair (value, 0), so that i_dot multiplies whole lanes by it. */
CIRCLET_INLINE ivec i_low_half(ivec a) { return a & 0xffff; }

CIRCLET_INLINE ivec i_load(const int32_t *from, int count) {
    ivec value = {0};
#if LANES >= 8
    if (count < LANES) return (ivec)v_load_part((const float *)from, count);
#endif
    memcpy(&value, from, (size_t)count * sizeof *from);
    return value;
}

CIRCLET_INLINE ivec i_load_halves(const int16_t *from) {
    ivec value;
    memcpy(&value, from, sizeof value);
    return value;
}

CIRCLET_INLINE int32_t i_sum_lanes(ivec a) {
#if LANES == 16
    return _mm512_reduce_add_epi32((__m512i)a);
#else
    uint32_t sum = 0;
    UNROLL for (int i = 0; i < LANES; i++)
        sum += (uint32_t)a[i];
    return (int32_t)sum;
#endif
}

/* Up to HALVES bytes as int16 values; the rest are 0. */
CIRCLET_INLINE ivec i_widen_bytes(const int8_t *from, int count) {
#if LANES == 16
    const __mmask32 first = (__mmask32)((1ull << count) - 1);
    return (ivec)_mm512_cvtepi8_epi16(_mm256_maskz_loadu_epi8(first, from));
#else
    bvec bytes = {0};
    if (count == HALVES) {
        memcpy(&bytes, from, sizeof bytes);
    } else {
        for (int i = 0; i < count; i++) bytes[i] = from[i];
    }
#if LANES == 8
    return (ivec)_mm256_cvtepi8_epi16((__m128i)bytes);
#else
    return (ivec) __builtin_convertvector(bytes, hvec);
#endif
#endif
}

#if LANES >= 8
#if LANES == 16
#define WIDE(name, a, b) (ivec) _mm512_##name((__m512i)(a), (__m512i)(b))
#else
#define WIDE(name, a, b) (ivec) _mm256_##name((__m256i)(a), (__m256i)(b))
#endif
typedef uint64_t lvec __attribute__((vector_size(4 * LANES)));

CIRCLET_INLINE ivec i_max(ivec a, ivec b) { return WIDE(max_epi32, a, b); }
CIRCLET_INLINE ivec i_min(ivec a, ivec b) { return WIDE(min_epi32, a, b); }
CIRCLET_INLINE ivec i_dot(ivec sum, ivec a, ivec b) { return i_add(sum, WIDE(madd_epi16, a, b)); }

/* (a * b + 2^30) >> 31, in 64 bits. */
CIRCLET_INLINE ivec i_multiply_high(ivec a, ivec b) {
    const lvec even = (lvec)WIDE(mul_epi32, a, b) + (1 << 30);
    const lvec odd = (lvec)WIDE(mul_epi32, (lvec)a >> 32, (lvec)b >> 32) + (1 << 30);
    return (ivec)((even >> 31 & 0xffffffffu) | (odd << 1 & ~(uint64_t)0xffffffffu));
}

#elif defined(X86)
CIRCLET_INLINE ivec i_max(ivec a, ivec b) { return (ivec)v_select(a < b, (vec)b, (vec)a); }
CIRCLET_INLINE ivec i_min(ivec a, ivec b) { return (ivec)v_select(a < b, (vec)a, (vec)b); }

CIRCLET_INLINE ivec i_dot(ivec sum, ivec a, ivec b) {
    return i_add(sum, (ivec)_mm_madd_epi16((__m128i)a, (__m128i)b));
}

CIRCLET_INLINE ivec i_multiply_high(ivec a, ivec b) {
    UNROLL for (int i = 0; i < LANES; i++)
        a[i] = (int32_t)(((int64_t)a[i] * b[i] + (1 << 30)) >> 31);
    return a;
}

#else
CIRCLET_INLINE ivec i_max(ivec a, ivec b) { return (ivec)vmaxq_s32((int32x4_t)a, (int32x4_t)b); }
CIRCLET_INLINE ivec i_min(ivec a, ivec b) { return (ivec)vminq_s32((int32x4_t)a, (int32x4_t)b); }

CIRCLET_INLINE ivec i_dot(ivec sum, ivec a, ivec b) {
    const int32x4_t low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    const int32x4_t high = vmull_s16(vget_high_s16((int16x8_t)a), vget_high_s16((int16x8_t)b));
#ifdef __aarch64__
    return i_add(sum, (ivec)vpaddq_s32(low, high));
#else
    return i_add(sum, (ivec)vcombine_s32(vpadd_s32(vget_low_s32(low), vget_high_s32(low)),
                                         vpadd_s32(vget_low_s32(high), vget_high_s32(high))));
#endif
}

CIRCLET_INLINE ivec i_multiply_high(ivec a, ivec b) {
    return (ivec)vqrdmulhq_s32((int32x4_t)a, (int32x4_t)b);
}
#endif
#endif

#endif
