/* Gradient accumulation and the optimizers, each one pass over all the weights. */
#include "epilogue.h"
#include "step_end.h"

/* Uses the a, output and accumulate operands. */
CIRCLET_KERNEL(accumulate) {
    const int32_t stop = min_int(end * CIRCLET_PIECE, ((const circlet_gradients *)params)->count);
    const circlet_epilogue plain = {0, 0.0f, 0.0f};
    const epilogue e = epilogue_of(&plain, operands);
    (void)scratch;
    for (int32_t i = begin * CIRCLET_PIECE; i < stop; i += LANES) {
        int count = min_int(LANES, stop - i);
        finish(&e, v_load_n((const float *)operands[CIRCLET_A] + i, count), i, count);
    }
}

/* Sums the copies of the gradients into the first, and gives each unit's sum of squares. */
CIRCLET_KERNEL(gather_gradients) {
    const circlet_gradients p = *(const circlet_gradients *)params;
    float *gradients = (float *)operands[CIRCLET_TOTAL_GRADIENTS];
    (void)scratch;
    for (int32_t unit = begin; unit < end; unit++) {
        int32_t stop = min_int((unit + 1) * CIRCLET_PIECE, p.count);
        vec squares = v_zero(), other_chain = v_zero();
        for (int32_t i = unit * CIRCLET_PIECE; i < stop; i += LANES) {
            int count = min_int(LANES, stop - i);
            vec sum = v_load_n(gradients + i, count), updated;
            for (ptrdiff_t copy = 1; copy < p.copies; copy++) {
                sum = v_add(sum, v_load_n(gradients + copy * p.copy_stride + i, count));
            }
            if (p.copies > 1) v_store_n(gradients + i, sum, count);
            updated = v_fma(sum, sum, squares);
            squares = other_chain;
            other_chain = updated;
        }
        ((float *)operands[CIRCLET_TOTAL_SQUARES])[unit] = v_sum_lanes(v_add(squares, other_chain));
    }
}

/* The guard of a fused update, which never has all gradients at once. */
CIRCLET_KERNEL(check_gradient) {
    const int32_t stop = min_int(end * CIRCLET_PIECE, ((const circlet_gradients *)params)->count);
    const float rate = ((const circlet_scalars *)operands[CIRCLET_CHECK_SCALARS])->learning_rate;
    (void)scratch;
    for (int32_t first = begin * CIRCLET_PIECE; first < stop; first += CIRCLET_PIECE) {
        vec squares = v_zero();
        for (int32_t i = first; i < min_int(first + CIRCLET_PIECE, stop); i += LANES) {
            vec gradient = v_load_n((const float *)operands[CIRCLET_CHECK_GRADIENTS] + i,
                                    min_int(LANES, stop - i));
            squares = v_fma(gradient, gradient, squares);
        }
        const float norm = sqrtf(v_sum_lanes(squares));
        if (!update_is_safe(rate, norm)) *(int32_t *)operands[CIRCLET_CHECK_FAULT] = 1;
    }
}

CIRCLET_KERNEL(sgd) {
    const circlet_sgd *p = (const circlet_sgd *)params;
    const vec descent =
        v_splat(-((const circlet_scalars *)operands[CIRCLET_UPDATE_SCALARS])->learning_rate);
    const vec momentum = v_splat(p->momentum), decay = v_splat(p->weight_decay);
    const float *gradients = (const float *)operands[CIRCLET_UPDATE_GRADIENTS];
    float *weights = (float *)operands[CIRCLET_UPDATE_WEIGHTS],
          *velocity = (float *)operands[CIRCLET_UPDATE_FIRST_MOMENTS];
    const int32_t stop = min_int(end * CIRCLET_PIECE, p->count);
    (void)scratch;
    for (int32_t i = begin * CIRCLET_PIECE; i < stop; i += LANES) {
        int count = min_int(LANES, stop - i);
        vec direction = v_load_n(gradients + i, count);
        if (velocity) {
            direction = v_fma(v_load_n(velocity + i, count), momentum, direction);
            v_store_n(velocity + i, direction, count);
        }
        const vec w = v_load_n(weights + i, count);
        v_store_n(weights + i, v_fma(v_fma(w, decay, direction), descent, w), count);
    }
}

