/* As the kernel int8_mask, for hosts, a quad at a time. A unit is CIRCLET_PIECE values. */
#include "isa/words.h"

CIRCLET_KERNEL(int8_bits) {
    const circlet_mask p = *(const circlet_mask *)params;
    const int32_t stop = min_int(end * CIRCLET_PIECE, p.count);
    const int32_t lowest = max_int((int32_t)p.low + 1, INT8_MIN);
    const int32_t highest = min_int((int32_t)p.high - 1, INT8_MAX);
    const uint64_t kept = lowest <= highest ? UINT64_MAX : 0;
    const int8_t *values = (const int8_t *)operands[CIRCLET_UNARY_X];
    char *out = (char *)operands[CIRCLET_UNARY_OUT];
    (void)scratch;
    for (int32_t at = begin * CIRCLET_PIECE; at < stop; at += 64) {
        const int count = min_int(64, stop - at);
        uint64_t bits = 0;
        for (int i = 0; i < count; i += QUAD_BYTES) {
            const quad x = load_quad(values + at + i, count - i);
            bits |= bits_within(x, splat_quad(lowest), splat_quad(highest)) << i;
        }
        bits &= kept >> (64 - count);
        memcpy(out + at / 8, &bits, 4);
        if (count > 32) memcpy(out + at / 8 + 4, (const char *)&bits + 4, 4);
    }
}
