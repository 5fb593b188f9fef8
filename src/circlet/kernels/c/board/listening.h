/* From a microphone's samples to the model's input.
 *
 * An export's NAME.c includes this after a front end, its `sound_constants` and `put_input`. */
#include "control.h"

typedef char sound_fits[sizeof(sound_state) <= SOUND_BYTES ? 1 : -1];

API(status) API(listen)(void *arena, const int16_t *samples, size_t count) {
    if (!is_ready(arena) || (count && !samples)) return MODEL(BAD_ARGUMENT);
    sound_take(&sound_constants, (sound_state *)at(arena, SOUND), samples, count);
    return MODEL(OK);
}

API(status) API(reset_sound)(void *arena) {
    if (!is_ready(arena)) return MODEL(BAD_ARGUMENT);
    forget_sound(arena);
    return MODEL(OK);
}

static inline float scaled_feature(float value, size_t index) {
#if SOUND_IS_SCALED
    static const float scales[] = SOUND_RAW(SCALE), means[] = SOUND_RAW(MEAN);
    static const float deviations[] = SOUND_RAW(STD);
    const size_t channel = index % SOUND_RAW(COUNT);
    return (value * scales[channel] - means[channel]) / deviations[channel];
#else
    (void)index;
    return value;
#endif
}

const SOUND_INPUT *API(sound_input)(void *arena) {
    const sound_state *state;
    float gain, values[CIRCLET_SOUND_WIDTH];
    void *input;
    if (!is_ready(arena)) return NULL;
    state = (const sound_state *)at(arena, SOUND);
    if (!state->cursor.is_full) return NULL;
    input = at(arena, FIRST_INPUT);
    gain = sound_gain(state);
    for (size_t frame = 0, index = 0; frame < CIRCLET_SOUND_FRAMES; frame++) {
        sound_values(&sound_constants, state, (int)frame, gain, values);
        for (int i = 0; i < CIRCLET_SOUND_WIDTH; i++, index++) {
            put_input(input, index, scaled_feature(values[i], index));
        }
    }
    return (const SOUND_INPUT *)input;
}
