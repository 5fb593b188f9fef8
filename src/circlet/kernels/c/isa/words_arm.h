/* words.h for NEON. Without DOTS_BYTES a vector has the first int16 of its four words, and then
 * their second ones, since each instruction multiplies half a vector. */
#define STAGED_OFFSET 0
#ifndef DOTS_BYTES
#define SPLITS_WORDS
#endif

CIRCLET_INLINE ivec dot_words(ivec sum, ivec inputs, ivec weights) {
#ifdef DOTS_BYTES
    return (ivec)vdotq_s32((int32x4_t)sum, (int8x16_t)inputs, (int8x16_t)weights);
#else
    const int16x8_t a = (int16x8_t)inputs, b = (int16x8_t)weights;
    const int32x4_t first = vmlal_s16((int32x4_t)sum, vget_low_s16(a), vget_low_s16(b));
    return (ivec)vmlal_s16(first, vget_high_s16(a), vget_high_s16(b));
#endif
}

#ifdef __aarch64__
typedef ivec one_word; /* in the first lane */

/* Compilers would copy it to all lanes, which takes a turn of the vector units. */
CIRCLET_INLINE one_word load_word(const char *from) {
    typedef int32_t __attribute__((aligned(1), may_alias)) any_word;
    one_word word;
    __asm__("ldr %s0, %1" : "=w"(word) : "m"(*(const any_word *)(const void *)from));
    return word;
}
#else
typedef int32_t one_word;

CIRCLET_INLINE one_word load_word(const char *from) {
    one_word word;
    memcpy(&word, from, sizeof word);
    return word;
}
#endif

CIRCLET_INLINE void dot_word(ivec *sums, one_word inputs, const ivec *weights, const int vectors) {
#ifdef __aarch64__
#define MULTIPLY_EACH(code)                                                                        \
    UNROLL for (int j = 0; j < vectors; j++)                                                       \
    __asm__ volatile(code : "+w"(sums[j]) : "w"(weights[j]), "x"(inputs))
#ifdef DOTS_BYTES
    MULTIPLY_EACH("sdot %0.4s, %1.16b, %2.4b[0]");
#else
    MULTIPLY_EACH("smlal %0.4s, %1.4h, %2.h[0]");
    MULTIPLY_EACH("smlal2 %0.4s, %1.8h, %2.h[1]");
#endif
#else
    const int16x4_t both = vreinterpret_s16_s32(vdup_n_s32(inputs));
    UNROLL for (int j = 0; j < vectors; j++) {
        const int16x8_t b = (int16x8_t)weights[j];
        const int32x4_t first = vmlal_lane_s16((int32x4_t)sums[j], vget_low_s16(b), both, 0);
        sums[j] = (ivec)vmlal_lane_s16(first, vget_high_s16(b), both, 1);
    }
#endif
}

CIRCLET_INLINE void interleave(ivec *words, const quad *quads) {
#ifdef DOTS_BYTES
    const int8x16x2_t first = vzipq_s8((int8x16_t)quads[0], (int8x16_t)quads[1]);
    const int8x16x2_t second = vzipq_s8((int8x16_t)quads[2], (int8x16_t)quads[3]);
    UNROLL for (int i = 0; i < 2; i++) {
        const int16x8x2_t all = vzipq_s16((int16x8_t)first.val[i], (int16x8_t)second.val[i]);
        words[2 * i] = (ivec)all.val[0];
        words[2 * i + 1] = (ivec)all.val[1];
    }
#else
    const int32x4x2_t both = vzipq_s32((int32x4_t)quads[0], (int32x4_t)quads[1]);
    UNROLL for (int i = 0; i < 2; i++) {
        words[2 * i] = (ivec)vmovl_s8(vget_low_s8((int8x16_t)both.val[i]));
        words[2 * i + 1] = (ivec)vmovl_s8(vget_high_s8((int8x16_t)both.val[i]));
    }
#endif
}

typedef struct {
    ivec multiplier, shift;
} quick_factor;

#define GAINS_WITHOUT_SIGN 1

