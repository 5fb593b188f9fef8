/* Depthwise convolutions and pooling. */
#include "../kernel_table.h"

#include "../../depthwise.c"
#include "../../narrow_depthwise.c"
#include "../../pool.c"

KERNEL_TABLE(windows) = {
    ENTRY(depthwise),         ENTRY(depthwise_filter_gradient),
    ENTRY(max_pool),          ENTRY(max_pool_choice),
    ENTRY(max_pool_gradient), ENTRY(max_pool_route),
    ENTRY(narrow_depthwise),  {NULL, NULL},
};
