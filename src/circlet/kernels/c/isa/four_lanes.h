/* What SSE2 and NEON share: vectors of four, which are short enough to fill lane by lane. */
#define LANES 4
#include "unmasked.h"

CIRCLET_INLINE vec v_load_part(const float *from, int count) {
    vec value = {from[0], count > 1 ? from[1] : 0.0f, count > 2 ? from[2] : 0.0f, 0.0f};
    return value;
}

CIRCLET_INLINE void v_store_part(float *to, vec value, int count) {
    to[0] = value[0];
    if (count > 1) to[1] = value[1];
    if (count > 2) to[2] = value[2];
}

CIRCLET_INLINE float v_sum_lanes(vec a) { return (a[0] + a[2]) + (a[1] + a[3]); }

CIRCLET_INLINE vec fma_by_lane(vec a, vec b, vec c) {
    for (int i = 0; i < LANES; i++) c[i] = fmaf(a[i], b[i], c[i]);
    return c;
}

CIRCLET_INLINE void v_store_bytes(int8_t *to, ivec value, int count) {
    store_bytes_by_lane(to, value, count);
}

CIRCLET_INLINE ivec i_load(const int32_t *from, int count) {
    ivec value = {0};
    memcpy(&value, from, (size_t)count * sizeof *from);
    return value;
}

CIRCLET_INLINE ivec i_widen_bytes(const int8_t *from, int count) {
    return (ivec) __builtin_convertvector(load_byte_pairs(from, count), hvec);
}
