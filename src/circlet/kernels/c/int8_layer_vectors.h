/* Patches times filters, with vectors, as the filters lie in the file. */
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
