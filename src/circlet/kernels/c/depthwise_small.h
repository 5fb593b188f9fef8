/* Depthwise filters of up to 5x5. The registers hold the filter, or its gradient, while a block of
 * pixels goes by. All pixels of a block have the same taps inside the image, so nothing branches.
 */
#include "epilogue.h"
#include "window.h"

#define MOST_TAPS 5
#define BAND_FLOATS 2048 /* of a block's output; its input must stay in the first cache too */

typedef struct {
    const circlet_depthwise *p;
    void *const *operands;
    span channels, tap_rows, tap_columns;
    int32_t height, width;
    ptrdiff_t in, out; /* the offsets of the first pixel's first valid tap, and of its output */
    int streams;
} pixel_block;

/* `down` and `across` may exceed the valid taps: the surplus ones read the last again, for nothing.
 */
CIRCLET_INLINE void run_channels(const pixel_block *block, int32_t channel, int count,
                                 const int down, const int across, const int correlates) {
    const circlet_depthwise *p = block->p;
    const circlet_window *w = &p->window;
    const int rows = block->tap_rows.end - block->tap_rows.first;
    const int columns = block->tap_columns.end - block->tap_columns.first;
    const ptrdiff_t in_step = (ptrdiff_t)w->stride_across * w->channels;
    const ptrdiff_t in_row = (ptrdiff_t)w->in_width * w->channels, out_step = p->out_column_stride;
    const ptrdiff_t first_tap = block->tap_rows.first * p->filter_row_stride +
                                block->tap_columns.first * p->filter_column_stride + channel;
    const float *b = (const float *)block->operands[CIRCLET_B];
    const float *biases = (const float *)block->operands[CIRCLET_BIAS];
    const vec bias = biases ? v_load_n(biases + channel, count) : v_zero();
    const epilogue e = epilogue_of(&p->epilogue, block->operands);
    const int is_padded = down == MOST_TAPS || across == MOST_TAPS;
    /* Going through the channels one by one hides from the hardware which rows come next. */
    const int streams = block->streams;
    const ptrdiff_t in_ahead = (block->height * w->stride_down + rows - 1) * in_row;
    const ptrdiff_t out_ahead = block->height * p->out_row_stride;
    ptrdiff_t row_offset[MOST_TAPS], column_offset[MOST_TAPS];
    vec filter[MOST_TAPS][MOST_TAPS];

    UNROLL for (int k = 0; k < MOST_TAPS; k++) {
        row_offset[k] = (is_padded ? min_int(k, rows - 1) : k) * w->dilation_down * in_row;
        column_offset[k] =
            (is_padded ? min_int(k, columns - 1) : k) * w->dilation_across * w->channels;
    }
    UNROLL for (int ky = 0; ky < down; ky++) {
        UNROLL for (int kx = 0; kx < across; kx++) {
            ptrdiff_t tap = first_tap + ky * p->filter_row_stride + kx * p->filter_column_stride;
            int is_zero = correlates || (is_padded && (ky >= rows || kx >= columns));
            filter[ky][kx] = is_zero ? v_zero() : v_load_n(b + tap, count);
        }
    }
    for (int32_t y = 0; y < block->height; y++) {
        const float *in = (const float *)block->operands[CIRCLET_A] + block->in + channel;
        ptrdiff_t out = block->out + y * p->out_row_stride + channel;
        in += y * w->stride_down * in_row;
        for (int32_t left = block->width; left; left--, in += in_step, out += out_step) {
            if (streams) {
                PREFETCH_FAR(in + in_ahead);
                if (w->stride_down > 1) PREFETCH_FAR(in + in_ahead - in_row);
                PREFETCH_FAR((correlates ? b : e.out) + out + out_ahead);
                if (e.gate) PREFETCH_FAR(e.gate + out + out_ahead);
            }
            vec value = correlates ? v_load_n(b + out, count) : bias;
            UNROLL for (int ky = 0; ky < down; ky++) {
                const float *row = opaque_pointer(in + row_offset[ky]);
                vec sum = v_zero();
                UNROLL for (int kx = 0; kx < across; kx++) {
                    vec input = v_load_n(row + column_offset[kx], count);
                    if (correlates) {
                        filter[ky][kx] = v_fma(input, value, filter[ky][kx]);
                    } else {
                        sum = kx ? v_fma(input, filter[ky][kx], sum) : v_mul(input, filter[ky][kx]);
                    }
                }
                if (!correlates) value = v_add(value, sum);
            }
            if (!correlates) finish(&e, value, out, count);
        }
    }
    if (!correlates) return;
    UNROLL for (int ky = 0; ky < down; ky++) {
        UNROLL for (int kx = 0; kx < across; kx++) {
            if (is_padded && (ky >= rows || kx >= columns)) continue;
            float *tap =
                e.out + first_tap + ky * p->filter_row_stride + kx * p->filter_column_stride;
            v_store_n(tap, v_add(v_load_n(tap, count), filter[ky][kx]), count);
        }
    }
}

