/* softmax(scores) v and its gradients, a block of scores at a time. */
#include "attention_scores.h"

static void clear_rows(strided m, int32_t rows) {
    memset(m.at, 0, (size_t)(rows * m.row) * sizeof *m.at);
}

static void store_mixed(const attending *a, strided mixed, const float *totals, score_block b) {
    const int32_t width = a->p->value_depth;
    for (int32_t q = 0; q < b.queries; q++) {
        const strided to = from_cell(a->operand[CIRCLET_ATTENTION_OUT], b.query + q, 0);
        if (a->p->zeroes_nan && !(totals[q] > 0)) {
            memset(to.at, 0, (size_t)width * sizeof *to.at);
        } else {
            small_store(to, from_cell(mixed, q, 0), 1, width, 1.0f / totals[q], 0);
        }
    }
}

static void await_keys(const attending *a, const strided *head) {
    await_matrix(a->ahead, head[CIRCLET_ATTENTION_K], a->p->keys, a->p->depth);
    await_matrix(a->ahead, head[CIRCLET_ATTENTION_V], a->p->keys, a->p->value_depth);
}

/* This unit's output, and what the next one reads. */
static void await_forward(const attending *a, void *const *operands, score_block b, int32_t head,
                          int has_next) {
    const circlet_attention *p = a->p;
    const int32_t following = b.query + b.queries;
    strided next[CIRCLET_HOST_OPERANDS];
    await_nothing(a->ahead);
    await_matrix(a->ahead, from_cell(a->operand[CIRCLET_ATTENTION_OUT], b.query, 0), b.queries,
                 p->value_depth);
    if (!has_next) return;
    find_head(next, p, operands, head + (following == p->queries));
    await_matrix(a->ahead, from_cell(next[CIRCLET_ATTENTION_Q], following % p->queries, 0),
                 p->query_block, p->depth);
    if (following == p->queries) await_keys(a, next);
}

CIRCLET_KERNEL(attention) {
    const circlet_attention *p = (const circlet_attention *)params;
    const int32_t blocks = divide_up(p->queries, p->query_block);
    awaited_list ahead;
    attending a = start_attending(p, operands, &scratch, &ahead);
    const strided mixed = take_matrix(&scratch, p->query_block, p->value_depth);
    const running_softmax softmax = {scratch, scratch + p->query_block};
    float *shrinks = scratch + 2 * p->query_block;
    const float *loaded_keys = NULL, *loaded_values = NULL;
    for (int32_t unit = begin; unit < end; unit++) {
        score_block b = {unit % blocks * p->query_block, 0, 0, 0};
        b.queries = min_int(p->query_block, p->queries - b.query);
        find_head(a.operand, p, operands, unit / blocks);
        await_forward(&a, operands, b, unit / blocks, unit + 1 < end);
        const int32_t seen = keys_in_sight(&a, b.query, b.queries);
        load_queries(&a, from_cell(a.operand[CIRCLET_ATTENTION_Q], b.query, 0), b.queries);
        start_softmax(softmax, b.queries);
        if (!seen) clear_rows(mixed, b.queries);
        for (; b.key < seen; b.key += p->key_block) {
            const float *keys = from_cell(a.operand[CIRCLET_ATTENTION_K], b.key, 0).at;
            const float *values = from_cell(a.operand[CIRCLET_ATTENTION_V], b.key, 0).at;
            /* One block serves all of a head's queries, and the heads that share their keys. */
            if (p->keys > p->key_block || keys != loaded_keys || values != loaded_values) {
                load_keys(&a, b.key);
            }
            loaded_keys = keys;
            loaded_values = values;
            b.keys = min_int(p->key_block, seen - b.key);
            compute_scores(&a, b);
            for (int32_t q = 0; q < b.queries; q += LANES) {
                v_store(shrinks + q, advance_softmax(softmax, a.scores, q, b.keys, NULL, NULL));
            }
            for (int32_t q = 0; b.key && q < b.queries; q++) {
                const strided row = from_cell(mixed, q, 0);
                small_store(row, row, 1, whole_vectors(p->value_depth), shrinks[q], 0);
            }
            small_product(mixed, flipped(a.scores), a.values, b.queries, p->value_depth, b.keys,
                          b.key > 0, &ahead);
        }
        store_mixed(&a, mixed, softmax.total, b);
    }
}