/* The exponent is at most -1. */
CIRCLET_INLINE quick_factor quick_factor_of(ivec multiplier, ivec exponent, int is_signed) {
    const quick_factor f = {multiplier, exponent + 1};
    (void)is_signed;
    return f;
}

/* Unless `is_signed`, a negative sum gives some value that is not positive. */
CIRCLET_INLINE ivec doubled_steps(ivec sums, const quick_factor *f, const int is_signed) {
    int32x4_t high = (int32x4_t)i_multiply_high(sums, f->multiplier);
    if (is_signed) high = vsraq_n_s32(high, high, 31); /* so that ties go away from zero */
    return (ivec)vshlq_s32(high, (int32x4_t)f->shift);
}

CIRCLET_INLINE ivec real_steps(ivec sums, vec real) {
    const vec steps = v_mul(v_to_floats(sums), real);
#ifdef __aarch64__ /* this maximum replaces a NaN */
    return (ivec)vcvtnq_s32_f32(vmaxnmq_f32(NEON(steps), vdupq_n_f32(-512.0f)));
#else
    return nearest_even(steps);
#endif
}

typedef struct {
    int16x8_t offset;
    int8x16_t lowest, highest;
} byte_limits;

CIRCLET_INLINE byte_limits limits_of(const circlet_int8_output *p, const int are_doubled) {
    const byte_limits limits = {vdupq_n_s16((int16_t)p->zero_point), vdupq_n_s8((int8_t)p->lowest),
                                vdupq_n_s8((int8_t)p->highest)};
    (void)are_doubled;
    return limits;
}

CIRCLET_INLINE quad narrow_steps(const ivec *steps, const byte_limits *limits,
                                 const int are_doubled) {
    int8x8_t halves[2];
    UNROLL for (int i = 0; i < 2; i++) {
        const int32x4_t a = (int32x4_t)steps[2 * i], b = (int32x4_t)steps[2 * i + 1];
        const int16x8_t packed = are_doubled
                                     ? vcombine_s16(vqrshrn_n_s32(a, 1), vqrshrn_n_s32(b, 1))
                                     : vcombine_s16(vqmovn_s32(a), vqmovn_s32(b));
        halves[i] = vqmovn_s16(vqaddq_s16(packed, limits->offset));
    }
    const int8x16_t bytes = vcombine_s8(halves[0], halves[1]);
    return (quad)vminq_s8(vmaxq_s8(bytes, limits->lowest), limits->highest);
}

CIRCLET_INLINE uint64_t bits_within(quad x, quad lowest, quad highest) {
    const quad places = {1, 2, 4, 8, 16, 32, 64, -128, 1, 2, 4, 8, 16, 32, 64, -128};
    const uint8x16_t bits = (uint8x16_t)((quad)((x >= lowest) & (x <= highest)) & places);
    const uint64x2_t halves = vpaddlq_u32(vpaddlq_u16(vpaddlq_u8(bits)));
    return vgetq_lane_u64(halves, 0) | vgetq_lane_u64(halves, 1) << 8;
}

CIRCLET_INLINE quad larger_bytes(quad a, quad b) {
    return (quad)vmaxq_s8((int8x16_t)a, (int8x16_t)b);
}

CIRCLET_INLINE void zip_sixteen(uint32_t *words, const uint8_t *const *runs) {
    const uint8x16x4_t all = {
        {vld1q_u8(runs[0]), vld1q_u8(runs[1]), vld1q_u8(runs[2]), vld1q_u8(runs[3])}};
    vst4q_u8((uint8_t *)words, all);
}

#ifdef __aarch64__
#define LOOKS_UP_QUADS

/* An instruction looks among 64 bytes, and leaves alone what lies beyond them. */
CIRCLET_INLINE quad look_up_quad(const uint8_t *table, quad indices) {
    uint8x16_t found = vdupq_n_u8(0);
    UNROLL for (int first = 0; first < 256; first += 64) {
        found = vqtbx4q_u8(found, vld1q_u8_x4(table + first),
                           (uint8x16_t)(indices ^ splat_quad(first)));
    }
    return (quad)found;
}
#endif
