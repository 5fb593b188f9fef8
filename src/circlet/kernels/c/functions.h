/* The functions of the map kernel. */
#ifndef CIRCLET_FUNCTIONS_H
#define CIRCLET_FUNCTIONS_H

#include "params.h"
#include "simd.h"

CIRCLET_INLINE vec negate(vec x) { return v_mul(x, v_splat(-1.0f)); }
CIRCLET_INLINE vec indicator(vmask holds) { return v_select(holds, v_splat(1.0f), v_zero()); }

CIRCLET_INLINE vec logistic(vec x) {
    const vec one = v_splat(1.0f);
    return v_div(one, v_add(one, v_exp(negate(x))));
}

CIRCLET_INLINE vec softplus(vec x) {
    return v_add(v_max(v_zero(), x), v_log1p(v_exp(negate(v_abs(x)))));
}

CIRCLET_INLINE vec sign(vec x) {
    vec negative = v_select(v_less(x, v_zero()), v_splat(-1.0f), x);
    return v_select(v_less(v_zero(), x), v_splat(1.0f), negative);
}

CIRCLET_INLINE vec round_down(vec x) {
    vec nearest = v_round(x);
    return v_sub(nearest, indicator(v_less(x, nearest)));
}

/* The nearest float16. Adding 2^13 times a value to it pushes out its last 13 bits. */
CIRCLET_INLINE vec round_to_half(vec x) {
    const vec spread = v_add(v_mul(x, v_splat(0x1p13f)), x);
    const vec normal = v_sub(spread, v_sub(spread, x));
    const vec subnormal = v_mul(v_round(v_mul(x, v_splat(0x1p24f))), v_splat(0x1p-24f));
    return v_select(v_less(v_abs(x), v_splat(0x1p-14f)), subnormal, normal);
}

/* The standard normal distribution function, and in `bell` e^(-x^2 / 2). */
CIRCLET_INLINE vec normal_share(vec x, vec *bell) {
    vec tail;
    *bell = v_exp_nonpositive(v_mul(v_mul(x, x), v_splat(-0.5f)));
    tail = v_mul(v_erfc_given(v_mul(v_abs(x), v_splat(0.70710678f)), *bell), v_splat(0.5f));
    return v_select(v_less(x, v_zero()), tail, v_sub(v_splat(1.0f), tail));
}

CIRCLET_INLINE vec gelu(vec x) {
    vec bell;
    return v_mul(x, normal_share(x, &bell));
}

CIRCLET_INLINE vec gelu_slope(vec x) {
    vec bell, share = normal_share(x, &bell);
    return v_fma(v_mul(x, bell), v_splat(0.39894228f), share);
}

/* Exported C has a bit set for each function that it uses, and leaves out the code of the rest. */
#ifndef CIRCLET_FUNCTIONS_USED
#define CIRCLET_FUNCTIONS_USED (~0ull)
#endif
#define FUNCTION(name, result)                                                                     \
    case CIRCLET_##name: return CIRCLET_FUNCTIONS_USED >> CIRCLET_##name & 1 ? (result) : a

static inline float floor_modulus(float a, float b) {
    const float rest = fmodf(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

static inline float libm_function(int function, float a, float b) {
    switch (function) {
        FUNCTION(SIN, sinf(a));
        FUNCTION(COS, cosf(a));
        FUNCTION(POW, powf(a, b));
        FUNCTION(ATAN2, atan2f(a, b));
        FUNCTION(FLOOR_MOD, floor_modulus(a, b));
    default: return a;
    }
}

/* These are rare in models, and hard to get right over their whole range. */
static inline vec lane_by_lane(int function, vec a, vec b) {
    float left[LANES], right[LANES];
    v_store(left, a);
    v_store(right, b);
    for (int i = 0; i < LANES; i++) left[i] = libm_function(function, left[i], right[i]);
    return v_load(left);
}

CIRCLET_INLINE vec apply(const int function, vec a, vec b, vec alpha, vec beta) {
    switch (function) {
        FUNCTION(ADD, v_add(a, b));
        FUNCTION(SUB, v_sub(a, b));
        FUNCTION(MUL, v_mul(a, b));
        FUNCTION(DIV, v_div(a, b));
        FUNCTION(FLOOR_DIV, round_down(v_div(a, b)));
        FUNCTION(MAXIMUM, v_select(v_equal(a, a), v_max(a, b), a));
        FUNCTION(MINIMUM, v_select(v_equal(a, a), v_min(a, b), a));
        FUNCTION(LESS, indicator(v_less(a, b)));
        FUNCTION(EQUAL, indicator(v_equal(a, b)));
        FUNCTION(PASS_BETWEEN, v_pass_between(a, b, alpha, beta));
        FUNCTION(AFFINE, v_fma(a, alpha, beta));
        FUNCTION(CLAMP, v_clamp(a, alpha, beta));
        FUNCTION(ABS, v_abs(a));
        FUNCTION(SQUARE, v_mul(a, a));
        FUNCTION(SQRT, v_sqrt(a));
        FUNCTION(RSQRT, v_div(v_splat(1.0f), v_sqrt(a)));
        FUNCTION(SIGN, sign(a));
        FUNCTION(FLOOR, round_down(a));
        FUNCTION(ROUND, v_round(a));
        FUNCTION(ROUND_TO_HALF, round_to_half(a));
        FUNCTION(TANH_GRADIENT, v_mul(a, v_sub(v_splat(1.0f), v_mul(b, b))));
        FUNCTION(LOGISTIC_GRADIENT, v_mul(a, v_mul(b, v_sub(v_splat(1.0f), b))));
        FUNCTION(EXP, v_exp(a));
        FUNCTION(LOG, v_log(a));
        FUNCTION(TANH, v_tanh(a));
        FUNCTION(LOGISTIC, logistic(a));
        FUNCTION(SOFTPLUS, softplus(a));
        FUNCTION(ELU, v_select(v_less(a, v_zero()), v_expm1(a), a));
        FUNCTION(ERF, v_erf(a));
        FUNCTION(GELU, gelu(a));
        FUNCTION(GELU_GRADIENT, v_mul(a, gelu_slope(b)));
    default: return lane_by_lane(function, a, b);
    }
}

#endif
