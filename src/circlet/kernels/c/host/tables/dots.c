/* The int8 kernels that only hosts have. A set that only adds dot products of bytes to its base
 * has no other family. */
#include "../../simd.h"
#include "../kernel_table.h"

#if LANES > 1 && !defined(HELIUM)
#include "../../int8_bits.c"
#include "../../int8_convolution.c"
#include "../../int8_stacks.c"
#include "../../int8_sum.c"
#ifndef DOTS_BYTES
#define HAS_WINOGRAD
#include "../int8_winograd.c"
#endif
#endif

KERNEL_TABLE(dots) = {
#if LANES > 1 && !defined(HELIUM)
    ENTRY(int8_bits),     ENTRY(int8_convolution), ENTRY(int8_pack),
    ENTRY(int8_stacks),   ENTRY(int8_sum),
#endif
#ifdef HAS_WINOGRAD
    ENTRY(int8_winograd),
#endif
    {NULL, NULL},
};
