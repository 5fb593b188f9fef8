/* A product of few rows with a transposed b, as that of the transposes. Only the few rows are then
 * packed, and b is read as it lies. Here a is that matrix, and b the few rows. */
#include "../product.h"

/* The scratch has a unit's result, and then what its product needs. */
CIRCLET_KERNEL(turned_product) {
    const circlet_turned_product *p = (const circlet_turned_product *)params;
    const circlet_axis rows = p->product.row[2];
    const int32_t most = p->product.block_rows, columns = p->product.columns;
    const float *bias = (const float *)operands[CIRCLET_BIAS];
    const epilogue e = epilogue_of(&p->epilogue, operands);
    circlet_product part = p->product;
    void *plain[CIRCLET_MAX_OPERANDS] = {NULL};
    plain[CIRCLET_B] = operands[CIRCLET_B];
    plain[CIRCLET_OUT] = scratch;
    for (int32_t first = begin * most; first < end * most; first += most) {
        const int32_t count = part.row[2].size = min_int(most, rows.size - first);
        plain[CIRCLET_A] = (float *)operands[CIRCLET_A] + (ptrdiff_t)first * rows.a;
        kernel_product(&part, plain, 0, 1, scratch + most * rows.c);
        for (int32_t row = 0; row < count; row += LANES) {
            const int height = min_int(LANES, count - row);
            const vec offset = bias ? v_load_n(bias + first + row, height) : v_zero();
            for (int32_t column = 0; column < columns; column += LANES) {
                const int width = min_int(LANES, columns - column);
                float square[LANES * LANES];
                transpose_matrix(square, LANES, scratch + row * rows.c + column, rows.c, width,
                                 height, 1);
                for (int i = 0; i < width; i++) {
                    const ptrdiff_t at = (ptrdiff_t)(column + i) * p->out_stride + first + row;
                    finish(&e, v_add(v_load(square + i * LANES), offset), at, height);
                }
            }
        }
    }
}
