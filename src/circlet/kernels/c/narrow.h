/* Reading a frozen weight in the type that its file stores. A new type is a case of read_value,
 * and of read_vector in narrow_vectors.h. */
#ifndef CIRCLET_NARROW_H
#define CIRCLET_NARROW_H

#include "params.h"
#include "simd.h"

typedef struct {
    const void *values;
    const float *scales, *zero_points; /* either may be null */
    circlet_narrow form;
} narrow_weight;

/* How far a step along some axis moves among the values, and among the scales. */
typedef struct {
    ptrdiff_t value, scale;
} narrow_stride;

CIRCLET_INLINE narrow_weight narrow_weight_of(const circlet_narrow *form, const void *values,
                                              const void *scales) {
    narrow_weight w;
    w.values = values;
    w.scales = (const float *)scales;
    w.zero_points = form->has_zero_points ? w.scales + form->channels : NULL; /* not for blocks */
    w.form = *form;
    return w;
}

CIRCLET_INLINE int32_t channel_of(const narrow_weight *w, ptrdiff_t at) {
    return w->form.channels > 1 ? (int32_t)at / w->form.run % w->form.channels : 0;
}

/* Calls function(..., type) with the type as a constant, so that its loops hold no decision. */
#define WITH_CONSTANT_TYPE(type, function, ...)                                                    \
    switch (type) {                                                                                \
    case CIRCLET_STORED_FLOAT16: function(__VA_ARGS__, CIRCLET_STORED_FLOAT16); break;             \
    case CIRCLET_STORED_BFLOAT16: function(__VA_ARGS__, CIRCLET_STORED_BFLOAT16); break;           \
    case CIRCLET_STORED_INT8: function(__VA_ARGS__, CIRCLET_STORED_INT8); break;                   \
    case CIRCLET_STORED_UINT8: function(__VA_ARGS__, CIRCLET_STORED_UINT8); break;                 \
    }

CIRCLET_INLINE int has_scales(const int type) { return type >= CIRCLET_STORED_INT8; }

CIRCLET_INLINE float float_of_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

#define SMALLEST_FLOAT16 5.9604644775390625e-8f /* 2^-24 */

CIRCLET_INLINE float float_of_half(uint32_t half) {
    const uint32_t size = half & 0x7fffu, sign = (half ^ size) << 16;
    if (size - 0x400u < 0x7800u) return float_of_bits(sign | ((size << 13) + (112u << 23)));
    if (size >= 0x7c00u) return float_of_bits(sign | size << 13 | 0x7f800000u);
    return (float)size * (sign ? -SMALLEST_FLOAT16 : SMALLEST_FLOAT16);
}

/* Before its zero point and scale. */
CIRCLET_INLINE float read_value(const void *values, ptrdiff_t at, const int type) {
    switch (type) {
    case CIRCLET_STORED_FLOAT16: return float_of_half(((const uint16_t *)values)[at]);
    case CIRCLET_STORED_BFLOAT16:
        return float_of_bits((uint32_t)((const uint16_t *)values)[at] << 16);
    case CIRCLET_STORED_INT8: return ((const int8_t *)values)[at];
    default: return ((const uint8_t *)values)[at];
    }
}

CIRCLET_INLINE void widen_values(float *to, const narrow_weight *w, ptrdiff_t at, int32_t channel,
                                 narrow_stride stride, int32_t count, const int type) {
    const void *values = w->values;
    const float *scales = w->scales, *zeros = w->zero_points, *const end = to + count;
    if (!has_scales(type)) {
        for (; to != end; at += stride.value) *to++ = read_value(values, at, type);
    } else if (zeros) {
        for (; to != end; at += stride.value, channel += stride.scale) {
            *to++ = (read_value(values, at, type) - zeros[channel]) * scales[channel];
        }
    } else {
        for (; to != end; at += stride.value, channel += stride.scale) {
            *to++ = read_value(values, at, type) * scales[channel];
        }
    }
}

#if LANES > 1
#include "narrow_vectors.h"
#endif

#if defined(KERNEL_SET) && !defined(HELIUM) /* an export has no such weights */
#define READS_BLOCKS
#include "narrow_blocks.h"
#endif

CIRCLET_INLINE void widen_line_as(float *to, const narrow_weight *w, ptrdiff_t at,
                                  narrow_stride stride, int32_t count, const int type) {
    const int32_t channel = has_scales(type) ? channel_of(w, at) : 0;
    int32_t done = 0;
#if LANES > 1
    for (; stride.value == 1 && done + LANES <= count; done += LANES) {
        vec value = read_vector(w->values, at + done, type);
        if (has_scales(type)) {
            const int32_t own = channel + done * (int32_t)stride.scale;
            value = on_grid(value, grid_along(w, own, stride.scale, LANES));
        }
        v_store(to + done, value);
    }
#endif
    widen_values(to + done, w, at + done, channel + done * (int32_t)stride.scale, stride,
                 count - done, type);
}

/* to[i] is the real number that value `at` + i * stride stands for. */
CIRCLET_OUTLINE void widen_line(float *to, const narrow_weight *w, ptrdiff_t at,
                                const narrow_stride *stride, int32_t count) {
    WITH_CONSTANT_TYPE(w->form.type, widen_line_as, to, w, at, *stride, count)
#ifdef READS_BLOCKS
    WITH_CONSTANT_BLOCKS(w->form.type, widen_block_line, to, w, at, stride->value, count)
#endif
}

#endif
