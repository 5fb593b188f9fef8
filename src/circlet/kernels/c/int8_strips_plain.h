/* Depthwise convolution in plain C, one channel at a time. A band of the strip lies in the scratch
 * as a plane of int16, and neighbouring outputs share the loads of weights and values. */

#if defined(__GNUC__) && !defined(__clang__) && __GNUC__ >= 8 && defined(__OPTIMIZE__)
#define UNROLL_TAPS _Pragma("GCC unroll 7")
#else
#define UNROLL_TAPS
#endif

/* One filter over the rows of a plane. */
typedef struct {
    const circlet_window *window;
    const int16_t *plane, *filter, *filter_end;
    int32_t *sums;
    int32_t bias, rows, outputs, inputs;
    ptrdiff_t row_step; /* in the plane, between two rows of the filter */
} plane_job;

/* One row of a filter, for `count` outputs. Where its `taps` and the stride are constants, each
 * value is loaded once. */
CIRCLET_INLINE void add_filter_row(int32_t *sums, const int16_t *row, const int16_t *filter,
                                   const int taps, const int stride, const int count) {
    UNROLL_TAPS for (int kx = 0; kx < taps; kx++) {
        UNROLL for (int i = 0; i < count; i++) {
            sums[i] = i_dot(sums[i], row[i * stride + kx], filter[kx]);
            SETTLE(sums[i]);
        }
    }
}

/* With `taps` of 0, the window is any. */
CIRCLET_INLINE void multiply_windows(int32_t *to, const plane_job *job, const int16_t *values,
                                     const int taps, int32_t stride, const int count) {
    const int16_t *filter = job->filter;
    int32_t sums[4];
    UNROLL for (int i = 0; i < count; i++)
        sums[i] = job->bias;
    if (taps == 3) {
        UNROLL for (int ky = 0; ky < 3; ky++)
            add_filter_row(sums, values + ky * job->row_step, filter + 3 * ky, 3, stride, count);
    } else if (taps) {
        for (;; values += job->row_step) {
            add_filter_row(sums, values, filter, taps, stride, count);
            if ((filter += taps) == job->filter_end) break;
        }
    } else {
        const int32_t across = job->window->taps_across, dilation = job->window->dilation_across;
        for (ptrdiff_t row = 0; filter != job->filter_end; row += job->row_step) {
            for (int32_t kx = 0; kx < across; kx++) {
                add_filter_row(sums, values + (row + kx * dilation), filter++, 1, stride, count);
            }
        }
    }
    UNROLL for (int i = 0; i < count; i++)
        to[i] = sums[i];
}

CIRCLET_INLINE void multiply_rows(const plane_job *job, const int taps, int32_t stride) {
    int32_t *to = job->sums;
    for (int32_t y = 0; y < job->rows; y++) {
        const int16_t *row = job->plane + y * job->window->stride_down * job->inputs;
        const int32_t *const fours = to + (job->outputs & ~3), *const end = to + job->outputs;
        ptrdiff_t at = 0;
        for (; to != fours; to += 4, at += 4 * stride) {
            multiply_windows(to, job, row + at, taps, stride, 4);
        }
        for (; to != end; to++, at += stride) multiply_windows(to, job, row + at, taps, stride, 1);
    }
}

#define PLANE_PRODUCT(name, taps, stride)                                                          \
    CIRCLET_OUTLINE void name(const plane_job *job) { multiply_rows(job, taps, stride); }

PLANE_PRODUCT(plane_by_3, 3, 1)
PLANE_PRODUCT(plane_by_3_halved, 3, 2)
PLANE_PRODUCT(plane_by_5, 5, 1)
PLANE_PRODUCT(plane_by_5_halved, 5, 2)
PLANE_PRODUCT(plane_by_7, 7, 1)
PLANE_PRODUCT(plane_by_7_halved, 7, 2)
PLANE_PRODUCT(plane_by_any, 0, job->window->stride_across)

typedef void (*plane_product)(const plane_job *job);

CIRCLET_INLINE plane_product plane_product_for(const circlet_window *w) {
    const int is_halved = w->stride_across == 2;
    if (w->dilation_across > 1 || w->stride_across > 2) return plane_by_any;
    if (w->taps_across == 3 && w->taps_down == 3) return is_halved ? plane_by_3_halved : plane_by_3;
    if (w->taps_across == 5) return is_halved ? plane_by_5_halved : plane_by_5;
    if (w->taps_across == 7) return is_halved ? plane_by_7_halved : plane_by_7;
    return plane_by_any;
}

