/* Depthwise convolution with SMLAD, which multiplies two pairs of int16.
 *
 * A cell has a word for each of four channels, with the values of two rows. The rows under an
 * output row lie as cells [column, pair of rows], so each window is one run of cells, and the
 * filter is widened in the same way. An odd number of rows leaves room for one more. At stride 1
 * the same cells then serve the next output row too, with a second copy of the filter that lies a
 * row lower.
 */

/* Four channels of an image or a filter, to be widened into cells. */
typedef struct {
    const int8_t *corner;
    ptrdiff_t down, across;
    int32_t height, width, dilation, pairs, zero_point;
} cell_source;

CIRCLET_OUTLINE void widen_cells(uint32_t *cells, const cell_source *from, int32_t top) {
    const uint32_t offset = pair_of(-from->zero_point, -from->zero_point);
    const uint32_t padding = (uint8_t)from->zero_point * 0x01010101u;
    const int32_t step = CELL_CHANNELS * from->pairs, words = step * from->width;
    for (int32_t pair = 0; pair < step; pair += CELL_CHANNELS, top += 2 * from->dilation) {
        const int32_t next = top + from->dilation;
        const int has_upper = (uint32_t)top < (uint32_t)from->height;
        const int has_lower = (uint32_t)next < (uint32_t)from->height;
        const int8_t *upper =
            has_upper ? from->corner + top * from->down : (const int8_t *)&padding;
        const int8_t *lower =
            has_lower ? from->corner + next * from->down : (const int8_t *)&padding;
        const ptrdiff_t upper_step = has_upper ? from->across : 0;
        const ptrdiff_t lower_step = has_lower ? from->across : 0;
        uint32_t *to = cells + pair, *const last = to + words - step;
        for (;; to += step, upper += upper_step, lower += lower_step) {
            const uint32_t above = load_four_bytes(upper), below = load_four_bytes(lower);
            const uint32_t low = low_halves(above, below), high = high_halves(above, below);
            const uint32_t a = add_even_bytes(offset, low), b = add_odd_bytes(offset, low);
            const uint32_t c = add_even_bytes(offset, high), d = add_odd_bytes(offset, high);
            store_pairs(to, a, b);
            store_pairs(to + 2, c, d);
            if (to == last) break;
        }
    }
}

/* One filter over a row of windows. */
typedef struct {
    const uint32_t *filter; /* a cell of biases, and then those of the weights */
    int32_t cells;          /* in a window */
    int32_t step_bytes;     /* from a window's end to the start of the next */
    int32_t *sums, *sums_end;
    const uint32_t *window;
} cells_job;

#if HAS_DSP
/* clang-format off */
#define MULTIPLY_CELL                                                                              \
    "ldm r0!, {r2-r5}\n"                                                                           \
    "ldm r1!, {r6, r7, r12, lr}\n"                                                                 \
    "smlad r8, r2, r6, r8\n"                                                                       \
    "smlad r9, r3, r7, r9\n"                                                                       \
    "smlad r10, r4, r12, r10\n"                                                                    \
    "smlad r11, r5, lr, r11\n"

/* The job goes on the stack. In place of the count of cells, it gets the filter's end. */
#define START_WINDOWS                                                                              \
    "ldm r0, {r1-r6}\n"                                                                            \
    "mov r0, r6\n"                                                                                 \
    "mov r6, r2\n"                                                                                 \
    "adds r2, #1\n"                                                                                \
    "add r2, r1, r2, lsl #4\n"                                                                     \
    "push {r1-r6}\n"                                                                               \
    "1: ldm r1!, {r8-r11}\n"

#define NEXT_WINDOW                                                                                \
    "ldm sp, {r1-r6}\n"                                                                            \
    "add r0, r3\n"                                                                                 \
    "stm r4!, {r8-r11}\n"                                                                          \
    "str r4, [sp, #12]\n"                                                                          \
    "cmp r4, r5\n"                                                                                 \
    "bne 1b\n"                                                                                     \
    "add sp, #24\n"

/* For a 3x3 filter. */
CIRCLET_OUTLINE void multiply_six_cells(const cells_job *job) {
    WITH_ALL_REGISTERS(job,
        START_WINDOWS
        MULTIPLY_CELL MULTIPLY_CELL MULTIPLY_CELL MULTIPLY_CELL MULTIPLY_CELL MULTIPLY_CELL
        NEXT_WINDOW);
}

CIRCLET_OUTLINE void multiply_cells(const cells_job *job) {
    WITH_ALL_REGISTERS(job,
        START_WINDOWS
        "lsls r6, r6, #31\n" /* the two low bits of the count go to N and C */
        "bpl 2f\n"
        MULTIPLY_CELL
        "2: bcc 4f\n"
        MULTIPLY_CELL MULTIPLY_CELL
        "b 4f\n"
        "3:\n"
        MULTIPLY_CELL MULTIPLY_CELL MULTIPLY_CELL MULTIPLY_CELL
        "4: ldr r2, [sp, #4]\n"
        "cmp r1, r2\n"
        "bne 3b\n"
        NEXT_WINDOW);
}
/* clang-format on */
#else
/* What the assembly does. */
CIRCLET_OUTLINE void multiply_cells(const cells_job *job) {
    const int32_t words = CELL_CHANNELS * job->cells, step = words + job->step_bytes / 4;
    for (ptrdiff_t i = 0; i < job->sums_end - job->sums; i++) {
        const uint32_t *window = job->window + i / CELL_CHANNELS * step;
        int32_t sum = (int32_t)job->filter[i % CELL_CHANNELS];
        for (ptrdiff_t k = i % CELL_CHANNELS; k < words; k += CELL_CHANNELS) {
            sum = dot_pairs(sum, window[k], job->filter[CELL_CHANNELS + k]);
        }
        job->sums[i] = sum;
    }
}

