/* The loops of the product for cores with caches.
 *
 * A pass takes a unit through one block of the depth. Its panels of b stay in the second cache, and
 * the unit's rows go by them in blocks. Where the operands come from beyond that cache, blocks are
 * strips of a few tiles. While one is multiplied, the next one's rows are fetched, and a share of
 * the next pass's panels. */
#define STRIP_ROWS 48 /* as in ops/product_blocking.py */

#define HAS_OPERAND(mask, operand) ((mask) >> (operand) & 1)

typedef struct {
    int32_t unit, run, step; /* where it begins */
    int32_t runs, steps, first_row, end_row, first_column, columns, batch;
    int is_last;
    cursor origin;
    ptrdiff_t b;
    int32_t a_runs[BLOCK_RUNS], b_runs[BLOCK_RUNS];
} product_pass;

typedef struct {
    const circlet_product *p;
    void *const *operands;
    epilogue epilogue;
    int32_t rows, runs, row_blocks, column_blocks, others;
    int32_t strip;      /* the most rows in a block */
    int32_t panel_size; /* in the scratch; 0 if each panel takes the place of the last */
} product_job;

static void locate_unit(product_pass *pass, const product_job *job, int32_t unit) {
    const circlet_product *p = job->p;
    const int32_t row_block = p->rows_lead ? unit / job->others : unit % job->row_blocks;
    const int32_t other = p->rows_lead ? unit % job->others : unit / job->row_blocks;
    const int32_t width = p->block_panels * p->panel_width;
    pass->unit = unit;
    pass->run = pass->step = 0;
    pass->batch = other / job->column_blocks;
    pass->origin = cursor_at(p->batch, CIRCLET_PRODUCT_AXES, pass->batch);
    pass->first_row = row_block * p->block_rows;
    pass->end_row = min_int(pass->first_row + p->block_rows, job->rows);
    pass->first_column = other % job->column_blocks * width;
    pass->columns = min_int(width, p->columns - pass->first_column);
}

static void locate_depth(product_pass *pass, const product_job *job) {
    const circlet_product *p = job->p;
    const circlet_axis inner = p->depth[2];
    cursor at = cursor_at(p->depth, 2, pass->run);
    pass->runs = min_int(p->block_runs, job->runs - pass->run);
    pass->steps = min_int(p->block_steps, inner.size - pass->step);
    pass->is_last = pass->run + pass->runs == job->runs && pass->step + pass->steps == inner.size;
    pass->b = pass->origin.b + (ptrdiff_t)pass->step * inner.b +
              (ptrdiff_t)(pass->first_column / p->panel_width) * p->b_panel_stride;
    for (int32_t i = 0; i < pass->runs; i++, cursor_advance(&at, p->depth, 2)) {
        pass->a_runs[i] = at.a + pass->step * inner.a;
        pass->b_runs[i] = at.b;
    }
}

/* Returns 0 if no pass follows before the unit `end`. */
static int find_next_pass(product_pass *next, const product_pass *pass, const product_job *job,
                          int32_t end) {
    if (pass->is_last) {
        if (pass->unit + 1 >= end) return 0;
        locate_unit(next, job, pass->unit + 1);
    } else {
        const int ends_runs = pass->step + pass->steps == job->p->depth[2].size;
        memcpy(next, pass, offsetof(product_pass, a_runs));
        next->run += ends_runs ? pass->runs : 0;
        next->step = ends_runs ? 0 : pass->step + pass->steps;
    }
    locate_depth(next, job);
    return 1;
}

static int reads_same_panels(const product_pass *one, const product_pass *other) {
    return one->b == other->b && one->run == other->run && one->step == other->step &&
           one->first_column == other->first_column;
}

static void locate_block(product_block *block, const product_job *job, const product_pass *pass,
                         int32_t row) {
    const int32_t left = pass->end_row - row;
    /* Two short strips have better tiles than a full one and a sliver. */
    const int is_nearly_last = left > job->strip && left < job->strip + TILE_ROWS;
    const int32_t rows = is_nearly_last ? job->strip / 2 : min_int(left, job->strip);
    if (block->first_row == row && block->rows == rows) return;
    block->first_row = row;
    block->rows = rows;
    locate_rows(block, job->p, row);
}

