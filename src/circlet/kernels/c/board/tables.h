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
    int32_t units, slice; /* the hook is called after every `slice` units */
    int32_t scratch, operands[CIRCLET_MAX_OPERANDS];
} kernel_call;

/* A route is a list of these, up to one with a negative row. Each runs some rows of a table. Then
 * the result at `place`, if there is one, goes into a record of features or comes out of it. */
typedef struct {
    int32_t first, end, place;
    uint32_t offset, bytes, is_float;
} stretch;

/* First values that are a file's codes. They lie from `start` on, in runs of `length` that are
 * `stride` apart. `limits` has the lowest and highest code, or is NONE if the arena holds floats.
 */
typedef struct {
    int32_t scales, limits;
    uint32_t start, length, stride;
    circlet_narrow form;
} stored_codes;

/* A tensor's first word in the state, its size, its first values, and the loops that walk it in the
 * order of its file. Unless they are `stored`, the first values are floats in the state's order. */
typedef struct {
    uint32_t place, size;
    int32_t first;
    const stored_codes *stored;
    struct {
        uint32_t size, stride;
    } axes[TENSOR_RANK];
} tensor_layout;
