/* The blocks of the strided matrix product, whatever its panels of b come from. */
#ifndef CIRCLET_PRODUCT_H
#define CIRCLET_PRODUCT_H

#include "epilogue.h"
#include "loops.h"

#ifdef APPLICATION_CORE
#include "lookahead.h"
#endif

/* As in isa/sets.json. A block lies on the stack, of which a microcontroller has little. */
#define BLOCK_ROWS (LANES == 1 ? 16 : CIRCLET_MAX_BLOCK_ROWS)
#define BLOCK_RUNS (LANES == 1 || VECTOR_REGISTERS == 8 ? 8 : CIRCLET_MAX_BLOCK_RUNS)

/* One block of rows times one panel of columns, over one block of the depth. */
typedef struct {
    const float *a, *b, *bias;
#ifdef HELIUM
    const circlet_axis *row_axes;
    cursor first_line;
    int32_t first_index;
#else
    int32_t a_rows[BLOCK_ROWS], out_rows[BLOCK_ROWS];
#endif
    int32_t a_runs[BLOCK_RUNS], b_runs[BLOCK_RUNS];
    int32_t rows, columns, runs, steps;
    ptrdiff_t a_step, b_step, b_column_stride, out_offset;
    epilogue epilogue;
#ifdef APPLICATION_CORE
    lookahead *ahead;
    int has_adjacent_rows; /* of a */
    int32_t first_row;     /* of those that the tables list, or -1 */
#endif
} product_block;

#if LANES == 1
#include "product_one_lane.h"
#elif defined(HELIUM)
#include "product_helium.h"
#else
#include "product_vectors.h"
#endif

/* Points the block at the panel of b whose runs start at `first` + runs[i], counted in values. */
typedef void panel_source(product_block *block, const circlet_product *p, void *b, ptrdiff_t first,
                          const int32_t *runs, float *scratch);

#ifndef HELIUM
static void locate_rows(product_block *block, const circlet_product *p, int32_t first) {
    const circlet_axis inner = p->row[2];
    cursor line = cursor_at(p->row, 2, first / inner.size);
    int32_t index = first % inner.size;
    for (int32_t row = 0; row < block->rows; index = 0, cursor_advance(&line, p->row, 2)) {
        int32_t count = min_int(inner.size - index, block->rows - row);
        for (int32_t i = 0; i < count; i++) {
            block->a_rows[row + i] = line.a + (index + i) * inner.a;
            block->out_rows[row + i] = line.c + (index + i) * inner.c;
        }
        row += count;
    }
}
#endif

/* Partial sums wait in the output: only the first block adds operands, only the last clamps. */
static epilogue epilogue_for_depth(epilogue whole, int is_first, int is_last) {
    if (!is_first) whole.addend = whole.out;
    if (!is_last) {
        whole.gate = NULL;
        whole.clamps = 0;
    }
    return whole;
}

#ifdef APPLICATION_CORE
#include "product_passes.h"
#else
#include "product_blocks.h"
#endif

#endif
