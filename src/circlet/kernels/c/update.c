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
        vec spread = v_add(v_sqrt(v_add(v, root_epsilon)), epsilon);
        w = v_fma(v_div(m, spread), descent, v_fma(w, decay, w));
        v_store_n(first + i, m, count);
        v_store_n(second + i, v, count);
        v_store_n(weights + i, w, count);
    }
}
