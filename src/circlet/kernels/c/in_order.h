/* Multiply-adds that a compiler for Arm leaves where they are written. */
#ifndef CIRCLET_IN_ORDER_H
#define CIRCLET_IN_ORDER_H

#include "simd.h"

#if defined(APPLICATION_CORE) && defined(__ARM_NEON)
#define MAY_RUN_IN_ORDER 1 /* as the small cores do */
#else
#define MAY_RUN_IN_ORDER 0
#endif

/* As v_fma. One that is put off keeps its factors in registers, and the sums then spill. */
CIRCLET_INLINE vec fma_in_order(vec a, vec b, vec sum) {
#if MAY_RUN_IN_ORDER && defined(__aarch64__)
    sum = v_fma(a, b, sum);
    __asm__ volatile("" : "+w"(sum));
#elif MAY_RUN_IN_ORDER
    __asm__ volatile("vmla.f32 %q0, %q1, %q2" : "+w"(sum) : "w"(a), "w"(b));
#else
    sum = v_fma(a, b, sum);
#endif
    return sum;
}

#endif
