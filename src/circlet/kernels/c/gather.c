/* Looking rows up by index, and the reverse. An index out of range raises the fault flag. */
#include "loops.h"

/* A unit is one row of the output. */
CIRCLET_KERNEL(gather) {
    const circlet_gather *p = (const circlet_gather *)params;
    const ptrdiff_t inner = p->inner;
    (void)scratch;
    for (int32_t unit = begin; unit < end;) {
        int32_t list = unit / p->count, stop = min_int(end - list * p->count, p->count);
        const cursor batch = cursor_at(p->batch, CIRCLET_PRODUCT_AXES, list / p->outer);
        const float *table = (const float *)operands[CIRCLET_GATHER_TABLE] + batch.a +
                             list % p->outer * p->rows * inner;
        const int32_t *indices = (const int32_t *)operands[CIRCLET_GATHER_INDICES] + batch.b;
        for (int32_t k = unit - list * p->count; k < stop; k++, unit++) {
            float *out = (float *)operands[CIRCLET_GATHER_OUT] + unit * inner;
            if (indices[k] < 0 || indices[k] >= p->rows) {
                *(int32_t *)operands[CIRCLET_GATHER_FAULT] = 1;
                return;
            }
            for (int32_t i = 0; i < inner; i += LANES) {
                int count = min_int(LANES, p->inner - i);
                v_store_n(out + i, v_load_n(table + indices[k] * inner + i, count), count);
            }
        }
    }
}

static void add_row(float *to, const float *from, int32_t size) {
    for (int32_t i = 0; i < size; i += LANES) {
        int count = min_int(LANES, size - i);
        v_store_n(to + i, v_add(v_load_n(to + i, count), v_load_n(from + i, count)), count);
    }
}

/* A unit is a row of the table, so no two threads add to the same one. */
CIRCLET_KERNEL(scatter) {
    const circlet_gather *p = (const circlet_gather *)params;
    const ptrdiff_t inner = p->inner;
    const int32_t lists = count_iterations(p->batch, CIRCLET_PRODUCT_AXES) * p->outer;
    const float *update = (const float *)operands[CIRCLET_SCATTER_ROWS];
    float *tables = (float *)operands[CIRCLET_SCATTER_OUT];
    const int32_t *adds = (const int32_t *)operands[CIRCLET_SCATTER_ACCUMULATE];
    (void)scratch;
    for (ptrdiff_t table = 0; table < p->tables && !(adds && *adds); table++) {
        size_t bytes = (size_t)((end - begin) * inner) * sizeof(float);
        memset(tables + (table * p->rows + begin) * inner, 0, bytes);
    }
    for (int32_t list = 0; list < lists; list++) {
        const cursor batch = cursor_at(p->batch, CIRCLET_PRODUCT_AXES, list / p->outer);
        const int32_t *indices = (const int32_t *)operands[CIRCLET_SCATTER_INDICES] + batch.b;
        float *table = tables + batch.a + list % p->outer * p->rows * inner;
        for (int32_t k = 0; k < p->count; k++, update += inner) {
            if (indices[k] >= begin && indices[k] < end) {
                add_row(table + indices[k] * inner, update, p->inner);
            } else if (begin == 0 && (indices[k] < 0 || indices[k] >= p->rows)) {
                *(int32_t *)operands[CIRCLET_SCATTER_FAULT] = 1;
            }
        }
    }
}
