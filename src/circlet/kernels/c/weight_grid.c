/* Float masters as saving will store them: on their file's scale, or the least one that holds them.
 * The weights are [outer, channels, inner], and a unit is a channel. */
#include "requantize.h"

typedef struct {
    float low, high;
} weight_ends;

#if LANES == 1
/* A core may have floats only in software, so these two work on their bits. */
#define SIGN_BIT 0x80000000u
#define LEADING_ONE 0x800000u

CIRCLET_INLINE uint32_t bits_at(const float *value) {
    uint32_t bits;
    memcpy(&bits, value, sizeof bits);
    return bits;
}

/* They include 0. */
static weight_ends ends_of_channel(const circlet_round_weights *p, const float *values) {
    const ptrdiff_t stride = (ptrdiff_t)p->channels * p->inner;
    uint32_t lowest = SIGN_BIT;
    int32_t highest = 0;
    weight_ends ends;
    for (ptrdiff_t row = 0; row < p->outer * stride; row += stride) {
        for (const float *value = values + row; value < values + row + p->inner; value++) {
            const uint32_t bits = bits_at(value);
            lowest = bits > lowest ? bits : lowest;
            highest = max_int((int32_t)bits, highest);
        }
    }
    memcpy(&ends.low, &lowest, sizeof lowest);
    memcpy(&ends.high, &highest, sizeof highest);
    return ends;
}

/* No value is more than 255 times the scale, which is a normal number. */
static void code_channel(const circlet_round_weights *p, int8_t *out, const float *values,
                         const float *scale) {
    const ptrdiff_t stride = (ptrdiff_t)p->channels * p->inner;
    const uint32_t divisor = bits_at(scale) % LEADING_ONE + LEADING_ONE;
    const uint32_t inverse = (uint32_t)(((uint64_t)1 << 54) / divisor);
    const int32_t exponent = (int32_t)(bits_at(scale) / LEADING_ONE);
    for (ptrdiff_t row = 0; row < p->outer * stride; row += stride) {
        for (ptrdiff_t i = row; i < row + p->inner; i++) {
            const uint32_t bits = bits_at(values + i);
            /* The quotient of the mantissas, with 30 bits after the point. */
            const uint32_t quotient = (uint32_t)((uint64_t)(bits << 8 | SIGN_BIT) * inverse >> 32);
            const int32_t shift = min_int(29 + exponent - (int32_t)(bits >> 23 & 0xff), 31);
            const int32_t steps = (int32_t)((quotient >> shift) + 1) >> 1;
            out[i] = (int8_t)(p->zero_point + (bits & SIGN_BIT ? -steps : steps));
        }
    }
}
#else
/* They include 0. */
static weight_ends ends_of_channel(const circlet_round_weights *p, const float *values) {
    const ptrdiff_t stride = (ptrdiff_t)p->channels * p->inner;
    vec lows = v_zero(), highs = v_zero();
    weight_ends ends;
    for (ptrdiff_t row = 0; row < p->outer * stride; row += stride) {
        for (int32_t i = 0; i < p->inner; i += LANES) {
            const vec value = v_load_n(values + row + i, min_int(LANES, p->inner - i));
            lows = v_min(lows, value);
            highs = v_max(highs, value);
        }
    }
    ends.low = -v_max_lanes(v_sub(v_zero(), lows));
    ends.high = v_max_lanes(highs);
    return ends;
}

static void code_channel(const circlet_round_weights *p, int8_t *out, const float *values,
                         const float *scale) {
    const ptrdiff_t stride = (ptrdiff_t)p->channels * p->inner;
    const vec divisor = v_splat(*scale);
    for (ptrdiff_t row = 0; row < p->outer * stride; row += stride) {
        for (int32_t i = 0; i < p->inner; i += LANES) {
            const int count = min_int(LANES, p->inner - i);
            const ivec steps = nearest_even(v_div(v_load_n(values + row + i, count), divisor));
            v_store_bytes(out + row + i, i_add(steps, i_splat(p->zero_point)), count);
        }
    }
}
#endif

static float fitted_scale(const circlet_round_weights *p, weight_ends ends, const float *limits) {
    float needed = (ends.high - ends.low) / (limits[2] - limits[1]);
    if (p->keeps_zero_point) {
        const float below = ends.low / limits[1], above = ends.high / limits[2];
        needed = below > above ? below : above;
    }
    return needed > limits[0] ? needed : limits[0];
}

