/* The register tiles of the product. Accumulators, a row of b and a value of a must fit. */
#include "in_order.h"
#include "lane_tiles.h"

#define TILE_VECTORS (VECTOR_REGISTERS == 32 ? 4 : 3)
#define TILE_ROWS 8
#define TILE_HEIGHT(vectors) min_int(TILE_ROWS, (VECTOR_REGISTERS - 1 - (vectors)) / (vectors))
#define TURN_STEPS 4 /* in one turn of a full tile's loop */
#define A_GROUP 8    /* rows that lie side by side in a packed a */

#define EACH_VECTOR                                                                                \
    UNROLL for (int i = 0; i < rows; i++) UNROLL                                                   \
        for (int j = 0; j < vectors; j++)

/* The epilogue with one decision per tile, which matters when the sums are short. */
CIRCLET_INLINE void finish_whole_tile(const product_block *block, vec sum[][TILE_VECTORS],
                                      int32_t first, const int rows, const int vectors) {
    const epilogue e = block->epilogue;
    const int32_t *at = block->out_rows + first;
    const vec low = v_splat(e.low), high = v_splat(e.high);
    float *out = e.out + block->out_offset;
    if (e.addend) {
        const float *addend = e.addend + block->out_offset;
        EACH_VECTOR sum[i][j] = v_add(sum[i][j], v_load(addend + at[i] + j * LANES));
    }
    if (e.gate) {
        const float *gate = e.gate + block->out_offset;
        EACH_VECTOR sum[i][j] =
            v_pass_between(sum[i][j], v_load(gate + at[i] + j * LANES), low, high);
    } else if (e.clamps) {
        EACH_VECTOR sum[i][j] = v_clamp(sum[i][j], low, high);
    }
    EACH_VECTOR v_store(out + at[i] + j * LANES, sum[i][j]);
}

CIRCLET_OUTLINE void finish_part_of_tile(const product_block *block, vec sum[][TILE_VECTORS],
                                         int32_t first, int rows) {
    const epilogue e = block->epilogue;
    for (int i = 0; i < rows; i++) {
        ptrdiff_t at = block->out_offset + block->out_rows[first + i];
        for (int32_t c = 0, j = 0; c < block->columns; c += LANES, j++) {
            finish(&e, sum[i][j], at + c, min_int(LANES, block->columns - c));
        }
    }
}

/* In an unrolled loop that has no register to spare, GCC moves sums about, and then spills them. */
CIRCLET_INLINE vec add_product(vec sum, vec scalar, vec b, const int vectors) {
#if defined(__x86_64__) && LANES > 4
    if (vectors > 1) {
        __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(scalar), "v"(b));
        return sum;
    }
#endif
    (void)vectors;
    sum = fma_in_order(scalar, b, sum);
#if defined(__x86_64__) && LANES == 4
    __asm__ volatile("" : "+x"(sum));
#endif
    return sum;
}

/* One step of the depth. The rows of a are read `at` from their starts. */
CIRCLET_INLINE void multiply_step(vec sum[][TILE_VECTORS], const float *const *a, ptrdiff_t at,
                                  const float *b, const int rows, const int vectors) {
    vec panel_row[TILE_VECTORS];
    UNROLL for (int j = 0; j < vectors; j++)
        panel_row[j] = v_load(b + j * LANES);
    UNROLL for (int i = 0; i < rows; i++) {
        vec scalar = v_splat(a[i][at]);
        UNROLL for (int j = 0; j < vectors; j++)
            sum[i][j] = add_product(sum[i][j], scalar, panel_row[j], vectors);
    }
}

/* What a tile's code knows of a. In all but the first, it also knows that b is packed, unless it
 * multiplies by lanes. */
typedef enum { ANY_LAYOUT, ADJACENT_STEPS, ADJACENT_ROWS, PACKED_ROWS } tile_layout;

#ifdef HAS_LANE_TILES
CIRCLET_INLINE lane_load lane_load_for(const tile_layout layout) {
    return layout == ADJACENT_STEPS ? FOUR_STEPS : layout == ADJACENT_ROWS ? TWO_ROWS : ONE_VALUE;
}

