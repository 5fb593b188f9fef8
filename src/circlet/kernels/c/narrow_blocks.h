/* Reading a matrix that is quantized in blocks. See circlet_blocks. */

#define WITH_CONSTANT_BLOCKS(type, function, ...)                                                  \
    switch (type) {                                                                                \
    case CIRCLET_STORED_BLOCKS_2: function(__VA_ARGS__, CIRCLET_STORED_BLOCKS_2); break;           \
    case CIRCLET_STORED_BLOCKS_4: function(__VA_ARGS__, CIRCLET_STORED_BLOCKS_4); break;           \
    case CIRCLET_STORED_BLOCKS_8: function(__VA_ARGS__, CIRCLET_STORED_BLOCKS_8); break;           \
    case CIRCLET_STORED_GGML_Q4_0: function(__VA_ARGS__, CIRCLET_STORED_GGML_Q4_0); break;         \
    case CIRCLET_STORED_GGML_Q8_0: function(__VA_ARGS__, CIRCLET_STORED_GGML_Q8_0); break;         \
    }

/* A block of GGML is a float16 scale and then its codes. Q4_0 has the first half of them in the low
 * bits of its bytes, and the second half in the high bits. */
#define GGML_BLOCK 32
#define GGML_HALF_BLOCK 16
#define GGML_SCALE_BYTES 2

CIRCLET_INLINE int has_blocks(const int type) { return type >= CIRCLET_STORED_BLOCKS_2; }
CIRCLET_INLINE int is_ggml(const int type) { return type >= CIRCLET_STORED_GGML_Q4_0; }

CIRCLET_INLINE int code_bits(const int type) {
    if (type == CIRCLET_STORED_BLOCKS_2) return 2;
    return type == CIRCLET_STORED_BLOCKS_4 || type == CIRCLET_STORED_GGML_Q4_0 ? 4 : 8;
}

CIRCLET_INLINE int code_mask(const int type) { return (1 << code_bits(type)) - 1; }

CIRCLET_INLINE size_t ggml_block_bytes(const int type) {
    return GGML_SCALE_BYTES + GGML_BLOCK * code_bits(type) / 8;
}

/* A position counts codes from the start of the matrix, with the padding of its rows. */
CIRCLET_INLINE size_t position_of(const narrow_weight *w, int32_t row, int32_t column) {
    return (size_t)row * (size_t)w->form.blocks.stride + (size_t)column;
}

CIRCLET_INLINE size_t byte_of(size_t position, const int type) {
    if (!is_ggml(type)) return position / (8 / code_bits(type));
    const size_t codes = position / GGML_BLOCK * ggml_block_bytes(type) + GGML_SCALE_BYTES;
    return codes + position % (GGML_BLOCK * code_bits(type) / 8);
}

/* Where in its byte a code begins. */
CIRCLET_INLINE int bit_of(size_t position, const int type) {
    if (type == CIRCLET_STORED_GGML_Q4_0) return position & GGML_HALF_BLOCK ? 4 : 0;
    return (int)(position % (8 / code_bits(type))) * code_bits(type);
}

CIRCLET_INLINE int32_t block_of(const narrow_weight *w, int32_t row, int32_t column) {
    return row / w->form.blocks.down * w->form.blocks.across + column / w->form.run;
}

CIRCLET_INLINE float half_at(const void *bytes, size_t at) {
    uint16_t half;
    memcpy(&half, (const char *)bytes + at, sizeof half);
    return float_of_half(half);
}

CIRCLET_INLINE float listed_value(const narrow_weight *w, size_t index) {
    return w->form.blocks.has_half_scales ? half_at(w->scales, 2 * index) : w->scales[index];
}

CIRCLET_INLINE float block_scale(const narrow_weight *w, int32_t block, const int type) {
    if (is_ggml(type)) return half_at(w->values, (size_t)block * ggml_block_bytes(type));
    return listed_value(w, (size_t)block);
}

CIRCLET_INLINE float block_zero_point(const narrow_weight *w, int32_t block) {
    if (!w->form.has_zero_points) return (float)w->form.blocks.zero_point;
    return listed_value(w, (size_t)w->form.channels + (size_t)block);
}

