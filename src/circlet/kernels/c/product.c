/* The strided matrix product behind every convolution and dense layer, in all three directions. */
#include "product.h"

/* Copies from[step, column] to rows `width` apart, filled up with zeros to whole vectors. */
CIRCLET_OUTLINE void pack_run(float *to, int32_t width, const float *from, int32_t steps,
                              ptrdiff_t step_stride, int32_t columns, ptrdiff_t column_stride) {
#ifdef HELIUM
    gather_run(to, width, from, steps, step_stride, columns, column_stride);
#else
    if (column_stride == 1) {
        for (int32_t step = 0; step < steps; step++, to += width, from += step_stride) {
            for (int32_t c = 0; c < columns; c += LANES) {
                v_store(to + c, v_load_n(from + c, min_int(LANES, columns - c)));
            }
        }
    } else if (step_stride == 1) {
        transpose_matrix(to, width, from, column_stride, steps, columns, 1);
    } else {
        for (int32_t step = 0; step < steps; step++, to += width, from += step_stride) {
            for (int32_t c = 0; c < width; c++) to[c] = c < columns ? from[c * column_stride] : 0;
        }
    }
#endif
}

/* In place, or copied to scratch. */
static inline void float_panel(product_block *block, const circlet_product *p, void *b,
                               ptrdiff_t first, const int32_t *runs, float *scratch) {
    const float *panel = (const float *)b + first;
    const int32_t width = divide_up(block->columns, LANES) * LANES;
    const int packs = LANES > 1 && p->packs >> CIRCLET_B & 1;
    block->b = packs ? scratch : panel;
    block->b_step = packs ? width : p->depth[2].b;
    block->b_column_stride = packs ? 1 : p->b_column_stride;
    for (int32_t run = 0; run < block->runs; run++) {
        block->b_runs[run] = packs ? run * block->steps * width : runs[run];
        if (!packs) continue;
        pack_run(scratch + block->b_runs[run], width, panel + runs[run], block->steps,
                 p->depth[2].b, block->columns, p->b_column_stride);
    }
}

CIRCLET_KERNEL(product) {
    multiply_units((const circlet_product *)params, operands, float_panel, begin, end, scratch);
}

CIRCLET_KERNEL(pack) {
    const circlet_pack *p = (const circlet_pack *)params;
    const int32_t runs = count_iterations(p->depth, 2), steps = p->depth[2].size;
    (void)scratch;
    for (int32_t panel = begin; panel < end; panel++) {
        int32_t column = panel * p->panel_width;
        const float *from = (const float *)operands[CIRCLET_UNARY_X] + column * p->b_column_stride;
        float *to = (float *)operands[CIRCLET_UNARY_OUT] + column * runs * steps;
        cursor at = cursor_at(p->depth, 2, 0);
        for (int32_t run = 0; run < runs; run++, cursor_advance(&at, p->depth, 2)) {
            pack_run(to + run * steps * p->panel_width, p->panel_width, from + at.b, steps,
                     p->depth[2].b, min_int(p->panel_width, p->columns - column),
                     p->b_column_stride);
        }
    }
}
