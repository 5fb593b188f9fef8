/* Which of a detector's candidates learn from which of a picture's true boxes. */
#include "ranking.h"

enum { TRUTH_CLASS, TRUTH_BOX, TRUTH_IS_CROWD = 5, TRUTH_COLUMNS };
enum { MATCH_NEGATIVE = -1, MATCH_UNUSED = -2 };

/* The intersection over the union; with a crowd, over the box's own area. */
static float fit_of(const float *box, const float *truth) {
    const float *other = truth + TRUTH_BOX;
    const float width = min_float(box[2], other[2]) - max_float(box[0], other[0]);
    const float height = min_float(box[3], other[3]) - max_float(box[1], other[1]);
    if (!(width > 0 && height > 0)) return 0;
    const float shared = width * height, own = (box[2] - box[0]) * (box[3] - box[1]);
    if (truth[TRUTH_IS_CROWD] > 0) return shared / own;
    return shared / (own + (other[2] - other[0]) * (other[3] - other[1]) - shared);
}

static float merit_of(const float *box, float score, const float *truth) {
    float fit = fit_of(box, truth);
    if (fit > 0) {
        for (int squarings = 0; squarings < 3; squarings++) fit *= fit;
        return fit * score;
    }
    const float across = box[0] + box[2] - truth[TRUTH_BOX] - truth[TRUTH_BOX + 2];
    const float down = box[1] + box[3] - truth[TRUTH_BOX + 1] - truth[TRUTH_BOX + 3];
    return -(across * across + down * down);
}

typedef struct {
    const float *boxes, *scores, *truths;
    float *merits;
    int32_t *owners, *best;
} matching;

static void mark_crowds(const circlet_match *p, const matching m) {
    for (int32_t i = 0; i < p->count; i++) m.owners[i] = MATCH_NEGATIVE;
    for (int32_t row = 0; row < p->rows; row++) {
        const float *truth = m.truths + row * TRUTH_COLUMNS;
        if (!(truth[TRUTH_CLASS] >= 0 && truth[TRUTH_IS_CROWD] > 0)) continue;
        for (ptrdiff_t i = 0; i < p->count; i++) {
            if (fit_of(m.boxes + 4 * i, truth) > 0.5f) m.owners[i] = MATCH_UNUSED;
        }
    }
}

static void claim_best(const circlet_match *p, const matching m, int32_t row) {
    const float *truth = m.truths + row * TRUTH_COLUMNS;
    if (!(truth[TRUTH_CLASS] >= 0) || truth[TRUTH_IS_CROWD] > 0) return;
    const int32_t label = (int32_t)min_float(truth[TRUTH_CLASS], (float)(p->classes - 1));
    const int32_t wanted = p->per_box < p->count ? p->per_box : p->count;
    const ranked_row merits = {m.merits, NULL};
    for (ptrdiff_t i = 0; i < p->count; i++)
        m.merits[i] = merit_of(m.boxes + 4 * i, m.scores[i * p->classes + label], truth);
    rank_highest(merits, p->count, m.best, wanted);
    for (int32_t k = 0; k < wanted; k++) {
        const float *box = m.boxes + (ptrdiff_t)4 * m.best[k];
        int32_t *owner = m.owners + m.best[k];
        if (*owner < 0 || fit_of(box, truth) > fit_of(box, m.truths + *owner * TRUTH_COLUMNS))
            *owner = row;
    }
}

static void list_matches(const circlet_match *p, const matching m, float *out) {
    int32_t listed = 0, others = 0;
    for (ptrdiff_t i = 0; i < p->count; i++) {
        m.merits[i] = -1;
        if (m.owners[i] >= 0) {
            out[2 * listed] = (float)i;
            out[2 * listed++ + 1] = (float)m.owners[i];
        } else if (m.owners[i] == MATCH_NEGATIVE) {
            float sum = 0;
            for (int32_t c = 0; c < p->classes; c++) sum += m.scores[i * p->classes + c];
            m.merits[i] = sum;
            others++;
        }
    }
    int32_t wanted = p->negatives * (listed > p->per_box ? listed : p->per_box);
    wanted = wanted < others ? wanted : others;
    const ranked_row merits = {m.merits, NULL};
    if (wanted) rank_highest(merits, p->count, m.best, wanted);
    for (int32_t k = 0; listed < p->kept; k++, listed++) {
        out[2 * listed] = k < wanted ? (float)m.best[k] : 0;
        out[2 * listed + 1] = k < wanted ? MATCH_NEGATIVE : MATCH_UNUSED;
    }
}

/* A unit is a picture. */
CIRCLET_KERNEL(match) {
    const circlet_match *p = (const circlet_match *)params;
    int32_t *integers = (int32_t *)(void *)(scratch + p->count);
    for (ptrdiff_t unit = begin; unit < end; unit++) {
        const matching m = {
            (const float *)operands[CIRCLET_MATCH_BOXES] + unit * p->count * 4,
            (const float *)operands[CIRCLET_MATCH_SCORES] + unit * p->count * p->classes,
            (const float *)operands[CIRCLET_MATCH_TRUTHS] + unit * p->rows * TRUTH_COLUMNS,
            scratch,
            integers,
            integers + p->count,
        };
        mark_crowds(p, m);
        for (int32_t row = 0; row < p->rows; row++) claim_best(p, m, row);
        list_matches(p, m, (float *)operands[CIRCLET_MATCH_OUT] + unit * p->kept * 2);
    }
}
