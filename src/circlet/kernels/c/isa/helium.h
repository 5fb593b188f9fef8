/* Arm's M-profile vector extension, as on the Cortex-M55 and M85. It flushes denormals to zero. */
#if !defined(__ARM_FEATURE_MVE) || (__ARM_FEATURE_MVE & 3) != 3
#error "this code needs Helium with floats: compile it with -mcpu=cortex-m55 -mfloat-abi=hard"
#endif

#include <arm_mve.h>

#define LANES 4
#define VECTOR_REGISTERS 8
#define HELIUM

#include "vector.h"

#define FLOATS(value) ((float32x4_t)(value))
#define WORDS(value) ((int32x4_t)(value))

/* A bit for each byte of a vector. */
typedef mve_pred16_t vmask;

CIRCLET_INLINE vec v_splat(float value) { return (vec)vdupq_n_f32(value); }
CIRCLET_INLINE vec v_add(vec a, vec b) { return (vec)vaddq_f32(FLOATS(a), FLOATS(b)); }
CIRCLET_INLINE vec v_sub(vec a, vec b) { return (vec)vsubq_f32(FLOATS(a), FLOATS(b)); }
CIRCLET_INLINE vec v_mul(vec a, vec b) { return (vec)vmulq_f32(FLOATS(a), FLOATS(b)); }

CIRCLET_INLINE vec v_fma(vec a, vec b, vec c) {
    return (vec)vfmaq_f32(FLOATS(c), FLOATS(a), FLOATS(b));
}

CIRCLET_INLINE vec v_fma_exact(vec a, vec b, vec c) { return v_fma(a, b, c); }

CIRCLET_INLINE vec v_sqrt(vec a) {
    vec roots = {sqrtf(a[0]), sqrtf(a[1]), sqrtf(a[2]), sqrtf(a[3])};
    return roots;
}

/* Helium's own "less than" is true of a NaN, and its "greater than" is not. */
CIRCLET_INLINE vmask v_less(vec a, vec b) { return vcmpgtq_f32(FLOATS(b), FLOATS(a)); }
CIRCLET_INLINE vmask v_equal(vec a, vec b) { return vcmpeqq_f32(FLOATS(a), FLOATS(b)); }
CIRCLET_INLINE vmask v_both(vmask a, vmask b) { return a & b; }
CIRCLET_INLINE vmask v_first_lanes(int count) { return vctp32q((uint32_t)count); }

CIRCLET_INLINE vec v_select(vmask mask, vec yes, vec no) {
    return (vec)vpselq_f32(FLOATS(yes), FLOATS(no), mask);
}

CIRCLET_INLINE vec v_max(vec a, vec b) { return v_select(v_less(b, a), a, b); }
CIRCLET_INLINE vec v_min(vec a, vec b) { return v_select(v_less(a, b), a, b); }
CIRCLET_INLINE float v_sum_lanes(vec a) { return (a[0] + a[2]) + (a[1] + a[3]); }

CIRCLET_INLINE vec v_load_part(const float *from, int count) {
    return (vec)vldrwq_z_f32(from, v_first_lanes(count));
}

CIRCLET_INLINE void v_store_part(float *to, vec value, int count) {
    vstrwq_p_f32(to, FLOATS(value), v_first_lanes(count));
}

/* Helium shuffles only on the way to memory, or from it. */
CIRCLET_INLINE void v_transpose(vec *rows) {
    float square[LANES * LANES];
    UNROLL for (int i = 0; i < LANES; i++)
        v_store(square + i * LANES, rows[i]);
    UNROLL for (int i = 0; i < LANES; i++)
        rows[i] = (vec)vldrwq_gather_shifted_offset_f32(square + i, vidupq_n_u32(0, LANES));
}

CIRCLET_INLINE uint32_t v_mask_bits(vmask mask) {
    const uvec lane_bits = {1, 2, 4, 8};
    return vaddvq_p_u32((uint32x4_t)lane_bits, mask);
}

CIRCLET_INLINE vmask v_bits_mask(uint32_t bits) {
    const uvec lane_bits = {1, 2, 4, 8};
    return vcmphiq_n_u32((uint32x4_t)(lane_bits & bits), 0); /* "not equal" crashes GCC 12 at -Og */
}

CIRCLET_INLINE ivec v_load_bytes(const int8_t *from, int count) {
    return (ivec)(count == LANES ? vldrbq_s32(from) : vldrbq_z_s32(from, v_first_lanes(count)));
}

CIRCLET_INLINE void v_store_bytes(int8_t *to, ivec value, int count) {
    if (count == LANES) {
        vstrbq_s32(to, WORDS(value));
    } else {
        vstrbq_p_s32(to, WORDS(value), v_first_lanes(count));
    }
}

CIRCLET_INLINE ivec i_load(const int32_t *from, int count) {
    return (ivec)(count == LANES ? vldrwq_s32(from) : vldrwq_z_s32(from, v_first_lanes(count)));
}

CIRCLET_INLINE ivec i_load_shorts(const uint16_t *from) { return (ivec)vldrhq_u32(from); }
CIRCLET_INLINE ivec i_max(ivec a, ivec b) { return (ivec)vmaxq_s32(WORDS(a), WORDS(b)); }
CIRCLET_INLINE ivec i_min(ivec a, ivec b) { return (ivec)vminq_s32(WORDS(a), WORDS(b)); }
CIRCLET_INLINE int32_t i_sum_lanes(ivec a) { return vaddvq_s32(WORDS(a)); }

CIRCLET_INLINE ivec i_multiply_high(ivec a, ivec b) {
    return (ivec)vqrdmulhq_s32(WORDS(a), WORDS(b));
}

CIRCLET_INLINE ivec i_widen_bytes(const int8_t *from, int count) {
    return (ivec)vldrbq_z_s16(from, vctp16q((uint32_t)count));
}

CIRCLET_INLINE ivec i_dot(ivec sum, ivec a, ivec b) {
    const ivec even = (ivec)vmullbq_int_s16((int16x8_t)a, (int16x8_t)b);
    return i_add(i_add(sum, even), (ivec)vmulltq_int_s16((int16x8_t)a, (int16x8_t)b));
}
