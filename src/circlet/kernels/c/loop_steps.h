/* Where the operands of a call lie in this step of the loops around it, on a host or a board. */
#ifndef CIRCLET_LOOP_STEPS_H
#define CIRCLET_LOOP_STEPS_H

#include <stddef.h>

#include "params.h"

#ifndef CIRCLET_CALL_OPERANDS
#define CIRCLET_CALL_OPERANDS CIRCLET_MAX_OPERANDS
#endif

/* How many bytes each operand of a call moves from one step to the next. */
typedef struct {
    int32_t bytes[CIRCLET_CALL_OPERANDS];
} circlet_strides;

typedef struct loop_step {
    const struct loop_step *around;
    const circlet_strides *strides; /* for each call of the body */
    int32_t first_call, index;
} loop_step;

static inline void move_operands(void **operands, const loop_step *step, int32_t call) {
    for (; step; step = step->around) {
        const int32_t *bytes = step->strides[call - step->first_call].bytes;
        for (int i = 0; i < CIRCLET_CALL_OPERANDS; i++) {
            if (bytes[i]) operands[i] = (char *)operands[i] + (ptrdiff_t)step->index * bytes[i];
        }
    }
}

#endif
