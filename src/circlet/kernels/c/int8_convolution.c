/* Convolutions and dense layers on int8 for hosts, with packed filters. See int8_blocks.h.
 *
 * The filters are [vector of columns, 1 + words, LANES]. First comes each filter's sum. Then each
 * row of its taps is a run of words, filled up with zeros. */
#include "int8_blocks.h"

#define VALUE_BYTES (4 / WORD_VALUES)
#define SURPLUS_VECTORS 8
#define PANEL_VECTORS (VECTOR_REGISTERS / 8)

/* It may write up to a vector too much. */
CIRCLET_INLINE void stage_values(char *to, const int8_t *from, int32_t count, const int8_t *end) {
    for (int32_t i = 0; i < count; i += WORD_VALUES * LANES, to += QUAD_BYTES) {
#ifdef DOTS_BYTES
        store_words(to, (ivec)(load_quad(from + i, end - from - i) ^ splat_quad(STAGED_OFFSET)));
#else
        if (__builtin_expect(end - from - i >= HALVES, 1)) {
            store_words(to, i_widen_bytes(from + i, HALVES));
        } else {
            store_words(to, i_widen_bytes(from + i, count - i));
        }
#endif
    }
}

/* Where a window skips inputs, the plane has those of each pixel's taps side by side. */
CIRCLET_INLINE int lies_as_in_image(int32_t taps, int32_t stride, int32_t dilation) {
    return dilation == 1 && stride <= taps;
}

CIRCLET_INLINE void stage_row(char *to, const circlet_window *w, const output_block *b,
                              const int8_t *row, int32_t columns, ivec padding) {
    const int32_t channels = w->channels, size = channels * VALUE_BYTES;
    if (lies_as_in_image(w->taps_across, w->stride_across, w->dilation_across)) {
        const span inside = columns_inside(w, b, columns);
        fill_words(to, inside.first * size, padding);
        if (inside.first < inside.end) {
            stage_values(to + inside.first * size, row + (b->left + inside.first) * channels,
                         (inside.end - inside.first) * channels, b->end);
        }
        fill_words(to + inside.end * size, (columns - inside.end) * size, padding);
        return;
    }
    for (int32_t pixel = 0; pixel < b->width; pixel++) {
        for (int32_t tap = 0; tap < w->taps_across; tap++, to += size) {
            const int32_t x = b->left + pixel * w->stride_across + tap * w->dilation_across;
            if (x >= 0 && x < w->in_width) {
                stage_values(to, row + x * channels, channels, b->end);
            } else {
                fill_words(to, size, padding);
            }
        }
    }
}

CIRCLET_OUTLINE void stage_plane(char *to, const circlet_int8_blocks *p,
                                 const output_block *block) {
    const circlet_window w = p->layer.window;
    const output_block b = *block;
    const ivec padding = splat_staged(p->layer.input_zero_point);
    const int32_t columns = (b.width - 1) * p->column_step + w.taps_across;
    for (int32_t y = 0; y < b.rows; y++) {
        /* The earlier taps read rows that the pixels above have staged. */
        for (int32_t tap = y ? w.taps_down - p->row_step : 0; tap < w.taps_down; tap++) {
            const int8_t *row =
                input_row(&w, &b, b.top + y * w.stride_down + tap * w.dilation_down);
            if (row) {
                stage_row(to, &w, &b, row, columns, padding);
            } else {
                fill_words(to, p->pitch, padding);
            }
            to += p->pitch;
        }
    }
}

/* Of `vectors` in a row of the batch, only the first `used` may have columns. */
CIRCLET_INLINE void convolve_tile(ivec *out, const block_inputs *t, const int32_t *pixels,
                                  const int rows, const int vectors, const int used) {
    const ptrdiff_t next = (ptrdiff_t)(1 + t->words) * QUAD_BYTES;
    const char *inputs[8], *filter = t->weights + QUAD_BYTES;
    const int32_t *offset = t->offsets, *end = offset + t->words;
    const int ahead = LOADS_AHEAD * (used == 4 ? 2 : rows);
    ivec sums[8][4];
    UNROLL for (int i = 0; i < rows; i++) {
        inputs[i] = t->plane + pixels[i];
        OPAQUE(inputs[i]); /* or each load would add the plane again */
        UNROLL for (int j = 0; j < used; j++)
            sums[i][j] = t->starts[j];
    }
    ptrdiff_t at = *offset;
    do {
        one_word words[8];
        ivec weights[4];
        UNROLL for (int i = 0; i < ahead; i++) {
            words[i] = load_word(inputs[i] + at);
            KEEP_LOADED(words[i]);
        }
        UNROLL for (int j = 0; j < used; j++) {
            weights[j] = load_words(filter + j * next);
            KEEP_LOADED(weights[j]);
        }
        UNROLL for (int i = 0; i < rows; i++) {
            if (i + ahead < rows) {
                words[i + ahead] = load_word(inputs[i + ahead] + at);
                KEEP_LOADED(words[i + ahead]);
            }
            dot_word(sums[i], words[i], weights, used);
        }
        at = offset[1];
        filter += QUAD_BYTES;
    } while (++offset < end);
    UNROLL for (int i = 0; i < rows; i++) {
        UNROLL for (int j = 0; j < vectors; j++)
            out[i * vectors + j] = sums[i][j < used ? j : 0];
    }
}

