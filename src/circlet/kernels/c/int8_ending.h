/* From a batch of int32 sums to the output, for the hosts' int8 kernels.
 *
 * A batch has rows of 1, 2 or 4 vectors of columns, so any four vectors in it make one quad. */
#ifndef CIRCLET_INT8_ENDING_H
#define CIRCLET_INT8_ENDING_H

#include "isa/words.h"

#define BATCH_VECTORS CIRCLET_INT8_BATCH

typedef enum {
    ENDS_POSITIVE, /* in fixed point, where no result lies below the zero point */
    ENDS_SIGNED,
    ENDS_ANY_FACTOR, /* in fixed point, with a factor of a half or more */
    ENDS_IN_FLOAT,
    ENDS_IN_DOUBLE,
    ENDS_AS_SUMS
} ending_kind;

typedef struct {
    ivec multipliers[4], exponents[4]; /* for each vector of a quad */
    quick_factor quick[4];
    double doubles[QUAD_BYTES];
    circlet_int8_output output;
    ending_kind kind;
    int vectors, columns; /* of a row */
} ending;

CIRCLET_INLINE int has_any_lane(ivec mask) {
    return v_mask_bits(v_less(v_to_floats(mask), v_zero()));
}

/* Given all else, it chooses the kind. */
static void settle_ending(ending *e) {
    ivec exponents[4], highest = i_splat(INT32_MIN), signs = i_splat(0);
    if (e->output.rounds_as_onnx) {
        e->kind = ENDS_IN_FLOAT;
        return;
    }
    UNROLL for (int j = 0; j < 4; j++) {
        const ivec vanishes = e->multipliers[j] == 0; /* then any shift will do */
        exponents[j] = (e->exponents[j] & ~vanishes) | (vanishes & -2);
        highest = i_max(highest, exponents[j]);
        signs |= e->multipliers[j];
    }
    if (has_any_lane(~highest | signs)) {
        e->kind = ENDS_ANY_FACTOR;
        return;
    }
    const int is_signed = !GAINS_WITHOUT_SIGN || e->output.lowest < e->output.zero_point ||
                          has_any_lane(~(highest + 1));
    e->kind = is_signed ? ENDS_SIGNED : ENDS_POSITIVE;
    UNROLL for (int j = 0; j < 4; j++)
        e->quick[j] = quick_factor_of(e->multipliers[j], exponents[j], is_signed);
}

/* Vector `index` of `count` values; zeros past them. */
CIRCLET_INLINE ivec vector_among(const int32_t *values, int32_t count, int index) {
    const int32_t left = count - index * LANES;
    if (left >= LANES) return load_words(values + index * LANES);
    return left > 0 ? i_load(values + index * LANES, left) : i_splat(0);
}

/* For up to a quad of a layer's columns. */
CIRCLET_OUTLINE void layer_ending(ending *e, const circlet_int8_layer *p, const int32_t *table,
                                  int32_t first, int columns) {
    e->output = p->output;
    e->columns = columns;
    e->vectors = columns > 2 * LANES ? 4 : columns > LANES ? 2 : 1;
    if (p->gives_sums) {
        e->kind = ENDS_AS_SUMS;
    } else if (p->scales_exactly) {
        e->kind = ENDS_IN_DOUBLE;
        memset(e->doubles, 0, sizeof e->doubles);
        memcpy(e->doubles, table + 2 * first, (size_t)columns * sizeof(double));
    } else {
        UNROLL for (int j = 0; j < 4; j++) {
            const int index = j & (e->vectors - 1);
            e->multipliers[j] = vector_among(table + first, columns, index);
            e->exponents[j] = vector_among(table + p->columns + first, columns, index);
        }
        settle_ending(e);
    }
}

/* As rescale_exactly. */
CIRCLET_INLINE ivec steps_in_double(ivec sums, const double *factors) {
    typedef double doubles __attribute__((vector_size(4 * LANES)));
    typedef int64_t longs __attribute__((vector_size(4 * LANES)));
    typedef int32_t half_ivec __attribute__((vector_size(2 * LANES)));
    const doubles most = (doubles){0} + 1024;
    half_ivec parts[2];
    memcpy(parts, &sums, sizeof parts);
    UNROLL for (int i = 0; i < 2; i++) {
        const doubles real = (doubles)load_words(factors + i * LANES / 2);
        const doubles twice = 2 * (real * __builtin_convertvector(parts[i], doubles));
        const longs is_high = twice > most, is_low = twice < -most;
        const longs limited = ((longs)twice & ~(is_high | is_low)) | ((longs)most & is_high) |
                              ((longs)-most & is_low);
        parts[i] = __builtin_convertvector((doubles)limited, half_ivec);
    }
    const ivec halves = load_words(parts);
    return halves - halves / 2;
}

