/* The product on Helium. A block lists only a few of its rows at a time, since the stack is small.
 */
#include "helium/tiles.h"

typedef void tile_loop(tile_job *job);

/* The next `count` rows, from `index` along `line`. Returns the index after them. */
CIRCLET_INLINE int32_t list_rows(row_list *list, const circlet_axis *axes, cursor *line,
                                 int32_t index, int32_t count) {
    const circlet_axis inner = axes[2];
    const ivec lanes = {0, 1, 2, 3};
    for (int32_t row = 0; row < count;) {
        if (index == inner.size) {
            cursor_advance(line, axes, 2);
            index = 0;
        }
        const int32_t taken = min_int(inner.size - index, count - row);
        ivec a = (lanes + index) * inner.a + line->a, out = (lanes + index) * inner.c + line->c;
        for (int32_t i = row; i < row + taken; i += LANES) {
            vstrwq_s32(list->a + i, WORDS(a));
            vstrwq_s32(list->out + i, WORDS(out));
            a += LANES * inner.a;
            out += LANES * inner.c;
        }
        row += taken;
        index += taken;
    }
    list->a[count] = list->a[count + 1] = list->a[count - 1];
    list->out[count] = list->out[count + 1] = list->out[count - 1];
    return index;
}

/* For few rows, where b's columns are contiguous: packing would cost more than multiplying. */
CIRCLET_OUTLINE void multiply_by_dots(const product_block *block, const row_list *list,
                                      int32_t rows) {
    float parts[LANES * LANES];
    four_dots job;
    job.sums = parts;
    job.steps = block->steps;
    for (int32_t row = 0; row < rows; row++) {
        for (int32_t c = 0; c < block->columns; c += LANES) {
            const int count = min_int(LANES, block->columns - c);
            vec sum = block->bias ? v_load_part(block->bias + c, count) : v_zero();
            for (int32_t run = 0; run < block->runs; run++) {
                job.a = block->a + (list->a[row] + block->a_runs[run]);
                UNROLL for (int j = 0; j < LANES; j++) {
                    const int32_t column = c + min_int(j, count - 1);
                    job.b[j] = block->b + (block->b_runs[run] + column * block->b_column_stride);
                }
                dot_four_columns(&job);
                UNROLL for (int j = 0; j < LANES; j++)
                    sum = v_add(sum, v_load(parts + j * LANES));
            }
            finish(&block->epilogue, sum, block->out_offset + list->out[row] + c, count);
        }
    }
}

/* With part of a vector, or nothing to add up: the sums pass through memory, a tile at a time. */
CIRCLET_OUTLINE void multiply_odd_tiles(const product_block *block, tile_job *job, tile_loop *loop,
                                        row_list *list, int32_t rows) {
    job->ending.tasks = 0;
    job->out = job->odd_sums;
    for (int32_t first = 0; first < rows; first += TILE_ROWS) {
        int32_t places[TILE_ROWS];
        UNROLL for (int i = 0; i < TILE_ROWS; i++) {
            places[i] = list->out[first + i];
            list->out[first + i] = i * TILE_COLUMNS;
        }
        job->next = list->a + first;
        job->end = job->next + 1;
        if (block->runs) loop(job);
        for (int i = 0; i < min_int(TILE_ROWS, rows - first); i++) {
            const float *row = block->runs ? job->odd_sums + i * TILE_COLUMNS : job->bias;
            for (int32_t c = 0; c < block->columns; c += LANES) {
                finish(&block->epilogue, v_load(row + c), block->out_offset + places[i] + c,
                       min_int(LANES, block->columns - c));
            }
        }
    }
}

CIRCLET_INLINE tile_loop *tile_loop_for(const product_block *block) {
    if (block->columns <= LANES) return tiles_of_one_vector;
    if (block->b_step != TILE_COLUMNS) return tiles_of_any_strides;
    if (block->a_step == 1) return tiles_along_rows;
    return block->row_axes[2].a == 1 ? tiles_across_rows : tiles_of_any_strides;
}

CIRCLET_OUTLINE void multiply_block(const product_block *block) {
    tile_loop *const loop = tile_loop_for(block);
    cursor line = block->first_line;
    int32_t index = block->first_index;
    row_list list;
    tile_job job;
    job.ending = ending_of(&block->epilogue);
    for (int32_t c = 0; c < block->columns; c += LANES) {
        v_store(job.bias + c,
                block->bias ? v_load_part(block->bias + c, block->columns - c) : v_zero());
    }
    job.a = block->a;
    job.b = block->b;
    job.out = block->epilogue.out + block->out_offset;
    job.a_step = block->a_step * FLOAT_BYTES;
    job.b_step = block->b_step * FLOAT_BYTES;
    job.steps = block->steps;
    job.runs = block->a_runs;
    job.runs_end = block->a_runs + block->runs;
    for (int32_t left = block->rows; left > 0; left -= LISTED_ROWS) {
        const int32_t rows = min_int(left, LISTED_ROWS);
        index = list_rows(&list, block->row_axes, &line, index, rows);
        if (block->b_column_stride != 1) {
            multiply_by_dots(block, &list, rows);
        } else if (block->columns % LANES || !block->runs) {
            multiply_odd_tiles(block, &job, loop, &list, rows);
        } else {
            const int has_lone_row = rows % TILE_ROWS == 1 && block->columns == TILE_COLUMNS;
            job.next = list.a;
            job.end = list.a + rows - has_lone_row;
            if (job.next < job.end) loop(&job);
            if (has_lone_row) tile_of_one_row(&job);
        }
    }
}

/* It only notes where they begin. */
static void locate_rows(product_block *block, const circlet_product *p, int32_t first) {
    block->row_axes = p->row;
    block->first_line = cursor_at(p->row, 2, first / p->row[2].size);
    block->first_index = first % p->row[2].size;
}

/* As pack_run. */
CIRCLET_INLINE void gather_run(float *to, int32_t width, const float *from, int32_t steps,
                               ptrdiff_t step_stride, int32_t columns, ptrdiff_t column_stride) {
    panel_strip job;
    job.to_step = width * FLOAT_BYTES;
    job.from_step = step_stride * FLOAT_BYTES;
    job.column_stride = column_stride;
    job.steps = steps;
    for (int32_t c = 0; c < columns; c += LANES) {
        job.to = to + c;
        job.from = from + c * column_stride;
        job.columns = columns - c;
        pack_strip(&job);
    }
}