CIRCLET_KERNEL(round_weights) {
    const circlet_round_weights p = *(const circlet_round_weights *)params;
    const ptrdiff_t stride = (ptrdiff_t)p.channels * p.inner;
    (void)scratch;
    for (ptrdiff_t channel = begin; channel < end; channel++) {
        const float *limits = (const float *)operands[CIRCLET_GRID_LIMITS] + 3 * channel;
        const float *values = (const float *)operands[CIRCLET_GRID_VALUES] + channel * p.inner;
        float *out = (float *)operands[CIRCLET_GRID_OUT] + channel * p.inner;
        const weight_ends ends = ends_of_channel(&p, values);
        const vec scale = v_splat(fitted_scale(&p, ends, limits));
        const vec last = v_add(v_round(v_div(v_splat(ends.low), scale)),
                               v_round(v_splat(limits[2] - limits[1])));
        for (ptrdiff_t row = 0; row < p.outer * stride; row += stride) {
            for (int32_t i = 0; i < p.inner; i += LANES) {
                const int count = min_int(LANES, p.inner - i);
                const vec steps = v_round(v_div(v_load_n(values + row + i, count), scale));
                v_store_n(out + row + i, v_mul(v_min(steps, last), scale), count);
            }
        }
    }
}

/* Where channels lie side by side, as in a depthwise filter, a host takes a vector of them. */
#ifdef APPLICATION_CORE
CIRCLET_INLINE void scales_across(const circlet_round_weights *p, void *const *operands,
                                  ptrdiff_t first, int count) {
    const float *values = (const float *)operands[CIRCLET_GRID_VALUES] + first;
    vec lows = v_zero(), highs = v_zero();
    for (ptrdiff_t row = 0; row < p->outer; row++) {
        const vec value = v_load_n(values + row * p->channels, count);
        lows = v_min(lows, value);
        highs = v_max(highs, value);
    }
    for (int i = 0; i < count; i++) {
        const float *limits = (const float *)operands[CIRCLET_GRID_LIMITS] + 3 * (first + i);
        const weight_ends ends = {lows[i], highs[i]};
        ((float *)operands[CIRCLET_GRID_OUT])[first + i] = fitted_scale(p, ends, limits);
    }
}

CIRCLET_INLINE void codes_across(const circlet_round_weights *p, void *const *operands,
                                 ptrdiff_t first, int count) {
    const vec divisors = v_load_n((const float *)operands[CIRCLET_CODING_SCALES] + first, count);
    for (ptrdiff_t at = first; at < (ptrdiff_t)p->outer * p->channels; at += p->channels) {
        const vec values = v_load_n((const float *)operands[CIRCLET_CODING_VALUES] + at, count);
        const ivec steps = nearest_even(v_div(values, divisors));
        v_store_bytes((int8_t *)operands[CIRCLET_CODING_OUT] + at, steps + p->zero_point, count);
    }
}
#endif

CIRCLET_KERNEL(weight_scales) {
    const circlet_round_weights *p = (const circlet_round_weights *)params;
    (void)scratch;
#ifdef APPLICATION_CORE
    for (; p->inner == 1 && begin < end; begin += LANES) {
        scales_across(p, operands, begin, min_int(LANES, end - begin));
    }
#endif
    for (ptrdiff_t channel = begin; channel < end; channel++) {
        const float *limits = (const float *)operands[CIRCLET_GRID_LIMITS] + 3 * channel;
        const float *values = (const float *)operands[CIRCLET_GRID_VALUES] + channel * p->inner;
        ((float *)operands[CIRCLET_GRID_OUT])[channel] =
            fitted_scale(p, ends_of_channel(p, values), limits);
    }
}

CIRCLET_KERNEL(weight_codes) {
    const circlet_round_weights p = *(const circlet_round_weights *)params;
    (void)scratch;
#ifdef APPLICATION_CORE
    for (; p.inner == 1 && begin < end; begin += LANES) {
        codes_across(&p, operands, begin, min_int(LANES, end - begin));
    }
#endif
    for (ptrdiff_t channel = begin; channel < end; channel++) {
        code_channel(&p, (int8_t *)operands[CIRCLET_CODING_OUT] + channel * p.inner,
                     (const float *)operands[CIRCLET_CODING_VALUES] + channel * p.inner,
                     (const float *)operands[CIRCLET_CODING_SCALES] + channel);
    }
}
