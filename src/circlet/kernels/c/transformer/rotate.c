/* The rotary embedding, and its gradient. */
#include "../functions.h"

typedef struct {
    const float *x, *cosines, *sines;
    float *out;
} rotated_row;

/* `count` pairs, whose first values start at `a` and whose second ones at `b`. */
CIRCLET_INLINE void rotate_pairs(rotated_row r, int32_t a, int32_t b, int count, int is_gradient) {
    const vec first = v_load_n(r.x + a, count), second = v_load_n(r.x + b, count);
    const vec sine_a = negate(v_load_n(r.sines + a, count)), sine_b = v_load_n(r.sines + b, count);
    const vec into_first = v_mul(second, is_gradient ? sine_b : sine_a);
    const vec into_second = v_mul(first, is_gradient ? sine_a : sine_b);
    v_store_n(r.out + a, v_fma(first, v_load_n(r.cosines + a, count), into_first), count);
    v_store_n(r.out + b, v_fma(second, v_load_n(r.cosines + b, count), into_second), count);
}

static void rotate_neighbours(rotated_row r, int32_t width, int is_gradient) {
    for (int32_t a = 0; a < width; a += 2) {
        const float first = r.x[a], second = r.x[a + 1];
        const float sine_a = -r.sines[a], sine_b = r.sines[a + 1];
        r.out[a] = first * r.cosines[a] + second * (is_gradient ? sine_b : sine_a);
        r.out[a + 1] = second * r.cosines[a + 1] + first * (is_gradient ? sine_a : sine_b);
    }
}

/* A unit is one row. */
CIRCLET_KERNEL(rotate) {
    const circlet_rotate *p = (const circlet_rotate *)params;
    const int32_t half = p->width / 2;
    (void)scratch;
    for (int32_t unit = begin; unit < end; unit++) {
        rotated_row r = {(const float *)operands[CIRCLET_ROTATE_X],
                         (const float *)operands[CIRCLET_ROTATE_COSINES],
                         (const float *)operands[CIRCLET_ROTATE_SINES],
                         (float *)operands[CIRCLET_ROTATE_OUT]};
        for (int32_t axis = p->rank - 1, rest = unit; axis >= 0; rest /= p->rows[axis--].size) {
            const circlet_axis loop = p->rows[axis];
            const ptrdiff_t index = rest % loop.size;
            r.x += index * loop.a;
            r.out += index * loop.c;
            r.cosines += index * loop.b;
            r.sines += index * loop.b;
        }
        if (p->is_interleaved) {
            rotate_neighbours(r, p->width, p->is_gradient);
            continue;
        }
        int32_t at = 0;
        for (; at + LANES <= half; at += LANES)
            rotate_pairs(r, at, half + at, LANES, p->is_gradient);
        if (at < half) rotate_pairs(r, at, half + at, half - at, p->is_gradient);
    }
}
