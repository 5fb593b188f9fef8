/* Depthwise convolution on Helium. An output pixel is a sum of products over a rectangle of taps,
 * and a tap's gradient is one over a rectangle of pixels. So one loop does both. */
#include "helium/ending.h"

/* The assembly names each field by the offset that is given here. Steps are in bytes. */
typedef struct {
    float_ending ending;         /* 0 */
    const float *a, *b, *bias;   /* 20: r0 to r2. These move on for each of `repeats` */
    float *out;                  /* r3 */
    int32_t a_next, b_next;      /* r4, r5 */
    int32_t bias_next, out_next; /* r6, r7 */
    int32_t repeats;             /* r8 */
    int32_t rows, columns;       /* 56: r2, r3 */
    int32_t a_across, b_across;  /* r4, r5 */
    int32_t a_down, b_down;      /* r6, r7: from the end of a row */
} rectangle;

/* clang-format off */
#define EACH_OF_EIGHT(step, at, b, c) step("q0", "[" at "]") step("q1", "[" at ", #16]")
#define EACH_OF_SIXTEEN(step, at, b, c)                                                            \
    EACH_OF_EIGHT(step, at, b, c) step("q2", "[" at ", #32]") step("q3", "[" at ", #48]")
#define BESIDE_PIXEL(distance) "add r4, r0, " distance "\n"
#define TAKE_BIAS(sum, place) "vldrw.32 " sum ", " place "\n"

#define ADD_PRODUCT(sum, offset)                                                                   \
    "vldrw.32 q6, [r0, #" offset "]\n vldrw.32 q7, [r1, #" offset "]\n vfma.f32 " sum ", q6, q7\n"
#define EIGHT_PRODUCTS ADD_PRODUCT("q0", "0") ADD_PRODUCT("q1", "16")
#define SIXTEEN_PRODUCTS EIGHT_PRODUCTS ADD_PRODUCT("q2", "32") ADD_PRODUCT("q3", "48")

/* It keeps what moves on the stack, and leaves the record as it is. */
#define EACH_RECTANGLE(products, each)                                                             \
    SAVE_REGISTERS                                                                                 \
    "vpush {d12-d15}\n"                                                                            \
    "mov r11, r0\n"                                                                                \
    "adds r0, #20\n"                                                                               \
    "ldm r0, {r0-r8}\n"                                                                            \
    "1:\n"                                                                                         \
    "push {r0-r8}\n"                                                                               \
    each(TAKE_BIAS, "r2", "", "")                                                                  \
    "add r2, r11, #56\n"                                                                           \
    "ldm r2, {r2-r7}\n"                                                                            \
    "2:\n"                                                                                         \
    "dls lr, r3\n"                                                                                 \
    "3:\n" products                                                                                \
    "add r0, r4\n"                                                                                 \
    "add r1, r5\n"                                                                                 \
    "le lr, 3b\n"                                                                                  \
    "add r0, r6\n"                                                                                 \
    "add r1, r7\n"                                                                                 \
    "subs r2, #1\n"                                                                                \
    "bne 2b\n"                                                                                     \
    "ldr r0, [sp, #12]\n"                                                                          \
    END_SUMS(each, BESIDE_PIXEL)                                                                   \
    "pop {r0-r8}\n"                                                                                \
    "add r0, r4\n"                                                                                 \
    "add r1, r5\n"                                                                                 \
    "add r2, r6\n"                                                                                 \
    "add r3, r7\n"                                                                                 \
    "subs r8, #1\n"                                                                                \
    "bne 1b\n"                                                                                     \
    "vpop {d12-d15}\n"                                                                             \
    RESTORE_AND_RETURN

ASSEMBLY void rectangles_of_sixteen(IN_REGISTER const rectangle *job) {
    __asm__(EACH_RECTANGLE(SIXTEEN_PRODUCTS, EACH_OF_SIXTEEN));
}

ASSEMBLY void rectangles_of_eight(IN_REGISTER const rectangle *job) {
    __asm__(EACH_RECTANGLE(EIGHT_PRODUCTS, EACH_OF_EIGHT));
}
/* clang-format on */

#define WIDE_CHANNELS 16

