/* For hosts: tables and copies of bytes. */
#include "isa/words.h"

/* Most tables only turn uint8 into int8, or back. */
CIRCLET_INLINE int only_flips_signs(const uint8_t *table) {
    uint8_t differences = 0;
    for (int i = 0; i < 256; i++) differences |= table[i] ^ (uint8_t)(i ^ UNSIGNED_OFFSET);
    return !differences;
}

/* It does whole quads, and returns where they end. */
CIRCLET_INLINE int32_t look_up_quads(uint8_t *out, const uint8_t *in, const uint8_t *table,
                                     int32_t at, int32_t stop) {
    if (only_flips_signs(table)) {
        for (; at + QUAD_BYTES <= stop; at += QUAD_BYTES) {
            store_words(out + at, load_words(in + at) ^ (ivec)splat_quad(UNSIGNED_OFFSET));
        }
    }
#ifdef LOOKS_UP_QUADS
    for (; at + QUAD_BYTES <= stop; at += QUAD_BYTES) {
        store_words(out + at, (ivec)look_up_quad(table, (quad)load_words(in + at)));
    }
#endif
    return at;
}

/* to[i * to_step + j] = from[i + j * from_step], for 16 rows i and up to 4 columns j. Each row
 * gets four bytes, whatever the count. */
CIRCLET_INLINE void transpose_bytes(uint8_t *to, ptrdiff_t to_step, const uint8_t *from,
                                    ptrdiff_t from_step, int count) {
    const uint8_t *columns[4];
    uint32_t rows[16];
    UNROLL for (int j = 0; j < 4; j++)
        columns[j] = from + min_int(j, count - 1) * from_step;
    zip_sixteen(rows, columns);
    UNROLL for (int i = 0; i < 16; i++)
        memcpy(to + i * to_step, rows + i, 4);
}

/* For a copy whose source runs along its rows. Returns the first row that it has left. */
CIRCLET_INLINE int32_t transpose_rows(uint8_t *to, const uint8_t *from, circlet_axis row,
                                      circlet_axis column, int32_t first, int32_t stop) {
    /* What a shorter row gets too much must land in the next one, which is written later. */
    const int is_short = column.size < 4;
    if (row.a != 1 || column.c != 1 || column.size < 2) return first;
    if (is_short && row.c != column.size) return first;
    for (; first + 16 + is_short <= stop; first += 16) {
        for (int32_t j = 0; j < column.size; j += 4) {
            const ptrdiff_t at = max_int(min_int(j, column.size - 4), 0);
            transpose_bytes(to + (ptrdiff_t)first * row.c + at, row.c, from + first + at * column.a,
                            column.a, column.size);
        }
    }
    return first;
}
