/* For sets without mask registers: a mask is a vector, and part of a vector moves lane by lane. */
#include "vector.h"

typedef ivec vmask;

CIRCLET_INLINE vmask v_both(vmask a, vmask b) { return a & b; }

CIRCLET_INLINE vec v_select(vmask mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

CIRCLET_INLINE vmask v_first_lanes(int count) {
    ivec lane = {0};
    UNROLL for (int i = 0; i < LANES; i++)
        lane[i] = i;
    return lane < count;
}

CIRCLET_INLINE ivec v_lane_bits(void) {
    ivec bits = {0};
    UNROLL for (int i = 0; i < LANES; i++)
        bits[i] = 1 << i;
    return bits;
}

CIRCLET_INLINE vmask v_bits_mask(uint32_t bits) { return (v_lane_bits() & (int32_t)bits) != 0; }

CIRCLET_INLINE ivec load_bytes_by_lane(const int8_t *from, int count) {
    ivec value = {0};
    UNROLL for (int i = 0; i < LANES; i++)
        value[i] = i < count ? from[i] : 0;
    return value;
}

CIRCLET_INLINE void store_bytes_by_lane(int8_t *to, ivec value, int count) {
    UNROLL for (int i = 0; i < LANES; i++) {
        if (i < count) to[i] = (int8_t)value[i];
    }
}

/* Up to HALVES of them; the rest are 0. */
CIRCLET_INLINE bvec load_byte_pairs(const int8_t *from, int count) {
    bvec bytes = {0};
    if (count == HALVES) {
        memcpy(&bytes, from, sizeof bytes);
    } else {
        for (int i = 0; i < count; i++) bytes[i] = from[i];
    }
    return bytes;
}

CIRCLET_INLINE int32_t i_sum_lanes(ivec a) {
    uint32_t sum = 0;
    UNROLL for (int i = 0; i < LANES; i++)
        sum += (uint32_t)a[i];
    return (int32_t)sum;
}
