/* Both front ends transform 512 real samples as 256 complex points, in four passes of radix 4. */
#ifndef CIRCLET_SOUND_POINTS_H
#define CIRCLET_SOUND_POINTS_H

#include "records.h"

#define CIRCLET_SOUND_QUARTER (CIRCLET_SOUND_FFT / 4) /* from a sine to its cosine */

/* Where a pair of samples goes before the passes: its number with the base-4 digits reversed. */
static inline int sound_place_of(int pair) {
    const int swapped = (pair << 4 | pair >> 4) & 0xff;
    return (swapped & 0x33) << 2 | (swapped >> 2 & 0x33);
}

/* The row of a frame of the clip, which begins with the oldest. */
static inline int sound_row_of(const circlet_sound_cursor *cursor, int frame) {
    const int row = cursor->next + frame;
    return row < CIRCLET_SOUND_FRAMES ? row : row - CIRCLET_SOUND_FRAMES;
}

#endif
