/* Keeping the best few of many candidates: by their scores alone, or without overlapping boxes. */
#include "ranking.h"

/* A unit is a row. */
CIRCLET_KERNEL(top_k) {
    const circlet_top_k *p = (const circlet_top_k *)params;
    const int32_t kept = p->kept;
    (void)scratch;
    for (ptrdiff_t unit = begin; unit < end; unit++) {
        int32_t *heap = (int32_t *)operands[CIRCLET_TOP_K_OUT] + unit * kept;
        ranked_row row = {NULL, NULL};
        if (p->reads_integers) {
            row.integers = (const int32_t *)operands[CIRCLET_TOP_K_X] + unit * p->count;
        } else {
            row.reals = (const float *)operands[CIRCLET_TOP_K_X] + unit * p->count;
        }
        rank_highest(row, p->count, heap, kept);
    }
}

/* The intersection over the union. A box is two opposite corners, in either order. */
static float overlap_of(const float *a, const float *b) {
    float area_a = 1, area_b = 1, shared = 1;
    for (int axis = 0; axis < 2; axis++) {
        const float low_a = min_float(a[axis], a[axis + 2]),
                    high_a = max_float(a[axis], a[axis + 2]);
        const float low_b = min_float(b[axis], b[axis + 2]),
                    high_b = max_float(b[axis], b[axis + 2]);
        area_a *= high_a - low_a;
        area_b *= high_b - low_b;
        shared *= max_float(min_float(high_a, high_b) - max_float(low_a, low_b), 0);
    }
    return shared > 0 ? shared / (area_a + area_b - shared) : 0;
}

/* A unit is one list of scores. The scratch holds the candidates that are left, in their order. */
CIRCLET_KERNEL(suppress) {
    const circlet_suppress *p = (const circlet_suppress *)params;
    const float *limits = (const float *)operands[CIRCLET_SUPPRESS_LIMITS];
    const float most_overlap = limits[0], least_score = limits[1], sigma = limits[2];
    float *places = scratch, *left = scratch + p->count;
    for (ptrdiff_t unit = begin; unit < end; unit++) {
        const float *boxes =
            (const float *)operands[CIRCLET_SUPPRESS_BOXES] + unit / p->lists * p->count * 4;
        const float *scores = (const float *)operands[CIRCLET_SUPPRESS_SCORES] + unit * p->count;
        float *out = (float *)operands[CIRCLET_SUPPRESS_OUT] + unit * p->kept * 2;
        int32_t count = 0;
        for (int32_t i = 0; i < p->count; i++) {
            if (scores[i] > least_score || (p->keeps_least_score && scores[i] == least_score)) {
                places[count] = (float)i;
                left[count++] = scores[i];
            }
        }
        for (int32_t k = 0; k < p->kept; k++, out += 2) {
            int32_t best = 0, staying = 0;
            for (int32_t i = 1; i < count; i++) best = left[i] > left[best] ? i : best;
            out[0] = count ? places[best] : -1;
            out[1] = count ? left[best] : 0;
            for (int32_t i = 0; i < count; i++) {
                const float overlap =
                    overlap_of(boxes + (ptrdiff_t)out[0] * 4, boxes + (ptrdiff_t)places[i] * 4);
                float score = left[i];
                if (i == best || overlap > most_overlap) continue;
                if (p->drops_most_overlap && overlap == most_overlap) continue;
                if (sigma > 0 && overlap > 0) {
                    float weight;
                    v_store_n(&weight, v_exp(v_splat(-0.5f / sigma * overlap * overlap)), 1);
                    score *= weight;
                    if (score <= least_score) continue;
                }
                places[staying] = places[i];
                left[staying++] = score;
            }
            count = staying;
        }
    }
}
