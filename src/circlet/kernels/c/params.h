/* The operands and parameters of every kernel. Python reads this file too, so it holds only plain
 * declarations.
 *
 * A kernel does units [begin, end) of its work. Units are independent and their results do not
 * depend on how they are grouped, so any division among threads gives the same bits.
 * Sizes and strides count elements. */
#ifndef CIRCLET_PARAMS_H
#define CIRCLET_PARAMS_H

#include <stdint.h>

#define CIRCLET_MAX_OPERANDS 7
/* For the kernels that no export holds. */
#define CIRCLET_HOST_OPERANDS 11
#define CIRCLET_MAX_AXES 6
#define CIRCLET_PRODUCT_AXES 3
#define CIRCLET_MAX_BLOCK_ROWS 512
#define CIRCLET_MAX_BLOCK_RUNS 64
#define CIRCLET_PIECE 2048
#define CIRCLET_REDUCE_COLUMNS 64
#define CIRCLET_INT8_BATCH 48
#define CIRCLET_HELIUM_COLUMNS 16
#define CIRCLET_TILE_FILTERS 32
#define CIRCLET_SMALLEST_SPAN 1e-6f

typedef void (*circlet_kernel)(const void *params, void *const *operands, int32_t begin,
                               int32_t end, float *scratch);

/* One loop, and how far each of up to three operands moves per iteration. */
typedef struct {
    int32_t size, a, b, c;
} circlet_axis;

/* `circlet_NAME_operands` gives the place of each operand of the kernel NAME. In Python, the name
 * CIRCLET_GATHER_TABLE is "table". A dy is the gradient of a result, and a fault is an int32 flag
 * that the kernel raises. */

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
typedef circlet_epilogue_operands circlet_accumulate_operands, circlet_depthwise_operands,
    circlet_depthwise_filter_gradient_operands, circlet_product_operands, circlet_reduce_operands,
    circlet_turned_product_operands, circlet_winograd_convolve_operands,
    circlet_winograd_correlate_operands, circlet_winograd_join_operands;

/* Where b is narrow, its scales take the place of the flag. Floats have none. */
typedef enum {
    CIRCLET_NARROW_A,
    CIRCLET_NARROW_B,
    CIRCLET_NARROW_OUT,
    CIRCLET_NARROW_BIAS,
    CIRCLET_NARROW_ADDEND,
    CIRCLET_NARROW_GATE,
    CIRCLET_NARROW_SCALES
} circlet_narrow_operands;
typedef circlet_narrow_operands circlet_narrow_depthwise_operands, circlet_narrow_product_operands;

typedef enum {
    CIRCLET_NARROW_GATHER_TABLE,
    CIRCLET_NARROW_GATHER_INDICES,
    CIRCLET_NARROW_GATHER_OUT,
    CIRCLET_NARROW_GATHER_FAULT,
    CIRCLET_NARROW_GATHER_SCALES
} circlet_narrow_gather_operands;

/* A copy without an x fills. */
typedef enum { CIRCLET_UNARY_X, CIRCLET_UNARY_OUT } circlet_unary_operands;
typedef circlet_unary_operands circlet_copy_operands, circlet_copy_bytes_operands,
    circlet_fold_operands, circlet_int8_mean_operands, circlet_int8_pool_operands,
    circlet_mask_operands, circlet_max_pool_operands, circlet_max_pool_choice_operands,
    circlet_pack_operands, circlet_quantize_operands, circlet_running_sum_operands,
    circlet_softmax_operands, circlet_dequantize_operands, circlet_winograd_split_operands,
    circlet_int8_mask_operands, circlet_int8_bits_operands, circlet_int8_pack_operands;

/* A function of one value has it as both a and b. Only integer_map has a fault flag. */
typedef enum {
    CIRCLET_MAP_A,
    CIRCLET_MAP_B,
    CIRCLET_MAP_OUT,
    CIRCLET_MAP_FAULT
} circlet_map_operands;
typedef circlet_map_operands circlet_int8_map_operands, circlet_int8_sum_operands,
    circlet_integer_map_operands;
