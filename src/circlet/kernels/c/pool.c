/* Max pooling and its gradient, vectorized across channels. */
#include "simd.h"
#include "window.h"

typedef struct {
    window_rows rows;
    span columns;
    ptrdiff_t origin, column_step;
} pool_window;

CIRCLET_INLINE pool_window window_at(const circlet_window *w, window_rows rows, int32_t x) {
    const int32_t left = x * w->stride_across - w->left;
    pool_window window;
    window.rows = rows;
    window.columns = span_inside(left, w->dilation_across, w->taps_across, w->in_width);
    window.origin = rows.origin + left * w->channels;
    window.column_step = w->dilation_across * w->channels;
    return window;
}

CIRCLET_INLINE vec window_maximum(const pool_window *window, const float *in, int count) {
    vec largest = v_splat(-INFINITY);
    for (int32_t ky = window->rows.taps.first; ky < window->rows.taps.end; ky++) {
        for (int32_t kx = window->columns.first; kx < window->columns.end; kx++) {
            ptrdiff_t at = window->origin + ky * window->rows.step + kx * window->column_step;
            largest = v_max(largest, v_load_n(in + at, count));
        }
    }
    return largest;
}

/* Of equal maxima the first, in row-major order, takes the whole gradient. */
CIRCLET_INLINE void route_gradient(const pool_window *window, const float *in, float *in_gradient,
                                   vec gradient, int count) {
    const vec largest = window_maximum(window, in, count);
    for (int32_t ky = window->rows.taps.first; ky < window->rows.taps.end; ky++) {
        for (int32_t kx = window->columns.first; kx < window->columns.end; kx++) {
            ptrdiff_t at = window->origin + ky * window->rows.step + kx * window->column_step;
            vmask wins = v_equal(v_load_n(in + at, count), largest);
            vec share = v_select(wins, gradient, v_zero());
            v_store_n(in_gradient + at, v_add(v_load_n(in_gradient + at, count), share), count);
            gradient = v_select(wins, v_zero(), gradient);
        }
    }
}

CIRCLET_INLINE vec first_winner(const pool_window *window, int32_t taps_across, const float *in,
                                int count) {
    vec largest = v_splat(-INFINITY);
    vec choice = v_splat((float)(window->rows.taps.first * taps_across + window->columns.first));
    for (int32_t ky = window->rows.taps.first; ky < window->rows.taps.end; ky++) {
        for (int32_t kx = window->columns.first; kx < window->columns.end; kx++) {
            ptrdiff_t at = window->origin + ky * window->rows.step + kx * window->column_step;
            vec value = v_load_n(in + at, count);
            choice =
                v_select(v_less(largest, value), v_splat((float)(ky * taps_across + kx)), choice);
            largest = v_max(largest, value);
        }
    }
    return choice;
}

CIRCLET_INLINE void route_to_choice(const pool_window *window, int32_t taps_across, vec choice,
                                    float *in_gradient, vec gradient, int count) {
    for (int32_t ky = window->rows.taps.first; ky < window->rows.taps.end; ky++) {
        for (int32_t kx = window->columns.first; kx < window->columns.end; kx++) {
            ptrdiff_t at = window->origin + ky * window->rows.step + kx * window->column_step;
            vmask wins = v_equal(choice, v_splat((float)(ky * taps_across + kx)));
            vec share = v_select(wins, gradient, v_zero());
            v_store_n(in_gradient + at, v_add(v_load_n(in_gradient + at, count), share), count);
        }
    }
}

/* A unit is an output row. */
CIRCLET_KERNEL(max_pool) {
    const circlet_window *w = (const circlet_window *)params;
    const float *in = (const float *)operands[CIRCLET_UNARY_X];
    float *out =
        (float *)operands[CIRCLET_UNARY_OUT] + (ptrdiff_t)begin * w->out_width * w->channels;
    (void)scratch;
    for (int32_t row = begin; row < end; row++) {
        window_rows rows = rows_under(w, row / w->out_height, row % w->out_height);
        for (int32_t x = 0; x < w->out_width; x++, out += w->channels) {
            pool_window window = window_at(w, rows, x);
            for (int32_t c = 0; c < w->channels; c += LANES) {
                int count = min_int(LANES, w->channels - c);
                v_store_n(out + c, window_maximum(&window, in + c, count), count);
            }
        }
    }
}

