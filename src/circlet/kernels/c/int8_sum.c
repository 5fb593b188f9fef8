/* The sum of two int8 tensors of one shape for hosts, with LiteRT's rounding.
 *
 * The factor of `a` is a half, as that of the coarser input always is. */
#include "int8_ending.h"

/* The 31 bits of a multiplier, less the headroom that an input gets. */
#define DROPPED_BITS (31 - HEADROOM_BITS)

/* The factor of `b`, in parts whose products with a byte fit 32 bits. */
typedef struct {
    int32_t upper, lower, upper_start, lower_start, shift;
    int32_t negative_below; /* ties go away from zero, so negative terms start one lower */
} split_factor;

CIRCLET_INLINE split_factor split_for(circlet_factor f, int32_t zero_point) {
    split_factor parts;
    parts.upper = f.multiplier >> DROPPED_BITS;
    parts.lower = f.multiplier & ((1 << DROPPED_BITS) - 1);
    parts.shift = -f.exponent;
    parts.negative_below = parts.shift ? zero_point : INT8_MIN;
    parts.upper_start = (int32_t)((1u << parts.shift) / 2) - zero_point * parts.upper;
    parts.lower_start = (1 << (DROPPED_BITS - 1)) - zero_point * parts.lower;
    return parts;
}

/* As `rescale` of the byte less its zero point, times 2^HEADROOM_BITS. */
CIRCLET_INLINE ivec finer_term(ivec b, const split_factor *f) {
#ifdef __ARM_NEON
    const ivec low = b * f->lower + f->lower_start;
#else /* in half the time of a multiplication of 32 bits */
    const ivec low = i_dot(i_splat(f->lower_start), b, i_splat(f->lower));
#endif
    const ivec high = b * f->upper + f->upper_start + (low >> DROPPED_BITS);
    return (high + (b < f->negative_below)) >> i_splat(f->shift);
}

/* A unit is CIRCLET_PIECE values. */
CIRCLET_KERNEL(int8_sum) {
    const circlet_int8_map *p = (const circlet_int8_map *)params;
    const int8_t *a = (const int8_t *)operands[CIRCLET_MAP_A];
    const int8_t *b = (const int8_t *)operands[CIRCLET_MAP_B];
    const int32_t stop = min_int(end * CIRCLET_PIECE, p->axis[0].size);
    const int32_t a_zero = p->zero_points[0];
    const split_factor f = split_for(p->factors[1], p->zero_points[1]);
    ivec sums[BATCH_VECTORS];
    ending e;
    (void)scratch;
    e.output = p->output;
    e.vectors = 4;
    e.columns = QUAD_BYTES;
    for (int j = 0; j < 4; j++) {
        e.multipliers[j] = i_splat(p->factors[2].multiplier);
        e.exponents[j] = i_splat(p->factors[2].exponent);
    }
    settle_ending(&e);
    for (int32_t at = begin * CIRCLET_PIECE; at < stop;) {
        const int8_t *first = a + at, *second = b + at;
        int rows = min_int(BATCH_VECTORS / 4, (stop - at) / QUAD_BYTES);
        quad last[2];
        if (!rows) {
            rows = 1;
            e.columns = stop - at;
            last[0] = load_quad(first, e.columns);
            last[1] = load_quad(second, e.columns);
            first = (const int8_t *)&last[0];
            second = (const int8_t *)&last[1];
        }
        for (int j = 0; j < 4 * rows; j++) {
            const ivec coarser =
                (v_load_bytes(first + j * LANES, LANES) - a_zero) * (1 << (HEADROOM_BITS - 1));
            sums[j] = coarser + finer_term(v_load_bytes(second + j * LANES, LANES), &f);
        }
        round_batch(&e, sums, rows, operands[CIRCLET_MAP_OUT], at, QUAD_BYTES);
        at += rows * e.columns;
    }
}
