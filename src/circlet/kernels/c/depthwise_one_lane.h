/* Depthwise convolution without vectors: four channels at a time share the work on addresses. */

typedef struct {
    const float *in;
    window_taps taps;
    ptrdiff_t first_tap, tap_down, tap_across;
} pixel_window;

/* With `correlates`, `values` are the output's gradients, and the filter's receive the products. */
CIRCLET_INLINE void walk_taps(const pixel_window *p, float *filter, float *values, int32_t channel,
                              const int count, const int correlates) {
    for (int32_t row = 0; row < p->taps.rows; row++) {
        const float *in = p->in + (p->taps.corner + row * p->taps.down + channel);
        float *tap = filter + (p->first_tap + row * p->tap_down + channel);
        for (int32_t left = p->taps.columns;; in += p->taps.across, tap += p->tap_across) {
            UNROLL for (int i = 0; i < count; i++) {
                if (correlates) {
                    tap[i] = v_fma(in[i], values[i], tap[i]);
                } else {
                    values[i] = v_fma(in[i], tap[i], values[i]);
                }
            }
            if (!--left) break;
        }
    }
}

CIRCLET_INLINE void run_channels(const pixel_window *p, float *b, const float *bias,
                                 const epilogue *e, ptrdiff_t out, int32_t channel, const int count,
                                 const int correlates) {
    float values[4];
    UNROLL for (int i = 0; i < count; i++) {
        values[i] = correlates ? b[out + channel + i] : bias ? bias[channel + i] : 0.0f;
    }
    walk_taps(p, correlates ? e->out : b, values, channel, count, correlates);
    if (correlates) return;
    if (count == 4) {
        finish_four(e, values, out + channel);
    } else {
        finish(e, values[0], out + channel, 1);
    }
}

CIRCLET_INLINE void run_rows(const circlet_depthwise *p, void *const *operands, span rows,
                             span channels, const int correlates) {
    const circlet_window *w = &p->window;
    const epilogue e = epilogue_of(&p->epilogue, operands);
    const float *bias = (const float *)operands[CIRCLET_BIAS];
    float *b = (float *)operands[CIRCLET_B];
    pixel_window under;
    under.in = (const float *)operands[CIRCLET_A];
    under.tap_down = correlates ? w->taps_across * w->channels : p->filter_row_stride;
    under.tap_across = correlates ? w->channels : p->filter_column_stride;
    for (int32_t row = rows.first; row < rows.end; row++) {
        const int32_t image = row / w->out_height, y = row % w->out_height;
        const window_rows above = rows_under(w, image, y);
        for (int32_t x = 0; x < w->out_width; x++) {
            const ptrdiff_t out =
                image * p->out_image_stride + y * p->out_row_stride + x * p->out_column_stride;
            int32_t channel = channels.first;
            under.taps = taps_under(w, &above, x);
            under.first_tap = under.taps.top * under.tap_down + under.taps.left * under.tap_across;
            for (; channel + 4 <= channels.end; channel += 4) {
                run_channels(&under, b, bias, &e, out, channel, 4, correlates);
            }
            for (; channel < channels.end; channel++) {
                run_channels(&under, b, bias, &e, out, channel, 1, correlates);
            }
        }
    }
}
