/* The transforms of Winograd's 3x3 convolution, for output tiles of 2x2 and 4x4.
 *
 * Tiles are [tile, point, channel]. The points are 0, 1, -1 and infinity for the small tile; for
 * the large one 0, +-1/sqrt(2), +-sqrt(2) and infinity, which round less than whole numbers do. */
#ifndef CIRCLET_WINOGRAD_H
#define CIRCLET_WINOGRAD_H

#include "epilogue.h"
#include "window.h"

#define MOST_POINTS 6
#define NEAR 0.70710678f
#define FAR 1.41421356f

CIRCLET_INLINE vec plus_times(vec base, float weight, vec value) {
    return v_fma(v_splat(weight), value, base);
}

/* Each of these three transforms one line of a tile, whose values lie `step` apart, in place. */

CIRCLET_INLINE void transform_input(vec *d, const int step, const int size) {
    vec d0 = d[0], d1 = d[step], d2 = d[2 * step], d3 = d[3 * step];
    if (size == 2) {
        d[0] = v_sub(d2, d0);
        d[step] = v_add(d2, d1);
        d[2 * step] = v_sub(d2, d1);
        d[3 * step] = v_sub(d3, d1);
        return;
    }
    vec d4 = d[4 * step], d5 = d[5 * step];
    vec near_even = plus_times(d4, -2.0f, d2), near_odd = plus_times(d3, -2.0f, d1);
    vec far_even = plus_times(d4, -0.5f, d2), far_odd = plus_times(d3, -0.5f, d1);
    d[0] = plus_times(v_add(d0, d4), -2.5f, d2);
    d[step] = plus_times(near_even, NEAR, near_odd);
    d[2 * step] = plus_times(near_even, -NEAR, near_odd);
    d[3 * step] = plus_times(far_even, FAR, far_odd);
    d[4 * step] = plus_times(far_even, -FAR, far_odd);
    d[5 * step] = plus_times(v_add(d1, d5), -2.5f, d3);
}

CIRCLET_INLINE void transform_output(vec *m, const int step, const int size) {
    vec near_sum = v_add(m[step], m[2 * step]), near_gap = v_sub(m[step], m[2 * step]);
    if (size == 2) {
        m[0] = v_add(m[0], near_sum);
        m[step] = v_add(near_gap, m[3 * step]);
        return;
    }
    vec far_sum = v_add(m[3 * step], m[4 * step]), far_gap = v_sub(m[3 * step], m[4 * step]);
    m[0] = v_add(m[0], v_add(near_sum, far_sum));
    m[step] = plus_times(v_mul(near_gap, v_splat(NEAR)), FAR, far_gap);
    m[2 * step] = plus_times(v_add(far_sum, far_sum), 0.5f, near_sum);
    m[3 * step] = plus_times(plus_times(m[5 * step], NEAR / 2, near_gap), 2 * FAR, far_gap);
}

/* The transpose of transform_output. */
CIRCLET_INLINE void transform_gradient(vec *y, const int step, const int size) {
    vec y0 = y[0], y1 = y[step];
    if (size == 2) {
        y[step] = v_add(y0, y1);
        y[2 * step] = v_sub(y0, y1);
        y[3 * step] = y1;
        return;
    }
    vec y2 = y[2 * step], y3 = y[3 * step];
    vec near_even = plus_times(y0, 0.5f, y2), near_odd = plus_times(y1, 0.5f, y3);
    vec far_even = plus_times(y0, 2.0f, y2), far_odd = plus_times(y1, 2.0f, y3);
    y[step] = plus_times(near_even, NEAR, near_odd);
    y[2 * step] = plus_times(near_even, -NEAR, near_odd);
    y[3 * step] = plus_times(far_even, FAR, far_odd);
    y[4 * step] = plus_times(far_even, -FAR, far_odd);
    y[5 * step] = y3;
}

CIRCLET_INLINE void transform_line(vec *d, const int step, const int size, const int is_gradient) {
    if (is_gradient) {
        transform_gradient(d, step, size);
    } else {
        transform_input(d, step, size);
    }
}

/* The part of a tile's patch that lies inside the image. */
typedef struct {
    span rows, columns;
    ptrdiff_t origin, row_step, column_step;
    int is_whole;
} winograd_patch;

CIRCLET_INLINE winograd_patch patch_of(const circlet_winograd *p, int32_t tile_row, int32_t x,
                                       int side) {
    const int32_t top = tile_row % p->tiles_down * p->size - p->top, left = x * p->size - p->left;
    winograd_patch at;
    at.rows = span_inside(top, 1, side, p->height);
    at.columns = span_inside(left, 1, side, p->width);
    at.column_step = p->channels;
    at.row_step = (ptrdiff_t)p->width * p->channels;
    at.origin = (tile_row / p->tiles_down * p->height + top) * at.row_step + left * at.column_step;
    at.is_whole = at.rows.end - at.rows.first + at.columns.end - at.columns.first == 2 * side;
    return at;
}

CIRCLET_INLINE int is_within(span s, int i) { return i >= s.first && i < s.end; }

/* Some tiles of the images, counted through all of them, and where their points lie. */
typedef struct {
    span tiles;
    float *points;
    ptrdiff_t point_step, tile_step;
} tile_batch;

