/* Convolutions and dense layers on int8, with Helium.
 *
 * The inner loops multiply the stored bytes, and the zero points' shares are added afterwards. They
 * follow from the filters at run time, so a layer costs the same whether or not it trains.
 * The scratch holds a tile of sums, the starts of a unit's columns, and then any patches. */
#include "helium/dots.h"
#include "helium/patches.h"

typedef void patch_source(int8_t *to, const circlet_int8_layer *p, const int8_t *in, int32_t first,
                          int32_t count);

CIRCLET_INLINE filter_group filters_from(const circlet_int8_layer *p, void *const *operands,
                                         int32_t column, int32_t end) {
    filter_group f;
    f.first = (const int8_t *)operands[CIRCLET_LAYER_FILTERS] + column * p->depth;
    f.count = min_int(SUM_COLUMNS, end - column);
    f.depth = p->depth;
    return f;
}

/* The bias, less the input's zero point times each filter's sum. */
static void find_starts(int32_t *starts, const circlet_int8_layer *p, void *const *operands,
                        span columns) {
    const int32_t *bias = (const int32_t *)operands[CIRCLET_LAYER_BIAS];
    const int32_t zero_point = p->input_zero_point, offset = p->depth * p->filter_zero_point;
    const int32_t count = columns.end - columns.first;
    filter_group f = filters_from(p, operands, columns.first, columns.end);
    f.count = count;
    if (zero_point) dot_row(starts, NULL, &f);
    for (int32_t at = 0; at < count; at += LANES) {
        const int32x4_t sums = vsubq_n_s32(vldrwq_s32(starts + at), offset);
        int32x4_t start = vdupq_n_s32(0);
        if (bias) start = vldrwq_z_s32(bias + columns.first + at, v_first_lanes(count - at));
        vstrwq_s32(starts + at, vmlaq_n_s32(start, sums, -zero_point));
    }
}

/* Takes away the filters' zero point times each patch's sum. */
static void centre_filters(int32_t *sums, const circlet_int8_layer *p, const int8_t *patches,
                           int32_t rows) {
    for (int32_t row = 0; row < rows; row += SUM_COLUMNS) {
        const filter_group some = {patches + row * p->depth, min_int(SUM_COLUMNS, rows - row),
                                   p->depth};
        int32_t totals[SUM_COLUMNS];
        dot_row(totals, NULL, &some);
        for (int32_t i = 0; i < some.count; i++, sums += SUM_COLUMNS) {
            const uint32_t share = (uint32_t)totals[i] * (uint32_t)-p->filter_zero_point;
            UNROLL for (int at = 0; at < SUM_COLUMNS; at += LANES)
                vstrwq_s32(sums + at, vaddq_n_s32(vldrwq_s32(sums + at), (int32_t)share));
        }
    }
}

/* A unit is up to `block_columns` of one group's columns, for all pixels. Without a source of
 * patches, the input's pixels are the patches. */
static void multiply_bytes(const circlet_helium_layer *blocked, void *const *operands, span units,
                           int32_t *sums, patch_source *gather, tile_ending *end_tile) {
    const circlet_int8_layer *p = &blocked->layer;
    const circlet_window *w = &p->window;
    const int32_t pixels = w->images * w->out_height * w->out_width;
    const int32_t each = p->columns / p->groups, blocks = divide_up(each, blocked->block_columns);
    int32_t *starts = sums + p->block_rows * SUM_COLUMNS;
    int8_t *gathered = (int8_t *)(starts + blocked->block_columns);
    sum_tile tile;
    tile.sums = sums;
    for (int32_t unit = units.first; unit < units.end; unit++) {
        const int32_t group = unit / blocks;
        const int32_t first = group * each + unit % blocks * blocked->block_columns;
        const span columns = {first, min_int(first + blocked->block_columns, (group + 1) * each)};
        const int8_t *in =
            (const int8_t *)operands[CIRCLET_LAYER_X] + group * (w->channels / p->groups);
        find_starts(starts, p, operands, columns);
        for (tile.first_row = 0; tile.first_row < pixels; tile.first_row += p->block_rows) {
            const int8_t *patches = gather ? gathered : in + tile.first_row * p->depth;
            tile.rows = min_int(p->block_rows, pixels - tile.first_row);
            if (gather) gather(gathered, p, in, tile.first_row, tile.rows);
            for (int32_t column = first; column < columns.end; column += SUM_COLUMNS) {
                const filter_group f = filters_from(p, operands, column, columns.end);
                if (f.depth > VECTOR_BYTES) {
                    dot_long_rows(sums, patches, tile.rows, &f);
                } else {
                    dot_short_rows(sums, patches, tile.rows, &f);
                }
                if (p->filter_zero_point) centre_filters(sums, p, patches, tile.rows);
                tile.starts = starts + (column - first);
                tile.first_column = column;
                tile.columns = f.count;
                end_tile(p, operands, &tile);
            }
        }
    }
}

CIRCLET_KERNEL(helium_convolution) {
    const span units = {begin, end};
    multiply_bytes((const circlet_helium_layer *)params, operands, units, (int32_t *)scratch,
                   gather_byte_patches, requantize_tile);
}

CIRCLET_KERNEL(helium_pointwise) {
    const span units = {begin, end};
    multiply_bytes((const circlet_helium_layer *)params, operands, units, (int32_t *)scratch, NULL,
                   requantize_tile);
}

CIRCLET_KERNEL(helium_dense) {
    const span units = {begin, end};
    multiply_bytes((const circlet_helium_layer *)params, operands, units, (int32_t *)scratch, NULL,
                   scale_tile_exactly);
}
