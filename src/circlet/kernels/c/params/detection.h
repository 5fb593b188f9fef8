/* Choosing among a detector's candidates. */

/* The places of the `kept` largest in each row of `count`. */
typedef enum { CIRCLET_TOP_K_X, CIRCLET_TOP_K_OUT } circlet_top_k_operands;

typedef struct {
    int32_t count, kept, reads_integers;
} circlet_top_k;

/* From boxes[batch, count, 4] and scores[batch, lists, count] to out[batch, lists, kept, 2]. */
typedef enum {
    CIRCLET_SUPPRESS_BOXES,
    CIRCLET_SUPPRESS_SCORES,
    CIRCLET_SUPPRESS_LIMITS, /* the most overlap, the least score, and a soft suppression's sigma */
    CIRCLET_SUPPRESS_OUT
} circlet_suppress_operands;

typedef struct {
    int32_t lists, count, kept;
    int32_t keeps_least_score, drops_most_overlap; /* what happens right at a limit */
} circlet_suppress;

/* From boxes[batch, count, 4], scores[batch, count, classes] and truths[batch, rows, 6] to
 * out[batch, kept, 2]: a candidate's place, and its row of truths. */
typedef enum {
    CIRCLET_MATCH_BOXES,
    CIRCLET_MATCH_SCORES,
    CIRCLET_MATCH_TRUTHS,
    CIRCLET_MATCH_OUT
} circlet_match_operands;

typedef struct {
    int32_t count, classes, rows, kept;
    int32_t per_box, negatives; /* positives for each true box, and negatives for each of those */
} circlet_match;