/* The parts of a and of the output that a block has, and of what its epilogue reads. */
static void want_block(lookahead *ahead, const product_job *job, const product_pass *pass,
                       const product_block *block) {
    const circlet_product *p = job->p;
    const float *a = (const float *)job->operands[CIRCLET_A] + pass->origin.a;
    for (int32_t run = 0; HAS_OPERAND(p->streams, CIRCLET_A) && run < pass->runs; run++) {
        const float *first = a + pass->a_runs[run];
        /* A window's neighbouring taps read the same pixels. */
        if (run && p->depth[2].a == 1 && pass->a_runs[run] - pass->a_runs[run - 1] == p->row[2].a)
            continue;
        if (p->depth[2].a == 1) {
            want_listed_rows(ahead, first, block->a_rows, block->rows, pass->steps);
        } else {
            const strided_rows steps = {pass->steps, block->rows, p->depth[2].a};
            want_rows(ahead, first + block->a_rows[0], steps);
        }
    }
    if (!HAS_OPERAND(p->streams, CIRCLET_OUT)) return;
    const epilogue e = epilogue_for_depth(job->epilogue, !pass->run && !pass->step, pass->is_last);
    const float *alike[] = {e.out, e.addend, e.gate};
    for (int i = 0; i < 3; i++) {
        if (!alike[i] || (i && alike[i] == e.out)) continue;
        want_listed_rows(ahead, alike[i] + pass->origin.c + pass->first_column, block->out_rows,
                         block->rows, pass->columns);
    }
}

/* One run of a pass's panels, whichever way they lie. */
static strided_rows panel_rows(const circlet_product *p, const product_pass *pass) {
    const int32_t panels = divide_up(pass->columns, p->panel_width), step = p->depth[2].b;
    const strided_rows by_step = {pass->steps, pass->columns, step};
    const strided_rows by_column = {pass->columns, pass->steps, p->b_column_stride};
    const strided_rows by_panel = {panels, pass->steps * step, p->b_panel_stride};
    if (p->b_column_stride != 1) return joined_rows(by_column);
    return joined_rows(p->b_panel_stride == p->panel_width ? by_step : by_panel);
}

/* The pieces of a pass's panels from `done` to `until`, which are shares of `whole`. */
static void want_panels(lookahead *ahead, const product_job *job, const product_pass *pass,
                        int32_t done, int32_t until, int32_t whole) {
    const float *b = (const float *)job->operands[CIRCLET_B] + pass->b;
    const strided_rows r = panel_rows(job->p, pass);
    const int64_t total = (int64_t)pass->runs * r.rows * r.length;
    const int64_t first = total * done / whole;
    int32_t left = (int32_t)(total * until / whole - first), offset = (int32_t)(first % r.length);
    int32_t row = (int32_t)(first / r.length % r.rows), run = (int32_t)(first / r.length / r.rows);
    while (left) {
        const int32_t length = min_int(r.length - offset, left);
        want_range(ahead, b + pass->b_runs[run] + row * r.stride + offset, length);
        left -= length;
        offset = 0;
        row = row + 1 < r.rows ? row + 1 : 0;
        run += row == 0;
    }
}

/* For an a whose rows are neighbours, and whose steps lie far apart: to [group, depth, row]. */
static void pack_rows(product_block *block, float *scratch) {
    const int32_t group_size = block->runs * block->steps * A_GROUP;
    const int32_t whole = block->rows / A_GROUP, rest = block->rows % A_GROUP;
    for (int32_t run = 0; run < block->runs; run++) {
        const float *from = block->a + block->a_rows[0] + block->a_runs[run];
        float *to = scratch + run * block->steps * A_GROUP;
        block->a_runs[run] = run * block->steps * A_GROUP;
        for (int32_t step = block->steps; step; step--, from += block->a_step, to += A_GROUP) {
            for (int32_t group = 0; group < whole; group++) {
                memcpy(to + group * group_size, from + group * A_GROUP, A_GROUP * sizeof *to);
            }
            for (int32_t i = 0; i < rest; i++)
                to[whole * group_size + i] = from[whole * A_GROUP + i];
        }
    }
    for (int32_t row = 0; row < block->rows; row++) {
        block->a_rows[row] = row / A_GROUP * group_size + row % A_GROUP;
    }
    block->first_row = -1;
    block->has_adjacent_rows = 0;
    block->a = scratch;
    block->a_step = A_GROUP;
}

/* At the panel that an earlier block left in the scratch. */
static void point_at_packed(product_block *block, const float *scratch) {
    block->b = scratch;
    block->b_step = divide_up(block->columns, LANES) * LANES;
    for (int32_t run = 0; run < block->runs; run++) {
        block->b_runs[run] = run * block->steps * (int32_t)block->b_step;
    }
}

/* Where both operands are packed, their runs lie end to end. */
CIRCLET_INLINE int joins_runs(const circlet_product *p) {
    return HAS_OPERAND(p->packs, CIRCLET_A) && HAS_OPERAND(p->packs, CIRCLET_B);
}

CIRCLET_INLINE void multiply_joined(product_block *block, int is_one_run) {
    const int32_t runs = block->runs, steps = block->steps;
    block->runs = is_one_run ? 1 : runs;
    block->steps = is_one_run ? runs * steps : steps;
    multiply_block(block);
    block->runs = runs;
    block->steps = steps;
}

