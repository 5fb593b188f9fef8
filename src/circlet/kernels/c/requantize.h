/* From int32 sums back to int8, rounding exactly as LiteRT's reference kernels do. */
#ifndef CIRCLET_REQUANTIZE_H
#define CIRCLET_REQUANTIZE_H

#include "params.h"
#include "simd_integer.h"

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

CIRCLET_INLINE void store_result(int8_t *to, ivec steps, const circlet_int8_output *p, int count) {
    const ivec limited = i_min(i_max(steps, i_splat(p->lowest - p->zero_point)),
                               i_splat(p->highest - p->zero_point));
    v_store_bytes(to, limited + p->zero_point, count);
}

#endif
