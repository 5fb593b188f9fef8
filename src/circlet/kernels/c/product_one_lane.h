/* The tiles of the product without vectors: 16 sums, which suits the 32 registers of a small FPU.
 */
#define TILE_SIDE 4

CIRCLET_INLINE void add_products(float sum[][TILE_SIDE], const float *const *a_rows,
                                 const float *const *b_columns, ptrdiff_t a_step, ptrdiff_t b_step,
                                 int32_t steps, const int rows) {
    const float *a[TILE_SIDE], *b[TILE_SIDE];
    UNROLL for (int i = 0; i < TILE_SIDE; i++) {
        a[i] = a_rows[i < rows ? i : 0];
        b[i] = b_columns[i];
    }
    do {
        float factors[TILE_SIDE];
        UNROLL for (int j = 0; j < TILE_SIDE; j++) {
            factors[j] = *b[j];
            b[j] += b_step;
        }
        UNROLL for (int i = 0; i < rows; i++) {
            const float value = *a[i];
            a[i] += a_step;
            UNROLL for (int j = 0; j < TILE_SIDE; j++)
                sum[i][j] = v_fma(value, factors[j], sum[i][j]);
        }
    } while (--steps);
}

CIRCLET_OUTLINE void finish_rows(const product_block *block, const float *sums, int32_t first,
                                 int rows) {
    const epilogue e = block->epilogue;
    for (int i = 0; i < rows; i++, sums += TILE_SIDE) {
        const ptrdiff_t at = block->out_offset + block->out_rows[first + i];
        if (block->columns == TILE_SIDE) {
            finish_four(&e, sums, at);
            continue;
        }
        for (int j = 0; j < block->columns; j++) finish(&e, sums[j], at + j, 1);
    }
}

/* Surplus rows and columns repeat the last one, which keeps branches out of the inner loop. */
CIRCLET_INLINE void multiply_tile(const product_block *block, int32_t first, int valid,
                                  const int rows) {
    float sum[TILE_SIDE][TILE_SIDE], results[TILE_SIDE * TILE_SIDE];
    ptrdiff_t columns[TILE_SIDE];
    UNROLL for (int j = 0; j < TILE_SIDE; j++) {
        const int column = min_int(j, block->columns - 1);
        const float bias = block->bias ? block->bias[column] : 0.0f;
        columns[j] = column * block->b_column_stride;
        UNROLL for (int i = 0; i < rows; i++)
            sum[i][j] = bias;
    }
    for (int32_t run = 0; run < block->runs; run++) {
        const float *a[TILE_SIDE], *b[TILE_SIDE];
        UNROLL for (int i = 0; i < rows; i++) {
            a[i] = block->a + (block->a_rows[first + min_int(i, valid - 1)] + block->a_runs[run]);
        }
        UNROLL for (int j = 0; j < TILE_SIDE; j++)
            b[j] = block->b + (block->b_runs[run] + columns[j]);
        /* A step of one comes free with the load. */
        if (block->a_step == 1 && block->b_step == 1) {
            add_products(sum, a, b, 1, 1, block->steps, rows);
        } else {
            add_products(sum, a, b, block->a_step, block->b_step, block->steps, rows);
        }
    }
    UNROLL for (int i = 0; i < rows; i++) {
        UNROLL for (int j = 0; j < TILE_SIDE; j++)
            results[i * TILE_SIDE + j] = sum[i][j];
    }
    finish_rows(block, results, first, valid);
}

CIRCLET_OUTLINE void multiply_block(const product_block *block) {
    int32_t row = 0;
    for (; block->rows - row > 2; row += TILE_SIDE) {
        multiply_tile(block, row, min_int(TILE_SIDE, block->rows - row), TILE_SIDE);
    }
    for (; row < block->rows; row++) multiply_tile(block, row, 1, 1);
}
