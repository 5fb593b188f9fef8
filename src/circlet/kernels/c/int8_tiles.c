/* Convolutions and dense layers on int8 without vectors. The patches of TILE_PIXELS output pixels
 * are widened into the scratch, and then meet every filter, where it lies. Pixels that fill no tile
 * go one by one. There is a kernel for each rounding, so that an export links only its own. */
#include "int8_finish.h"
#include "window.h"

/* Some filters times the patches of a tile, or of one pixel. */
typedef struct {
    const void *patches;
    const int8_t *filters;
    const int32_t *bias;
    int32_t *sums; /* [filter, pixel], with room to round the filters up to a block */
    int32_t count, depth;
} tile_job;

/* The patch that is being gathered: that of one `pixel` among `pixels`. */
typedef struct {
    void *patches;
    int8_t *bytes; /* room for one patch as it is */
    int32_t pixel, pixels, depth, zero_point;
} patch_slot;

#if CIRCLET_PAIRS
#include "int8_tiles_pairs.h"
#else
#include "int8_tiles_plain.h"
#endif

/* Any patch, in runs of the image and of padding. */
CIRCLET_OUTLINE void gather_runs(const patch_slot *slot, const circlet_int8_layer *p,
                                 const int8_t *in, const window_rows *rows, int32_t left) {
    const circlet_window *w = &p->window;
    const int32_t inputs = w->channels / p->groups;
    const span inside = span_inside(left, w->dilation_across, w->taps_across, w->in_width);
    const int32_t run = w->dilation_across == 1 && p->groups == 1 ? inside.end - inside.first : 1;
    int32_t done = 0;
    for (int32_t ky = rows->taps.first; ky < rows->taps.end; ky++) {
        for (int32_t kx = inside.first; kx < inside.end; kx += run) {
            const int32_t at = (ky * w->taps_across + kx) * inputs;
            const ptrdiff_t column = (ptrdiff_t)(left + kx * w->dilation_across) * w->channels;
            put_padding(slot, done, at);
            put_rows(slot, at, in + (rows->origin + ky * rows->step + column), run * inputs, 1, 0);
            done = at + run * inputs;
        }
    }
    put_padding(slot, done, p->depth);
}

/* Goes through the output's pixels. */
typedef struct {
    int32_t image, y, x;
    window_rows rows;
} pixel_walk;

CIRCLET_OUTLINE void gather_tile(patch_slot *slot, const circlet_int8_layer *p, const int8_t *in,
                                 pixel_walk *walk) {
    const circlet_window *w = &p->window;
    const int32_t run = w->taps_across * w->channels;
    const int has_whole_rows = p->groups == 1 && w->dilation_across == 1;
    for (slot->pixel = 0; slot->pixel < slot->pixels; slot->pixel++, walk->x++) {
        const window_rows *rows = &walk->rows;
        int32_t left;
        if (walk->x == w->out_width) {
            walk->x = 0;
            if (++walk->y == w->out_height) {
                walk->y = 0;
                walk->image++;
            }
            walk->rows = rows_under(w, walk->image, walk->y);
        }
        left = walk->x * w->stride_across - w->left;
        if (has_whole_rows && left >= 0 && left + w->taps_across <= w->in_width &&
            rows->taps.first < rows->taps.end) {
            const ptrdiff_t top = rows->origin + rows->taps.first * rows->step;
            put_padding(slot, 0, rows->taps.first * run);
            put_rows(slot, rows->taps.first * run, in + (top + left * w->channels), run,
                     rows->taps.end - rows->taps.first, rows->step);
            put_padding(slot, rows->taps.end * run, p->depth);
        } else {
            gather_runs(slot, p, in, rows, left);
        }
        close_patch(slot);
    }
}

/* The filters' zero point takes a share of each patch's total away from all its sums. */
CIRCLET_OUTLINE void find_shares(int32_t *shares, const patch_slot *slot, int32_t zero_point) {
    for (int32_t pixel = 0; pixel < slot->pixels; pixel++) {
        shares[pixel] = (int32_t)((uint32_t)patch_total(slot, pixel) * (uint32_t)-zero_point);
    }
}

CIRCLET_OUTLINE void add_shares(const tile_job *job, const int32_t *shares, int32_t pixels) {
    for (int32_t pixel = 0; pixel < pixels; pixel++) {
        const int32_t share = shares[pixel], count = job->count * pixels;
        for (int32_t i = pixel; i < count; i += pixels) job->sums[i] = i_add(job->sums[i], share);
    }
}

