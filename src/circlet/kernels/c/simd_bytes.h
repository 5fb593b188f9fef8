/* Between vectors and narrower values: bytes, and one bit per lane. */
#ifndef CIRCLET_SIMD_BYTES_H
#define CIRCLET_SIMD_BYTES_H

#include "simd.h"

#if LANES == 1
typedef int32_t ivec;

CIRCLET_INLINE vec v_to_floats(ivec a) { return (float)a; }
CIRCLET_INLINE ivec v_to_integers(vec a) { return (ivec)a; }
CIRCLET_INLINE uint32_t v_mask_bits(vmask mask) { return (uint32_t)mask; }
CIRCLET_INLINE vmask v_bits_mask(uint32_t bits) { return bits & 1; }

CIRCLET_INLINE ivec v_load_bytes(const int8_t *from, int count) { return count ? *from : 0; }

CIRCLET_INLINE void v_store_bytes(int8_t *to, ivec value, int count) {
    if (count) *to = (int8_t)value;
}

#else
CIRCLET_INLINE vec v_to_floats(ivec a) { return __builtin_convertvector(a, vec); }
CIRCLET_INLINE ivec v_to_integers(vec a) { return __builtin_convertvector(a, ivec); }

#if LANES == 16
CIRCLET_INLINE uint32_t v_mask_bits(vmask mask) { return mask; }
CIRCLET_INLINE vmask v_bits_mask(uint32_t bits) { return (vmask)bits; }

CIRCLET_INLINE ivec v_load_bytes(const int8_t *from, int count) {
    return (ivec)_mm512_cvtepi8_epi32(count == LANES
                                          ? _mm_loadu_si128((const __m128i *)from)
                                          : _mm_maskz_loadu_epi8(v_first_lanes(count), from));
}

CIRCLET_INLINE void v_store_bytes(int8_t *to, ivec value, int count) {
    const __m128i bytes = _mm512_cvtepi32_epi8((__m512i)value);
    if (count == LANES) {
        _mm_storeu_si128((__m128i *)to, bytes);
    } else {
        _mm_mask_storeu_epi8(to, v_first_lanes(count), bytes);
    }
}

#else
CIRCLET_INLINE ivec v_lane_bits(void) {
    ivec bits = {0};
    UNROLL for (int i = 0; i < LANES; i++)
        bits[i] = 1 << i;
    return bits;
}

CIRCLET_INLINE vmask v_bits_mask(uint32_t bits) { return (v_lane_bits() & (int32_t)bits) != 0; }

CIRCLET_INLINE uint32_t v_mask_bits(vmask mask) {
#ifdef X86
    return (uint32_t)X86(movemask)((vec)mask);
#else
    const ivec bits = mask & v_lane_bits();
    return (uint32_t)(bits[0] | bits[1] | bits[2] | bits[3]);
#endif
}

CIRCLET_INLINE ivec v_load_bytes(const int8_t *from, int count) {
    ivec value = {0};
#if LANES == 8
    if (count == LANES) return (ivec)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from));
#endif
    UNROLL for (int i = 0; i < LANES; i++)
        value[i] = i < count ? from[i] : 0;
    return value;
}

/* The values must fit a byte. */
CIRCLET_INLINE void v_store_bytes(int8_t *to, ivec value, int count) {
#if LANES == 8
    if (count == LANES) {
        const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)value),
                                               _mm256_extracti128_si256((__m256i)value, 1));
        _mm_storel_epi64((__m128i *)to, _mm_packs_epi16(halves, halves));
        return;
    }
#endif
    UNROLL for (int i = 0; i < LANES; i++) {
        if (i < count) to[i] = (int8_t)value[i];
    }
}
#endif
#endif

#endif