CIRCLET_INLINE float block_value(const narrow_weight *w, size_t position, int32_t block,
                                 const int type) {
    const int byte = ((const uint8_t *)w->values)[byte_of(position, type)] ^ w->form.blocks.flip;
    const float code = (float)(byte >> bit_of(position, type) & code_mask(type));
    return (code - block_zero_point(w, block)) * block_scale(w, block, type);
}

#if LANES > 1
/* A word whose bytes are all the weight's `flip`. */
CIRCLET_INLINE ivec flips_of(const narrow_weight *w) {
    return i_splat((int32_t)((uint32_t)w->form.blocks.flip * 0x01010101u));
}

/* The codes from a position on that is a multiple of LANES, and has this byte and bit. */
CIRCLET_INLINE vec read_codes(const uint8_t *from, int bit, ivec flips, const int type) {
    const int bits = code_bits(type);
    ivec codes = {0}, lanes = {0};
    UNROLL for (int i = 0; i < LANES; i++)
        lanes[i] = i;
    if (is_ggml(type) || bits == 8) {
        codes = v_load_bytes((const int8_t *)from, LANES) ^ flips;
        if (bits < 8) codes >>= bit;
    } else {
        int32_t words[2] = {0, 0};
        memcpy(words, from, (size_t)(LANES * bits / 8));
        codes = i_splat(words[0]);
        if (LANES * bits > 32) codes ^= (lanes * bits >= 32) & (codes ^ words[1]);
        codes = (codes ^ flips) >> (lanes * bits & 31);
    }
    return v_to_floats(codes & code_mask(type));
}

CIRCLET_INLINE vec listed_vector(const narrow_weight *w, size_t index) {
    if (!w->form.blocks.has_half_scales) return v_load(w->scales + index);
    return v_load_float16((const uint16_t *)(const void *)w->scales + index);
}

/* That of a vector in a row: it lies within one block, or else each lane has a block of its own. */
CIRCLET_INLINE vector_grid grid_in_row(const narrow_weight *w, int32_t block, int is_one_block,
                                       const int type) {
    vector_grid grid;
    if (is_one_block || is_ggml(type)) {
        grid.scale = v_splat(block_scale(w, block, type));
        grid.zero_point = v_splat(block_zero_point(w, block));
        return grid;
    }
    grid.scale = listed_vector(w, (size_t)block);
    grid.zero_point = w->form.has_zero_points
                          ? listed_vector(w, (size_t)w->form.channels + (size_t)block)
                          : v_splat((float)w->form.blocks.zero_point);
    return grid;
}
#endif

CIRCLET_INLINE void widen_in_row(float *to, const narrow_weight *w, int32_t row, int32_t column,
                                 int32_t count, const int type) {
    const int32_t run = w->form.run;
    size_t position = position_of(w, row, column);
    int32_t block = block_of(w, row, column), left_in_block = run - column % run;
    for (int32_t done; count; count -= done, to += done, position += (size_t)done) {
        done = 1;
#if LANES > 1
        if (count >= LANES && position % LANES == 0 && (run == 1 || left_in_block >= LANES)) {
            const uint8_t *from = (const uint8_t *)w->values + byte_of(position, type);
            const vec codes = read_codes(from, bit_of(position, type), flips_of(w), type);
            v_store(to, on_grid(codes, grid_in_row(w, block, run > 1, type)));
            done = LANES;
        }
#endif
        if (done == 1) *to = block_value(w, position, block, type);
        left_in_block -= done;
        if (left_in_block > 0) continue;
        block += run == 1 ? done : 1;
        left_in_block = run;
    }
}

/* `at` and `stride` count the matrix's own values, without the padding. */
CIRCLET_INLINE void widen_block_line(float *to, const narrow_weight *w, ptrdiff_t at,
                                     ptrdiff_t stride, int32_t count, const int type) {
    const int32_t length = w->form.blocks.length;
    for (int32_t done; count; count -= done, to += done, at += done * stride) {
        const int32_t row = (int32_t)at / length, column = (int32_t)at % length;
        done = stride == 1 ? min_int(count, length - column) : 1;
        widen_in_row(to, w, row, column, done, type);
    }
}
