/* The register tiles of the product. Accumulators, a row of b and a value of a must fit. */
#define TILE_VECTORS (VECTOR_REGISTERS == 32 ? 4 : 3)
#define TILE_ROWS 8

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

/* Asks for what the epilogue will touch, so that it arrives while the sums are formed. */
CIRCLET_OUTLINE void prefetch_tile(const product_block *block, int32_t first, int rows) {
    const epilogue *e = &block->epilogue;
    const float *other = e->gate ? e->gate : e->addend != e->out ? e->addend : NULL;
    for (int i = 0; i < rows; i++) {
        ptrdiff_t at = block->out_offset + block->out_rows[first + i];
        for (int32_t c = 0; c < block->columns; c += LINE_FLOATS) {
            PREFETCH(e->out + at + c);
            if (other) PREFETCH(other + at + c);
        }
    }
}

CIRCLET_INLINE void multiply_tile(const product_block *block, int32_t first, int valid,
                                  const int rows, const int vectors) {
    const ptrdiff_t a_step = block->a_step, b_step = block->b_step;
    const int tail = block->columns - (vectors - 1) * LANES;
    const float *a[TILE_ROWS];
    vec sum[TILE_ROWS][TILE_VECTORS];

    /* Surplus rows repeat the last one, which keeps branches out of the inner loop. */
    UNROLL for (int i = 0; i < rows; i++) {
        a[i] = block->a + block->a_rows[first + min_int(i, valid - 1)];
    }
    UNROLL for (int j = 0; j < vectors; j++) {
        int count = j == vectors - 1 ? tail : LANES;
        vec bias = block->bias ? v_load_n(block->bias + j * LANES, count) : v_zero();
        UNROLL for (int i = 0; i < rows; i++)
            sum[i][j] = bias;
    }
    for (int32_t run = 0; run < block->runs; run++) {
        ptrdiff_t at = block->a_runs[run];
        const float *b = block->b + block->b_runs[run];
        int32_t steps = block->steps;
        do {
            vec panel_row[TILE_VECTORS];
            UNROLL for (int j = 0; j < vectors; j++)
                panel_row[j] = v_load(b + j * LANES);
            UNROLL for (int i = 0; i < rows; i++) {
                vec scalar = v_splat(a[i][at]);
                UNROLL for (int j = 0; j < vectors; j++) {
                    sum[i][j] = v_fma(scalar, panel_row[j], sum[i][j]);
                }
            }
            at += a_step;
            b += b_step;
        } while (--steps);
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

CIRCLET_INLINE void multiply_rows(const product_block *block, const int height, const int vectors) {
    for (int32_t row = 0; row < block->rows;) {
        int32_t left = block->rows - row;
        int taken;
        if (block->streams) prefetch_tile(block, row, min_int(left, height));
        /* Two tiles of four hide latency better than a full one and a sliver. */
        if (height > 4 && left > 4 && !(left > height && left <= 8)) {
            taken = min_int(left, height);
            multiply_tile(block, row, taken, height, vectors);
        } else if (height >= 4 && left > 2) {
            taken = min_int(left, 4);
            multiply_tile(block, row, taken, 4, vectors);
        } else if (left > 1) {
            taken = 2;
            multiply_tile(block, row, taken, 2, vectors);
        } else {
            taken = 1;
            multiply_tile(block, row, taken, 1, vectors);
        }
        row += taken;
    }
}

#define TILE_HEIGHT(vectors) min_int(TILE_ROWS, (VECTOR_REGISTERS - 1 - vectors) / vectors)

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
