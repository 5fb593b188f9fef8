/* For hosts: the largest bytes under a window, a quad of channels at a time. */
#include "int8_ending.h"

CIRCLET_INLINE void pool_largest(int8_t *out, const int8_t *in, const window_taps *taps,
                                 const circlet_int8_pool *p, const int8_t *end) {
    const int32_t channels = p->window.channels;
    for (int32_t c = 0; c < channels; c += QUAD_BYTES) {
        quad largest = splat_quad(p->output.lowest);
        for (int32_t y = 0; y < taps->rows; y++) {
            for (int32_t x = 0; x < taps->columns; x++) {
                const int8_t *tap = in + (taps->corner + y * taps->down + x * taps->across + c);
                largest = larger_bytes(largest, load_quad(tap, end - tap));
            }
        }
        largest = ~larger_bytes(~largest, ~splat_quad(p->output.highest));
        if (channels - c >= QUAD_BYTES) {
            store_words(out + c, (ivec)largest);
        } else {
            copy_rows(out + c, 0, (const int8_t *)&largest, 0, 1, channels - c);
        }
    }
}

/* These units are output pixels. */
CIRCLET_OUTLINE void max_pool_quads(const circlet_int8_pool *pool, void *const *operands,
                                    int32_t begin, int32_t end) {
    const circlet_int8_pool p = *pool;
    const circlet_window *w = &p.window;
    const int8_t *in = (const int8_t *)operands[CIRCLET_UNARY_X];
    const int8_t *in_end = in + (ptrdiff_t)w->images * w->in_height * w->in_width * w->channels;
    int8_t *out = (int8_t *)operands[CIRCLET_UNARY_OUT];
    for (int32_t unit = begin; unit < end;) {
        const int32_t y = unit / w->out_width;
        const window_rows rows = rows_under(w, y / w->out_height, y % w->out_height);
        for (int32_t x = unit % w->out_width; x < w->out_width && unit < end; x++, unit++) {
            const window_taps taps = taps_under(w, &rows, x);
            pool_largest(out + (ptrdiff_t)unit * w->channels, in, &taps, &p, in_end);
        }
    }
}
