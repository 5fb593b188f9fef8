/* Depthwise 3x3 filters that overhang the image by at most one pixel: the commonest case by far.
 * Each input column is loaded once per output row, and serves the three pixels that it touches. */
#include "depthwise_small.h"
#include "in_order.h"

#define STREAMED_BAND_PIXELS 28 /* the fewest that repay loading the filter */

/* One vector of channels along one output row. */
typedef struct {
    const float *in; /* the image's first column, in the row under the filter's middle one */
    const float *gradient;
    ptrdiff_t in_row, in_step, out, out_step;
    ptrdiff_t in_ahead, out_ahead; /* the offsets of this row's share of the next band */
    const float *image;
    int32_t width;
    int starts_inside, ends_inside, streams;
} sliding_row;

/* What a row's code is specialized for. */
typedef struct {
    int count, stride, first_tap, end_tap, correlates;
} sliding_form;

#define EACH_TAP_ROW UNROLL for (int ky = form.first_tap; ky < form.end_tap; ky++)

CIRCLET_INLINE void load_column(vec *column, const float *in, const sliding_row *row,
                                const sliding_form form) {
    EACH_TAP_ROW column[ky] = v_load_n(in + (ky - 1) * row->in_row, form.count);
}

/* `pixel` is an output's sum so far; or its gradient, and the filter's gradient is summed. */
CIRCLET_INLINE vec meet(vec pixel, const vec *column, vec *taps, const sliding_form form) {
    EACH_TAP_ROW {
        if (form.correlates) {
            taps[ky] = v_fma(column[ky], pixel, taps[ky]);
        } else {
            pixel = v_fma(column[ky], taps[ky], pixel);
        }
    }
    return pixel;
}

CIRCLET_INLINE vec open_pixel(const sliding_row *row, ptrdiff_t out, vec bias,
                              const sliding_form form) {
    return form.correlates ? v_load_n(row->gradient + out, form.count) : bias;
}

/* A band's channels take turns, but the next band is asked for in the order in which it lies. */
CIRCLET_INLINE void prefetch_next_band(const sliding_row *row, ptrdiff_t done, const epilogue *e,
                                       const sliding_form form) {
    const int pixels = form.stride * form.stride;
    UNROLL for (int i = 0; i < pixels * LANES; i += LINE_FLOATS)
        PREFETCH_FAR(row->image + row->in_ahead + done * pixels + i);
    PREFETCH_FAR((form.correlates ? row->gradient : e->out) + row->out_ahead + done);
    if (!form.correlates && e->gate) PREFETCH_FAR(e->gate + row->out_ahead + done);
}

/* Adds a column to the `count` pixels that it touches. They take turns, so that no multiply-add
 * waits for the one before. */
CIRCLET_INLINE void meet_together(vec *sums, const int count, const vec *column, vec filter[3][3],
                                  const sliding_form form) {
    EACH_TAP_ROW {
        UNROLL for (int i = 0; i < count; i++)
            sums[i] = fma_in_order(column[ky], filter[2 - i * form.stride][ky], sums[i]);
    }
}

/* `filter` is [column][row]. On entering the loop, `pixel` lacks only its last `stride` columns. */
CIRCLET_INLINE void slide_along(const sliding_row *row, vec filter[3][3], vec bias,
                                const epilogue *e, const sliding_form form) {
    const float *in = row->in;
    ptrdiff_t out = row->out, done = 0;
    vec column[3], pixel = open_pixel(row, out, bias, form), next;
    if (row->streams) prefetch_next_band(row, done, e, form);
    if (row->starts_inside) {
        load_column(column, in, row, form);
        pixel = meet(pixel, column, filter[0], form);
        in += row->in_step;
    }
    if (form.stride == 1) {
        load_column(column, in, row, form);
        pixel = meet(pixel, column, filter[1], form);
        in += row->in_step;
    }
    const int interleaves = MAY_RUN_IN_ORDER && !form.correlates;
    vec begun = interleaves && form.stride == 1 ? meet(bias, column, filter[0], form) : bias;
    for (int32_t left = row->width - 1; left; left--, out += row->out_step) {
        if (row->streams) prefetch_next_band(row, done += LANES, e, form);
        if (interleaves) {
            if (form.stride == 2) {
                load_column(column, in, row, form);
                pixel = meet(pixel, column, filter[1], form);
                in += row->in_step;
            }
            vec sums[3] = {pixel, begun, bias};
            load_column(column, in, row, form);
            in += row->in_step;
            meet_together(sums, form.stride == 1 ? 3 : 2, column, filter, form);
            finish(e, sums[0], out, form.count);
            pixel = sums[1];
            begun = sums[2];
            continue;
        }
        next = open_pixel(row, out + row->out_step, bias, form);
        if (form.stride == 1) {
            next = meet(next, column, filter[0], form);
        } else {
            load_column(column, in, row, form);
            pixel = meet(pixel, column, filter[1], form);
            in += row->in_step;
        }
        load_column(column, in, row, form);
        in += row->in_step;
        pixel = meet(pixel, column, filter[2], form);
        if (!form.correlates) finish(e, pixel, out, form.count);
        pixel = meet(next, column, filter[form.stride == 1], form);
    }
    if (form.stride == 2) {
        load_column(column, in, row, form);
        pixel = meet(pixel, column, filter[1], form);
        in += row->in_step;
    }
    if (row->ends_inside) {
        load_column(column, in, row, form);
        pixel = meet(pixel, column, filter[2], form);
    }
    if (!form.correlates) finish(e, pixel, out, form.count);
}

#define EACH_TAP                                                                                   \
    UNROLL for (int kx = 0; kx < 3; kx++) UNROLL                                                   \
        for (int ky = 0; ky < 3; ky++)

