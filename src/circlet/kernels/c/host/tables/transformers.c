/* Attention, normalization, rotation and smooth activations. Exports spell these out. */
#include "../kernel_table.h"

#include "../../transformer/attention.c"
#include "../../transformer/normalize.c"
#include "../../transformer/rotate.c"
#include "../../transformer/smooth_relu.c"
#include "../skip_step.c"

KERNEL_TABLE(transformers) = {
    ENTRY(attention),           ENTRY(attention_gradient),
    ENTRY(normalize),           ENTRY(normalize_gradient),
    ENTRY(smooth_relu),         ENTRY(gated_unit),
    ENTRY(gated_unit_gradient), ENTRY(rotate),
    ENTRY(skip_step),           {NULL, NULL},
};