CIRCLET_INLINE void widen_channel(int16_t *to, const int8_t *from, int32_t count, ptrdiff_t step,
                                  int32_t zero_point) {
    for (const int16_t *const end = to + count;; from += step) {
        *to = (int16_t)(*from - zero_point);
        if (++to == end) break;
    }
}

/* These rows of one channel. The padding at their sides is zero already. */
CIRCLET_OUTLINE void widen_plane(int16_t *plane, const circlet_int8_layer *p, const int8_t *image,
                                 const strip *s, int32_t top, int32_t rows) {
    const int32_t channels = p->window.channels, count = s->inside.end - s->inside.first;
    const int32_t left = s->left + s->inside.first, zero_point = p->input_zero_point;
    for (int32_t row = 0; count && row < rows; row++) {
        int16_t *to = plane + row * s->inputs + s->inside.first;
        if ((uint32_t)(top + row) < (uint32_t)p->window.in_height) {
            const ptrdiff_t pixel = (ptrdiff_t)(top + row) * p->window.in_width + left;
            widen_channel(to, image + pixel * channels, count, channels, zero_point);
        } else {
            for (int32_t i = 0; i < count; i++) to[i] = 0;
        }
    }
}

/* The scratch holds the sums of `plane_rows` rows, the filter, and the plane. */
CIRCLET_OUTLINE void run_planes(const circlet_int8_strips *p, void *const *operands, int32_t begin,
                                int32_t end, float *scratch, finisher ending) {
    const circlet_window *w = &p->layer.window;
    const int32_t columns = p->layer.columns, multiplier = columns / w->channels;
    const int32_t taps = w->taps_down * w->taps_across;
    const int32_t reach = (w->taps_down - 1) * w->dilation_down + 1;
    const ptrdiff_t image_size = (ptrdiff_t)w->in_height * w->in_width * w->channels;
    const int32_t *bias = (const int32_t *)operands[CIRCLET_LAYER_BIAS];
    int32_t *sums = (int32_t *)scratch;
    int16_t *filter = (int16_t *)(scratch + p->plane_rows * p->width), *plane = filter + taps;
    plane_job job = {w, plane, filter, filter + taps, sums, 0, 0, 0, 0, 0};
    const plane_product multiply_plane = plane_product_for(w);
    sums_block block = {&p->layer, (const int32_t *)operands[CIRCLET_LAYER_FACTORS],
                        NULL,      operands[CIRCLET_LAYER_OUT],
                        0,         0,
                        1,         0};
    for (int32_t x = 0; x < w->out_width; x += p->width) {
        const strip s = strip_at(p, x);
        const int32_t most_rows = (p->plane_rows - 1) * w->stride_down + reach;
        memset(plane, 0, sizeof *plane * (size_t)(most_rows * s.inputs));
        job.outputs = s.outputs;
        job.inputs = s.inputs;
        job.row_step = (ptrdiff_t)w->dilation_down * s.inputs;
        for (int32_t column = 0; column < columns; column++) {
            const int32_t channel = multiplier == 1 ? column : column / multiplier;
            widen_channel(filter, (const int8_t *)operands[CIRCLET_LAYER_FILTERS] + column, taps,
                          columns, p->layer.filter_zero_point);
            job.bias = bias ? bias[column] : 0;
            block.first_channel = column;
            for (int32_t i = begin; i < end; i++) {
                const int8_t *image = (const int8_t *)operands[CIRCLET_LAYER_X] + i * image_size;
                for (int32_t y = 0; y < w->out_height; y += job.rows) {
                    span rows;
                    job.rows = min_int(p->plane_rows, w->out_height - y);
                    rows.first = i * w->out_height + y;
                    rows.end = rows.first + job.rows;
                    widen_plane(plane, &p->layer, image + channel, &s, y * w->stride_down - w->top,
                                (job.rows - 1) * w->stride_down + reach);
                    multiply_plane(&job);
                    finish_band(&block, sums, &s, rows, ending);
                }
            }
        }
    }
}
