/* The front end of TFLite Micro's micro_speech, to the bit: every rounding and every wrap-around
 * here is one that its models were trained with. */
#include <math.h>
#include <string.h>

#include "points.h"

#define CIRCLET_SOUND_WIDTH CIRCLET_SOUND_BANDS

typedef circlet_micro_speech_tables sound_tables;
typedef circlet_micro_speech_state sound_state;
typedef struct {
    int32_t re, im;
} sound_complex;

static inline int sound_bit_length(uint32_t value) {
#ifdef __GNUC__
    return value ? 32 - __builtin_clz(value) : 0;
#else
    int length = 0;
    for (; value; value >>= 1) length++;
    return length;
#endif
}

/* Of a product with a fraction of 15 bits. */
static inline int32_t sound_rounded(int32_t product) { return (product + (1 << 14)) >> 15; }

/* About a half or a quarter, which keeps each pass within 16 bits. */
static inline sound_complex sound_part(int32_t re, int32_t im, int32_t parts) {
    const int32_t share = INT16_MAX / parts;
    return (sound_complex){sound_rounded(re * share), sound_rounded(im * share)};
}

static inline sound_complex sound_quarter(const int16_t *point) {
    return sound_part(point[0], point[1], 4);
}

/* Clockwise, by that many 512ths of a circle. */
static inline sound_complex sound_turned(const sound_tables *tables, sound_complex z, int angle) {
    const int32_t sine = tables->sines[angle],
                  cosine = tables->sines[angle + CIRCLET_SOUND_QUARTER];
    return (sound_complex){sound_rounded(z.re * cosine + z.im * sine),
                           sound_rounded(z.im * cosine - z.re * sine)};
}

static inline void sound_butterfly(const sound_tables *tables, int16_t (*points)[2], int gap,
                                   int angle) {
    const sound_complex a = sound_quarter(points[0]);
    sound_complex b = sound_quarter(points[gap]), c = sound_quarter(points[2 * gap]);
    sound_complex d = sound_quarter(points[3 * gap]);
    if (angle) { /* 32767 / 32768 of a quarter rounds to that quarter */
        b = sound_turned(tables, b, angle);
        c = sound_turned(tables, c, 2 * angle);
        d = sound_turned(tables, d, 3 * angle);
    }
    const sound_complex even = {a.re + c.re, a.im + c.im}, odd = {b.re + d.re, b.im + d.im};
    const sound_complex along = {a.re - c.re, a.im - c.im}, across = {b.im - d.im, d.re - b.re};
    points[0][0] = (int16_t)(even.re + odd.re);
    points[0][1] = (int16_t)(even.im + odd.im);
    points[gap][0] = (int16_t)(along.re + across.re);
    points[gap][1] = (int16_t)(along.im + across.im);
    points[2 * gap][0] = (int16_t)(even.re - odd.re);
    points[2 * gap][1] = (int16_t)(even.im - odd.im);
    points[3 * gap][0] = (int16_t)(along.re - across.re);
    points[3 * gap][1] = (int16_t)(along.im - across.im);
}

/* Puts the windowed frame into the points, as loud as they allow. Returns by how many bits. */
static int sound_fill_points(const sound_tables *tables, sound_state *state) {
    int16_t peak = 0;
    for (int i = 0; i < CIRCLET_SOUND_FFT; i++) {
        int32_t value = 0;
        if (i < CIRCLET_SOUND_FRAME) {
            const int at = i < CIRCLET_SOUND_FRAME / 2 ? i : CIRCLET_SOUND_FRAME - 1 - i;
            value = state->samples[i] * tables->window[at] >> 12;
        }
        /* The size of -32768 wraps around, and the peak then climbs back with the values. */
        peak = (int16_t)(value > peak ? value : -value > peak ? -value : peak);
        state->points[sound_place_of(i >> 1)][i & 1] = (int16_t)value;
    }
    const int shift = peak > 0 ? 15 - sound_bit_length((uint32_t)peak) : 0;
    for (int i = 0; i < CIRCLET_SOUND_POINTS; i++) {
        state->points[i][0] = (int16_t)(state->points[i][0] * (1 << shift));
        state->points[i][1] = (int16_t)(state->points[i][1] * (1 << shift));
    }
    return shift;
}

/* A bin joins the spectra of the even and the odd samples, which two mirrored points hold. Each
 * pair of points becomes its two bins. */
static void sound_transform(const sound_tables *tables, int16_t (*points)[2]) {
    for (int gap = 1, stride = 128; gap < CIRCLET_SOUND_POINTS; gap *= 4, stride /= 4) {
        for (int start = 0; start < CIRCLET_SOUND_POINTS; start += 4 * gap) {
            for (int k = 0; k < gap; k++)
                sound_butterfly(tables, points + start + k, gap, k * stride);
        }
    }
    for (int bin = 1; bin <= CIRCLET_SOUND_POINTS / 2; bin++) {
        int16_t *low = points[bin], *high = points[CIRCLET_SOUND_POINTS - bin];
        const sound_complex a = sound_part(low[0], low[1], 2);
        const sound_complex b = sound_part(high[0], (int16_t)-high[1], 2);
        const sound_complex even = {a.re + b.re, a.im + b.im}, gap = {a.re - b.re, a.im - b.im};
        const sound_complex odd = sound_turned(tables, gap, bin + CIRCLET_SOUND_QUARTER);
        low[0] = (int16_t)((even.re + (int16_t)odd.re) >> 1);
        low[1] = (int16_t)((even.im + (int16_t)odd.im) >> 1);
        high[0] = (int16_t)((even.re - (int16_t)odd.re) >> 1);
        high[1] = (int16_t)(((int16_t)odd.im - even.im) >> 1);
    }
}

