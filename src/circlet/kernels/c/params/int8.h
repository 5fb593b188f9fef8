/* The kernels on quantized values. */

#define CIRCLET_INT8_BATCH 48
#define CIRCLET_HELIUM_COLUMNS 16
#define CIRCLET_TILE_FILTERS 32

/* An int8 result is rounded as in LiteRT or onnxruntime, gets this zero point, and is clamped. */
typedef struct {
    int32_t zero_point, lowest, highest, rounds_as_onnx;
} circlet_int8_output;

/* multiplier / 2^31 * 2^exponent. For ONNX's rounding, the multiplier is a float's bits. */
typedef struct {
    int32_t multiplier, exponent;
} circlet_factor;

/* The bias may be null. */
typedef enum {
    CIRCLET_LAYER_X,
    CIRCLET_LAYER_FILTERS,
    CIRCLET_LAYER_OUT,
    CIRCLET_LAYER_BIAS,
    CIRCLET_LAYER_FACTORS
} circlet_layer_operands;

/* The window's channels are the input's, and `columns` the output's. */
typedef struct {
    circlet_window window;
    int32_t columns, groups, input_zero_point, filter_zero_point;
    int32_t depth, patch_stride, block_rows; /* a patch's values, its room, and patches per unit */
    int32_t is_pointwise, scales_exactly;
    int32_t gives_sums; /* as int32, so there is no bias and there are no factors */
    circlet_int8_output output;
} circlet_int8_layer;
typedef circlet_layer_operands circlet_int8_layer_operands, circlet_int8_depthwise_operands,
    circlet_int8_tiles_operands, circlet_int8_tiles_double_operands,
    circlet_int8_tiles_onnx_operands, circlet_int8_tiles_sums_operands,
    circlet_helium_depthwise_operands, circlet_helium_nine_taps_operands;

/* A layer in blocks of `rows` by `width` output pixels; see int8_blocks.h. A step is how many of
 * the plane's rows or columns lie between two pixels, or between two stacks of taps. */
typedef struct {
    circlet_int8_layer layer;
    int32_t rows, width, row_step, column_step, stack_step;
    int32_t plane_start, pitch; /* in bytes */
} circlet_int8_blocks;
typedef circlet_layer_operands circlet_int8_convolution_operands, circlet_int8_stacks_operands,
    circlet_int8_winograd_operands;

typedef struct {
    int32_t columns, runs, run, zero_point;
} circlet_int8_pack;
typedef circlet_unary_operands circlet_int8_pack_operands;

/* A depthwise layer in strips of `width` output columns, and in bands of so many output rows. */
typedef struct {
    circlet_int8_layer layer;
    int32_t width, plane_rows, cell_rows;
} circlet_int8_strips;
typedef circlet_layer_operands circlet_int8_cells_operands, circlet_int8_cells_onnx_operands,
    circlet_int8_planes_operands, circlet_int8_planes_onnx_operands;

typedef struct {
    circlet_int8_layer layer;
    int32_t block_columns; /* of a unit: a multiple of CIRCLET_HELIUM_COLUMNS */
} circlet_helium_layer;
typedef circlet_layer_operands circlet_helium_convolution_operands, circlet_helium_dense_operands,
    circlet_helium_pointwise_operands;

typedef struct {
    circlet_window window;
    int32_t averages, file_bias;
    float scale;
    circlet_int8_output output;
} circlet_int8_pool;
typedef circlet_unary_operands circlet_int8_pool_operands;

typedef struct {
    int32_t count, inner, input_zero_point;
    circlet_factor factor;
    circlet_int8_output output;
} circlet_int8_mean;
typedef circlet_unary_operands circlet_int8_mean_operands;

typedef enum {
    CIRCLET_LSTM_X,
    CIRCLET_LSTM_WEIGHTS,
    CIRCLET_LSTM_RECURRENT,
    CIRCLET_LSTM_BIASES,
    CIRCLET_LSTM_OUT
} circlet_lstm_operands;

/* The gates are input, forget, cell and output; the first may be left out. A cell is an int16 with
 * `cell_point` bits after the point. */
typedef struct {
    int32_t steps, features, cells, first_gate, input_zero_point, zero_point;
    int32_t cell_point, lowest_cell, highest_cell;
    circlet_factor input_factors[4], state_factors[4], output_factor;
} circlet_int8_lstm;
typedef circlet_lstm_operands circlet_int8_lstm_operands;

/* The factors are those of a, b and the result. ONNX's sums and products add `offset`. */
typedef struct {
    int32_t function, rank;
    circlet_axis axis[CIRCLET_MAX_AXES];
    int32_t zero_points[2];
    circlet_factor factors[3];
    float offset;
    circlet_int8_output output;
} circlet_int8_map;
typedef circlet_map_operands circlet_int8_map_operands, circlet_int8_sum_operands,
    circlet_int8_add_runs_operands, circlet_int8_multiply_runs_operands;

typedef enum { CIRCLET_LOOKUP_X, CIRCLET_LOOKUP_TABLE, CIRCLET_LOOKUP_OUT } circlet_lookup_operands;
typedef circlet_lookup_operands circlet_int8_table_operands;

typedef struct {
    int32_t count;
    float scale;
    circlet_int8_output output;
} circlet_quantize;
typedef circlet_unary_operands circlet_quantize_operands;

typedef struct {
    int32_t count;
    float scale, zero_point;
} circlet_dequantize;
typedef circlet_unary_operands circlet_dequantize_operands;
