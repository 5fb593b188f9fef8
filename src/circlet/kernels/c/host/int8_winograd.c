/* 3x3 convolutions on int8 by Winograd's F(2x2, 3x3), for sets without dot products of bytes. It
 * follows int8_convolution.c in its unit, and uses that file's plane and tiles.
 *
 * The filters' transform is doubled along each axis, so all values are whole and fit int16. The
 * sums come out four times as large, and exact. The filters are 16 packed 1x1 ones, one for each
 * point. A *square* is 2x2 output pixels, and a block has whole squares. */
#define POINTS 16
#define POINT_OF_SUMS 5 /* there each filter is the sum of its taps */
#define SQUARE_VECTORS (BATCH_VECTORS / 2)
#define SKEW_BYTES 64 /* so that squares do not share their sets in the cache */

typedef ivec point_sums[SQUARE_VECTORS + SURPLUS_VECTORS];

CIRCLET_INLINE void mix_inputs(hvec *d, const int step) {
    const hvec second = d[step], third = d[2 * step];
    d[0] -= third;
    d[step] = second + third;
    d[2 * step] = third - second;
    d[3 * step] = second - d[3 * step];
}

/* From the 4x4 inputs at `from` to a square's points, each of which takes `room` bytes. */
CIRCLET_INLINE void split_square(char *to, ptrdiff_t room, const char *from, ptrdiff_t pitch,
                                 ptrdiff_t pixel_bytes) {
    for (ptrdiff_t at = 0; at < room; at += QUAD_BYTES) {
        hvec d[POINTS];
        UNROLL for (int x = 0; x < 4; x++) {
            UNROLL for (int y = 0; y < 4; y++)
                d[4 * y + x] = (hvec)load_words(from + at + y * pitch + x * pixel_bytes);
            mix_inputs(d + x, 4);
        }
        char *point = to + at;
        UNROLL for (int y = 0; y < 4; y++) {
            mix_inputs(d + 4 * y, 1);
            UNROLL for (int x = 0; x < 4; x++, point += room) {
                OPAQUE(point); /* or each address would take a register */
                store_words(point, (ivec)d[4 * y + x]);
            }
        }
    }
}

/* One vector of a square's sums, to its upper and its lower row of pixels. */
CIRCLET_INLINE void join_square(ivec rows[2][BATCH_VECTORS], int to, point_sums *sums, int from,
                                int vectors, ivec start) {
    uvec halves[2][4];
    UNROLL for (int x = 0; x < 4; x++) {
        const uvec second = (uvec)sums[4 + x][from], third = (uvec)sums[8 + x][from];
        halves[0][x] = second + third + (uvec)sums[x][from];
        halves[1][x] = second - third - (uvec)sums[12 + x][from];
    }
    UNROLL for (int y = 0; y < 2; y++) {
        const uvec *h = halves[y];
        rows[y][to] = i_add((ivec)(h[1] + h[2] + h[0]) >> 2, start);
        rows[y][to + vectors] = i_add((ivec)(h[1] - h[2] - h[3]) >> 2, start);
    }
}

/* What the squares of a block need for one panel of columns. */
typedef struct {
    block_inputs inputs; /* of the first point, with starts of zero */
    ivec starts[4];
    ending ending;
    ptrdiff_t room, point_step; /* from a point's inputs to the next's, and from its filters */
    int32_t first;
} square_panel;

CIRCLET_INLINE void multiply_points(point_sums *sums, const square_panel *s, int32_t square,
                                    int count, const int vectors, const int used) {
    block_inputs t = s->inputs;
    UNROLL for (int j = 0; j < 4; j++)
        t.starts[j] = i_splat(0);
    for (int point = 0; point < POINTS; point++, t.plane += s->room, t.weights += s->point_step) {
        convolve_rows(sums[point], &t, t.pixels + square, count, vectors, used);
    }
}

CIRCLET_OUTLINE void multiply_squares(point_sums *sums, const square_panel *s, int32_t square,
                                      int count) {
    const int used = divide_up(s->ending.columns, LANES);
    if (PANEL_VECTORS == 4 && used == 4) {
        multiply_points(sums, s, square, count, 4, 4);
    } else if (PANEL_VECTORS == 4 && used == 3) {
        multiply_points(sums, s, square, count, 4, 3);
    } else if (used == 2) {
        multiply_points(sums, s, square, count, 2, 2);
    } else {
        multiply_points(sums, s, square, count, 1, 1);
    }
}

