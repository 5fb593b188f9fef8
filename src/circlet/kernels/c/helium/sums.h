/* The int8 layers on Helium leave their sums in a tile in the scratch: a row of 16 int32 for each
 * pixel. This turns a tile into results, with the factors in registers for all of its rows. */
#ifndef CIRCLET_HELIUM_SUMS_H
#define CIRCLET_HELIUM_SUMS_H

#include "../requantize.h"
#include "assembly.h"

#define SUM_COLUMNS CIRCLET_HELIUM_COLUMNS

typedef struct {
    const int32_t *sums;
    const int32_t *starts; /* to be added to each row */
    int32_t first_row, rows, first_column, columns;
} sum_tile;

typedef void tile_ending(const circlet_int8_layer *p, void *const *operands, const sum_tile *tile);

typedef struct {
    const int32_t *starts, *multipliers, *exponents; /* r0, r1, r2 */
    const int32_t *sums;                             /* r3 */
    int8_t *out;                                     /* r4 */
    int32_t out_step, zero_point, lowest, highest;   /* r5, r6, r7, r8 */
    int32_t rows;                                    /* lr */
} eight_columns;

/* clang-format off */
/* Even columns are in q0, and odd ones in q1. */
#define SCALE_SUMS                                                                                 \
    "vld20.32 {q0, q1}, [r3]\n"                                                                    \
    "vld21.32 {q0, q1}, [r3]\n"                                                                    \
    "vadd.i32 q0, q0, q2\n"                                                                        \
    "vqrdmulh.s32 q0, q0, q4\n"                                                                    \
    "vadd.i32 q1, q1, q3\n"                                                                        \
    "vqrdmulh.s32 q1, q1, q5\n"                                                                    \
    "adds r3, #64\n"

/* The shift rounds ties up, so negative values first lose 1: that is the high half of 2 * value. */
#define TIES_AWAY_FROM_ZERO                                                                        \
    "vqdmlah.s32 q0, q0, r1\n"                                                                     \
    "vqdmlah.s32 q1, q1, r1\n"

#define SHIFT_TO_HALVES                                                                            \
    "vrshl.s32 q0, q0, q6\n"                                                                       \
    "vrshl.s32 q1, q1, q7\n"                                                                       \
    "vqmovnb.s32 q0, q0\n"                                                                         \
    "vqmovnt.s32 q0, q1\n"                                                                         \
    "vqadd.s16 q0, q0, r6\n"

#define CLAMP_TO_BYTES "vqmovnb.s16 q0, q0\n"

#define CLAMP_TO_LIMITS                                                                            \
    "vdup.16 q1, r7\n"                                                                             \
    "vmax.s16 q0, q0, q1\n"                                                                        \
    "vdup.16 q1, r8\n"                                                                             \
    "vmin.s16 q0, q0, q1\n"

#define EACH_ROW_OF_SUMS(steps)                                                                    \
    "1:\n" SCALE_SUMS steps                                                                        \
    "vstrb.16 q0, [r4]\n"                                                                          \
    "add r4, r5\n"                                                                                 \
    "le lr, 1b\n"                                                                                  \
    "b 8f\n"

/* LiteRT's rounding. It returns 0, having done nothing, unless all factors are below one half. */
ASSEMBLY int requantize_eight(IN_REGISTER const eight_columns *job) {
    __asm__("push {r4-r8, lr}\n"
            "vpush {d8-d15}\n"
            "ldm r0, {r0-r8, lr}\n"
            "vld20.32 {q2, q3}, [r0]\n"
            "vld21.32 {q2, q3}, [r0]\n"
            "vld20.32 {q4, q5}, [r1]\n"
            "vld21.32 {q4, q5}, [r1]\n"
            "vld20.32 {q6, q7}, [r2]\n"
            "vld21.32 {q6, q7}, [r2]\n"
            "vand q0, q6, q7\n"
            "mov r0, #-1\n"
            "vmaxv.s32 r0, q0\n"
            "lsrs r0, r0, #31\n"
            "beq 8f\n"
            "movs r1, #1\n"
            "sub r2, r8, r7\n"
            "cmp r2, #255\n"
            "bne 3f\n"
            "cmp r6, r7\n"
            "bne 2f\n"
            /* After a ReLU, it does not matter how negative values round. */
            EACH_ROW_OF_SUMS(SHIFT_TO_HALVES CLAMP_TO_BYTES)
            "2:\n"
            EACH_ROW_OF_SUMS(TIES_AWAY_FROM_ZERO SHIFT_TO_HALVES CLAMP_TO_BYTES)
            "3:\n"
            EACH_ROW_OF_SUMS(TIES_AWAY_FROM_ZERO SHIFT_TO_HALVES CLAMP_TO_LIMITS)
            "8:\n"
            "vpop {d8-d15}\n"
            "pop {r4-r8, pc}\n");
}

