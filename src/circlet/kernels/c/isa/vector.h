/* What all sets with vectors share, in GCC's and Clang's vector extensions. Needs LANES. */
#ifdef __OPTIMIZE__
#define CIRCLET_INLINE static inline __attribute__((always_inline))
#else /* a debug build would take minutes */
#define CIRCLET_INLINE static inline
#endif
#define PREFETCH(address) __builtin_prefetch(address)
#define PREFETCH_FAR(address) __builtin_prefetch(address, 0, 2) /* to the second cache */

/* A tile's loops have constant counts only after inlining. Clang waits for that only when told to
 * unroll fully, and otherwise leaves the sums in memory. Boards keep the smaller code. */
#if defined(__clang__) && !defined(__ARM_FEATURE_MVE)
#define UNROLL _Pragma("clang loop unroll(full)")
#pragma clang diagnostic ignored "-Wpass-failed" /* a few counts never become constant */
#elif defined(__clang__)
#define UNROLL _Pragma("unroll")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

#define HALVES (2 * LANES)

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef int16_t hvec __attribute__((vector_size(4 * LANES)));
typedef int8_t bvec __attribute__((vector_size(2 * LANES)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(4)));

CIRCLET_INLINE vec v_load(const float *from) { return *(const unaligned_vec *)from; }
CIRCLET_INLINE void v_store(float *to, vec value) { *(unaligned_vec *)to = value; }
CIRCLET_INLINE vec v_div(vec a, vec b) { return a / b; }
CIRCLET_INLINE vec v_abs(vec a) { return (vec)((ivec)a & 0x7fffffff); }

#if LANES <= 4 /* wider sets halve the vector first */
CIRCLET_INLINE float v_max_lanes(vec a) {
    float largest = a[0];
    UNROLL for (int i = 1; i < LANES; i++)
        largest = largest > a[i] ? largest : a[i];
    return largest;
}
#endif

CIRCLET_INLINE vec v_to_floats(ivec a) { return __builtin_convertvector(a, vec); }
CIRCLET_INLINE ivec v_to_integers(vec a) { return __builtin_convertvector(a, ivec); }

CIRCLET_INLINE ivec i_splat(int32_t value) { return (ivec){0} + value; }
CIRCLET_INLINE ivec i_add(ivec a, ivec b) { return (ivec)((uvec)a + (uvec)b); }
CIRCLET_INLINE ivec i_shift_left(ivec a, ivec bits) { return (ivec)((uvec)a << (uvec)bits); }
CIRCLET_INLINE ivec i_less(ivec a, ivec b) { return a < b; }
CIRCLET_INLINE void i_store(int32_t *to, ivec value) { memcpy(to, &value, sizeof value); }

/* A small value as the pair (value, 0), so that i_dot multiplies whole lanes by it. */
CIRCLET_INLINE ivec i_low_half(ivec a) { return a & 0xffff; }

CIRCLET_INLINE ivec i_load_halves(const int16_t *from) {
    ivec value;
    memcpy(&value, from, sizeof value);
    return value;
}
