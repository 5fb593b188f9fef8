/* Whole clips through the front end that was included before this, each from a fresh state. */
#include "front_ends.h"

static void sound_clips(const sound_tables *tables, const CIRCLET_SOUND_SAMPLE *clips,
                        int64_t count, float *values) {
    sound_state state;
    for (int64_t clip = 0; clip < count; clip++) {
        memset(&state, 0, sizeof state);
        sound_take(tables, &state, clips + clip * CIRCLET_SOUND_CLIP, CIRCLET_SOUND_CLIP);
        const float gain = sound_gain(&state);
        for (int frame = 0; frame < CIRCLET_SOUND_FRAMES; frame++, values += CIRCLET_SOUND_WIDTH) {
            sound_values(tables, &state, frame, gain, values);
        }
    }
}
