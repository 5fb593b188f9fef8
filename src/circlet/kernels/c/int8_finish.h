/* From blocks of int32 sums to a layer's output, without vectors. The results are those of
 * requantize.h, which still takes the rare factors and values that the short ways here do not. */
#ifndef CIRCLET_INT8_FINISH_H
#define CIRCLET_INT8_FINISH_H

#include "int8_core.h"
#include "requantize.h"

#define TILE_PIXELS 4
#define CELL_CHANNELS 4

/* The sums of some channels, at pixels that follow each other in the output. */
typedef struct {
    const circlet_int8_layer *layer;
    const int32_t *factors, *sums;
    void *out;
    ptrdiff_t at; /* the first sum's place in the output */
    int32_t first_channel, channels, pixels;
} sums_block;

typedef void (*finisher)(const sums_block *block);

/* How a block's sums lie. */
enum {
    IN_TILE,  /* [channel, TILE_PIXELS] */
    IN_PIXEL, /* [channel] */
    IN_CELLS, /* [pixel, CELL_CHANNELS] */
    IN_PLANE  /* [pixel] */
};

/* How they are rounded. Where the output stops at its zero point, a negative tie cannot matter. */
enum { AS_LITERT, AS_LITERT_RECTIFIED, AS_ONNX, AS_DOUBLE };

/* A factor as multiplier / 2^31 / 2^(shift + 1). A float or a double has that form too, but for its
 * last bits. */
typedef struct {
    int32_t multiplier, shift;
} short_factor;

CIRCLET_INLINE short_factor short_factor_at(const int32_t *entry, int32_t columns,
                                            const int rounding) {
    short_factor f;
    if (rounding == AS_ONNX) {
        f.multiplier = 1 << 30 | (entry[0] & 0x7fffff) << 7;
        f.shift = 125 - (entry[0] >> 23);
    } else if (rounding == AS_DOUBLE) {
        f.multiplier = 1 << 30 | (entry[1] & 0xfffff) << 10 | (int32_t)((uint32_t)entry[0] >> 22);
        f.shift = 1021 - (entry[1] >> 20);
    } else {
        f.multiplier = entry[0];
        f.shift = ~entry[columns];
    }
    return f;
}

/* With a shift, no later sum can overflow. */
CIRCLET_INLINE int is_short(short_factor f, const int rounding) {
    if (rounding >= AS_ONNX) return f.shift >= 3 && f.shift <= 30;
    return is_normal(f.multiplier) && f.shift > 0;
}

CIRCLET_OUTLINE void finish_as_litert(int8_t *to, int32_t sum, const int32_t *entry,
                                      const circlet_int8_layer *p) {
    const factor f = load_factor(entry, p->columns, 0, 1);
    store_result(to, rescale(sum, &f), &p->output, 1);
}

CIRCLET_OUTLINE void finish_as_onnx(int8_t *to, int32_t sum, const int32_t *entry,
                                    const circlet_int8_layer *p) {
    const factor f = factor_of(*entry, 0);
    store_result(to, nearest_even((float)sum * real_factor(&f)), &p->output, 1);
}

CIRCLET_OUTLINE void finish_as_double(int8_t *to, int32_t sum, const int32_t *entry,
                                      const circlet_int8_layer *p) {
    store_result(to, rescale_exactly(sum, entry, 1), &p->output, 1);
}

CIRCLET_INLINE void finish_slowly(int8_t *to, int32_t sum, const int32_t *entry,
                                  const circlet_int8_layer *p, const int rounding) {
    if (rounding == AS_ONNX) {
        finish_as_onnx(to, sum, entry, p);
    } else if (rounding == AS_DOUBLE) {
        finish_as_double(to, sum, entry, p);
    } else {
        finish_as_litert(to, sum, entry, p);
    }
}

/* Whether floating point might round the product the other way. It is off by less than 2 of the
 * high word's units, and float32's own error is less than 2^-13 of a step that fits a byte. */
CIRCLET_INLINE int is_near_tie(int32_t high, int32_t shift) {
    const uint32_t margin = (2u << (31 - shift)) + (1u << 19);
    return ((uint32_t)high << (31 - shift)) + (0x80000000u + margin) <= 2 * margin;
}

/* What becomes of twice the steps. `nudge` holds the zero point, and the half that rounds. */
typedef struct {
    int32_t nudge, lowest, highest;
} byte_range;

CIRCLET_INLINE byte_range byte_range_of(const circlet_int8_output *grid) {
    const byte_range range = {2 * grid->zero_point + 1, grid->lowest, grid->highest};
    return range;
}

