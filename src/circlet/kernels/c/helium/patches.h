/* Gathers the patches of a convolution as bytes. What lies outside the image is the zero point. */
#ifndef CIRCLET_HELIUM_PATCHES_H
#define CIRCLET_HELIUM_PATCHES_H

#include "../window.h"
#include "assembly.h"

typedef struct {
    int8_t *to;               /* r0 */
    const int8_t *from;       /* r1 */
    int32_t bytes;            /* r2: of each run */
    int32_t pixels, to_pixel; /* r3, r4 */
    int32_t from_pixel;       /* r5 */
    int32_t rows, to_row;     /* r6, r7 */
    int32_t from_row;         /* r8 */
} byte_runs;

/* clang-format off */
/* A vector of each pixel's run, then the next vector, and then the next row of taps. */
ASSEMBLY void copy_runs(IN_REGISTER const byte_runs *job) {
    __asm__(SAVE_REGISTERS
            "ldm r0, {r0-r8}\n"
            "1:\n"
            "mov r12, #0\n"
            "2:\n"
            "sub r10, r2, r12\n"
            "vctp.8 r10\n"
            "add r10, r0, r12\n"
            "add r11, r1, r12\n"
            "dls lr, r3\n"
            "3:\n"
            "vpstt\n"
            "vldrbt.8 q0, [r11]\n"
            "vstrbt.8 q0, [r10]\n"
            "add r11, r5\n"
            "add r10, r4\n"
            "le lr, 3b\n"
            "add r12, #16\n"
            "cmp r12, r2\n"
            "blt 2b\n"
            "add r0, r7\n"
            "add r1, r8\n"
            "subs r6, #1\n"
            "bne 1b\n"
            RESTORE_AND_RETURN);
}

ASSEMBLY void fill_bytes(IN_REGISTER int8_t *to, IN_REGISTER int32_t value,
                         IN_REGISTER int32_t count) {
    __asm__("push {lr}\n"
            "vdup.8 q0, r1\n"
            "dlstp.8 lr, r2\n"
            "1:\n"
            "vstrb.8 q0, [r0], #16\n"
            "letp lr, 1b\n"
            "pop {pc}\n");
}
/* clang-format on */

/* Neighbouring pixels that have the same taps inside the image. */
static inline void gather_alike(int8_t *to, const circlet_int8_layer *p, const int8_t *in,
                                const window_taps *taps, int32_t pixels) {
    const circlet_window *w = &p->window;
    const int32_t inputs = w->channels / p->groups;
    const int is_joined = taps->across == inputs; /* a row of taps is one run */
    const int32_t runs = is_joined ? 1 : taps->columns;
    byte_runs job;
    if (taps->rows < w->taps_down || taps->columns < w->taps_across) {
        fill_bytes(to, p->input_zero_point, pixels * p->depth);
    }
    if (!taps->rows) return;
    job.bytes = is_joined ? taps->columns * inputs : inputs;
    job.pixels = pixels;
    job.to_pixel = p->depth;
    job.from_pixel = w->stride_across * w->channels;
    job.rows = taps->rows;
    job.to_row = w->taps_across * inputs;
    job.from_row = taps->down;
    if (pixels == 1) { /* the innermost loop is the cheapest */
        job.pixels = job.rows;
        job.to_pixel = job.to_row;
        job.from_pixel = job.from_row;
        job.rows = 1;
    }
    for (int32_t run = 0; run < runs; run++) {
        job.to = to + taps->top * job.to_row + (taps->left + run) * inputs;
        job.from = in + (taps->corner + run * taps->across);
        copy_runs(&job);
    }
}

static inline void gather_byte_patches(int8_t *to, const circlet_int8_layer *p, const int8_t *in,
                                       int32_t first, int32_t count) {
    const circlet_window *w = &p->window;
    const int32_t reach = (w->taps_across - 1) * w->dilation_across;
    const span inner = span_inside(-w->left, w->stride_across, w->out_width, w->in_width - reach);
    for (int32_t row = first / w->out_width, x = first % w->out_width; count; row++, x = 0) {
        const window_rows rows = rows_under(w, row / w->out_height, row % w->out_height);
        while (count && x < w->out_width) {
            const int is_inner = x >= inner.first && x < inner.end;
            const int32_t pixels = is_inner ? min_int(count, inner.end - x) : 1;
            const window_taps taps = taps_under(w, &rows, x);
            gather_alike(to, p, in, &taps, pixels);
            count -= pixels;
            x += pixels;
            to += pixels * p->depth;
        }
    }
}

#endif
