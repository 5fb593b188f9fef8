/* The kernels on quantized values. */
#include "../kernel_table.h"

#include "../../int8_depthwise.c"
#include "../../int8_lstm.c"
#include "../../int8_map.c"
#include "../../int8_pool.c"
#include "../../int8_terms.c"

#if LANES == 1
#include "../../int8_runs.c"
#include "../../int8_strips.c"
#include "../../int8_tiles.c"
#else
#include "../../int8_layer.c"
#endif

KERNEL_TABLE(integers) = {
    ENTRY(copy_bytes),
    ENTRY(int8_bias),
    ENTRY(int8_depthwise),
    ENTRY(int8_lstm),
    ENTRY(int8_map),
    ENTRY(int8_mean),
    ENTRY(int8_pool),
    ENTRY(int8_table),
    ENTRY(int8_trained_factors),
    ENTRY(quantize),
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
