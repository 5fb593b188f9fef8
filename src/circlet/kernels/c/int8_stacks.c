/* Depthwise layers on int8 for hosts. See int8_blocks.h.
 *
 * A word of the plane is a *stack*: one channel's inputs under WORD_VALUES taps that lie one above
 * the other. The filter is stacked alike, so one dot product does that many taps. */
#include "int8_blocks.h"

/* Up to a quad of channels. A pixel of the plane has room for `room` of them. */
typedef struct {
    int32_t first, count, room;
} channel_part;

/* A pixel of the plane must start at a whole vector where words are split. */
#ifdef SPLITS_WORDS
#define ROOM_MULTIPLE LANES
#else
#define ROOM_MULTIPLE 1
#endif

/* From `at` on in each row. A row that is null is padding. */
CIRCLET_INLINE void stack_pixels(char *to, const int8_t *const *rows, ptrdiff_t at, int32_t pixels,
                                 int32_t channels, int32_t room, const int8_t *end, quad padding) {
    const int is_flat = room == channels; /* then a quad may hold several pixels */
    const ptrdiff_t step = is_flat ? QUAD_BYTES : channels,
                    size = 4 * (is_flat ? QUAD_BYTES : room);
    int32_t count = is_flat ? divide_up(pixels * room, QUAD_BYTES) : pixels;
    for (; count; count--, at += step, to += size) {
        quad quads[WORD_VALUES];
        ivec words[4];
        UNROLL for (int i = 0; i < WORD_VALUES; i++) {
            quads[i] = rows[i] ? load_quad(rows[i] + at, end - rows[i] - at) : padding;
            quads[i] ^= splat_quad(STAGED_OFFSET);
        }
        interleave(words, quads);
        UNROLL for (int j = 0; j < 4; j++)
            store_words(to + j * QUAD_BYTES, words[j]);
    }
}

CIRCLET_OUTLINE void stack_plane(char *plane, const circlet_int8_blocks *p,
                                 const output_block *block, channel_part part) {
    const circlet_window w = p->layer.window;
    const output_block b = *block;
    const int32_t zero_point = p->layer.input_zero_point, size = 4 * part.room;
    const int32_t stacks = divide_up(w.taps_down, WORD_VALUES);
    const int32_t columns =
        (b.width - 1) * w.stride_across + (w.taps_across - 1) * w.dilation_across + 1;
    const span inside = columns_inside(&w, &b, columns);
    const ptrdiff_t start = (ptrdiff_t)(b.left + inside.first) * w.channels + part.first;
    for (int32_t y = 0; y < b.rows; y++) {
        for (int32_t stack = 0; stack < stacks; stack++) {
            /* A row of pixels further up has had the same inputs in a later stack. */
            if (y >= p->stack_step && stack + p->row_step < stacks) continue;
            char *to = plane + (ptrdiff_t)(y * p->row_step + stack * p->stack_step) * p->pitch;
            const int8_t *rows[WORD_VALUES];
            UNROLL for (int i = 0; i < WORD_VALUES; i++) {
                const int32_t tap = stack * WORD_VALUES + i;
                rows[i] = input_row(&w, &b, b.top + y * w.stride_down + tap * w.dilation_down);
            }
            fill_words(to, inside.first * size, splat_staged(zero_point));
            stack_pixels(to + inside.first * size, rows, start, inside.end - inside.first,
                         w.channels, part.room, b.end, splat_quad(zero_point));
            fill_words(to + inside.end * size, (columns - inside.end) * size,
                       splat_staged(zero_point));
        }
    }
}

/* To [word, 4 vectors], less its zero point, of which bytes have none. */
CIRCLET_OUTLINE void stack_filter(char *to, block_inputs *t, const circlet_int8_layer *p,
                                  void *const *operands, channel_part part) {
    const circlet_window *w = &p->window;
    const int8_t *filter = (const int8_t *)operands[CIRCLET_LAYER_FILTERS];
    const ptrdiff_t size = (ptrdiff_t)w->taps_down * w->taps_across * w->channels;
    ivec added[4] = {{0}};
    for (int32_t top = 0; top < w->taps_down; top += WORD_VALUES) {
        for (int32_t x = 0; x < w->taps_across; x++, to += 4 * QUAD_BYTES) {
            quad quads[WORD_VALUES];
            ivec words[4];
            UNROLL for (int i = 0; i < WORD_VALUES; i++) {
                const ptrdiff_t at = ((top + i) * w->taps_across + x) * w->channels + part.first;
                quads[i] = at < size ? load_quad(filter + at, size - at)
                                     : splat_quad(p->filter_zero_point);
            }
            interleave(words, quads);
            UNROLL for (int j = 0; j < 4; j++) {
                if (WORD_VALUES == 2)
                    words[j] = (ivec)((hvec)words[j] - (int16_t)p->filter_zero_point);
                added[j] = dot_words(added[j], splat_staged(p->input_zero_point), words[j]);
                store_words(to + j * QUAD_BYTES, words[j]);
            }
        }
    }
    UNROLL for (int j = 0; j < 4; j++)
        t->starts[j] =
            (ivec)((uvec)bias_among(operands, part.first, part.count, j) - (uvec)added[j]);
}

