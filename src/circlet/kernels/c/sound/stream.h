/* Cutting samples into frames as they come. A front end's file includes this at its end.
 * A state of zeros has heard nothing. */
#include <stddef.h>

static void sound_take(const sound_tables *tables, sound_state *state,
                       const CIRCLET_SOUND_SAMPLE *samples, size_t count) {
    circlet_sound_cursor *cursor = &state->cursor;
    while (count) {
        const size_t pending = (size_t)cursor->pending, room = CIRCLET_SOUND_FRAME - pending;
        const size_t taken = count < room ? count : room;
        for (size_t i = 0; i < taken; i++) state->samples[pending + i] = samples[i];
        cursor->pending += (int32_t)taken;
        samples += taken;
        count -= taken;
        if (taken < room) return;

        sound_frame(tables, state, cursor->next);
        cursor->pending = CIRCLET_SOUND_FRAME - CIRCLET_SOUND_HOP;
        memcpy(state->samples, state->samples + CIRCLET_SOUND_HOP,
               (CIRCLET_SOUND_FRAME - CIRCLET_SOUND_HOP) * sizeof *state->samples);
        cursor->next = sound_row_of(cursor, 1);
        cursor->is_full |= cursor->next == 0;
    }
}
