/* Which taps of a sliding window fall inside the image. */
#ifndef CIRCLET_WINDOW_H
#define CIRCLET_WINDOW_H

#include "params.h"
#include "simd.h"

typedef struct {
    int32_t first, end;
} span;

/* The i in [0, count) for which 0 <= origin + i * step < size. */
CIRCLET_INLINE span span_inside(int32_t origin, int32_t step, int32_t count, int32_t size) {
    span inside = {0, count};
    while (inside.first < count && origin + inside.first * step < 0) inside.first++;
    while (inside.end > inside.first && origin + (inside.end - 1) * step >= size) inside.end--;
    return inside;
}

/* The input rows under one output row; rows are numbered through all images. */
typedef struct {
    span taps;
    ptrdiff_t origin, step; /* offset of tap 0's input row, and of each further one */
} window_rows;

CIRCLET_INLINE window_rows rows_under(const circlet_window *w, int32_t image, int32_t y) {
    const ptrdiff_t row_size = (ptrdiff_t)w->in_width * w->channels;
    const int32_t top = y * w->stride_down - w->top;
    window_rows rows;
    rows.taps = span_inside(top, w->dilation_down, w->taps_down, w->in_height);
    rows.origin = (image * w->in_height + top) * row_size;
    rows.step = w->dilation_down * row_size;
    return rows;
}

/* The taps of one output pixel that lie inside the image, and the offsets of their inputs. */
typedef struct {
    int32_t top, left, rows, columns;
    ptrdiff_t corner, down, across;
} window_taps;

CIRCLET_INLINE window_taps taps_under(const circlet_window *w, const window_rows *rows, int32_t x) {
    const int32_t left = x * w->stride_across - w->left;
    const span inside = span_inside(left, w->dilation_across, w->taps_across, w->in_width);
    window_taps taps;
    taps.top = rows->taps.first;
    taps.left = inside.first;
    taps.columns = inside.end - inside.first;
    taps.rows = taps.columns ? rows->taps.end - rows->taps.first : 0;
    taps.down = rows->step;
    taps.across = w->dilation_across * w->channels;
    taps.corner =
        rows->origin + taps.top * taps.down + left * w->channels + taps.left * taps.across;
    return taps;
}

#endif
