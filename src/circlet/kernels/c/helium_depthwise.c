/* Any depthwise convolution on int8, with Helium. It visits only the taps inside the image.
 *
 * The scratch holds a tile of sums, their starts, and where each pixel's taps are. */
#include "helium/sums.h"
#include "window.h"

/* The taps of a pixel that lie inside the image. */
typedef struct {
    int32_t in, filter;    /* the offsets of the first */
    int32_t rows, columns; /* both 0 if there is none */
} tap_block;

typedef struct {
    int32_t down, filter_down;     /* r0, r1: from one row of taps to the next */
    const int8_t *in, *filter;     /* r2, r3 */
    const tap_block *end;          /* r4 */
    int32_t across, filter_across; /* r7, r8 */
    int32_t input_zero_point;      /* r10 */
    const tap_block *pixels;       /* r11 */
    int32_t *sums;                 /* r12 */
} sixteen_channels;

/* clang-format off */
#define ADD_EIGHT_CHANNELS(offset, even, odd)                                                      \
    "vldrb.s16 q4, [r5, #" offset "]\n"                                                            \
    "vsub.i16 q4, q4, r10\n"                                                                       \
    "vldrb.s16 q5, [r6, #" offset "]\n"                                                            \
    "vmullb.s16 q6, q4, q5\n"                                                                      \
    "vadd.i32 " even ", " even ", q6\n"                                                            \
    "vmullt.s16 q6, q4, q5\n"                                                                      \
    "vadd.i32 " odd ", " odd ", q6\n"

ASSEMBLY void add_sixteen_channels(IN_REGISTER const sixteen_channels *job) {
    __asm__(SAVE_REGISTERS
            "vpush {d8-d13}\n"
            "ldm r0, {r0-r4, r7, r8, r10-r12}\n"
            "push {r0-r4}\n"
            "1:\n"
            "ldrd r5, r6, [sp, #8]\n"
            "ldm r11!, {r0-r3}\n"
            "add r0, r5\n"
            "add r1, r6\n"
            "vmov.i32 q0, #0\n"
            "vmov.i32 q1, #0\n"
            "vmov.i32 q2, #0\n"
            "vmov.i32 q3, #0\n"
            "cbz r2, 4f\n"
            "2:\n"
            "mov r5, r0\n"
            "mov r6, r1\n"
            "dls lr, r3\n"
            "3:\n"
            ADD_EIGHT_CHANNELS("0", "q0", "q1")
            ADD_EIGHT_CHANNELS("8", "q2", "q3")
            "add r5, r7\n"
            "add r6, r8\n"
            "le lr, 3b\n"
            "ldrd r5, r6, [sp]\n"
            "add r0, r5\n"
            "add r1, r6\n"
            "subs r2, #1\n"
            "bne 2b\n"
            "4:\n"
            "vst20.32 {q0, q1}, [r12]\n"
            "vst21.32 {q0, q1}, [r12]!\n"
            "vst20.32 {q2, q3}, [r12]\n"
            "vst21.32 {q2, q3}, [r12]!\n"
            "cmp r11, r4\n"
            "bne 1b\n"
            "add sp, #20\n"
            "vpop {d8-d13}\n"
            RESTORE_AND_RETURN);
}
/* clang-format on */

