/* Depthwise convolution on int8 without vectors, four channels at a time. */

CIRCLET_INLINE void add_taps(int32_t *sums, const circlet_int8_layer *p, const window_taps *taps,
                             const int8_t *input, const int8_t *filter, int32_t filter_zero_point,
                             const int count) {
    const int32_t zero_point = p->input_zero_point;
    int32_t sum[4];
    UNROLL for (int i = 0; i < count; i++)
        sum[i] = 0;
    for (int32_t row = 0; row < taps->rows; row++) {
        const int8_t *in = input + (taps->corner + row * taps->down);
        const int8_t *tap =
            filter + ((taps->top + row) * p->window.taps_across + taps->left) * p->columns;
        for (int32_t left = taps->columns;; in += taps->across, tap += p->columns) {
            UNROLL for (int i = 0; i < count; i++)
                sum[i] = i_dot(sum[i], in[i] - zero_point, tap[i] - filter_zero_point);
            if (!--left) break;
        }
    }
    UNROLL for (int i = 0; i < count; i++)
        sums[i] = sum[i];
}

CIRCLET_OUTLINE void add_four_channels(int32_t *sums, const circlet_int8_layer *p,
                                       const window_taps *taps, const int8_t *input,
                                       const int8_t *filter) {
    add_taps(sums, p, taps, input, filter, 0, 4);
}

static void int8_depthwise_pixel(const circlet_int8_layer *p, void *const *operands,
                                 const window_taps *taps, int8_t *out) {
    const int8_t *input = (const int8_t *)operands[CIRCLET_LAYER_X],
                 *filter = (const int8_t *)operands[CIRCLET_LAYER_FILTERS];
    const int32_t *bias = (const int32_t *)operands[CIRCLET_LAYER_BIAS],
                  *table = (const int32_t *)operands[CIRCLET_LAYER_FACTORS];
    const int32_t columns = p->columns, multiplier = columns / p->window.channels;
    const int32_t in_fours = multiplier == 1 && !p->filter_zero_point ? columns / 4 * 4 : 0;
    const circlet_int8_output grid = p->output;
    for (int32_t channel = 0; channel < columns;) {
        int32_t sums[4];
        const int count = channel < in_fours ? 4 : 1;
        if (count == 4) {
            add_four_channels(sums, p, taps, input + channel, filter + channel);
        } else {
            add_taps(sums, p, taps, input + channel / multiplier, filter + channel,
                     p->filter_zero_point, 1);
        }
        for (int i = 0; i < count; i++, channel++) {
            const factor f = load_factor(table, columns, channel, 1);
            store_sums(out + channel, i_add(sums[i], bias ? bias[channel] : 0), &f, &grid, 1);
        }
    }
}

static void int8_depthwise_rows(const circlet_int8_layer *p, void *const *operands, span rows) {
    const circlet_window *w = &p->window;
    int8_t *out =
        (int8_t *)operands[CIRCLET_LAYER_OUT] + (ptrdiff_t)rows.first * w->out_width * p->columns;
    for (int32_t y = rows.first; y < rows.end; y++) {
        const window_rows above = rows_under(w, y / w->out_height, y % w->out_height);
        for (int32_t x = 0; x < w->out_width; x++, out += p->columns) {
            const window_taps taps = taps_under(w, &above, x);
            int8_depthwise_pixel(p, operands, &taps, out);
        }
    }
}