CIRCLET_INLINE void slide_channels(const circlet_depthwise *p, void *const *operands,
                                   sliding_row row, span ys, int32_t channel, sliding_form form) {
    const circlet_window *w = &p->window;
    const float *biases = (const float *)operands[CIRCLET_BIAS];
    const vec bias = biases ? v_load_n(biases + channel, form.count) : v_zero();
    const epilogue e = epilogue_of(&p->epilogue, operands);
    float *taps = (float *)operands[form.correlates ? CIRCLET_OUT : CIRCLET_B] + channel;
    vec filter[3][3];
    EACH_TAP {
        const float *tap = taps + ky * p->filter_row_stride + kx * p->filter_column_stride;
        filter[kx][ky] = form.correlates ? v_zero() : v_load_n(tap, form.count);
    }
    row.in += channel;
    row.out += channel;
    row.out_ahead += (ptrdiff_t)channel * (ys.end - ys.first) * row.width;
    row.in_ahead +=
        (ptrdiff_t)channel * (ys.end - ys.first) * row.width * form.stride * form.stride;
    for (int32_t y = ys.first; y < ys.end; y++) {
        const int32_t middle = y * w->stride_down - w->top + 1;
        sliding_form cut = form;
        if (middle == 0) {
            cut.first_tap = 1;
            slide_along(&row, filter, bias, &e, cut);
        } else if (middle == w->in_height - 1) {
            cut.end_tap = 2;
            slide_along(&row, filter, bias, &e, cut);
        } else {
            slide_along(&row, filter, bias, &e, form);
        }
        row.in += w->stride_down * row.in_row;
        row.out += p->out_row_stride;
        row.out_ahead += LANES * row.width;
        row.in_ahead += LANES * row.width * form.stride * form.stride;
    }
    if (!form.correlates) return;
    EACH_TAP {
        float *tap = taps + ky * p->filter_row_stride + kx * p->filter_column_stride;
        v_store_n(tap, v_add(v_load_n(tap, form.count), filter[kx][ky]), form.count);
    }
}

CIRCLET_INLINE void slide_band(const circlet_depthwise *p, void *const *operands,
                               const sliding_row *row, span ys, span channels, const int stride,
                               const int correlates) {
    int32_t channel = channels.first;
    for (; channel + LANES <= channels.end; channel += LANES) {
        const sliding_form whole = {LANES, stride, 0, 3, correlates};
        slide_channels(p, operands, *row, ys, channel, whole);
    }
    if (channel < channels.end) {
        const sliding_form rest = {channels.end - channel, stride, 0, 3, correlates};
        slide_channels(p, operands, *row, ys, channel, rest);
    }
}

#define BAND_RUNNER(name, stride, correlates)                                                      \
    CIRCLET_OUTLINE void name(const circlet_depthwise *p, void *const *operands,                   \
                              const sliding_row *row, span ys, span channels) {                    \
        slide_band(p, operands, row, ys, channels, stride, correlates);                            \
    }

BAND_RUNNER(convolve_band, 1, 0)
BAND_RUNNER(convolve_strided_band, 2, 0)
BAND_RUNNER(correlate_band, 1, 1)
BAND_RUNNER(correlate_strided_band, 2, 1)

/* Whether the middle tap is always inside the image, and one of its neighbours too. */
static int can_slide(int32_t size, int32_t outputs, int32_t taps, int32_t stride, int32_t dilation,
                     int32_t before) {
    return taps == 3 && dilation == 1 && stride <= 2 && size > 1 && (before == 0 || before == 1) &&
           (outputs - 1) * stride - before + 1 < size;
}

/* Returns 0, having done nothing, if other code must do it. */
static int run_sliding(const circlet_depthwise *p, void *const *operands, span rows, span channels,
                       int correlates) {
    const circlet_window *w = &p->window;
    const int32_t band = p->streams ? divide_up(STREAMED_BAND_PIXELS, w->out_width)
                                    : max_int(BAND_FLOATS / (w->out_width * LANES), 1);
    const int is_strided = w->stride_across == 2;
    sliding_row row;
    if (!can_slide(w->in_height, w->out_height, w->taps_down, w->stride_down, w->dilation_down,
                   w->top) ||
        !can_slide(w->in_width, w->out_width, w->taps_across, w->stride_across, w->dilation_across,
                   w->left)) {
        return 0;
    }
    row.gradient = (const float *)operands[CIRCLET_B];
    row.in_step = w->channels;
    row.in_row = w->in_width * row.in_step;
    row.out_step = p->out_column_stride;
    row.image = (const float *)operands[CIRCLET_A];
    row.width = w->out_width;
    row.starts_inside = w->left == 0;
    row.ends_inside = (w->out_width - 1) * w->stride_across - w->left + 2 < w->in_width;
    row.streams = p->streams;
    for (int32_t at = rows.first; at < rows.end;) {
        const int32_t image = at / w->out_height, y = at % w->out_height;
        const span ys = {y, min_int(y + min_int(band, rows.end - at), w->out_height)};
        const int32_t middle = image * w->in_height + y * w->stride_down - w->top + 1;
        row.in = (const float *)operands[CIRCLET_A] + middle * row.in_row;
        row.out = image * p->out_image_stride + y * p->out_row_stride;
        row.in_ahead = (middle + (ys.end - y - 1) * w->stride_down + 2) * row.in_row;
        row.out_ahead = row.out + (ptrdiff_t)(ys.end - y) * p->out_row_stride;
        if (correlates) {
            (is_strided ? correlate_strided_band : correlate_band)(p, operands, &row, ys, channels);
        } else {
            (is_strided ? convolve_strided_band : convolve_band)(p, operands, &row, ys, channels);
        }
        at += ys.end - ys.first;
    }
    return 1;
}
