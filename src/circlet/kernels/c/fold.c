/* Maximum, minimum and product over one axis, and running sums along it. */
#include "params.h"
#include "simd.h"

CIRCLET_INLINE vec fold_in(int function, vec total, vec value) {
    if (function == CIRCLET_MUL) return v_mul(total, value);
    vec extreme = function == CIRCLET_MAXIMUM ? v_max(total, value) : v_min(total, value);
    return v_select(v_equal(total, total), extreme, total); /* a NaN stays */
}

static float fold_row(const circlet_fold *p, const float *from) {
    const vec identity = v_splat(p->identity);
    vec total = identity;
    float lanes[LANES];
    for (int32_t i = 0; i < p->count; i += LANES) {
        int count = min_int(LANES, p->count - i);
        vec value = v_select(v_first_lanes(count), v_load_n(from + i, count), identity);
        total = fold_in(p->function, total, value);
    }
#if LANES > 4
    const int has_no_nan = v_mask_bits(v_equal(total, total)) == (1u << LANES) - 1;
    if (p->function == CIRCLET_MAXIMUM && has_no_nan) return v_max_lanes(total);
#endif
    v_store(lanes, total);
    for (int i = 1; i < LANES; i++) total = fold_in(p->function, total, v_splat(lanes[i]));
    v_store(lanes, total);
    return lanes[0];
}

/* A unit is one index of the outer axes. */
CIRCLET_KERNEL(fold) {
    const circlet_fold *p = (const circlet_fold *)params;
    const ptrdiff_t inner = p->inner;
    (void)scratch;
    for (ptrdiff_t outer = begin; outer < end; outer++) {
        const float *from = (const float *)operands[CIRCLET_UNARY_X] + outer * p->count * inner;
        float *out = (float *)operands[CIRCLET_UNARY_OUT] + outer * inner;
        if (inner == 1) {
            *out = fold_row(p, from);
            continue;
        }
        for (int32_t c = 0; c < inner; c += LANES) {
            int count = min_int(LANES, p->inner - c);
            vec total = v_splat(p->identity);
            for (int32_t i = 0; i < p->count; i++) {
                total = fold_in(p->function, total, v_load_n(from + i * inner + c, count));
            }
            v_store_n(out + c, total, count);
        }
    }
}

/* A unit is one index of the outer axes. */
CIRCLET_KERNEL(running_sum) {
    const circlet_fold *p = (const circlet_fold *)params;
    const ptrdiff_t inner = p->inner;
    (void)scratch;
    for (ptrdiff_t outer = begin; outer < end; outer++) {
        for (int32_t c = 0; c < inner; c += LANES) {
            int count = min_int(LANES, p->inner - c);
            ptrdiff_t at = outer * p->count * inner + c;
            vec total = v_zero();
            for (int32_t i = 0; i < p->count; i++, at += inner) {
                total =
                    v_add(total, v_load_n((const float *)operands[CIRCLET_UNARY_X] + at, count));
                v_store_n((float *)operands[CIRCLET_UNARY_OUT] + at, total, count);
            }
        }
    }
}
