/* One block of attention's scores, and its softmax.
 *
 * A block has a row for each key and a lane for each query, so a query's maximum and sum need no
 * work across lanes. */
#ifndef CIRCLET_ATTENTION_SCORES_H
#define CIRCLET_ATTENTION_SCORES_H

#include <float.h>

#include "../functions.h"
#include "attention_tiles.h"

/* Beside any higher bias, one below this leaves its key a weight of exactly 0. */
#define HIDING_BIAS (-1e30f)
/* Rows that lay a multiple of this apart would crowd into a few of the cache's sets. */
#define CROWDING_FLOATS 128

typedef struct {
    const circlet_attention *p;
    strided operand[CIRCLET_HOST_OPERANDS]; /* this head's */
    float scale;
    strided keys, values; /* of the block that is loaded */
    strided queries;      /* scaled, a column for each */
    strided scores, mask_part;
    float *cap_slopes; /* laid out as the scores, for a gradient */
    awaited_list *ahead;
} attending;

typedef struct {
    int32_t query, queries, key, keys; /* the first of each, and how many */
} score_block;

/* For each query, over the keys so far. A log-sum would not do in their place: where the lowest
 * float masks a whole row, adding the sum's logarithm to the maximum changes nothing. */
typedef struct {
    float *largest, *total;
} running_softmax;

CIRCLET_INLINE strided take_matrix(float **scratch, int32_t rows, int32_t columns) {
    strided taken = by_rows(*scratch, whole_vectors(columns));
    if (taken.row % CROWDING_FLOATS == 0) taken.row += LINE_FLOATS;
    *scratch += rows * taken.row;
    return taken;
}

/* `scratch_floats` in ops/attention.py counts what is taken. */
static attending start_attending(const circlet_attention *p, void *const *operands, float **scratch,
                                 awaited_list *ahead) {
    attending a;
    memset(&a, 0, sizeof a);
    a.p = p;
    a.ahead = ahead;
    a.scale = *(const float *)operands[CIRCLET_ATTENTION_SCALE];
    a.keys = take_matrix(scratch, p->key_block, p->depth);
    a.values = take_matrix(scratch, p->key_block, p->value_depth);
    a.queries = take_matrix(scratch, p->depth, p->query_block);
    a.scores = take_matrix(scratch, p->key_block, p->query_block);
    a.mask_part = take_matrix(scratch, LANES, p->query_block);
    return a;
}

static void find_head(strided *found, const circlet_attention *p, void *const *operands,
                      int32_t head) {
    for (int i = 0; i < CIRCLET_HOST_OPERANDS; i++) {
        found[i] = (strided){(float *)operands[i], p->operand[i].row, p->operand[i].column};
    }
    for (int axis = p->rank - 1; axis >= 0; head /= p->heads[axis--]) {
        const ptrdiff_t index = head % p->heads[axis];
        for (int i = 0; i < CIRCLET_HOST_OPERANDS; i++) {
            if (operands[i]) found[i].at += index * p->operand[i].head[axis];
        }
    }
}

static void load_keys(const attending *a, int32_t first) {
    const circlet_attention *p = a->p;
    const int32_t count = min_int(p->key_block, p->keys - first);
    small_load(a->keys, from_cell(a->operand[CIRCLET_ATTENTION_K], first, 0), count, p->depth);
    small_load(a->values, from_cell(a->operand[CIRCLET_ATTENTION_V], first, 0), count,
               p->value_depth);
}

static void load_queries(const attending *a, strided from, int32_t count) {
    small_load(a->queries, flipped(from), a->p->depth, count);
    small_store(a->queries, a->queries, a->p->depth, whole_vectors(count), a->scale, 0);
}

CIRCLET_INLINE int32_t causal_end(const circlet_attention *p, int32_t query) {
    return p->is_causal ? max_int(0, query + 1 + p->keys - p->queries) : p->keys;
}

/* Where the last keys begin that a row of the bias hides, to within a vector. */
static int32_t bias_end(const float *bias, int32_t keys) {
    const uint32_t all = (1u << LANES) - 1;
    int32_t end = keys;
    while (end >= LANES &&
           v_mask_bits(v_less(v_load(bias + end - LANES), v_splat(HIDING_BIAS))) == all) {
        end -= LANES;
    }
    if (end >= LANES) return end;
    while (end && bias[end - 1] < HIDING_BIAS) end--;
    return end ? end : keys; /* among hidden keys alone, each counts */
}

/* How many keys matter to these queries. Files spell causal masks and padding as a bias. */
static int32_t keys_in_sight(const attending *a, int32_t first, int32_t count) {
    const strided bias = a->operand[CIRCLET_ATTENTION_BIAS];
    const int32_t last = first + count - 1, most = causal_end(a->p, last);
    int32_t end = 0;
    if (!bias.at || bias.column != 1) return most;
    if (!bias.row && !a->p->is_causal) return bias_end(bias.at, most);
    for (int32_t query = last; query >= first && end < causal_end(a->p, query); query--) {
        end = max_int(end, bias_end(bias.at + query * bias.row, causal_end(a->p, query)));
    }
    return end;
}

