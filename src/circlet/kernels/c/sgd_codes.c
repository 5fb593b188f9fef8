/* SGD on a weight that is held as int8 codes. Each step is rounded to whole codes at random, so
 * that its mean is the exact step. */
#include "noise.h"
#include "params.h"
#include "simd.h"

/* The bits after the point. With these, 255 codes and the noise still fit an int32. */
#define STEP_FRACTION_BITS 23
#define STEEPEST_DESCENT 1e30f

/* Codes per unit of gradient. It is finite for any scale, so that a gradient of 0 gives no NaN. */
static inline float codes_per_gradient(float rate, float scale) {
    const float descent = scale != 0.0f ? -rate / scale : 0.0f;
    return fabsf(descent) < STEEPEST_DESCENT ? descent : copysignf(STEEPEST_DESCENT, descent);
}

/* The step is rounded apart from the code, in whose sum a float would lose the small ones. */
static inline int32_t rounded_at_random(float step, uint32_t noise) {
    const float size = fabsf(step) < 255.0f ? fabsf(step) : 255.0f;
    const int32_t fixed = (int32_t)(size * (float)(1 << STEP_FRACTION_BITS) + 0.5f);
    const int32_t chance = (int32_t)(noise >> (32 - STEP_FRACTION_BITS));
    const int32_t whole = (fixed + chance) >> STEP_FRACTION_BITS;
    return step < 0.0f ? -whole : whole;
}

CIRCLET_KERNEL(sgd_codes) {
    const circlet_sgd_codes p = *(const circlet_sgd_codes *)params;
    const circlet_scalars now = *(const circlet_scalars *)operands[CIRCLET_CODES_SCALARS];
    const float *gradients = (const float *)operands[CIRCLET_CODES_GRADIENTS];
    const float *scales = (const float *)operands[CIRCLET_CODES_SCALES];
    const int32_t *limits = (const int32_t *)operands[CIRCLET_CODES_LIMITS];
    const int32_t lowest = limits[0], highest = limits[1];
    const int32_t stop = min_int(end * CIRCLET_PIECE, p.count);
    const float decay = -now.learning_rate * p.weight_decay;
    int8_t *codes = (int8_t *)operands[CIRCLET_CODES_WEIGHTS];
    (void)scratch;
    for (int32_t i = begin * CIRCLET_PIECE; i < stop;) {
        const int32_t run = i / p.form.run, channel = run % p.form.channels;
        const int32_t run_stop = min_int((run + 1) * p.form.run, stop);
        const float descent = codes_per_gradient(now.learning_rate, scales[channel]);
        const float zero_point = p.form.has_zero_points ? scales[p.form.channels + channel] : 0.0f;
        for (; i < run_stop; i++) {
            const float step = descent * gradients[i] + decay * ((float)codes[i] - zero_point);
            const uint32_t noise = noise_at(now.noise, (uint32_t)(p.first + i));
            const int32_t code = codes[i] + rounded_at_random(step, noise);
            codes[i] = (int8_t)(code < lowest ? lowest : min_int(code, highest));
        }
    }
}
