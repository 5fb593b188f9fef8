/* What the hosts' int8 kernels use of SSE2, AVX or NEON.
 *
 * A *word* is a lane of an ivec with WORD_VALUES values in it: four bytes where the set has
 * DOTS_BYTES, and else two int16. A *quad* is a vector of bytes, so it has the values of four
 * ivecs. An input is *staged* when it has the type of a word's values, and STAGED_OFFSET added.
 *
 * Each family of processors defines:
 * - dot_words(sum, inputs, weights), which adds up the products of each lane's two words;
 * - dot_word(sums, load_word(from), weights, vectors), which has one word of inputs for all lanes;
 * - interleave(words, quads), whose word i has value i of each of WORD_VALUES quads;
 * - doubled_steps(sums, factor, is_signed), which with `narrow_steps` rounds as `rescale` does;
 * - real_steps(sums, factor), which rounds as onnxruntime does;
 * - narrow_steps(steps, limits, are_doubled), which makes a quad of results from four ivecs;
 * - bits_within(quad, lowest, highest), which has a bit for each value from the one to the other;
 * - larger_bytes(a, b), and with LOOKS_UP_QUADS look_up_quad(table, indices);
 * - zip_sixteen(words, runs), whose word i has byte i of each of four runs of 16. */
#ifndef CIRCLET_WORDS_H
#define CIRCLET_WORDS_H

#include "../requantize.h"

#ifdef DOTS_BYTES
#define WORD_VALUES 4
#else
#define WORD_VALUES 2
#endif
#define QUAD_BYTES (4 * LANES)

typedef int8_t quad __attribute__((vector_size(QUAD_BYTES)));

CIRCLET_INLINE ivec load_words(const void *from) {
    ivec words;
    memcpy(&words, from, sizeof words);
    return words;
}

CIRCLET_INLINE void store_words(void *to, ivec words) { memcpy(to, &words, sizeof words); }
CIRCLET_INLINE quad splat_quad(int32_t value) { return (quad){0} + (int8_t)value; }

#ifdef __ARM_NEON
#include "words_arm.h"
#else
#include "words_x86.h"
#endif

/* Arm's small cores run in order, so a tile loads its inputs well before it multiplies them. */
#ifdef __aarch64__
#define LOADS_AHEAD 1
#define KEEP_LOADED(value) __asm__ volatile("" : "+w"(value))
#else
#define LOADS_AHEAD 0
#define KEEP_LOADED(value) (void)0
#endif

/* The first `count` bytes, which may be more than a quad has. Nothing past them is read. */
CIRCLET_INLINE quad load_quad(const int8_t *from, ptrdiff_t count) {
    if (__builtin_expect(count >= QUAD_BYTES, 1)) return (quad)load_words(from);
#if LANES == 16
    return (quad)_mm512_maskz_loadu_epi8(((uint64_t)1 << count) - 1, from);
#else
    int8_t bytes[QUAD_BYTES] = {0};
    memcpy(bytes, from, (size_t)count);
    return (quad)load_words(bytes);
#endif
}

/* Words that are full of one staged input. */
CIRCLET_INLINE ivec splat_staged(int32_t value) {
    return WORD_VALUES == 4 ? (ivec)splat_quad(value + STAGED_OFFSET)
                            : (ivec)((hvec){0} + (int16_t)value);
}

#endif
