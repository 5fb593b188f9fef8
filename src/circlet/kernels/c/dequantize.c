/* From the narrow types that files store to float32. A unit is CIRCLET_PIECE values. */
#include "params.h"
#include "simd.h"

/* From float16. */
CIRCLET_KERNEL(widen_halves) {
    const int32_t stop = min_int(end * CIRCLET_PIECE, ((const circlet_dequantize *)params)->count);
    const uint16_t *halves = (const uint16_t *)operands[CIRCLET_UNARY_X];
    float *out = (float *)operands[CIRCLET_UNARY_OUT];
    (void)scratch;
    for (int32_t i = begin * CIRCLET_PIECE; i < stop; i++) {
        const uint32_t size = halves[i] & 0x7fffu;
        const uint32_t bits =
            size >= 0x7c00u ? size << 13 | 0x7f800000u : (size << 13) + (112u << 23);
        float value;
        memcpy(&value, &bits, sizeof value);
        if (size < 0x400u) value = (float)size * 5.9604644775390625e-8f; /* 2^-24 */
        out[i] = halves[i] & 0x8000u ? -value : value;
    }
}

/* From int8. */
CIRCLET_KERNEL(dequantize) {
    const circlet_dequantize p = *(const circlet_dequantize *)params;
    const int32_t stop = min_int(end * CIRCLET_PIECE, p.count);
    const int8_t *bytes = (const int8_t *)operands[CIRCLET_DEQUANTIZE_X];
    const float *scales = (const float *)operands[CIRCLET_DEQUANTIZE_SCALES],
                *zeros = (const float *)operands[CIRCLET_DEQUANTIZE_ZERO_POINTS];
    float *out = (float *)operands[CIRCLET_DEQUANTIZE_OUT];
    (void)scratch;
    for (int32_t i = begin * CIRCLET_PIECE; i < stop;) {
        /* Up to the end of a run of one channel; or, where runs are single, of all channels. */
        const int32_t channel = i / p.run % p.channels;
        const int32_t last =
            min_int(i + (p.run > 1 ? p.run - i % p.run : p.channels - channel), stop);
        for (int32_t c = channel; i < last; c += LANES) {
            const int count = min_int(LANES, last - i);
            const vec scale = p.run > 1 ? v_splat(scales[channel]) : v_load_n(scales + c, count);
            const vec zero = p.run > 1 ? v_splat(zeros[channel]) : v_load_n(zeros + c, count);
            const vec steps = v_sub(v_to_floats(v_load_bytes(bytes + i, count)), zero);
            v_store_n(out + i, v_mul(steps, scale), count);
            i += count;
        }
    }
}
