/* Patches times filters in plain C. The patches lie as int16 [depth, pixel]. */

/* How many filters' sums a core's registers hold: for a tile, and for one pixel. */
#if IS_THUMB_1
#define FILTERS_BY_TILE 1
#define FILTERS_BY_PIXEL 2
#elif defined(__riscv) && !defined(__riscv_32e)
#define FILTERS_BY_TILE 4
#define FILTERS_BY_PIXEL 4
#else
#define FILTERS_BY_TILE 2
#define FILTERS_BY_PIXEL 4
#endif

CIRCLET_INLINE void put_padding(const patch_slot *slot, int32_t at, int32_t end) {
    const int32_t pixels = slot->pixels;
    for (int16_t *to = (int16_t *)slot->patches + slot->pixel; at < end; at++) to[at * pixels] = 0;
}

CIRCLET_INLINE void widen_rows(int16_t *to, const int8_t *from, int32_t size, int32_t rows,
                               ptrdiff_t step, int32_t zero_point, const int pixels) {
    for (int32_t row = 0; row < rows; row++) {
        const int8_t *in = from + row * step, *const end = in + size;
        int16_t *out = to + row * size * pixels;
        for (;; out += pixels) {
            *out = (int16_t)(*in - zero_point);
            if (++in == end) break;
        }
    }
}

CIRCLET_OUTLINE void put_rows(const patch_slot *slot, int32_t at, const int8_t *from, int32_t size,
                              int32_t rows, ptrdiff_t step) {
    int16_t *to = (int16_t *)slot->patches + at * slot->pixels + slot->pixel;
    if (slot->pixels == 1) {
        widen_rows(to, from, size, rows, step, slot->zero_point, 1);
    } else {
        widen_rows(to, from, size, rows, step, slot->zero_point, TILE_PIXELS);
    }
}

CIRCLET_OUTLINE void put_pixels(const patch_slot *slot, const int8_t *from) {
    const int32_t depth = slot->depth, zero_point = slot->zero_point;
    int16_t *to = (int16_t *)slot->patches;
    if (slot->pixels == 1) {
        put_rows(slot, 0, from, depth, 1, 0);
        return;
    }
    for (const int8_t *const end = from + depth; from != end; from++, to += TILE_PIXELS) {
        UNROLL for (int i = 0; i < TILE_PIXELS; i++)
            to[i] = (int16_t)(from[i * depth] - zero_point);
    }
}

CIRCLET_INLINE void close_patch(const patch_slot *slot) { (void)slot; }

CIRCLET_INLINE int32_t patch_total(const patch_slot *slot, int32_t pixel) {
    const int16_t *patch = (const int16_t *)slot->patches + pixel;
    int32_t total = 0;
    for (int32_t k = 0; k < slot->depth; k++) total = i_add(total, patch[k * slot->pixels]);
    return total;
}

CIRCLET_INLINE void dot_step(int32_t sums[][TILE_PIXELS], const int16_t *values,
                             const int8_t *const *filters, int k, const int pixels,
                             const int count) {
    int32_t weights[4];
    UNROLL for (int f = 0; f < count; f++)
        weights[f] = filters[f][k];
    UNROLL for (int i = 0; i < pixels; i++) {
        const int32_t value = values[k * pixels + i];
        UNROLL for (int f = 0; f < count; f++) {
            sums[f][i] = i_dot(sums[f][i], value, weights[f]);
            SETTLE(sums[f][i]);
        }
    }
}

/* `count` filters from the `first` on. With a `step` of 0 they are all that one. */
CIRCLET_INLINE void dot_block(const tile_job *job, int32_t first, int32_t step, const int pixels,
                              const int count) {
    const int32_t depth = job->depth;
    const int16_t *values = (const int16_t *)job->patches, *const end = values + depth * pixels;
    const int8_t *filters[4];
    int32_t sums[4][TILE_PIXELS], *to;
    UNROLL for (int f = 0; f < count; f++) {
        filters[f] = f ? filters[f - 1] + step * depth : job->filters + first * depth;
        UNROLL for (int i = 0; i < pixels; i++)
            sums[f][i] = job->bias[first + f * step];
    }
    for (int32_t odd = depth & 3; odd; odd--, values += pixels) {
        dot_step(sums, values, filters, 0, pixels, count);
        UNROLL for (int f = 0; f < count; f++)
            filters[f]++;
    }
    for (; values != end; values += 4 * pixels) {
        UNROLL for (int k = 0; k < 4; k++)
            dot_step(sums, values, filters, k, pixels, count);
        UNROLL for (int f = 0; f < count; f++)
            filters[f] += 4;
    }
    KEEP_ORDER;
    to = job->sums + first * pixels;
    UNROLL for (int f = 0; f < count; f++) {
        UNROLL for (int i = 0; i < pixels; i++)
            to[f * pixels + i] = sums[f][i];
    }
}

/* The last block may overlap the one before. Filters too few for a block go one by one. */
CIRCLET_INLINE void dot_blocks(const tile_job *job, const int pixels, const int count) {
    const int32_t step = count == 1 || job->count >= count;
    for (int32_t next = 0; next < job->count; next += step ? count : 1) {
        const int32_t first = step && count > 1 ? min_int(next, job->count - count) : next;
        dot_block(job, first, step, pixels, count);
    }
}

CIRCLET_OUTLINE void dot_pixel(const tile_job *job) { dot_blocks(job, 1, FILTERS_BY_PIXEL); }

#if HAS_THUMB_2_LOOPS || (IS_THUMB_1 && defined(__GNUC__))
#include "int8_tiles_thumb.h"
#else
CIRCLET_OUTLINE void dot_tile(const tile_job *job) {
    dot_blocks(job, TILE_PIXELS, FILTERS_BY_TILE);
}
#endif

CIRCLET_INLINE void multiply_patches(const tile_job *job, int32_t pixels) {
    (pixels == 1 ? dot_pixel : dot_tile)(job);
}
