/* Winograd's transforms and products in one kernel, a few tiles at a time, which then never leave
 * the core's cache. The channels that become a product's columns are whole vectors. */
#include "../product.h"
#include "../winograd.h"

/* The pixels of some tiles that the tiles before them have not read. */
static void want_patches(lookahead *ahead, const circlet_winograd *p, const float *image,
                         span tiles, int overlap) {
    for (int32_t tile = tiles.first; tile < tiles.end;) {
        const int32_t row = tile / p->tiles_across, x = tile % p->tiles_across;
        const int32_t count = min_int(p->tiles_across - x, tiles.end - tile);
        const winograd_patch at = patch_of(p, row, x, p->size + overlap);
        const int32_t top = max_int(at.rows.first, row % p->tiles_down ? overlap : 0);
        const int32_t width = min_int(count * p->size + overlap, p->width);
        const strided_rows rows = {at.rows.end - top, width * p->channels, at.row_step};
        const ptrdiff_t corner = at.origin + top * at.row_step + at.columns.first * at.column_step;
        if (rows.rows > 0 && at.columns.first < at.columns.end) {
            want_rows(ahead, image + corner, rows);
        }
        tile += count;
    }
}

static span block_from(const circlet_winograd_blocks *p, int32_t first, int32_t end) {
    const span tiles = {first, min_int(first + p->block_tiles, end)};
    return tiles;
}

/* A product of one run, without a bias or an activation. */
static void start_block(product_block *block, lookahead *ahead, float *out) {
    const epilogue plain = {out, NULL, NULL, 0, 0.0f, 0.0f};
    block->epilogue = plain;
    block->bias = NULL;
    block->ahead = ahead;
    block->runs = 1;
    block->a_runs[0] = block->b_runs[0] = 0;
}

/* The product at one point. Its b and its output both have `columns` side by side. */
static void multiply_point(product_block *block, const float *b, ptrdiff_t out, int32_t columns,
                           int32_t panel_width) {
    for (int32_t column = 0; column < columns; column += panel_width) {
        block->columns = min_int(panel_width, columns - column);
        block->b = b + column;
        block->out_offset = out + column;
        multiply_block(block);
    }
}

/* a is the images, and b the filters as [point, input, output]. Each point's results take
 * the place of the point before, which is still in the first cache. */
CIRCLET_KERNEL(winograd_convolve) {
    const circlet_winograd_blocks *p = (const circlet_winograd_blocks *)params;
    const int32_t points = (p->in.size + 2) * (p->in.size + 2);
    const int32_t inputs = p->in.channels, outputs = p->out.channels;
    const ptrdiff_t slot = p->point_size;
    const float *images = (const float *)operands[CIRCLET_A];
    const epilogue e = epilogue_of(&p->out.epilogue, operands);
    const float *alike[] = {e.out, e.addend, e.gate};
    tile_batch in = {{0, 0}, scratch + slot, slot, inputs};
    tile_batch out = {{0, 0}, scratch, slot, outputs};
    product_block block;
    lookahead ahead;

    start_block(&block, &ahead, scratch);
    block.steps = inputs;
    block.a_step = 1;
    block.has_adjacent_rows = 0;
    block.b_step = outputs;
    for (int32_t i = 0; i < p->block_tiles; i++) {
        block.a_rows[i] = i * inputs;
        block.out_rows[i] = i * outputs;
    }
    for (int32_t unit = begin; unit < end; unit++) {
        in.tiles = out.tiles = block_from(p, unit * p->block_tiles, p->tiles);
        block.rows = in.tiles.end - in.tiles.first;
        split_tiles(&p->in, images, &in);
        start_lookahead(&ahead);
        if (p->streams) {
            for (int i = 0; i < 3; i++) {
                if (alike[i] && (!i || alike[i] != e.out)) {
                    want_patches(&ahead, &p->out, alike[i], out.tiles, 0);
                }
            }
            want_patches(&ahead, &p->in, images, block_from(p, in.tiles.end, p->tiles), 2);
            pace_tiles(&ahead, points, block.rows, outputs, p->panel_width, inputs / TURN_STEPS);
        }
        for (int32_t point = 0; point < points; point++) {
            const float *filters = (const float *)operands[CIRCLET_B] + point * inputs * outputs;
            block.a = in.points + point * slot;
            multiply_point(&block, filters, point * slot, outputs, p->panel_width);
        }
        join_tiles(&p->out, operands, &out);
    }
}

/* a is the images and b the output's gradient. The result is [part, point, output, input]. */
CIRCLET_KERNEL(winograd_correlate) {
    const circlet_winograd_blocks *p = (const circlet_winograd_blocks *)params;
    const int32_t points = (p->in.size + 2) * (p->in.size + 2);
    const int32_t inputs = p->in.channels, outputs = p->out.channels;
    const float *images = (const float *)operands[CIRCLET_A];
    const float *gradient = (const float *)operands[CIRCLET_B];
    tile_batch x = {{0, 0}, scratch, p->point_size, inputs};
    tile_batch dy = {{0, 0}, scratch + p->block_tiles * inputs, p->point_size, outputs};
    product_block block;
    lookahead ahead;

    block.rows = outputs;
    block.a_step = outputs;
    block.b_step = inputs;
    block.has_adjacent_rows = 1;
    for (int32_t i = 0; i < outputs; i++) {
        block.a_rows[i] = i;
        block.out_rows[i] = i * inputs;
    }
    for (ptrdiff_t part = begin; part < end; part++) {
        const int32_t first = (int32_t)((int64_t)p->tiles * part / p->parts);
        const int32_t last = (int32_t)((int64_t)p->tiles * (part + 1) / p->parts);
        start_block(&block, &ahead,
                    (float *)operands[CIRCLET_OUT] + part * points * outputs * inputs);
        for (int32_t tile = first; tile < last; tile += p->block_tiles) {
            x.tiles = dy.tiles = block_from(p, tile, last);
            block.steps = x.tiles.end - x.tiles.first;
            split_tiles(&p->in, images, &x);
            split_tiles(&p->out, gradient, &dy);
            start_lookahead(&ahead);
            if (p->streams) {
                const span next = block_from(p, x.tiles.end, last);
                want_patches(&ahead, &p->in, images, next, 2);
                want_patches(&ahead, &p->out, gradient, next, 0);
                pace_tiles(&ahead, points, block.rows, inputs, p->panel_width,
                           block.steps / TURN_STEPS);
            }
            for (int32_t point = 0; point < points; point++) {
                block.a = dy.points + point * dy.point_step;
                multiply_point(&block, x.points + point * x.point_step, point * outputs * inputs,
                               inputs, p->panel_width);
            }
            block.epilogue.addend = block.epilogue.out;
        }
    }
}
