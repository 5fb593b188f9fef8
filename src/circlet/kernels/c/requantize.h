/* From int32 sums back to int8, rounding as LiteRT's reference kernels or onnxruntime do. */
#ifndef CIRCLET_REQUANTIZE_H
#define CIRCLET_REQUANTIZE_H

#include "params.h"
#include "rounding.h"
#include "simd.h"

#define UNSIGNED_OFFSET 128
#define HEADROOM_BITS 20 /* by which LiteRT raises the terms of a sum */

/* A real factor: multiplier / 2^31 * 2^(left - right). */
typedef struct {
    ivec multiplier, left, right, dropped;
} factor;

CIRCLET_INLINE factor factor_of(ivec multiplier, ivec exponent) {
    factor f;
    f.multiplier = multiplier;
    f.left = i_max(exponent, i_splat(0));
    f.right = f.left - exponent;
    f.dropped = i_add(i_shift_left(i_splat(1), f.right), i_splat(-1));
    return f;
}

CIRCLET_INLINE factor splat_factor(circlet_factor f) {
    return factor_of(i_splat(f.multiplier), i_splat(f.exponent));
}

/* `table` holds all the multipliers, then all the exponents. */
CIRCLET_INLINE factor load_factor(const int32_t *table, int32_t channels, int32_t first,
                                  int count) {
    return factor_of(i_load(table + first, count), i_load(table + channels + first, count));
}

/* It rounds twice: the product's high half, and then the shift, with ties away from zero. */
CIRCLET_INLINE ivec rescale(ivec value, const factor *f) {
    const ivec high = i_multiply_high(i_shift_left(value, f->left), f->multiplier);
    return (high >> f->right) - i_less((f->dropped >> 1) - (high >> 31), high & f->dropped);
}

CIRCLET_INLINE vec real_factor(const factor *f) {
    vec real;
    memcpy(&real, &f->multiplier, sizeof real);
    return real;
}

/* Far enough for any byte. In this order a NaN becomes the lowest value. */
CIRCLET_INLINE vec within_reach(vec steps) {
    const vec floored = v_select(v_less(v_splat(-512.0f), steps), steps, v_splat(-512.0f));
    return v_min(floored, v_splat(512.0f));
}

CIRCLET_INLINE ivec nearest_even(vec steps) {
    const vec shifted = v_add(within_reach(steps), v_splat(NO_FRACTION));
    ivec bits;
    memcpy(&bits, &shifted, sizeof bits);
    return bits - NO_FRACTION_BITS;
}

CIRCLET_INLINE ivec steps_of(ivec sums, const factor *f, const circlet_int8_output *p) {
    if (p->rounds_as_onnx) return nearest_even(v_mul(v_to_floats(sums), real_factor(f)));
    return rescale(sums, f);
}

/* LiteRT's dense layers alone scale in double precision. */
static inline ivec rescale_exactly(ivec sums, const int32_t *table, int count) {
    int32_t lanes[LANES];
    i_store(lanes, sums);
    for (int i = 0; i < count; i++) {
        double steps;
        memcpy(&steps, table + 2 * i, sizeof steps);
        steps *= lanes[i];
        const int32_t halves = steps > 512 ? 1024 : steps < -512 ? -1024 : (int32_t)(2 * steps);
        lanes[i] = halves - halves / 2;
    }
    return i_load(lanes, LANES);
}

CIRCLET_INLINE void store_result(int8_t *to, ivec steps, const circlet_int8_output *p, int count) {
    const ivec limited = i_min(i_max(steps, i_splat(p->lowest - p->zero_point)),
                               i_splat(p->highest - p->zero_point));
    v_store_bytes(to, limited + p->zero_point, count);
}

CIRCLET_INLINE void store_sums(int8_t *to, ivec sums, const factor *f, const circlet_int8_output *p,
                               int count) {
    store_result(to, steps_of(sums, f, p), p, count);
}

#endif
