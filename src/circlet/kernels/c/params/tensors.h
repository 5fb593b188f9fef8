/* Elementwise functions, movement, reductions and losses. */

/* Elementwise functions. Tests give the float 0 or 1. */
enum {
    CIRCLET_ADD,
    CIRCLET_SUB,
    CIRCLET_MUL,
    CIRCLET_DIV,
    CIRCLET_FLOOR_DIV,
    CIRCLET_MAXIMUM,
    CIRCLET_MINIMUM,
    CIRCLET_LESS,
    CIRCLET_EQUAL,
    CIRCLET_CAST,         /* for the integer kernel only */
    CIRCLET_PASS_BETWEEN, /* a where alpha < b < beta, else 0 */
    CIRCLET_AFFINE,       /* alpha * a + beta */
    CIRCLET_CLAMP,        /* to [alpha, beta] */
    CIRCLET_ABS,
    CIRCLET_SQUARE,
    CIRCLET_SQRT,
    CIRCLET_RSQRT,
    CIRCLET_SIGN,
    CIRCLET_FLOOR,
    CIRCLET_ROUND,
    CIRCLET_ROUND_TO_HALF,
    CIRCLET_TANH_GRADIENT, /* these two: a times the slope where the function gave b */
    CIRCLET_LOGISTIC_GRADIENT,
    CIRCLET_EXP, /* from here on they are costly */
    CIRCLET_LOG,
    CIRCLET_TANH,
    CIRCLET_LOGISTIC,
    CIRCLET_SOFTPLUS,
    CIRCLET_ELU,
    CIRCLET_ERF,
    CIRCLET_GELU,
    CIRCLET_GELU_GRADIENT, /* a times the slope at b */
    CIRCLET_SIN,
    CIRCLET_COS,
    CIRCLET_POW,
    CIRCLET_ATAN2,
    CIRCLET_FLOOR_MOD
};

/* A function of one value has it as both a and b. Only integer_map has a fault flag. */
typedef enum {
    CIRCLET_MAP_A,
    CIRCLET_MAP_B,
    CIRCLET_MAP_OUT,
    CIRCLET_MAP_FAULT
} circlet_map_operands;

/* out = function(a, b). Along the last axis a and b have stride 0 or 1.
 * A unit is up to CIRCLET_PIECE elements of that axis. */
typedef struct {
    int32_t function, rank;
    circlet_axis axis[CIRCLET_MAX_AXES];
    float alpha, beta;
} circlet_map;

typedef struct {
    int32_t function, rank;
    circlet_axis axis[CIRCLET_MAX_AXES];
    int32_t reads_floats, writes_floats;
    int32_t lowest, highest;
} circlet_integer_map;
typedef circlet_map_operands circlet_integer_map_operands;

typedef enum { CIRCLET_MASKED_X, CIRCLET_MASKED_BITS, CIRCLET_MASKED_OUT } circlet_masked_operands;
typedef circlet_masked_operands circlet_pass_masked_operands;

/* A unit is CIRCLET_PIECE elements. */
typedef struct {
    int32_t count;
    float low, high;
} circlet_mask;
typedef circlet_unary_operands circlet_mask_operands, circlet_int8_mask_operands,
    circlet_int8_bits_operands;

typedef enum {
    CIRCLET_GATHER_TABLE,
    CIRCLET_GATHER_INDICES,
    CIRCLET_GATHER_OUT,
    CIRCLET_GATHER_FAULT
} circlet_gather_operands;

typedef enum {
    CIRCLET_SCATTER_ROWS,
    CIRCLET_SCATTER_INDICES,
    CIRCLET_SCATTER_OUT,
    CIRCLET_SCATTER_FAULT,
    CIRCLET_SCATTER_ACCUMULATE
} circlet_scatter_operands;

/* Between table[batch, outer, rows, inner] and rows[batch, outer, count, inner], by way of
 * indices[batch, count]. The batch's a steps the table, and its b the indices. */
typedef struct {
    circlet_axis batch[CIRCLET_PRODUCT_AXES];
    int32_t outer, rows, inner, count;
    int32_t tables; /* how many [rows, inner] the table has */
} circlet_gather;

/* A strided copy of 32-bit words from a to c, or a fill where a is null.
 * A unit is the last two axes, or up to `band` rows of them. */
typedef struct {
    int32_t rank, band;
    circlet_axis axis[CIRCLET_MAX_AXES];
    uint32_t fill;
} circlet_copy;
typedef circlet_unary_operands circlet_copy_operands, circlet_copy_bytes_operands;

#define CIRCLET_REDUCE_COLUMNS 64

/* out[outer, inner] = scale * sum over count of a[outer, count, inner].
 * A unit is up to CIRCLET_REDUCE_COLUMNS of inner. */
typedef struct {
    int32_t count, inner;
    float scale;
} circlet_reduce;
typedef circlet_epilogue_operands circlet_reduce_operands;

/* Along the middle axis of [outer, count, inner]. */
typedef struct {
    int32_t count, inner, function;
    float identity;
} circlet_fold;
typedef circlet_unary_operands circlet_fold_operands, circlet_running_sum_operands;

/* Only the gradient has a dy. */
typedef enum {
    CIRCLET_LOSS_LOGITS,
    CIRCLET_LOSS_LABELS,
    CIRCLET_LOSS_OUT,
    CIRCLET_LOSS_DY
} circlet_loss_operands;
typedef circlet_loss_operands circlet_cross_entropy_operands,
    circlet_cross_entropy_gradient_operands;

/* Rows of class scores; a unit is a row. */
typedef struct {
    int32_t classes;
    int32_t sparse; /* labels are int32 indices, not rows of probabilities */
} circlet_rows;
typedef circlet_unary_operands circlet_softmax_operands;
