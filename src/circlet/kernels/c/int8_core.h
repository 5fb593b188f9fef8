/* What the int8 kernels without vectors use of a small core: a few instructions, each with its
 * meaning in plain C. The compiler's own macros say which the core has. */
#ifndef CIRCLET_INT8_CORE_H
#define CIRCLET_INT8_CORE_H

#include "simd.h"

#if defined(__GNUC__) && defined(__thumb2__) && defined(__ARM_FEATURE_SAT)
#define HAS_SATURATION 1
#else
#define HAS_SATURATION 0
#endif

/* Loops in Thumb-2 take every register, also the one that position-independent data reserves. */
#if HAS_SATURATION && !defined(__ARM_RWPI)
#define HAS_THUMB_2_LOOPS 1
#else
#define HAS_THUMB_2_LOOPS 0
#endif

/* Filters start at any byte, so the DSP extension is of use only with unaligned loads. */
#if HAS_THUMB_2_LOOPS && defined(__ARM_FEATURE_DSP) && defined(__ARM_FEATURE_UNALIGNED)
#define HAS_DSP 1
#else
#define HAS_DSP 0
#endif

/* Whether kernels keep two int16 in a word. Defining it as 1 lets a host's sanitizers check that.
 */
#ifndef CIRCLET_PAIRS
#define CIRCLET_PAIRS HAS_DSP
#endif

#if defined(__thumb__) && !defined(__thumb2__)
#define IS_THUMB_1 1 /* eight registers for arithmetic, and no long multiply */
#else
#define IS_THUMB_1 0
#endif

/* Only hints: a compiler that reorders a sum, or loads its terms far ahead, runs out of registers.
 */
#ifdef __GNUC__
#define KEEP_ORDER __asm__ volatile("" ::: "memory")
#define SETTLE(value) __asm__ volatile("" : "+r"(value))
#else
#define KEEP_ORDER
#define SETTLE(value)
#endif

/* Whether a multiplier lies in [2^30, 2^31), as all do but that of a vanishing factor. */
CIRCLET_INLINE int is_normal(int32_t multiplier) { return multiplier >> 30 == 1; }

/* i_multiply_high, for a normal multiplier. Twice that is 2^32 too low as an int32, which adding
 * the value makes up for. */
CIRCLET_INLINE int32_t multiply_normal(int32_t value, int32_t multiplier) {
#if IS_THUMB_1
    const uint32_t low = (uint16_t)value, lower = (uint16_t)multiplier;
    const int32_t high = value >> 16, upper = multiplier >> 16;
    const uint32_t middle = low * (uint32_t)upper + (low * lower >> 16) + (1 << 14);
    const int32_t rest = (high * (int32_t)lower + (int32_t)(middle & 0x7fff)) >> 15;
    return i_add(2 * high * upper, (int32_t)(middle >> 15) + rest);
#elif HAS_DSP
    int32_t high;
    __asm__("smmlar %0, %1, %2, %1" : "=r"(high) : "r"(value), "r"(i_shift_left(multiplier, 1)));
    return high;
#else
    const uint64_t product = (uint64_t)((int64_t)value * i_shift_left(multiplier, 1));
    return (int32_t)((uint32_t)(product >> 32) + ((uint32_t)product >> 31) + (uint32_t)value);
#endif
}

/* Half the value, rounded down and limited to a byte. */
CIRCLET_INLINE int32_t saturated_half(int32_t value) {
#if HAS_SATURATION
    __asm__("ssat %0, #8, %1, asr #1" : "=r"(value) : "r"(value));
    return value;
#else
    return min_int(max_int(value >> 1, INT8_MIN), INT8_MAX);
#endif
}

#if CIRCLET_PAIRS
/* At any address. The builtin stays one instruction in a freestanding build too. */
CIRCLET_INLINE void copy_four_bytes(void *to, const void *from) {
#ifdef __GNUC__
    __builtin_memcpy(to, from, 4);
#else
    memcpy(to, from, 4);
#endif
}

CIRCLET_INLINE uint32_t load_four_bytes(const int8_t *from) {
    uint32_t word;
    copy_four_bytes(&word, from);
    return word;
}

CIRCLET_INLINE uint32_t pair_of(int32_t low, int32_t high) {
    return (uint16_t)low | (uint32_t)high << 16;
}

/* Bytes 0 and 2, added to a pair. */
CIRCLET_INLINE uint32_t add_even_bytes(uint32_t pair, uint32_t bytes) {
#if HAS_DSP
    __asm__("sxtab16 %0, %1, %2" : "=r"(bytes) : "r"(pair), "r"(bytes));
    return bytes;
#else
    return pair_of((int16_t)pair + (int8_t)bytes, (int16_t)(pair >> 16) + (int8_t)(bytes >> 16));
#endif
}

/* Bytes 1 and 3, added to a pair. */
CIRCLET_INLINE uint32_t add_odd_bytes(uint32_t pair, uint32_t bytes) {
#if HAS_DSP
    __asm__("sxtab16 %0, %1, %2, ror #8" : "=r"(bytes) : "r"(pair), "r"(bytes));
    return bytes;
#else
    return add_even_bytes(pair, bytes >> 8);
#endif
}

CIRCLET_INLINE uint32_t low_halves(uint32_t first, uint32_t second) {
#if HAS_DSP
    __asm__("pkhbt %0, %1, %2, lsl #16" : "=r"(first) : "r"(first), "r"(second));
    return first;
#else
    return (first & 0xffff) | second << 16;
#endif
}

CIRCLET_INLINE uint32_t high_halves(uint32_t first, uint32_t second) {
#if HAS_DSP
    __asm__("pkhtb %0, %2, %1, asr #16" : "=r"(first) : "r"(first), "r"(second));
    return first;
#else
    return first >> 16 | (second & 0xffff0000);
#endif
}

CIRCLET_INLINE void store_pairs(uint32_t *to, uint32_t first, uint32_t second) {
#if HAS_DSP
    /* As one value, so that it takes one instruction. */
    typedef uint64_t __attribute__((aligned(4), may_alias)) two_words;
    *(two_words *)to = first | (uint64_t)second << 32;
#else
    to[0] = first;
    to[1] = second;
#endif
}

/* What SMLAD does. */
CIRCLET_INLINE int32_t dot_pairs(int32_t sum, uint32_t a, uint32_t b) {
    return i_add(sum, (int16_t)a * (int16_t)b + (int16_t)(a >> 16) * (int16_t)(b >> 16));
}
#endif

#if HAS_THUMB_2_LOOPS
/* The body of a function that needs all 14 registers, which no compiler grants under all flags. So
 * it saves them itself. `job` is in r0. The function must hold nothing else and not be inlined,
 * since a compiler cannot tell how long the code is. */
#define WITH_ALL_REGISTERS(job, code)                                                              \
    register const void *in_r0 __asm__("r0") = (job);                                              \
    __asm__ volatile("push {r4-r11, lr}\n" code "pop {r4-r11, lr}\n"                               \
                     : "+r"(in_r0)                                                                 \
                     :                                                                             \
                     : "r1", "r2", "r3", "r12", "cc", "memory")
#endif

#endif
