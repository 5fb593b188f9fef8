/* Elementwise kernels that give int8: arithmetic, tables, copies, and quantizing. */
#include "loops.h"
#include "requantize.h"

#ifdef HELIUM
#include "int8_add_helium.h"
#elif defined(APPLICATION_CORE)
#include "int8_map_quads.h"
#endif

CIRCLET_INLINE ivec load_or_splat_bytes(const int8_t *from, int32_t at, int moves, int count) {
    return moves ? v_load_bytes(from + at, count) : i_splat(*from);
}

/* Rounded once on every instruction set, so that all give the same bytes. */
CIRCLET_INLINE vec multiply_add(ivec steps, vec real, vec start) {
    return v_fma_exact(v_to_floats(steps), real, start);
}

/* Its sums and products include the zero point, as uint8, before they are rounded. */
CIRCLET_INLINE ivec as_in_onnxruntime(ivec a, ivec b, const circlet_int8_map *p, const factor *f) {
    const vec first = real_factor(f), second = real_factor(f + 1), last = real_factor(f + 2);
    const ivec left = a - p->zero_points[0], right = b - p->zero_points[1];
    vec result = v_splat(p->offset);
    if (p->function == CIRCLET_SUB) {
        result =
            v_sub(v_mul_exact(v_to_floats(left), first), v_mul_exact(v_to_floats(right), second));
        return nearest_even(v_div(result, last));
    }
    if (p->function == CIRCLET_MUL) {
        result = v_add(v_mul_exact(v_to_floats(left * right), last), result);
    } else {
        result = multiply_add(b + UNSIGNED_OFFSET, second, result);
        result = multiply_add(a + UNSIGNED_OFFSET, first, result);
    }
    return nearest_even(result) - (p->output.zero_point + UNSIGNED_OFFSET);
}

CIRCLET_INLINE ivec as_in_litert(ivec a, ivec b, const circlet_int8_map *p, const factor *f) {
    a -= p->zero_points[0];
    b -= p->zero_points[1];
    if (p->function == CIRCLET_MUL) return rescale(a * b, f + 2);
    a = rescale(a * (1 << HEADROOM_BITS), f);
    b = rescale(b * (1 << HEADROOM_BITS), f + 1);
    return rescale(p->function == CIRCLET_SUB ? a - b : a + b, f + 2);
}

/* A unit is up to CIRCLET_PIECE elements of the last axis. */
CIRCLET_KERNEL(int8_map) {
    const circlet_int8_map p = *(const circlet_int8_map *)params;
    const circlet_axis inner = p.axis[p.rank - 1];
    const int32_t pieces = divide_up(inner.size, CIRCLET_PIECE);
    const factor factors[3] = {splat_factor(p.factors[0]), splat_factor(p.factors[1]),
                               splat_factor(p.factors[2])};
    (void)scratch;
    for (int32_t unit = begin; unit < end; unit++) {
        const cursor row = cursor_at(p.axis, p.rank - 1, unit / pieces);
        const int32_t start = unit % pieces * CIRCLET_PIECE;
        const int32_t stop = min_int(start + CIRCLET_PIECE, inner.size);
#ifdef HELIUM
        if (p.function == CIRCLET_ADD && inner.a && inner.b &&
            add_bytes(&p, (const int8_t *)operands[CIRCLET_MAP_A] + row.a + start,
                      (const int8_t *)operands[CIRCLET_MAP_B] + row.b + start,
                      (int8_t *)operands[CIRCLET_MAP_OUT] + row.c + start, stop - start)) {
            continue;
        }
#endif
        for (int32_t at = start; at < stop; at += LANES) {
            const int count = min_int(LANES, stop - at);
            ivec a = load_or_splat_bytes((const int8_t *)operands[CIRCLET_MAP_A] + row.a, at,
                                         inner.a, count);
            ivec b = load_or_splat_bytes((const int8_t *)operands[CIRCLET_MAP_B] + row.b, at,
                                         inner.b, count);
            a = p.output.rounds_as_onnx ? as_in_onnxruntime(a, b, &p, factors)
                                        : as_in_litert(a, b, &p, factors);
            store_result((int8_t *)operands[CIRCLET_MAP_OUT] + row.c + at, a, &p.output, count);
        }
    }
}

/* The table has 256 bytes. A unit is CIRCLET_PIECE values. */
CIRCLET_KERNEL(int8_table) {
    const int32_t stop = min_int(end * CIRCLET_PIECE, ((const circlet_quantize *)params)->count);
    const uint8_t *in = (const uint8_t *)operands[CIRCLET_LOOKUP_X],
                  *table = (const uint8_t *)operands[CIRCLET_LOOKUP_TABLE];
    uint8_t *out = (uint8_t *)operands[CIRCLET_LOOKUP_OUT];
    (void)scratch;
    int32_t i = begin * CIRCLET_PIECE;
#ifdef APPLICATION_CORE
    i = look_up_quads(out, in, table, i, stop);
#endif
    for (; i < stop; i++) out[i] = table[in[i]];
}

/* A unit is CIRCLET_PIECE values. */
CIRCLET_KERNEL(quantize) {
    const circlet_quantize p = *(const circlet_quantize *)params;
    const int32_t stop = min_int(end * CIRCLET_PIECE, p.count);
    const float *restrict in = (const float *)operands[CIRCLET_UNARY_X];
    int8_t *restrict out = (int8_t *)operands[CIRCLET_UNARY_OUT];
    (void)scratch;
    for (int32_t i = begin * CIRCLET_PIECE; i < stop; i += LANES) {
        const int count = min_int(LANES, stop - i);
        const vec steps = v_div(v_load_n(in + i, count), v_splat(p.scale));
        if (p.output.rounds_as_onnx) {
            store_result(out + i, nearest_even(steps), &p.output, count);
            continue;
        }
        const vec limited = within_reach(steps);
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
    const uint8_t *source =
        operands[CIRCLET_UNARY_X] ? (const uint8_t *)operands[CIRCLET_UNARY_X] : &fill;
    (void)scratch;
    for (int32_t unit = begin; unit < end; unit++) {
        const cursor plane = cursor_at(p->axis, p->rank - 2, unit / bands);
        const int32_t first = unit % bands * p->band, stop = min_int(first + p->band, row.size);
        ptrdiff_t i = first;
#ifdef APPLICATION_CORE
        i = transpose_rows((uint8_t *)operands[CIRCLET_UNARY_OUT] + plane.c, source + plane.a, row,
                           column, first, stop);
#endif
        for (; i < stop; i++) {
            const uint8_t *from = source + (plane.a + i * row.a);
            uint8_t *to = (uint8_t *)operands[CIRCLET_UNARY_OUT] + (plane.c + i * row.c);
            if (column.a == 1 && column.c == 1) {
                memcpy(to, from, (size_t)column.size);
                continue;
            }
            for (ptrdiff_t j = 0; j < column.size; j++) to[j * column.c] = from[j * column.a];
        }
    }
}
