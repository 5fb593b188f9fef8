/* int8_map without vectors, for LiteRT's rounding, where both inputs move along the last axis and
 * the result's factor is short. A unit is a whole run of that axis. */
#include "int8_finish.h"
#include "loops.h"

/* What all runs of a call share. A sum is `unit` times the coarser input, plus the finer one's
 * term.
 */
typedef struct {
    const int32_t *terms; /* for each value, around that of 0 */
    int32_t unit, zero_points[2], size;
    short_factor factor;
    byte_range range;
} run_job;

CIRCLET_INLINE void map_run(const run_job *shared, int8_t *out, const int8_t *a, const int8_t *b,
                            const int multiplies, const int is_whole) {
    const run_job job = *shared;
    UNROLL for (const int8_t *const end = a + job.size; a != end; a++, b++, out++) {
        const int32_t value = multiplies ? (*a - job.zero_points[0]) * (*b - job.zero_points[1])
                                         : *a * job.unit + job.terms[*b];
        finish_sum(out, value, job.factor, job.range, AS_LITERT, is_whole);
    }
}

CIRCLET_INLINE void map_runs(const circlet_int8_map *p, void *const *operands, int32_t begin,
                             int32_t end, run_job *job, int swaps, const int multiplies) {
    job->size = p->axis[p->rank - 1].size;
    job->factor.multiplier = p->factors[2].multiplier;
    job->factor.shift = ~p->factors[2].exponent;
    job->range = byte_range_of(&p->output);
    for (int32_t unit = begin; unit < end; unit++) {
        const cursor row = cursor_at(p->axis, p->rank - 1, unit);
        const int8_t *a = (const int8_t *)operands[CIRCLET_MAP_A] + row.a;
        const int8_t *b = (const int8_t *)operands[CIRCLET_MAP_B] + row.b;
        int8_t *out = (int8_t *)operands[CIRCLET_MAP_OUT] + row.c;
        if (saturates(&p->output)) {
            map_run(job, out, swaps ? b : a, swaps ? a : b, multiplies, 1);
        } else {
            map_run(job, out, swaps ? b : a, swaps ? a : b, multiplies, 0);
        }
    }
}

CIRCLET_KERNEL(int8_multiply_runs) {
    const circlet_int8_map *p = (const circlet_int8_map *)params;
    run_job job = {NULL, 0, {p->zero_points[0], p->zero_points[1]}, 0, {0, 0}, {0, 0, 0}};
    (void)scratch;
    map_runs(p, operands, begin, end, &job, 0, 1);
}

/* It also subtracts. The coarser input's factor is exactly a half, and the scratch gets the terms.
 */
CIRCLET_KERNEL(int8_add_runs) {
    const circlet_int8_map *p = (const circlet_int8_map *)params;
    const int coarse = p->factors[0].multiplier != 1 << 30 || p->factors[0].exponent;
    const int32_t signs[2] = {1, p->function == CIRCLET_SUB ? -1 : 1};
    const int32_t unit = signs[coarse] * (1 << (HEADROOM_BITS - 1));
    const int32_t start = -unit * p->zero_points[coarse], zero_point = p->zero_points[!coarse];
    const factor fine = splat_factor(p->factors[!coarse]);
    int32_t *terms = (int32_t *)scratch - INT8_MIN;
    run_job job = {terms, unit, {0, 0}, 0, {0, 0}, {0, 0, 0}};
    for (int32_t value = INT8_MIN; value <= INT8_MAX; value++) {
        const int32_t term = rescale((value - zero_point) * (1 << HEADROOM_BITS), &fine);
        terms[value] = start + signs[!coarse] * term;
    }
    map_runs(p, operands, begin, end, &job, coarse, 0);
}
