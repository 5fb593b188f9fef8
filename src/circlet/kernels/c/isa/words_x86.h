/* words.h for x86-64. */
#if LANES == 16
#define WIDE(name, a, b) (ivec) _mm512_##name((__m512i)(a), (__m512i)(b))
#define ODD_LANES(a) (ivec) _mm512_movehdup_ps((vec)(a)) /* from memory, it is only a load */
#define ROUNDED(a) (ivec) _mm512_cvtps_epi32(a)
#elif LANES == 8
#define WIDE(name, a, b) (ivec) _mm256_##name((__m256i)(a), (__m256i)(b))
#define ODD_LANES(a) (ivec) _mm256_movehdup_ps((vec)(a))
#define ROUNDED(a) (ivec) _mm256_cvtps_epi32(a)
#else
#define WIDE(name, a, b) (ivec) _mm_##name((__m128i)(a), (__m128i)(b))
#define ODD_LANES(a) (ivec) _mm_shuffle_epi32((__m128i)(a), 0xf5)
#define ROUNDED(a) (ivec) _mm_cvtps_epi32(a)
#endif

/* VNNI takes its inputs as unsigned. */
#define STAGED_OFFSET (WORD_VALUES == 4 ? 128 : 0)

typedef uint64_t lane_pairs __attribute__((vector_size(4 * LANES)));

/* With intrinsics alone, GCC copies each sum around its update, and spills. */
CIRCLET_INLINE ivec dot_words(ivec sum, ivec inputs, ivec weights) {
#if defined(DOTS_BYTES) && defined(__AVXVNNI__) && LANES == 8
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(inputs), "x"(weights));
#elif defined(DOTS_BYTES)
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
#elif LANES > 4
    ivec products;
    __asm__("vpmaddwd %2, %3, %1\n vpaddd %1, %0, %0"
            : "+v"(sum), "=v"(products)
            : "v"(inputs), "v"(weights));
#else
    sum = i_dot(sum, inputs, weights);
    __asm__("" : "+v"(sum));
#endif
    return sum;
}

typedef ivec one_word;

CIRCLET_INLINE one_word load_word(const char *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return i_splat(word);
}

CIRCLET_INLINE void dot_word(ivec *sums, one_word inputs, const ivec *weights, const int vectors) {
    UNROLL for (int j = 0; j < vectors; j++)
        sums[j] = dot_words(sums[j], inputs, weights[j]);
}

/* Packing and unpacking work within each 128 bits. These two move groups of four bytes to make up
 * for that. */
CIRCLET_INLINE ivec after_packing(ivec a) {
#if LANES == 16
    return WIDE(permutexvar_epi32, ((ivec){0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}),
                a);
#elif LANES == 8
    return WIDE(permutevar8x32_epi32, a, ((ivec){0, 4, 1, 5, 2, 6, 3, 7}));
#else
    return a;
#endif
}

CIRCLET_INLINE ivec before_unpacking(quad a) {
#if LANES == 8
    return WIDE(permutevar8x32_epi32, a, ((ivec){0, 2, 4, 6, 1, 3, 5, 7}));
#else
    return after_packing((ivec)a);
#endif
}

CIRCLET_INLINE void interleave(ivec *words, const quad *quads) {
    ivec rows[WORD_VALUES];
    UNROLL for (int i = 0; i < WORD_VALUES; i++)
        rows[i] = before_unpacking(quads[i]);
    const ivec first[2] = {WIDE(unpacklo_epi8, rows[0], rows[1]),
                           WIDE(unpackhi_epi8, rows[0], rows[1])};
    UNROLL for (int i = 0; i < 2; i++) {
#ifdef DOTS_BYTES
        const ivec second =
            i ? WIDE(unpackhi_epi8, rows[2], rows[3]) : WIDE(unpacklo_epi8, rows[2], rows[3]);
        words[2 * i] = WIDE(unpacklo_epi16, first[i], second);
        words[2 * i + 1] = WIDE(unpackhi_epi16, first[i], second);
#else
        words[2 * i] = (ivec)((hvec)WIDE(unpacklo_epi8, first[i], first[i]) >> 8);
        words[2 * i + 1] = (ivec)((hvec)WIDE(unpackhi_epi8, first[i], first[i]) >> 8);
#endif
    }
}

