/* GELU in both forms, and SiLU. Their slope is nearly free while the gate is at hand. */
#include "../functions.h"

enum { GATE_NORMAL, GATE_LINEAR, GATE_CUBIC };

CIRCLET_INLINE void gate_vector(circlet_smooth_relu p, const float *from, float *out, float *slopes,
                                int32_t at, int count, const int kind) {
    const vec x = v_load_n(from + at, count), linear = v_splat(p.linear);
    vec gate, rise;
    if (kind == GATE_NORMAL) {
        gate = normal_share(x, &rise);
        rise = v_mul(rise, v_splat(0.39894228f));
    } else {
        const vec square = v_mul(x, x), one = v_splat(1.0f);
        const vec u =
            v_mul(x, kind == GATE_CUBIC ? v_fma(square, v_splat(p.cubic), linear) : linear);
        /* The logistic function at |u| and at -|u|. They add up to 1, and neither loses digits. */
        const vec decay = v_exp_nonpositive(negate(v_abs(u)));
        const vec high = v_div(one, v_add(one, decay)), low = v_mul(decay, high);
        gate = v_select(v_less(u, v_zero()), low, high);
        rise = kind == GATE_CUBIC ? v_fma(square, v_splat(3 * p.cubic), linear) : linear;
        rise = v_mul(rise, v_mul(low, high));
    }
    if (slopes) v_store_n(slopes + at, v_fma(x, rise, gate), count);
    v_store_n(out + at, v_mul(x, gate), count);
}

CIRCLET_INLINE void gate_values(circlet_smooth_relu p, void *const *operands, int32_t at,
                                int32_t stop, const int kind) {
    const float *x = (const float *)operands[CIRCLET_SMOOTH_X];
    float *out = (float *)operands[CIRCLET_SMOOTH_OUT];
    float *slopes = (float *)operands[CIRCLET_SMOOTH_SLOPE];
    for (; at + LANES <= stop; at += LANES) gate_vector(p, x, out, slopes, at, LANES, kind);
    if (at < stop) gate_vector(p, x, out, slopes, at, stop - at, kind);
}

/* A unit is CIRCLET_PIECE values. */
CIRCLET_KERNEL(smooth_relu) {
    const circlet_smooth_relu p = *(const circlet_smooth_relu *)params;
    const int32_t at = begin * CIRCLET_PIECE;
    const int32_t stop = end > p.count / CIRCLET_PIECE ? p.count : end * CIRCLET_PIECE;
    (void)scratch;
    if (p.is_normal) {
        gate_values(p, operands, at, stop, GATE_NORMAL);
    } else if (p.cubic == 0) {
        gate_values(p, operands, at, stop, GATE_LINEAR);
    } else {
        gate_values(p, operands, at, stop, GATE_CUBIC);
    }
}
