/* How a kernel is called, and what the families of kernels share. */

#define CIRCLET_MAX_OPERANDS 7
/* For the kernels that no export holds. */
#define CIRCLET_HOST_OPERANDS 11
#define CIRCLET_MAX_AXES 6
#define CIRCLET_PRODUCT_AXES 3
#define CIRCLET_PIECE 2048

typedef void (*circlet_kernel)(const void *params, void *const *operands, int32_t begin,
                               int32_t end, float *scratch);

/* One loop, and how far each of up to three operands moves per iteration. */
typedef struct {
    int32_t size, a, b, c;
} circlet_axis;

/* A window sliding over NHWC images. Tap (0, 0) of output (0, 0) reads input (-top, -left). */
typedef struct {
    int32_t images, channels;
    int32_t in_height, in_width, out_height, out_width;
    int32_t taps_down, taps_across;
    int32_t stride_down, stride_across, dilation_down, dilation_across;
    int32_t top, left;
} circlet_window;

/* For kernels that end in an epilogue. All after the output may be null. */
typedef enum {
    CIRCLET_A,
    CIRCLET_B,
    CIRCLET_OUT,
    CIRCLET_BIAS,      /* one value per column */
    CIRCLET_ADDEND,    /* laid out like the output, which it may be */
    CIRCLET_GATE,      /* laid out like the output; zero results where it is outside (low, high) */
    CIRCLET_ACCUMULATE /* an int32 flag: add to what the output holds */
} circlet_epilogue_operands;

typedef struct {
    int32_t clamps;
    float low, high;
} circlet_epilogue;

/* A copy without an x fills. */
typedef enum { CIRCLET_UNARY_X, CIRCLET_UNARY_OUT } circlet_unary_operands;

/* As a fault in a loop on a host, it only ends that step. */
#define CIRCLET_SKIPS_STEP 2

typedef enum { CIRCLET_SKIP_STEP_FLAGS, CIRCLET_SKIP_STEP_FAULT } circlet_skip_step_operands;