/* Neighbouring results whose rectangles have one size. These steps are in floats. */
typedef struct {
    const float *a, *b, *bias;
    ptrdiff_t out;
    int32_t count, a_next, out_next;
    int32_t rows, columns, a_across, b_across, a_down, b_down;
} rectangle_run;

/* Up to a vector of channels. The rectangles may be empty. */
CIRCLET_OUTLINE void add_few_channels(const rectangle_run *run, const epilogue *e, int32_t channel,
                                      int count) {
    for (int32_t i = 0; i < run->count; i++) {
        vec sum = run->bias ? v_load_part(run->bias + channel, count) : v_zero();
        for (int32_t row = 0; row < run->rows; row++) {
            const float *a = run->a + (i * run->a_next + row * run->a_down + channel);
            const float *b = run->b + (row * run->b_down + channel);
            for (int32_t x = 0; x < run->columns; x++) {
                sum = v_fma(v_load_part(a + x * run->a_across, count),
                            v_load_part(b + x * run->b_across, count), sum);
            }
        }
        finish(e, sum, run->out + i * run->out_next + channel, count);
    }
}

/* `job` comes with its ending. It repeats along the run, or for a single result, the channels. */
static void add_rectangles(rectangle *job, const rectangle_run *run, const epilogue *e,
                           span channels) {
    static const float no_bias[WIDE_CHANNELS] = {0};
    const int is_single = run->count == 1;
    int32_t channel = channels.first;
    job->rows = run->rows;
    job->columns = run->columns;
    job->a_across = FLOAT_BYTES * run->a_across;
    job->b_across = FLOAT_BYTES * run->b_across;
    job->a_down = FLOAT_BYTES * (run->a_down - run->columns * run->a_across);
    job->b_down = FLOAT_BYTES * (run->b_down - run->columns * run->b_across);
    job->a_next = FLOAT_BYTES * (is_single ? WIDE_CHANNELS : run->a_next);
    job->b_next = FLOAT_BYTES * (is_single ? WIDE_CHANNELS : 0);
    job->bias_next = run->bias ? job->b_next : 0;
    job->out_next = FLOAT_BYTES * (is_single ? WIDE_CHANNELS : run->out_next);
    while (run->rows && channels.end - channel >= WIDE_CHANNELS / 2) {
        const int32_t wide = (channels.end - channel) / WIDE_CHANNELS;
        job->a = run->a + channel;
        job->b = run->b + channel;
        job->bias = run->bias ? run->bias + channel : no_bias;
        job->out = e->out + run->out + channel;
        job->repeats = is_single && wide ? wide : run->count;
        (wide ? rectangles_of_sixteen : rectangles_of_eight)(job);
        channel += !wide ? WIDE_CHANNELS / 2 : is_single ? wide * WIDE_CHANNELS : WIDE_CHANNELS;
    }
    for (; channel < channels.end; channel += LANES) {
        add_few_channels(run, e, channel, min_int(LANES, channels.end - channel));
    }
}

/* The outputs along one axis that have the same taps inside the image as the one at `first`. */
typedef struct {
    span taps;
    int32_t count, input; /* under the first of those taps */
} alike_outputs;

static alike_outputs find_alike(int32_t first, int32_t end, int32_t size, int32_t taps,
                                int32_t stride, int32_t dilation, int32_t before) {
    const int32_t origin = first * stride - before;
    alike_outputs found;
    found.taps = span_inside(origin, dilation, taps, size);
    found.input = origin + found.taps.first * dilation;
    found.count = 1;
    if (found.taps.first == 0 && found.taps.end > 0) {
        const int32_t room = size - 1 - origin - (found.taps.end - 1) * dilation;
        found.count = min_int(end - first, room / stride + 1);
    }
    return found;
}

