/* simd.h on x86-64: AVX-512, AVX2 with FMA, or the SSE2 baseline. */
#include <immintrin.h>

/* Exported C names its width, since its tables were laid out for that one. */
#if defined(CIRCLET_LANES) ? CIRCLET_LANES == 16 : defined(__AVX512F__)
#define LANES 16
#define VECTOR_REGISTERS 32
#define X86(name) _mm512_##name##_ps
#elif defined(CIRCLET_LANES) ? CIRCLET_LANES == 8 : defined(__AVX2__)
#define LANES 8
#define VECTOR_REGISTERS 16
#define X86(name) _mm256_##name##_ps
#else
#define LANES 4
#define VECTOR_REGISTERS 16
#define X86(name) _mm_##name##_ps
#endif

#include "simd_vector.h"

CIRCLET_INLINE vec v_splat(float value) { return X86(set1)(value); }
CIRCLET_INLINE vec v_add(vec a, vec b) { return a + b; }
CIRCLET_INLINE vec v_sub(vec a, vec b) { return a - b; }
CIRCLET_INLINE vec v_mul(vec a, vec b) { return a * b; }
CIRCLET_INLINE vec v_max(vec a, vec b) { return X86(max)(a, b); }
CIRCLET_INLINE vec v_min(vec a, vec b) { return X86(min)(a, b); }
CIRCLET_INLINE vec v_sqrt(vec a) { return X86(sqrt)(a); }

#if LANES == 4
CIRCLET_INLINE vec v_fma(vec a, vec b, vec c) { return a * b + c; }
#else
CIRCLET_INLINE vec v_fma(vec a, vec b, vec c) { return X86(fmadd)(a, b, c); }
#endif

#if LANES < 16
CIRCLET_INLINE vmask v_less(vec a, vec b) { return a < b; }
CIRCLET_INLINE vmask v_equal(vec a, vec b) { return a == b; }
#endif

#if LANES == 16
typedef __mmask16 vmask;

CIRCLET_INLINE vmask v_less(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
CIRCLET_INLINE vmask v_equal(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ); }
CIRCLET_INLINE vmask v_both(vmask a, vmask b) { return _kand_mask16(a, b); }
CIRCLET_INLINE vmask v_first_lanes(int count) { return (vmask)((1u << count) - 1); }
CIRCLET_INLINE float v_sum_lanes(vec a) { return _mm512_reduce_add_ps(a); }

CIRCLET_INLINE vec v_select(vmask mask, vec yes, vec no) {
    return _mm512_mask_blend_ps(mask, no, yes);
}

CIRCLET_INLINE vec v_load_part(const float *from, int count) {
    return _mm512_maskz_loadu_ps(v_first_lanes(count), from);
}

CIRCLET_INLINE void v_store_part(float *to, vec value, int count) {
    _mm512_mask_storeu_ps(to, v_first_lanes(count), value);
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

#elif LANES == 8
CIRCLET_INLINE vec v_load_part(const float *from, int count) {
    return _mm256_maskload_ps(from, (__m256i)v_first_lanes(count));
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

#else
CIRCLET_INLINE void v_transpose(vec *rows) {
    _MM_TRANSPOSE4_PS(rows[0], rows[1], rows[2], rows[3]);
}
#endif