/* 1 - beta^step, given 1 - beta. Squaring in this form loses no digits, and needs no libm. */
static float bias_correction(float rate, float step) {
    float result = 0.0f;
    for (uint32_t left = step < 4e9f ? (uint32_t)step : UINT32_MAX; left; left >>= 1) {
        if (left & 1) result += rate * (1.0f - result);
        rate *= 2.0f - rate;
    }
    return result;
}

CIRCLET_KERNEL(adam) {
    const circlet_adam *p = (const circlet_adam *)params;
    const circlet_scalars *now = (const circlet_scalars *)operands[CIRCLET_UPDATE_SCALARS];
    const float second_correction = bias_correction(p->rate2, now->step);
    const float correction = sqrtf(second_correction) / bias_correction(p->rate1, now->step);
    const vec root_epsilon = v_splat(p->root_epsilon * second_correction);
    const vec descent = v_splat(-now->learning_rate * correction);
    const vec decay = v_splat(-now->learning_rate * p->weight_decay);
    const vec rate1 = v_splat(p->rate1), rate2 = v_splat(p->rate2), epsilon = v_splat(p->epsilon);
    const float *gradients = (const float *)operands[CIRCLET_UPDATE_GRADIENTS];
    float *weights = (float *)operands[CIRCLET_UPDATE_WEIGHTS];
    float *first = (float *)operands[CIRCLET_UPDATE_FIRST_MOMENTS],
          *second = (float *)operands[CIRCLET_UPDATE_SECOND_MOMENTS];
    const int32_t stop = min_int(end * CIRCLET_PIECE, p->count);
    (void)scratch;
    for (int32_t i = begin * CIRCLET_PIECE; i < stop; i += LANES) {
        int count = min_int(LANES, stop - i);
        vec g = v_load_n(gradients + i, count), w = v_load_n(weights + i, count);
        vec m = v_load_n(first + i, count), v = v_load_n(second + i, count);
        m = v_fma(v_sub(g, m), rate1, m);
        v = v_fma(v_sub(v_mul(g, g), v), rate2, v);
        vec spread = v_add(v_sqrt_beside_division(v_add(v, root_epsilon)), epsilon);
        w = v_fma(v_div(m, spread), descent, v_fma(w, decay, w));
        v_store_n(first + i, m, count);
        v_store_n(second + i, v, count);
        v_store_n(weights + i, w, count);
    }
}

typedef struct {
    circlet_relative_adam p;
    float descent, *weights, *first, *second;
    const float *gradients;
} relative_step;

/* Adam's step, times `descent`. Returns how far the weights moved. */
static inline vec descend(const relative_step *s, ptrdiff_t at, int count, vec descent) {
    const vec g = v_load_n(s->gradients + at, count);
    vec m = v_load_n(s->first + at, count), v = v_load_n(s->second + at, count);
    m = v_fma(v_sub(g, m), v_splat(s->p.rate1), m);
    v = v_fma(v_sub(v_mul(g, g), v), v_splat(s->p.rate2), v);
    const vec move = v_mul(v_div(m, v_add(v_sqrt(v), v_splat(s->p.epsilon))), descent);
    v_store_n(s->first + at, m, count);
    v_store_n(s->second + at, v, count);
    v_store_n(s->weights + at, v_add(v_load_n(s->weights + at, count), move), count);
    return move;
}

static inline vec descent_for(const relative_step *s, vec squares) {
    const vec size = v_sqrt(v_mul(squares, v_splat(1.0f / (float)s->p.width)));
    return v_mul(v_add(size, v_splat(s->p.least_size)), v_splat(s->descent));
}

