/* Patches times filters, with vectors: as the filters lie in the file, or packed in panels. */
#define DOT_COLUMNS 4

/* What one vector of columns does to its sums. */
typedef struct {
    ivec bias;
    factor factor;
    const int32_t *exact;
    void *out;
    ptrdiff_t first;
    int count;
} column_ending;

CIRCLET_INLINE column_ending ending_at(const circlet_int8_layer *p, void *const *operands,
                                       int32_t first_row, int32_t column, int count) {
    const int32_t *bias = (const int32_t *)operands[CIRCLET_LAYER_BIAS];
    const int32_t *table = (const int32_t *)operands[CIRCLET_LAYER_FACTORS];
    column_ending e;
    e.bias = bias ? i_load(bias + column, count) : i_splat(0);
    e.exact = p->scales_exactly ? table + 2 * column : NULL;
    e.factor = e.exact || p->gives_sums ? factor_of(i_splat(0), i_splat(0))
                                        : load_factor(table, p->columns, column, count);
    e.out = operands[CIRCLET_LAYER_OUT];
    e.first = (ptrdiff_t)first_row * p->columns + column;
    e.count = count;
    return e;
}

CIRCLET_INLINE void end_row(const column_ending *e, const circlet_int8_layer *p, int32_t row,
                            ivec sums) {
    const ptrdiff_t at = e->first + row * p->columns;
    if (p->gives_sums) {
        int32_t lanes[LANES];
        i_store(lanes, sums);
        memcpy((int32_t *)e->out + at, lanes, e->count * sizeof *lanes);
        return;
    }
    sums = i_add(sums, e->bias);
    sums = e->exact ? rescale_exactly(sums, e->exact, e->count)
                    : steps_of(sums, &e->factor, &p->output);
    store_result((int8_t *)e->out + at, sums, &p->output, e->count);
}

/* Two patches times a few filters, as they lie in the file. Surplus ones repeat the last. */
CIRCLET_INLINE void dot_tile(int32_t totals[2][LANES], int at, const int16_t *upper,
                             const int16_t *lower, const int8_t *filters, int32_t depth, int valid,
                             const int rows) {
    const int8_t *filter[DOT_COLUMNS];
    ivec sum[2][DOT_COLUMNS];
    UNROLL for (int j = 0; j < DOT_COLUMNS; j++) {
        filter[j] = filters + (ptrdiff_t)min_int(j, valid - 1) * depth;
        sum[0][j] = sum[1][j] = i_splat(0);
    }
    for (int32_t k = 0; k < depth; k += HALVES) {
        const ivec first = i_load_halves(upper + k), second = i_load_halves(lower + k);
        UNROLL for (int j = 0; j < DOT_COLUMNS; j++) {
            const ivec weights = i_widen_bytes(filter[j] + k, min_int(HALVES, depth - k));
            sum[0][j] = i_dot(sum[0][j], first, weights);
            if (rows == 2) sum[1][j] = i_dot(sum[1][j], second, weights);
        }
    }
    UNROLL for (int j = 0; j < DOT_COLUMNS; j++) {
        totals[0][at + j] = i_sum_lanes(sum[0][j]);
        totals[1][at + j] = i_sum_lanes(sum[1][j]);
    }
}

static void multiply_stored(const circlet_int8_layer *p, void *const *operands,
                            const int16_t *patches, int32_t first_row, int32_t rows, span columns) {
    for (int32_t row = 0; row < rows; row += 2) {
        const int pair = min_int(2, rows - row);
        const int16_t *upper = patches + row * p->patch_stride;
        const int16_t *lower = upper + (pair - 1) * p->patch_stride;
        const int32_t shares[2] = {p->filter_zero_point ? zero_point_share(p, upper) : 0,
                                   p->filter_zero_point ? zero_point_share(p, lower) : 0};
        for (int32_t column = columns.first; column < columns.end; column += LANES) {
            const int width = min_int(LANES, columns.end - column);
            const int8_t *filters = (const int8_t *)operands[CIRCLET_LAYER_FILTERS];
            int32_t totals[2][LANES];
            for (int j = 0; j < width; j += DOT_COLUMNS) {
                const int8_t *some = filters + (ptrdiff_t)(column + j) * p->depth;
                if (pair == 1) {
                    dot_tile(totals, j, upper, lower, some, p->depth, width - j, 1);
                } else {
                    dot_tile(totals, j, upper, lower, some, p->depth, width - j, 2);
                }
            }
            for (int j = 0; j < width; j += LANES) {
                const int count = min_int(LANES, width - j);
                const column_ending e = ending_at(p, operands, first_row, column + j, count);
                for (int i = 0; i < pair; i++) {
                    end_row(&e, p, row + i,
                            i_add(i_load(totals[i] + j, count), i_splat(shares[i])));
                }
            }
        }
    }
}

/* The filters are [panel, depth / 2, CIRCLET_INT8_VECTORS * LANES] pairs of int16. */
CIRCLET_INLINE void multiply_panel(const circlet_int8_layer *p, void *const *operands,
                                   const int16_t *patches, int32_t first_row, int32_t rows,
                                   int32_t column, const int vectors) {
    const int32_t pairs = divide_up(p->depth, 2), stride = p->patch_stride;
    const int32_t width = min_int(CIRCLET_INT8_VECTORS, divide_up(p->columns, LANES)) * LANES;
    const int32_t *panel =
        (const int32_t *)operands[CIRCLET_LAYER_FILTERS] + (ptrdiff_t)column * pairs;
    column_ending endings[CIRCLET_INT8_VECTORS];
    UNROLL for (int j = 0; j < vectors; j++) {
        const int32_t at = column + j * LANES;
        endings[j] = ending_at(p, operands, first_row, at, min_int(LANES, p->columns - at));
    }
    for (int32_t row = 0; row < rows; row += CIRCLET_INT8_ROWS) {
        ivec sum[CIRCLET_INT8_ROWS][CIRCLET_INT8_VECTORS] = {{{0}}};
        const int16_t *patch = patches + row * stride;
        for (const int32_t *b = panel; b < panel + pairs * width; b += width, patch += 2) {
            UNROLL for (int i = 0; i < CIRCLET_INT8_ROWS; i++) {
                int32_t both;
                memcpy(&both, patch + i * stride, sizeof both);
                UNROLL for (int j = 0; j < vectors; j++)
                    sum[i][j] = i_dot(sum[i][j], i_splat(both), i_load(b + j * LANES, LANES));
            }
        }
        UNROLL for (int i = 0; i < CIRCLET_INT8_ROWS; i++) {
            if (row + i >= rows) break;
            UNROLL for (int j = 0; j < vectors; j++)
                end_row(&endings[j], p, row + i, sum[i][j]);
        }
    }
}

static void multiply_packed(const circlet_int8_layer *layer, void *const *operands,
                            const int16_t *patches, int32_t first_row, int32_t rows) {
    const circlet_int8_layer p = *layer; /* or each byte stored would force it to be read again */
    for (int32_t column = 0; column < p.columns; column += CIRCLET_INT8_VECTORS * LANES) {
        if (p.columns - column > LANES) {
            multiply_panel(&p, operands, patches, first_row, rows, column, 2);
        } else {
            multiply_panel(&p, operands, patches, first_row, rows, column, 1);
        }
    }
}
