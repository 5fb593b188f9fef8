/* Elementwise kernels that give int8: arithmetic, tables, copies, and quantizing. */
#include "loops.h"
#include "requantize.h"
#include "rounding.h"

#define HEADROOM_BITS 20

CIRCLET_INLINE ivec load_or_splat_bytes(const int8_t *from, int32_t at, int moves, int count) {
    return moves ? v_load_bytes(from + at, count) : i_splat(*from);
}

/* Operands: a, b, output. A unit is up to CIRCLET_PIECE elements of the last axis. */
CIRCLET_KERNEL(int8_map) {
    const circlet_int8_map p = *(const circlet_int8_map *)params;
    const circlet_axis inner = p.axis[p.rank - 1];
    const int32_t pieces = divide_up(inner.size, CIRCLET_PIECE);
    const factor first = splat_factor(p.factors[0]), second = splat_factor(p.factors[1]);
    const factor last = splat_factor(p.factors[2]);
    (void)scratch;
    for (int32_t unit = begin; unit < end; unit++) {
        const cursor row = cursor_at(p.axis, p.rank - 1, unit / pieces);
        const int32_t start = unit % pieces * CIRCLET_PIECE;
        const int32_t stop = min_int(start + CIRCLET_PIECE, inner.size);
        for (int32_t at = start; at < stop; at += LANES) {
            const int count = min_int(LANES, stop - at);
            ivec a = load_or_splat_bytes((const int8_t *)operands[0] + row.a, at, inner.a, count);
            ivec b = load_or_splat_bytes((const int8_t *)operands[1] + row.b, at, inner.b, count);
            a -= p.zero_points[0];
            b -= p.zero_points[1];
            if (p.function == CIRCLET_MUL) {
                a *= b;
            } else {
                a = rescale(a * (1 << HEADROOM_BITS), &first);
                b = rescale(b * (1 << HEADROOM_BITS), &second);
                a = p.function == CIRCLET_SUB ? a - b : a + b;
            }
            store_result((int8_t *)operands[2] + row.c + at, rescale(a, &last), &p.output, count);
        }
    }
}

/* Operands: input, a table of 256 bytes, output. A unit is CIRCLET_PIECE values. */
CIRCLET_KERNEL(int8_table) {
    const int32_t stop = min_int(end * CIRCLET_PIECE, ((const circlet_quantize *)params)->count);
    const uint8_t *in = (const uint8_t *)operands[0], *table = (const uint8_t *)operands[1];
    uint8_t *out = (uint8_t *)operands[2];
    (void)scratch;
    for (int32_t i = begin * CIRCLET_PIECE; i < stop; i++) out[i] = table[in[i]];
}

/* Operands: floats, output. A unit is CIRCLET_PIECE values. */
CIRCLET_KERNEL(quantize) {
    const circlet_quantize p = *(const circlet_quantize *)params;
    const int32_t stop = min_int(end * CIRCLET_PIECE, p.count);
    const float *restrict in = (const float *)operands[0];
    int8_t *restrict out = (int8_t *)operands[1];
    (void)scratch;
    for (int32_t i = begin * CIRCLET_PIECE; i < stop; i += LANES) {
        const int count = min_int(LANES, stop - i);
        const vec steps = v_div(v_load_n(in + i, count), v_splat(p.scale));
        /* In this order a NaN becomes the lowest value. */
        const vec floored = v_select(v_less(v_splat(-512.0f), steps), steps, v_splat(-512.0f));
        const vec limited = v_min(floored, v_splat(512.0f));
        const vec nudge =
            v_select(v_less(limited, v_zero()), v_splat(-ALMOST_HALF), v_splat(ALMOST_HALF));
        store_result(out + i, v_to_integers(v_add(limited, nudge)), &p.output, count);
    }
}

/* As the copy kernel, for bytes. */
CIRCLET_KERNEL(copy_bytes) {
    const circlet_copy *p = (const circlet_copy *)params;
    const circlet_axis row = p->axis[p->rank - 2], column = p->axis[p->rank - 1];
    const int32_t bands = divide_up(row.size, p->band);
    const uint8_t fill = (uint8_t)p->fill;
    const uint8_t *source = operands[0] ? (const uint8_t *)operands[0] : &fill;
    (void)scratch;
    for (int32_t unit = begin; unit < end; unit++) {
        const cursor plane = cursor_at(p->axis, p->rank - 2, unit / bands);
        const int32_t first = unit % bands * p->band, stop = min_int(first + p->band, row.size);
        for (ptrdiff_t i = first; i < stop; i++) {
            const uint8_t *from = source + (plane.a + i * row.a);
            uint8_t *to = (uint8_t *)operands[1] + (plane.c + i * row.c);
            if (column.a == 1 && column.c == 1) {
                memcpy(to, from, (size_t)column.size);
                continue;
            }
            for (ptrdiff_t j = 0; j < column.size; j++) to[j * column.c] = from[j * column.a];
        }
    }
}