CIRCLET_OUTLINE void convolve_squares(const square_panel *s, const circlet_int8_layer *p,
                                      const output_block *b, void *out) {
    const int32_t across = divide_up(b->width, 2), squares = divide_up(b->rows, 2) * across;
    const int vectors = s->ending.vectors, most = SQUARE_VECTORS / vectors;
    point_sums sums[POINTS];
    ivec rows[2][BATCH_VECTORS];
    int32_t y = 0, x = 0;
    for (int32_t square = 0; square < squares; square += most) {
        const int count = min_int(most, squares - square);
        multiply_squares(sums, s, square, count);
        for (int done = 0; done < count;) { /* a row of squares at a time */
            const int some = min_int(count - done, across - x / 2);
            for (int j = 0; j < vectors; j++) {
                for (int i = 0; i < some; i++) {
                    join_square(rows, 2 * i * vectors + j, sums, (done + i) * vectors + j, vectors,
                                s->starts[j]);
                }
            }
            for (int i = 0; i < min_int(2, b->rows - y); i++) {
                const ptrdiff_t pixel = b->first_pixel + (y + i) * p->window.out_width + x;
                round_batch(&s->ending, rows[i], min_int(2 * some, b->width - x), out,
                            pixel * p->columns + s->first, p->columns);
            }
            done += some;
            x += 2 * some;
            if (x >= b->width) {
                x = 0;
                y += 2;
            }
        }
    }
}

CIRCLET_INLINE void start_squares(square_panel *s, const circlet_int8_layer *p,
                                  void *const *operands, int32_t first) {
    void *at_sums[CIRCLET_MAX_OPERANDS];
    memcpy(at_sums, operands, (CIRCLET_LAYER_FACTORS + 1) * sizeof *operands);
    at_sums[CIRCLET_LAYER_FILTERS] =
        (char *)operands[CIRCLET_LAYER_FILTERS] + POINT_OF_SUMS * s->point_step;
    memset(s->inputs.starts, 0, sizeof s->starts);
    start_panel(&s->inputs, &s->ending, p, at_sums, first);
    memcpy(s->starts, s->inputs.starts, sizeof s->starts);
    s->inputs.weights -= POINT_OF_SUMS * s->point_step;
    s->first = first;
}

/* The scratch has the two tables, then from `plane_start` the points, and then the plane. */
CIRCLET_KERNEL(int8_winograd) {
    const circlet_int8_blocks *p = (const circlet_int8_blocks *)params;
    const int32_t channels = p->layer.window.channels, words = divide_up(channels, 2);
    const int32_t panels = divide_up(p->layer.columns, PANEL_VECTORS * LANES);
    const int32_t room = divide_up(words, LANES) * QUAD_BYTES, size = POINTS * room + SKEW_BYTES;
    const int32_t squares = p->rows * p->width / 4;
    char *points = (char *)scratch + p->plane_start, *plane = points + (ptrdiff_t)squares * size;
    int32_t *offsets = list_offsets((int32_t *)scratch, 1, 0, squares, size);
    square_panel s;
    offsets = list_offsets(offsets, 1, 0, BATCH_VECTORS, 0);
    list_offsets(offsets, 1, 0, words + 1, 4);
    s.inputs.plane = points;
    s.inputs.pixels = (const int32_t *)scratch;
    s.inputs.offsets = offsets;
    s.inputs.words = words;
    s.room = room;
    s.point_step = (ptrdiff_t)divide_up(p->layer.columns, LANES) * (1 + words) * QUAD_BYTES;
    for (int32_t unit = begin; unit < end;) {
        const output_block b =
            block_at(p, (const int8_t *)operands[CIRCLET_LAYER_X], unit / panels);
        output_block whole = b;
        char *to = points;
        whole.rows += b.rows % 2;
        whole.width += b.width % 2;
        stage_plane(plane, p, &whole);
        for (ptrdiff_t y = 0; y < b.rows; y += 2) {
            for (ptrdiff_t x = 0; x < b.width; x += 2, to += size) {
                split_square(to, room, plane + y * p->pitch + 2 * x * channels, p->pitch,
                             2 * channels);
            }
        }
        for (int32_t panel = unit % panels; panel < panels && unit < end; panel++, unit++) {
            if (panels > 1 || unit == begin) {
                start_squares(&s, &p->layer, operands, panel * PANEL_VECTORS * LANES);
            }
            convolve_squares(&s, &p->layer, &b, operands[CIRCLET_LAYER_OUT]);
        }
    }
}
