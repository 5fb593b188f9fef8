/* The front end of MLPerf Tiny's keyword model: ten MFCCs a frame, of a clip divided by its peak.
 * The samples' unit cancels out, so int16 samples and their fractions give the same bits. */
#include <math.h>
#include <string.h>

#include "points.h"

#define CIRCLET_SOUND_WIDTH CIRCLET_SOUND_MFCCS

typedef circlet_mlperf_kws_tables sound_tables;
typedef circlet_mlperf_kws_state sound_state;
typedef struct {
    float re, im;
} sound_complex;

static inline sound_complex sound_point(const float *point) {
    return (sound_complex){point[0], point[1]};
}

/* It turns a point clockwise by that many 512ths of a circle. */
static inline sound_complex sound_turn(const sound_tables *tables, int angle) {
    return (sound_complex){tables->sines[angle + CIRCLET_SOUND_QUARTER], -tables->sines[angle]};
}

static inline sound_complex sound_times(sound_complex a, sound_complex b) {
    return (sound_complex){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

static inline void sound_butterfly(float (*points)[2], int gap, sound_complex b, sound_complex c,
                                   sound_complex d) {
    const sound_complex a = sound_point(points[0]);
    const sound_complex even = {a.re + c.re, a.im + c.im}, odd = {b.re + d.re, b.im + d.im};
    const sound_complex along = {a.re - c.re, a.im - c.im}, across = {b.im - d.im, d.re - b.re};
    points[0][0] = even.re + odd.re;
    points[0][1] = even.im + odd.im;
    points[gap][0] = along.re + across.re;
    points[gap][1] = along.im + across.im;
    points[2 * gap][0] = even.re - odd.re;
    points[2 * gap][1] = even.im - odd.im;
    points[3 * gap][0] = along.re - across.re;
    points[3 * gap][1] = along.im - across.im;
}

static void sound_transform(const sound_tables *tables, float (*points)[2]) {
    for (int at = 0; at < CIRCLET_SOUND_POINTS; at += 4) {
        sound_butterfly(points + at, 1, sound_point(points[at + 1]), sound_point(points[at + 2]),
                        sound_point(points[at + 3]));
    }
    for (int gap = 4, stride = 32; gap < CIRCLET_SOUND_POINTS; gap *= 4, stride /= 4) {
        for (int k = 0; k < gap; k++) {
            const sound_complex once = sound_turn(tables, k * stride);
            const sound_complex twice = sound_turn(tables, 2 * k * stride);
            const sound_complex thrice = sound_turn(tables, 3 * k * stride);
            for (int at = k; at < CIRCLET_SOUND_POINTS; at += 4 * gap) {
                sound_butterfly(points + at, gap, sound_times(sound_point(points[at + gap]), once),
                                sound_times(sound_point(points[at + 2 * gap]), twice),
                                sound_times(sound_point(points[at + 3 * gap]), thrice));
            }
        }
    }
}

/* A bin joins the spectra of the even and the odd samples, which two mirrored points hold. */
static inline float sound_magnitude(const sound_tables *tables, sound_state *state, int bin) {
    const float *low = state->points[bin], *high = state->points[CIRCLET_SOUND_POINTS - bin];
    const sound_complex odd = {low[1] + high[1], high[0] - low[0]};
    const sound_complex turned = sound_times(odd, sound_turn(tables, bin));
    const float re = (low[0] + high[0]) + turned.re, im = (low[1] - high[1]) + turned.im;
    return 0.5f * sqrtf(re * re + im * im);
}

static void sound_find_range(const float *samples, int count, float *range) {
    float lowest = samples[0], highest = samples[0];
    for (int i = 1; i < count; i++) {
        lowest = samples[i] < lowest ? samples[i] : lowest;
        highest = samples[i] > highest ? samples[i] : highest;
    }
    range[0] = lowest;
    range[1] = highest;
}

static void sound_frame(const sound_tables *tables, sound_state *state, int row) {
    sound_find_range(state->samples, CIRCLET_SOUND_HOP, state->ranges[row]);
    for (int i = 0; i < CIRCLET_SOUND_FFT; i += 2) {
        float *point = state->points[sound_place_of(i / 2)];
        if (i < CIRCLET_SOUND_FRAME / 2) {
            point[0] = state->samples[i] * tables->window[i];
            point[1] = state->samples[i + 1] * tables->window[i + 1];
        } else if (i < CIRCLET_SOUND_FRAME) {
            point[0] = state->samples[i] * tables->window[CIRCLET_SOUND_FRAME - i];
            point[1] = state->samples[i + 1] * tables->window[CIRCLET_SOUND_FRAME - i - 1];
        } else {
            point[0] = point[1] = 0.0f;
        }
    }
    sound_transform(tables, state->points);

    float risen = 0.0f;
    for (int stretch = 0; stretch <= CIRCLET_SOUND_BANDS; stretch++) {
        float band = risen;
        risen = 0.0f;
        for (int bin = tables->ends[stretch]; bin < tables->ends[stretch + 1]; bin++) {
            const float magnitude = sound_magnitude(tables, state, bin);
            risen += tables->rising[bin] * magnitude;
            band += (1.0f - tables->rising[bin]) * magnitude;
        }
        if (stretch) state->bands[row][stretch - 1] = band;
    }
}

/* MLPerf divides by the highest sample, not the largest. Where that is 0, or less than any int16
 * could be, the largest takes its place. */
static float sound_gain(const sound_state *state) {
    float range[2];
    sound_find_range(state->samples, state->cursor.pending, range);
    for (int row = 0; row < CIRCLET_SOUND_FRAMES; row++) {
        if (state->ranges[row][0] < range[0]) range[0] = state->ranges[row][0];
        if (state->ranges[row][1] > range[1]) range[1] = state->ranges[row][1];
    }
    const float peak = fabsf(range[1]) * 32768.0f < -range[0] ? -range[0] : fabsf(range[1]);
    return peak > 1e-30f ? 1.0f / peak : 0.0f;
}

/* Of a positive, normal float. Each libm rounds its own way, and a board must agree with a host. */
static inline float sound_logarithm(float value) {
    const uint32_t root_of_half = 0x3f3504f3u, one = 0x3f800000u;
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits += one - root_of_half;
    const int32_t exponent = (int32_t)(bits >> 23) - 127;
    bits = (bits & 0x7fffffu) + root_of_half;
    memcpy(&value, &bits, sizeof bits);
    /* ln(x) = 2 atanh((x - 1) / (x + 1)) */
    const float ratio = (value - 1.0f) / (value + 1.0f), square = ratio * ratio;
    const float rest = square * (2.0f / 3 + square * (2.0f / 5 + square * (2.0f / 7)));
    return (float)exponent * 0.69314718f + ratio * (2.0f + rest);
}

static void sound_values(const sound_tables *tables, const sound_state *state, int frame,
                         float gain, float *values) {
    const float *bands = state->bands[sound_row_of(&state->cursor, frame)];
    float logs[CIRCLET_SOUND_BANDS];
    for (int i = 0; i < CIRCLET_SOUND_BANDS; i++)
        logs[i] = sound_logarithm(bands[i] * gain + 1e-6f);
    for (int k = 0; k < CIRCLET_SOUND_MFCCS; k++) {
        float sum = 0.0f;
        for (int i = 0; i < CIRCLET_SOUND_BANDS; i++) sum += tables->cosines[k][i] * logs[i];
        values[k] = sum;
    }
}

#include "stream.h"