CIRCLET_INLINE void stack_tiles(ivec *out, const block_inputs *t, const int32_t *pixels, int count,
                                const int vectors) {
    const int rows = vectors == 1 ? 8 : VECTOR_REGISTERS > 16 ? 6 : 8 / vectors;
    for (; count > 0; count -= rows, pixels += rows, out += rows * vectors) {
        const char *inputs[8], *filter = t->weights;
        const int32_t *offset = t->offsets, *end = offset + t->words;
        ivec sums[8][4];
        UNROLL for (int i = 0; i < rows; i++) {
            inputs[i] = t->plane + pixels[i];
            OPAQUE(inputs[i]); /* or each load would add the plane again */
            UNROLL for (int j = 0; j < vectors; j++)
                sums[i][j] = t->starts[j];
        }
        do {
            const ptrdiff_t at = *offset;
            UNROLL for (int j = 0; j < vectors; j++) {
                ivec weights = load_words(filter + j * QUAD_BYTES), stacks[8];
                KEEP_LOADED(weights);
                UNROLL for (int i = 0; i < LOADS_AHEAD * rows; i++) {
                    stacks[i] = load_words(inputs[i] + at + j * QUAD_BYTES);
                    KEEP_LOADED(stacks[i]);
                }
                UNROLL for (int i = 0; i < rows; i++) {
                    if (!LOADS_AHEAD) stacks[i] = load_words(inputs[i] + at + j * QUAD_BYTES);
                    sums[i][j] = dot_words(sums[i][j], stacks[i], weights);
                }
            }
            filter += 4 * QUAD_BYTES;
        } while (++offset < end);
        UNROLL for (int i = 0; i < rows; i++) {
            UNROLL for (int j = 0; j < vectors; j++)
                out[i * vectors + j] = sums[i][j];
        }
    }
}

CIRCLET_OUTLINE void stack_batch(ivec *out, const block_inputs *t, const int32_t *pixels, int count,
                                 int vectors) {
    if (vectors == 4) {
        stack_tiles(out, t, pixels, count, 4);
    } else if (vectors == 2) {
        stack_tiles(out, t, pixels, count, 2);
    } else {
        stack_tiles(out, t, pixels, count, 1);
    }
}

/* A unit is up to a quad of channels for a block of pixels. Those of a block follow each other. */
CIRCLET_KERNEL(int8_stacks) {
    const circlet_int8_blocks *p = (const circlet_int8_blocks *)params;
    const circlet_window *w = &p->layer.window;
    const int32_t parts = divide_up(w->channels, QUAD_BYTES);
    const int32_t stacks = divide_up(w->taps_down, WORD_VALUES);
    const int32_t room = divide_up(w->channels, ROOM_MULTIPLE) * ROOM_MULTIPLE;
    channel_part part = {0, 0, min_int(room, QUAD_BYTES)};
    int32_t *offsets = list_pixels((int32_t *)scratch, p, 4 * part.room);
    char *plane = (char *)scratch + p->plane_start;
    char *weights = plane - (ptrdiff_t)stacks * w->taps_across * 4 * QUAD_BYTES;
    ivec sums[BATCH_VECTORS];
    block_inputs t;
    ending e;
    list_offsets(offsets, stacks, p->stack_step * p->pitch, w->taps_across,
                 w->dilation_across * 4 * part.room);
    t.plane = plane;
    t.weights = weights;
    t.pixels = (const int32_t *)scratch;
    t.offsets = offsets;
    t.words = stacks * w->taps_across;
    for (int32_t unit = begin; unit < end;) {
        const output_block b = block_at(p, (const int8_t *)operands[CIRCLET_LAYER_X], unit / parts);
        const int32_t pixels = b.rows * b.width;
        for (int32_t index = unit % parts; index < parts && unit < end; index++, unit++) {
            if (parts > 1 || unit == begin) {
                part.first = index * QUAD_BYTES;
                part.count = min_int(QUAD_BYTES, w->channels - part.first);
                stack_filter(weights, &t, &p->layer, operands, part);
                layer_ending(&e, &p->layer, (const int32_t *)operands[CIRCLET_LAYER_FACTORS],
                             part.first, part.count);
            }
            stack_plane(plane, p, &b, part);
            for (int32_t pixel = 0, most = BATCH_VECTORS / e.vectors; pixel < pixels;
                 pixel += most) {
                const int count = min_int(most, pixels - pixel);
                stack_batch(sums, &t, t.pixels + pixel, count, e.vectors);
                round_batch(&e, sums, count, operands[CIRCLET_LAYER_OUT],
                            (b.first_pixel + pixel) * w->channels + part.first, w->channels);
            }
        }
    }
}
