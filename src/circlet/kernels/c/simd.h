/* The vector type that all kernels are written over: 16, 8 or 4 lanes, or one in plain C99.
 *
 * Arithmetic goes through functions because 32-bit Arm compilers keep vector operators off NEON.
 * v_max and v_min return their second argument when it is NaN, so clamping does not hide one. */
#ifndef CIRCLET_SIMD_H
#define CIRCLET_SIMD_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(CIRCLET_ONE_LANE) || !defined(__GNUC__)
#include "simd_scalar.h"
#elif defined(__SSE2__)
#include "simd_x86.h"
#elif defined(__ARM_NEON)
#include "simd_neon.h"
#else
#include "simd_scalar.h"
#endif

#if defined(CIRCLET_LANES) && CIRCLET_LANES != LANES
#error "this code was exported for another processor"
#endif

#if LANES > 1
#include "simd_math.h"
#endif

#define LINE_FLOATS 16

CIRCLET_INLINE vec v_zero(void) { return v_splat(0.0f); }

/* The first `count` lanes, 1 to LANES; nothing past them is touched, and the rest load as 0. */
CIRCLET_INLINE vec v_load_n(const float *from, int count) {
    return LANES == 1 || count == LANES ? v_load(from) : v_load_part(from, count);
}

CIRCLET_INLINE void v_store_n(float *to, vec value, int count) {
    if (LANES == 1 || count == LANES) {
        v_store(to, value);
    } else {
        v_store_part(to, value, count);
    }
}

CIRCLET_INLINE vec v_clamp(vec value, vec low, vec high) { return v_min(high, v_max(low, value)); }

/* `value` where low < gate < high, else 0. */
CIRCLET_INLINE vec v_pass_between(vec value, vec gate, vec low, vec high) {
    return v_select(v_both(v_less(low, gate), v_less(gate, high)), value, v_zero());
}

CIRCLET_INLINE int32_t min_int(int32_t a, int32_t b) { return a < b ? a : b; }
CIRCLET_INLINE int32_t max_int(int32_t a, int32_t b) { return a > b ? a : b; }
CIRCLET_INLINE int32_t divide_up(int32_t a, int32_t b) { return (a + b - 1) / b; }

#ifndef CIRCLET_LINKAGE
#define CIRCLET_LINKAGE static
#endif

/* Opens the definition of a circlet_kernel. */
#define CIRCLET_KERNEL(name)                                                                       \
    CIRCLET_LINKAGE void kernel_##name(const void *params, void *const *operands, int32_t begin,   \
                                       int32_t end, float *scratch)

#endif
