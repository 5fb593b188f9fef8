/* What the hosts' int8 convolutions and depthwise layers share.
 *
 * The inputs under a block of output pixels are staged in the scratch, with their padding. That is
 * the *plane*. One table says where each pixel's inputs start in it, and another how far from
 * there each word of the filter finds its own. So the inner loops know no window and no border. */
#ifndef CIRCLET_INT8_BLOCKS_H
#define CIRCLET_INT8_BLOCKS_H

#include "int8_ending.h"
#include "window.h"

/* Whole rows of an image, or a part of one row. */
typedef struct {
    const int8_t *image, *end; /* all of the input before `end` may be read */
    int32_t top, left;         /* where the first pixel's window starts */
    int32_t rows, width;
    ptrdiff_t first_pixel;
} output_block;

CIRCLET_INLINE output_block block_at(const circlet_int8_blocks *p, const int8_t *in,
                                     int32_t index) {
    const circlet_window *w = &p->layer.window;
    const ptrdiff_t image_size = (ptrdiff_t)w->in_height * w->in_width * w->channels;
    const int32_t across = divide_up(w->out_width, p->width), band = index / across;
    const int32_t down = divide_up(w->out_height, p->rows), image = band / down;
    const int32_t y = band % down * p->rows, x = index % across * p->width;
    output_block b;
    b.image = in + image * image_size;
    b.end = in + w->images * image_size;
    b.top = y * w->stride_down - w->top;
    b.left = x * w->stride_across - w->left;
    b.rows = min_int(p->rows, w->out_height - y);
    b.width = min_int(p->width, w->out_width - x);
    b.first_pixel = ((ptrdiff_t)image * w->out_height + y) * w->out_width + x;
    return b;
}

/* Null for a row of padding. */
CIRCLET_INLINE const int8_t *input_row(const circlet_window *w, const output_block *b, int32_t y) {
    if (y < 0 || y >= w->in_height) return NULL;
    return b->image + (ptrdiff_t)y * w->in_width * w->channels;
}

/* Which of `count` columns from the block's first lie inside the image. */
CIRCLET_INLINE span columns_inside(const circlet_window *w, const output_block *b, int32_t count) {
    span inside;
    inside.first = min_int(max_int(-b->left, 0), count);
    inside.end = max_int(min_int(w->in_width - b->left, count), inside.first);
    return inside;
}

/* It may write up to a vector too much. The plane is filled in order, and has room for that. */
CIRCLET_INLINE void fill_words(char *to, ptrdiff_t bytes, ivec words) {
    for (ptrdiff_t i = 0; i < bytes; i += QUAD_BYTES) store_words(to + i, words);
}

/* Returns the end of the table. */
CIRCLET_INLINE int32_t *list_offsets(int32_t *to, int32_t rows, int32_t row_step, int32_t columns,
                                     int32_t column_step) {
    for (int32_t y = 0; y < rows; y++) {
        for (int32_t x = 0; x < columns; x++) *to++ = y * row_step + x * column_step;
    }
    return to;
}

/* A tile may reach past the last pixel, so a batch of zeros follows. */
CIRCLET_INLINE int32_t *list_pixels(int32_t *to, const circlet_int8_blocks *p,
                                    int32_t pixel_bytes) {
    to = list_offsets(to, p->rows, p->row_step * p->pitch, p->width, p->column_step * pixel_bytes);
    memset(to, 0, BATCH_VECTORS * sizeof *to);
    return to + BATCH_VECTORS;
}

/* What a tile reads. */
typedef struct {
    ivec starts[4]; /* the bias, less what the inputs' zero point adds */
    const char *plane, *weights;
    const int32_t *pixels, *offsets;
    int32_t words;
    int32_t sliding_words; /* of a pixel, if windows are three pixels wide and move by one; or 0 */
} block_inputs;

CIRCLET_INLINE ivec bias_among(void *const *operands, int32_t first, int32_t count, int index) {
    const int32_t *bias = (const int32_t *)operands[CIRCLET_LAYER_BIAS];
    return bias ? vector_among(bias + first, count, index) : i_splat(0);
}

#endif
