/* Depthwise convolution on int8, vectorized across channels. */

/* One vector of channels along one output row. */
typedef struct {
    const int8_t *in, *filter;
    int8_t *out;
    window_rows rows;
    ivec bias;
    factor factor;
    int32_t channel;
} int8_row;

CIRCLET_INLINE ivec load_weights(const circlet_int8_layer *p, const int8_row *row, int32_t tap,
                                 int count) {
    return i_low_half(v_load_bytes(row->filter + tap * p->columns, count) - p->filter_zero_point);
}

/* With a depth multiplier, neighbouring outputs read the same input channel. */
CIRCLET_INLINE ivec load_channels(const circlet_int8_layer *p, const int8_t *pixel, int32_t channel,
                                  int count) {
    int32_t lanes[LANES];
    if (p->columns == p->window.channels) return v_load_bytes(pixel + channel, count);
    for (int i = 0; i < count; i++)
        lanes[i] = pixel[(channel + i) / (p->columns / p->window.channels)];
    return i_load(lanes, count);
}

CIRCLET_INLINE void any_pixel(const circlet_int8_layer *p, const int8_row *row, int32_t x,
                              int count) {
    const circlet_window *w = &p->window;
    const int32_t left = x * w->stride_across - w->left;
    const span inside = span_inside(left, w->dilation_across, w->taps_across, w->in_width);
    ivec sum = row->bias;
    for (int32_t ky = row->rows.taps.first; ky < row->rows.taps.end; ky++) {
        const ptrdiff_t line = row->rows.origin + ky * row->rows.step;
        for (int32_t kx = inside.first; kx < inside.end; kx++) {
            const int8_t *pixel = row->in + (line + (left + kx * w->dilation_across) * w->channels);
            const ivec values = load_channels(p, pixel, row->channel, count) - p->input_zero_point;
            sum = i_dot(sum, values, load_weights(p, row, ky * w->taps_across + kx, count));
        }
    }
    store_sums(row->out + x * p->columns, sum, &row->factor, &p->output, count);
}

/* Pixels whose 3x3 window lies between the image's sides. A row of taps that is above or below the
 * image reads another one instead, with weights of zero. */
CIRCLET_INLINE void inner_pixels(const circlet_int8_layer *p, const int8_row *row, span xs,
                                 int count) {
    const circlet_window *w = &p->window;
    const ptrdiff_t step = w->stride_across * w->channels, next = w->dilation_across * w->channels;
    const span taps = row->rows.taps;
    const int8_t *lines[3];
    int8_t *out = row->out + xs.first * p->columns;
    ivec weights[3][3], start = row->bias;
    UNROLL for (int ky = 0; ky < 3; ky++) {
        const int32_t read = min_int(max_int(ky, taps.first), taps.end - 1);
        lines[ky] = row->in + (row->rows.origin + read * row->rows.step + row->channel +
                               xs.first * step - w->left * w->channels);
        UNROLL for (int kx = 0; kx < 3; kx++) {
            weights[ky][kx] = read == ky ? load_weights(p, row, 3 * ky + kx, count) : i_splat(0);
            start = i_dot(start, i_splat(-p->input_zero_point), weights[ky][kx]);
        }
    }
    for (ptrdiff_t at = 0; at < (xs.end - xs.first) * step; at += step, out += p->columns) {
        ivec sum = start;
        UNROLL for (int ky = 0; ky < 3; ky++) {
            UNROLL for (int kx = 0; kx < 3; kx++)
                sum = i_dot(sum, v_load_bytes(lines[ky] + at + kx * next, count), weights[ky][kx]);
        }
        store_sums(out, sum, &row->factor, &p->output, count);
    }
}

CIRCLET_INLINE void int8_channels(const circlet_int8_layer *p, void *const *operands, int8_row *row,
                                  span inner, int count) {
    const int32_t *bias = (const int32_t *)operands[CIRCLET_LAYER_BIAS];
    row->filter = (const int8_t *)operands[CIRCLET_LAYER_FILTERS] + row->channel;
    row->bias = bias ? i_load(bias + row->channel, count) : i_splat(0);
    row->factor = load_factor((const int32_t *)operands[CIRCLET_LAYER_FACTORS], p->columns,
                              row->channel, count);
    for (int32_t x = 0; x < p->window.out_width; x++) {
        if (x == inner.first && x < inner.end) {
            inner_pixels(p, row, inner, count);
            x = inner.end - 1;
        } else {
            any_pixel(p, row, x, count);
        }
    }
}

static void int8_depthwise_rows(const circlet_int8_layer *layer, void *const *operands, span rows) {
    const circlet_int8_layer p = *layer;
    const circlet_window *w = &p.window;
    const int is_plain = w->taps_down == 3 && w->taps_across == 3 && p.columns == w->channels;
    const span inner =
        span_inside(-w->left, w->stride_across, w->out_width, w->in_width - 2 * w->dilation_across);
    const span none = {0, 0};
    int8_row row;
    row.in = (const int8_t *)operands[CIRCLET_LAYER_X];
    for (int32_t y = rows.first; y < rows.end; y++) {
        row.rows = rows_under(w, y / w->out_height, y % w->out_height);
        const span fast = is_plain && row.rows.taps.first < row.rows.taps.end ? inner : none;
        for (row.channel = 0; row.channel < p.columns; row.channel += LANES) {
            row.out = (int8_t *)operands[CIRCLET_LAYER_OUT] +
                      (ptrdiff_t)y * w->out_width * p.columns + row.channel;
            if (p.columns - row.channel >= LANES) {
                int8_channels(&p, operands, &row, fast, LANES);
            } else {
                int8_channels(&p, operands, &row, fast, p.columns - row.channel);
            }
        }
    }
}
