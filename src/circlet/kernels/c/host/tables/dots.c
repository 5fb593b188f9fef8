/* The int8 kernels that only hosts have. A set that only adds dot products of bytes to its base
 * has no other family. */
#include "../../simd.h"
#include "../kernel_table.h"

#ifdef APPLICATION_CORE
#include "../../int8_bits.c"
#include "../../int8_convolution.c"
#include "../../int8_stacks.c"
#include "../../int8_sum.c"
#ifndef DOTS_BYTES
#include "../int8_winograd.c"
#endif
#endif

KERNEL_TABLE(dots) = {
#ifdef APPLICATION_CORE
    ENTRY(int8_bits),     ENTRY(int8_convolution), ENTRY(int8_pack),
    ENTRY(int8_stacks),   ENTRY(int8_sum),
#ifndef DOTS_BYTES
    ENTRY(int8_winograd),
#endif
#endif
    {NULL, NULL},
};
