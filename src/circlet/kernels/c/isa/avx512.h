/* x86-64 with AVX-512. */
#define LANES 16
#define VECTOR_REGISTERS 32
#define X86(name) _mm512_##name##_ps
#define X86_INTEGER(name, a, b) (ivec) _mm512_##name((__m512i)(a), (__m512i)(b))

#include <float.h>

#include "vector.h"
#include "x86.h"

typedef __mmask16 vmask;

CIRCLET_INLINE vmask v_less(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
CIRCLET_INLINE vmask v_equal(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ); }
CIRCLET_INLINE vmask v_both(vmask a, vmask b) { return _kand_mask16(a, b); }
CIRCLET_INLINE vmask v_first_lanes(int count) { return (vmask)((1u << count) - 1); }
CIRCLET_INLINE float v_sum_lanes(vec a) { return _mm512_reduce_add_ps(a); }
CIRCLET_INLINE float v_max_lanes(vec a) { return _mm512_reduce_max_ps(a); }

CIRCLET_INLINE vec v_select(vmask mask, vec yes, vec no) {
    return _mm512_mask_blend_ps(mask, no, yes);
}

CIRCLET_INLINE vec v_load_part(const float *from, int count) {
    return _mm512_maskz_loadu_ps(v_first_lanes(count), from);
}

CIRCLET_INLINE ivec i_load_part(const int32_t *from, int count) {
    return (ivec)_mm512_maskz_loadu_epi32(v_first_lanes(count), from);
}

CIRCLET_INLINE void v_store_part(float *to, vec value, int count) {
    _mm512_mask_storeu_ps(to, v_first_lanes(count), value);
}

/* For a >= 0. The divider takes 19 cycles for a root, so a kernel that also divides waits for it. A
 * 14-bit estimate and one step of Newton's method are off by under one in the last place. */
#define HAS_QUICK_SQRT
CIRCLET_INLINE vec v_sqrt_beside_division(vec a) {
    a = v_min(v_splat(FLT_MAX), a);
    const vec inverse = _mm512_rsqrt14_ps(v_max(v_splat(FLT_MIN), a)), root = a * inverse;
    return _mm512_fmadd_ps(_mm512_fnmadd_ps(root, inverse, v_splat(1.0f)), root * 0.5f, root);
}

/* Four perfect shuffles of sixteen rows make a transpose. */
CIRCLET_INLINE void v_transpose(vec *rows) {
    const ivec low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    const ivec high = low + 8;
    UNROLL for (int round = 0; round < 4; round++) {
        vec mixed[16];
        UNROLL for (int i = 0; i < 8; i++) {
            mixed[2 * i] = _mm512_permutex2var_ps(rows[i], (__m512i)low, rows[i + 8]);
            mixed[2 * i + 1] = _mm512_permutex2var_ps(rows[i], (__m512i)high, rows[i + 8]);
        }
        UNROLL for (int i = 0; i < 16; i++)
            rows[i] = mixed[i];
    }
}

CIRCLET_INLINE uint32_t v_mask_bits(vmask mask) { return mask; }
CIRCLET_INLINE vmask v_bits_mask(uint32_t bits) { return (vmask)bits; }

CIRCLET_INLINE ivec v_load_bytes(const int8_t *from, int count) {
    return (ivec)_mm512_cvtepi8_epi32(count == LANES
                                          ? _mm_loadu_si128((const __m128i *)from)
                                          : _mm_maskz_loadu_epi8(v_first_lanes(count), from));
}

CIRCLET_INLINE ivec i_load_shorts(const uint16_t *from) {
    return (ivec)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from));
}

#define LOADS_FLOAT16
CIRCLET_INLINE vec v_load_float16(const uint16_t *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
}

CIRCLET_INLINE void v_store_bytes(int8_t *to, ivec value, int count) {
    const __m128i bytes = _mm512_cvtepi32_epi8((__m512i)value);
    if (count == LANES) {
        _mm_storeu_si128((__m128i *)to, bytes);
    } else {
        _mm_mask_storeu_epi8(to, v_first_lanes(count), bytes);
    }
}

CIRCLET_INLINE int32_t i_sum_lanes(ivec a) { return _mm512_reduce_add_epi32((__m512i)a); }

CIRCLET_INLINE ivec i_widen_bytes(const int8_t *from, int count) {
    const __mmask32 first = (__mmask32)((1ull << count) - 1);
    return (ivec)_mm512_cvtepi8_epi16(_mm256_maskz_loadu_epi8(first, from));
}

#include "avx.h"
