/* An LSTM on int8, with the roundings of LiteRT's kernel.
 * A gate's sum is an int16 with 3 whole bits, and its result an int16 fraction. */
#include "params.h"
#include "simd.h"

#define CIRCLET_ONE 32767 /* as near as a fraction comes */
#define CIRCLET_GATE_BITS 3

CIRCLET_INLINE int32_t between(int32_t value, int32_t low, int32_t high) {
    return value < low ? low : value > high ? high : value;
}

CIRCLET_INLINE int32_t as_short(int32_t value) { return between(value, INT16_MIN, INT16_MAX); }

/* Ties go away from zero. */
CIRCLET_INLINE int32_t shifted_down(int64_t value, int32_t bits) {
    const int64_t half = ((int64_t)1 << bits) >> 1;
    return (int32_t)(value < 0 ? -((half - value) >> bits) : (value + half) >> bits);
}

CIRCLET_INLINE int32_t times_factor(int32_t value, circlet_factor f) {
    const int32_t left = f.exponent > 0 ? f.exponent : 0;
    const int64_t product = (int64_t)(int32_t)((uint32_t)value << left) * f.multiplier;
    return shifted_down((product + (1 << 30)) >> 31, left - f.exponent);
}

CIRCLET_INLINE int32_t times_fraction(int32_t a, int32_t b) { return (a * b + (1 << 14)) >> 15; }

/* exp(-x), for x >= 0 with that many bits after the point: a series around -1/8 for the part of x
 * within a quarter, and a factor for each higher bit. */
static int32_t decay(int32_t x, int32_t point) {
    static const int16_t factors[] = {25520, 19875, 12055, 4435, 600, 11, 0};
    const int32_t quarters = (x - 1) >> (point - 2);
    const int32_t t = 4096 - (x - quarters * (1 << (point - 2))) * (1 << (15 - point));
    const int32_t square = times_fraction(t, t);
    const int32_t tail =
        shifted_down(times_fraction(square, square), 2) + times_fraction(square, t);
    const int32_t series = t + shifted_down(times_fraction(tail, 10923) + square, 1);
    int32_t result = as_short(28918 + times_fraction(28918, series));
    if (x == 0) return CIRCLET_ONE;
    for (int32_t bit = 0; bit < 7; bit++) {
        if (quarters >> bit & 1) result = times_fraction(result, factors[bit]);
    }
    return quarters >> 7 ? 0 : result;
}

/* 2 / (1 + fraction) with 13 bits after the point, by three steps of Newton's method. */
static int32_t reciprocal(int32_t fraction) {
    const int32_t half = (fraction + CIRCLET_ONE + 1) >> 1;
    int32_t x = 23130 + times_fraction(half, -15420);
    for (int step = 0; step < 3; step++) {
        x += 4 * times_fraction(x, 8192 - times_fraction(half, x));
    }
    return x;
}

static int32_t fixed_logistic(int32_t x) {
    const int32_t upper = as_short(2 * reciprocal(decay(x < 0 ? -x : x, 15 - CIRCLET_GATE_BITS)));
    return x > 0 ? upper : x < 0 ? CIRCLET_ONE - upper : 16384;
}

static int32_t fixed_tanh(int32_t x, int32_t point) {
    const int32_t size = as_short(4 * (reciprocal(decay(x < 0 ? -x : x, point - 1)) - 8192));
    return x > 0 ? size : x < 0 ? -size : 0;
}

CIRCLET_INLINE uint32_t byte_products(const int8_t *weights, const int8_t *x, int32_t zero_point,
                                      int32_t count) {
    uint32_t sum = 0;
    for (int32_t i = 0; i < count; i++) sum += (uint32_t)(weights[i] * (x[i] - zero_point));
    return sum;
}

/* The first step has no `last` output. */
static int32_t gate_sum(const circlet_int8_lstm *p, void *const *operands, const int8_t *x,
                        const int8_t *last, int32_t gate, int32_t cell) {
    const ptrdiff_t row = (ptrdiff_t)(gate - p->first_gate) * p->cells + cell;
    const int8_t *weights = (const int8_t *)operands[CIRCLET_LSTM_WEIGHTS] + row * p->features;
    const int8_t *recurrent = (const int8_t *)operands[CIRCLET_LSTM_RECURRENT] + row * p->cells;
    const uint32_t fresh = byte_products(weights, x, p->input_zero_point, p->features) +
                           ((const uint32_t *)operands[CIRCLET_LSTM_BIASES])[row];
    const uint32_t carried = last ? byte_products(recurrent, last, p->zero_point, p->cells) : 0;
    const int32_t from_state = times_factor((int32_t)carried, p->state_factors[gate]);
    return as_short(as_short(times_factor((int32_t)fresh, p->input_factors[gate])) +
                    between(from_state, -65536, 65536));
}

/* A unit is a sequence. The scratch holds its cells. */
CIRCLET_KERNEL(int8_lstm) {
    const circlet_int8_lstm *p = (const circlet_int8_lstm *)params;
    int32_t *cells = (int32_t *)scratch;
    for (ptrdiff_t at = (ptrdiff_t)begin * p->steps; at < (ptrdiff_t)end * p->steps; at++) {
        const int8_t *x = (const int8_t *)operands[CIRCLET_LSTM_X] + at * p->features;
        int8_t *out = (int8_t *)operands[CIRCLET_LSTM_OUT] + at * p->cells;
        const int8_t *last = at % p->steps ? out - p->cells : NULL;
        for (int32_t i = 0; i < p->cells; i++) {
            const int32_t kept = fixed_logistic(gate_sum(p, operands, x, last, 1, i));
            const int32_t admitted = p->first_gate
                                         ? CIRCLET_ONE - kept
                                         : fixed_logistic(gate_sum(p, operands, x, last, 0, i));
            const int32_t news =
                fixed_tanh(gate_sum(p, operands, x, last, 2, i), 15 - CIRCLET_GATE_BITS);
            const int32_t shown = fixed_logistic(gate_sum(p, operands, x, last, 3, i));
            const int32_t sum = shifted_down(last ? kept * cells[i] : 0, 15) +
                                shifted_down(admitted * news, 30 - p->cell_point);
            int32_t steps;
            cells[i] = between(sum, p->lowest_cell, p->highest_cell);
            steps = times_factor(shown * fixed_tanh(cells[i], p->cell_point), p->output_factor);
            out[i] = (int8_t)between(between(steps, -256, 256) + p->zero_point, INT8_MIN, INT8_MAX);
        }
    }
}
