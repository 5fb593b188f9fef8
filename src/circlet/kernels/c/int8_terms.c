/* What an integer layer takes besides its codes, where that depends on weights in training. */
#include "params.h"
#include "simd.h"

/* A channel's weight scale. It is raised where the bias would not fit, as saving raises it. The
 * codes stay, since their products are then nothing beside the bias. */
static float scale_with_room(const circlet_int8_terms *p, void *const *operands, int32_t channel) {
    const float *bias = (const float *)operands[CIRCLET_TERMS_BIAS];
    const float own = ((const float *)operands[CIRCLET_TERMS_SCALES])[channel * p->scale_stride];
    const float needed = bias ? fabsf(bias[channel]) * p->scale_for_bias : 0.0f;
    return needed > own ? needed : own;
}

/* These two have one unit. */
CIRCLET_KERNEL(int8_bias) {
    const circlet_int8_terms *p = (const circlet_int8_terms *)params;
    const float *bias = (const float *)operands[CIRCLET_TERMS_BIAS];
    (void)begin, (void)end, (void)scratch;
    for (int32_t channel = 0; channel < p->channels; channel++) {
        const float steps =
            bias[channel] / (p->input_scale * scale_with_room(p, operands, channel));
        ((int32_t *)operands[CIRCLET_TERMS_OUT])[channel] =
            fabsf(steps) < 2e9f ? (int32_t)rintf(steps) : 0; /* not if the scale vanished */
    }
}

/* From the bits, since a board has doubles only in software. */
static circlet_factor fixed_point_factor(double real) {
    circlet_factor f = {0, 0};
    uint64_t bits;
    memcpy(&bits, &real, sizeof bits);
    const uint32_t rounded = ((uint32_t)(bits >> 21) & 0x7fffffffu) / 2 + (bits >> 21 & 1);
    const uint32_t is_full = rounded >> 30;
    const int32_t exponent = (int32_t)(bits >> 52 & 0x7ff) - 1022 + (int32_t)is_full;
    if (exponent >= -31) {
        f.multiplier = (int32_t)((rounded + (1u << 30)) >> is_full);
        f.exponent = min_int(exponent, 30);
    }
    return f;
}

CIRCLET_KERNEL(int8_trained_factors) {
    const circlet_int8_terms *p = (const circlet_int8_terms *)params;
    const double ratio = (double)p->input_scale / (double)p->output_scale;
    int32_t *table = (int32_t *)operands[CIRCLET_TERMS_OUT];
    (void)begin, (void)end, (void)scratch;
    for (int32_t channel = 0; channel < p->channels; channel++) {
        const float scale = scale_with_room(p, operands, channel);
        circlet_factor f = {0, 0};
        if (p->is_exact) {
            const double real = (double)p->input_scale * (double)scale / (double)p->output_scale;
            memcpy(table + 2 * channel, &real, sizeof real);
            continue;
        }
        if (p->rounds_as_onnx) {
            const float real = p->input_scale * scale / p->output_scale;
            memcpy(&f.multiplier, &real, sizeof real);
        } else {
            f = fixed_point_factor(ratio * (double)scale);
        }
        table[channel] = f.multiplier;
        table[p->channels + channel] = f.exponent;
    }
}
