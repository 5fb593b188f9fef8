/* The effect of int8 or int16 on a tensor that trains in float32, and on its gradient.
 * A range is the two floats (-lowest, highest), neither of them negative. */
#include "mask.h"
#include "params.h"
#include "step_end.h"

/* In steps: a value on an end of its range is not clipped, whatever its last bits. */
#define CIRCLET_RANGE_MARGIN 0.01f

/* The values of a range are `step` times the whole numbers from `first` to `steps` above it. */
typedef struct {
    float step, steps;
    vec first;
} range_grid;

CIRCLET_INLINE range_grid grid_of(const void *params, const void *operand) {
    const float *range = (const float *)operand;
    range_grid grid;
    if (((const circlet_ranges *)params)->is_wide) { /* int16 has no zero point */
        grid.steps = 65535.0f;
        grid.step = max_float(max_float(range[0], range[1]), CIRCLET_SMALLEST_SPAN) / 32768.0f;
        grid.first = v_splat(-32768.0f);
    } else {
        grid.steps = 255.0f;
        grid.step = max_float(range[0] + range[1], CIRCLET_SMALLEST_SPAN) / grid.steps;
        grid.first = v_round(v_splat(-range[0] / grid.step));
    }
    return grid;
}

/* The real value that lies `steps` above the lowest of the grid. */
CIRCLET_INLINE vec grid_value(range_grid grid, float steps) {
    return v_mul(v_add(grid.first, v_splat(steps)), v_splat(grid.step));
}

/* A unit is CIRCLET_PIECE values. */
CIRCLET_KERNEL(fake_quantize) {
    const int32_t stop = min_int(end * CIRCLET_PIECE, ((const circlet_ranges *)params)->count);
    const range_grid grid = grid_of(params, operands[CIRCLET_RANGED_RANGE]);
    const vec scale = v_splat(grid.step), inverse = v_splat(1.0f / grid.step);
    const vec last = v_add(grid.first, v_splat(grid.steps));
    (void)scratch;
    for (int32_t i = begin * CIRCLET_PIECE; i < stop; i += LANES) {
        const int count = min_int(LANES, stop - i);
        const vec steps =
            v_mul(v_load_n((const float *)operands[CIRCLET_RANGED_X] + i, count), inverse);
        const vec rounded = v_round(v_clamp(steps, grid.first, last));
        v_store_n((float *)operands[CIRCLET_RANGED_OUT] + i, v_mul(rounded, scale), count);
    }
}

/* Gives a bit for each value that the range does not clip. A unit is CIRCLET_PIECE. */
CIRCLET_KERNEL(mask_in_range) {
    const int32_t stop = min_int(end * CIRCLET_PIECE, ((const circlet_ranges *)params)->count);
    const range_grid grid = grid_of(params, operands[CIRCLET_RANGED_RANGE]);
    (void)scratch;
    write_mask((const float *)operands[CIRCLET_RANGED_X], (uint32_t *)operands[CIRCLET_RANGED_OUT],
               begin * CIRCLET_PIECE, stop, grid_value(grid, -CIRCLET_RANGE_MARGIN),
               grid_value(grid, grid.steps + CIRCLET_RANGE_MARGIN));
}

/* There is one unit. */
CIRCLET_KERNEL(range_gradient) {
    const int32_t size = ((const circlet_ranges *)params)->count;
    const range_grid grid = grid_of(params, operands[CIRCLET_RANGED_RANGE]);
    const vec low = grid_value(grid, -CIRCLET_RANGE_MARGIN);
    const vec high = grid_value(grid, grid.steps + CIRCLET_RANGE_MARGIN);
    vec below = v_zero(), above = v_zero();
    (void)begin, (void)end, (void)scratch;
    for (int32_t i = 0; i < size; i += LANES) {
        const int count = min_int(LANES, size - i);
        const vec values = v_load_n((const float *)operands[CIRCLET_RANGED_X] + i, count);
        const vec slopes = v_load_n((const float *)operands[CIRCLET_RANGED_DY] + i, count);
        below = v_sub(below, v_select(v_less(values, low), slopes, v_zero()));
        above = v_add(above, v_select(v_less(high, values), slopes, v_zero()));
    }
    ((float *)operands[CIRCLET_RANGED_OUT])[0] = v_sum_lanes(below);
    ((float *)operands[CIRCLET_RANGED_OUT])[1] = v_sum_lanes(above);
}

/* It adds up the workers' gradients. There is one unit.
 * An end moves outwards if that lowers the loss, and never inwards. Only a range that a new head
 * has inherited means nothing: the first step narrows it, and from then on it widens quickly. */
CIRCLET_KERNEL(widen_ranges) {
    const circlet_ranges *p = (const circlet_ranges *)params;
    const float *gradients = (const float *)operands[CIRCLET_WIDEN_GRADIENTS];
    const float wanted =
        p->speed * ((const circlet_scalars *)operands[CIRCLET_WIDEN_SCALARS])->learning_rate;
    const float share = wanted < p->largest_share ? wanted : p->largest_share;
    float *ranges = (float *)operands[CIRCLET_WIDEN_RANGES];
    const float *inherited = (const float *)operands[CIRCLET_WIDEN_INHERITED];
    (void)begin, (void)end, (void)scratch;
    for (int32_t row = 0; row < p->count && share > 0.0f; row += 2) {
        const int is_new = inherited[row] + inherited[row + 1] > 0.0f;
        const float growth = (is_new ? 1.0f : share) * (ranges[row] + ranges[row + 1]);
        if (is_new && ranges[row] == inherited[row] && ranges[row + 1] == inherited[row + 1]) {
            ranges[row] *= p->first_share;
            ranges[row + 1] *= p->first_share;
            continue;
        }
        for (int32_t i = row; i < row + 2; i++) {
            float total = 0.0f;
            for (ptrdiff_t copy = 0; copy < p->copies; copy++) {
                total += gradients[copy * p->copy_stride + i];
            }
            if (total < 0.0f && growth < CIRCLET_LARGEST_UPDATE) ranges[i] += growth;
        }
    }
}