/* A block of pixels with the same taps goes by along its longer side. */
static void convolve_image(const circlet_depthwise *p, void *const *operands, int32_t image,
                           span ys, span channels) {
    const circlet_window *w = &p->window;
    const epilogue e = epilogue_of(&p->epilogue, operands);
    const int32_t in_row = w->in_width * w->channels;
    const int32_t in_steps[2] = {w->stride_across * w->channels, w->stride_down * in_row};
    const int32_t out_steps[2] = {p->out_column_stride, p->out_row_stride};
    rectangle job;
    rectangle_run run;
    job.ending = ending_of(&e);
    run.bias = (const float *)operands[CIRCLET_BIAS];
    run.a_across = w->dilation_across * w->channels;
    run.a_down = w->dilation_down * in_row;
    run.b_across = p->filter_column_stride;
    run.b_down = p->filter_row_stride;
    for (int32_t y = ys.first; y < ys.end;) {
        const alike_outputs down = find_alike(y, ys.end, w->in_height, w->taps_down, w->stride_down,
                                              w->dilation_down, w->top);
        for (int32_t x = 0; x < w->out_width;) {
            const alike_outputs across = find_alike(x, w->out_width, w->in_width, w->taps_across,
                                                    w->stride_across, w->dilation_across, w->left);
            const int is_tall = down.count > across.count;
            const ptrdiff_t in =
                (image * w->in_height + down.input) * in_row + across.input * w->channels;
            run.columns = across.taps.end - across.taps.first;
            run.rows = run.columns ? down.taps.end - down.taps.first : 0;
            run.b = (const float *)operands[CIRCLET_B] +
                    (down.taps.first * run.b_down + across.taps.first * run.b_across);
            run.count = is_tall ? down.count : across.count;
            run.a_next = in_steps[is_tall];
            run.out_next = out_steps[is_tall];
            for (int32_t i = 0; i < (is_tall ? across.count : down.count); i++) {
                run.a = (const float *)operands[CIRCLET_A] + (in + i * in_steps[!is_tall]);
                run.out = image * p->out_image_stride + y * out_steps[1] + x * out_steps[0] +
                          i * out_steps[!is_tall];
                add_rectangles(&job, &run, &e, channels);
            }
            x += across.count;
        }
        y += down.count;
    }
}

/* It adds to the filter's gradient. */
static inline void correlate_image(const circlet_depthwise *p, void *const *operands, int32_t image,
                                   span channels) {
    const circlet_window *w = &p->window;
    const int32_t in_row = w->in_width * w->channels;
    float *filter = (float *)operands[CIRCLET_OUT];
    const epilogue e = {filter, filter, NULL, 0, 0.0f, 0.0f};
    rectangle job;
    rectangle_run run = {0};
    job.ending = ending_of(&e);
    run.count = 1;
    run.a_across = w->stride_across * w->channels;
    run.a_down = w->stride_down * in_row;
    run.b_across = p->out_column_stride;
    run.b_down = p->out_row_stride;
    for (int32_t ky = 0; ky < w->taps_down; ky++) {
        const int32_t top = ky * w->dilation_down - w->top;
        const span ys = span_inside(top, w->stride_down, w->out_height, w->in_height);
        for (int32_t kx = 0; kx < w->taps_across; kx++) {
            const int32_t left = kx * w->dilation_across - w->left;
            const span xs = span_inside(left, w->stride_across, w->out_width, w->in_width);
            run.rows = ys.end - ys.first;
            run.columns = xs.end - xs.first;
            if (!run.rows || !run.columns) continue;
            run.a = (const float *)operands[CIRCLET_A] +
                    ((image * w->in_height + top) * in_row + left * w->channels +
                     ys.first * run.a_down + xs.first * run.a_across);
            run.b = (const float *)operands[CIRCLET_B] +
                    (image * p->out_image_stride + ys.first * run.b_down + xs.first * run.b_across);
            run.out = (ky * w->taps_across + kx) * w->channels;
            add_rectangles(&job, &run, &e, channels);
        }
    }
}

/* A filter's gradient takes all the rows. */
CIRCLET_INLINE void run_rows(const circlet_depthwise *p, void *const *operands, span rows,
                             span channels, const int correlates) {
    const int32_t height = p->window.out_height;
    for (int32_t at = rows.first; at < rows.end;) {
        const span ys = {at % height, min_int(at % height + rows.end - at, height)};
        if (correlates) {
            correlate_image(p, operands, at / height, channels);
        } else {
            convolve_image(p, operands, at / height, ys, channels);
        }
        at += ys.end - ys.first;
    }
}
