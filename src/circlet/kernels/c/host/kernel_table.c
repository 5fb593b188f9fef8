/* All kernels as one unit, compiled once per instruction set with KERNEL_TABLE naming the result.
 */
#include "kernel_table.h"

#include "../copy.c"
#include "../depthwise.c"
#include "../dequantize.c"
#include "../fold.c"
#include "../gather.c"
#include "../integer.c"
#include "../map.c"
#include "../mask.c"
#include "../pool.c"
#include "../product.c"
#include "../reduce.c"
#include "../softmax.c"
#include "../update.c"
#include "../winograd.c"

#define ENTRY(name) {#name, kernel_##name}

const named_kernel KERNEL_TABLE[] = {
    ENTRY(accumulate),
    ENTRY(adam),
    ENTRY(check_gradient),
    ENTRY(copy),
    ENTRY(cross_entropy),
    ENTRY(cross_entropy_gradient),
    ENTRY(depthwise),
    ENTRY(depthwise_filter_gradient),
    ENTRY(dequantize),
    ENTRY(gather_gradients),
    ENTRY(fold),
    ENTRY(gather),
    ENTRY(integer_map),
    ENTRY(running_sum),
    ENTRY(scatter),
    ENTRY(map),
    ENTRY(mask),
    ENTRY(max_pool),
    ENTRY(max_pool_choice),
    ENTRY(max_pool_gradient),
    ENTRY(max_pool_route),
    ENTRY(pack),
    ENTRY(pass_masked),
    ENTRY(product),
    ENTRY(reduce),
    ENTRY(sgd),
    ENTRY(softmax),
    ENTRY(widen_halves),
    ENTRY(winograd_join),
    ENTRY(winograd_split),
    {NULL, NULL},
};
