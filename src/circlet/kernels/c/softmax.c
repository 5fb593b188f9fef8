/* Softmax and cross-entropy over rows of logits. */
#include "params.h"
#include "simd.h"

/* Whole vectors get loops of their own, without masks. A board spares that code. */
#define SKIPS_MASKS (LANES > 1 && VECTOR_REGISTERS >= 16)

CIRCLET_INLINE vec load_logits(const float *from, int count) {
    return v_select(v_first_lanes(count), v_load_n(from, count), v_splat(-INFINITY));
}

static float row_maximum(const float *logits, int32_t classes) {
    vec largest = v_splat(-INFINITY);
    int32_t c = 0;
    for (; SKIPS_MASKS && c + 2 * LANES <= classes; c += 2 * LANES) {
        largest = v_max(largest, v_max(v_load(logits + c), v_load(logits + c + LANES)));
    }
    for (; c < classes; c += LANES) {
        largest = v_max(largest, load_logits(logits + c, min_int(LANES, classes - c)));
    }
    return v_max_lanes(largest);
}

/* Returns the sum of e^(logit - shift), and stores the terms unless `terms` is null. */
static float exponentiate(float *terms, const float *logits, int32_t classes, float shift) {
    vec total = v_zero();
    int32_t c = 0;
    for (; SKIPS_MASKS && c + LANES <= classes; c += LANES) {
        vec term = v_exp_nonpositive(v_sub(v_load(logits + c), v_splat(shift)));
        if (terms) v_store(terms + c, term);
        total = v_add(total, term);
    }
    for (; c < classes; c += LANES) {
        int count = min_int(LANES, classes - c);
        vec term = v_exp_nonpositive(v_sub(load_logits(logits + c, count), v_splat(shift)));
        if (terms) v_store_n(terms + c, term, count);
        total = v_add(total, term);
    }
    return v_sum_lanes(total);
}

static void scaled_softmax(float *out, const float *logits, int32_t classes, float scale) {
    vec share = v_splat(scale / exponentiate(out, logits, classes, row_maximum(logits, classes)));
    int32_t c = 0;
    for (; SKIPS_MASKS && c + LANES <= classes; c += LANES) {
        v_store(out + c, v_mul(v_load(out + c), share));
    }
    for (; c < classes; c += LANES) {
        int count = min_int(LANES, classes - c);
        v_store_n(out + c, v_mul(v_load_n(out + c, count), share), count);
    }
}

CIRCLET_KERNEL(softmax) {
    const int32_t classes = ((const circlet_rows *)params)->classes;
    (void)scratch;
    for (ptrdiff_t row = begin; row < end; row++) {
        const float *logits = (const float *)operands[CIRCLET_UNARY_X] + row * classes;
        scaled_softmax((float *)operands[CIRCLET_UNARY_OUT] + row * classes, logits, classes, 1.0f);
    }
}

static float soft_label_loss(const float *logits, const float *labels, int32_t classes,
                             float largest, float log_total) {
    vec loss = v_zero();
    for (int32_t c = 0; c < classes; c += LANES) {
        int count = min_int(LANES, classes - c);
        vec label = v_load_n(labels + c, count);
        vec gap = v_sub(v_splat(largest), v_load_n(logits + c, count));
        /* A class masked with -infinity costs nothing unless it is asked for. */
        gap = v_select(v_equal(label, v_zero()), v_zero(), gap);
        loss = v_fma(label, v_add(gap, v_splat(log_total)), loss);
    }
    return v_sum_lanes(loss);
}

/* Gives one loss per row. */
CIRCLET_KERNEL(cross_entropy) {
    const circlet_rows *p = (const circlet_rows *)params;
    float *losses = (float *)operands[CIRCLET_LOSS_OUT];
    (void)scratch;
    for (ptrdiff_t row = begin; row < end; row++) {
        const float *logits = (const float *)operands[CIRCLET_LOSS_LOGITS] + row * p->classes;
        float largest = row_maximum(logits, p->classes);
        float log_total = logf(exponentiate(NULL, logits, p->classes, largest));
        if (p->sparse) {
            losses[row] =
                largest - logits[((const int32_t *)operands[CIRCLET_LOSS_LABELS])[row]] + log_total;
        } else {
            const float *labels = (const float *)operands[CIRCLET_LOSS_LABELS] + row * p->classes;
            losses[row] = soft_label_loss(logits, labels, p->classes, largest, log_total);
        }
    }
}

static void soft_label_gradient(float *out, const float *logits, const float *labels,
                                int32_t classes, float scale) {
    vec mass = v_zero();
    for (int32_t c = 0; c < classes; c += LANES) {
        mass = v_add(mass, v_load_n(labels + c, min_int(LANES, classes - c)));
    }
    scaled_softmax(out, logits, classes, scale * v_sum_lanes(mass));
    for (int32_t c = 0; c < classes; c += LANES) {
        int count = min_int(LANES, classes - c);
        vec label = v_load_n(labels + c, count);
        v_store_n(out + c, v_fma(label, v_splat(-scale), v_load_n(out + c, count)), count);
    }
}

CIRCLET_KERNEL(cross_entropy_gradient) {
    const circlet_rows *p = (const circlet_rows *)params;
    (void)scratch;
    for (ptrdiff_t row = begin; row < end; row++) {
        const float *logits = (const float *)operands[CIRCLET_LOSS_LOGITS] + row * p->classes;
        const float scale = ((const float *)operands[CIRCLET_LOSS_DY])[row];
        float *out = (float *)operands[CIRCLET_LOSS_OUT] + row * p->classes;
        if (p->sparse) {
            scaled_softmax(out, logits, p->classes, scale);
            out[((const int32_t *)operands[CIRCLET_LOSS_LABELS])[row]] -= scale;
        } else {
            const float *labels = (const float *)operands[CIRCLET_LOSS_LABELS] + row * p->classes;
            soft_label_gradient(out, logits, labels, p->classes, scale);
        }
    }
}