CIRCLET_INLINE void multiply_by_lanes(const product_block *block, vec sum[][TILE_VECTORS],
                                      int32_t first, int valid, const lane_form form) {
    const ptrdiff_t a_step = block->a_step, b_step = block->b_step;
    const int32_t turns = block->steps / TURN_STEPS, rest = block->steps % TURN_STEPS;
    lookahead *ahead = block->ahead;
    int32_t wait = ahead->wait;
    for (int32_t run = 0; run < block->runs; run++) {
        const float *b = block->b + block->b_runs[run], *start = block->a + block->a_runs[run];
        const float *a[TILE_ROWS];
        UNROLL for (int i = 0; i < form.rows; i++) {
            a[i] = form.load == TWO_ROWS && i % 2
                       ? a[i - 1] + 1
                       : opaque_pointer(start + block->a_rows[first + min_int(i, valid - 1)]);
        }
        if (turns > 0) {
            lane_tile tile;
            start_lane_tile(&tile, a, a_step, b, b_step, form);
            for (int32_t left = turns; left; left--) {
                if (__builtin_expect(--wait == 0, 0)) wait = fetch_piece(ahead);
                turn_lane_tile(&tile, sum, left == 1, form);
            }
        }
        ptrdiff_t at = turns * TURN_STEPS * a_step;
        b += turns * TURN_STEPS * b_step;
        for (int32_t left = rest; left; left--, at += a_step, b += b_step) {
            multiply_step(sum, a, at, b, form.rows, form.vectors);
            OPAQUE(at);
            OPAQUE(b);
        }
    }
}
#endif

CIRCLET_INLINE void multiply_tile(const product_block *block, int32_t first, int valid,
                                  const int rows, const int vectors, const tile_layout layout) {
    const ptrdiff_t a_step = layout == ADJACENT_STEPS ? 1
                             : layout == PACKED_ROWS  ? A_GROUP
                                                      : block->a_step;
    const ptrdiff_t b_step = layout == ANY_LAYOUT ? block->b_step : vectors * LANES;
    const int turn = rows == TILE_HEIGHT(vectors) ? TURN_STEPS : 1;
    /* A multiply-add can load its own operand at no cost, but not by way of an index. */
    const int moves_rows = layout == ADJACENT_STEPS && vectors == 1;
    const int tail = block->columns - (vectors - 1) * LANES;
    const float *a[TILE_ROWS], *starts[TILE_ROWS];
    vec sum[TILE_ROWS][TILE_VECTORS];
    lookahead *ahead = block->ahead;
    int32_t wait = ahead->wait;

    UNROLL for (int j = 0; j < vectors; j++) {
        int count = j == vectors - 1 ? tail : LANES;
        vec bias = block->bias ? v_load_n(block->bias + j * LANES, count) : v_zero();
        UNROLL for (int i = 0; i < rows; i++)
            sum[i][j] = bias;
    }
    if (ahead->burst) fetch_burst(ahead);
#ifdef HAS_LANE_TILES
    const int by_lanes = rows >= 4;
    const lane_form form = {rows, vectors, lane_load_for(layout)};
    if (by_lanes) multiply_by_lanes(block, sum, first, valid, form);
#else
    const int by_lanes = 0;
#endif
    /* Surplus rows repeat the last one, which keeps branches out of the inner loop. */
    UNROLL for (int i = 0; i < rows; i++) {
        a[i] = starts[i] = opaque_pointer(block->a + block->a_rows[first + min_int(i, valid - 1)]);
    }
    for (int32_t run = 0; !by_lanes && run < block->runs; run++) {
        const float *b = block->b + block->b_runs[run];
        ptrdiff_t at = block->a_runs[run];
        if (moves_rows || layout == ADJACENT_ROWS) {
            UNROLL for (int i = 0; i < rows; i++)
                a[i] = moves_rows || !i ? opaque_pointer(starts[i] + at) : a[0] + i;
            at = 0;
        }
        for (uint32_t left = (uint32_t)block->steps / turn; left; left--) {
            if (__builtin_expect(--wait == 0, 0)) wait = fetch_piece(ahead);
            UNROLL for (int step = 0; step < turn; step++) {
                multiply_step(sum, a, at, b, rows, vectors);
                b += b_step;
                if (layout == ADJACENT_ROWS) {
                    a[0] = opaque_pointer(a[0] + a_step);
                    UNROLL for (int i = 1; i < rows; i++)
                        a[i] = a[0] + i;
                    continue;
                }
                at += a_step;
                if (layout != ANY_LAYOUT) continue;
                OPAQUE(at);
                OPAQUE(b);
            }
            if (moves_rows) {
                UNROLL for (int i = 0; i < rows; i++)
                    a[i] = opaque_pointer(a[i] + turn);
                at = 0;
            } else if (layout != ADJACENT_ROWS) {
                OPAQUE(at);
            }
            OPAQUE(b);
        }
        for (uint32_t left = (uint32_t)block->steps % turn; left;
             left--, at += a_step, b += b_step) {
            multiply_step(sum, a, at, b, rows, vectors);
            OPAQUE(at);
            OPAQUE(b);
        }
    }
    if (valid == rows && tail == LANES) {
        finish_whole_tile(block, sum, first, rows, vectors);
        return;
    }
    vec spilled[TILE_ROWS][TILE_VECTORS];
    UNROLL for (int i = 0; i < rows; i++) {
        UNROLL for (int j = 0; j < vectors; j++)
            spilled[i][j] = sum[i][j];
    }
    finish_part_of_tile(block, spilled, first, valid);
}