CIRCLET_INLINE int saturates(const circlet_int8_output *grid) {
    return HAS_SATURATION && grid->lowest == INT8_MIN && grid->highest == INT8_MAX;
}

CIRCLET_INLINE int8_t byte_of(int32_t high, int32_t shift, byte_range range, const int is_whole) {
    const int32_t halves = (high >> shift) + range.nudge;
    if (is_whole) return (int8_t)saturated_half(halves);
    return (int8_t)min_int(max_int(halves >> 1, range.lowest), range.highest);
}

/* Returns 0 if the sum has to go the slow way. */
CIRCLET_INLINE int finish_sum(int8_t *to, int32_t sum, short_factor f, byte_range range,
                              const int rounding, const int is_whole) {
    int32_t high = multiply_normal(sum, f.multiplier);
    if (rounding >= AS_ONNX && is_near_tie(high, f.shift)) return 0;
    if (rounding == AS_LITERT) high += high >> 31; /* so that ties go away from zero */
    *to = byte_of(high, f.shift, range, is_whole);
    return 1;
}

CIRCLET_INLINE int32_t channel_step_in(const int layout) {
    return layout == IN_TILE ? TILE_PIXELS : 1;
}

CIRCLET_INLINE int32_t pixel_step_in(const int layout) {
    return layout == IN_CELLS ? CELL_CHANNELS : 1;
}

/* Returns 0 if it has left out a channel whose factor is not short. With LiteRT's rounding it calls
 * nothing, and so has all registers to itself. */
CIRCLET_INLINE int finish_short(const sums_block *b, const int layout, const int rounding,
                                const int is_whole) {
    const circlet_int8_layer *p = b->layer;
    const int32_t columns = p->columns, words = rounding == AS_DOUBLE ? 2 : 1;
    const int32_t pixels = layout == IN_TILE ? TILE_PIXELS : layout == IN_PIXEL ? 1 : b->pixels;
    const byte_range range = byte_range_of(&p->output);
    const int32_t *entry = b->factors + words * b->first_channel, *sums = b->sums;
    const int32_t *const end = entry + words * (layout == IN_PLANE ? 1 : b->channels);
    int8_t *out = (int8_t *)b->out + b->at;
    int is_done = 1;
    do {
        const short_factor f = short_factor_at(entry, columns, rounding);
        if (is_short(f, rounding)) {
            const int32_t *sum = sums;
            ptrdiff_t at = 0;
            UNROLL for (int32_t i = 0; i < pixels; i++) {
                if (!finish_sum(out + at, *sum, f, range, rounding, is_whole)) {
                    finish_slowly(out + at, *sum, entry, p, rounding);
                }
                at += columns;
                sum += pixel_step_in(layout);
            }
        } else {
            is_done = 0;
        }
        sums += channel_step_in(layout);
        out++;
    } while ((entry += words) != end);
    return is_done;
}

CIRCLET_INLINE void finish_others(const sums_block *b, const int layout, const int rounding) {
    const int32_t columns = b->layer->columns, words = rounding == AS_DOUBLE ? 2 : 1;
    for (int32_t channel = 0; channel < b->channels; channel++) {
        const int32_t *entry = b->factors + words * (b->first_channel + channel);
        const int32_t *sums = b->sums + channel * channel_step_in(layout);
        if (is_short(short_factor_at(entry, columns, rounding), rounding)) continue;
        for (ptrdiff_t i = 0; i < b->pixels; i++) {
            finish_slowly((int8_t *)b->out + (b->at + channel + i * columns),
                          sums[i * pixel_step_in(layout)], entry, b->layer, rounding);
        }
    }
}

CIRCLET_INLINE void finish_block(const sums_block *b, const int layout, const int rounding) {
    const circlet_int8_output *grid = &b->layer->output;
    const int is_rectified =
        rounding == AS_LITERT && layout != IN_PIXEL && grid->lowest >= grid->zero_point;
    int is_done;
    if (is_rectified && (!HAS_SATURATION || saturates(grid))) {
        is_done = finish_short(b, layout, AS_LITERT_RECTIFIED, HAS_SATURATION);
    } else if (layout != IN_PIXEL && saturates(grid)) {
        is_done = finish_short(b, layout, rounding, 1);
    } else {
        is_done = finish_short(b, layout, rounding, 0);
    }
    if (!is_done) finish_others(b, layout, rounding);
}

#define FINISHER(name, layout, rounding)                                                           \
    CIRCLET_OUTLINE void name(const sums_block *block) { finish_block(block, layout, rounding); }

#endif