typedef circlet_map_operands circlet_int8_add_runs_operands, circlet_int8_multiply_runs_operands;

typedef enum { CIRCLET_WHOLE_X, CIRCLET_WHOLE_OUT, CIRCLET_WHOLE_SCALES } circlet_whole_operands;
typedef circlet_whole_operands circlet_narrow_widen_operands;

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

/* The bias may be null. */
typedef enum {
    CIRCLET_LAYER_X,
    CIRCLET_LAYER_FILTERS,
    CIRCLET_LAYER_OUT,
    CIRCLET_LAYER_BIAS,
    CIRCLET_LAYER_FACTORS
} circlet_layer_operands;
typedef circlet_layer_operands circlet_int8_depthwise_operands, circlet_int8_layer_operands;
typedef circlet_layer_operands circlet_int8_convolution_operands, circlet_int8_stacks_operands,
    circlet_int8_winograd_operands;
typedef circlet_layer_operands circlet_helium_convolution_operands, circlet_helium_dense_operands,
    circlet_helium_depthwise_operands, circlet_helium_nine_taps_operands,
    circlet_helium_pointwise_operands;
typedef circlet_layer_operands circlet_int8_cells_operands, circlet_int8_cells_onnx_operands,
    circlet_int8_planes_operands, circlet_int8_planes_onnx_operands, circlet_int8_tiles_operands,
    circlet_int8_tiles_double_operands, circlet_int8_tiles_onnx_operands,
    circlet_int8_tiles_sums_operands;

typedef enum { CIRCLET_LOOKUP_X, CIRCLET_LOOKUP_TABLE, CIRCLET_LOOKUP_OUT } circlet_lookup_operands;
typedef circlet_lookup_operands circlet_int8_table_operands;

typedef enum { CIRCLET_MASKED_X, CIRCLET_MASKED_BITS, CIRCLET_MASKED_OUT } circlet_masked_operands;
typedef circlet_masked_operands circlet_pass_masked_operands;

typedef enum { CIRCLET_UNPOOL_X, CIRCLET_UNPOOL_DY, CIRCLET_UNPOOL_OUT } circlet_unpool_operands;
typedef circlet_unpool_operands circlet_max_pool_gradient_operands;

typedef enum { CIRCLET_ROUTE_DY, CIRCLET_ROUTE_CHOICES, CIRCLET_ROUTE_OUT } circlet_route_operands;
typedef circlet_route_operands circlet_max_pool_route_operands;

typedef enum {
    CIRCLET_LSTM_X,
    CIRCLET_LSTM_WEIGHTS,
    CIRCLET_LSTM_RECURRENT,
    CIRCLET_LSTM_BIASES,
    CIRCLET_LSTM_OUT
} circlet_lstm_operands;
typedef circlet_lstm_operands circlet_int8_lstm_operands;

/* Only the gradient has a dy. */
typedef enum {
    CIRCLET_RANGED_X,
    CIRCLET_RANGED_RANGE,
    CIRCLET_RANGED_OUT,
    CIRCLET_RANGED_DY
} circlet_ranged_operands;
typedef circlet_ranged_operands circlet_fake_quantize_operands, circlet_mask_in_range_operands,
    circlet_range_gradient_operands;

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

/* The bias is real, and may be left out for the factors. */
typedef enum { CIRCLET_TERMS_SCALES, CIRCLET_TERMS_BIAS, CIRCLET_TERMS_OUT } circlet_terms_operands;
typedef circlet_terms_operands circlet_int8_bias_operands, circlet_int8_trained_factors_operands;

/* Only the gradient has a dy. */
typedef enum {
    CIRCLET_LOSS_LOGITS,
    CIRCLET_LOSS_LABELS,
    CIRCLET_LOSS_OUT,
    CIRCLET_LOSS_DY
} circlet_loss_operands;
typedef circlet_loss_operands circlet_cross_entropy_operands,
    circlet_cross_entropy_gradient_operands;

