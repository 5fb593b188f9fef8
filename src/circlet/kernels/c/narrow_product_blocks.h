/* Widening a b that is quantized in blocks to a run of a panel, [step, column]. */
#define QUAD_WORDS 4
#define STAGED_VALUES 64
#define ROWS_AHEAD 16

/* How many codes lie in the words that are read at once. */
CIRCLET_INLINE int32_t quad_codes(const int type) { return QUAD_WORDS * 32 / code_bits(type); }

/* Into the first lanes. The others are never used. */
CIRCLET_INLINE vec load_quad(const uint8_t *from) {
#if defined(__x86_64__) && LANES == 16
    return (vec)_mm512_zextsi128_si512(_mm_loadu_si128((const __m128i *)from));
#elif defined(__x86_64__) && LANES == 8
    return (vec)_mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)from));
#else
    ivec words = {0};
    memcpy(&words, from, QUAD_WORDS * sizeof(int32_t));
    return (vec)words;
#endif
}

/* Which of a quad's values a word's code stands for. */
CIRCLET_INLINE int place_in_quad(int word, int code, const int type) {
    if (type == CIRCLET_STORED_GGML_Q4_0) return code % 2 * GGML_HALF_BLOCK + 4 * word + code / 2;
    return word * (32 / code_bits(type)) + code;
}

/* Of listed values that lie `stride` apart. Lanes after the `last` repeat it. */
CIRCLET_INLINE vec gather_listed(const void *list, size_t first, size_t stride, int last,
                                 int is_half) {
    vec values = v_zero();
    if (is_half) {
        uint16_t halves[LANES];
        UNROLL for (int i = 0; i < LANES; first += i < last ? stride : 0, i++)
            memcpy(halves + i, (const char *)list + 2 * first, sizeof *halves);
        return v_load_float16(halves);
    }
    UNROLL for (int i = 0; i < LANES; first += i < last ? stride : 0, i++)
        values[i] = ((const float *)list)[first];
    return values;
}

/* That of one block and of those below it. */
CIRCLET_INLINE vector_grid grid_down(const narrow_weight *w, size_t block, int last,
                                     const int type) {
    const size_t across = (size_t)w->form.blocks.across, halves = ggml_block_bytes(type) / 2;
    const int is_half = w->form.blocks.has_half_scales;
    vector_grid grid;
    grid.scale = is_ggml(type) ? gather_listed(w->values, block * halves, across * halves, last, 1)
                               : gather_listed(w->scales, block, across, last, is_half);
    grid.zero_point = v_splat((float)w->form.blocks.zero_point);
    if (w->form.has_zero_points) {
        const size_t first = (size_t)w->form.channels + block;
        grid.zero_point = gather_listed(w->scales, first, across, last, is_half);
    }
    return grid;
}

/* Each lane takes a row of the matrix. Only the packed words are transposed: every vector of a
 * word's codes is then a shift and a mask away. */
CIRCLET_INLINE void widen_quads(float *to, int32_t width, const narrow_weight *weight, int32_t row,
                                int32_t column, int32_t quads, int last, const int type) {
    const narrow_weight w = *weight; /* so that no store can change it */
    const int bits = code_bits(type);
    const size_t stride = byte_of(position_of(&w, 1, 0), type) - byte_of(0, type);
    const ivec flips = flips_of(&w);
    size_t position = position_of(&w, row, column), block = (size_t)block_of(&w, row, column);
    int32_t left_in_block = w.form.run - column % w.form.run;
    for (; quads; quads--, position += (size_t)quad_codes(type), to += quad_codes(type) * width) {
        const uint8_t *from = (const uint8_t *)w.values + byte_of(position, type);
        const vector_grid grid = grid_down(&w, block, last, type);
        vec square[LANES];
        UNROLL for (int i = 0; i < LANES; from += i < last ? stride : 0, i++) {
            square[i] = load_quad(from);
            PREFETCH((const void *)((uintptr_t)from + ROWS_AHEAD * stride));
        }
        v_transpose(square);
        UNROLL for (int word = 0; word < QUAD_WORDS; word++) {
            const uvec packed = (uvec)((ivec)square[word] ^ flips);
            UNROLL for (int code = 0; code < 32 / bits; code++) {
                const ivec codes = (ivec)(packed >> code * bits & (uint32_t)code_mask(type));
                v_store(to + place_in_quad(word, code, type) * width,
                        on_grid(v_to_floats(codes), grid));
            }
        }
        left_in_block -= quad_codes(type);
        if (left_in_block) continue;
        left_in_block = w.form.run;
        block++;
    }
}