CIRCLET_INLINE void split_tile(const winograd_patch *at, const float *image, float *tile,
                               ptrdiff_t point_step, int count, const int size,
                               const int is_gradient, const int is_whole) {
    const int points = size + 2, side = is_gradient ? size : points;
    vec d[MOST_POINTS * MOST_POINTS];
    UNROLL for (int x = 0; x < side; x++) {
        if (!is_whole && !is_within(at->columns, x)) {
            UNROLL for (int y = 0; y < points; y++)
                d[y * points + x] = v_zero();
            continue;
        }
        ptrdiff_t offset = at->origin + x * at->column_step;
        UNROLL for (int y = 0; y < side; y++, offset += at->row_step) {
            const int is_inside = is_whole || is_within(at->rows, y);
            d[y * points + x] = is_inside ? v_load_n(image + offset, count) : v_zero();
            OPAQUE(offset);
        }
        transform_line(d + x, points, size, is_gradient);
    }
    UNROLL for (int y = 0; y < points; y++) {
        transform_line(d + y * points, 1, size, is_gradient);
        UNROLL for (int x = 0; x < points; x++, tile += point_step) {
            v_store_n(tile, d[y * points + x], count);
            OPAQUE(tile);
        }
    }
}

CIRCLET_INLINE void split_as(const circlet_winograd *p, const float *image, const tile_batch batch,
                             const int size, const int is_gradient) {
    int32_t row = batch.tiles.first / p->tiles_across, x = batch.tiles.first % p->tiles_across;
    for (int32_t i = 0; i < batch.tiles.end - batch.tiles.first; i++) {
        const winograd_patch at = patch_of(p, row, x, is_gradient ? size : size + 2);
        float *tile = batch.points + i * batch.tile_step;
        for (int32_t c = 0; c < p->channels; c += LANES, tile += LANES) {
            const int count = min_int(LANES, p->channels - c);
            if (count == LANES && at.is_whole) {
                split_tile(&at, image + c, tile, batch.point_step, LANES, size, is_gradient, 1);
            } else if (count == LANES) {
                split_tile(&at, image + c, tile, batch.point_step, LANES, size, is_gradient, 0);
            } else {
                split_tile(&at, image + c, tile, batch.point_step, count, size, is_gradient, 0);
            }
        }
        x = x + 1 < p->tiles_across ? x + 1 : 0;
        row += x == 0;
    }
}

CIRCLET_OUTLINE void split_tiles(const circlet_winograd *p, const float *image,
                                 const tile_batch *batch) {
    if (p->size == 2 && p->is_gradient) split_as(p, image, *batch, 2, 1);
    if (p->size == 2 && !p->is_gradient) split_as(p, image, *batch, 2, 0);
    if (p->size == 4 && p->is_gradient) split_as(p, image, *batch, 4, 1);
    if (p->size == 4 && !p->is_gradient) split_as(p, image, *batch, 4, 0);
}

CIRCLET_INLINE void join_tile(const winograd_patch *at, const float *tile, ptrdiff_t point_step,
                              vec bias, const epilogue *e, int32_t channel, int count,
                              const int size) {
    const int points = size + 2;
    vec m[MOST_POINTS * MOST_POINTS];
    UNROLL for (int y = 0; y < points; y++) {
        UNROLL for (int x = 0; x < points; x++, tile += point_step) {
            m[y * points + x] = v_load_n(tile, count);
            OPAQUE(tile);
        }
        transform_output(m + y * points, 1, size);
    }
    UNROLL for (int x = 0; x < size; x++) {
        if (x >= at->columns.end) break;
        ptrdiff_t offset = at->origin + x * at->column_step + channel;
        transform_output(m + x, points, size);
        UNROLL for (int y = 0; y < size; y++, offset += at->row_step) {
            if (y < at->rows.end) finish(e, v_add(m[y * points + x], bias), offset, count);
            OPAQUE(offset);
        }
    }
}

CIRCLET_INLINE void join_as(const circlet_winograd *p, void *const *operands,
                            const tile_batch batch, const int size) {
    const float *biases = (const float *)operands[CIRCLET_BIAS];
    const epilogue e = epilogue_of(&p->epilogue, operands);
    int32_t row = batch.tiles.first / p->tiles_across, x = batch.tiles.first % p->tiles_across;
    for (int32_t i = 0; i < batch.tiles.end - batch.tiles.first; i++) {
        const winograd_patch at = patch_of(p, row, x, size);
        const float *tile = batch.points + i * batch.tile_step;
        for (int32_t c = 0; c < p->channels; c += LANES, tile += LANES) {
            const int count = min_int(LANES, p->channels - c);
            const vec bias = biases ? v_load_n(biases + c, count) : v_zero();
            if (count == LANES) {
                join_tile(&at, tile, batch.point_step, bias, &e, c, LANES, size);
            } else {
                join_tile(&at, tile, batch.point_step, bias, &e, c, count, size);
            }
        }
        x = x + 1 < p->tiles_across ? x + 1 : 0;
        row += x == 0;
    }
}

/* Into the output, by way of the epilogue. */
CIRCLET_OUTLINE void join_tiles(const circlet_winograd *p, void *const *operands,
                                const tile_batch *batch) {
    if (p->size == 2) join_as(p, operands, *batch, 2);
    if (p->size == 4) join_as(p, operands, *batch, 4);
}

#endif