typedef enum { CIRCLET_TOTAL_GRADIENTS, CIRCLET_TOTAL_SQUARES } circlet_total_operands;
typedef circlet_total_operands circlet_gather_gradients_operands;

typedef enum {
    CIRCLET_CHECK_SCALARS,
    CIRCLET_CHECK_GRADIENTS,
    CIRCLET_CHECK_FAULT
} circlet_check_operands;
typedef circlet_check_operands circlet_check_gradient_operands;

/* As a fault in a loop on a host, it only ends that step. */
#define CIRCLET_SKIPS_STEP 2
typedef enum { CIRCLET_SKIP_STEP_FLAGS, CIRCLET_SKIP_STEP_FAULT } circlet_skip_step_operands;

/* SGD's first moments are its velocity, or null. */
typedef enum {
    CIRCLET_UPDATE_SCALARS,
    CIRCLET_UPDATE_GRADIENTS,
    CIRCLET_UPDATE_WEIGHTS,
    CIRCLET_UPDATE_FIRST_MOMENTS,
    CIRCLET_UPDATE_SECOND_MOMENTS
} circlet_update_operands;
typedef circlet_update_operands circlet_adam_operands, circlet_relative_adam_operands,
    circlet_sgd_operands;

/* The limits are two int32: the lowest and the highest code. */
typedef enum {
    CIRCLET_CODES_SCALARS,
    CIRCLET_CODES_GRADIENTS,
    CIRCLET_CODES_WEIGHTS,
    CIRCLET_CODES_SCALES,
    CIRCLET_CODES_LIMITS
} circlet_codes_operands;
typedef circlet_codes_operands circlet_sgd_codes_operands;

/* `inherited` has the first ranges after a new head, and zeros for all others. */
typedef enum {
    CIRCLET_WIDEN_SCALARS,
    CIRCLET_WIDEN_GRADIENTS,
    CIRCLET_WIDEN_RANGES,
    CIRCLET_WIDEN_INHERITED
} circlet_widen_operands;
typedef circlet_widen_operands circlet_widen_ranges_operands;

typedef struct {
    int32_t clamps;
    float low, high;
} circlet_epilogue;

/* out[batch, row, column] = sum over depth of a[batch, row, depth] * b[batch, depth, column].
 * The last depth axis is a "run". A unit is block_rows by block_panels of one batch entry. */
typedef struct {
    circlet_axis batch[CIRCLET_PRODUCT_AXES];
    circlet_axis row[CIRCLET_PRODUCT_AXES];
    circlet_axis depth[CIRCLET_PRODUCT_AXES];
    int32_t columns, panel_width;
    int32_t b_column_stride, b_panel_stride;
    int32_t bias_batch_stride;
    int32_t packs;     /* a bit for each operand, by its place: copy it to scratch before use */
    int32_t streams;   /* the same: it lies beyond the core's caches, and is fetched ahead */
    int32_t rows_lead; /* units go through the batch before they go on to other rows */
    int32_t block_rows, block_panels, block_runs, block_steps;
    circlet_epilogue epilogue;
} circlet_product;

/* A plain matrix product that is stored transposed, so its bias has a value for each row. The rows
 * of the result lie `out_stride` apart. A unit is the product's block_rows. */
typedef struct {
    circlet_product product;
    int32_t out_stride;
    circlet_epilogue epilogue;
} circlet_turned_product;

/* b[depth, column] to zero-padded panels [panel, depth, panel_width]. A unit is a panel. */
typedef struct {
    circlet_axis depth[CIRCLET_PRODUCT_AXES];
    int32_t columns, panel_width, b_column_stride;
} circlet_pack;

/* A window sliding over NHWC images. Tap (0, 0) of output (0, 0) reads input (-top, -left). */
typedef struct {
    int32_t images, channels;
    int32_t in_height, in_width, out_height, out_width;
    int32_t taps_down, taps_across;
    int32_t stride_down, stride_across, dilation_down, dilation_across;
    int32_t top, left;
} circlet_window;