/* A unit is an image. */
CIRCLET_KERNEL(max_pool_gradient) {
    const circlet_window *w = (const circlet_window *)params;
    const ptrdiff_t image_size = (ptrdiff_t)w->in_height * w->in_width * w->channels;
    const float *in = (const float *)operands[CIRCLET_UNPOOL_X];
    const float *gradient = (const float *)operands[CIRCLET_UNPOOL_DY];
    float *in_gradient = (float *)operands[CIRCLET_UNPOOL_OUT];
    (void)scratch;
    gradient += (ptrdiff_t)begin * w->out_height * w->out_width * w->channels;
    for (int32_t image = begin; image < end; image++) {
        memset(in_gradient + image * image_size, 0, (size_t)image_size * sizeof(float));
        for (int32_t y = 0; y < w->out_height; y++) {
            window_rows rows = rows_under(w, image, y);
            for (int32_t x = 0; x < w->out_width; x++, gradient += w->channels) {
                pool_window window = window_at(w, rows, x);
                for (int32_t c = 0; c < w->channels; c += LANES) {
                    int count = min_int(LANES, w->channels - c);
                    route_gradient(&window, in + c, in_gradient + c, v_load_n(gradient + c, count),
                                   count);
                }
            }
        }
    }
}

/* Gives a byte per output: the first tap that holds its maximum. A unit is an output
 * row. */
CIRCLET_KERNEL(max_pool_choice) {
    const circlet_window *w = (const circlet_window *)params;
    const float *in = (const float *)operands[CIRCLET_UNARY_X];
    int8_t *choices =
        (int8_t *)operands[CIRCLET_UNARY_OUT] + (ptrdiff_t)begin * w->out_width * w->channels;
    (void)scratch;
    for (int32_t row = begin; row < end; row++) {
        window_rows rows = rows_under(w, row / w->out_height, row % w->out_height);
        for (int32_t x = 0; x < w->out_width; x++, choices += w->channels) {
            pool_window window = window_at(w, rows, x);
            for (int32_t c = 0; c < w->channels; c += LANES) {
                int count = min_int(LANES, w->channels - c);
                vec choice = first_winner(&window, w->taps_across, in + c, count);
                v_store_bytes(choices + c, v_to_integers(choice), count);
            }
        }
    }
}

/* A unit is an image. */
CIRCLET_KERNEL(max_pool_route) {
    const circlet_window *w = (const circlet_window *)params;
    const ptrdiff_t image_size = (ptrdiff_t)w->in_height * w->in_width * w->channels;
    ptrdiff_t at = (ptrdiff_t)begin * w->out_height * w->out_width * w->channels;
    float *in_gradient = (float *)operands[CIRCLET_ROUTE_OUT];
    (void)scratch;
    for (int32_t image = begin; image < end; image++) {
        memset(in_gradient + image * image_size, 0, (size_t)image_size * sizeof(float));
        for (int32_t y = 0; y < w->out_height; y++) {
            window_rows rows = rows_under(w, image, y);
            for (int32_t x = 0; x < w->out_width; x++, at += w->channels) {
                pool_window window = window_at(w, rows, x);
                for (int32_t c = 0; c < w->channels; c += LANES) {
                    int count = min_int(LANES, w->channels - c);
                    ivec choice = v_load_bytes(
                        (const int8_t *)operands[CIRCLET_ROUTE_CHOICES] + at + c, count);
                    route_to_choice(
                        &window, w->taps_across, v_to_floats(choice), in_gradient + c,
                        v_load_n((const float *)operands[CIRCLET_ROUTE_DY] + at + c, count), count);
                }
            }
        }
    }
}
