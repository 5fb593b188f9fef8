/* The values in training, one at a time: as floats, or as the int8 codes that the arena holds.
 *
 * model.c includes this. An `index` counts a tensor's values in the order of its file. */

/* Whether the arena holds the tensor as codes. Such a state has no moments. */
static inline int holds_codes(int tensor) {
    return HAS_CODES && tensors[tensor].stored && tensors[tensor].stored->limits != NONE;
}

/* In values, from the tensor's first. */
static size_t position_of(int tensor, size_t index) {
    size_t position = 0;
    for (int axis = TENSOR_RANK - 1; axis >= 0; axis--) {
        position += index % tensors[tensor].axes[axis].size * tensors[tensor].axes[axis].stride;
        index /= tensors[tensor].axes[axis].size;
    }
    return position;
}

static float *floats_of(const void *arena, int part, int tensor) {
    return (float *)at(arena, STATE) + (size_t)part * STATE_WORDS + tensors[tensor].place;
}

static float *value_at(const void *arena, int part, int tensor, size_t index) {
    return floats_of(arena, part, tensor) + position_of(tensor, index);
}

static inline int8_t *code_at(const void *arena, int tensor, size_t index) {
    return (int8_t *)floats_of(arena, 0, tensor) + position_of(tensor, index);
}

/* Where the value lies among the file's codes. */
static inline size_t stored_index(const stored_codes *stored, size_t index) {
    return stored->start + index / stored->length * stored->stride + index % stored->length;
}

typedef struct {
    float scale, zero_point;
} code_grid;

CIRCLET_OUTLINE code_grid grid_at(const void *arena, const stored_codes *stored, size_t index) {
    const float *scales = (const float *)at(arena, stored->scales);
    const size_t channels = (size_t)stored->form.channels;
    const size_t channel = stored_index(stored, index) / (size_t)stored->form.run % channels;
    code_grid grid;
    grid.scale = scales[channel];
    grid.zero_point = stored->form.has_zero_points ? scales[channels + channel] : 0.0f;
    return grid;
}

static float get_value(const void *arena, int part, int tensor, size_t index) {
    if (holds_codes(tensor)) {
        const code_grid grid = grid_at(arena, tensors[tensor].stored, index);
        return ((float)*code_at(arena, tensor, index) - grid.zero_point) * grid.scale;
    }
    return *value_at(arena, part, tensor, index);
}

/* Codes take the nearest value that they can. */
static void put_value(void *arena, int part, int tensor, size_t index, float value) {
    if (holds_codes(tensor)) {
        const code_grid grid = grid_at(arena, tensors[tensor].stored, index);
        const int32_t *limits = (const int32_t *)at(arena, tensors[tensor].stored->limits);
        const int32_t zero_point = (int32_t)grid.zero_point;
        int32_t code = zero_point;
        if (grid.scale != 0.0f) {
            code = (int8_t)quantize_value(value, grid.scale, zero_point, INT8_MIN, 0);
        }
        code = code < limits[0] ? limits[0] : code;
        *code_at(arena, tensor, index) = (int8_t)(code > limits[1] ? limits[1] : code);
    } else {
        *value_at(arena, part, tensor, index) = value;
    }
}

static void reset_tensor(void *arena, int tensor) {
    const stored_codes *stored = tensors[tensor].stored;
    const void *first = at(arena, tensors[tensor].first);
    if (!HAS_STORED || !stored) {
        copy_floats(floats_of(arena, 0, tensor), (const float *)first, tensors[tensor].size);
        return;
    }
    for (size_t i = 0; i < tensors[tensor].size; i++) {
        const uint8_t byte = ((const uint8_t *)first)[stored_index(stored, i)];
        const int32_t code = stored->form.type == CIRCLET_STORED_INT8 ? (int8_t)byte : byte;
        if (holds_codes(tensor)) {
            *code_at(arena, tensor, i) = (int8_t)code;
        } else {
            const code_grid grid = grid_at(arena, stored, i);
            *value_at(arena, 0, tensor, i) = ((float)code - grid.zero_point) * grid.scale;
        }
    }
}
