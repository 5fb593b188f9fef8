/* Convolutions and dense layers on int8, with vectors, for filters that are not packed. The patches
 * of a few output pixels are gathered into the scratch as int16, less their zero point, and
 * multiplied by the filters. */
#include "requantize.h"
#include "window.h"

/* It may write up to HALVES - 1 values too many; the scratch has room for that. */
CIRCLET_INLINE void widen_run(int16_t *to, const int8_t *from, int32_t size, int32_t zero_point) {
    for (int32_t i = 0; i < size; i += HALVES) {
        hvec values =
            (hvec)i_widen_bytes(from + i, min_int(HALVES, size - i)) - (int16_t)zero_point;
        memcpy(to + i, &values, sizeof values);
    }
}

CIRCLET_INLINE void clear_run(int16_t *to, int32_t size) {
    const ivec zeros = i_splat(0);
    for (int32_t i = 0; i < size; i += HALVES) memcpy(to + i, &zeros, HALVES * sizeof *to);
}

CIRCLET_INLINE void gather_patch(int16_t *to, const circlet_int8_layer *p, const int8_t *in,
                                 const window_rows *rows, int32_t x) {
    const circlet_window *w = &p->window;
    const int32_t left = x * w->stride_across - w->left, inputs = w->channels / p->groups;
    const span inside = span_inside(left, w->dilation_across, w->taps_across, w->in_width);
    const int32_t run = w->dilation_across == 1 && p->groups == 1 ? inside.end - inside.first : 1;
    int32_t done = 0;
    for (int32_t ky = rows->taps.first; ky < rows->taps.end; ky++) {
        for (int32_t kx = inside.first; kx < inside.end; kx += run) {
            const int32_t at = (ky * w->taps_across + kx) * inputs;
            const ptrdiff_t column = (ptrdiff_t)(left + kx * w->dilation_across) * w->channels;
            clear_run(to + done, at - done);
            widen_run(to + at, in + (rows->origin + ky * rows->step + column), run * inputs,
                      p->input_zero_point);
            done = at + run * inputs;
        }
    }
    clear_run(to + done, p->patch_stride - done);
}

/* Patches that lie wholly inside the image need no zeros, and may be read in whole vectors. What
 * lands beyond a patch's depth meets weights of zero. */
CIRCLET_INLINE void gather_inner(int16_t *to, const circlet_int8_layer *p, const int8_t *corner,
                                 ptrdiff_t row_step, int32_t pixels) {
    const circlet_window *w = &p->window;
    const int32_t run = w->taps_across * w->channels, whole = divide_up(run, HALVES) * HALVES;
    const int32_t taps = w->taps_down, zero_point = p->input_zero_point, stride = p->patch_stride;
    const ptrdiff_t step = w->stride_across * w->channels;
    for (; pixels; pixels--, corner += step, to += stride) {
        for (int32_t ky = 0; ky < taps; ky++) {
            for (int32_t i = 0; i < whole; i += HALVES) {
                widen_run(to + ky * run + i, corner + ky * row_step + i, HALVES, zero_point);
            }
        }
    }
}

static void gather_patches(int16_t *to, const circlet_int8_layer *p, const int8_t *in,
                           int32_t first, int32_t count) {
    const circlet_window *w = &p->window;
    const int is_plain = p->groups == 1 && w->dilation_across == 1;
    const ptrdiff_t size = (ptrdiff_t)w->images * w->in_height * w->in_width * w->channels;
    const span inner =
        span_inside(-w->left, w->stride_across, w->out_width, w->in_width - w->taps_across + 1);
    int32_t row = first / w->out_width, x = first % w->out_width;
    if (p->is_pointwise && p->patch_stride == w->channels) {
        widen_run(to, in + (ptrdiff_t)first * w->channels, count * w->channels,
                  p->input_zero_point);
        return;
    }
    for (; count; row++, x = 0) {
        const window_rows rows = rows_under(w, row / w->out_height, row % w->out_height);
        const ptrdiff_t reach =
            rows.origin + (w->taps_down - 1) * rows.step + w->in_width * w->channels;
        const int is_inner = is_plain && rows.taps.end - rows.taps.first == w->taps_down &&
                             reach + HALVES - 1 <= size;
        while (count && x < w->out_width) {
            int32_t pixels = 1;
            if (is_inner && x >= inner.first && x < inner.end) {
                const ptrdiff_t left = (x * w->stride_across - w->left) * w->channels;
                pixels = min_int(count, inner.end - x);
                gather_inner(to, p, in + (rows.origin + left), rows.step, pixels);
            } else {
                gather_patch(to, p, in, &rows, x);
            }
            count -= pixels;
            x += pixels;
            to += pixels * p->patch_stride;
        }
    }
}

/* What the filters' zero point takes away from each of a patch's sums. */
static int32_t zero_point_share(const circlet_int8_layer *p, const int16_t *patch) {
    uint32_t sum = 0;
    for (int32_t k = 0; k < p->depth; k++) sum -= (uint32_t)(patch[k] * p->filter_zero_point);
    return (int32_t)sum;
}

#include "int8_layer_vectors.h"

/* A unit is a block of output pixels, for one group of channels. */
CIRCLET_KERNEL(int8_layer) {
    const circlet_int8_layer *p = (const circlet_int8_layer *)params;
    const circlet_window *w = &p->window;
    const int32_t pixels = w->images * w->out_height * w->out_width;
    int16_t *patches = (int16_t *)scratch;
    for (int32_t unit = begin; unit < end; unit++) {
        const int32_t first = unit / p->groups * p->block_rows, group = unit % p->groups;
        const int32_t rows = min_int(p->block_rows, pixels - first), each = p->columns / p->groups;
        const span columns = {group * each, (group + 1) * each};
        const int8_t *in = (const int8_t *)operands[CIRCLET_LAYER_X];
        gather_patches(patches, p, in + group * (w->channels / p->groups), first, rows);
        multiply_stored(p, operands, patches, first, rows, columns);
    }
}
