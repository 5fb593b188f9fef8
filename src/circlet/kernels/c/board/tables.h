/* The types of the tables that describe an exported step. */
#include "../params.h"

/* Where an operand lies: at a byte of the arena, or of the block of weights. */
#define NONE 0
#define ARENA(offset) (offset)
#define FLASH(offset) (-(offset))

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
