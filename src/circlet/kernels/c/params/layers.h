/* Matrix products, convolutions and pools in float32. */

#define CIRCLET_MAX_BLOCK_ROWS 512
#define CIRCLET_MAX_BLOCK_RUNS 64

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
typedef circlet_epilogue_operands circlet_product_operands;

/* A plain matrix product that is stored transposed, so its bias has a value for each row. The rows
 * of the result lie `out_stride` apart. A unit is the product's block_rows. */
typedef struct {
    circlet_product product;
    int32_t out_stride;
    circlet_epilogue epilogue;
} circlet_turned_product;
typedef circlet_epilogue_operands circlet_turned_product_operands;

/* b[depth, column] to zero-padded panels [panel, depth, panel_width]. A unit is a panel. */
typedef struct {
    circlet_axis depth[CIRCLET_PRODUCT_AXES];
    int32_t columns, panel_width, b_column_stride;
} circlet_pack;
typedef circlet_unary_operands circlet_pack_operands;

/* The strides let one phase of a strided gradient run as a plain depthwise convolution. */
typedef struct {
    circlet_window window;
    int32_t filter_row_stride, filter_column_stride;
    int32_t out_image_stride, out_row_stride, out_column_stride;
    int32_t streams; /* the images lie beyond the core's caches */
    circlet_epilogue epilogue;
} circlet_depthwise;
typedef circlet_epilogue_operands circlet_depthwise_operands,
    circlet_depthwise_filter_gradient_operands;

/* Images cut into tiles that give size x size outputs. The first starts at (-top, -left). */
typedef struct {
    int32_t size, tiles_down, tiles_across;
    int32_t height, width, channels, top, left;
    int32_t is_gradient; /* the images are an output's gradient, not an input */
    circlet_epilogue epilogue;
} circlet_winograd;
typedef circlet_unary_operands circlet_winograd_split_operands;
typedef circlet_epilogue_operands circlet_winograd_join_operands;

/* Winograd's transforms and products in one, on `block_tiles` at a time. In the scratch their
 * values at one point take `point_size`. A convolution's unit is one such block. A filter
 * gradient's is one of `parts` of the tiles. */
typedef struct {
    circlet_winograd in, out;
    int32_t tiles, block_tiles, point_size, panel_width, streams, parts;
} circlet_winograd_blocks;
typedef circlet_epilogue_operands circlet_winograd_convolve_operands,
    circlet_winograd_correlate_operands;

typedef circlet_unary_operands circlet_max_pool_operands, circlet_max_pool_choice_operands;

typedef enum { CIRCLET_UNPOOL_X, CIRCLET_UNPOOL_DY, CIRCLET_UNPOOL_OUT } circlet_unpool_operands;
typedef circlet_unpool_operands circlet_max_pool_gradient_operands;

typedef enum { CIRCLET_ROUTE_DY, CIRCLET_ROUTE_CHOICES, CIRCLET_ROUTE_OUT } circlet_route_operands;
typedef circlet_route_operands circlet_max_pool_route_operands;
