/* The matrix product, and Winograd's transforms. */
#include "../kernel_table.h"

#include "../../narrow_product.c"
#include "../../product.c"
#include "../../winograd.c"

KERNEL_TABLE(products) = {
    ENTRY(narrow_product), ENTRY(pack),           ENTRY(product),
    ENTRY(winograd_join),  ENTRY(winograd_split), {NULL, NULL},
};
