/* Any processor: one lane in strict C99, with libm for the transcendental functions. */
#define LANES 1
#define VECTOR_REGISTERS 32
#define HALVES 1

/* Only hints: tiles stay in registers if their loops are unrolled. */
#if defined(__GNUC__) && (defined(__clang__) || __GNUC__ >= 8) && defined(__OPTIMIZE__)
#define CIRCLET_INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLL
#else
#define UNROLL _Pragma("GCC unroll 4")
#endif
#else
#define CIRCLET_INLINE static inline
#define UNROLL
#endif

typedef float vec;
typedef int32_t ivec;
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
CIRCLET_INLINE vec v_fma_exact(vec a, vec b, vec c) { return fmaf(a, b, c); }
CIRCLET_INLINE vec v_max(vec a, vec b) { return a > b ? a : b; }
CIRCLET_INLINE vec v_min(vec a, vec b) { return a < b ? a : b; }
CIRCLET_INLINE vec v_abs(vec a) { return fabsf(a); }
CIRCLET_INLINE vec v_sqrt(vec a) { return sqrtf(a); }
CIRCLET_INLINE vec v_exp(vec a) { return expf(a); }
CIRCLET_INLINE vec v_exp_nonpositive(vec a) { return expf(a); }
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

CIRCLET_INLINE vec v_to_floats(ivec a) { return (float)a; }
CIRCLET_INLINE ivec v_to_integers(vec a) { return (ivec)a; }
CIRCLET_INLINE uint32_t v_mask_bits(vmask mask) { return (uint32_t)mask; }
CIRCLET_INLINE vmask v_bits_mask(uint32_t bits) { return bits & 1; }

CIRCLET_INLINE ivec v_load_bytes(const int8_t *from, int count) { return count ? *from : 0; }

CIRCLET_INLINE void v_store_bytes(int8_t *to, ivec value, int count) {
    if (count) *to = (int8_t)value;
}

CIRCLET_INLINE ivec i_splat(int32_t value) { return value; }
CIRCLET_INLINE ivec i_add(ivec a, ivec b) { return (ivec)((uint32_t)a + (uint32_t)b); }
CIRCLET_INLINE ivec i_shift_left(ivec a, ivec bits) { return (ivec)((uint32_t)a << bits); }
CIRCLET_INLINE ivec i_less(ivec a, ivec b) { return -(a < b); }
CIRCLET_INLINE ivec i_max(ivec a, ivec b) { return a > b ? a : b; }
CIRCLET_INLINE ivec i_min(ivec a, ivec b) { return a < b ? a : b; }
CIRCLET_INLINE ivec i_load(const int32_t *from, int count) { return count ? *from : 0; }
CIRCLET_INLINE void i_store(int32_t *to, ivec value) { *to = value; }
CIRCLET_INLINE int32_t i_sum_lanes(ivec a) { return a; }
CIRCLET_INLINE ivec i_low_half(ivec a) { return a; }
CIRCLET_INLINE ivec i_load_halves(const int16_t *from) { return *from; }
CIRCLET_INLINE ivec i_widen_bytes(const int8_t *from, int count) { return count ? *from : 0; }
CIRCLET_INLINE ivec i_dot(ivec sum, ivec a, ivec b) { return i_add(sum, a * b); }

CIRCLET_INLINE ivec i_multiply_high(ivec a, ivec b) {
    return (ivec)(((int64_t)a * b + (1 << 30)) >> 31);
}
