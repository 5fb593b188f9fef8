/* What the vector forms of simd.h share, in GCC and Clang vector extensions. Needs LANES. */
#ifdef __OPTIMIZE__
#define CIRCLET_INLINE static inline __attribute__((always_inline))
#else /* a debug build would take minutes */
#define CIRCLET_INLINE static inline
#endif
#define CIRCLET_OUTLINE static __attribute__((noinline))
#define PREFETCH(address) __builtin_prefetch(address)
#ifdef __clang__
#define UNROLL _Pragma("unroll")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(4)));

/* Stops the compiler from giving every address of an unrolled loop a register of its own. */
CIRCLET_INLINE const float *opaque_pointer(const float *pointer) {
    __asm__("" : "+r"(pointer));
    return pointer;
}

CIRCLET_INLINE vec v_load(const float *from) { return *(const unaligned_vec *)from; }
CIRCLET_INLINE void v_store(float *to, vec value) { *(unaligned_vec *)to = value; }
CIRCLET_INLINE vec v_div(vec a, vec b) { return a / b; }
CIRCLET_INLINE vec v_abs(vec a) { return (vec)((ivec)a & 0x7fffffff); }

#if LANES < 16
typedef ivec vmask;

CIRCLET_INLINE vmask v_both(vmask a, vmask b) { return a & b; }

CIRCLET_INLINE vec v_select(vmask mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

CIRCLET_INLINE vmask v_first_lanes(int count) {
    ivec lane = {0};
    UNROLL for (int i = 0; i < LANES; i++)
        lane[i] = i;
    return lane < count;
}
#endif

#if LANES == 4
CIRCLET_INLINE vec v_load_part(const float *from, int count) {
    vec value = {from[0], count > 1 ? from[1] : 0.0f, count > 2 ? from[2] : 0.0f, 0.0f};
    return value;
}

CIRCLET_INLINE void v_store_part(float *to, vec value, int count) {
    to[0] = value[0];
    if (count > 1) to[1] = value[1];
    if (count > 2) to[2] = value[2];
}

CIRCLET_INLINE float v_sum_lanes(vec a) { return (a[0] + a[2]) + (a[1] + a[3]); }
#endif

CIRCLET_INLINE float v_max_lanes(vec a) {
    float largest = a[0];
    UNROLL for (int i = 1; i < LANES; i++)
        largest = largest > a[i] ? largest : a[i];
    return largest;
}
