/* Quantizing samples on their way into the arena. */
#ifndef CIRCLET_ROUNDING_H
#define CIRCLET_ROUNDING_H

#include <math.h>
#include <stdint.h>
#include <string.h>

/* Adding this and truncating rounds ties away from zero; 0.5 would round 0.49999997 up too. */
#define ALMOST_HALF 0.49999997f

/* Adding this rounds a small value with ties to even, and leaves it in the sum's low bits. */
#define NO_FRACTION 12582912.0f
#define NO_FRACTION_BITS 0x4b400000

/* A signed result is meant to be read as int8. A NaN gives the lowest. */
static inline uint8_t quantize_value(float value, float scale, int32_t zero_point, int32_t lowest,
                                     int32_t rounds_as_onnx) {
    const float low = (float)(lowest - zero_point), high = low + 255.0f;
    float steps = value / scale;
    steps = steps > low ? steps : low;
    steps = steps < high ? steps : high;
    if (rounds_as_onnx) {
        int32_t bits;
        steps += NO_FRACTION;
        memcpy(&bits, &steps, sizeof bits);
        return (uint8_t)(bits - NO_FRACTION_BITS + zero_point);
    }
    return (uint8_t)((int32_t)(steps + copysignf(ALMOST_HALF, steps)) + zero_point);
}

#endif