/* The nearest whole root, but at most 16 bits for a number of 32. The float is only a first guess.
 */
static uint32_t sound_root(uint64_t square) {
    const uint32_t high = (uint32_t)(square >> 32), low = (uint32_t)square;
    uint32_t root = (uint32_t)sqrtf((float)high * 4294967296.0f + (float)low);
    while ((uint64_t)root * root > square) root--;
    while ((uint64_t)root * (root + 1) < square) root++;
    return !high && root > UINT16_MAX ? UINT16_MAX : root;
}

/* The noise follows a band slowly. It has 10 more bits, and the shares here have 14. */
static uint32_t sound_without_noise(uint32_t signal, uint32_t *noise, int band) {
    const uint32_t pace = band & 1 ? 983 : 409, least_share = 819, fine = signal << 10;
    *noise = (uint32_t)(((uint64_t)fine * pace + (uint64_t)*noise * ((1u << 14) - pace)) >> 14);
    const uint32_t left = fine > *noise ? (fine - *noise) >> 10 : 0;
    const uint32_t least = (uint32_t)((uint64_t)signal * least_share >> 14);
    return left > least ? left : least;
}

/* That many bits behind the leading one. */
static inline int32_t sound_fraction(uint32_t value, int length, int bits) {
    return length > 1 ? (int32_t)(value << (33 - length) >> (32 - bits)) : 0;
}

/* Divides by a power of the noise, and then shrinks what hardly stands out from it. */
static uint32_t sound_controlled(const sound_tables *tables, uint32_t signal, uint32_t noise) {
    const int length = sound_bit_length(noise);
    const int16_t *parabola = tables->gains[length];
    const int32_t along = sound_fraction(noise, length, 10);
    const int32_t slope = parabola[1] * 32 + (parabola[2] * along >> 5);
    const uint32_t gain = (uint32_t)(parabola[0] + sound_rounded(slope * along));
    const uint32_t ratio = (uint32_t)((uint64_t)signal * gain >> 6); /* with 12 bits of fraction */
    return ratio < 2u << 12 ? ratio * ratio >> 20 : (ratio >> 6) - 64;
}

/* 64 times the natural logarithm, by way of a binary one with 16 bits of fraction. */
static int16_t sound_level(const sound_tables *tables, uint32_t value) {
    if (value < 2) return 0;
    const int length = sound_bit_length(value);
    const int32_t fraction = sound_fraction(value, length, 16), ln_2 = 45426;
    const int16_t *bulge = tables->bulges + (fraction >> 9);
    const int32_t between = (bulge[1] - bulge[0]) * (fraction & 511) >> 16;
    const int32_t binary = ((length - 1) << 16) + fraction + bulge[0] + between;
    const int32_t natural = (int32_t)(((int64_t)binary * ln_2 + (1 << 15)) >> 16);
    return (int16_t)((natural + (1 << 9)) >> 10);
}

static void sound_frame(const sound_tables *tables, sound_state *state, int row) {
    const int shift = sound_fill_points(tables, state);
    sound_transform(tables, state->points);

    uint64_t risen = 0;
    for (int stretch = 0; stretch <= CIRCLET_SOUND_BANDS; stretch++) {
        uint64_t sum = risen;
        risen = 0;
        for (int bin = tables->ends[stretch]; bin < tables->ends[stretch + 1]; bin++) {
            const int32_t re = state->points[bin][0], im = state->points[bin][1];
            const uint64_t energy = (uint32_t)(re * re) + (uint32_t)(im * im);
            risen += energy * (uint16_t)tables->rising[bin];
            sum += energy * (uint16_t)tables->falling[bin];
        }
        if (!stretch) continue;
        const int band = stretch - 1;
        uint32_t *noise = &state->noise[band];
        const uint32_t signal = sound_without_noise(sound_root(sum) >> shift, noise, band);
        state->levels[row][band] =
            sound_level(tables, sound_controlled(tables, signal, *noise) << 3);
    }
}

/* From a level to a float model's value: 1 / 25.6, which is exact. */
static inline float sound_gain(const sound_state *state) {
    (void)state;
    return 5.0f / 128;
}

/* With a step, the values lie on the codes that micro_speech gives its int8 model. */
static void sound_values(const sound_tables *tables, const sound_state *state, int frame,
                         float gain, float *values) {
    const int16_t *levels = state->levels[sound_row_of(&state->cursor, frame)];
    for (int i = 0; i < CIRCLET_SOUND_BANDS; i++) {
        if (tables->step > 0.0f) {
            const int32_t code = (256 * levels[i] + 333) / 666;
            values[i] = (float)(code < 255 ? code : 255) * tables->step;
        } else {
            values[i] = (float)levels[i] * gain;
        }
    }
}

#include "stream.h"