#if defined(DOTS_BYTES) && LANES == 16
#ifdef __clang__
#define UNROLL_SLIDE UNROLL
#else /* a tile reads 18 pixels, and UNROLL stops at 16 */
#define UNROLL_SLIDE _Pragma("GCC unroll 32")
#endif

/* A narrow tile would wait for its inputs. So where neighbours in a row share theirs, each word is
 * loaded once for the three pixels that read it. */
CIRCLET_INLINE void slide_tile(ivec *out, const block_inputs *t, int32_t pixel, const int rows,
                               const int vectors) {
    const ptrdiff_t next = (ptrdiff_t)(1 + t->words) * QUAD_BYTES, each = t->sliding_words;
    ivec sums[16][2];
    UNROLL for (int i = 0; i < rows; i++) {
        UNROLL for (int j = 0; j < vectors; j++)
            sums[i][j] = t->starts[j];
    }
    for (ptrdiff_t run = 0; run < t->words; run += 3 * each) {
        for (ptrdiff_t word = run; word < run + each; word++) {
            const char *input = t->plane + pixel + t->offsets[word];
            ivec weights[3][2];
            UNROLL for (int tap = 0; tap < 3; tap++) {
                UNROLL for (int j = 0; j < vectors; j++)
                    weights[tap][j] =
                        load_words(t->weights + (1 + word + tap * each) * QUAD_BYTES + j * next);
            }
            UNROLL_SLIDE for (int x = 0; x < rows + 2; x++, input += 4 * each) {
                OPAQUE(input); /* or each address would take a register */
                UNROLL for (int tap = 2; tap >= 0; tap--) {
                    if (x >= tap && x - tap < rows)
                        dot_word(sums[x - tap], load_word(input), weights[tap], vectors);
                }
            }
        }
    }
    UNROLL for (int i = 0; i < rows; i++) {
        UNROLL for (int j = 0; j < vectors; j++)
            out[i * vectors + j] = sums[i][j];
    }
}

/* Returns how many pixels it has done: those up to the first tile that would leave a row. */
CIRCLET_INLINE int slide_rows(ivec *out, const block_inputs *t, const int32_t *pixels, int count,
                              const int vectors) {
    const int rows = 16 / vectors, reach = (rows - 1) * 4 * t->sliding_words;
    int done = 0;
    for (; done + rows <= count && pixels[done + rows - 1] - pixels[done] == reach; done += rows) {
        slide_tile(out + done * vectors, t, pixels[done], rows, vectors);
    }
    return done;
}
#endif

/* It may write up to SURPLUS_VECTORS too many. */
CIRCLET_INLINE void convolve_rows(ivec *out, const block_inputs *t, const int32_t *pixels,
                                  int count, const int vectors, const int used) {
    const int rows = vectors == 1 ? 8 : 6, fewer = vectors == 4 ? 3 : 4;
    for (; count > fewer; count -= rows, pixels += rows, out += rows * vectors) {
        convolve_tile(out, t, pixels, rows, vectors, used);
    }
    if (count > 0) convolve_tile(out, t, pixels, fewer, vectors, used);
}

CIRCLET_OUTLINE void convolve_batch(ivec *out, const block_inputs *t, const int32_t *pixels,
                                    int count, int used) {
#if defined(DOTS_BYTES) && LANES == 16
    if (t->sliding_words && used <= 2) {
        const int done =
            used == 1 ? slide_rows(out, t, pixels, count, 1) : slide_rows(out, t, pixels, count, 2);
        out += done * used;
        pixels += done;
        count -= done;
    }
#endif
    if (PANEL_VECTORS == 4 && used == 4) {
        convolve_rows(out, t, pixels, count, 4, 4);
    } else if (PANEL_VECTORS == 4 && used == 3) {
        convolve_rows(out, t, pixels, count, 4, 3);
    } else if (used == 2) {
        convolve_rows(out, t, pixels, count, 2, 2);
    } else {
        convolve_rows(out, t, pixels, count, 1, 1);
    }
}

CIRCLET_INLINE void start_panel(block_inputs *t, ending *e, const circlet_int8_layer *p,
                                void *const *operands, int32_t first) {
    const int columns = min_int(PANEL_VECTORS * LANES, p->columns - first);
    const ptrdiff_t next = (ptrdiff_t)(1 + t->words) * QUAD_BYTES;
    const uint32_t staged_zero = (uint32_t)(p->input_zero_point + STAGED_OFFSET);
    layer_ending(e, p, (const int32_t *)operands[CIRCLET_LAYER_FACTORS], first, columns);
    t->weights = (const char *)operands[CIRCLET_LAYER_FILTERS] + first / LANES * next;
    for (int j = 0; j * LANES < columns; j++) {
        const uvec added = (uvec)load_words(t->weights + j * next) * staged_zero;
        t->starts[j] = (ivec)((uvec)bias_among(operands, first, columns, j) - added);
    }
}

