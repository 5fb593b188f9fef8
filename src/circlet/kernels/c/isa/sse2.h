/* Any x86-64. */
#define VECTOR_REGISTERS 16
#define X86(name) _mm_##name##_ps

#include "four_lanes.h"
#include "x86.h"

CIRCLET_INLINE vec v_fma(vec a, vec b, vec c) { return a * b + c; }
CIRCLET_INLINE vec v_fma_exact(vec a, vec b, vec c) { return fma_by_lane(a, b, c); }
CIRCLET_INLINE vmask v_less(vec a, vec b) { return a < b; }
CIRCLET_INLINE vmask v_equal(vec a, vec b) { return a == b; }
CIRCLET_INLINE uint32_t v_mask_bits(vmask mask) { return (uint32_t)X86(movemask)((vec)mask); }

CIRCLET_INLINE void v_transpose(vec *rows) {
    _MM_TRANSPOSE4_PS(rows[0], rows[1], rows[2], rows[3]);
}

CIRCLET_INLINE ivec v_load_bytes(const int8_t *from, int count) {
    int32_t word;
    if (count != LANES) return load_bytes_by_lane(from, count);
    memcpy(&word, from, sizeof word);
    const __m128i bytes = _mm_cvtsi32_si128(word), pairs = _mm_unpacklo_epi8(bytes, bytes);
    return (ivec)_mm_unpacklo_epi16(pairs, pairs) >> 24;
}

CIRCLET_INLINE ivec i_load_shorts(const uint16_t *from) {
    return (ivec)_mm_unpacklo_epi16(_mm_loadl_epi64((const __m128i *)from), _mm_setzero_si128());
}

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
