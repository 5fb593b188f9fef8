/* Strided copies and fills: transposes, slices, pads, concatenations and broadcasts. */
#include "loops.h"

CIRCLET_INLINE void fill_row(float *to, vec value, int32_t size) {
    for (int32_t i = 0; i < size; i += LANES) v_store_n(to + i, value, min_int(LANES, size - i));
}

CIRCLET_INLINE void copy_row(float *to, const float *from, circlet_axis column) {
    if (column.c == 1 && column.a == 1) {
        for (int32_t i = 0; i < column.size; i += LANES) {
            int count = min_int(LANES, column.size - i);
            v_store_n(to + i, v_load_n(from + i, count), count);
        }
    } else if (column.c == 1 && column.a == 0) {
        fill_row(to, v_splat(*from), column.size);
    } else {
        const ptrdiff_t read = column.a, written = column.c;
        UNROLL for (ptrdiff_t i = 0; i < column.size; i++)
            to[i * written] = from[i * read];
    }
}

/* The rank is at least 2. */
CIRCLET_KERNEL(copy) {
    const circlet_copy *p = (const circlet_copy *)params;
    const circlet_axis row = p->axis[p->rank - 2], column = p->axis[p->rank - 1];
    const int32_t bands = divide_up(row.size, p->band);
    const int transposes = LANES > 1 && row.a == 1 && column.a > 1 && column.c == 1;
    /* A register square of so few columns would be mostly empty. */
    const int by_column = transposes && 4 * column.size <= LANES;
    cursor plane = cursor_at(p->axis, p->rank - 2, begin / bands);
    int32_t band = begin % bands;
    float fill;
    const float *source =
        operands[CIRCLET_UNARY_X] ? (const float *)operands[CIRCLET_UNARY_X] : &fill;
    (void)scratch;
    memcpy(&fill, &p->fill, sizeof fill);
    for (int32_t unit = begin; unit < end; unit++) {
        int32_t first = band * p->band, rows = min_int(p->band, row.size - first);
        const float *from = source + plane.a + first * row.a;
        float *to = (float *)operands[CIRCLET_UNARY_OUT] + plane.c + first * row.c;
        if (by_column) {
            const circlet_axis down = {rows, row.a, 0, row.c};
            for (int32_t i = 0; i < column.size; i++) copy_row(to + i, from + i * column.a, down);
        } else if (transposes) {
            transpose_matrix(to, row.c, from, column.a, rows, column.size, 0);
        } else {
            for (int32_t i = 0; i < rows; i++) copy_row(to + i * row.c, from + i * row.a, column);
        }
        if (++band == bands) {
            band = 0;
            cursor_advance(&plane, p->axis, p->rank - 2);
        }
    }
}
