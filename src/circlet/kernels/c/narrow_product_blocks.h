/* Widening a b that is quantized in blocks to a run of a panel, [step, column]. */
#define QUAD_WORDS 4
#define STAGED_VALUES 64
#define ROWS_AHEAD 16
#define UNROLL_BY_FOUR _Pragma("GCC unroll 4")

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

/* The scales and zero points of some rows, at one column. */
typedef struct {
    float scales[STAGED_VALUES], zero_points[STAGED_VALUES];
} row_grids;

CIRCLET_OUTLINE void list_down(float *to, const void *list, size_t first, size_t stride,
                               int32_t count, int is_half) {
    int32_t i = 0;
    for (; is_half && i + LANES <= count; i += LANES, first += LANES * stride) {
        v_store(to + i, gather_listed(list, first, stride, LANES - 1, 1));
    }
    for (; is_half && i < count; i++, first += stride) to[i] = half_at(list, 2 * first);
    UNROLL_BY_FOUR for (; i < count; i++, first += stride) to[i] = ((const float *)list)[first];
}

CIRCLET_INLINE void find_row_grids(row_grids *grids, const narrow_weight *w, size_t block,
                                   int32_t count, const int type) {
    const size_t across = (size_t)w->form.blocks.across, halves = ggml_block_bytes(type) / 2;
    const int is_half = w->form.blocks.has_half_scales;
    if (is_ggml(type)) {
        list_down(grids->scales, w->values, block * halves, across * halves, count, 1);
        return;
    }
    list_down(grids->scales, w->scales, block, across, count, is_half);
    if (!w->form.has_zero_points) return;
    list_down(grids->zero_points, w->scales, (size_t)w->form.channels + block, across, count,
              is_half);
}

/* Whole vectors of rows that lie one below the other, each with blocks of its own. */
CIRCLET_INLINE void widen_down(const narrow_run *run, const narrow_weight *w, int32_t row,
                               int32_t column, int32_t columns, const int type) {
    const size_t stride = byte_of(position_of(w, 1, 0), type) - byte_of(0, type);
    const uint8_t *const values = (const uint8_t *)w->values;
    const ptrdiff_t width = run->width;
    const ivec flips = flips_of(w);
    row_grids grids;
    for (int i = 0; i < STAGED_VALUES; i++) grids.zero_points[i] = (float)w->form.blocks.zero_point;
    for (int32_t first = 0; first < run->steps; first += STAGED_VALUES) {
        const int32_t count = min_int(STAGED_VALUES, run->steps - first);
        for (int32_t c = 0, held = -1; c < columns; c += LANES) {
            const int32_t block = block_of(w, row + first, column + c);
            const size_t position = position_of(w, row + first, column + c);
            const int bit = bit_of(position, type);
            size_t at = byte_of(position, type);
            float *to = run->to + first * width + c;
            if (block != held) find_row_grids(&grids, w, (size_t)block, count, type);
            held = block;
            UNROLL_BY_FOUR for (int32_t i = 0; i < count; i++, at += stride, to += width) {
                const vector_grid grid = {v_splat(grids.scales[i]), v_splat(grids.zero_points[i])};
                v_store(to, on_grid(read_codes(values + at, bit, flips, type), grid));
                PREFETCH((const void *)((uintptr_t)values + at + STAGED_VALUES * stride));
            }
        }
    }
}

/* The same where each column has blocks of its own. */
CIRCLET_INLINE void widen_down_blocks(const narrow_run *run, const narrow_weight *w, int32_t row,
                                      int32_t column, int32_t columns, const int type) {
    const size_t stride = byte_of(position_of(w, 1, 0), type) - byte_of(0, type);
    const uint8_t *const values = (const uint8_t *)w->values;
    const int32_t down = w->form.blocks.down, width = run->width;
    const ivec flips = flips_of(w);
    for (int32_t first = 0, count; first < run->steps; first += count) {
        count = min_int(down - (row + first) % down, run->steps - first);
        for (int32_t c = 0; c < columns; c += LANES) {
            const vector_grid grid = grid_in_row(w, block_of(w, row + first, column + c), 0, type);
            size_t at = byte_of(position_of(w, row + first, column + c), type);
            float *to = run->to + first * width + c;
            for (int32_t i = 0; i < count; i++, at += stride, to += width) {
                v_store(to, on_grid(read_codes(values + at, 0, flips, type), grid));
            }
        }
    }
}

/* Any other strides. A layer's gradient has its steps go down the matrix's columns. */
CIRCLET_INLINE void widen_across_rows(const narrow_matrix *b, const narrow_run *run,
                                      const int type) {
    const narrow_weight *w = &b->weight;
    const circlet_blocks blocks = w->form.blocks;
    const int32_t row = (int32_t)run->at / blocks.length, column = (int32_t)run->at % blocks.length;
    const int goes_down = b->column.value == 1 && b->step.value == blocks.length;
    const int is_aligned = column % LANES == 0 && blocks.stride % LANES == 0;
    const int is_regular = goes_down && is_aligned && column + run->columns <= blocks.length;
    int32_t done = is_regular ? run->columns - run->columns % LANES : 0;
    if (blocks.down == 1 && w->form.run % LANES == 0) {
        widen_down(run, w, row, column, done, type);
    } else if (w->form.run == 1 && !is_ggml(type)) {
        widen_down_blocks(run, w, row, column, done, type);
    } else {
        done = 0;
    }
    for (int32_t step = 0; done < run->columns && step < run->steps; step++) {
        float *to = run->to + step * run->width;
        v_store(to + run->width - LANES, v_zero());
        widen_line(to + done, w, run->at + step * b->step.value + done * b->column.value,
                   &b->column, run->columns - done);
    }
}

CIRCLET_OUTLINE void widen_block_run(const narrow_matrix *b, const narrow_run *run) {
    if (b->step.value == 1) {
        WITH_CONSTANT_BLOCKS(b->weight.form.type, widen_along_rows, b, run)
    } else {
        WITH_CONSTANT_BLOCKS(b->weight.form.type, widen_across_rows, b, run)
    }
}