typedef struct {
    attending a;
    strided query_rows, dy_rows, dy_columns; /* of a block of queries */
    strided d_scores;                        /* at first the gradient of the weights */
    strided dq, dk, dv;
    running_softmax softmax; /* this and the next are for all of a head's queries */
    float *weighted;         /* the sum of each term times its weight's gradient */
} attending_back;

/* The scores, and the gradient of their softmax. */
static void score_again(const attending_back *w, score_block b) {
    const attending *a = &w->a;
    const circlet_attention *p = a->p;
    const strided q = from_cell(a->operand[CIRCLET_ATTENTION_Q], b.query, 0);
    const strided dy = from_cell(a->operand[CIRCLET_ATTENTION_DY], b.query, 0);
    small_load(w->query_rows, q, b.queries, p->depth);
    small_load(w->dy_rows, dy, b.queries, p->value_depth);
    load_queries(a, w->query_rows, b.queries);
    small_load(w->dy_columns, flipped(w->dy_rows), p->value_depth, b.queries);
    compute_scores(a, b);
    small_product(w->d_scores, a->values, w->dy_columns, b.keys, b.queries, p->value_depth, 0,
                  a->ahead);
}

static void gather_softmax(const attending_back *w, score_block b) {
    const running_softmax s = {w->softmax.largest + b.query, w->softmax.total + b.query};
    for (int32_t q = 0; q < b.queries; q += LANES) {
        advance_softmax(s, w->a.scores, q, b.keys, w->d_scores.at, w->weighted + b.query);
    }
}

/* Leaves the weights in the scores' place, and the scores' gradient in that of the weights'. */
CIRCLET_INLINE void through_softmax(const attending_back *w, score_block b, const int has_terms) {
    const strided scores = w->a.scores;
    float *d_scores = w->d_scores.at;
    for (int32_t q = 0; q < b.queries; q += LANES) {
        const vec largest = v_load(w->softmax.largest + b.query + q);
        const vec total = v_load(w->softmax.total + b.query + q);
        const vec share = v_div(v_splat(1.0f), total);
        const vec mean = v_mul(v_load(w->weighted + b.query + q), share);
        const vmask is_number = v_less(v_zero(), total);
        const int zeroes = w->a.p->zeroes_nan && v_mask_bits(is_number) != (1u << LANES) - 1;
        for (ptrdiff_t at = q; at < b.keys * scores.row; at += scores.row) {
            const vec x = v_load(scores.at + at);
            vec weight = v_mul(has_terms ? x : v_exp_nonpositive(v_sub(x, largest)), share);
            vec slope = v_mul(weight, v_sub(v_load(d_scores + at), mean));
            if (w->a.cap_slopes) slope = v_mul(slope, v_load(w->a.cap_slopes + at));
            if (zeroes) {
                weight = v_select(is_number, weight, v_zero());
                slope = v_select(is_number, slope, v_zero());
            }
            v_store(scores.at + at, weight);
            v_store(d_scores + at, slope);
        }
    }
}

static void add_gradients(const attending_back *w, score_block b) {
    const attending *a = &w->a;
    const circlet_attention *p = a->p;
    keep_scores(a, w->d_scores, b);
    if (a->operand[CIRCLET_ATTENTION_DV].at) {
        small_product(w->dv, a->scores, w->dy_rows, b.keys, p->value_depth, b.queries, 1, a->ahead);
    }
    if (a->operand[CIRCLET_ATTENTION_DK].at) {
        small_product(w->dk, w->d_scores, w->query_rows, b.keys, p->depth, b.queries, 1, a->ahead);
    }
    if (a->operand[CIRCLET_ATTENTION_DQ].at) {
        small_product(w->dq, flipped(w->d_scores), a->keys, b.queries, p->depth, b.keys, 0,
                      a->ahead);
    }
}

static void store_gradient(const attending *a, int which, strided from, int32_t first, int32_t rows,
                           int adds) {
    const int is_value = which == CIRCLET_ATTENTION_DV;
    if (!a->operand[which].at) return;
    small_store(from_cell(a->operand[which], first, 0), from, rows,
                is_value ? a->p->value_depth : a->p->depth, is_value ? 1.0f : a->scale, adds);
}

