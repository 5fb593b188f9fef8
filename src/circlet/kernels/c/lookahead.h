/* Fetching what comes next while a kernel computes.
 *
 * A core alone gets only a few bytes a cycle from beyond its own caches, and its prefetchers do not
 * see strided blocks coming. So a kernel lists the pieces that its next block needs, and asks for
 * them at even intervals: asked for all at once, they would stall it just the same. */
#ifndef CIRCLET_LOOKAHEAD_H
#define CIRCLET_LOOKAHEAD_H

#include "simd.h"

#define PIECE_LINES 4
#define PIECE_FLOATS (PIECE_LINES * LINE_FLOATS)
#ifdef KERNEL_SET
#define MOST_PIECES 1536
#else /* an export never fetches ahead, and spares the stack */
#define MOST_PIECES 1
#endif

/* Addresses are integers, since a piece may overhang its tensor. */
typedef struct {
    int32_t count, next;
    int32_t wait, interval, burst; /* so many pieces after so many steps of the kernel */
    uintptr_t pieces[MOST_PIECES];
} lookahead;

CIRCLET_INLINE void start_lookahead(lookahead *ahead) {
    ahead->count = ahead->next = 0;
    ahead->wait = INT32_MAX;
    ahead->burst = 0;
}

CIRCLET_INLINE void want_range(lookahead *ahead, const float *first, ptrdiff_t length) {
    const uintptr_t piece = PIECE_FLOATS * sizeof(float), line = LINE_FLOATS * sizeof(float);
    const uintptr_t end = (uintptr_t)first + (uintptr_t)length * sizeof(float);
    int32_t count = ahead->count;
    for (uintptr_t at = (uintptr_t)first & -line; at < end && count < MOST_PIECES; at += piece) {
        ahead->pieces[count++] = at;
    }
    ahead->count = count;
}

/* Rows of `length` floats, `stride` apart. */
typedef struct {
    int32_t rows, length;
    ptrdiff_t stride;
} strided_rows;

/* As one range, if the gaps are small. */
CIRCLET_INLINE strided_rows joined_rows(strided_rows r) {
    if (r.stride >= 0 && r.stride <= r.length + max_int(r.length / 4, LINE_FLOATS)) {
        r.length += (r.rows - 1) * (int32_t)r.stride;
        r.rows = 1;
    }
    return r;
}

CIRCLET_OUTLINE void want_rows(lookahead *ahead, const float *first, strided_rows r) {
    r = joined_rows(r);
    for (int32_t row = 0; row < r.rows; row++) want_range(ahead, first + row * r.stride, r.length);
}

/* Rows that start at `offsets`. */
CIRCLET_OUTLINE void want_listed_rows(lookahead *ahead, const float *base, const int32_t *offsets,
                                      int32_t rows, int32_t length) {
    const ptrdiff_t extent = (ptrdiff_t)offsets[rows - 1] - offsets[0] + length;
    if (extent > 0 && extent <= (ptrdiff_t)rows * (length + max_int(length / 4, LINE_FLOATS))) {
        want_range(ahead, base + offsets[0], extent);
        return;
    }
    for (int32_t row = 0; row < rows; row++) want_range(ahead, base + offsets[row], length);
}

/* Spreads the pieces over a kernel's next tiles, each of which has so many turns to fetch one. */
CIRCLET_INLINE void pace_lookahead(lookahead *ahead, int32_t tiles, int32_t turns) {
    const int32_t each = divide_up(ahead->count, tiles);
    ahead->interval = max_int(turns / each, 1);
    ahead->wait = 1;
    ahead->burst = max_int(each - turns, 0);
}

/* Returns the turns until the next. */
CIRCLET_INLINE int32_t fetch_piece(lookahead *ahead) {
    if (ahead->next == ahead->count) return ahead->wait = INT32_MAX;
    const float *piece = (const float *)ahead->pieces[ahead->next++];
    UNROLL for (int line = 0; line < PIECE_LINES; line++)
        PREFETCH_FAR(piece + line * LINE_FLOATS);
    return ahead->interval;
}

CIRCLET_INLINE void fetch_burst(lookahead *ahead) {
    for (int32_t left = ahead->burst; left; left--) fetch_piece(ahead);
}

#endif