#define multiply_six_cells multiply_cells
#endif

/* The scratch holds one or two filters, the sums of `cell_rows` rows, and the image's cells. */
typedef struct {
    uint32_t *filters[2], *cells;
    int32_t *sums;
    int32_t pairs, rows_at_once;
} cells_room;

CIRCLET_INLINE void widen_filters(const cells_room *room, const circlet_int8_layer *p,
                                  void *const *operands, int32_t channel) {
    const circlet_window *w = &p->window;
    const int32_t *bias = (const int32_t *)operands[CIRCLET_LAYER_BIAS];
    const cell_source filter = {(const int8_t *)operands[CIRCLET_LAYER_FILTERS] + channel,
                                (ptrdiff_t)w->taps_across * w->channels,
                                w->channels,
                                w->taps_down,
                                w->taps_across,
                                1,
                                room->pairs,
                                p->filter_zero_point};
    for (int32_t row = 0; row < room->rows_at_once; row++) {
        UNROLL for (int i = 0; i < CELL_CHANNELS; i++)
            room->filters[row][i] = bias ? (uint32_t)bias[channel + i] : 0;
        widen_cells(room->filters[row] + CELL_CHANNELS, &filter, -row);
    }
}

/* Four channels of one image's strip. */
CIRCLET_INLINE void run_strip(const circlet_int8_strips *p, const cells_room *room,
                              const cell_source *image, const strip *s, int32_t first_row,
                              sums_block *block, finisher ending) {
    const circlet_window *w = &p->layer.window;
    uint32_t *inside = room->cells + CELL_CHANNELS * room->pairs * s->inside.first;
    cells_job job;
    job.cells = room->pairs * w->taps_across;
    job.step_bytes = 4 * CELL_CHANNELS * (room->pairs * w->stride_across - job.cells);
    job.window = room->cells;
    for (int32_t y = 0; y < w->out_height;) {
        const int32_t end = min_int(y + p->cell_rows, w->out_height);
        const span rows = {first_row + y, first_row + end};
        for (job.sums_end = room->sums; y < end; y++) {
            const int32_t lower = y & (room->rows_at_once - 1);
            if (!lower && image->width) widen_cells(inside, image, y * w->stride_down - w->top);
            job.filter = room->filters[lower];
            job.sums = job.sums_end;
            job.sums_end += CELL_CHANNELS * s->outputs;
            (job.cells == 6 ? multiply_six_cells : multiply_cells)(&job);
        }
        finish_band(block, room->sums, s, rows, ending);
    }
}

CIRCLET_OUTLINE void run_cells(const circlet_int8_strips *p, void *const *operands, int32_t begin,
                               int32_t end, float *scratch, finisher ending) {
    const circlet_window *w = &p->layer.window;
    const int32_t pairs = (w->taps_down + 1) / 2, column_words = CELL_CHANNELS * pairs;
    const int32_t filter_words = CELL_CHANNELS + column_words * w->taps_across;
    const ptrdiff_t row_size = (ptrdiff_t)w->in_width * w->channels;
    cell_source image = {NULL, row_size,         w->channels, w->in_height,
                         0,    w->dilation_down, pairs,       p->layer.input_zero_point};
    sums_block block = {&p->layer,
                        (const int32_t *)operands[CIRCLET_LAYER_FACTORS],
                        NULL,
                        operands[CIRCLET_LAYER_OUT],
                        0,
                        0,
                        CELL_CHANNELS,
                        0};
    cells_room room;
    room.pairs = pairs;
    room.rows_at_once = w->taps_down % 2 && w->stride_down == w->dilation_down ? 2 : 1;
    room.filters[0] = (uint32_t *)scratch;
    room.filters[1] = room.filters[0] + (room.rows_at_once - 1) * filter_words;
    room.sums = (int32_t *)room.filters[1] + filter_words;
    room.cells = (uint32_t *)room.sums + CELL_CHANNELS * p->cell_rows * p->width;
    for (int32_t x = 0; x < w->out_width; x += p->width) {
        const strip s = strip_at(p, x);
        memset(room.cells, 0, sizeof *room.cells * (size_t)(column_words * s.inputs));
        image.width = s.inside.end - s.inside.first;
        for (int32_t next = 0; next < w->channels; next += CELL_CHANNELS) {
            /* The last four may overlap those before. */
            const int32_t channel = min_int(next, w->channels - CELL_CHANNELS);
            const ptrdiff_t corner = image.width ? (s.left + s.inside.first) * w->channels : 0;
            block.first_channel = channel;
            widen_filters(&room, &p->layer, operands, channel);
            for (int32_t i = begin; i < end; i++) {
                image.corner = (const int8_t *)operands[CIRCLET_LAYER_X] +
                               (i * w->in_height * row_size + corner + channel);
                run_strip(p, &room, &image, &s, i * w->out_height, &block, ending);
            }
        }
    }
}
