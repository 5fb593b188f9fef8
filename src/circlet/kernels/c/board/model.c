/* The functions of an export that are the same for every model.
 *
 * An export's NAME.c includes this, after it has defined the tables and the macros in capitals.
 * API(x) is NAME_x, and MODEL(X) is the constant NAME_X of its header. */
#include <string.h>

#include "../noise.h"
#include "../rounding.h"
#include "../step_end.h"
#include "fence.h"
#include "outline.h"

/* The arena starts with this, then has the weights and each moment in STATE_WORDS words. */
typedef struct {
    uint32_t tag, step, pending; /* samples; or where some may be ignored, the kept labels */
    float learning_rate;
    unsigned char weights[8]; /* a pointer, as bytes so that the arena needs no more alignment */
} control;

OUTLINE int is_ready(const void *arena) {
    fence(arena);
    return arena && (uintptr_t)arena % 4 == 0 && ((const control *)arena)->tag == CODE_TAG;
}

static void *at(const void *arena, int32_t place) {
    const char *weights;
    fence(arena);
    if (place == NONE) return NULL;
    if (place > 0) return (char *)arena + place;
    memcpy(&weights, ((const control *)arena)->weights, sizeof weights);
    return (char *)weights - place;
}

/* Runs the rows from `row` to `end` or to the table's end. Returns 0 once `raised` is set. */
static int run_table(void *arena, const kernel_call *table, int32_t row, int32_t end,
                     const loop_step *around, const int32_t *raised) {
    for (; (!HAS_LOOPS || row < end) && table[row].params; row++) {
        const kernel_call *call = &table[row];
        void *operands[CIRCLET_MAX_OPERANDS];
        if (HAS_LOOPS && !call->kernel) {
            loop_step step = {around, (const circlet_strides *)call->params, row + 1, 0};
            row += call->scratch;
            for (; step.index < call->units; step.index++) {
                if (!run_table(arena, table, step.first_call, row + 1, &step, raised)) return 0;
            }
            continue;
        }
        for (int i = 0; i < CIRCLET_MAX_OPERANDS; i++) operands[i] = at(arena, call->operands[i]);
        if (HAS_LOOPS) move_operands(operands, around, row);
        call->kernel(call->params, operands, 0, call->units, (float *)at(arena, call->scratch));
        fence(arena);
        if (raised && *raised) return 0;
    }
    return 1;
}

/* Returns 0 as soon as a kernel raises the flag at `fault`. */
static int run(void *arena, const kernel_call *table, int32_t fault) {
    int32_t *raised = (int32_t *)at(arena, fault);
    if (raised) *raised = 0;
    return run_table(arena, table, 0, INT32_MAX, NULL, raised);
}

static int are_finite(const float *values, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (!is_finite(values[i])) return 0;
    }
    return 1;
}

/* A loop, because libc's memcpy takes some 300 bytes that a small model needs nowhere else. */
OUTLINE void copy_floats(float *to, const float *from, size_t count) {
    for (size_t i = 0; i < count; i++) to[i] = from[i];
}

#include "tensors.h"

/* Each of these checks an argument, and puts that many copies of it into the arena. */

OUTLINE int take_bytes(void *to, const void *from, size_t count, size_t copies) {
    for (size_t i = 0; from && i < copies; i++) memcpy((char *)to + i * count, from, count);
    return from != NULL;
}

OUTLINE int take_floats(void *to, const float *from, size_t count, size_t copies) {
    if (!from || !are_finite(from, count)) return 0;
    for (size_t i = 0; i < copies; i++) copy_floats((float *)to + i * count, from, count);
    return 1;
}

OUTLINE int take_fractions(void *to, const float *from, size_t count, size_t copies,
                           int are_flags) {
    for (size_t i = 0; from && i < count; i++) {
        if (from[i] < 0.0f || from[i] > 1.0f) return 0;
        if (are_flags && from[i] > 0.0f && from[i] < 1.0f) return 0;
    }
    return take_floats(to, from, count, copies);
}

OUTLINE int take_indices(void *to, const int32_t *from, size_t count, size_t copies, int32_t lowest,
                         int32_t highest) {
    for (size_t i = 0; from && i < count; i++) {
        if (from[i] < lowest || from[i] > highest) return 0;
    }
    return take_bytes(to, from, count * sizeof *from, copies);
}

/* These two also count the labels that are kept. The step knows the others as IGNORED. */
#define IGNORED (-100)