/* Steps [first, end) of columns that are contiguous, by way of a transposition. */
CIRCLET_OUTLINE void widen_staged(const narrow_matrix *b, const narrow_run *run, int32_t first,
                                  int32_t end) {
    float staged[LANES * STAGED_VALUES];
    for (int32_t c = 0; c < run->columns; c += LANES) {
        const int32_t columns = min_int(LANES, run->columns - c);
        for (int32_t step = first; step < end; step += STAGED_VALUES) {
            const int32_t count = min_int(STAGED_VALUES, end - step);
            for (int32_t i = 0; i < columns; i++) {
                widen_line(staged + i * STAGED_VALUES, &b->weight,
                           run->at + (c + i) * b->column.value + step, &b->step, count);
            }
            transpose_matrix(run->to + step * run->width + c, run->width, staged, STAGED_VALUES,
                             count, columns, 1);
        }
    }
}

/* The steps go along the matrix's rows, as in a layer's forward pass. */
CIRCLET_INLINE void widen_along_rows(const narrow_matrix *b, const narrow_run *run,
                                     const int type) {
    const narrow_weight *w = &b->weight;
    const circlet_blocks blocks = w->form.blocks;
    const int32_t row = (int32_t)run->at / blocks.length, column = (int32_t)run->at % blocks.length;
    const int32_t quad = quad_codes(type), head = (quad - column % quad) % quad;
    const int32_t quads = max_int(run->steps - head, 0) / quad;
    const int is_regular = blocks.down == 1 && w->form.run % quad == 0 && blocks.stride % quad == 0;
    const int is_in_rows = b->column.value == blocks.length && column + run->steps <= blocks.length;
    if (!(is_regular && is_in_rows && quads)) {
        widen_staged(b, run, 0, run->steps);
        return;
    }
    for (int32_t c = 0; c < run->columns; c += LANES) {
        float *to = run->to + head * run->width + c;
        if (run->columns - c >= LANES) {
            widen_quads(to, run->width, w, row + c, column + head, quads, LANES - 1, type);
        } else {
            widen_quads(to, run->width, w, row + c, column + head, quads, run->columns - c - 1,
                        type);
        }
    }
    if (head) widen_staged(b, run, 0, head);
    if (head + quads * quad < run->steps) widen_staged(b, run, head + quads * quad, run->steps);
}

/* A vector from each of `steps` rows of the matrix, one below the other. */
CIRCLET_INLINE void widen_vectors_down(float *to, int32_t width, const narrow_weight *weight,
                                       int32_t row, int32_t column, int32_t steps, const int type) {
    const narrow_weight w = *weight;
    const circlet_blocks blocks = w.form.blocks;
    const size_t position = position_of(&w, row, column);
    const size_t stride = byte_of(position_of(&w, 1, 0), type) - byte_of(0, type);
    const int bit = bit_of(position, type);
    const ivec flips = flips_of(&w);
    size_t at = byte_of(position, type);
    int32_t block = block_of(&w, row, column), left_in_block = blocks.down - row % blocks.down;
    for (; steps; steps--, at += stride, to += width) {
        const vec codes = read_codes((const uint8_t *)w.values + at, bit, flips, type);
        v_store(to, on_grid(codes, grid_in_row(&w, block, w.form.run > 1, type)));
        if (--left_in_block || steps == 1) continue;
        left_in_block = blocks.down;
        block += blocks.across;
    }
}

/* Any other strides. A layer's gradient has its steps go down the matrix's columns. */
CIRCLET_INLINE void widen_across_rows(const narrow_matrix *b, const narrow_run *run,
                                      const int type) {
    const narrow_weight *w = &b->weight;
    const circlet_blocks blocks = w->form.blocks;
    const int32_t row = (int32_t)run->at / blocks.length, column = (int32_t)run->at % blocks.length;
    const int is_regular =
        (w->form.run == 1 || w->form.run % LANES == 0) && blocks.stride % LANES == 0;
    const int goes_down = b->column.value == 1 && b->step.value == blocks.length;
    const int fits = column % LANES == 0 && column + run->columns <= blocks.length;
    int32_t c = 0;
    for (; is_regular && goes_down && fits && c + LANES <= run->columns; c += LANES) {
        widen_vectors_down(run->to + c, run->width, w, row, column + c, run->steps, type);
    }
    for (int32_t step = 0; c < run->columns && step < run->steps; step++) {
        float *to = run->to + step * run->width;
        v_store(to + run->width - LANES, v_zero());
        widen_line(to + c, w, run->at + step * b->step.value + c * b->column.value, &b->column,
                   run->columns - c);
    }
}

CIRCLET_OUTLINE void widen_block_run(const narrow_matrix *b, const narrow_run *run) {
    if (b->step.value == 1) {
        WITH_CONSTANT_BLOCKS(b->weight.form.type, widen_along_rows, b, run)
    } else {
        WITH_CONSTANT_BLOCKS(b->weight.form.type, widen_across_rows, b, run)
    }
}