/* The scratch has a block's packed rows, and then a pass's packed panels. */
static void multiply_panels(product_block *block, const product_job *job, const product_pass *pass,
                            panel_source *select_panel, int is_packed, float *scratch) {
    const circlet_product *p = job->p;
    const int is_first = !pass->run && !pass->step, packs = HAS_OPERAND(p->packs, CIRCLET_B);
    const float *bias = is_first ? (const float *)job->operands[CIRCLET_BIAS] : NULL;
    block->runs = pass->runs;
    block->steps = pass->steps;
    block->a = (const float *)job->operands[CIRCLET_A] + pass->origin.a;
    block->a_step = p->depth[2].a;
    block->has_adjacent_rows = p->row[2].a == 1 && p->row[2].size == job->rows;
    block->epilogue = epilogue_for_depth(job->epilogue, is_first, pass->is_last);
    for (int32_t run = 0; run < pass->runs; run++) block->a_runs[run] = pass->a_runs[run];
    if (HAS_OPERAND(p->packs, CIRCLET_A)) {
        pack_rows(block, scratch);
        scratch += STRIP_ROWS * p->block_runs * p->block_steps;
    }
    for (int32_t panel = 0, done = 0; done < pass->columns; panel++, done += p->panel_width) {
        const int32_t column = pass->first_column + done;
        float *room = packs ? scratch + panel * job->panel_size : NULL;
        block->columns = min_int(p->panel_width, pass->columns - done);
        block->out_offset = pass->origin.c + column;
        block->bias = bias ? bias + pass->batch * p->bias_batch_stride + column : NULL;
        if (packs && is_packed) {
            point_at_packed(block, room);
        } else {
            select_panel(block, p, job->operands[CIRCLET_B],
                         pass->b + (ptrdiff_t)panel * p->b_panel_stride, pass->b_runs, room);
        }
        multiply_joined(block, joins_runs(p));
    }
}

static int32_t count_turns(const circlet_product *p, const product_pass *pass) {
    if (joins_runs(p)) return pass->runs * pass->steps / TURN_STEPS;
    return pass->runs * (pass->steps / TURN_STEPS);
}

static void multiply_units(const circlet_product *p, void *const *operands,
                           panel_source *select_panel, int32_t begin, int32_t end, float *scratch) {
    product_job job;
    product_pass passes[2], *pass = &passes[0], *next = &passes[1];
    product_block blocks[2];
    lookahead ahead;
    int is_packed = 0, now = 0;
    if (begin >= end) return;
    job.p = p;
    job.operands = operands;
    job.epilogue = epilogue_of(&p->epilogue, operands);
    job.rows = count_iterations(p->row, CIRCLET_PRODUCT_AXES);
    job.runs = count_iterations(p->depth, 2);
    job.row_blocks = divide_up(job.rows, p->block_rows);
    job.column_blocks = divide_up(p->columns, p->panel_width * p->block_panels);
    job.others = count_iterations(p->batch, CIRCLET_PRODUCT_AXES) * job.column_blocks;
    job.strip = p->streams || HAS_OPERAND(p->packs, CIRCLET_A) ? STRIP_ROWS : BLOCK_ROWS;
    job.panel_size =
        p->block_rows > job.strip ? p->block_runs * p->block_steps * p->panel_width : 0;
    /* The unit after the last is most likely this thread's next. */
    const int32_t horizon = p->streams ? min_int(end + 1, job.others * job.row_blocks) : end;

    blocks[0].ahead = blocks[1].ahead = &ahead;
    blocks[0].rows = blocks[1].rows = 0;
    blocks[0].first_row = blocks[1].first_row = -1;
    locate_unit(pass, &job, begin);
    locate_depth(pass, &job);
    locate_block(&blocks[now], &job, pass, pass->first_row);
    for (;;) {
        const int has_next = find_next_pass(next, pass, &job, horizon);
        const int keeps_panels = has_next && reads_same_panels(pass, next);
        const int fetches_panels = has_next && !keeps_panels && HAS_OPERAND(p->streams, CIRCLET_B);
        for (int32_t row = pass->first_row; row < pass->end_row; now = !now, is_packed = 1) {
            product_block *block = &blocks[now], *following = &blocks[!now];
            const int32_t done = row - pass->first_row;
            row += block->rows;
            start_lookahead(&ahead);
            if (row < pass->end_row || has_next) {
                const product_pass *its = row < pass->end_row ? pass : next;
                locate_block(following, &job, its, its == pass ? row : its->first_row);
                if (p->streams) want_block(&ahead, &job, its, following);
            }
            if (fetches_panels) {
                want_panels(&ahead, &job, next, done, done + block->rows,
                            pass->end_row - pass->first_row);
            }
            pace_tiles(&ahead, 1, block->rows, pass->columns, p->panel_width, count_turns(p, pass));
            multiply_panels(block, &job, pass, select_panel, is_packed, scratch);
        }
        if (!has_next || next->unit >= end) return;
        is_packed = keeps_panels && (job.panel_size || pass->columns <= p->panel_width);
        next = pass;
        pass = &passes[pass == passes];
    }
}
