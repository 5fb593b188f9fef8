/* Sums over one axis. Adding in blocks keeps rounding errors small on long axes. */
#include "epilogue.h"

#define SUM_BLOCK 64

/* Adds `terms` vectors that lie `stride` apart, in four chains to hide latency. */
CIRCLET_INLINE vec sum_vectors(const float *from, ptrdiff_t stride, int32_t terms, int count) {
    vec chain[4];
    int32_t term = 0;
    UNROLL for (int i = 0; i < 4; i++)
        chain[i] = v_zero();
    for (; term + 4 <= terms; term += 4) {
        UNROLL for (int i = 0; i < 4; i++) {
            chain[i] = v_add(chain[i], v_load_n(from + (term + i) * stride, count));
        }
    }
    for (; term < terms; term++) chain[0] = v_add(chain[0], v_load_n(from + term * stride, count));
    return v_add(v_add(chain[0], chain[1]), v_add(chain[2], chain[3]));
}

static float sum_row(const float *from, int32_t size) {
    const int32_t vectors = size / LANES, rest = size % LANES;
    vec total = rest ? v_load_n(from + vectors * LANES, rest) : v_zero();
    for (int32_t i = 0; i < vectors; i += SUM_BLOCK) {
        int32_t terms = min_int(SUM_BLOCK, vectors - i);
        total = v_add(total, sum_vectors(from + i * LANES, LANES, terms, LANES));
    }
    return v_sum_lanes(total);
}

#if LANES >= 8
#define SUM_VECTORS (CIRCLET_REDUCE_COLUMNS / LANES)

/* A whole unit's columns at once, which reads its cache lines in the order in which they lie. */
static void sum_block(float *totals, const float *from, ptrdiff_t stride, int32_t terms) {
    vec block[SUM_VECTORS], part[SUM_VECTORS];
    UNROLL for (int v = 0; v < SUM_VECTORS; v++)
        block[v] = v_zero();
    for (int32_t term = 0; term < terms;) {
        const int32_t stop = min_int(terms, term + SUM_BLOCK / 4);
        UNROLL for (int v = 0; v < SUM_VECTORS; v++)
            part[v] = v_zero();
        for (; term < stop; term++, from += stride) {
            UNROLL for (int v = 0; v < SUM_VECTORS; v++)
                part[v] = v_add(part[v], v_load(from + v * LANES));
        }
        UNROLL for (int v = 0; v < SUM_VECTORS; v++)
            block[v] = v_add(block[v], part[v]);
    }
    UNROLL for (int v = 0; v < SUM_VECTORS; v++)
        v_store(totals + v * LANES, v_add(v_load(totals + v * LANES), block[v]));
}
#endif

static void sum_columns(float *totals, const float *from, const circlet_reduce *p, int32_t width) {
    for (int32_t c = 0; c < width; c += LANES) v_store(totals + c, v_zero());
    for (int32_t row = 0; row < p->count; row += SUM_BLOCK) {
        const float *block = from + (ptrdiff_t)row * p->inner;
        int32_t terms = min_int(SUM_BLOCK, p->count - row);
#if LANES >= 8
        if (width == CIRCLET_REDUCE_COLUMNS) {
            sum_block(totals, block, p->inner, terms);
            continue;
        }
#endif
        for (int32_t c = 0; c < width; c += LANES) {
            vec sum = width - c >= LANES ? sum_vectors(block + c, p->inner, terms, LANES)
                                         : sum_vectors(block + c, p->inner, terms, width - c);
            v_store(totals + c, v_add(v_load(totals + c), sum));
        }
    }
}

/* Uses the a, output and accumulate operands. */
CIRCLET_KERNEL(reduce) {
    const circlet_reduce *p = (const circlet_reduce *)params;
    const int32_t pieces = divide_up(p->inner, CIRCLET_REDUCE_COLUMNS);
    const int adds = accumulates(operands);
    float totals[CIRCLET_REDUCE_COLUMNS];
    (void)scratch;
    for (int32_t unit = begin; unit < end; unit++) {
        ptrdiff_t outer = unit / pieces;
        int32_t column = unit % pieces * CIRCLET_REDUCE_COLUMNS;
        int32_t width = min_int(CIRCLET_REDUCE_COLUMNS, p->inner - column);
        const float *from = (const float *)operands[CIRCLET_A] + outer * p->count * p->inner;
        float *out = (float *)operands[CIRCLET_OUT] + outer * p->inner + column;
        if (p->inner == 1) {
            *out = sum_row(from, p->count) * p->scale + (adds ? *out : 0.0f);
            continue;
        }
        sum_columns(totals, from + column, p, width);
        for (int32_t c = 0; c < width; c += LANES) {
            int count = min_int(LANES, width - c);
            vec before = adds ? v_load_n(out + c, count) : v_zero();
            v_store_n(out + c, v_fma(v_load(totals + c), v_splat(p->scale), before), count);
        }
    }
}
