/* Pooling and means on int8, vectorized across channels. */
#include "requantize.h"
#include "window.h"

#ifdef APPLICATION_CORE
#include "int8_pool_quads.h"
#endif

/* Ties go away from zero in the file's own type, whose values are `bias` higher. */
CIRCLET_INLINE int32_t rounded_mean(int32_t sum, int32_t terms, int32_t bias) {
    sum += terms * bias;
    return (sum > 0 ? sum + terms / 2 : sum - terms / 2) / terms - bias;
}

CIRCLET_INLINE ivec rounded_means(ivec sums, int32_t terms, int32_t bias, int count) {
    int32_t lanes[LANES];
#ifdef APPLICATION_CORE
    /* A float holds such sums, and their quotients finely enough that truncating them is exact. */
    if (terms < 1 << 14) {
        const ivec own = sums + terms * bias, is_negative = own >> 31;
        const ivec nudged = own + ((terms / 2 ^ is_negative) - is_negative);
        return v_to_integers(v_div(v_to_floats(nudged), v_splat((float)terms))) - bias;
    }
#endif
    i_store(lanes, sums);
    for (int i = 0; i < count; i++) lanes[i] = rounded_mean(lanes[i], terms, bias);
    return i_load(lanes, LANES);
}

/* onnxruntime averages the real values in float32, and their rounding errors settle the ties. */
CIRCLET_INLINE ivec real_means(vec sums, int32_t terms, const circlet_int8_pool *p) {
    const vec steps = v_div(v_div(sums, v_splat((float)terms)), v_splat(p->scale));
    const int32_t zero_point = p->output.zero_point + UNSIGNED_OFFSET;
    return nearest_even(v_add(steps, v_splat((float)zero_point))) - UNSIGNED_OFFSET;
}

/* Without vectors, four channels share the loops over a window. */
CIRCLET_INLINE void pool_four(int8_t *out, const int8_t *in, const window_taps *taps,
                              const circlet_int8_pool *p, const int averages) {
    int32_t totals[4];
    const int32_t lowest = p->output.lowest, highest = p->output.highest;
    const int32_t terms = taps->rows * taps->columns, bias = p->file_bias;
    UNROLL for (int i = 0; i < 4; i++)
        totals[i] = averages ? 0 : lowest;
    for (int32_t row = 0; row < taps->rows; row++) {
        const int8_t *tap = in + (taps->corner + row * taps->down);
        for (int32_t left = taps->columns;; tap += taps->across) {
            UNROLL for (int i = 0; i < 4; i++)
                totals[i] = averages ? totals[i] + tap[i] : max_int(totals[i], tap[i]);
            if (!--left) break;
        }
    }
    UNROLL for (int i = 0; i < 4; i++) {
        if (averages) totals[i] = max_int(rounded_mean(totals[i], terms, bias), lowest);
        out[i] = (int8_t)min_int(totals[i], highest);
    }
}

/* Returns how many channels it has done. */
CIRCLET_INLINE int32_t pool_in_fours(int8_t *out, const int8_t *in, const window_taps *taps,
                                     const circlet_int8_pool *p) {
    const int32_t channels = p->window.channels & ~3;
    if (p->averages) {
        for (int32_t c = 0; c < channels; c += 4) pool_four(out + c, in + c, taps, p, 1);
    } else {
        for (int32_t c = 0; c < channels; c += 4) pool_four(out + c, in + c, taps, p, 0);
    }
    return channels;
}

/* A unit is an output pixel. */
CIRCLET_KERNEL(int8_pool) {
    const circlet_int8_pool p = *(const circlet_int8_pool *)params;
    const circlet_window *w = &p.window;
    const int8_t *in = (const int8_t *)operands[CIRCLET_UNARY_X];
    const int32_t zero_point = p.output.zero_point;
    const int in_reals = p.averages && p.output.rounds_as_onnx;
    (void)scratch;
#ifdef APPLICATION_CORE
    if (!p.averages) {
        max_pool_quads(&p, operands, begin, end);
        return;
    }
#endif
    for (int32_t unit = begin; unit < end; unit++) {
        const int32_t y = unit / w->out_width,
                      left = unit % w->out_width * w->stride_across - w->left;
        const window_rows rows = rows_under(w, y / w->out_height, y % w->out_height);
        const span inside = span_inside(left, 1, w->taps_across, w->in_width);
        const int32_t terms = (rows.taps.end - rows.taps.first) * (inside.end - inside.first);
        int8_t *out = (int8_t *)operands[CIRCLET_UNARY_OUT] + (ptrdiff_t)unit * w->channels;
        int32_t c = 0;
        if (LANES == 1 && !in_reals) {
            const window_taps taps = taps_under(w, &rows, unit % w->out_width);
            c = pool_in_fours(out, in, &taps, &p);
        }
        for (; c < w->channels; c += LANES) {
            const int count = min_int(LANES, w->channels - c);
            ivec total = i_splat(p.averages ? 0 : INT8_MIN);
            vec real_total = v_zero();
            for (int32_t ky = rows.taps.first; ky < rows.taps.end; ky++) {
                for (int32_t kx = inside.first; kx < inside.end; kx++) {
                    const ptrdiff_t at = rows.origin + ky * rows.step + (left + kx) * w->channels;
                    const ivec values = v_load_bytes(in + at + c, count);
                    if (in_reals) {
                        const vec steps = v_to_floats(values - zero_point);
                        real_total = v_add(real_total, v_mul_exact(steps, v_splat(p.scale)));
                    } else {
                        total = p.averages ? total + values : i_max(total, values);
                    }
                }
            }
            if (in_reals) {
                total = real_means(real_total, terms, &p);
            } else if (p.averages) {
                total = rounded_means(total, terms, p.file_bias, count);
            }
            store_result(out + c, total - zero_point, &p.output, count);
        }
    }
}

/* x is [outer, count, inner]. A unit is one index of the outer axis. */
CIRCLET_KERNEL(int8_mean) {
    const circlet_int8_mean p = *(const circlet_int8_mean *)params;
    const factor f = splat_factor(p.factor);
    (void)scratch;
    for (ptrdiff_t outer = begin; outer < end; outer++) {
        for (int32_t c = 0; c < p.inner; c += LANES) {
            const int count = min_int(LANES, p.inner - c);
            const int8_t *in =
                (const int8_t *)operands[CIRCLET_UNARY_X] + outer * p.count * p.inner + c;
            ivec sum = i_splat(0);
            for (ptrdiff_t i = 0; i < p.count; i++) {
                sum = i_add(sum, v_load_bytes(in + i * p.inner, count) - p.input_zero_point);
            }
            store_sums((int8_t *)operands[CIRCLET_UNARY_OUT] + outer * p.inner + c, sum, &f,
                       &p.output, count);
        }
    }
}
