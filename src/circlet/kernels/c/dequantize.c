/* From int8 with one scale to float32. A unit is CIRCLET_PIECE values. */
#include "params.h"
#include "simd.h"

CIRCLET_KERNEL(dequantize) {
    const circlet_dequantize p = *(const circlet_dequantize *)params;
    const int32_t stop = min_int(end * CIRCLET_PIECE, p.count);
    const int8_t *bytes = (const int8_t *)operands[CIRCLET_UNARY_X];
    const vec scale = v_splat(p.scale), zero = v_splat(p.zero_point);
    float *out = (float *)operands[CIRCLET_UNARY_OUT];
    (void)scratch;
    for (int32_t i = begin * CIRCLET_PIECE; i < stop; i += LANES) {
        const int count = min_int(LANES, stop - i);
        const vec steps = v_sub(v_to_floats(v_load_bytes(bytes + i, count)), zero);
        v_store_n(out + i, v_mul(steps, scale), count);
    }
}
