/* The inner loop of a register tile on 64-bit Arm, where a multiply-add takes a factor from a lane.
 *
 * The lanes of a few registers hold a, and b goes by in two more. Each load comes a column of
 * multiply-adds before its use, since the small cores run in order. The instructions are volatile
 * assembly because compilers otherwise move the loads, and then spill the sums. */
#ifndef CIRCLET_LANE_TILES_H
#define CIRCLET_LANE_TILES_H

#include "simd.h"

#if LANES == 4 && VECTOR_REGISTERS == 32 && defined(__aarch64__)
#define HAS_LANE_TILES

/* What one load of a brings. Its value is the number of floats. */
typedef enum { ONE_VALUE = 1, TWO_ROWS = 2, FOUR_STEPS = 4 } lane_load;

typedef struct {
    int rows, vectors;
    lane_load load;
} lane_form;

typedef struct {
    const float *const *rows; /* of a, which are read `at` bytes from their starts */
    const float *b;
    ptrdiff_t at, a_step, b_step;
    vec left[8], right;
} lane_tile;

/* A tile's sums, its registers of a and two of b must fit. */
CIRCLET_INLINE int lane_tile_height(const int vectors, const lane_load load) {
    if (vectors == 4 && load == ONE_VALUE) return 5; /* Clang spills with 6 */
    return vectors == 4 || (vectors == 3 && load != TWO_ROWS) ? 6 : 8;
}

CIRCLET_INLINE vec load_in_order(const float *from) {
    vec value;
    __asm__ volatile("ldr %q0, %1" : "=w"(value) : "m"(*(const unaligned_vec *)from));
    return value;
}

/* Clang gives a memory operand no index, so start_lane_tile has a barrier in place of one. */
#define LOAD_LANES(size)                                                                           \
    __asm__ volatile("ldr %" size "0, [%1, %2]" : "=w"(value) : "r"(row), "r"(at))

CIRCLET_INLINE vec load_lanes(const float *row, ptrdiff_t at, const lane_load load) {
    vec value;
    switch (load) {
    case ONE_VALUE: LOAD_LANES("s"); break;
    case TWO_ROWS: LOAD_LANES("d"); break;
    default: LOAD_LANES("q");
    }
    return value;
}

#define FMA_BY_LANE(lane)                                                                          \
    __asm__ volatile("fmla %0.4s, %1.4s, %2.s[" #lane "]" : "+w"(sum) : "w"(right), "w"(left))

CIRCLET_INLINE vec fma_from_lane(vec left, const int lane, vec right, vec sum) {
    switch (lane) {
    case 0: FMA_BY_LANE(0); break;
    case 1: FMA_BY_LANE(1); break;
    case 2: FMA_BY_LANE(2); break;
    default: FMA_BY_LANE(3);
    }
    return sum;
}

/* At least one turn must follow. */
CIRCLET_INLINE void start_lane_tile(lane_tile *t, const float *const *rows, ptrdiff_t a_step,
                                    const float *b, ptrdiff_t b_step, const lane_form form) {
    __asm__ volatile("" ::: "memory");
    t->rows = rows;
    t->b = b;
    t->at = 0;
    t->a_step = (form.load == FOUR_STEPS ? 4 : a_step) * (ptrdiff_t)sizeof(float);
    t->b_step = b_step;
    t->right = load_in_order(b);
    UNROLL for (int i = 0; i < form.rows; i++) {
        if (form.load != TWO_ROWS || i % 2 == 0) t->left[i] = load_lanes(rows[i], 0, form.load);
    }
}

/* A register of a that has had its last use `reloads`, for the step that `at` points to. */
CIRCLET_INLINE void multiply_cell(lane_tile *t, vec sum[][4], vec right, int step, int i, int j,
                                  int reloads, const lane_form form) {
    if (i >= form.rows) return;
    const int within = form.load == TWO_ROWS ? i % 2 : 0, holder = i - within;
    const int lane = form.load == FOUR_STEPS ? step : within;
    sum[i][j] = fma_from_lane(t->left[holder], lane, right, sum[i][j]);
    if (reloads && (form.load != TWO_ROWS || within)) {
        t->left[holder] = load_lanes(t->rows[holder], t->at, form.load);
    }
}

/* Written out, since Clang fails to unroll it as a loop. */
CIRCLET_INLINE void multiply_column(lane_tile *t, vec sum[][4], vec right, int step, int j,
                                    int reloads, const lane_form form) {
    multiply_cell(t, sum, right, step, 0, j, reloads, form);
    multiply_cell(t, sum, right, step, 1, j, reloads, form);
    multiply_cell(t, sum, right, step, 2, j, reloads, form);
    multiply_cell(t, sum, right, step, 3, j, reloads, form);
    multiply_cell(t, sum, right, step, 4, j, reloads, form);
    multiply_cell(t, sum, right, step, 5, j, reloads, form);
    multiply_cell(t, sum, right, step, 6, j, reloads, form);
    multiply_cell(t, sum, right, step, 7, j, reloads, form);
}

/* Four steps of the depth. The last turn loads its own operands again, not what lies past them. */
CIRCLET_INLINE void turn_lane_tile(lane_tile *t, vec sum[][4], int is_last, const lane_form form) {
    const ptrdiff_t goes_on = is_last ? 0 : -1;
    UNROLL for (int step = 0; step < 4; step++) {
        const int reloads = step == 3 || form.load != FOUR_STEPS;
        if (reloads) t->at += step == 3 ? t->a_step & goes_on : t->a_step;
        OPAQUE(t->at);
        UNROLL for (int j = 0; j < form.vectors; j++) {
            const int ends_step = j == form.vectors - 1;
            const vec right = t->right;
            if (ends_step) {
                t->b += step == 3 ? t->b_step & goes_on : t->b_step;
                OPAQUE(t->b);
            }
            t->right = load_in_order(t->b + (ends_step ? 0 : (j + 1) * LANES));
            multiply_column(t, sum, right, step, j, reloads && ends_step, form);
        }
    }
}

#endif
#endif
