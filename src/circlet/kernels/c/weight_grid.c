/* Float masters as saving will store them: on their file's scale, or the least one that holds them.
 * The weights are [outer, channels, inner], and a unit is a channel. */
#include "requantize.h"

typedef struct {
    float low, high;
} weight_ends;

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

CIRCLET_KERNEL(weight_scales) {
    const circlet_round_weights *p = (const circlet_round_weights *)params;
    (void)scratch;
    for (ptrdiff_t channel = begin; channel < end; channel++) {
        const float *limits = (const float *)operands[CIRCLET_GRID_LIMITS] + 3 * channel;
        const float *values = (const float *)operands[CIRCLET_GRID_VALUES] + channel * p->inner;
        ((float *)operands[CIRCLET_GRID_OUT])[channel] =
            fitted_scale(p, ends_of_channel(p, values), limits);
    }
}

CIRCLET_KERNEL(weight_codes) {
    const circlet_round_weights p = *(const circlet_round_weights *)params;
    const ptrdiff_t stride = (ptrdiff_t)p.channels * p.inner;
    (void)scratch;
    for (ptrdiff_t channel = begin; channel < end; channel++) {
        const float *values = (const float *)operands[CIRCLET_CODING_VALUES] + channel * p.inner;
        int8_t *out = (int8_t *)operands[CIRCLET_CODING_OUT] + channel * p.inner;
        const vec scale = v_splat(((const float *)operands[CIRCLET_CODING_SCALES])[channel]);
        for (ptrdiff_t row = 0; row < p.outer * stride; row += stride) {
            for (int32_t i = 0; i < p.inner; i += LANES) {
                const int count = min_int(LANES, p.inner - i);
                const ivec steps = nearest_even(v_div(v_load_n(values + row + i, count), scale));
                v_store_bytes(out + row + i, i_add(steps, i_splat(p.zero_point)), count);
            }
        }
    }
}
