/* For arm_estimates.py: Winograd's transforms of whole 4x4 tiles, without the branches for edges
 * and epilogues that hide them in the kernels. */
#include "winograd.h"

void split_whole(const winograd_patch *patch, const float *image, float *tile, ptrdiff_t step,
                 int channels) {
    const winograd_patch at = *patch;
    for (int c = 0; c < channels; c += LANES) {
        split_tile(&at, image + c, tile + c, step, LANES, 4, 0, 1);
    }
}

void join_whole(const winograd_patch *patch, const float *tile, float *out, ptrdiff_t step,
                int channels) {
    const epilogue e = {out, NULL, NULL, 0, 0.0f, 0.0f};
    winograd_patch at = *patch;
    at.rows.end = at.columns.end = 4;
    for (int c = 0; c < channels; c += LANES) {
        join_tile(&at, tile + c, step, v_splat(1.0f), &e, c, LANES, 4);
    }
}
