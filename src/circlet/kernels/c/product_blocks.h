/* The loops of the product for cores without caches, whose stack has room for one block. */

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
