/* Depthwise convolution, vectorized across channels, on strips of neighbouring output pixels. */
#include "depthwise_sliding.h"

#define STRIP 8

typedef struct {
    const circlet_depthwise *p;
    const float *in;
    window_rows rows;
    int32_t left;  /* the input column under tap 0 of the strip's first pixel */
    ptrdiff_t out; /* the offset of that pixel */
} strip;

CIRCLET_INLINE int column_is_inside(const circlet_window *w, int32_t column) {
    return (uint32_t)column < (uint32_t)w->in_width;
}

CIRCLET_INLINE void convolve_strip(const strip *s, const float *filter, const float *bias,
                                   const epilogue *e, int32_t channel, int count,
                                   const int pixels) {
    const circlet_window *w = &s->p->window;
    const ptrdiff_t pixel_step = (ptrdiff_t)w->stride_across * w->channels;
    vec sum[STRIP];
    UNROLL for (int i = 0; i < pixels; i++) {
        sum[i] = bias ? v_load_n(bias + channel, count) : v_zero();
    }
    for (int32_t kx = 0; kx < w->taps_across; kx++) {
        int32_t column = s->left + kx * w->dilation_across;
        int whole = column >= 0 && column + (pixels - 1) * w->stride_across < w->in_width;
        for (int32_t ky = s->rows.taps.first; ky < s->rows.taps.end; ky++) {
            ptrdiff_t at = s->rows.origin + ky * s->rows.step + column * w->channels + channel;
            ptrdiff_t tap = ky * s->p->filter_row_stride + kx * s->p->filter_column_stride;
            vec weight = v_load_n(filter + tap + channel, count);
            if (whole) {
                UNROLL for (int i = 0; i < pixels; i++) {
                    sum[i] = v_fma(v_load_n(s->in + (at + i * pixel_step), count), weight, sum[i]);
                }
                continue;
            }
            UNROLL for (int i = 0; i < pixels; i++) {
                if (!column_is_inside(w, column + i * w->stride_across)) continue;
                sum[i] = v_fma(v_load_n(s->in + (at + i * pixel_step), count), weight, sum[i]);
            }
        }
    }
    UNROLL for (int i = 0; i < pixels; i++) {
        finish(e, sum[i], s->out + i * s->p->out_column_stride + channel, count);
    }
}

CIRCLET_INLINE void correlate_strip(const strip *s, const float *out_gradient, float *filter,
                                    int32_t channel, int count, const int pixels) {
    const circlet_window *w = &s->p->window;
    const ptrdiff_t pixel_step = (ptrdiff_t)w->stride_across * w->channels;
    vec gradient[STRIP];
    UNROLL for (int i = 0; i < pixels; i++) {
        gradient[i] = v_load_n(out_gradient + s->out + i * w->channels + channel, count);
    }
    for (int32_t kx = 0; kx < w->taps_across; kx++) {
        int32_t column = s->left + kx * w->dilation_across;
        int whole = column >= 0 && column + (pixels - 1) * w->stride_across < w->in_width;
        for (int32_t ky = s->rows.taps.first; ky < s->rows.taps.end; ky++) {
            ptrdiff_t at = s->rows.origin + ky * s->rows.step + column * w->channels + channel;
            float *tap = filter + (ky * w->taps_across + kx) * w->channels + channel;
            vec sum = v_zero();
            if (whole) {
                UNROLL for (int i = 0; i < pixels; i++) {
                    sum = v_fma(v_load_n(s->in + (at + i * pixel_step), count), gradient[i], sum);
                }
            } else {
                UNROLL for (int i = 0; i < pixels; i++) {
                    if (!column_is_inside(w, column + i * w->stride_across)) continue;
                    sum = v_fma(v_load_n(s->in + (at + i * pixel_step), count), gradient[i], sum);
                }
            }
            v_store_n(tap, v_add(sum, v_load_n(tap, count)), count);
        }
    }
}

CIRCLET_INLINE void run_strip(const strip *s, void *const *operands, span channels,
                              const int correlates, const int pixels) {
    const float *b = (const float *)operands[CIRCLET_B];
    const float *bias = (const float *)operands[CIRCLET_BIAS];
    const epilogue e = epilogue_of(&s->p->epilogue, operands);
    for (int32_t channel = channels.first; channel < channels.end; channel += LANES) {
        int count = channels.end - channel;
        if (correlates && count >= LANES) {
            correlate_strip(s, b, e.out, channel, LANES, pixels);
        } else if (correlates) {
            correlate_strip(s, b, e.out, channel, count, pixels);
        } else if (count >= LANES) {
            convolve_strip(s, b, bias, &e, channel, LANES, pixels);
        } else {
            convolve_strip(s, b, bias, &e, channel, count, pixels);
        }
    }
}

CIRCLET_INLINE void run_rows(const circlet_depthwise *p, void *const *operands, span rows,
                             span channels, const int correlates) {
    const circlet_window *w = &p->window;
    const int32_t width = divide_up(w->out_width, divide_up(w->out_width, STRIP));
    strip s;
    if (run_sliding(p, operands, rows, channels, correlates)) return;
    if (run_small_filter(p, operands, rows, channels, correlates)) return;
    s.p = p;
    s.in = (const float *)operands[CIRCLET_A];
    for (int32_t row = rows.first; row < rows.end; row++) {
        int32_t image = row / w->out_height, y = row % w->out_height;
        s.rows = rows_under(w, image, y);
        for (int32_t x = 0; x < w->out_width; x += width) {
            s.left = x * w->stride_across - w->left;
            s.out = image * p->out_image_stride + y * p->out_row_stride + x * p->out_column_stride;
            switch (min_int(width, w->out_width - x)) {
            case 1: run_strip(&s, operands, channels, correlates, 1); break;
            case 2: run_strip(&s, operands, channels, correlates, 2); break;
            case 3: run_strip(&s, operands, channels, correlates, 3); break;
            case 4: run_strip(&s, operands, channels, correlates, 4); break;
            case 5: run_strip(&s, operands, channels, correlates, 5); break;
            case 6: run_strip(&s, operands, channels, correlates, 6); break;
            case 7: run_strip(&s, operands, channels, correlates, 7); break;
            case 8: run_strip(&s, operands, channels, correlates, 8); break;
            }
        }
    }
}