CIRCLET_INLINE void run_block(const pixel_block *block, const int down, const int across,
                              const int correlates) {
    int32_t channel = block->channels.first;
    for (; channel + LANES <= block->channels.end; channel += LANES) {
        run_channels(block, channel, LANES, down, across, correlates);
    }
    if (channel < block->channels.end) {
        run_channels(block, channel, block->channels.end - channel, down, across, correlates);
    }
}

#define BLOCK_RUNNER(down, across)                                                                 \
    CIRCLET_OUTLINE void convolve_##down##across(const pixel_block *block) {                       \
        run_block(block, down, across, 0);                                                         \
    }                                                                                              \
    CIRCLET_OUTLINE void correlate_##down##across(const pixel_block *block) {                      \
        run_block(block, down, across, 1);                                                         \
    }
#define RUNNERS(down, across) {convolve_##down##across, correlate_##down##across}

BLOCK_RUNNER(1, 1)
BLOCK_RUNNER(1, 2)
BLOCK_RUNNER(1, 3)
BLOCK_RUNNER(2, 1)
BLOCK_RUNNER(2, 2)
BLOCK_RUNNER(2, 3)
BLOCK_RUNNER(3, 1)
BLOCK_RUNNER(3, 2)
BLOCK_RUNNER(3, 3)
BLOCK_RUNNER(3, 5)
BLOCK_RUNNER(5, 3)
BLOCK_RUNNER(5, 5)

static void dispatch_block(const pixel_block *block, int correlates) {
    static void (*const runners[4][4][2])(const pixel_block *) = {
        {RUNNERS(1, 1), RUNNERS(1, 2), RUNNERS(1, 3), RUNNERS(3, 5)},
        {RUNNERS(2, 1), RUNNERS(2, 2), RUNNERS(2, 3), RUNNERS(3, 5)},
        {RUNNERS(3, 1), RUNNERS(3, 2), RUNNERS(3, 3), RUNNERS(3, 5)},
        {RUNNERS(5, 3), RUNNERS(5, 3), RUNNERS(5, 3), RUNNERS(5, 5)},
    };
    int rows = block->tap_rows.end - block->tap_rows.first;
    int columns = block->tap_columns.end - block->tap_columns.first;
    runners[min_int(rows, 4) - 1][min_int(columns, 4) - 1][correlates](block);
}

/* Neighbouring outputs of one axis that have the same taps inside the image. */
typedef struct {
    span outputs, taps;
    int32_t input; /* under the first output's first valid tap */
} tap_stretch;

#define MOST_STRETCHES (2 * MOST_TAPS + 1)

/* Returns how many there are; or 0 if some output has no tap inside the image. */
static int find_stretches(tap_stretch *found, int32_t outputs, int32_t size, int32_t taps,
                          int32_t stride, int32_t dilation, int32_t before) {
    int count = 0;
    for (int32_t i = 0; i < outputs; count++) {
        const int32_t origin = i * stride - before;
        const span inside = span_inside(origin, dilation, taps, size);
        if (inside.first >= inside.end) return 0;
        /* It ends when its last tap leaves the image, or an earlier one enters. */
        int32_t length = divide_up(size - origin - (inside.end - 1) * dilation, stride);
        if (inside.first) {
            length = min_int(length, divide_up(-origin - (inside.first - 1) * dilation, stride));
        }
        found[count].taps = inside;
        found[count].input = origin + inside.first * dilation;
        found[count].outputs.first = i;
        found[count].outputs.end = i = min_int(i + length, outputs);
    }
    return count;
}

/* Returns 0, having done nothing, if the general code must do it. */
static int run_small_filter(const circlet_depthwise *p, void *const *operands, span rows,
                            span channels, int correlates) {
    const circlet_window *w = &p->window;
    const int32_t band = max_int(BAND_FLOATS / (w->out_width * LANES), 1);
    tap_stretch down[MOST_STRETCHES], across[MOST_STRETCHES];
    pixel_block block;
    if (w->taps_down > MOST_TAPS || w->taps_across > MOST_TAPS) return 0;
    const int columns = find_stretches(across, w->out_width, w->in_width, w->taps_across,
                                       w->stride_across, w->dilation_across, w->left);
    if (!columns || !find_stretches(down, w->out_height, w->in_height, w->taps_down, w->stride_down,
                                    w->dilation_down, w->top)) {
        return 0;
    }
    block.p = p;
    block.streams = p->streams;
    block.operands = operands;
    block.channels = channels;
    for (int32_t row = rows.first; row < rows.end; row += block.height) {
        const int32_t image = row / w->out_height, y = row % w->out_height;
        const tap_stretch *s = down;
        while (y >= s->outputs.end) s++;
        const int32_t in_y =
            image * w->in_height + s->input + (y - s->outputs.first) * w->stride_down;
        block.tap_rows = s->taps;
        block.height = min_int(min_int(band, rows.end - row), s->outputs.end - y);
        for (const tap_stretch *t = across; t < across + columns; t++) {
            block.tap_columns = t->taps;
            block.width = t->outputs.end - t->outputs.first;
            block.in = ((ptrdiff_t)in_y * w->in_width + t->input) * w->channels;
            block.out = image * p->out_image_stride + y * p->out_row_stride +
                        t->outputs.first * p->out_column_stride;
            dispatch_block(&block, correlates);
        }
    }
    return 1;
}