/* onnxruntime's rounding. Clamping first also turns a NaN into the lowest value. */
ASSEMBLY int round_eight_to_even(IN_REGISTER const eight_columns *job) {
    __asm__("push {r4-r8, lr}\n"
            "vpush {d8-d15}\n"
            "ldm r0, {r0-r8, lr}\n"
            "vld20.32 {q2, q3}, [r0]\n"
            "vld21.32 {q2, q3}, [r0]\n"
            "vld20.32 {q4, q5}, [r1]\n"
            "vld21.32 {q4, q5}, [r1]\n"
            "subs r7, r6\n"
            "vdup.32 q6, r7\n"
            "vcvt.f32.s32 q6, q6\n"
            "vdup.16 q7, r8\n"
            "1:\n"
            "vld20.32 {q0, q1}, [r3]\n"
            "vld21.32 {q0, q1}, [r3]\n"
            "adds r3, #64\n"
            "vadd.i32 q0, q0, q2\n"
            "vcvt.f32.s32 q0, q0\n"
            "vadd.i32 q1, q1, q3\n"
            "vcvt.f32.s32 q1, q1\n"
            "vmul.f32 q0, q0, q4\n"
            "vmul.f32 q1, q1, q5\n"
            "vmaxnm.f32 q0, q0, q6\n"
            "vmaxnm.f32 q1, q1, q6\n"
            "vcvtn.s32.f32 q0, q0\n"
            "vcvtn.s32.f32 q1, q1\n"
            "vqmovnb.s32 q0, q0\n"
            "vqmovnt.s32 q0, q1\n"
            "vqadd.s16 q0, q0, r6\n"
            "vmin.s16 q0, q0, q7\n"
            "vstrb.16 q0, [r4]\n"
            "add r4, r5\n"
            "le lr, 1b\n"
            "movs r0, #1\n"
            "vpop {d8-d15}\n"
            "pop {r4-r8, pc}\n");
}
/* clang-format on */

/* Any factors, and from one to four columns. */
CIRCLET_OUTLINE void requantize_few(const eight_columns *job, const circlet_int8_output *output,
                                    int at, int count) {
    const circlet_int8_output grid = *output;
    const factor f =
        factor_of(i_load(job->multipliers + at, count), i_load(job->exponents + at, count));
    const ivec start = i_load(job->starts + at, count);
    const int32_t *sums = job->sums + at, rows = job->rows, step = job->out_step;
    int8_t *out = job->out + at;
    for (int32_t row = 0; row < rows; row++) {
        const ivec sum = i_add(i_load(sums + row * SUM_COLUMNS, LANES), start);
        store_sums(out + row * step, sum, &f, &grid, count);
    }
}

static inline void copy_sums(const circlet_int8_layer *p, void *const *operands,
                             const sum_tile *tile) {
    int32_t *out = (int32_t *)operands[CIRCLET_LAYER_OUT] + tile->first_column;
    for (int32_t row = 0; row < tile->rows; row++) {
        for (int32_t i = 0; i < tile->columns; i++) {
            const uint32_t sum = (uint32_t)tile->sums[row * SUM_COLUMNS + i];
            out[(tile->first_row + row) * p->columns + i] =
                (int32_t)(sum + (uint32_t)tile->starts[i]);
        }
    }
}

static inline void requantize_tile(const circlet_int8_layer *p, void *const *operands,
                                   const sum_tile *tile) {
    eight_columns job;
    if (p->gives_sums) {
        copy_sums(p, operands, tile);
        return;
    }
    job.starts = tile->starts;
    job.multipliers = (const int32_t *)operands[CIRCLET_LAYER_FACTORS] + tile->first_column;
    job.exponents = job.multipliers + p->columns;
    job.sums = tile->sums;
    job.out =
        (int8_t *)operands[CIRCLET_LAYER_OUT] + tile->first_row * p->columns + tile->first_column;
    job.out_step = p->columns;
    job.zero_point = p->output.zero_point;
    job.lowest = p->output.lowest;
    job.highest = p->output.highest;
    job.rows = tile->rows;
    int (*const eight)(const eight_columns *) =
        p->output.rounds_as_onnx ? round_eight_to_even : requantize_eight;
    for (int32_t left = tile->columns;; left -= 8) {
        if (left < 8 || !eight(&job)) {
            requantize_few(&job, &p->output, 0, min_int(left, LANES));
            if (left > LANES) requantize_few(&job, &p->output, LANES, min_int(left - LANES, LANES));
        }
        if (left <= 8) return;
        job.starts += 8;
        job.multipliers += 8;
        job.exponents += 8;
        job.sums += 8;
        job.out += 8;
    }
}

/* LiteRT's dense layers scale in double precision, and round ties away from zero. */
static inline void scale_tile_exactly(const circlet_int8_layer *p, void *const *operands,
                                      const sum_tile *tile) {
    const int32_t *table =
        (const int32_t *)operands[CIRCLET_LAYER_FACTORS] + 2 * tile->first_column;
    const circlet_int8_output grid = p->output;
    int8_t *out = (int8_t *)operands[CIRCLET_LAYER_OUT] + tile->first_column;
    for (int32_t row = 0; row < tile->rows; row++) {
        for (int32_t at = 0; at < tile->columns; at += LANES) {
            const int count = min_int(LANES, tile->columns - at);
            const ivec sums = i_add(i_load(tile->sums + row * SUM_COLUMNS + at, LANES),
                                    i_load(tile->starts + at, count));
            store_result(out + (tile->first_row + row) * p->columns + at,
                         rescale_exactly(sums, table + 2 * at, count), &grid, count);
        }
    }
}

/* The bias of up to 16 columns, or zeros, as four whole vectors. */
static inline void load_bias(int32_t *starts, void *const *operands, int32_t column,
                             int32_t count) {
    const int32_t *bias = (const int32_t *)operands[CIRCLET_LAYER_BIAS];
    for (int32_t at = 0; at < count; at += LANES) {
        const ivec some =
            bias ? i_load(bias + column + at, min_int(LANES, count - at)) : i_splat(0);
        vstrwq_s32(starts + at, WORDS(some));
    }
}

#endif
