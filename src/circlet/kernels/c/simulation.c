/* The effect of int8 on a tensor that trains in float32, and the range that its scale follows.
 * A range is the two floats (-lowest, highest), neither of them negative. */
#include "params.h"
#include "simd.h"

/* Operands: input, range, output. A unit is CIRCLET_PIECE values. */
CIRCLET_KERNEL(fake_quantize) {
    const int32_t stop = min_int(end * CIRCLET_PIECE, ((const circlet_ranges *)params)->count);
    const float *range = (const float *)operands[1];
    const float span = range[0] + range[1];
    const float step = (span > CIRCLET_SMALLEST_SPAN ? span : CIRCLET_SMALLEST_SPAN) / 255.0f;
    const vec scale = v_splat(step), inverse = v_splat(1.0f / step);
    const vec low = v_round(v_splat(-range[0] / step)), high = v_add(low, v_splat(255.0f));
    (void)scratch;
    for (int32_t i = begin * CIRCLET_PIECE; i < stop; i += LANES) {
        const int count = min_int(LANES, stop - i);
        const vec steps = v_mul(v_load_n((const float *)operands[0] + i, count), inverse);
        v_store_n((float *)operands[2] + i, v_mul(v_round(v_clamp(steps, low, high)), scale),
                  count);
    }
}

/* Operands: input, its range. There is one unit. */
CIRCLET_KERNEL(observe) {
    const int32_t size = ((const circlet_ranges *)params)->count;
    vec below = v_zero(), above = v_zero();
    (void)begin, (void)end, (void)scratch;
    for (int32_t i = 0; i < size; i += LANES) {
        const vec values = v_load_n((const float *)operands[0] + i, min_int(LANES, size - i));
        below = v_max(below, v_sub(v_zero(), values));
        above = v_max(above, values);
    }
    ((float *)operands[1])[0] = v_max_lanes(below);
    ((float *)operands[1])[1] = v_max_lanes(above);
}

/* The accumulate kernel, with the maximum for the sum. There is one unit. */
CIRCLET_KERNEL(accumulate_largest) {
    const float *seen = (const float *)operands[CIRCLET_A];
    float *kept = (float *)operands[CIRCLET_OUT];
    const int32_t adds = *(const int32_t *)operands[CIRCLET_ACCUMULATE];
    (void)begin, (void)end, (void)scratch;
    for (int32_t i = 0; i < ((const circlet_ranges *)params)->count; i++) {
        kept[i] = adds && kept[i] > seen[i] ? kept[i] : seen[i];
    }
}

/* Operands: what each lane saw, the ranges. They grow at once and shrink slowly. There is one unit.
 */
CIRCLET_KERNEL(track_ranges) {
    const circlet_ranges *p = (const circlet_ranges *)params;
    const float *seen = (const float *)operands[0];
    float *ranges = (float *)operands[1];
    (void)begin, (void)end, (void)scratch;
    for (int32_t i = 0; i < p->count; i++) {
        float largest = 0.0f;
        for (ptrdiff_t copy = 0; copy < p->copies; copy++) {
            const float value = seen[copy * p->copy_stride + i];
            if (value > largest && value < CIRCLET_LARGEST_UPDATE) largest = value;
        }
        ranges[i] = largest > ranges[i] ? largest : ranges[i] + p->rate * (largest - ranges[i]);
    }
}
