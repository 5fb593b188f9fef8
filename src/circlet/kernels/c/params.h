/* The operands and parameters of every kernel, by family. Python reads these files too, so they
 * hold only plain declarations.
 *
 * A kernel does units [begin, end) of its work. Units are independent and their results do not
 * depend on how they are grouped, so any division among threads gives the same bits.
 * Sizes and strides count elements.
 *
 * `circlet_NAME_operands` gives the place of each operand of the kernel NAME. In Python, the name
 * CIRCLET_GATHER_TABLE is "table". A dy is the gradient of a result, and a fault is an int32 flag
 * that the kernel raises. */
#ifndef CIRCLET_PARAMS_H
#define CIRCLET_PARAMS_H

#include <stdint.h>

/* Each may use those before it. */
/* clang-format off */
#include "params/call.h"
#include "params/layers.h"
#include "params/tensors.h"
#include "params/narrow.h"
#include "params/int8.h"
#include "params/grids.h"
#include "params/updates.h"
#include "params/detection.h"
#include "params/transformers.h"
/* clang-format on */

#endif
