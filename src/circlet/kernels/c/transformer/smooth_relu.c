/* GELU in both forms, and SiLU, alone or times a factor. Their slope is nearly free while the
 * gate is at hand. */
#include "../functions.h"

enum { GATE_NORMAL, GATE_LINEAR, GATE_CUBIC };
enum { SMOOTH_ALONE, SMOOTH_GATED, SMOOTH_GATED_GRADIENT };

CIRCLET_INLINE vec smooth_value(circlet_smooth_relu p, vec x, vec *slope, const int kind) {
    const vec linear = v_splat(p.linear);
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
    *slope = v_fma(x, rise, gate);
    return v_mul(x, gate);
}

typedef struct {
    const float *x, *factor, *dy;
    float *out, *further; /* the slope, or the factor's gradient */
} smooth_operands;

/* It reads all before it writes, so the output may take the place of any input. */
CIRCLET_INLINE void gate_vector(circlet_smooth_relu p, smooth_operands o, int32_t at, int count,
                                const int kind, const int use) {
    vec slope;
    const vec value = smooth_value(p, v_load_n(o.x + at, count), &slope, kind);
    if (use == SMOOTH_ALONE) {
        if (o.further) v_store_n(o.further + at, slope, count);
        v_store_n(o.out + at, value, count);
    } else if (use == SMOOTH_GATED) {
        v_store_n(o.out + at, v_mul(value, v_load_n(o.factor + at, count)), count);
    } else {
        const vec dy = v_load_n(o.dy + at, count), factor = v_load_n(o.factor + at, count);
        v_store_n(o.further + at, v_mul(dy, value), count);
        v_store_n(o.out + at, v_mul(v_mul(dy, factor), slope), count);
    }
}

CIRCLET_INLINE void gate_values(circlet_smooth_relu p, smooth_operands o, int32_t at, int32_t stop,
                                const int kind, const int use) {
    for (; at + LANES <= stop; at += LANES) gate_vector(p, o, at, LANES, kind, use);
    if (at < stop) gate_vector(p, o, at, stop - at, kind, use);
}

/* A unit is CIRCLET_PIECE values. */
CIRCLET_INLINE void gate_units(const void *params, smooth_operands o, int32_t begin, int32_t end,
                               const int use) {
    const circlet_smooth_relu p = *(const circlet_smooth_relu *)params;
    const int32_t at = begin * CIRCLET_PIECE;
    const int32_t stop = end > p.count / CIRCLET_PIECE ? p.count : end * CIRCLET_PIECE;
    if (p.is_normal) {
        gate_values(p, o, at, stop, GATE_NORMAL, use);
    } else if (p.cubic == 0) {
        gate_values(p, o, at, stop, GATE_LINEAR, use);
    } else {
        gate_values(p, o, at, stop, GATE_CUBIC, use);
    }
}

CIRCLET_KERNEL(smooth_relu) {
    const smooth_operands o = {(const float *)operands[CIRCLET_SMOOTH_X], NULL, NULL,
                               (float *)operands[CIRCLET_SMOOTH_OUT],
                               (float *)operands[CIRCLET_SMOOTH_SLOPE]};
    (void)scratch;
    gate_units(params, o, begin, end, SMOOTH_ALONE);
}

CIRCLET_INLINE smooth_operands gated_operands(void *const *operands) {
    return (smooth_operands){
        (const float *)operands[CIRCLET_GATED_X], (const float *)operands[CIRCLET_GATED_FACTOR],
        (const float *)operands[CIRCLET_GATED_DY], (float *)operands[CIRCLET_GATED_OUT],
        (float *)operands[CIRCLET_GATED_D_FACTOR]};
}

CIRCLET_KERNEL(gated_unit) {
    (void)scratch;
    gate_units(params, gated_operands(operands), begin, end, SMOOTH_GATED);
}

CIRCLET_KERNEL(gated_unit_gradient) {
    (void)scratch;
    gate_units(params, gated_operands(operands), begin, end, SMOOTH_GATED_GRADIENT);
}
