/* x86-64 with AVX2 and FMA. */
#define LANES 8
#define VECTOR_REGISTERS 16
#define X86(name) _mm256_##name##_ps
#define X86_INTEGER(name, a, b) (ivec) _mm256_##name((__m256i)(a), (__m256i)(b))

#include "unmasked.h"
#include "x86.h"

CIRCLET_INLINE vmask v_less(vec a, vec b) { return a < b; }
CIRCLET_INLINE vmask v_equal(vec a, vec b) { return a == b; }
CIRCLET_INLINE uint32_t v_mask_bits(vmask mask) { return (uint32_t)X86(movemask)((vec)mask); }

CIRCLET_INLINE vec v_load_part(const float *from, int count) {
    return _mm256_maskload_ps(from, (__m256i)v_first_lanes(count));
}

CIRCLET_INLINE ivec i_load_part(const int32_t *from, int count) {
    return (ivec)_mm256_maskload_epi32(from, (__m256i)v_first_lanes(count));
}

/* In pieces, because a masked store is very slow on AMD cores. */
CIRCLET_INLINE void v_store_part(float *to, vec value, int count) {
    __m128 rest = _mm256_castps256_ps128(value);
    if (count & 4) {
        _mm_storeu_ps(to, rest);
        rest = _mm256_extractf128_ps(value, 1);
        to += 4;
    }
    if (count & 2) {
        memcpy(to, &rest, 2 * sizeof(float));
        rest = _mm_movehl_ps(rest, rest);
        to += 2;
    }
    if (count & 1) _mm_store_ss(to, rest);
}

CIRCLET_INLINE float v_sum_lanes(vec a) {
    __m128 half = _mm256_castps256_ps128(a) + _mm256_extractf128_ps(a, 1);
    return (half[0] + half[2]) + (half[1] + half[3]);
}

CIRCLET_INLINE float v_max_lanes(vec a) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps(a, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return half[0] > half[1] ? half[0] : half[1];
}

CIRCLET_INLINE void v_transpose(vec *rows) {
    vec pairs[8], quads[8];
    UNROLL for (int i = 0; i < 8; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    }
    UNROLL for (int i = 0; i < 8; i += 4) {
        quads[i] = _mm256_shuffle_ps(pairs[i], pairs[i + 2], 0x44);
        quads[i + 1] = _mm256_shuffle_ps(pairs[i], pairs[i + 2], 0xee);
        quads[i + 2] = _mm256_shuffle_ps(pairs[i + 1], pairs[i + 3], 0x44);
        quads[i + 3] = _mm256_shuffle_ps(pairs[i + 1], pairs[i + 3], 0xee);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
}

CIRCLET_INLINE ivec v_load_bytes(const int8_t *from, int count) {
    if (count == LANES) return (ivec)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from));
    return load_bytes_by_lane(from, count);
}

CIRCLET_INLINE ivec i_load_shorts(const uint16_t *from) {
    return (ivec)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from));
}

/* Every CPU with AVX2 and FMA has F16C, but not every compiler can ask a CPU about it. */
#define LOADS_FLOAT16
CIRCLET_INLINE vec v_load_float16(const uint16_t *from) {
    vec value;
    __asm__("vcvtph2ps %1, %0" : "=x"(value) : "x"(_mm_loadu_si128((const __m128i *)from)));
    return value;
}

CIRCLET_INLINE void v_store_bytes(int8_t *to, ivec value, int count) {
    if (count == LANES) {
        const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)value),
                                               _mm256_extracti128_si256((__m256i)value, 1));
        _mm_storel_epi64((__m128i *)to, _mm_packs_epi16(halves, halves));
        return;
    }
    store_bytes_by_lane(to, value, count);
}

CIRCLET_INLINE ivec i_widen_bytes(const int8_t *from, int count) {
    return (ivec)_mm256_cvtepi8_epi16((__m128i)load_byte_pairs(from, count));
}

#include "avx.h"
