/* Small matrices in a thread's scratch, whose rows are whole vectors: getting them there and back,
 * and multiplying them. */
#ifndef CIRCLET_ATTENTION_TILES_H
#define CIRCLET_ATTENTION_TILES_H

#include "../in_order.h"
#include "../lane_tiles.h"
#include "../loops.h"

/* So much of the depth at a time keeps both factors in the first cache. */
#define SMALL_DEPTH 64
#define SMALL_VECTORS (VECTOR_REGISTERS >= 32 ? 4 : 2)
#define SMALL_ROWS 8

typedef struct {
    float *at;
    ptrdiff_t row, column;
} strided;

CIRCLET_INLINE strided by_rows(float *at, int32_t width) { return (strided){at, width, 1}; }
CIRCLET_INLINE strided flipped(strided m) { return (strided){m.at, m.column, m.row}; }
CIRCLET_INLINE int32_t whole_vectors(int32_t count) { return divide_up(count, LANES) * LANES; }

CIRCLET_INLINE strided from_cell(strided m, int32_t row, int32_t column) {
    m.at += row * m.row + column * m.column;
    return m;
}

#define MOST_AWAITED 8
#define AWAITED_ROWS 256

/* Matrices that will be wanted soon. A head's rows lie too far apart for the processor to foresee,
 * so each tile asks for some of their cache lines while it multiplies. */
typedef struct {
    struct {
        strided matrix;
        int32_t rows, columns;
    } awaited[MOST_AWAITED];
    int32_t count, index, row, column;
} awaited_list;

typedef struct {
    uintptr_t address, stride; /* it may run past its matrix, which a pointer must not */
} line_run;

CIRCLET_INLINE void await_nothing(awaited_list *ahead) {
    ahead->count = ahead->index = ahead->row = ahead->column = 0;
}

CIRCLET_INLINE void await_matrix(awaited_list *ahead, strided matrix, int32_t rows,
                                 int32_t columns) {
    if (LANES == 1 || !matrix.at || matrix.column != 1) return;
    ahead->awaited[ahead->count].matrix = matrix;
    ahead->awaited[ahead->count].rows = min_int(rows, AWAITED_ROWS);
    ahead->awaited[ahead->count++].columns = columns;
}

/* One line from each of so many rows; or `idle` again and again, once all have been asked for. */
CIRCLET_INLINE line_run next_lines(awaited_list *ahead, int32_t rows, const float *idle) {
    if (ahead->index == ahead->count) return (line_run){(uintptr_t)idle, 0};
    const strided from = from_cell(ahead->awaited[ahead->index].matrix, ahead->row, ahead->column);
    if ((ahead->row += rows) >= ahead->awaited[ahead->index].rows) {
        ahead->row = 0;
        ahead->column += LINE_FLOATS;
    }
    if (ahead->column >= ahead->awaited[ahead->index].columns) {
        ahead->column = 0;
        ahead->index++;
    }
    return (line_run){(uintptr_t)from.at, (uintptr_t)from.row * sizeof(float)};
}

/* Rows are filled up with zeros to whole vectors. */
static void small_load(strided to, strided from, int32_t rows, int32_t columns) {
    if (from.column != 1 && from.row == 1) {
        transpose_matrix(to.at, to.row, from.at, from.column, rows, columns, 1);
        return;
    }
    for (int32_t r = 0; r < rows; r++, to.at += to.row, from.at += from.row) {
        int32_t c = 0;
        if (from.column == 1) {
            for (; c + LANES <= columns; c += LANES) v_store(to.at + c, v_load(from.at + c));
            if (c < columns) v_store(to.at + c, v_load_part(from.at + c, columns - c));
            continue;
        }
        for (; c < columns; c++) to.at[c] = from.at[c * from.column];
        for (; c % LANES; c++) to.at[c] = 0.0f;
    }
}

/* to = factor * from, or with `adds` to += factor * from. Both have a column stride of 1. */
CIRCLET_INLINE void small_store(strided to, strided from, int32_t rows, int32_t columns,
                                float factor, int adds) {
    const vec by = v_splat(factor);
    for (int32_t r = 0; r < rows; r++, to.at += to.row, from.at += from.row) {
        int32_t c = 0;
        for (; !adds && c + LANES <= columns; c += LANES) {
            v_store(to.at + c, v_mul(v_load(from.at + c), by));
        }
        for (; c < columns; c += LANES) {
            const int count = min_int(LANES, columns - c);
            const vec before = adds ? v_load_n(to.at + c, count) : v_zero();
            v_store_n(to.at + c, v_fma(v_load(from.at + c), by, before), count);
        }
    }
}

#ifdef HAS_LANE_TILES
/* So many turns of four steps, in each of which it asks for two lines. */
CIRCLET_INLINE void small_turns(vec sums[][SMALL_VECTORS], strided a, strided b, int32_t turns,
                                line_run *lines, const lane_form form) {
    const float *rows[SMALL_ROWS];
    lane_tile tile;
    UNROLL for (int r = 0; r < form.rows; r++)
        rows[r] = opaque_pointer(a.at + r * a.row);
    start_lane_tile(&tile, rows, a.column, b.at, b.row, form);
    for (; turns; turns--, lines->address += 2 * lines->stride) {
        PREFETCH_FAR((const void *)lines->address);
        PREFETCH_FAR((const void *)(lines->address + lines->stride));
        turn_lane_tile(&tile, sums, turns == 1, form);
    }
}
#endif

