/* Layer and RMS normalization of rows. The variance is that of the centred values, so a large mean
 * costs no digits. The gradient finds the statistics again, while its row is in the first cache. */
#include "../params.h"
#include "../simd.h"

/* Adding in blocks keeps rounding errors small on long rows. */
#define NORM_BLOCK (128 * LANES)

typedef struct {
    const float *x, *gain, *dy;
    int32_t width;
    vec mean;
} norm_row;

typedef struct {
    vec plain, squares;   /* of x less the mean */
    vec pull, pull_along; /* of dy times the gain; and of that times x less the mean */
} norm_sums;

enum { NORM_PLAIN, NORM_SQUARES, NORM_PULLS };

CIRCLET_INLINE vec pull_at(norm_row row, int32_t at, int count) {
    const vec dy = v_load_n(row.dy + at, count);
    return row.gain ? v_mul(dy, v_load_n(row.gain + at, count)) : dy;
}

CIRCLET_INLINE void add_terms(norm_sums *s, norm_row row, int32_t at, int count, const int kind) {
    vec x = v_load_n(row.x + at, count);
    if (kind == NORM_PLAIN) {
        s->plain = v_add(s->plain, x);
        return;
    }
    x = v_sub(x, row.mean);
    if (count < LANES) x = v_select(v_first_lanes(count), x, v_zero());
    s->squares = v_fma(x, x, s->squares);
    if (kind == NORM_PULLS) {
        const vec pull = pull_at(row, at, count);
        s->pull = v_add(s->pull, pull);
        s->pull_along = v_fma(pull, x, s->pull_along);
    }
}

CIRCLET_INLINE norm_sums join_sums(norm_sums a, norm_sums b) {
    return (norm_sums){v_add(a.plain, b.plain), v_add(a.squares, b.squares), v_add(a.pull, b.pull),
                       v_add(a.pull_along, b.pull_along)};
}

CIRCLET_INLINE norm_sums sum_terms(norm_row row, const int kind) {
    const norm_sums none = {v_zero(), v_zero(), v_zero(), v_zero()};
    const int chains = kind == NORM_PULLS ? 2 : 4; /* they hide latency */
    norm_sums total = none;
    for (int32_t at = 0; at < row.width;) {
        const int32_t stop = at + min_int(NORM_BLOCK, row.width - at);
        norm_sums chain[4] = {none, none, none, none};
        for (; at + chains * LANES <= stop; at += chains * LANES) {
            UNROLL for (int i = 0; i < chains; i++)
                add_terms(&chain[i], row, at + i * LANES, LANES, kind);
        }
        for (; at < stop; at += LANES) add_terms(chain, row, at, min_int(LANES, stop - at), kind);
        chain[0] = join_sums(chain[0], chain[1]);
        if (chains > 2) chain[0] = join_sums(chain[0], join_sums(chain[2], chain[3]));
        total = join_sums(total, chain[0]);
    }
    return total;
}

CIRCLET_INLINE float *norm_operand(void *const *operands, int which, ptrdiff_t offset) {
    return operands[which] ? (float *)operands[which] + offset : NULL;
}

CIRCLET_INLINE norm_row start_row(const circlet_norm *p, void *const *operands, ptrdiff_t offset) {
    norm_row row = {(const float *)operands[CIRCLET_NORM_X] + offset,
                    (const float *)operands[CIRCLET_NORM_GAIN],
                    norm_operand(operands, CIRCLET_NORM_DY, offset), p->width, v_zero()};
    if (p->centres) {
        row.mean = v_splat(v_sum_lanes(sum_terms(row, NORM_PLAIN).plain) / (float)p->width);
    }
    return row;
}

CIRCLET_INLINE float inverse_deviation(norm_sums sums, int32_t width, void *const *operands) {
    const float epsilon = *(const float *)operands[CIRCLET_NORM_EPSILON];
    return 1.0f / sqrtf(v_sum_lanes(sums.squares) / (float)width + epsilon);
}

