/* Where an activation let values through, kept as one bit each. A unit is CIRCLET_PIECE values. */
#include "mask.h"
#include "params.h"

/* Gives a bit for each value. */
CIRCLET_KERNEL(mask) {
    const circlet_mask p = *(const circlet_mask *)params;
    const int32_t stop = min_int(end * CIRCLET_PIECE, p.count);
    (void)scratch;
    write_mask((const float *)operands[CIRCLET_UNARY_X], (uint32_t *)operands[CIRCLET_UNARY_OUT],
               begin * CIRCLET_PIECE, stop, v_splat(p.low), v_splat(p.high));
}

CIRCLET_KERNEL(pass_masked) {
    const int32_t stop = min_int(end * CIRCLET_PIECE, ((const circlet_mask *)params)->count);
    const float *values = (const float *)operands[CIRCLET_MASKED_X];
    const uint32_t *words = (const uint32_t *)operands[CIRCLET_MASKED_BITS];
    float *out = (float *)operands[CIRCLET_MASKED_OUT];
    (void)scratch;
    for (int32_t i = begin * CIRCLET_PIECE; i < stop; i += LANES) {
        const int count = min_int(LANES, stop - i);
        const vmask passes = v_bits_mask(words[(uint32_t)i / WORD_BITS] >> (uint32_t)i % WORD_BITS);
        v_store_n(out + i, v_select(passes, v_load_n(values + i, count), v_zero()), count);
    }
}
