/* Elementwise functions of one or two broadcast operands. */
#include "functions.h"
#include "loops.h"

CIRCLET_INLINE vec load_or_splat(const float *from, int32_t at, int moves, int count) {
    return moves ? v_load_n(from + at, count) : v_splat(*from);
}

CIRCLET_INLINE void map_units(const circlet_map *p, void *const *operands, int32_t begin,
                              int32_t end, const int function) {
    const circlet_axis inner = p->axis[p->rank - 1];
    const int32_t pieces = divide_up(inner.size, CIRCLET_PIECE);
    const vec alpha = v_splat(p->alpha), beta = v_splat(p->beta);
    cursor row = cursor_at(p->axis, p->rank - 1, begin / pieces);
    int32_t piece = begin % pieces;
    for (int32_t unit = begin; unit < end; unit++) {
        const float *a = (const float *)operands[CIRCLET_MAP_A] + row.a;
        const float *b = (const float *)operands[CIRCLET_MAP_B] + row.b;
        float *out = (float *)operands[CIRCLET_MAP_OUT] + row.c;
        int32_t at = piece * CIRCLET_PIECE, stop = min_int(at + CIRCLET_PIECE, inner.size);
        if (LANES > 1 && inner.a && inner.b) { /* whole vectors need no masks */
            for (; at + LANES <= stop; at += LANES) {
                v_store(out + at, apply(function, v_load(a + at), v_load(b + at), alpha, beta));
            }
        }
        for (; at < stop; at += LANES) {
            int count = min_int(LANES, stop - at);
            vec left = load_or_splat(a, at, inner.a, count);
            vec right = load_or_splat(b, at, inner.b, count);
            v_store_n(out + at, apply(function, left, right, alpha, beta), count);
        }
        if (++piece == pieces) {
            piece = 0;
            cursor_advance(&row, p->axis, p->rank - 1);
        }
    }
}

#define SPECIALIZE(function)                                                                       \
    case function: map_units(p, operands, begin, end, function); break

CIRCLET_KERNEL(map) {
    const circlet_map *p = (const circlet_map *)params;
    (void)scratch;
    switch (p->function) {
#if LANES > 1 /* the commonest functions get loops of their own */
        SPECIALIZE(CIRCLET_ADD);
        SPECIALIZE(CIRCLET_SUB);
        SPECIALIZE(CIRCLET_MUL);
        SPECIALIZE(CIRCLET_PASS_BETWEEN);
        SPECIALIZE(CIRCLET_AFFINE);
        SPECIALIZE(CIRCLET_CLAMP);
        SPECIALIZE(CIRCLET_TANH);
        SPECIALIZE(CIRCLET_TANH_GRADIENT);
        SPECIALIZE(CIRCLET_LOGISTIC);
        SPECIALIZE(CIRCLET_LOGISTIC_GRADIENT);
        SPECIALIZE(CIRCLET_GELU);
        SPECIALIZE(CIRCLET_GELU_GRADIENT);
#endif
    default: map_units(p, operands, begin, end, p->function);
    }
}
