/* What a kernel does to a result while it is still in a register. */
#ifndef CIRCLET_EPILOGUE_H
#define CIRCLET_EPILOGUE_H

#include "params.h"
#include "simd.h"

typedef struct {
    float *out;
    const float *addend, *gate;
    int clamps;
    float low, high;
} epilogue;

CIRCLET_INLINE int accumulates(void *const *operands) {
    const int32_t *flag = (const int32_t *)operands[CIRCLET_ACCUMULATE];
    return flag && *flag;
}

CIRCLET_INLINE epilogue epilogue_of(const circlet_epilogue *p, void *const *operands) {
    epilogue e;
    e.out = (float *)operands[CIRCLET_OUT];
    e.addend = accumulates(operands) ? e.out : (const float *)operands[CIRCLET_ADDEND];
    e.gate = (const float *)operands[CIRCLET_GATE];
    e.clamps = p->clamps;
    e.low = p->low;
    e.high = p->high;
    return e;
}

CIRCLET_INLINE void finish(const epilogue *e, vec value, ptrdiff_t at, int count) {
    if (e->addend) value = v_add(value, v_load_n(e->addend + at, count));
    if (e->gate) {
        vec gate = v_load_n(e->gate + at, count);
        value = v_pass_between(value, gate, v_splat(e->low), v_splat(e->high));
    } else if (e->clamps) {
        value = v_clamp(value, v_splat(e->low), v_splat(e->high));
    }
    v_store_n(e->out + at, value, count);
}

#if LANES == 1
/* Four neighbours share each decision. */
CIRCLET_INLINE void finish_four(const epilogue *e, const float *sums, ptrdiff_t at) {
    float value[4];
    UNROLL for (int i = 0; i < 4; i++)
        value[i] = sums[i];
    if (e->addend) {
        UNROLL for (int i = 0; i < 4; i++)
            value[i] += (e->addend + at)[i];
    }
    if (e->gate) {
        UNROLL for (int i = 0; i < 4; i++)
            value[i] = v_pass_between(value[i], (e->gate + at)[i], e->low, e->high);
    } else if (e->clamps) {
        UNROLL for (int i = 0; i < 4; i++)
            value[i] = v_clamp(value[i], e->low, e->high);
    }
    UNROLL for (int i = 0; i < 4; i++)
        (e->out + at)[i] = value[i];
}
#endif

#endif
