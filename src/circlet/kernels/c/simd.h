/* The vectors that all kernels are written over: `vec` of floats and `ivec` of int32.
 *
 * Each instruction set has a record in isa/sets.json, and a header of its name beside that.
 * isa/generic.h is the plainest, and shows all that such a header defines.
 *
 * - Arithmetic goes through functions because 32-bit Arm compilers keep vector operators off NEON.
 * - v_max and v_min return their second argument when it is NaN, so clamping does not hide one.
 * - v_fma may round twice. v_fma_exact rounds once, however slow that is.
 * - v_store_bytes takes values that fit a byte.
 * - Integer sums wrap, as they do in LiteRT. i_multiply_high is (a * b + 2^30) >> 31.
 * - An ivec also holds HALVES int16 values, whose products i_dot adds up in each lane. */
#ifndef CIRCLET_SIMD_H
#define CIRCLET_SIMD_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "outline.h"

/* The build, or an export, takes these three from the set's record. */
#include CIRCLET_ISA
#if LANES != CIRCLET_LANES || VECTOR_REGISTERS != CIRCLET_REGISTERS
#error "the instruction set's header and its record disagree"
#endif

#if LANES > 1
#include "isa/vector_math.h"
#endif

#if LANES > 1 && !defined(HELIUM)
#define APPLICATION_CORE /* as is_application_core in kernels/target.py */
#endif
#define LINE_FLOATS 16

/* Stops the compiler from giving each address of an unrolled loop a register, or a place on the
 * stack, where one addition a step would do. */
#if LANES > 1
#define OPAQUE(variable) __asm__("" : "+r"(variable))
#else
#define OPAQUE(variable) (void)(variable)
#endif

CIRCLET_INLINE const float *opaque_pointer(const float *pointer) {
    OPAQUE(pointer);
    return pointer;
}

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

/* A product that is rounded before it is added to, even where a project's flags let the compiler
 * fuse the two. For results that must be another runtime's to the bit. */
CIRCLET_INLINE vec v_mul_exact(vec a, vec b) {
    const volatile vec product = v_mul(a, b);
    return product;
}

#ifndef HAS_QUICK_SQRT
CIRCLET_INLINE vec v_sqrt_beside_division(vec a) { return v_sqrt(a); }
#endif

CIRCLET_INLINE vec v_clamp(vec value, vec low, vec high) { return v_min(high, v_max(low, value)); }

/* `value` where low < gate < high, else 0. */
CIRCLET_INLINE vec v_pass_between(vec value, vec gate, vec low, vec high) {
    return v_select(v_both(v_less(low, gate), v_less(gate, high)), value, v_zero());
}

CIRCLET_INLINE int32_t min_int(int32_t a, int32_t b) { return a < b ? a : b; }
CIRCLET_INLINE int32_t max_int(int32_t a, int32_t b) { return a > b ? a : b; }
CIRCLET_INLINE float min_float(float a, float b) { return a < b ? a : b; }
CIRCLET_INLINE float max_float(float a, float b) { return a > b ? a : b; }
CIRCLET_INLINE int32_t divide_up(int32_t a, int32_t b) { return (a + b - 1) / b; }

#ifndef CIRCLET_LINKAGE
#define CIRCLET_LINKAGE static
#endif

/* Opens the definition of a circlet_kernel. */
#define CIRCLET_KERNEL(name)                                                                       \
    CIRCLET_LINKAGE void kernel_##name(const void *params, void *const *operands, int32_t begin,   \
                                       int32_t end, float *scratch)

#endif
