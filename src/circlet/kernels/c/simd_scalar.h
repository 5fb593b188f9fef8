/* The one-lane form of simd.h: strict C99, with libm for the transcendental functions. */
#define LANES 1

/* Only hints: tiles stay in registers if their loops are unrolled. */
#if defined(__GNUC__) && (defined(__clang__) || __GNUC__ >= 8) && defined(__OPTIMIZE__)
#define CIRCLET_INLINE static inline __attribute__((always_inline))
#define CIRCLET_OUTLINE static __attribute__((noinline))
#ifdef __clang__
#define UNROLL
#else
#define UNROLL _Pragma("GCC unroll 4")
#endif
#else
#define CIRCLET_INLINE static inline
#define CIRCLET_OUTLINE static
#define UNROLL
#endif

typedef float vec;
typedef int vmask;

CIRCLET_INLINE vec v_splat(float value) { return value; }
CIRCLET_INLINE vec v_load(const float *from) { return *from; }
CIRCLET_INLINE void v_store(float *to, vec value) { *to = value; }
CIRCLET_INLINE vec v_load_part(const float *from, int count) { return count ? *from : 0.0f; }

CIRCLET_INLINE void v_store_part(float *to, vec value, int count) {
    if (count) *to = value;
}

CIRCLET_INLINE vec v_add(vec a, vec b) { return a + b; }
CIRCLET_INLINE vec v_sub(vec a, vec b) { return a - b; }
CIRCLET_INLINE vec v_mul(vec a, vec b) { return a * b; }
CIRCLET_INLINE vec v_div(vec a, vec b) { return a / b; }
#if defined(FP_FAST_FMAF) || defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
CIRCLET_INLINE vec v_fma(vec a, vec b, vec c) { return fmaf(a, b, c); }
#else
CIRCLET_INLINE vec v_fma(vec a, vec b, vec c) { return a * b + c; }
#endif
CIRCLET_INLINE vec v_max(vec a, vec b) { return a > b ? a : b; }
CIRCLET_INLINE vec v_min(vec a, vec b) { return a < b ? a : b; }
CIRCLET_INLINE vec v_abs(vec a) { return fabsf(a); }
CIRCLET_INLINE vec v_sqrt(vec a) { return sqrtf(a); }
CIRCLET_INLINE vec v_exp(vec a) { return expf(a); }
CIRCLET_INLINE vec v_log(vec a) { return logf(a); }
CIRCLET_INLINE vec v_log1p(vec a) { return log1pf(a); }
CIRCLET_INLINE vec v_tanh(vec a) { return tanhf(a); }

CIRCLET_INLINE vmask v_less(vec a, vec b) { return a < b; }
CIRCLET_INLINE vmask v_equal(vec a, vec b) { return a == b; }
CIRCLET_INLINE vmask v_both(vmask a, vmask b) { return a && b; }
CIRCLET_INLINE vmask v_first_lanes(int count) { return count > 0; }
CIRCLET_INLINE vec v_select(vmask mask, vec yes, vec no) { return mask ? yes : no; }

CIRCLET_INLINE float v_sum_lanes(vec a) { return a; }
CIRCLET_INLINE float v_max_lanes(vec a) { return a; }
CIRCLET_INLINE void v_transpose(vec *rows) { (void)rows; }

CIRCLET_INLINE vec v_round(vec a) { return rintf(a); }
CIRCLET_INLINE vec v_erf(vec a) { return erff(a); }
CIRCLET_INLINE vec v_expm1(vec a) { return expm1f(a); }

CIRCLET_INLINE vec v_erfc_given(vec a, vec bell) {
    (void)bell;
    return erfcf(a);
}