/* The strides let one phase of a strided gradient run as a plain depthwise convolution. */
typedef struct {
    circlet_window window;
    int32_t filter_row_stride, filter_column_stride;
    int32_t out_image_stride, out_row_stride, out_column_stride;
    int32_t streams; /* the images lie beyond the core's caches */
    circlet_epilogue epilogue;
} circlet_depthwise;

/* Images cut into tiles that give size x size outputs. The first starts at (-top, -left). */
typedef struct {
    int32_t size, tiles_down, tiles_across;
    int32_t height, width, channels, top, left;
    int32_t is_gradient; /* the images are an output's gradient, not an input */
    circlet_epilogue epilogue;
} circlet_winograd;

/* Winograd's transforms and products in one, on `block_tiles` at a time. In the scratch their
 * values at one point take `point_size`. A convolution's unit is one such block. A filter
 * gradient's is one of `parts` of the tiles. */
typedef struct {
    circlet_winograd in, out;
    int32_t tiles, block_tiles, point_size, panel_width, streams, parts;
} circlet_winograd_blocks;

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

/* Between table[batch, outer, rows, inner] and rows[batch, outer, count, inner], by way of
 * indices[batch, count]. The batch's a steps the table, and its b the indices. */
typedef struct {
    circlet_axis batch[CIRCLET_PRODUCT_AXES];
    int32_t outer, rows, inner, count;
    int32_t tables; /* how many [rows, inner] the table has */
} circlet_gather;

/* The types in which kernels read a frozen weight, named as in ir/dtypes.py. */
enum {
    CIRCLET_STORED_FLOAT16,
    CIRCLET_STORED_BFLOAT16,
    CIRCLET_STORED_INT8, /* from here on they have scales */
    CIRCLET_STORED_UINT8,
    CIRCLET_STORED_BLOCKS_2, /* from here on they have blocks, and only a host reads them */
    CIRCLET_STORED_BLOCKS_4,
    CIRCLET_STORED_BLOCKS_8,
    CIRCLET_STORED_GGML_Q4_0,
    CIRCLET_STORED_GGML_Q8_0
};

/* A matrix of codes, packed from the low bits up, whose rows have `length` values and lie `stride`
 * codes apart. A block is `down` rows high, and `across` of them lie side by side. A byte is read
 * with the bits of `flip` inverted. `zero_point` is for blocks that have none of their own. */
typedef struct {
    int32_t length, stride, down, across, flip, zero_point, has_half_scales;
} circlet_blocks;

/* A weight as its file has it. Its values take turns among `channels` scales, `run` at a time.
 * Any zero points follow the scales, as floats. A "scale stride" is how far a step along some axis
 * moves among the scales. With blocks, those are the channels, `run` is their width, and scale
 * strides are 0. */
typedef struct {
    int32_t type, run, channels, has_zero_points;
    circlet_blocks blocks;
} circlet_narrow;

/* The c of the last depth axis is its scale stride. b starts at `offset`, and is always packed. */
typedef struct {
    circlet_product product;
    circlet_narrow form;
    int32_t offset, column_scale_stride;
} circlet_narrow_product;

/* The filter starts at `offset`. A unit is `strip` channels. */
typedef struct {
    circlet_depthwise depthwise;
    circlet_narrow form;
    int32_t offset, channel_stride, channel_scale_stride, strip;
} circlet_narrow_depthwise;

/* out[list, count, inner]. Each axis's b steps the table, which starts at `offset`. A list's a
 * steps the indices, and the c of the last inner axis is its scale stride. */
typedef struct {
    circlet_axis lists[CIRCLET_MAX_AXES];
    circlet_axis inner[CIRCLET_PRODUCT_AXES];
    circlet_narrow form;
    int32_t offset, rows, row_stride, count;
} circlet_narrow_gather;

