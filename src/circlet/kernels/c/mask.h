/* One bit for each value, set where it lies strictly between two bounds. */
#ifndef CIRCLET_MASK_H
#define CIRCLET_MASK_H

#include "simd.h"

#define WORD_BITS 32

CIRCLET_INLINE void write_mask(const float *values, uint32_t *words, int32_t start, int32_t stop,
                               vec low, vec high) {
    for (int32_t first = start; first < stop; first += WORD_BITS) {
        uint32_t word = 0;
        UNROLL for (int bit = 0; bit < WORD_BITS; bit += LANES) {
            if (first + bit >= stop) break;
            vec value = v_load_n(values + first + bit, min_int(LANES, stop - first - bit));
            word |= v_mask_bits(v_both(v_less(low, value), v_less(value, high))) << bit;
        }
        words[first / WORD_BITS] = word;
    }
}

#endif
