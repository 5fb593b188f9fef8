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

/* As `mask`, for int8 values. The bounds are whole numbers. */
CIRCLET_KERNEL(int8_mask) {
    const circlet_mask p = *(const circlet_mask *)params;
    const int32_t stop = min_int(end * CIRCLET_PIECE, p.count);
    const int8_t *values = (const int8_t *)operands[CIRCLET_UNARY_X];
    (void)scratch;
    for (int32_t first = begin * CIRCLET_PIECE; first < stop; first += WORD_BITS) {
        const int count = min_int(WORD_BITS, stop - first);
        uint32_t word = 0;
#if LANES == 1 /* a core may have no floats */
        const int32_t lowest = (int32_t)p.low + 1;
        const uint32_t between = (uint32_t)((int32_t)p.high - lowest);
        UNROLL for (int bit = count - 1; bit >= 0; bit--)
            word = 2 * word + ((uint32_t)(values[first + bit] - lowest) < between);
#elif defined(HELIUM) /* its masks have a bit for each byte */
        const int32_t lowest = max_int((int32_t)p.low + 1, INT8_MIN);
        const int32_t highest = min_int((int32_t)p.high - 1, INT8_MAX);
        for (int bit = 0; bit < count && lowest <= highest; bit += 16) {
            const vmask valid = vctp8q((uint32_t)(count - bit));
            const int8x16_t x = vldrbq_z_s8(values + first + bit, valid);
            const vmask is_above = vcmpgeq_m_n_s8(x, (int8_t)lowest, valid);
            word |= (uint32_t)vcmpleq_m_n_s8(x, (int8_t)highest, is_above) << bit;
        }
#else
        for (int bit = 0; bit < count; bit += LANES) {
            const vec x =
                v_to_floats(v_load_bytes(values + first + bit, min_int(LANES, count - bit)));
            word |= v_mask_bits(v_both(v_less(v_splat(p.low), x), v_less(x, v_splat(p.high))))
                    << bit;
        }
#endif
        ((uint32_t *)operands[CIRCLET_UNARY_OUT])[first / WORD_BITS] = word;
    }
}
