/* Depthwise 3x3 convolution on int8, with Helium.
 *
 * Helium cannot add a product to a wider lane. So the 16-bit products are added up twice in 16
 * bits: whole, which wraps and gives a sum's low half; and without their low bytes, which is near
 * enough to tell the high half.
 *
 * Each pixel has a list of where its nine inputs are. One outside the image is a pixel of zero
 * points, so all pixels take the same path, and share the zero point's part of the sum.
 * The scratch holds the sums, the lists, and that pixel. Sums and lists have a row to spare. */
#include "helium/patches.h"
#include "helium/sums.h"

#define NINE 9

typedef struct {
    int16_t weights[NINE][HALVES]; /* or 16 bytes for each tap */
    const int8_t *in;              /* r7 */
    const int32_t *lists;          /* r11: offsets from `in` */
    int32_t *sums;                 /* r12 */
    int32_t rows;                  /* lr */
} nine_taps;

/* clang-format off */
/* q0 and q2 are low halves. q1 and q3 are sums of high bytes, as r8 is 2^7. */
#define FIRST_TAP_OF_SIXTEEN                                                                       \
    "add r0, r7\n"                                                                                 \
    "vldrb.8 q4, [r0]\n"                                                                           \
    "vmullb.s8 q0, q4, q7\n"                                                                       \
    "vshr.s16 q1, q0, #8\n"                                                                        \
    "vmullt.s8 q2, q4, q7\n"                                                                       \
    "vshr.s16 q3, q2, #8\n"

#define TAP_OF_SIXTEEN(input, offset)                                                              \
    "add " input ", r7\n"                                                                          \
    "vldrb.8 q4, [" input "]\n"                                                                    \
    "vldrw.32 q5, [r6, #" offset "]\n"                                                             \
    "vmullb.s8 q6, q4, q5\n"                                                                       \
    "vadd.i16 q0, q0, q6\n"                                                                        \
    "vqdmlah.s16 q1, q6, r8\n"                                                                     \
    "vmullt.s8 q6, q4, q5\n"                                                                       \
    "vadd.i16 q2, q2, q6\n"                                                                        \
    "vqdmlah.s16 q3, q6, r8\n"

#define FIRST_TAP_OF_EIGHT                                                                         \
    "add r0, r7\n"                                                                                 \
    "vldrb.s16 q4, [r0]\n"                                                                         \
    "vmul.i16 q0, q4, q7\n"                                                                        \
    "vshr.s16 q1, q0, #8\n"

#define TAP_OF_EIGHT(input, offset)                                                                \
    "add " input ", r7\n"                                                                          \
    "vldrb.s16 q4, [" input "]\n"                                                                  \
    "vldrw.32 q5, [r6, #" offset "]\n"                                                             \
    "vmul.i16 q6, q4, q5\n"                                                                        \
    "vadd.i16 q0, q0, q6\n"                                                                        \
    "vqdmlah.s16 q1, q6, r8\n"

/* The sum of the high bytes falls short of sum >> 8 by less than 9. */
#define FIND_HIGH_HALF(low, high)                                                                  \
    "vshr.u16 q6, " low ", #8\n"                                                                   \
    "vsub.i16 " high ", " high ", q6\n"                                                            \
    "vrshr.s16 " high ", " high ", #8\n"

#define EACH_LIST(first_tap, tap, store)                                                           \
    SAVE_REGISTERS                                                                                 \
    "vpush {d8-d15}\n"                                                                             \
    "mov r6, r0\n"                                                                                 \
    "adds r0, #144\n"                                                                              \
    "ldm r0, {r7, r11, r12, lr}\n"                                                                 \
    "mov r8, #128\n"                                                                               \
    "vldrw.32 q7, [r6]\n"                                                                          \
    "1:\n"                                                                                         \
    "ldm r11!, {r0-r4}\n"                                                                          \
    first_tap tap("r1", "16") tap("r2", "32") tap("r3", "48") tap("r4", "64")                      \
    "ldm r11!, {r0-r3}\n"                                                                          \
    tap("r0", "80") tap("r1", "96") tap("r2", "112") tap("r3", "128")                              \
    store                                                                                          \
    "le lr, 1b\n"                                                                                  \
    "vpop {d8-d15}\n"                                                                              \
    RESTORE_AND_RETURN

ASSEMBLY void nine_taps_of_sixteen(IN_REGISTER const nine_taps *job) {
    __asm__(EACH_LIST(FIRST_TAP_OF_SIXTEEN, TAP_OF_SIXTEEN,
                      FIND_HIGH_HALF("q0", "q1")
                      FIND_HIGH_HALF("q2", "q3")
                      "vst40.16 {q0, q1, q2, q3}, [r12]\n"
                      "vst41.16 {q0, q1, q2, q3}, [r12]\n"
                      "vst42.16 {q0, q1, q2, q3}, [r12]\n"
                      "vst43.16 {q0, q1, q2, q3}, [r12]!\n"));
}

/* Its weights have 16 bits, so they can have lost a zero point. */
ASSEMBLY void nine_taps_of_eight(IN_REGISTER const nine_taps *job) {
    __asm__(EACH_LIST(FIRST_TAP_OF_EIGHT, TAP_OF_EIGHT,
                      FIND_HIGH_HALF("q0", "q1")
                      "vst20.16 {q0, q1}, [r12]\n"
                      "vst21.16 {q0, q1}, [r12]\n"
                      "add r12, #64\n"));
}
/* clang-format on */

