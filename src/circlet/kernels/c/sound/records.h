/* The tables and the state of the audio front ends. Python reads this file, and fills the tables.
 */
#ifndef CIRCLET_SOUND_RECORDS_H
#define CIRCLET_SOUND_RECORDS_H

#include <stdint.h>

#define CIRCLET_SOUND_RATE 16000
#define CIRCLET_SOUND_CLIP 16000
#define CIRCLET_SOUND_FRAME 480
#define CIRCLET_SOUND_HOP 320
#define CIRCLET_SOUND_FRAMES 49
#define CIRCLET_SOUND_FFT 512
#define CIRCLET_SOUND_POINTS 256
#define CIRCLET_SOUND_BANDS 40
#define CIRCLET_SOUND_MFCCS 10

/* The latest frames lie in a ring. */
typedef struct {
    int32_t pending; /* samples of the next frame */
    int32_t next;    /* its row, which in a full ring is the oldest */
    int32_t is_full;
} circlet_sound_cursor;

/* In both tables, `sines` has one period, and a window only its first half. The peaks of the mel
 * bands cut the spectrum into stretches: stretch s ends before bin `ends[s + 1]`, and in it band s
 * rises while band s - 1 falls. */
typedef struct {
    float window[241];
    float sines[CIRCLET_SOUND_FFT];
    float rising[128];
    float cosines[CIRCLET_SOUND_MFCCS][CIRCLET_SOUND_BANDS];
    uint8_t ends[42];
} circlet_mlperf_kws_tables;

/* A clip's peak is known only at its end, so the bands wait unscaled. */
typedef struct {
    circlet_sound_cursor cursor;
    float samples[CIRCLET_SOUND_FRAME];
    float points[CIRCLET_SOUND_POINTS][2];
    float bands[CIRCLET_SOUND_FRAMES][CIRCLET_SOUND_BANDS];
    float ranges[CIRCLET_SOUND_FRAMES][2]; /* the lowest and highest sample of each frame's hop */
} circlet_mlperf_kws_state;

typedef struct {
    float step; /* of an input on the grid of the int8 micro_speech model, and else 0 */
    int16_t window[240];
    int16_t sines[CIRCLET_SOUND_FFT];
    int16_t rising[241], falling[241];
    int16_t gains[33][3]; /* a parabola for each bit length of the noise */
    int16_t bulges[129];  /* of log2(1 + x) over x */
    uint8_t ends[42];
} circlet_micro_speech_tables;

typedef struct {
    circlet_sound_cursor cursor;
    uint32_t noise[CIRCLET_SOUND_BANDS];
    int16_t samples[CIRCLET_SOUND_FRAME];
    int16_t points[CIRCLET_SOUND_POINTS][2];
    int16_t levels[CIRCLET_SOUND_FRAMES][CIRCLET_SOUND_BANDS];
} circlet_micro_speech_state;

#endif
