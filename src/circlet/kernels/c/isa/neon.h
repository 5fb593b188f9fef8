/* 64-bit Arm. */
#define VECTOR_REGISTERS 32

#include "arm.h"

CIRCLET_INLINE vec v_fma(vec a, vec b, vec c) { return (vec)vfmaq_f32(NEON(c), NEON(a), NEON(b)); }
CIRCLET_INLINE vec v_sqrt(vec a) { return (vec)vsqrtq_f32(NEON(a)); }
CIRCLET_INLINE vec v_fma_exact(vec a, vec b, vec c) { return v_fma(a, b, c); }

#define LOADS_FLOAT16
CIRCLET_INLINE vec v_load_float16(const uint16_t *from) {
    return (vec)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

CIRCLET_INLINE ivec i_dot(ivec sum, ivec a, ivec b) {
    const int32x4_t low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    const int32x4_t high = vmull_s16(vget_high_s16((int16x8_t)a), vget_high_s16((int16x8_t)b));
    return i_add(sum, (ivec)vpaddq_s32(low, high));
}
