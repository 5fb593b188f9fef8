/* The functions of an export that are the same for every model.
 *
 * An export's NAME.c includes this, after it has defined the tables and the macros in capitals.
 * API(x) is NAME_x, and MODEL(X) is the constant NAME_X of its header. */
#include "../noise.h"
#include "arguments.h"
#include "features.h"
#include "run.h"
#include "slot_access.h"
#include "tensors.h"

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
    now->has_hook = 0;
    now->slots_note = 0;
    memcpy(now->weights, &weights, sizeof weights);
    forget_sound(arena);
    return API(reset_weights)(arena);
}

API(status) API(set_hook)(void *arena, API(hook) hook, void *context) {
    control *now = (control *)arena;
    if (!is_ready(arena)) return MODEL(BAD_ARGUMENT);
    now->has_hook = hook != NULL;
    memcpy(now->hook, &hook, sizeof hook);
    memcpy(now->context, &context, sizeof context);
    return MODEL(OK);
}

static API(status) run_prediction(void *arena, const sample_source *sample) {
    const job preparing = {arena, prepare_calls, NONE, 1};
    const job predicting = {arena, predict_calls, PREDICT_FAULT, 1};
    if (HAS_PREPARED && !((control *)arena)->is_prepared) {
        const API(status) status = run_all(&preparing);
        if (status != MODEL(OK)) return status;
        ((control *)arena)->is_prepared = 1;
    }
    return run_on(&predicting, sample);
}

/* Runs the sample as far as its loss, which changes nothing that lasts. */
static API(status)
    run_forward(void *arena, const sample_source *sample, uint32_t kept, float share, float *loss) {
    const job forward = {arena, forward_calls, FAULT, 1};
    float *shares = (float *)at(arena, SAMPLE_SHARES), total = 0.0f;
    API(status) status;
    for (int i = 0; i < GROUP_SIZE; i++) shares[i] = i < MODEL(SAMPLES_PER_CALL) ? share : 0.0f;
    if ((status = run_on(&forward, sample)) != MODEL(OK)) return status;
    for (int i = 0; i < MODEL(SAMPLES_PER_CALL); i++) total += ((float *)at(arena, LOSSES))[i];
    if (!is_finite(total)) return MODEL(BAD_LOSS);
    if (loss) *loss = total * LABELS_PER_SAMPLE / (float)kept;
    return MODEL(OK);
}

static API(status) skip_sample(float *loss) {
    if (loss) *loss = 0.0f;
    return MODEL(OK);
}

static API(status)
    score_sample(void *arena, const sample_source *sample, uint32_t kept, float *loss) {
    return kept ? run_forward(arena, sample, kept, 1.0f, loss) : skip_sample(loss);
}

/* It cannot be cancelled, since a weight that has moved cannot be put back. */
static int run_update(void *arena, const kernel_call *calls, int32_t fault,
                      const sample_source *sample) {
    const job updating = {arena, calls, fault, 0};
    control *now = (control *)arena;
    circlet_scalars *scalars = (circlet_scalars *)at(arena, SCALARS);
    const uint32_t step = now->step + (now->step < UINT32_MAX);
    scalars->learning_rate = now->learning_rate;
    scalars->step = (float)step;
    if (HAS_CODES) scalars->noise = noise_of_step(SEED, step);
    if (run_on(&updating, sample) != MODEL(OK)) return 0;
    now->step = step;
    return 1;
}

#if MODEL(FUSED_UPDATE)
static API(status)
    learn_sample(void *arena, const sample_source *sample, uint32_t kept, float *loss) {
    const uint32_t all = MODEL(SAMPLES_PER_CALL) * LABELS_PER_SAMPLE;
    API(status) status;
    if (!kept) return skip_sample(loss);
    status = run_forward(arena, sample, kept, AVERAGES ? (float)all / (float)kept : 1.0f, loss);
    if (status != MODEL(OK)) return status;
    return run_update(arena, backward_calls, FAULT, sample) ? MODEL(OK) : MODEL(BAD_GRADIENT);
}
#else
static API(status)
    learn_sample(void *arena, const sample_source *sample, uint32_t kept, float *loss) {
    control *now = (control *)arena;
    /* Half a gradient does no harm, unless it was added to those of earlier samples. */
    const job backward = {arena, backward_calls, NONE, !now->pending};
    API(status) status;
    if (!kept) return skip_sample(loss);
    *(int32_t *)at(arena, ACCUMULATE) = now->pending > 0;
    if ((status = run_forward(arena, sample, kept, 1.0f, loss)) != MODEL(OK)) return status;
    if ((status = run_on(&backward, sample)) == MODEL(OK)) now->pending += kept;
    return status;
}

static size_t piece_at(size_t first) {
    return LEARNED_COUNT - first < CIRCLET_PIECE ? LEARNED_COUNT - first : CIRCLET_PIECE;
}

/* Scales and clips the gradients in pieces, so that the hook is not kept waiting. */
static int end_batch(void *arena, float share, float rate) {
    float *gradients = (float *)at(arena, GRADIENTS), squares = 0.0f;
    for (size_t first = 0; first < LEARNED_COUNT; first += CIRCLET_PIECE) {
        squares += scale_gradients(gradients + first, piece_at(first), share);
        wants_cancel(arena, 0);
    }
    for (size_t first = 0; first < LEARNED_COUNT; first += CIRCLET_PIECE) {
        if (!admit_gradients(gradients + first, piece_at(first), squares, CLIP_NORM, rate))
            return 0;
        wants_cancel(arena, 0);
    }
    return 1;
}

API(status) API(update)(void *arena) {
    control *now = (control *)arena;
    float share;
    if (!is_ready(arena)) return MODEL(BAD_ARGUMENT);
    if (!now->pending) return MODEL(EMPTY_BATCH);
    if (wants_cancel(arena, 1)) return MODEL(CANCELLED);
    share = AVERAGES ? LABELS_PER_SAMPLE / (float)now->pending : 1.0f;
    now->pending = 0;
    if (!end_batch(arena, share, now->learning_rate)) return MODEL(BAD_GRADIENT);
    forget_prepared(arena);
    run_update(arena, update_calls, NONE, NULL);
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
    forget_prepared(arena);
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
    forget_prepared(arena);
    for (size_t i = 0; i < count; i++) put_value(arena, part, tensor, first + i, values[i]);
    return MODEL(OK);
}

unsigned char *API(internal_note)(const void *arena) {
    return &((control *)(uintptr_t)arena)->slots_note;
}

void API(internal_grid)(const void *arena, int tensor, size_t index, float *grid) {
    if (holds_codes(tensor)) {
        const code_grid own = grid_at(arena, tensors[tensor].stored, index);
        grid[0] = own.scale;
        grid[1] = own.zero_point;
    }
}