CIRCLET_INLINE void store_normal(float *out, norm_row row, vec inverse, const float *bias,
                                 int32_t at, int count) {
    vec y = v_mul(v_sub(v_load_n(row.x + at, count), row.mean), inverse);
    if (row.gain) y = v_mul(y, v_load_n(row.gain + at, count));
    if (bias) y = v_add(y, v_load_n(bias + at, count));
    v_store_n(out + at, y, count);
}

/* A unit is one row. */
CIRCLET_KERNEL(normalize) {
    const circlet_norm *p = (const circlet_norm *)params;
    const float *bias = (const float *)operands[CIRCLET_NORM_BIAS];
    (void)scratch;
    for (ptrdiff_t index = begin; index < end; index++) {
        const norm_row row = start_row(p, operands, index * p->width);
        const norm_sums sums = sum_terms(row, NORM_SQUARES);
        const vec inverse = v_splat(inverse_deviation(sums, row.width, operands));
        float *out = (float *)operands[CIRCLET_NORM_OUT] + index * row.width;
        int32_t at = 0;
        for (; at + LANES <= row.width; at += LANES) {
            store_normal(out, row, inverse, bias, at, LANES);
        }
        if (at < row.width) store_normal(out, row, inverse, bias, at, row.width - at);
    }
}

typedef struct {
    float *out, *gain_shares, *bias_shares;
    const float *addend;
    vec inverse, mean_pull, less_along;
} norm_results;

CIRCLET_INLINE void store_gradients(norm_results r, norm_row row, int32_t at, int count) {
    const vec normal = v_mul(v_sub(v_load_n(row.x + at, count), row.mean), r.inverse);
    const vec dy = v_load_n(row.dy + at, count);
    vec dx = v_fma(normal, r.less_along, v_sub(pull_at(row, at, count), r.mean_pull));
    dx = v_mul(dx, r.inverse);
    if (r.addend) dx = v_add(dx, v_load_n(r.addend + at, count));
    if (r.gain_shares) {
        v_store_n(r.gain_shares + at, v_fma(dy, normal, v_load_n(r.gain_shares + at, count)),
                  count);
    }
    if (r.bias_shares) {
        v_store_n(r.bias_shares + at, v_add(dy, v_load_n(r.bias_shares + at, count)), count);
    }
    v_store_n(r.out + at, dx, count);
}

CIRCLET_KERNEL(normalize_gradient) {
    const circlet_norm *p = (const circlet_norm *)params;
    const int32_t width = p->width;
    (void)scratch;
    for (ptrdiff_t unit = begin; unit < end; unit++) {
        const int32_t first = (int32_t)unit * p->unit_rows;
        norm_results r;
        r.gain_shares = norm_operand(operands, CIRCLET_NORM_GAIN_SHARES, unit * width);
        r.bias_shares = norm_operand(operands, CIRCLET_NORM_BIAS_SHARES, unit * width);
        if (r.gain_shares) memset(r.gain_shares, 0, (size_t)width * sizeof(float));
        if (r.bias_shares) memset(r.bias_shares, 0, (size_t)width * sizeof(float));
        for (ptrdiff_t index = first; index < min_int(first + p->unit_rows, p->rows); index++) {
            const norm_row row = start_row(p, operands, index * width);
            const norm_sums sums = sum_terms(row, NORM_PULLS);
            const float inverse = inverse_deviation(sums, width, operands);
            int32_t at = 0;
            r.out = norm_operand(operands, CIRCLET_NORM_OUT, index * width);
            r.addend = norm_operand(operands, CIRCLET_NORM_ADDEND, index * width);
            r.inverse = v_splat(inverse);
            r.mean_pull = v_splat(p->centres ? v_sum_lanes(sums.pull) / (float)width : 0.0f);
            r.less_along = v_splat(-v_sum_lanes(sums.pull_along) / (float)width * inverse);
            for (; at + LANES <= width; at += LANES) store_gradients(r, row, at, LANES);
            if (at < width) store_gradients(r, row, at, width - at);
        }
    }
}
