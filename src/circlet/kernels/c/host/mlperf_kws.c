#define CIRCLET_SOUND_SAMPLE float
#include "../sound/mlperf_kws.h"

#include "clips.h"

void circlet_mlperf_kws(const sound_tables *tables, const float *clips, int64_t count,
                        float *values) {
    sound_clips(tables, clips, count, values);
}
