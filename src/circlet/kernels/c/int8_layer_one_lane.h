/* Patches times filters without vectors. Two of each are all that a small core's registers hold. */

/* `sums` come in with their starting values, by filter and then by patch. */
CIRCLET_OUTLINE void dot_two_by_two(int32_t *sums, const int16_t *const *patches,
                                    const int8_t *first, const int8_t *second, int32_t depth) {
    const int16_t *upper = patches[0], *lower = patches[1];
    int32_t a = sums[0], b = sums[1], c = sums[2], d = sums[3];
    UNROLL for (int32_t k = 0; k < depth; k++) {
        a = i_dot(a, upper[k], first[k]);
        b = i_dot(b, lower[k], first[k]);
        c = i_dot(c, upper[k], second[k]);
        d = i_dot(d, lower[k], second[k]);
    }
    sums[0] = a;
    sums[1] = b;
    sums[2] = c;
    sums[3] = d;
}

/* A surplus patch or filter repeats the last. */
static void multiply_stored(const circlet_int8_layer *p, void *const *operands,
                            const int16_t *patches, int32_t first_row, int32_t rows, span columns) {
    const int32_t *bias = (const int32_t *)operands[CIRCLET_LAYER_BIAS];
    const int32_t *table = (const int32_t *)operands[CIRCLET_LAYER_FACTORS];
    const int32_t depth = p->depth, width = p->columns, is_exact = p->scales_exactly;
    const circlet_int8_output grid = p->output;
    for (int32_t row = 0; row < rows; row += 2) {
        const int has_two = row + 1 < rows;
        const int16_t *pair[2] = {patches + row * p->patch_stride,
                                  patches + (row + has_two) * p->patch_stride};
        const int32_t shares[2] = {p->filter_zero_point ? zero_point_share(p, pair[0]) : 0,
                                   p->filter_zero_point ? zero_point_share(p, pair[1]) : 0};
        int8_t *upper =
            (int8_t *)operands[CIRCLET_LAYER_OUT] + (ptrdiff_t)(first_row + row) * width;
        int8_t *lower = upper + has_two * width;
        for (int32_t column = columns.first; column < columns.end;) {
            const int8_t *filter =
                (const int8_t *)operands[CIRCLET_LAYER_FILTERS] + (ptrdiff_t)column * depth;
            const int count = min_int(2, columns.end - column);
            int32_t sums[4] = {shares[0], shares[1], shares[0], shares[1]};
            dot_two_by_two(sums, pair, filter, filter + (count - 1) * depth, depth);
            for (const int32_t *sum = sums; sum < sums + 2 * count; sum += 2, column++) {
                const int32_t start = bias ? bias[column] : 0;
                int32_t above = i_add(sum[0], start), below = i_add(sum[1], start);
                if (p->gives_sums) {
                    int32_t *out = (int32_t *)operands[CIRCLET_LAYER_OUT] + column;
                    out[(ptrdiff_t)(first_row + row) * width] = above;
                    out[(ptrdiff_t)(first_row + row + has_two) * width] = below;
                    continue;
                }
                if (is_exact) {
                    above = rescale_exactly(above, table + 2 * column, 1);
                    below = has_two ? rescale_exactly(below, table + 2 * column, 1) : above;
                } else {
                    const factor f = load_factor(table, width, column, 1);
                    above = steps_of(above, &f, &grid);
                    below = steps_of(below, &f, &grid);
                }
                store_result(upper + column, above, &grid, 1);
                store_result(lower + column, below, &grid, 1);
            }
        }
    }
}