/* A unit is one panel of columns for a block of pixels. The panels of a block follow each other. */
CIRCLET_KERNEL(int8_convolution) {
    const circlet_int8_blocks *p = (const circlet_int8_blocks *)params;
    const circlet_window *w = &p->layer.window;
    const int32_t columns = p->layer.columns, panels = divide_up(columns, PANEL_VECTORS * LANES);
    const int32_t run_words = divide_up(w->taps_across * w->channels, WORD_VALUES);
    int32_t *offsets = list_pixels((int32_t *)scratch, p, w->channels * VALUE_BYTES);
    char *plane = (char *)scratch + p->plane_start;
    ivec sums[BATCH_VECTORS + SURPLUS_VECTORS];
    block_inputs t;
    ending e;
    *list_offsets(offsets, w->taps_down, p->pitch, run_words, 4) = 0; /* tiles read one ahead */
    t.plane = plane;
    t.pixels = (const int32_t *)scratch;
    t.offsets = offsets;
    t.words = w->taps_down * run_words;
    const int slides = w->taps_across == 3 && p->column_step == 1 && w->channels % WORD_VALUES == 0;
    t.sliding_words = slides ? w->channels / WORD_VALUES : 0;
    for (int32_t unit = begin; unit < end;) {
        const output_block b =
            block_at(p, (const int8_t *)operands[CIRCLET_LAYER_X], unit / panels);
        const int32_t pixels = b.rows * b.width;
        stage_plane(plane, p, &b);
        for (int32_t panel = unit % panels; panel < panels && unit < end; panel++, unit++) {
            const int32_t first = panel * PANEL_VECTORS * LANES;
            if (panels > 1 || unit == begin) start_panel(&t, &e, &p->layer, operands, first);
            const int most = BATCH_VECTORS / e.vectors, used = divide_up(e.columns, LANES);
            for (int32_t pixel = 0; pixel < pixels; pixel += most) {
                const int count = min_int(most, pixels - pixel);
                convolve_batch(sums, &t, t.pixels + pixel, count, used);
                round_batch(&e, sums, count, operands[CIRCLET_LAYER_OUT],
                            (b.first_pixel + pixel) * columns + first, columns);
            }
        }
    }
}

/* One word of a filter, from `count` values less their zero point. Bytes have none. */
CIRCLET_INLINE void pack_word(char *vector, int lane, const int8_t *from, int count,
                              int32_t zero_point) {
#ifdef DOTS_BYTES
    (void)zero_point;
    memcpy(vector + 4 * lane, from, (size_t)count);
#else
    UNROLL for (int i = 0; i < count; i++) {
        const int16_t value = (int16_t)(from[i] - zero_point);
#ifdef SPLITS_WORDS
        memcpy(vector + 2 * (i * LANES + lane), &value, sizeof value);
#else
        memcpy(vector + 2 * (2 * lane + i), &value, sizeof value);
#endif
    }
#endif
}

/* From filters [columns, runs, run]. A unit is a vector of columns. */
CIRCLET_KERNEL(int8_pack) {
    const circlet_int8_pack p = *(const circlet_int8_pack *)params;
    const ptrdiff_t depth = (ptrdiff_t)p.runs * p.run;
    const ptrdiff_t size = (1 + (ptrdiff_t)p.runs * divide_up(p.run, WORD_VALUES)) * QUAD_BYTES;
    const ivec ones = splat_staged(1 - STAGED_OFFSET);
    (void)scratch;
    for (int32_t unit = begin; unit < end; unit++) {
        char *const start = (char *)operands[CIRCLET_UNARY_OUT] + unit * size;
        const int8_t *filters = (const int8_t *)operands[CIRCLET_UNARY_X] + unit * LANES * depth;
        const int columns = min_int(LANES, p.columns - unit * LANES), rest = p.run % WORD_VALUES;
        ivec sums = i_splat(0);
        if (columns < LANES || rest) memset(start, 0, (size_t)size);
        for (int lane = 0; lane < columns; lane++) {
            const int8_t *from = filters + lane * depth;
            char *to = start + QUAD_BYTES;
            for (int32_t run = 0; run < p.runs; run++, from += rest) {
                for (int32_t left = p.run / WORD_VALUES; left; left--, from += WORD_VALUES) {
                    pack_word(to, lane, from, WORD_VALUES, p.zero_point);
                    to += QUAD_BYTES;
                }
                if (!rest) continue;
                pack_word(to, lane, from, WORD_VALUES == 2 ? 1 : rest, p.zero_point);
                to += QUAD_BYTES;
            }
        }
        for (ptrdiff_t at = QUAD_BYTES; at < size; at += QUAD_BYTES) {
            sums = dot_words(sums, ones, load_words(start + at));
        }
        store_words(start, sums);
    }
}