/* Up to eight columns, with any zero point of the filter and any number of columns a channel. */
static void add_any_channels(int32_t *sums, const circlet_int8_layer *p,
                             const sixteen_channels *job, int32_t column, int32_t count) {
    const int32_t multiplier = p->columns / p->window.channels;
    const int16_t zero_point = (int16_t)p->input_zero_point;
    const int16_t filter_zero_point = (int16_t)p->filter_zero_point;
    const mve_pred16_t valid = vctp16q((uint32_t)count);
    uint16_t offsets[HALVES];
    for (int i = 0; i < HALVES; i++)
        offsets[i] = (uint16_t)((column % multiplier + i) / multiplier);
    const uint16x8_t channels = vldrhq_u16(offsets);
    for (const tap_block *taps = job->pixels; taps < job->end; taps++, sums += SUM_COLUMNS) {
        int32x4_t even = vdupq_n_s32(0), odd = even;
        for (int32_t row = 0; row < taps->rows; row++) {
            const int8_t *in = job->in + (taps->in + row * job->down + column / multiplier);
            const int8_t *filter = job->filter + (taps->filter + row * job->filter_down + column);
            for (int32_t i = 0; i < taps->columns; i++) {
                const int16x8_t values = vsubq_n_s16(
                    vldrbq_gather_offset_z_s16(in + i * job->across, channels, valid), zero_point);
                const int16x8_t weights = vsubq_n_s16(
                    vldrbq_z_s16(filter + i * job->filter_across, valid), filter_zero_point);
                even = vaddq_s32(even, vmullbq_int_s16(values, weights));
                odd = vaddq_s32(odd, vmulltq_int_s16(values, weights));
            }
        }
        vstrwq_scatter_shifted_offset_s32(sums, vidupq_n_u32(0, 2), even);
        vstrwq_scatter_shifted_offset_s32(sums + 1, vidupq_n_u32(0, 2), odd);
    }
}

static void find_tap_blocks(tap_block *to, const circlet_int8_layer *p, int32_t first,
                            int32_t count) {
    const circlet_window *w = &p->window;
    for (int32_t row = first / w->out_width, x = first % w->out_width; count; row++, x = 0) {
        const window_rows rows = rows_under(w, row / w->out_height, row % w->out_height);
        for (; count && x < w->out_width; count--, x++, to++) {
            const window_taps taps = taps_under(w, &rows, x);
            to->in = taps.corner;
            to->filter = (taps.top * w->taps_across + taps.left) * p->columns;
            to->rows = taps.rows;
            to->columns = taps.columns;
        }
    }
}

/* A unit is `block_rows` pixels. */
CIRCLET_KERNEL(helium_depthwise) {
    const circlet_int8_layer *p = (const circlet_int8_layer *)params;
    const circlet_window *w = &p->window;
    const int32_t pixels = w->images * w->out_height * w->out_width;
    const int is_plain =
        p->columns == w->channels && p->columns >= SUM_COLUMNS && !p->filter_zero_point;
    int32_t *sums = (int32_t *)scratch, *starts = sums + p->block_rows * SUM_COLUMNS;
    tap_block *blocks = (tap_block *)(scratch + (p->block_rows + 1) * SUM_COLUMNS);
    sixteen_channels job;
    sum_tile tile;
    job.down = w->dilation_down * w->in_width * w->channels;
    job.filter_down = w->taps_across * p->columns;
    job.across = w->dilation_across * w->channels;
    job.filter_across = p->columns;
    job.input_zero_point = p->input_zero_point;
    job.pixels = blocks;
    tile.sums = job.sums = sums;
    tile.starts = starts;
    for (int32_t unit = begin; unit < end; unit++) {
        tile.first_row = unit * p->block_rows;
        tile.rows = min_int(p->block_rows, pixels - tile.first_row);
        job.end = blocks + tile.rows;
        find_tap_blocks(blocks, p, tile.first_row, tile.rows);
        for (int32_t next = 0; next < p->columns; next += SUM_COLUMNS) {
            /* Doing some columns twice is quicker than doing few. */
            const int32_t column = is_plain ? min_int(next, p->columns - SUM_COLUMNS) : next;
            tile.first_column = column;
            tile.columns = min_int(SUM_COLUMNS, p->columns - column);
            job.in = (const int8_t *)operands[CIRCLET_LAYER_X];
            job.filter = (const int8_t *)operands[CIRCLET_LAYER_FILTERS];
            if (is_plain) {
                job.in += column;
                job.filter += column;
                add_sixteen_channels(&job);
            }
            for (int32_t at = 0; !is_plain && at < tile.columns; at += HALVES) {
                add_any_channels(sums + at, p, &job, column + at, tile.columns - at);
            }
            load_bias(starts, operands, column, tile.columns);
            requantize_tile(p, operands, &tile);
        }
    }
}
