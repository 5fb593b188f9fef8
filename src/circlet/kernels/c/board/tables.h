/* The types of the tables that describe an exported step. */
#include "../loop_steps.h"

/* Where an operand lies: at a byte of the arena, or of the block of weights. */
#define NONE 0
#define ARENA(offset) (offset)
#define FLASH(offset) (-(offset))

/* A row without a kernel is a loop: it runs the next `scratch` rows `units` times, and its `params`
 * are their circlet_strides. A row without either ends a table. */
typedef struct {
    circlet_kernel kernel;
    const void *params;
    int32_t units, scratch, operands[CIRCLET_MAX_OPERANDS];
} kernel_call;

/* A tensor's first float, its size, and the loops that walk it in the order of its file. */
typedef struct {
    uint32_t offset, size;
    struct {
        uint32_t size, stride;
    } axes[TENSOR_RANK];
} tensor_layout;