/* Returns how many rows it has done. */
CIRCLET_INLINE int32_t multiply_full_tiles(const product_block *block, const int height,
                                           const int vectors, const tile_layout layout) {
    int32_t row = 0;
    for (int32_t left = block->rows; left >= height; left -= height, row += height) {
        /* Two tiles of four hide latency better than a full one and a sliver. */
        if (height > 4 && left > height && left <= 8) break;
        multiply_tile(block, row, height, height, vectors, layout);
    }
    return row;
}

#ifdef HAS_LANE_TILES
/* Whether each even row of a has the next beside it, as in a packed a. */
CIRCLET_OUTLINE int has_paired_rows(const product_block *block) {
    for (int32_t row = 1; !block->has_adjacent_rows && row < block->rows; row += 2) {
        if (block->a_rows[row] != block->a_rows[row - 1] + 1) return 0;
    }
    return 1;
}

/* Returns how many rows it has done. */
CIRCLET_INLINE int32_t multiply_lane_tiles(const product_block *block, const int vectors,
                                           const tile_layout layout) {
    const int height = lane_tile_height(vectors, lane_load_for(layout));
    int32_t row = multiply_full_tiles(block, height, vectors, layout);
    for (; layout != ANY_LAYOUT && block->rows - row >= 4; row += 4) {
        multiply_tile(block, row, 4, 4, vectors, layout);
    }
    return row;
}
#endif

CIRCLET_INLINE void multiply_rows(const product_block *block, const int height, const int vectors) {
    int32_t row;
#ifdef HAS_LANE_TILES
    (void)height;
    if (block->a_step == 1) {
        row = multiply_lane_tiles(block, vectors, ADJACENT_STEPS);
    } else if (has_paired_rows(block)) {
        row = multiply_lane_tiles(block, vectors, ADJACENT_ROWS);
    } else {
        row = multiply_lane_tiles(block, vectors, ANY_LAYOUT);
    }
#else
    const int is_packed = block->b_step == vectors * LANES && block->steps >= 4 * TURN_STEPS;
    if (is_packed && block->a_step == 1) {
        row = multiply_full_tiles(block, height, vectors, ADJACENT_STEPS);
    } else if (is_packed && block->has_adjacent_rows) {
        row = multiply_full_tiles(block, height, vectors, ADJACENT_ROWS);
    } else if (is_packed && block->a_step == A_GROUP && vectors > 1) {
        row = multiply_full_tiles(block, height, vectors, PACKED_ROWS);
    } else {
        row = multiply_full_tiles(block, height, vectors, ANY_LAYOUT);
    }
#endif
    for (int32_t left = block->rows - row; left > 0; left -= 4, row += 4) {
        if (left > 2) {
            multiply_tile(block, row, min_int(left, 4), 4, vectors, ANY_LAYOUT);
        } else if (left == 2) {
            multiply_tile(block, row, 2, 2, vectors, ANY_LAYOUT);
        } else {
            multiply_tile(block, row, 1, 1, vectors, ANY_LAYOUT);
        }
    }
}

CIRCLET_OUTLINE void multiply_1(const product_block *b) { multiply_rows(b, TILE_HEIGHT(1), 1); }
CIRCLET_OUTLINE void multiply_2(const product_block *b) { multiply_rows(b, TILE_HEIGHT(2), 2); }
CIRCLET_OUTLINE void multiply_3(const product_block *b) { multiply_rows(b, TILE_HEIGHT(3), 3); }
#if TILE_VECTORS == 4
CIRCLET_OUTLINE void multiply_4(const product_block *b) { multiply_rows(b, TILE_HEIGHT(4), 4); }
#endif

static void multiply_block(const product_block *block) {
    switch (divide_up(block->columns, LANES)) {
    case 1: multiply_1(block); break;
    case 2: multiply_2(block); break;
    case 3: multiply_3(block); break;
#if TILE_VECTORS == 4
    case 4: multiply_4(block); break;
#endif
    }
}

/* Spreads the fetching over so many products of that size, in each of whose tiles it has `turns`.
 */
CIRCLET_INLINE void pace_tiles(lookahead *ahead, int32_t products, int32_t rows, int32_t columns,
                               int32_t panel_width, int32_t turns) {
    if (!ahead->count) return;
    const int32_t down = divide_up(rows, TILE_HEIGHT(panel_width / LANES));
    pace_lookahead(ahead, products * down * divide_up(columns, panel_width), turns);
}
