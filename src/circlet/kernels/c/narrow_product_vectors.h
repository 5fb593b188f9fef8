/* Widening a narrow b to panels of [step, column], whichever way it lies. */
#define STAGED_STEPS 16
#define WIDEST_PANEL (TILE_VECTORS * LANES)

/* One run of a panel. Lanes past its columns get values that no result depends on. */
typedef struct {
    float *to;
    ptrdiff_t at;
    int32_t channel, steps, columns, width;
    vector_grid grids[TILE_VECTORS]; /* unless the scales move with the steps */
} narrow_run;

CIRCLET_INLINE vector_grid grid_at_step(const narrow_matrix *b, const narrow_run *run,
                                        int32_t step) {
    return grid_along(&b->weight, run->channel + step * (int32_t)b->step.scale, 0, LANES);
}

/* Steps [first, end), of which each is a row of whole vectors. */
CIRCLET_INLINE void widen_rows(const narrow_matrix *b, const narrow_run *run, const void *values,
                               ptrdiff_t at, ptrdiff_t stride, int32_t first, int32_t end,
                               const int type) {
    const int32_t width = run->width;
    const int by_step = has_scales(type) && b->step.scale;
    float *to = run->to + first * width;
    for (int32_t step = first; step < end; step++, at += stride, to += width) {
        const vector_grid own = by_step ? grid_at_step(b, run, step) : run->grids[0];
        UNROLL for (int j = 0; j < TILE_VECTORS; j++) {
            if (j * LANES >= width) break;
            vec value = read_vector(values, at + j * LANES, type);
            if (has_scales(type)) value = on_grid(value, by_step ? own : run->grids[j]);
            v_store(to + j * LANES, value);
        }
        /* The next panel goes on where this one ends. */
        PREFETCH(address_of(values, at + width, type));
        PREFETCH(address_of(values, at + 2 * width - 1, type));
    }
}

/* Each column is contiguous, and has at least LANES steps. */
CIRCLET_INLINE void widen_columns(const narrow_matrix *b, const narrow_run *run, const int type) {
    const void *values = b->weight.values;
    const ptrdiff_t stride = b->column.value;
    const int32_t steps = run->steps, width = run->width;
    const int by_step = has_scales(type) && b->step.scale;
    for (int32_t c = 0; c < run->columns; c += LANES) {
        const int last = min_int(LANES, run->columns - c) - 1;
        const vector_grid grid = run->grids[c / LANES];
        for (int32_t next = 0; next < steps; next += LANES) {
            const int32_t step = min_int(next, steps - LANES);
            ptrdiff_t at = run->at + c * stride + step;
            float *to = run->to + step * width + c;
            vec square[LANES];
            vector_grid own = grid;
            if (by_step) {
                const int32_t channel = run->channel + step * (int32_t)b->step.scale;
                own = grid_along(&b->weight, channel, b->step.scale, LANES);
            }
            UNROLL for (int i = 0; i < LANES; i++) {
                square[i] = read_vector(values, at, type);
                if (by_step) square[i] = on_grid(square[i], own);
                PREFETCH(address_of(values, at + LANES * stride, type));
                at += i < last ? stride : 0;
            }
            v_transpose(square);
            UNROLL for (int i = 0; i < LANES; i++) {
                const int scales_now = has_scales(type) && !by_step;
                v_store(to + i * width, scales_now ? on_grid(square[i], grid) : square[i]);
            }
        }
    }
}

/* Any strides: the values are first gathered into rows, still narrow. */
CIRCLET_INLINE void widen_scattered(const narrow_matrix *b, const narrow_run *run, const int type) {
    const ptrdiff_t step_stride = b->step.value, column_stride = b->column.value;
    const int32_t columns = run->columns, width = run->width;
    const void *values = b->weight.values;
    uint16_t staged[STAGED_STEPS * WIDEST_PANEL];
    if (columns < width) memset(staged, 0, STAGED_STEPS * width * sizeof *staged);
    for (int32_t first = 0; first < run->steps; first += STAGED_STEPS) {
        const int32_t count = min_int(STAGED_STEPS, run->steps - first);
        for (int32_t c = 0; c < columns; c++) {
            ptrdiff_t at = run->at + first * step_stride + c * column_stride;
            UNROLL for (int32_t i = 0; i < count; i++, at += step_stride) {
                copy_value(staged, i * width + c, values, at, type);
            }
        }
        widen_rows(b, run, staged, 0, width, first, first + count, type);
    }
}

CIRCLET_INLINE void widen_run_as(const narrow_matrix *b, const narrow_run *run, const int type) {
    if (b->column.value == 1 && run->columns == run->width) {
        widen_rows(b, run, b->weight.values, run->at, b->step.value, 0, run->steps, type);
    } else if (b->step.value == 1 && run->steps >= LANES) {
        widen_columns(b, run, type);
    } else {
        widen_scattered(b, run, type);
    }
}

#ifdef READS_BLOCKS
#include "narrow_product_blocks.h"
#endif

static void widen_panel(product_block *block, const narrow_matrix *b, ptrdiff_t first,
                        const int32_t *runs, float *scratch) {
    const narrow_weight *w = &b->weight;
    narrow_run run = {0};
    run.steps = block->steps;
    run.columns = block->columns;
    run.width = divide_up(block->columns, LANES) * LANES;
    block->b_step = run.width;
    block->b_column_stride = 1;
    for (int32_t i = 0; i < block->runs; i++) {
        block->b_runs[i] = i * run.steps * run.width;
        run.to = scratch + block->b_runs[i];
        run.at = first + runs[i];
#ifdef READS_BLOCKS
        if (has_blocks(w->form.type)) {
            widen_block_run(b, &run);
            continue;
        }
#endif
        run.channel = channel_of(w, run.at);
        for (int32_t c = 0; w->scales && c < run.columns; c += LANES) {
            run.grids[c / LANES] = grid_along(w, run.channel + c * (int32_t)b->column.scale,
                                              b->column.scale, min_int(LANES, run.columns - c));
        }
        WITH_CONSTANT_TYPE(w->form.type, widen_run_as, b, &run)
    }
}
