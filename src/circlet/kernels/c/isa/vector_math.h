/* Vector transcendental functions, good to a few units in the last place. */

/* ln 2 in two parts; the first has so few bits that whole multiples of it are exact. */
#define LN2_HEAD 0.693359375f
#define LN2_TAIL (-2.12194440e-4f)

/* Adding 1.5 * 2^23 rounds to a whole number, which the low bits then hold. */
#define ROUNDER 12582912.0f

CIRCLET_INLINE vec v_polynomial(vec x, const float *highest_first, const int terms) {
    vec sum = v_splat(highest_first[0]);
    UNROLL for (int i = 1; i < terms; i++)
        sum = v_fma(sum, x, v_splat(highest_first[i]));
    return sum;
}

CIRCLET_INLINE vec v_power_of_two(ivec exponent) { return (vec)((uvec)(exponent + 127) << 23); }

/* e^x = 2^n (1 + rest). Returns rest. */
CIRCLET_INLINE vec v_exp_parts(vec x, ivec *n) {
    static const float series[] = {1.0f / 5040, 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f};
    vec shifted = v_fma(x, v_splat(1.44269504f), v_splat(ROUNDER));
    vec whole = v_sub(shifted, v_splat(ROUNDER));
    vec r = v_fma(whole, v_splat(-LN2_TAIL), v_fma(whole, v_splat(-LN2_HEAD), x));
    *n = (ivec)((uvec)shifted - (uvec)v_splat(ROUNDER));
    return v_fma(v_polynomial(r, series, 6), v_mul(r, r), r);
}

CIRCLET_INLINE vec v_exp(vec x) {
    ivec n;
    vec rest = v_exp_parts(v_min(v_splat(89.0f), v_max(v_splat(-105.0f), x)), &n);
    /* Scaling twice lets the result overflow and underflow by itself. */
    ivec half = n >> 1;
    vec scale = v_power_of_two(half);
    return v_mul(v_fma(rest, scale, scale), v_power_of_two(n - half));
}

/* For x up to 0, which needs less care. What would be denormal may be 0. */
CIRCLET_INLINE vec v_exp_nonpositive(vec x) {
    ivec n;
    vec rest = v_exp_parts(v_max(v_splat(-88.0f), x), &n);
    vec scale = v_power_of_two(n); /* 0 at the lower end */
    return v_fma(rest, scale, scale);
}

/* For x up to 88; without cancellation near 0. */
CIRCLET_INLINE vec v_expm1(vec x) {
    ivec n;
    vec rest = v_exp_parts(v_min(v_splat(88.0f), v_max(v_splat(-30.0f), x)), &n);
    vec scale = v_power_of_two(n);
    return v_fma(rest, scale, v_sub(scale, v_splat(1.0f)));
}

/* tanh x = m / (m + 2) with m = e^2x - 1. */
CIRCLET_INLINE vec v_tanh(vec x) {
    vec m = v_expm1(v_min(v_splat(20.0f), v_add(x, x)));
    return v_div(m, v_add(m, v_splat(2.0f)));
}

/* x = 2^n m with m near 1, and ln m = 2 artanh((m - 1) / (m + 1)). */
CIRCLET_INLINE vec v_log(vec x) {
    static const float series[] = {2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f};
    const vec one = v_splat(1.0f), zero = v_splat(0.0f), infinity = v_splat(INFINITY);
    ivec n = (ivec)((uvec)x - (uvec)v_splat(0.70710678f)) >> 23;
    vec m = (vec)((uvec)x - ((uvec)n << 23));
    vec s = v_div(v_sub(m, one), v_add(m, one));
    vec whole = __builtin_convertvector(n, vec);
    vec small = v_fma(whole, v_splat(LN2_TAIL), v_mul(s, v_polynomial(v_mul(s, s), series, 5)));
    vec result = v_select(v_less(x, infinity), v_fma(whole, v_splat(LN2_HEAD), small), x);
    result = v_select(v_equal(x, zero), v_splat(-INFINITY), result);
    return v_select(v_less(x, zero), v_splat(NAN), result);
}

/* For finite x above -1. The second term restores what rounding 1 + x lost. */
CIRCLET_INLINE vec v_log1p(vec x) {
    vec sum = v_add(x, v_splat(1.0f));
    vec lost = v_sub(x, v_sub(sum, v_splat(1.0f)));
    return v_add(v_log(sum), v_div(lost, sum));
}

/* Adding 2^23 drops the fraction, ties going to even. Larger values have none. */
CIRCLET_INLINE vec v_round(vec x) {
    const vec big = v_splat(8388608.0f), size = v_abs(x);
    vec rounded = (vec)((uvec)v_sub(v_add(size, big), big) | ((uvec)x & 0x80000000u));
    return v_select(v_less(size, big), rounded, x);
}

/* For x >= 0, to 1.5e-7 absolute: Abramowitz and Stegun, formula 7.1.26. `bell` is e^(-x^2). */
CIRCLET_INLINE vec v_erfc_given(vec x, vec bell) {
    static const float series[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f,
                                   0.254829592f};
    vec t = v_div(v_splat(1.0f), v_fma(x, v_splat(0.3275911f), v_splat(1.0f)));
    return v_mul(v_mul(t, v_polynomial(t, series, 5)), bell);
}

/* Near 0 the Taylor series keeps the relative error small. */
CIRCLET_INLINE vec v_erf(vec x) {
    static const float series[] = {1.0f / 9360, -1.0f / 1320, 1.0f / 216, -1.0f / 42,
                                   0.1f,        -1.0f / 3,    1.0f};
    const vec square = v_mul(x, x), size = v_abs(x);
    vec near = v_mul(v_mul(x, v_splat(1.12837917f)), v_polynomial(square, series, 7));
    vec far = v_sub(v_splat(1.0f), v_erfc_given(size, v_exp(v_sub(v_splat(0.0f), square))));
    far = (vec)((uvec)far | ((uvec)x & 0x80000000u));
    return v_select(v_less(size, v_splat(0.6f)), near, far);
}