/* The places of the `kept` largest in each row of `count`. */
typedef enum { CIRCLET_TOP_K_X, CIRCLET_TOP_K_OUT } circlet_top_k_operands;
typedef struct {
    int32_t count, kept, reads_integers;
} circlet_top_k;

/* From boxes[batch, count, 4] and scores[batch, lists, count] to out[batch, lists, kept, 2]. */
typedef enum {
    CIRCLET_SUPPRESS_BOXES,
    CIRCLET_SUPPRESS_SCORES,
    CIRCLET_SUPPRESS_LIMITS, /* the most overlap, the least score, and a soft suppression's sigma */
    CIRCLET_SUPPRESS_OUT
} circlet_suppress_operands;
typedef struct {
    int32_t lists, count, kept;
    int32_t keeps_least_score, drops_most_overlap; /* what happens right at a limit */
} circlet_suppress;

/* From boxes[batch, count, 4], scores[batch, count, classes] and truths[batch, rows, 6] to
 * out[batch, kept, 2]: a candidate's place, and its row of truths. */
typedef enum {
    CIRCLET_MATCH_BOXES,
    CIRCLET_MATCH_SCORES,
    CIRCLET_MATCH_TRUTHS,
    CIRCLET_MATCH_OUT
} circlet_match_operands;
typedef struct {
    int32_t count, classes, rows, kept;
    int32_t per_box, negatives; /* positives for each true box, and negatives for each of those */
} circlet_match;

/* A strided copy of 32-bit words from a to c, or a fill where a is null.
 * A unit is the last two axes, or up to `band` rows of them. */
typedef struct {
    int32_t rank, band;
    circlet_axis axis[CIRCLET_MAX_AXES];
    uint32_t fill;
} circlet_copy;

/* out[outer, inner] = scale * sum over count of a[outer, count, inner].
 * A unit is up to CIRCLET_REDUCE_COLUMNS of inner. */
typedef struct {
    int32_t count, inner;
    float scale;
} circlet_reduce;

/* Along the middle axis of [outer, count, inner]. */
typedef struct {
    int32_t count, inner, function;
    float identity;
} circlet_fold;

/* Rows of class scores; a unit is a row. */
typedef struct {
    int32_t classes;
    int32_t sparse; /* labels are int32 indices, not rows of probabilities */
} circlet_rows;

/* An int8 result is rounded as in LiteRT or onnxruntime, gets this zero point, and is clamped. */
typedef struct {
    int32_t zero_point, lowest, highest, rounds_as_onnx;
} circlet_int8_output;

/* multiplier / 2^31 * 2^exponent. For ONNX's rounding, the multiplier is a float's bits. */
typedef struct {
    int32_t multiplier, exponent;
} circlet_factor;

/* The window's channels are the input's, and `columns` the output's. */
typedef struct {
    circlet_window window;
    int32_t columns, groups, input_zero_point, filter_zero_point;
    int32_t depth, patch_stride, block_rows; /* a patch's values, its room, and patches per unit */
    int32_t is_pointwise, scales_exactly;
    int32_t gives_sums; /* as int32, so there is no bias and there are no factors */
    circlet_int8_output output;
} circlet_int8_layer;

/* A layer in blocks of `rows` by `width` output pixels; see int8_blocks.h. A step is how many of
 * the plane's rows or columns lie between two pixels, or between two stacks of taps. */
typedef struct {
    circlet_int8_layer layer;
    int32_t rows, width, row_step, column_step, stack_step;
    int32_t plane_start, pitch; /* in bytes */
} circlet_int8_blocks;

/* A depthwise layer in strips of `width` output columns, and in bands of so many output rows. */
typedef struct {
    circlet_int8_layer layer;
    int32_t width, plane_rows, cell_rows;
} circlet_int8_strips;

typedef struct {
    circlet_int8_layer layer;
    int32_t block_columns; /* of a unit: a multiple of CIRCLET_HELIUM_COLUMNS */
} circlet_helium_layer;

