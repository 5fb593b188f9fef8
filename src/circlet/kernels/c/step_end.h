/* The end of a step, on the host and on a board: scaling and clipping the gradients, and deciding
 * whether the update may run. */
#ifndef CIRCLET_STEP_END_H
#define CIRCLET_STEP_END_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* Far enough below float32's limit that momentum and Adam's scaling cannot reach it. */
#define CIRCLET_LARGEST_UPDATE 1e32f

/* A board would have to do doubles in software. */
#ifdef CIRCLET_NORM_IN_DOUBLE
typedef double norm_real;
#define NORM_ROOT sqrt
#else
typedef float norm_real;
#define NORM_ROOT sqrtf
#endif

/* By the bits, which no compiler option can reason away. */
static inline int is_finite(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (bits & 0x7f800000u) != 0x7f800000u;
}

/* Adam moves a weight by about the rate even for a tiny gradient, so a norm counts as at least 1.
 */
static inline int update_is_safe(float rate, float norm) {
    return is_finite(norm) && rate * (norm > 1.0f ? norm : 1.0f) <= CIRCLET_LARGEST_UPDATE;
}

/* Returns their sum of squares afterwards. */
static inline float scale_gradients(float *gradients, size_t count, float share) {
    float squares = 0.0f;
    for (size_t i = 0; i < count; i++) {
        gradients[i] *= share;
        squares += gradients[i] * gradients[i];
    }
    return squares;
}

/* Clips the gradients, unless `clip_norm` is 0. Returns whether an update may use them. */
static inline int admit_gradients(float *gradients, size_t count, float squares,
                                  norm_real clip_norm, float rate) {
    norm_real norm = NORM_ROOT((norm_real)squares);
    if (clip_norm > 0 && is_finite(squares) && norm > clip_norm) {
        scale_gradients(gradients, count, (float)(clip_norm / norm));
        norm = clip_norm;
    }
    return update_is_safe(rate, (float)norm);
}

#endif
