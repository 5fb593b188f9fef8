/* Reading a frozen weight in the type that its file stores. */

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

/* The c of the last depth axis is its scale stride. b starts at `offset`, and is always packed. */
typedef struct {
    circlet_product product;
    circlet_narrow form;
    int32_t offset, column_scale_stride;
} circlet_narrow_product;
typedef circlet_narrow_operands circlet_narrow_product_operands;

/* The filter starts at `offset`. A unit is `strip` channels. */
typedef struct {
    circlet_depthwise depthwise;
    circlet_narrow form;
    int32_t offset, channel_stride, channel_scale_stride, strip;
} circlet_narrow_depthwise;
typedef circlet_narrow_operands circlet_narrow_depthwise_operands;

typedef enum {
    CIRCLET_NARROW_GATHER_TABLE,
    CIRCLET_NARROW_GATHER_INDICES,
    CIRCLET_NARROW_GATHER_OUT,
    CIRCLET_NARROW_GATHER_FAULT,
    CIRCLET_NARROW_GATHER_SCALES
} circlet_narrow_gather_operands;

/* out[list, count, inner]. Each axis's b steps the table, which starts at `offset`. A list's a
 * steps the indices, and the c of the last inner axis is its scale stride. */
typedef struct {
    circlet_axis lists[CIRCLET_MAX_AXES];
    circlet_axis inner[CIRCLET_PRODUCT_AXES];
    circlet_narrow form;
    int32_t offset, rows, row_stride, count;
} circlet_narrow_gather;

typedef enum { CIRCLET_WHOLE_X, CIRCLET_WHOLE_OUT, CIRCLET_WHOLE_SCALES } circlet_whole_operands;

typedef struct {
    int32_t count;
    circlet_narrow form;
} circlet_narrow_widen;
typedef circlet_whole_operands circlet_narrow_widen_operands;