typedef struct {
    circlet_window window;
    int32_t averages, file_bias;
    float scale;
    circlet_int8_output output;
} circlet_int8_pool;

typedef struct {
    int32_t count, inner, input_zero_point;
    circlet_factor factor;
    circlet_int8_output output;
} circlet_int8_mean;

/* The gates are input, forget, cell and output; the first may be left out. A cell is an int16 with
 * `cell_point` bits after the point. */
typedef struct {
    int32_t steps, features, cells, first_gate, input_zero_point, zero_point;
    int32_t cell_point, lowest_cell, highest_cell;
    circlet_factor input_factors[4], state_factors[4], output_factor;
} circlet_int8_lstm;

/* The factors are those of a, b and the result. ONNX's sums and products add `offset`. */
typedef struct {
    int32_t function, rank;
    circlet_axis axis[CIRCLET_MAX_AXES];
    int32_t zero_points[2];
    circlet_factor factors[3];
    float offset;
    circlet_int8_output output;
} circlet_int8_map;

typedef struct {
    int32_t count;
    float scale;
    circlet_int8_output output;
} circlet_quantize;

typedef struct {
    int32_t count, copies, copy_stride, is_wide;
    float speed, largest_share, first_share;
} circlet_ranges;

/* The weights are [outer, channels, inner], with a scale for each channel. A unit is a channel. */
typedef struct {
    int32_t outer, channels, inner, keeps_zero_point;
    int32_t zero_point; /* of the codes */
} circlet_round_weights;

/* The scales are one for each channel, or with a stride of 0 one for all. A bias of 1 needs a
 * weight scale of `scale_for_bias` at least. */
typedef struct {
    int32_t channels, scale_stride, is_exact, rounds_as_onnx;
    float input_scale, output_scale, scale_for_bias;
} circlet_int8_terms;

typedef struct {
    int32_t columns, runs, run, zero_point;
} circlet_int8_pack;

/* Flat kernels; a unit is CIRCLET_PIECE elements. */
typedef struct {
    int32_t count;
    float low, high;
} circlet_mask;

typedef struct {
    int32_t count;
    float scale, zero_point;
} circlet_dequantize;

typedef struct {
    int32_t count;
    circlet_narrow form;
} circlet_narrow_widen;

typedef struct {
    int32_t count, copies, copy_stride;
} circlet_gradients;

typedef struct {
    int32_t count;
    float momentum, weight_decay;
} circlet_sgd;

/* One int8 tensor. Its weights take the step's noise from the word `first` on. */
typedef struct {
    int32_t count, first;
    float weight_decay;
    circlet_narrow form;
} circlet_sgd_codes;

/* Rates are 1 - beta, which float32 holds more exactly than beta. */
typedef struct {
    int32_t count;
    float rate1, rate2, weight_decay;
    float epsilon, root_epsilon; /* beside the root of v; inside that of the corrected v */
} circlet_adam;

#define CIRCLET_CHANNEL_GROUP 32

/* One tensor: [channels, width], or [width, channels] if they lie side by side. */
typedef struct {
    int32_t count, channels, width, side_by_side;
    float rate1, rate2, epsilon;
    float least_size; /* added to each channel's root mean square */
    float centring;   /* the share of a channel's mean step that is taken back */
} circlet_relative_adam;

/* x times a gate that follows from x. A slope that is not null gets the derivative. */
typedef enum { CIRCLET_SMOOTH_X, CIRCLET_SMOOTH_OUT, CIRCLET_SMOOTH_SLOPE } circlet_smooth_operands;
typedef circlet_smooth_operands circlet_smooth_relu_operands;

/* The gate is the normal distribution function, or the logistic one of cubic x^3 + linear x. */
typedef struct {
    int32_t count, is_normal;
    float cubic, linear;
} circlet_smooth_relu;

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

/* The run-time values of an update. */
typedef struct {
    float learning_rate;
    float step;     /* counted from 1 */
    uint32_t noise; /* the key of this step's random bits */
} circlet_scalars;

#endif
