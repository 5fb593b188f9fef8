/* The kernels that only Helium has. */
#include "kernel_table.h"

#include "../helium_depthwise.c"
#include "../helium_layer.c"
#include "../helium_nine_taps.c"

KERNEL_TABLE(own) = {
    ENTRY(helium_convolution), ENTRY(helium_dense),     ENTRY(helium_depthwise),
    ENTRY(helium_nine_taps),   ENTRY(helium_pointwise), {NULL, NULL},
};
