/* Has the runner leave a loop's step, unless the first flag is set. */
#include "../simd.h"

CIRCLET_KERNEL(skip_step) {
    (void)params, (void)begin, (void)end, (void)scratch;
    if (*(const float *)operands[CIRCLET_SKIP_STEP_FLAGS] == 0) {
        *(int32_t *)operands[CIRCLET_SKIP_STEP_FAULT] = CIRCLET_SKIPS_STEP;
    }
}