/* Its sums start at 0 even where it `adds`, which keeps the errors of long sums small. */
CIRCLET_INLINE void small_tile(strided c, strided a, strided b, int32_t depth, int adds,
                               awaited_list *ahead, const int rows, const int vectors) {
    vec sums[SMALL_ROWS][SMALL_VECTORS], right[SMALL_VECTORS];
    /* With a pointer for each half, the rows' addresses fit the registers. */
    const int half = rows > 4 ? rows / 2 : rows;
    const float *upper = a.at, *lower = rows > half ? a.at + half * a.row : NULL;
    line_run lines = next_lines(ahead, divide_up(depth, 2), b.at);
    uintptr_t step = 0;
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int v = 0; v < vectors; v++)
            sums[r][v] = v_zero();
    }
#ifdef HAS_LANE_TILES
    if (rows >= 4 && depth >= 4 && (a.column == 1 || a.row == 1)) {
        const int32_t turns = depth / 4;
        if (a.column == 1) {
            small_turns(sums, a, b, turns, &lines, (lane_form){rows, vectors, FOUR_STEPS});
        } else {
            small_turns(sums, a, b, turns, &lines, (lane_form){rows, vectors, TWO_ROWS});
        }
        upper += 4 * turns * a.column;
        if (rows > half) lower += 4 * turns * a.column;
        b.at += 4 * turns * b.row;
        depth -= 4 * turns;
    }
#endif
    for (const float *stop = b.at + depth * b.row; b.at != stop; b.at += b.row) {
#if LANES > 1
        PREFETCH_FAR((const void *)lines.address);
        upper = opaque_pointer(upper);
        if (rows > half) lower = opaque_pointer(lower);
#endif
        lines.address += step;
        /* A new line in every other round is all that memory can bear. */
        step = lines.stride - step;
        UNROLL for (int v = 0; v < vectors; v++)
            right[v] = v_load(b.at + v * LANES);
        UNROLL for (int r = 0; r < rows; r++) {
            const vec left = v_splat((r < half ? upper : lower)[r % half * a.row]);
            UNROLL for (int v = 0; v < vectors; v++)
                sums[r][v] = fma_in_order(left, right[v], sums[r][v]);
        }
        upper += a.column;
        if (rows > half) lower += a.column;
    }
    UNROLL for (int r = 0; r < rows; r++, c.at += c.row) {
        UNROLL for (int v = 0; v < vectors; v++) {
            float *to = c.at + v * LANES;
            v_store(to, adds ? v_add(sums[r][v], v_load(to)) : sums[r][v]);
        }
    }
}

CIRCLET_INLINE void small_strip(strided c, strided a, strided b, int32_t rows, int32_t depth,
                                int adds, awaited_list *ahead, const int vectors) {
    const int tall = LANES == 1 || VECTOR_REGISTERS < 16 ? 4
                     : vectors == SMALL_VECTORS          ? 6
                                                         : SMALL_ROWS;
    int32_t r = 0;
    /* Eight last rows are better done as two fours. */
    for (; r + tall <= rows && (tall != 6 || rows - r != 8); r += tall) {
        small_tile(from_cell(c, r, 0), from_cell(a, r, 0), b, depth, adds, ahead, tall, vectors);
    }
    for (; tall > 4 && r + 4 <= rows; r += 4) {
        small_tile(from_cell(c, r, 0), from_cell(a, r, 0), b, depth, adds, ahead, 4, vectors);
    }
    for (; r < rows; r++) {
        small_tile(from_cell(c, r, 0), from_cell(a, r, 0), b, depth, adds, ahead, 1, vectors);
    }
}

/* c = a b, or with `adds` c += a b. Only a may have any column stride. The depth is not 0. */
static void small_product(strided c, strided a, strided b, int32_t rows, int32_t columns,
                          int32_t depth, int adds, awaited_list *ahead) {
    for (int32_t first = 0; first < depth; first += SMALL_DEPTH, adds = 1) {
        const int32_t part = min_int(SMALL_DEPTH, depth - first);
        const strided left = from_cell(a, 0, first);
        for (int32_t column = 0; column < columns;) {
            const int32_t vectors = divide_up(columns - column, LANES);
            const strided to = from_cell(c, 0, column), right = from_cell(b, first, column);
            if (vectors >= SMALL_VECTORS) {
                small_strip(to, left, right, rows, part, adds, ahead, SMALL_VECTORS);
                column += SMALL_VECTORS * LANES;
            } else if (vectors >= 2) {
                small_strip(to, left, right, rows, part, adds, ahead, 2);
                column += 2 * LANES;
            } else {
                small_strip(to, left, right, rows, part, adds, ahead, 1);
                column += LANES;
            }
        }
    }
}

#endif
