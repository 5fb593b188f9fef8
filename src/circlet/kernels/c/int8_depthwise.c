/* Depthwise convolution on int8. */
#include "requantize.h"
#include "window.h"

#if LANES == 1
#include "int8_depthwise_one_lane.h"
#else
#include "int8_depthwise_vectors.h"
#endif

/* A unit is an output row. */
CIRCLET_KERNEL(int8_depthwise) {
    const span rows = {begin, end};
    (void)scratch;
    int8_depthwise_rows((const circlet_int8_layer *)params, operands, rows);
}
