/* Attention, normalization, rotation and smooth activations. */

/* x times a gate that follows from x. A slope that is not null gets the derivative. */
typedef enum { CIRCLET_SMOOTH_X, CIRCLET_SMOOTH_OUT, CIRCLET_SMOOTH_SLOPE } circlet_smooth_operands;

/* The gate is the normal distribution function, or the logistic one of cubic x^3 + linear x. */
typedef struct {
    int32_t count, is_normal;
    float cubic, linear;
} circlet_smooth_relu;
typedef circlet_smooth_operands circlet_smooth_relu_operands;

/* The output is such a function of x, times the factor. The gradient has a dy, and gives that of x
 * as its output. Both take a circlet_smooth_relu. */
typedef enum {
    CIRCLET_GATED_X,
    CIRCLET_GATED_FACTOR,
    CIRCLET_GATED_OUT,
    CIRCLET_GATED_DY,
    CIRCLET_GATED_D_FACTOR
} circlet_gated_operands;
typedef circlet_gated_operands circlet_gated_unit_operands, circlet_gated_unit_gradient_operands;

typedef enum {
    CIRCLET_ROTATE_X,
    CIRCLET_ROTATE_COSINES,
    CIRCLET_ROTATE_SINES,
    CIRCLET_ROTATE_OUT
} circlet_rotate_operands;

/* Along the rows, a moves x, b both tables, and c the output. */
typedef struct {
    int32_t width, is_interleaved, is_gradient;
    int32_t rank;
    circlet_axis rows[CIRCLET_MAX_AXES];
} circlet_rotate;

/* All but x and the epsilon may be null. The gradient has a dy, and gives that of x plus the addend
 * as its output. It also gives each unit's share of the gain's and of the bias's gradient. */
typedef enum {
    CIRCLET_NORM_X,
    CIRCLET_NORM_EPSILON,
    CIRCLET_NORM_GAIN,
    CIRCLET_NORM_BIAS,
    CIRCLET_NORM_OUT,
    CIRCLET_NORM_DY,
    CIRCLET_NORM_ADDEND,
    CIRCLET_NORM_GAIN_SHARES,
    CIRCLET_NORM_BIAS_SHARES
} circlet_norm_operands;
typedef circlet_norm_operands circlet_normalize_operands, circlet_normalize_gradient_operands;

typedef struct {
    int32_t rows, width, unit_rows;
    int32_t centres; /* the mean is subtracted first */
} circlet_norm;

/* The scores are scale * q k^T, zeroed where `keep` is 0, plus the bias. Either mask may be null.
 * The gradient has a dy and no output, and gives those of dq, dk and dv that are not null. */
typedef enum {
    CIRCLET_ATTENTION_Q,
    CIRCLET_ATTENTION_K,
    CIRCLET_ATTENTION_V,
    CIRCLET_ATTENTION_SCALE,
    CIRCLET_ATTENTION_BIAS,
    CIRCLET_ATTENTION_KEEP,
    CIRCLET_ATTENTION_OUT,
    CIRCLET_ATTENTION_DY,
    CIRCLET_ATTENTION_DQ,
    CIRCLET_ATTENTION_DK,
    CIRCLET_ATTENTION_DV
} circlet_attention_operands;
typedef circlet_attention_operands circlet_attention_gradient_operands;

/* The strides of a matrix for each head. Results have a column stride of 1. */
typedef struct {
    int32_t row, column, head[CIRCLET_MAX_AXES];
} circlet_matrices;

/* A unit is a block of one head's queries; for the gradient it is a head. */
typedef struct {
    int32_t queries, keys, depth, value_depth;
    int32_t query_block, key_block; /* the first is whole vectors */
    int32_t is_causal;              /* query i sees the keys up to i + keys - queries */
    int32_t window;                 /* unless it is 0, only so many of those, the last */
    float cap;                      /* unless it is 0, the scaled product s becomes cap tanh(s) */
    int32_t zeroes_nan;             /* a row whose softmax is NaN has the weights 0 */
    int32_t rank, heads[CIRCLET_MAX_AXES];
    circlet_matrices operand[CIRCLET_HOST_OPERANDS];
} circlet_attention;
