/* The ranges of activations, and the scales and codes of weights, while they train. */

#define CIRCLET_SMALLEST_SPAN 1e-6f

/* Only the gradient has a dy. */
typedef enum {
    CIRCLET_RANGED_X,
    CIRCLET_RANGED_RANGE,
    CIRCLET_RANGED_OUT,
    CIRCLET_RANGED_DY
} circlet_ranged_operands;
typedef circlet_ranged_operands circlet_fake_quantize_operands, circlet_mask_in_range_operands,
    circlet_range_gradient_operands;

/* `inherited` has the first ranges after a new head, and zeros for all others. */
typedef enum {
    CIRCLET_WIDEN_SCALARS,
    CIRCLET_WIDEN_GRADIENTS,
    CIRCLET_WIDEN_RANGES,
    CIRCLET_WIDEN_INHERITED
} circlet_widen_operands;
typedef circlet_widen_operands circlet_widen_ranges_operands;

typedef struct {
    int32_t count, copies, copy_stride, is_wide;
    float speed, largest_share, first_share;
} circlet_ranges;

/* For each channel, `limits` has its least scale and how many steps it may reach below and above.
 */
typedef enum { CIRCLET_GRID_VALUES, CIRCLET_GRID_LIMITS, CIRCLET_GRID_OUT } circlet_grid_operands;
typedef circlet_grid_operands circlet_round_weights_operands, circlet_weight_scales_operands;

typedef enum {
    CIRCLET_CODING_VALUES,
    CIRCLET_CODING_SCALES,
    CIRCLET_CODING_OUT
} circlet_coding_operands;
typedef circlet_coding_operands circlet_weight_codes_operands;

/* The weights are [outer, channels, inner], with a scale for each channel. A unit is a channel. */
typedef struct {
    int32_t outer, channels, inner, keeps_zero_point;
    int32_t zero_point; /* of the codes */
} circlet_round_weights;

/* The bias is real, and may be left out for the factors. */
typedef enum { CIRCLET_TERMS_SCALES, CIRCLET_TERMS_BIAS, CIRCLET_TERMS_OUT } circlet_terms_operands;
typedef circlet_terms_operands circlet_int8_bias_operands, circlet_int8_trained_factors_operands;

/* The scales are one for each channel, or with a stride of 0 one for all. A bias of 1 needs a
 * weight scale of `scale_for_bias` at least. */
typedef struct {
    int32_t channels, scale_stride, is_exact, rounds_as_onnx;
    float input_scale, output_scale, scale_for_bias;
} circlet_int8_terms;
