/* Winograd's transforms as kernels of their own, between images and [tile, point, channel].
 * A unit is a row of tiles. */
#include "winograd.h"

static tile_batch rows_of_tiles(const circlet_winograd *p, void *tiles, int32_t begin,
                                int32_t end) {
    tile_batch batch;
    batch.tiles.first = begin * p->tiles_across;
    batch.tiles.end = end * p->tiles_across;
    batch.point_step = p->channels;
    batch.tile_step = (p->size + 2) * (p->size + 2) * batch.point_step;
    batch.points = (float *)tiles + batch.tiles.first * batch.tile_step;
    return batch;
}

CIRCLET_KERNEL(winograd_split) {
    const circlet_winograd *p = (const circlet_winograd *)params;
    const tile_batch batch = rows_of_tiles(p, operands[CIRCLET_UNARY_OUT], begin, end);
    (void)scratch;
    split_tiles(p, (const float *)operands[CIRCLET_UNARY_X], &batch);
}

/* a is the tiles. */
CIRCLET_KERNEL(winograd_join) {
    const circlet_winograd *p = (const circlet_winograd *)params;
    const tile_batch batch = rows_of_tiles(p, operands[CIRCLET_A], begin, end);
    (void)scratch;
    join_tiles(p, operands, &batch);
}
