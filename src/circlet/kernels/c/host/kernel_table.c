/* All kernels as one unit, compiled once per instruction set with KERNEL_TABLE naming the result.
 */
#include "kernel_table.h"

#include "../copy.c"
#include "../depthwise.c"
#include "../dequantize.c"
#include "../fold.c"
#include "../gather.c"
#include "../int8_depthwise.c"
#include "../int8_lstm.c"
#include "../int8_map.c"
#include "../int8_pool.c"
#include "../int8_terms.c"
#include "../integer.c"
#include "../map.c"
#include "../mask.c"
#include "../narrow_depthwise.c"
#include "../narrow_gather.c"
#include "../narrow_product.c"
#include "../narrow_widen.c"
#include "../pool.c"
#include "../product.c"
#include "../reduce.c"
#include "../sgd_codes.c"
#include "../shortlist.c"
#include "../simulation.c"
#include "../softmax.c"
#include "../update.c"
#include "../weight_grid.c"
#include "../winograd.c"

#if LANES == 1
#include "../int8_runs.c"
#include "../int8_strips.c"
#include "../int8_tiles.c"
#else
#include "../int8_layer.c"
#endif

#define ENTRY(name) {#name, kernel_##name}

const named_kernel KERNEL_TABLE[] = {
    ENTRY(accumulate),
    ENTRY(adam),
    ENTRY(check_gradient),
    ENTRY(copy),
    ENTRY(copy_bytes),
    ENTRY(cross_entropy),
    ENTRY(cross_entropy_gradient),
    ENTRY(depthwise),
    ENTRY(depthwise_filter_gradient),
    ENTRY(dequantize),
    ENTRY(fake_quantize),
    ENTRY(fold),
    ENTRY(gather),
    ENTRY(gather_gradients),
    ENTRY(int8_bias),
    ENTRY(int8_depthwise),
    ENTRY(int8_lstm),
    ENTRY(int8_map),
    ENTRY(int8_mask),
    ENTRY(int8_mean),
    ENTRY(int8_pack),
    ENTRY(int8_pool),
    ENTRY(int8_table),
    ENTRY(int8_trained_factors),
    ENTRY(integer_map),
    ENTRY(map),
    ENTRY(mask),
    ENTRY(mask_in_range),
    ENTRY(max_pool),
    ENTRY(max_pool_choice),
    ENTRY(max_pool_gradient),
    ENTRY(max_pool_route),
    ENTRY(narrow_depthwise),
    ENTRY(narrow_gather),
    ENTRY(narrow_product),
    ENTRY(narrow_widen),
    ENTRY(pack),
    ENTRY(pass_masked),
    ENTRY(product),
    ENTRY(quantize),
    ENTRY(range_gradient),
    ENTRY(reduce),
    ENTRY(relative_adam),
    ENTRY(round_weights),
    ENTRY(running_sum),
    ENTRY(scatter),
    ENTRY(sgd),
    ENTRY(sgd_codes),
    ENTRY(softmax),
    ENTRY(suppress),
    ENTRY(top_k),
    ENTRY(weight_codes),
    ENTRY(weight_scales),
    ENTRY(widen_ranges),
    ENTRY(winograd_join),
    ENTRY(winograd_split),
#if LANES == 1
    ENTRY(int8_add_runs),
    ENTRY(int8_cells),
    ENTRY(int8_cells_onnx),
    ENTRY(int8_multiply_runs),
    ENTRY(int8_planes),
    ENTRY(int8_planes_onnx),
    ENTRY(int8_tiles),
    ENTRY(int8_tiles_double),
    ENTRY(int8_tiles_onnx),
    ENTRY(int8_tiles_sums),
#else
    ENTRY(int8_layer),
#endif
    {NULL, NULL},
};