/* The pixels of one group of channels. */
CIRCLET_OUTLINE void run_tiles(const circlet_int8_layer *p, void *const *operands, span pixels,
                               int32_t group, int32_t *scratch, const finisher *finishers) {
    static const int32_t no_bias[CIRCLET_TILE_FILTERS] = {0};
    const circlet_window *w = &p->window;
    const int32_t each = p->columns / p->groups, first = group * each, end = first + each;
    const int32_t row = pixels.first / w->out_width, depth = p->depth;
    const int32_t *bias = (const int32_t *)operands[CIRCLET_LAYER_BIAS];
    const int8_t *filters = (const int8_t *)operands[CIRCLET_LAYER_FILTERS];
    const int8_t *in =
        (const int8_t *)operands[CIRCLET_LAYER_X] + group * (w->channels / p->groups);
    /* A patch's bytes are widened before there are any sums, so the two share their room. */
    int32_t *sums = scratch + p->block_rows * p->patch_stride / 2, shares[TILE_PIXELS];
    patch_slot slot = {scratch, (int8_t *)sums, 0, 0, depth, p->input_zero_point};
    tile_job job = {scratch, NULL, no_bias, sums, 0, depth};
    sums_block block = {p,    (const int32_t *)operands[CIRCLET_LAYER_FACTORS],
                        sums, operands[CIRCLET_LAYER_OUT],
                        0,    0,
                        0,    0};
    pixel_walk walk;
    walk.image = row / w->out_height;
    walk.y = row % w->out_height;
    walk.x = pixels.first % w->out_width;
    walk.rows = rows_under(w, walk.image, walk.y);
    for (int32_t pixel = pixels.first; pixel < pixels.end; pixel += slot.pixels) {
        block.pixels = slot.pixels = pixels.end - pixel < p->block_rows ? 1 : p->block_rows;
        if (p->is_pointwise) {
            put_pixels(&slot, in + (ptrdiff_t)pixel * depth);
        } else {
            gather_tile(&slot, p, in, &walk);
        }
        if (p->filter_zero_point) find_shares(shares, &slot, p->filter_zero_point);
        for (int32_t column = first; column < end; column += CIRCLET_TILE_FILTERS) {
            block.channels = job.count = min_int(CIRCLET_TILE_FILTERS, end - column);
            block.first_channel = column;
            block.at = (ptrdiff_t)pixel * p->columns + column;
            job.filters = filters + (ptrdiff_t)column * depth;
            if (bias) job.bias = bias + column;
            multiply_patches(&job, slot.pixels);
            if (p->filter_zero_point) add_shares(&job, shares, slot.pixels);
            finishers[slot.pixels == 1](&block);
        }
    }
}

/* A unit is `block_rows` output pixels, which is TILE_PIXELS or 1. The finishers are for those. */
CIRCLET_INLINE void run_layer(const void *params, void *const *operands, int32_t begin, int32_t end,
                              float *scratch, const finisher *finishers) {
    const circlet_int8_layer *p = (const circlet_int8_layer *)params;
    const int32_t count = p->window.images * p->window.out_height * p->window.out_width;
    const span pixels = {begin * p->block_rows, min_int(end * p->block_rows, count)};
    for (int32_t group = 0; group < p->groups; group++) {
        run_tiles(p, operands, pixels, group, (int32_t *)scratch, finishers);
    }
}

FINISHER(finish_tile, IN_TILE, AS_LITERT)
FINISHER(finish_pixel, IN_PIXEL, AS_LITERT)
FINISHER(finish_onnx_tile, IN_TILE, AS_ONNX)
FINISHER(finish_onnx_pixel, IN_PIXEL, AS_ONNX)
FINISHER(finish_double_tile, IN_TILE, AS_DOUBLE)
FINISHER(finish_double_pixel, IN_PIXEL, AS_DOUBLE)

CIRCLET_OUTLINE void keep_sums(const sums_block *b) {
    const int32_t *sum = b->sums;
    for (int32_t channel = 0; channel < b->channels; channel++) {
        int32_t *out = (int32_t *)b->out + (b->at + channel);
        for (ptrdiff_t i = 0; i < b->pixels; i++) out[i * b->layer->columns] = *sum++;
    }
}

CIRCLET_KERNEL(int8_tiles_sums) {
    const finisher finishers[] = {keep_sums, keep_sums};
    run_layer(params, operands, begin, end, scratch, finishers);
}

CIRCLET_KERNEL(int8_tiles) {
    const finisher finishers[] = {finish_tile, finish_pixel};
    run_layer(params, operands, begin, end, scratch, finishers);
}

CIRCLET_KERNEL(int8_tiles_onnx) {
    const finisher finishers[] = {finish_onnx_tile, finish_onnx_pixel};
    run_layer(params, operands, begin, end, scratch, finishers);
}

CIRCLET_KERNEL(int8_tiles_double) {
    const finisher finishers[] = {finish_double_tile, finish_double_pixel};
    run_layer(params, operands, begin, end, scratch, finishers);
}
