/* A whole vector of a narrow weight's values at a time. */

#ifndef LOADS_FLOAT16
CIRCLET_INLINE vec v_load_float16(const uint16_t *from) {
    const ivec half = i_load_shorts(from), size = half & 0x7fff;
    const ivec ordinary = (size << 13) + (112 << 23);
    const ivec large = ordinary | ((size >= 0x7c00) & 0x7f800000);
    /* Not by way of a denormal float, which would be flushed. */
    const vec small = v_mul(v_to_floats(size), v_splat(SMALLEST_FLOAT16));
    const ivec sign = i_shift_left(half ^ size, i_splat(16));
    const ivec is_small = size < 0x400;
    return (vec)(sign | (is_small & (ivec)small) | (~is_small & large));
}
#endif

/* Before their zero points and scales. */
CIRCLET_INLINE vec read_vector(const void *values, ptrdiff_t at, const int type) {
    switch (type) {
    case CIRCLET_STORED_FLOAT16: return v_load_float16((const uint16_t *)values + at);
    case CIRCLET_STORED_BFLOAT16:
        return (vec)i_shift_left(i_load_shorts((const uint16_t *)values + at), i_splat(16));
    case CIRCLET_STORED_INT8: return v_to_floats(v_load_bytes((const int8_t *)values + at, LANES));
    default: return v_to_floats(v_load_bytes((const int8_t *)values + at, LANES) & 0xff);
    }
}

CIRCLET_INLINE size_t value_bytes(const int type) { return has_scales(type) ? 1 : 2; }

/* For prefetching, so it may lie past the end. */
CIRCLET_INLINE const void *address_of(const void *values, ptrdiff_t at, const int type) {
    return (const void *)((uintptr_t)values + (size_t)at * value_bytes(type));
}

CIRCLET_INLINE void copy_value(void *to, ptrdiff_t place, const void *values, ptrdiff_t at,
                               const int type) {
    const ptrdiff_t size = (ptrdiff_t)value_bytes(type);
    memcpy((char *)to + place * size, (const char *)values + at * size, (size_t)size);
}

typedef struct {
    vec scale, zero_point;
} vector_grid;

CIRCLET_INLINE vec load_strided(const float *from, ptrdiff_t stride, int count) {
    float lanes[LANES];
    if (stride == 0) return v_splat(*from);
    if (stride == 1) return v_load_n(from, count);
    for (int i = 0; i < count; i++) lanes[i] = from[i * stride];
    return v_load_n(lanes, count);
}

/* That of `count` values, whose channels lie `stride` apart. */
CIRCLET_INLINE vector_grid grid_along(const narrow_weight *w, int32_t channel, ptrdiff_t stride,
                                      int count) {
    vector_grid grid;
    grid.scale = load_strided(w->scales + channel, stride, count);
    grid.zero_point =
        w->zero_points ? load_strided(w->zero_points + channel, stride, count) : v_zero();
    return grid;
}

CIRCLET_INLINE vec on_grid(vec steps, vector_grid grid) {
    return v_mul(v_sub(steps, grid.zero_point), grid.scale);
}