OUTLINE int take_labels(void *to, const int32_t *from, size_t count, size_t copies, int32_t classes,
                        int32_t ignored, uint32_t *kept) {
    int32_t *labels = (int32_t *)to;
    *kept = 0;
    for (size_t i = 0; from && i < count; i++) {
        labels[i] = from[i] == ignored ? IGNORED : from[i];
        if (labels[i] == IGNORED) continue;
        if (labels[i] < 0 || labels[i] >= classes) return 0;
        ++*kept;
    }
    return from && take_bytes(labels + count, labels, count * sizeof *labels, copies - 1);
}

OUTLINE int take_marks(void *to, const float *from, size_t count, size_t copies, int32_t ignored,
                       uint32_t *kept) {
    float *marks = (float *)to;
    if (!from || !are_finite(from, count)) return 0;
    *kept = 0;
    for (size_t i = 0; i < count; i++) {
        marks[i] = from[i] == (float)ignored ? (float)IGNORED : from[i];
        if (marks[i] == (float)IGNORED) continue;
        if (marks[i] < 0.0f || marks[i] > 1.0f) return 0;
        ++*kept;
    }
    return take_floats(marks + count, marks, count, copies - 1);
}

OUTLINE int take_reals(void *to, const float *from, size_t count, size_t copies, float scale,
                       int32_t zero_point, int32_t lowest, int32_t rounds_as_onnx) {
    uint8_t *bytes = (uint8_t *)to;
    if (!from || !are_finite(from, count)) return 0;
    for (size_t i = 0; i < count; i++) {
        bytes[i] = quantize_value(from[i], scale, zero_point, lowest, rounds_as_onnx);
    }
    return take_bytes(bytes + count, bytes, count, copies - 1);
}

API(status) API(init)(void *arena, const void *weights) {
    control *now = (control *)arena;
    uint32_t start[2];
    fence(arena);
    if (!arena || !weights || ((uintptr_t)arena | (uintptr_t)weights) % 4)
        return MODEL(BAD_ARGUMENT);
    memcpy(start, weights, sizeof start);
    if (start[0] != 0x57544c43u || start[1] != CODE_TAG) return MODEL(BAD_WEIGHTS);
    now->tag = CODE_TAG;
    now->learning_rate = LEARNING_RATE;
    memcpy(now->weights, &weights, sizeof weights);
    return API(reset_weights)(arena);
}

/* Runs the sample in the arena as far as its loss. Until then nothing that lasts has changed. */
static API(status) run_forward(void *arena, uint32_t kept, float share, float *loss) {
    float *shares = (float *)at(arena, SAMPLE_SHARES), total = 0.0f;
    for (int i = 0; i < GROUP_SIZE; i++) shares[i] = i < MODEL(SAMPLES_PER_CALL) ? share : 0.0f;
    if (!run(arena, forward_calls, FAULT)) return MODEL(BAD_INPUT);
    for (int i = 0; i < MODEL(SAMPLES_PER_CALL); i++) total += ((float *)at(arena, LOSSES))[i];
    if (!is_finite(total)) return MODEL(BAD_LOSS);
    if (loss) *loss = total * LABELS_PER_SAMPLE / (float)kept;
    return MODEL(OK);
}

static API(status) skip_sample(float *loss) {
    if (loss) *loss = 0.0f;
    return MODEL(OK);
}

static int run_update(void *arena, const kernel_call *calls, int32_t fault) {
    control *now = (control *)arena;
    circlet_scalars *scalars = (circlet_scalars *)at(arena, SCALARS);
    const uint32_t step = now->step + (now->step < UINT32_MAX);
    scalars->learning_rate = now->learning_rate;
    scalars->step = (float)step;
    if (HAS_CODES) scalars->noise = noise_of_step(SEED, step);
    if (!run(arena, calls, fault)) return 0;
    now->step = step;
    return 1;
}

#if MODEL(FUSED_UPDATE)
static API(status) learn_sample(void *arena, uint32_t kept, float *loss) {
    const uint32_t all = MODEL(SAMPLES_PER_CALL) * LABELS_PER_SAMPLE;
    API(status) status;
    if (!kept) return skip_sample(loss);
    status = run_forward(arena, kept, AVERAGES ? (float)all / (float)kept : 1.0f, loss);
    if (status != MODEL(OK)) return status;
    return run_update(arena, backward_calls, FAULT) ? MODEL(OK) : MODEL(BAD_GRADIENT);
}
#else
static API(status) learn_sample(void *arena, uint32_t kept, float *loss) {
    control *now = (control *)arena;
    API(status) status;
    if (!kept) return skip_sample(loss);
    *(int32_t *)at(arena, ACCUMULATE) = now->pending > 0;
    if ((status = run_forward(arena, kept, 1.0f, loss)) != MODEL(OK)) return status;
    run(arena, backward_calls, NONE);
    now->pending += kept;
    return MODEL(OK);
}