/* A multiplication gives 64 bits for every other lane. */
typedef struct {
    ivec even, odd, shift;
#if LANES == 4
    ivec kept_bits;
    vec power;
#endif
} quick_factor;

/* SSE2 has no signed multiplication of 32 bits. */
#define GAINS_WITHOUT_SIGN (LANES > 4)

/* The exponent is at most -1, and at most -2 unless `is_signed`. */
CIRCLET_INLINE quick_factor quick_factor_of(ivec multiplier, ivec exponent, int is_signed) {
    quick_factor f;
    f.even = is_signed ? i_add(multiplier, multiplier) : multiplier;
    f.odd = ODD_LANES(f.even);
    f.shift = (is_signed ? -1 : -2) - exponent;
#if LANES == 4
    f.kept_bits = i_shift_left(i_splat(-1), f.shift);
    f.power = (vec)((127 - f.shift) << 23);
#endif
    return f;
}

/* SSE2 cannot shift each lane by its own count. Without the bits that go, a value fits a float, or
 * else it is far beyond any byte. */
CIRCLET_INLINE ivec shifted_by(ivec a, const quick_factor *f) {
#if LANES == 4
    return v_to_integers(v_min(v_mul(v_to_floats(a & f->kept_bits), f->power), v_splat(1024.0f)));
#else
    return a >> f->shift;
#endif
}

CIRCLET_INLINE ivec upper_lanes(lane_pairs even, lane_pairs odd) {
#if LANES == 16
    return (ivec)_mm512_mask_shuffle_epi32((__m512i)odd, 0x5555, (__m512i)even,
                                           (_MM_PERM_ENUM)0xf5);
#elif LANES == 8
    return (ivec)_mm256_blend_epi32((__m256i)ODD_LANES(even), (__m256i)odd, 0xaa);
#else
    return (ivec)_mm_shuffle_epi32((__m128i)_mm_shuffle_ps((vec)even, (vec)odd, 0xdd), 0xd8);
#endif
}

/* Unless `is_signed`, a negative sum gives some value that is not positive. */
CIRCLET_INLINE ivec doubled_steps(ivec sums, const quick_factor *f, const int is_signed) {
#if GAINS_WITHOUT_SIGN
    if (!is_signed) {
        const lane_pairs even = (lane_pairs)WIDE(mul_epi32, sums, f->even);
        const lane_pairs odd = (lane_pairs)WIDE(mul_epi32, ODD_LANES(sums), f->odd);
        return upper_lanes(even + (1u << 30), odd + (1u << 30)) >> f->shift;
    }
#endif
    (void)is_signed;
    const lane_pairs even = (lane_pairs)WIDE(mul_epu32, sums, f->even);
    const lane_pairs odd = (lane_pairs)WIDE(mul_epu32, ODD_LANES(sums), f->odd);
    const ivec high = upper_lanes(even + (1u << 31), odd + (1u << 31));
    /* A negative sum was read as 2^32 more. Taking away one more sends its ties from zero. */
    return shifted_by(i_add(high, ~f->even & sums >> 31), f);
}

/* A NaN, and what is too low, become the lowest integer. */
CIRCLET_INLINE ivec real_steps(ivec sums, vec real) {
    return ROUNDED(v_min(v_splat(512.0f), v_mul(v_to_floats(sums), real)));
}

typedef struct {
    ivec offset, lowest, highest;
} byte_limits;

