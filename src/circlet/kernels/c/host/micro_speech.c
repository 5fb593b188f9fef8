#define CIRCLET_SOUND_SAMPLE int16_t
#include "../sound/micro_speech.h"

#include "clips.h"

void circlet_micro_speech(const sound_tables *tables, const int16_t *clips, int64_t count,
                          float *values) {
    sound_clips(tables, clips, count, values);
}