API(status) API(update)(void *arena) {
    control *now = (control *)arena;
    float *gradients, squares;
    if (!is_ready(arena)) return MODEL(BAD_ARGUMENT);
    if (!now->pending) return MODEL(EMPTY_BATCH);
    gradients = (float *)at(arena, GRADIENTS);
    squares = scale_gradients(gradients, LEARNED_COUNT,
                              AVERAGES ? LABELS_PER_SAMPLE / (float)now->pending : 1.0f);
    now->pending = 0;
    if (!admit_gradients(gradients, LEARNED_COUNT, squares, CLIP_NORM, now->learning_rate)) {
        return MODEL(BAD_GRADIENT);
    }
    run_update(arena, update_calls, NONE);
    return MODEL(OK);
}
#endif

API(status) API(reset_gradients)(void *arena) {
    if (!is_ready(arena)) return MODEL(BAD_ARGUMENT);
    ((control *)arena)->pending = 0;
    return MODEL(OK);
}

API(status) API(reset_optimizer)(void *arena) {
    if (!is_ready(arena)) return MODEL(BAD_ARGUMENT);
    for (ptrdiff_t moment = 1; moment <= MODEL(MOMENTS); moment++) {
        memset((float *)at(arena, STATE) + moment * STATE_WORDS, 0, STATE_WORDS * sizeof(float));
    }
    return API(set_step)(arena, 0);
}

API(status) API(reset_weights)(void *arena) {
    if (!is_ready(arena)) return MODEL(BAD_ARGUMENT);
    for (int tensor = 0; tensor < MODEL(TENSORS); tensor++) reset_tensor(arena, tensor);
    API(reset_gradients)(arena);
    return API(reset_optimizer)(arena);
}

API(status) API(set_learning_rate)(void *arena, float rate) {
    if (!is_ready(arena) || !is_finite(rate) || rate < 0.0f) return MODEL(BAD_ARGUMENT);
    ((control *)arena)->learning_rate = rate;
    return MODEL(OK);
}

uint32_t API(step)(const void *arena) {
    return is_ready(arena) ? ((const control *)arena)->step : 0;
}

API(status) API(set_step)(void *arena, uint32_t step) {
    if (!is_ready(arena)) return MODEL(BAD_ARGUMENT);
    ((control *)arena)->step = step;
    return MODEL(OK);
}

const uint8_t *API(fingerprint)(const void *arena) {
    return is_ready(arena) ? (const uint8_t *)at(arena, FLASH(8)) : NULL;
}

const char *API(tensor_name)(int tensor) {
    return API(tensor_size)(tensor) ? tensor_names[tensor] : NULL;
}

size_t API(tensor_size)(int tensor) {
    return tensor >= 0 && tensor < MODEL(TENSORS) ? tensors[tensor].size : 0;
}

static int is_inside(const void *arena, int part, int tensor, size_t first, size_t count) {
    const size_t size = API(tensor_size)(tensor);
    return is_ready(arena) && part >= 0 && part <= MODEL(MOMENTS) && size && first <= size &&
           count <= size - first;
}

API(status)
API(read)(const void *arena, int part, int tensor, size_t first, size_t count, float *values) {
    if (!values || !is_inside(arena, part, tensor, first, count)) return MODEL(BAD_ARGUMENT);
    for (size_t i = 0; i < count; i++) values[i] = get_value(arena, part, tensor, first + i);
    return MODEL(OK);
}

API(status)
API(write)(void *arena, int part, int tensor, size_t first, size_t count, const float *values) {
    if (!values || !is_inside(arena, part, tensor, first, count)) return MODEL(BAD_ARGUMENT);
    if (!are_finite(values, count)) return MODEL(BAD_INPUT);
    for (size_t i = 0; part == MODEL(SECOND_MOMENT) && i < count; i++) {
        if (values[i] < 0.0f) return MODEL(BAD_INPUT);
    }
    for (size_t i = 0; i < count; i++) put_value(arena, part, tensor, first + i, values[i]);
    return MODEL(OK);
}