CIRCLET_INLINE byte_limits limits_of(const circlet_int8_output *p, const int are_doubled) {
    const hvec none = {0};
    byte_limits limits;
    limits.offset = (ivec)(none + (int16_t)(are_doubled ? 2 * p->zero_point + 1 : p->zero_point));
    limits.lowest = LANES == 4 ? (ivec)(none + (int16_t)p->lowest) : (ivec)splat_quad(p->lowest);
    limits.highest = LANES == 4 ? (ivec)(none + (int16_t)p->highest) : (ivec)splat_quad(p->highest);
    return limits;
}

CIRCLET_INLINE quad narrow_steps(const ivec *steps, const byte_limits *limits,
                                 const int are_doubled) {
    ivec halves[2];
    UNROLL for (int i = 0; i < 2; i++) {
        const ivec packed = WIDE(packs_epi32, steps[2 * i], steps[2 * i + 1]);
        halves[i] = (ivec)((hvec)WIDE(adds_epi16, packed, limits->offset) >> (are_doubled ? 1 : 0));
#if LANES == 4 /* it has no maximum of signed bytes */
        halves[i] = WIDE(min_epi16, WIDE(max_epi16, halves[i], limits->lowest), limits->highest);
#endif
    }
    ivec bytes = WIDE(packs_epi16, halves[0], halves[1]);
#if LANES > 4
    bytes = WIDE(min_epi8, WIDE(max_epi8, bytes, limits->lowest), limits->highest);
#endif
    return (quad)after_packing(bytes);
}

CIRCLET_INLINE uint64_t bits_within(quad x, quad lowest, quad highest) {
#if LANES == 16
    const __mmask64 is_above = _mm512_cmpge_epi8_mask((__m512i)x, (__m512i)lowest);
    return _mm512_mask_cmple_epi8_mask(is_above, (__m512i)x, (__m512i)highest);
#elif LANES == 8
    return ~(uint32_t)_mm256_movemask_epi8((__m256i)((x < lowest) | (x > highest)));
#else
    return (uint32_t)_mm_movemask_epi8((__m128i)((x < lowest) | (x > highest))) ^ 0xffff;
#endif
}

CIRCLET_INLINE quad larger_bytes(quad a, quad b) {
#if LANES > 4
    return (quad)WIDE(max_epi8, a, b);
#else
    return a ^ ((a ^ b) & (quad)(a < b));
#endif
}

CIRCLET_INLINE void zip_sixteen(uint32_t *words, const uint8_t *const *runs) {
    __m128i x[4];
    UNROLL for (int i = 0; i < 4; i++)
        memcpy(x + i, runs[i], 16);
    const __m128i low[2] = {_mm_unpacklo_epi8(x[0], x[1]), _mm_unpacklo_epi8(x[2], x[3])};
    const __m128i high[2] = {_mm_unpackhi_epi8(x[0], x[1]), _mm_unpackhi_epi8(x[2], x[3])};
    x[0] = _mm_unpacklo_epi16(low[0], low[1]);
    x[1] = _mm_unpackhi_epi16(low[0], low[1]);
    x[2] = _mm_unpacklo_epi16(high[0], high[1]);
    x[3] = _mm_unpackhi_epi16(high[0], high[1]);
    UNROLL for (int i = 0; i < 4; i++)
        memcpy(words + 4 * i, x + i, 16);
}

#if LANES > 4
#define LOOKS_UP_QUADS

/* A shuffle looks among 16 bytes, and gives 0 for an index with its top bit set. */
CIRCLET_INLINE quad look_up_quad(const uint8_t *table, quad indices) {
    ivec found = i_splat(0);
    UNROLL for (int first = 0; first < 256; first += 16) {
        __m128i part;
        memcpy(&part, table + first, sizeof part);
        const ivec own = WIDE(adds_epu8, indices ^ splat_quad(first), splat_quad(0x70));
#if LANES == 16
        found |= WIDE(shuffle_epi8, _mm512_broadcast_i32x4(part), own);
#else
        found |= WIDE(shuffle_epi8, _mm256_broadcastsi128_si256(part), own);
#endif
    }
    return (quad)found;
}
#endif
