/* Elementwise functions, reductions, movement and updates. */
#include "../kernel_table.h"

#include "../../copy.c"
#include "../../dequantize.c"
#include "../../fold.c"
#include "../../gather.c"
#include "../../integer.c"
#include "../../map.c"
#include "../../mask.c"
#include "../../match.c"
#include "../../narrow_gather.c"
#include "../../narrow_widen.c"
#include "../../reduce.c"
#include "../../sgd_codes.c"
#include "../../shortlist.c"
#include "../../simulation.c"
#include "../../softmax.c"
#include "../../update.c"
#include "../../weight_grid.c"

KERNEL_TABLE(others) = {
    ENTRY(accumulate),
    ENTRY(adam),
    ENTRY(check_gradient),
    ENTRY(copy),
    ENTRY(cross_entropy),
    ENTRY(cross_entropy_gradient),
    ENTRY(dequantize),
    ENTRY(fake_quantize),
    ENTRY(fold),
    ENTRY(gather),
    ENTRY(gather_gradients),
    ENTRY(int8_mask),
    ENTRY(integer_map),
    ENTRY(map),
    ENTRY(mask),
    ENTRY(mask_in_range),
    ENTRY(match),
    ENTRY(narrow_gather),
    ENTRY(narrow_widen),
    ENTRY(pass_masked),
    ENTRY(range_gradient),
    ENTRY(reduce),
    ENTRY(relative_adam),
    ENTRY(round_weights),
    ENTRY(running_sum),
    ENTRY(scatter),
    ENTRY(sgd),
    ENTRY(sgd_codes),
    ENTRY(softmax),
    ENTRY(suppress),
    ENTRY(top_k),
    ENTRY(weight_codes),
    ENTRY(weight_scales),
    ENTRY(widen_ranges),
    {NULL, NULL},
};