/* Takes one block of keys past all queries, for their softmax, for the gradients, or for both. */
static void sweep_queries(const attending_back *w, int32_t key, int gathers, int finishes) {
    const attending *a = &w->a;
    const circlet_attention *p = a->p;
    const int32_t keys = min_int(p->key_block, p->keys - key);
    load_keys(a, key);
    if (finishes) {
        clear_rows(w->dk, keys);
        clear_rows(w->dv, keys);
    }
    for (score_block b = {0, 0, key, 0}; b.query < p->queries; b.query += p->query_block) {
        b.queries = min_int(p->query_block, p->queries - b.query);
        b.keys = min_int(keys, keys_in_sight(a, b.query, b.queries) - key);
        if (b.keys <= 0) {
            if (key || !finishes) continue;
            clear_rows(w->dq, b.queries);
        } else {
            score_again(w, b);
            if (gathers) gather_softmax(w, b);
            if (!finishes) continue;
            if (gathers) {
                through_softmax(w, b, 1);
            } else {
                through_softmax(w, b, 0);
            }
            add_gradients(w, b);
        }
        store_gradient(a, CIRCLET_ATTENTION_DQ, w->dq, b.query, b.queries, key > 0);
    }
    if (!finishes) return;
    store_gradient(a, CIRCLET_ATTENTION_DK, w->dk, key, keys, 0);
    store_gradient(a, CIRCLET_ATTENTION_DV, w->dv, key, keys, 0);
}

/* This head's results, and what the next one reads. */
static void await_backward(const attending *a, void *const *operands, int32_t head, int has_next) {
    const circlet_attention *p = a->p;
    strided next[CIRCLET_HOST_OPERANDS];
    await_nothing(a->ahead);
    await_matrix(a->ahead, a->operand[CIRCLET_ATTENTION_DQ], p->queries, p->depth);
    await_matrix(a->ahead, a->operand[CIRCLET_ATTENTION_DK], p->keys, p->depth);
    await_matrix(a->ahead, a->operand[CIRCLET_ATTENTION_DV], p->keys, p->value_depth);
    if (!has_next) return;
    find_head(next, p, operands, head + 1);
    await_keys(a, next);
    await_matrix(a->ahead, next[CIRCLET_ATTENTION_Q], p->queries, p->depth);
    await_matrix(a->ahead, next[CIRCLET_ATTENTION_DY], p->queries, p->value_depth);
}

/* It needs nothing that the forward pass computed. Where one block holds all keys, that costs no
 * product; else a first sweep finds each query's softmax. */
CIRCLET_KERNEL(attention_gradient) {
    const circlet_attention *p = (const circlet_attention *)params;
    const int has_whole_rows = p->keys <= p->key_block;
    attending_back w;
    awaited_list ahead;
    w.a = start_attending(p, operands, &scratch, &ahead);
    w.query_rows = take_matrix(&scratch, p->query_block, p->depth);
    w.dy_rows = take_matrix(&scratch, p->query_block, p->value_depth);
    w.dy_columns = take_matrix(&scratch, p->value_depth, p->query_block);
    w.d_scores = take_matrix(&scratch, p->key_block, p->query_block);
    if (p->cap != 0) w.a.cap_slopes = take_matrix(&scratch, p->key_block, p->query_block).at;
    w.dq = take_matrix(&scratch, p->query_block, p->depth);
    w.dk = take_matrix(&scratch, p->key_block, p->depth);
    w.dv = take_matrix(&scratch, p->key_block, p->value_depth);
    w.softmax.largest = take_matrix(&scratch, 1, p->queries).at;
    w.softmax.total = take_matrix(&scratch, 1, p->queries).at;
    const strided weighted = take_matrix(&scratch, 1, p->queries);
    w.weighted = weighted.at;
    for (int32_t head = begin; head < end; head++) {
        find_head(w.a.operand, p, operands, head);
        await_backward(&w.a, operands, head, head + 1 < end);
        start_softmax(w.softmax, p->queries);
        clear_rows(weighted, 1);
        for (int32_t key = 0; !has_whole_rows && key < p->keys; key += p->key_block) {
            sweep_queries(&w, key, 1, 0);
        }
        for (int32_t key = 0; key < p->keys; key += p->key_block) {
            sweep_queries(&w, key, has_whole_rows, 1);
        }
    }
}