/* Adds a bias to a block, or zeroes it where a mask is 0. */
CIRCLET_INLINE void apply_mask(const attending *a, strided block, score_block b, const int which) {
    const strided mask = flipped(from_cell(a->operand[which], b.query, b.key));
    for (int32_t first = 0; first < b.keys; first += LANES) {
        const int32_t count = min_int(LANES, b.keys - first);
        if (mask.column) small_load(a->mask_part, from_cell(mask, first, 0), count, b.queries);
        for (int32_t key = 0; key < count; key++) {
            const vec for_all = v_splat(mask.at[(first + key) * mask.row]);
            const float *for_each = a->mask_part.at + key * a->mask_part.row;
            float *row = block.at + (first + key) * block.row;
            for (int32_t q = 0; q < b.queries; q += LANES) {
                const vec m = mask.column ? v_load(for_each + q) : for_all, x = v_load(row + q);
                v_store(row + q, which == CIRCLET_ATTENTION_BIAS
                                     ? v_add(x, m)
                                     : v_select(v_equal(m, v_zero()), v_zero(), x));
            }
        }
    }
}

static void keep_scores(const attending *a, strided block, score_block b) {
    if (a->operand[CIRCLET_ATTENTION_KEEP].at) apply_mask(a, block, b, CIRCLET_ATTENTION_KEEP);
}

static void hide_future(const attending *a, score_block b) {
    const int32_t seen_by_all = causal_end(a->p, b.query) - b.key;
    for (int32_t key = max_int(0, seen_by_all); key < b.keys; key++) {
        const int32_t blind = b.key + key - (a->p->keys - a->p->queries) - b.query;
        float *row = a->scores.at + key * a->scores.row;
        for (int32_t q = 0; q < blind; q += LANES) {
            const vmask hidden = v_first_lanes(min_int(LANES, blind - q));
            v_store(row + q, v_select(hidden, v_splat(-INFINITY), v_load(row + q)));
        }
    }
}

static void hide_distant_past(const attending *a, score_block b) {
    for (int32_t key = 0; key < b.keys; key++) {
        /* So many of the block's queries are early enough to see this key. */
        const int32_t near = b.key + key + a->p->window - (a->p->keys - a->p->queries) - b.query;
        float *row = a->scores.at + key * a->scores.row;
        if (near >= b.queries) return;
        for (int32_t q = max_int(near, 0); q < b.queries; q++) row[q] = -INFINITY;
    }
}

static void cap_scores(const attending *a, score_block b) {
    const vec cap = v_splat(a->p->cap);
    for (ptrdiff_t row = 0; row < b.keys * a->scores.row; row += a->scores.row) {
        for (ptrdiff_t at = row; at < row + b.queries; at += LANES) {
            const vec curve = v_tanh(v_load(a->scores.at + at)), capped = v_mul(cap, curve);
            v_store(a->scores.at + at, capped);
            if (a->cap_slopes) v_store(a->cap_slopes + at, v_sub(cap, v_mul(capped, curve)));
        }
    }
}

/* From the keys and the queries that are loaded. */
static void compute_scores(const attending *a, score_block b) {
    small_product(a->scores, a->keys, a->queries, b.keys, b.queries, a->p->depth, 0, a->ahead);
    if (a->p->cap != 0) cap_scores(a, b);
    keep_scores(a, a->scores, b);
    if (a->operand[CIRCLET_ATTENTION_BIAS].at) apply_mask(a, a->scores, b, CIRCLET_ATTENTION_BIAS);
    if (a->p->is_causal) hide_future(a, b);
    if (a->p->window) hide_distant_past(a, b);
}

static void start_softmax(running_softmax s, int32_t queries) {
    for (int32_t q = 0; q < queries; q += LANES) {
        v_store(s.largest + q, v_splat(-FLT_MAX)); /* finite, so that -infinity gets the weight 0 */
        v_store(s.total + q, v_zero());
    }
}

CIRCLET_INLINE vec column_maximum(const float *column, ptrdiff_t stride, int32_t keys, vec so_far) {
    vec chain[4] = {so_far, so_far, so_far, so_far};
    int32_t key = 0;
    for (; key + 4 <= keys; key += 4) {
        UNROLL for (int i = 0; i < 4; i++)
            chain[i] = v_max(v_load(column + (key + i) * stride), chain[i]);
    }
    for (; key < keys; key++) chain[0] = v_max(v_load(column + key * stride), chain[0]);
    return v_max(v_max(chain[0], chain[1]), v_max(chain[2], chain[3]));
}

/* Takes a block into the softmax of one vector of queries, and leaves e^(score - largest) in it.
 * Returns by what the earlier terms shrink. With `factors`, which lie as the scores do, it also
 * keeps the sum of the terms times those in `weighted`. */
CIRCLET_INLINE vec advance_softmax(running_softmax s, strided scores, int32_t q, int32_t keys,
                                   const float *factors, float *weighted) {
    const vec before = v_load(s.largest + q);
    const vec largest = column_maximum(scores.at + q, scores.row, keys, before);
    const vec shrinks = v_exp_nonpositive(v_sub(before, largest));
    vec total = v_mul(v_load(s.total + q), shrinks);
    vec product = factors ? v_mul(v_load(weighted + q), shrinks) : v_zero();
    for (int32_t first = 0; first < keys; first += SMALL_DEPTH) {
        const ptrdiff_t stop = min_int(first + SMALL_DEPTH, keys) * scores.row;
        vec sum = v_zero(), dot = v_zero();
        for (ptrdiff_t at = first * scores.row + q; at < stop; at += scores.row) {
            const vec term = v_exp_nonpositive(v_sub(v_load(scores.at + at), largest));
            v_store(scores.at + at, term);
            sum = v_add(sum, term);
            if (factors) dot = v_fma(term, v_load(factors + at), dot);
        }
        total = v_add(total, sum);
        product = v_add(product, dot);
    }
    v_store(s.largest + q, largest);
    v_store(s.total + q, total);
    if (factors) v_store(weighted + q, product);
    return shrinks;
}

#endif
