/* 32-bit Arm with NEON. */
#define VECTOR_REGISTERS 16

#include "arm.h"

CIRCLET_INLINE vec v_fma(vec a, vec b, vec c) { return (vec)vmlaq_f32(NEON(c), NEON(a), NEON(b)); }
CIRCLET_INLINE vec v_fma_exact(vec a, vec b, vec c) { return fma_by_lane(a, b, c); }

CIRCLET_INLINE vec v_sqrt(vec a) {
    vec roots = {sqrtf(a[0]), sqrtf(a[1]), sqrtf(a[2]), sqrtf(a[3])};
    return roots;
}

CIRCLET_INLINE ivec i_dot(ivec sum, ivec a, ivec b) {
    const int32x4_t low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    const int32x4_t high = vmull_s16(vget_high_s16((int16x8_t)a), vget_high_s16((int16x8_t)b));
    return i_add(sum, (ivec)vcombine_s32(vpadd_s32(vget_low_s32(low), vget_high_s32(low)),
                                         vpadd_s32(vget_low_s32(high), vget_high_s32(high))));
}