static void update_row(const relative_step *s, ptrdiff_t start) {
    const int32_t width = s->p.width;
    float *row = s->weights + start;
    vec squares = v_zero(), moved = v_zero();
    for (int32_t i = 0; i < width; i += LANES) {
        const vec w = v_load_n(row + i, min_int(LANES, width - i));
        squares = v_fma(w, w, squares);
    }
    const vec descent = descent_for(s, v_splat(v_sum_lanes(squares)));
    for (int32_t i = 0; i < width; i += LANES) {
        moved = v_add(moved, descend(s, start + i, min_int(LANES, width - i), descent));
    }
    const vec drift = v_splat(v_sum_lanes(moved) * s->p.centring / (float)width);
    for (int32_t i = 0; i < width && s->p.centring > 0; i += LANES) {
        const int count = min_int(LANES, width - i);
        v_store_n(row + i, v_sub(v_load_n(row + i, count), drift), count);
    }
}

/* A group of channels at once, so that each cache line is used whole. */
static void update_columns(const relative_step *s, int32_t first, int32_t columns) {
    const ptrdiff_t stride = s->p.channels, stop = first + stride * s->p.width;
    const vec share = v_splat(-s->p.centring / (float)s->p.width);
    float descents[CIRCLET_CHANNEL_GROUP] = {0}, moved[CIRCLET_CHANNEL_GROUP] = {0};
    for (ptrdiff_t at = first; at < stop; at += stride) {
        for (int32_t i = 0; i < columns; i += LANES) {
            const vec w = v_load_n(s->weights + at + i, min_int(LANES, columns - i));
            v_store(descents + i, v_fma(w, w, v_load(descents + i)));
        }
    }
    for (int32_t i = 0; i < columns; i += LANES) {
        v_store(descents + i, descent_for(s, v_load(descents + i)));
    }
    for (ptrdiff_t at = first; at < stop; at += stride) {
        for (int32_t i = 0; i < columns; i += LANES) {
            const vec move = descend(s, at + i, min_int(LANES, columns - i), v_load(descents + i));
            v_store(moved + i, v_add(v_load(moved + i), move));
        }
    }
    for (ptrdiff_t at = first; at < stop && s->p.centring > 0; at += stride) {
        for (int32_t i = 0; i < columns; i += LANES) {
            const int count = min_int(LANES, columns - i);
            const vec w = v_load_n(s->weights + at + i, count);
            v_store_n(s->weights + at + i, v_fma(v_load(moved + i), share, w), count);
        }
    }
}

/* A unit is a group of channels. */
CIRCLET_KERNEL(relative_adam) {
    const circlet_scalars *now = (const circlet_scalars *)operands[CIRCLET_UPDATE_SCALARS];
    relative_step s;
    (void)scratch;
    s.p = *(const circlet_relative_adam *)params;
    s.descent = -now->learning_rate * sqrtf(bias_correction(s.p.rate2, now->step)) /
                bias_correction(s.p.rate1, now->step);
    s.gradients = (const float *)operands[CIRCLET_UPDATE_GRADIENTS];
    s.weights = (float *)operands[CIRCLET_UPDATE_WEIGHTS];
    s.first = (float *)operands[CIRCLET_UPDATE_FIRST_MOMENTS];
    s.second = (float *)operands[CIRCLET_UPDATE_SECOND_MOMENTS];
    for (int32_t unit = begin; unit < end; unit++) {
        const int32_t first = unit * CIRCLET_CHANNEL_GROUP;
        const int32_t count = min_int(CIRCLET_CHANNEL_GROUP, s.p.channels - first);
        if (s.p.side_by_side) update_columns(&s, first, count);
        for (ptrdiff_t row = first; row < first + count && !s.p.side_by_side; row++) {
            update_row(&s, row * s.p.width);
        }
    }
}