CIRCLET_INLINE void round_quads(const ending *e, const ivec *sums, int quads, int8_t *to,
                                ptrdiff_t step, const ending_kind kind) {
    const int is_quick = kind == ENDS_POSITIVE || kind == ENDS_SIGNED;
    const byte_limits limits = limits_of(&e->output, is_quick);
    quick_factor quick[4];
    /* With few registers, the instructions read the factors where they lie. */
    const quick_factor *factors = VECTOR_REGISTERS > 16 ? quick : e->quick;
    UNROLL for (int j = 0; j < 4; j++) {
        if (is_quick) quick[j] = e->quick[j];
    }
    for (; quads; quads--, sums += 4, to += step) {
        ivec steps[4];
        UNROLL for (int j = 0; j < 4; j++) {
            if (is_quick) {
                steps[j] = doubled_steps(sums[j], factors + j, kind == ENDS_SIGNED);
            } else if (kind == ENDS_IN_FLOAT) {
                steps[j] = real_steps(sums[j], (vec)e->multipliers[j]);
            } else if (kind == ENDS_IN_DOUBLE) {
                steps[j] = steps_in_double(sums[j], e->doubles + (j & (e->vectors - 1)) * LANES);
            } else {
                const factor f = factor_of(e->multipliers[j], e->exponents[j]);
                steps[j] = rescale(sums[j], &f);
            }
        }
        store_words(to, (ivec)narrow_steps(steps, &limits, is_quick));
    }
}

/* Each row goes as one piece of that size, or as two that overlap. */
CIRCLET_INLINE void copy_in_pieces(int8_t *to, ptrdiff_t stride, const int8_t *from, int pitch,
                                   int rows, int count, const int size) {
    if (count == size) {
        for (; rows; rows--, to += stride, from += pitch) memcpy(to, from, (size_t)size);
    }
    for (; rows; rows--, to += stride, from += pitch) {
        memcpy(to, from, (size_t)size);
        memcpy(to + count - size, from + count - size, (size_t)size);
    }
}

/* The count is less than a quad's. */
CIRCLET_INLINE void copy_rows(int8_t *to, ptrdiff_t stride, const int8_t *from, int pitch, int rows,
                              int count) {
    if (QUAD_BYTES > 32 && count >= 32) {
        copy_in_pieces(to, stride, from, pitch, rows, count, 32);
    } else if (QUAD_BYTES > 16 && count >= 16) {
        copy_in_pieces(to, stride, from, pitch, rows, count, 16);
    } else if (count >= 8) {
        copy_in_pieces(to, stride, from, pitch, rows, count, 8);
    } else if (count >= 4) {
        copy_in_pieces(to, stride, from, pitch, rows, count, 4);
    } else if (count >= 2) {
        copy_in_pieces(to, stride, from, pitch, rows, count, 2);
    } else {
        copy_in_pieces(to, stride, from, pitch, rows, count, 1);
    }
}

/* The rows go to `out` from its element `at` on. The sums are read in whole quads. */
CIRCLET_OUTLINE void round_batch(const ending *e, const ivec *sums, int rows, void *out,
                                 ptrdiff_t at, ptrdiff_t stride) {
    const int pitch = e->vectors * LANES, quads = (rows * e->vectors + 3) >> 2;
    if (e->kind == ENDS_AS_SUMS) {
        for (; rows; rows--, at += stride, sums += e->vectors) {
            memcpy((int32_t *)out + at, sums, (size_t)e->columns * sizeof(int32_t));
        }
        return;
    }
    ivec spare[BATCH_VECTORS / 4];
    const int are_rows = e->columns == QUAD_BYTES;
    const int is_direct =
        are_rows || (stride == pitch && e->columns == pitch && 4 * quads == rows * e->vectors);
    int8_t *to = is_direct ? (int8_t *)out + at : (int8_t *)spare;
    const ptrdiff_t step = are_rows ? stride : QUAD_BYTES;
    if (e->kind == ENDS_POSITIVE) {
        round_quads(e, sums, quads, to, step, ENDS_POSITIVE);
    } else if (e->kind == ENDS_SIGNED) {
        round_quads(e, sums, quads, to, step, ENDS_SIGNED);
    } else if (e->kind == ENDS_IN_FLOAT) {
        round_quads(e, sums, quads, to, step, ENDS_IN_FLOAT);
    } else if (e->kind == ENDS_IN_DOUBLE) {
        round_quads(e, sums, quads, to, step, ENDS_IN_DOUBLE);
    } else {
        round_quads(e, sums, quads, to, step, ENDS_ANY_FACTOR);
    }
    if (!is_direct) copy_rows((int8_t *)out + at, stride, to, pitch, rows, e->columns);
}

#endif
