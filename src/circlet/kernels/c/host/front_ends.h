/* The audio front ends on a host, for whole clips. Python reads this file. */
#ifndef CIRCLET_FRONT_ENDS_H
#define CIRCLET_FRONT_ENDS_H

#include "../sound/records.h"

void circlet_mlperf_kws(const circlet_mlperf_kws_tables *tables, const float *clips, int64_t count,
                        float *values);
void circlet_micro_speech(const circlet_micro_speech_tables *tables, const int16_t *clips,
                          int64_t count, float *values);

#endif
