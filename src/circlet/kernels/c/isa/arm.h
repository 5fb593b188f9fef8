/* What 64-bit and 32-bit NEON share. */
#ifndef __ARM_NEON
#error "this code was exported for another processor"
#endif

#include <arm_neon.h>

#include "four_lanes.h"

#define NEON(value) ((float32x4_t)(value))

CIRCLET_INLINE vec v_splat(float value) { return (vec)vdupq_n_f32(value); }
CIRCLET_INLINE vec v_add(vec a, vec b) { return (vec)vaddq_f32(NEON(a), NEON(b)); }
CIRCLET_INLINE vec v_sub(vec a, vec b) { return (vec)vsubq_f32(NEON(a), NEON(b)); }
CIRCLET_INLINE vec v_mul(vec a, vec b) { return (vec)vmulq_f32(NEON(a), NEON(b)); }
CIRCLET_INLINE vec v_max(vec a, vec b) { return (vec)vmaxq_f32(NEON(a), NEON(b)); }
CIRCLET_INLINE vec v_min(vec a, vec b) { return (vec)vminq_f32(NEON(a), NEON(b)); }
CIRCLET_INLINE vmask v_less(vec a, vec b) { return (vmask)vcltq_f32(NEON(a), NEON(b)); }
CIRCLET_INLINE vmask v_equal(vec a, vec b) { return (vmask)vceqq_f32(NEON(a), NEON(b)); }

CIRCLET_INLINE void v_transpose(vec *rows) {
    float32x4x2_t even = vzipq_f32(NEON(rows[0]), NEON(rows[2]));
    float32x4x2_t odd = vzipq_f32(NEON(rows[1]), NEON(rows[3]));
    float32x4x2_t left = vzipq_f32(even.val[0], odd.val[0]);
    float32x4x2_t right = vzipq_f32(even.val[1], odd.val[1]);
    rows[0] = (vec)left.val[0];
    rows[1] = (vec)left.val[1];
    rows[2] = (vec)right.val[0];
    rows[3] = (vec)right.val[1];
}

CIRCLET_INLINE uint32_t v_mask_bits(vmask mask) {
    const ivec bits = mask & v_lane_bits();
    return (uint32_t)(bits[0] | bits[1] | bits[2] | bits[3]);
}

CIRCLET_INLINE ivec v_load_bytes(const int8_t *from, int count) {
    uint32_t word;
    if (count != LANES) return load_bytes_by_lane(from, count);
    memcpy(&word, from, sizeof word);
    return (ivec)vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(word)))));
}

CIRCLET_INLINE ivec i_load_shorts(const uint16_t *from) { return (ivec)vmovl_u16(vld1_u16(from)); }

CIRCLET_INLINE ivec i_max(ivec a, ivec b) { return (ivec)vmaxq_s32((int32x4_t)a, (int32x4_t)b); }
CIRCLET_INLINE ivec i_min(ivec a, ivec b) { return (ivec)vminq_s32((int32x4_t)a, (int32x4_t)b); }

CIRCLET_INLINE ivec i_multiply_high(ivec a, ivec b) {
    return (ivec)vqrdmulhq_s32((int32x4_t)a, (int32x4_t)b);
}
