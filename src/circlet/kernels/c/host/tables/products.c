/* The matrix product, and Winograd's convolution. */
#include "../kernel_table.h"

#include "../../narrow_product.c"
#include "../../product.c"
#include "../../winograd.c"

#ifdef APPLICATION_CORE
#include "../turned_product.c"
#include "../winograd_blocks.c"
#endif

KERNEL_TABLE(products) = {
    ENTRY(narrow_product),
    ENTRY(pack),
    ENTRY(product),
    ENTRY(winograd_join),
    ENTRY(winograd_split),
#ifdef APPLICATION_CORE
    ENTRY(turned_product),
    ENTRY(winograd_convolve),
    ENTRY(winograd_correlate),
#endif
    {NULL, NULL},
};
