/* The product with a b of a narrow type, which is widened to scratch one panel at a time. */
#include "narrow.h"
#include "product.h"

typedef struct {
    narrow_weight weight;
    narrow_stride step, column; /* the scales move along at most one of the two */
    ptrdiff_t offset;
    ptrdiff_t held; /* the first value of the panel that the scratch holds, or -1 */
} narrow_matrix;

#if LANES == 1
/* The tiles take any strides, and are fastest if each column is contiguous. */
static void widen_panel(product_block *block, const narrow_matrix *b, ptrdiff_t first,
                        const int32_t *runs, float *scratch) {
    block->b_step = 1;
    block->b_column_stride = block->runs * block->steps;
    for (int32_t run = 0; run < block->runs; run++) {
        block->b_runs[run] = run * block->steps;
        for (int32_t c = 0; c < block->columns; c++) {
            widen_line(scratch + c * block->b_column_stride + block->b_runs[run], &b->weight,
                       first + runs[run] + c * b->column.value, &b->step, block->steps);
        }
    }
}
#elif defined(HELIUM)
#include "narrow_product_helium.h"
#else
#include "narrow_product_vectors.h"
#endif

static void narrow_panel(product_block *block, const circlet_product *p, void *source,
                         ptrdiff_t first, const int32_t *runs, float *scratch) {
    narrow_matrix *b = (narrow_matrix *)source;
    (void)p;
    first += b->offset;
    block->b = scratch;
    /* Units that differ only in their rows may want the same panel, one after another. */
    if (block->runs && b->held == first + runs[0]) return;
    b->held = block->runs ? first + runs[0] : -1;
    widen_panel(block, b, first, runs, scratch);
}

CIRCLET_KERNEL(narrow_product) {
    const circlet_narrow_product *p = (const circlet_narrow_product *)params;
    void *plain[CIRCLET_MAX_OPERANDS];
    narrow_matrix b;
    b.weight =
        narrow_weight_of(&p->form, operands[CIRCLET_NARROW_B], operands[CIRCLET_NARROW_SCALES]);
    b.step.value = p->product.depth[2].b;
    b.step.scale = p->product.depth[2].c;
    b.column.value = p->product.b_column_stride;
    b.column.scale = p->column_scale_stride;
    b.offset = p->offset;
    b.held = -1;
    memcpy(plain, operands, sizeof plain);
    plain[CIRCLET_B] = &b;
    plain[CIRCLET_ACCUMULATE] = NULL;
    multiply_units(&p->product, plain, narrow_panel, begin, end, scratch);
}
