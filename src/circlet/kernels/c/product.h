/* The blocks of the strided matrix product, whatever its panels of b come from. */
#ifndef CIRCLET_PRODUCT_H
#define CIRCLET_PRODUCT_H

#include "epilogue.h"
#include "loops.h"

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
    int32_t rows, columns, runs, steps, streams;
    ptrdiff_t a_step, b_step, b_column_stride, out_offset;
    epilogue epilogue;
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

CIRCLET_INLINE void multiply_unit(product_block *block, const circlet_product *p,
                                  void *const *operands, panel_source *select_panel, int32_t batch,
                                  int32_t first_panel, float *scratch) {
    const cursor origin = cursor_at(p->batch, CIRCLET_PRODUCT_AXES, batch);
    void *b = operands[CIRCLET_B];
    const float *bias = (const float *)operands[CIRCLET_BIAS];
    const epilogue whole = epilogue_of(&p->epilogue, operands);
    const int32_t runs = count_iterations(p->depth, 2), steps = p->depth[2].size;
    const int32_t end_panel =
        min_int(first_panel + p->block_panels, divide_up(p->columns, p->panel_width));
    cursor next_run = cursor_at(p->depth, 2, 0);
    int32_t run = 0, b_runs[BLOCK_RUNS];

    block->a_step = p->depth[2].a;
    do { /* at least once: an empty sum still writes the output */
        block->runs = min_int(p->block_runs, runs - run);
        for (int32_t i = 0; i < block->runs; i++, cursor_advance(&next_run, p->depth, 2)) {
            block->a_runs[i] = next_run.a;
            b_runs[i] = next_run.b;
        }
        for (int32_t step = 0; step < steps; step += p->block_steps) {
            int is_first = run == 0 && step == 0;
            int is_last = run + block->runs == runs && step + p->block_steps >= steps;
            block->steps = min_int(p->block_steps, steps - step);
            block->a = (const float *)operands[CIRCLET_A] + origin.a + step * block->a_step;
            block->epilogue = epilogue_for_depth(whole, is_first, is_last);
            for (int32_t panel = first_panel; panel < end_panel; panel++) {
                int32_t column = panel * p->panel_width;
                block->columns = min_int(p->panel_width, p->columns - column);
                block->out_offset = origin.c + column;
                block->bias =
                    bias && is_first ? bias + batch * p->bias_batch_stride + column : NULL;
                select_panel(block, p, b,
                             origin.b + panel * p->b_panel_stride + step * p->depth[2].b, b_runs,
                             scratch);
                multiply_block(block);
            }
        }
        run += block->runs;
    } while (run < runs);
}

/* Each kernel gets a copy, so that it links only its own source of panels. */
CIRCLET_INLINE void multiply_units(const circlet_product *p, void *const *operands,
                                   panel_source *select_panel, int32_t begin, int32_t end,
                                   float *scratch) {
    const int32_t rows = count_iterations(p->row, CIRCLET_PRODUCT_AXES);
    const int32_t row_blocks = divide_up(rows, p->block_rows);
    const int32_t column_blocks = divide_up(p->columns, p->panel_width * p->block_panels);
    const int32_t others = count_iterations(p->batch, CIRCLET_PRODUCT_AXES) * column_blocks;
    product_block block;
    block.streams = p->streams;
    block.rows = 0;
    for (int32_t unit = begin, located = -1; unit < end; unit++) {
        const int32_t row_block = p->rows_lead ? unit / others : unit % row_blocks;
        const int32_t other = p->rows_lead ? unit % others : unit / row_blocks;
        if (row_block != located) {
            block.rows = min_int(p->block_rows, rows - row_block * p->block_rows);
            locate_rows(&block, p, row_block * p->block_rows);
            located = row_block;
        }
        multiply_unit(&block, p, operands, select_panel, other / column_blocks,
                      other % column_blocks * p->block_panels, scratch);
    }
}

#endif