/* The lists of `count` neighbours, as if all their taps were inside the image. */
CIRCLET_INLINE void list_taps(int32_t *lists, const int32_t *taps, int32_t corner, int32_t step,
                              int32_t count) {
    int32x4_t first = vaddq_n_s32(vldrwq_s32(taps), corner);
    int32x4_t second = vaddq_n_s32(vldrwq_s32(taps + LANES), corner);
    for (int32_t last = taps[NINE - 1] + corner; count; count--, lists += NINE, last += step) {
        vstrwq_s32(lists, first);
        vstrwq_s32(lists + LANES, second);
        lists[NINE - 1] = last;
        first = vaddq_n_s32(first, step);
        second = vaddq_n_s32(second, step);
    }
}

/* Sends three taps of a list to the padding. */
CIRCLET_INLINE void pad_taps(int32_t *list, const int step, int32_t padding) {
    list[0] = list[step] = list[2 * step] = padding;
}

static void list_inputs(int32_t *lists, const circlet_window *w, int32_t first, int32_t count,
                        int32_t padding) {
    const int32_t down = w->dilation_down * w->in_width * w->channels;
    const int32_t across = w->dilation_across * w->channels, step = w->stride_across * w->channels;
    int32_t taps[NINE];
    UNROLL for (int i = 0; i < NINE; i++)
        taps[i] = i / 3 * down + i % 3 * across;
    for (int32_t row = first / w->out_width, x = first % w->out_width; count; row++, x = 0) {
        const int32_t pixels = min_int(count, w->out_width - x);
        const int32_t top = row % w->out_height * w->stride_down - w->top;
        const int32_t left = x * w->stride_across - w->left;
        const int32_t line = row / w->out_height * w->in_height + top;
        list_taps(lists, taps, (line * w->in_width + left) * w->channels, step, pixels);
        UNROLL for (int k = 0; k < 3; k++) {
            const span inside =
                span_inside(left + k * w->dilation_across, w->stride_across, pixels, w->in_width);
            for (int32_t i = 0; i < inside.first; i++) pad_taps(lists + i * NINE + k, 3, padding);
            for (int32_t i = inside.end; i < pixels; i++)
                pad_taps(lists + i * NINE + k, 3, padding);
            if ((uint32_t)(top + k * w->dilation_down) < (uint32_t)w->in_height) continue;
            for (int32_t i = 0; i < pixels; i++) pad_taps(lists + i * NINE + 3 * k, 1, padding);
        }
        lists += pixels * NINE;
        count -= pixels;
    }
    UNROLL for (int i = 0; i < NINE; i++)
        lists[i] = padding;
}

/* Eight or sixteen channels. */
CIRCLET_INLINE void add_nine_taps(nine_taps *job, const circlet_int8_layer *p, const int8_t *filter,
                                  int32_t channels) {
    const int32_t step = p->columns;
    if (channels == SUM_COLUMNS) {
        UNROLL for (int i = 0; i < NINE; i++)
            vstrhq_s16(job->weights[i], (int16x8_t)vldrbq_s8(filter + i * step));
        nine_taps_of_sixteen(job);
        return;
    }
    const int16_t zero_point = (int16_t)p->filter_zero_point;
    UNROLL for (int i = 0; i < NINE; i++)
        vstrhq_s16(job->weights[i], vsubq_n_s16(vldrbq_s16(filter + i * step), zero_point));
    nine_taps_of_eight(job);
}

/* For eight channels or more, with one column each. A unit is `block_rows` pixels. */
CIRCLET_KERNEL(helium_nine_taps) {
    const circlet_int8_layer *p = (const circlet_int8_layer *)params;
    const circlet_window *w = &p->window;
    const int8_t *in = (const int8_t *)operands[CIRCLET_LAYER_X];
    const int32_t *bias = (const int32_t *)operands[CIRCLET_LAYER_BIAS];
    const int32_t pixels = w->images * w->out_height * w->out_width, columns = p->columns;
    const int32_t widest = p->filter_zero_point || columns < SUM_COLUMNS ? HALVES : SUM_COLUMNS;
    int32_t *sums = (int32_t *)scratch, *lists = sums + (p->block_rows + 1) * SUM_COLUMNS;
    int8_t *zeros = (int8_t *)(lists + (p->block_rows + 1) * NINE);
    nine_taps job;
    sum_tile tile;
    fill_bytes(zeros, p->input_zero_point, columns);
    job.lists = lists;
    tile.sums = job.sums = sums;
    for (int32_t unit = begin; unit < end; unit++) {
        tile.first_row = unit * p->block_rows;
        tile.rows = min_int(p->block_rows, pixels - tile.first_row);
        job.rows = tile.rows + 1;
        /* The last list is all padding: its sums are what the zero point adds to every pixel's. */
        int32_t *starts = sums + tile.rows * SUM_COLUMNS;
        tile.starts = starts;
        list_inputs(lists, w, tile.first_row, tile.rows,
                    (int32_t)((uintptr_t)zeros - (uintptr_t)in));
        for (int32_t next = 0; next < columns; next += tile.columns) {
            tile.columns = columns - next > HALVES ? widest : HALVES;
            const int32_t column = min_int(next, columns - tile.columns); /* some come twice */
            tile.first_column = column;
            job.in = in + column;
            add_nine_taps(&job, p, (const int8_t *)operands[CIRCLET_LAYER_FILTERS] + column,
                          tile.columns);
            for (int32_t at = 0; at < tile.columns; at += LANES) {
                const int32x4_t some = bias ? vldrwq_s32(bias + column + at) : vdupq_n_s32(0);
                vstrwq_s32(starts + at, vsubq_s32(some, vldrwq_s32(starts + at)));
            }
            requantize_tile(p, operands, &tile);
        }
    }
}
