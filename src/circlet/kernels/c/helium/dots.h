/* Patches times filters, 16 products an instruction, into a tile of sums. Both are plain bytes, and
 * the filters lie as in the file. The instruction adds to an even core register. */
#ifndef CIRCLET_HELIUM_DOTS_H
#define CIRCLET_HELIUM_DOTS_H

#include "sums.h"

#define VECTOR_BYTES 16

typedef struct {
    int32_t filter_skip;   /* r0: from where a filter's last vector ends to the next but one */
    const int8_t *upper;   /* r1 */
    const int32_t *end;    /* r2: of the upper row of sums */
    const int8_t *middle;  /* r3 */
    const int8_t *lower;   /* r5 */
    const int8_t *first;   /* r7 */
    const int8_t *second;  /* r11 */
    int32_t *sums;         /* r12 */
    int32_t further_depth; /* lr: after the first vector */
} three_patches;

typedef struct {
    int32_t filter_skip;      /* r0: likewise, to the fourth filter after it */
    const int8_t *patch;      /* r1 */
    const int32_t *end;       /* r2 */
    const int8_t *filters[4]; /* r3, r5, r7, r8 */
    int32_t *sums;            /* r12 */
    int32_t depth;            /* lr */
} one_patch;

typedef struct {
    const int8_t *filters[4]; /* r0, r2, r4, r6 */
    const int8_t *patches;    /* r7 */
    int32_t depth;            /* r8 */
    int32_t *sums;            /* r12 */
    int32_t rows;             /* lr */
} short_patches;

/* clang-format off */
#define THREE_BY_TWO(dot)                                                                          \
    "vldrb.8 q0, [r7], #16\n"                                                                      \
    "vldrb.8 q2, [r1], #16\n"                                                                      \
    dot " r0, q0, q2\n"                                                                            \
    "vldrb.8 q1, [r11], #16\n"                                                                     \
    dot " r2, q1, q2\n"                                                                            \
    "vldrb.8 q3, [r3], #16\n"                                                                      \
    dot " r4, q0, q3\n"                                                                            \
    "vldrb.8 q2, [r5], #16\n"                                                                      \
    dot " r6, q1, q3\n"                                                                            \
    dot " r8, q0, q2\n"                                                                            \
    dot " r10, q1, q2\n"

/* Three patches of more than one vector, times each pair of filters. */
ASSEMBLY void dot_three_patches(IN_REGISTER const three_patches *job) {
    __asm__(SAVE_REGISTERS
            "ldm r0, {r0-r3, r5, r7, r11, r12, lr}\n"
            "push {r0-r3, r5, lr}\n"
            "1:\n"
            THREE_BY_TWO("vmladav.s8")
            "dlstp.8 lr, lr\n"
            "2:\n"
            THREE_BY_TWO("vmladava.s8")
            "letp lr, 2b\n"
            "strd r4, r6, [r12, #64]\n"
            "strd r8, r10, [r12, #128]\n"
            "strd r0, r2, [r12], #8\n"
            "ldm sp, {r0-r3, r5, lr}\n"
            "add r7, r0\n"
            "add r11, r0\n"
            "cmp r12, r2\n"
            "bne 1b\n"
            "add sp, #24\n"
            RESTORE_AND_RETURN);
}

#define EACH_FOUR_FILTERS(load_patch, add, times_patch)                                            \
    SAVE_REGISTERS                                                                                 \
    "ldm r0, {r0-r3, r5, r7, r8, r12, lr}\n"                                                       \
    "push {r0-r2, lr}\n"                                                                           \
    "1:\n"                                                                                         \
    "movs r0, #0\n"                                                                                \
    "movs r2, #0\n"                                                                                \
    "movs r4, #0\n"                                                                                \
    "movs r6, #0\n"                                                                                \
    "dlstp.8 lr, lr\n"                                                                             \
    "2:\n"                                                                                         \
    load_patch                                                                                     \
    "vldrb.8 q0, [r3], #16\n" add " r0, q0" times_patch "\n"                                       \
    "vldrb.8 q1, [r5], #16\n" add " r2, q1" times_patch "\n"                                       \
    "vldrb.8 q0, [r7], #16\n" add " r4, q0" times_patch "\n"                                       \
    "vldrb.8 q1, [r8], #16\n" add " r6, q1" times_patch "\n"                                       \
    "letp lr, 2b\n"                                                                                \
    "stm r12!, {r0, r2, r4, r6}\n"                                                                 \
    "ldm sp, {r0-r2, lr}\n"                                                                        \
    "add r3, r0\n"                                                                                 \
    "add r5, r0\n"                                                                                 \
    "add r7, r0\n"                                                                                 \
    "add r8, r0\n"                                                                                 \
    "cmp r12, r2\n"                                                                                \
    "bne 1b\n"                                                                                     \
    "add sp, #16\n"                                                                                \
    RESTORE_AND_RETURN

ASSEMBLY void dot_one_patch(IN_REGISTER const one_patch *job) {
    __asm__(EACH_FOUR_FILTERS("vldrb.8 q2, [r1], #16\n", "vmladava.s8", ", q2"));
}

/* As for a patch of ones. */
ASSEMBLY void add_up_filters(IN_REGISTER const one_patch *job) {
    __asm__(EACH_FOUR_FILTERS("", "vaddva.s8", ""));
}

/* Patches of up to one vector, times four filters that stay in registers. */
ASSEMBLY void dot_short_patches(IN_REGISTER const short_patches *job) {
    __asm__("push {r4, r6-r8, lr}\n"
            "vpush {d8, d9}\n"
            "ldm r0, {r0, r2, r4, r6-r8, r12, lr}\n"
            "vctp.8 r8\n"
            "vpstttt\n"
            "vldrbt.8 q0, [r0]\n"
            "vldrbt.8 q1, [r2]\n"
            "vldrbt.8 q2, [r4]\n"
            "vldrbt.8 q3, [r6]\n"
            "1:\n"
            "vpst\n"
            "vldrbt.8 q4, [r7]\n"
            "vmladav.s8 r0, q0, q4\n"
            "vmladav.s8 r2, q1, q4\n"
            "add r7, r8\n"
            "vmladav.s8 r4, q2, q4\n"
            "vmladav.s8 r6, q3, q4\n"
            "strd r4, r6, [r12, #8]\n"
            "strd r0, r2, [r12], #64\n"
            "le lr, 1b\n"
            "vpop {d8, d9}\n"
            "pop {r4, r6-r8, pc}\n");
}
/* clang-format on */

/* Up to 16 filters, one after the other. */
typedef struct {
    const int8_t *first;
    int32_t count, depth;
} filter_group;

CIRCLET_INLINE int32_t whole_vectors(int32_t bytes) {
    return (bytes + VECTOR_BYTES - 1) & -VECTOR_BYTES;
}

/* Surplus ones repeat the last. */
CIRCLET_INLINE void point_at_four(const int8_t **four, const filter_group *f, int32_t first) {
    UNROLL for (int i = 0; i < 4; i++)
        four[i] = f->first + min_int(first + i, f->count - 1) * f->depth;
}

/* Without a patch, the filters' own sums. It writes whole vectors. */
static void dot_row(int32_t *sums, const int8_t *patch, const filter_group *f) {
    void (*const dot)(const one_patch *) = patch ? dot_one_patch : add_up_filters;
    const int32_t whole = f->count & -4;
    one_patch job;
    job.filter_skip = 4 * f->depth - whole_vectors(f->depth);
    job.patch = patch;
    job.depth = f->depth;
    if (whole) {
        UNROLL for (int i = 0; i < 4; i++)
            job.filters[i] = f->first + i * f->depth;
        job.sums = sums;
        job.end = sums + whole;
        dot(&job);
    }
    if (whole < f->count) {
        point_at_four(job.filters, f, whole);
        job.sums = sums + whole;
        job.end = job.sums + 4;
        dot(&job);
    }
}

/* `rows` is a multiple of three. */
CIRCLET_INLINE void dot_by_threes(three_patches *job, int32_t *sums, int32_t columns,
                                  const int8_t *patches, int32_t rows, int32_t depth) {
    for (; rows; rows -= 3, patches += 3 * depth, sums += 3 * SUM_COLUMNS) {
        job->upper = patches;
        job->middle = patches + depth;
        job->lower = patches + 2 * depth;
        job->sums = sums;
        job->end = sums + columns;
        dot_three_patches(job);
    }
}

static void dot_long_rows(int32_t *sums, const int8_t *patches, int32_t rows,
                          const filter_group *f) {
    const int32_t depth = f->depth, paired = f->count & -2, in_threes = rows / 3 * 3;
    three_patches job;
    job.filter_skip = 2 * depth - whole_vectors(depth);
    job.further_depth = depth - VECTOR_BYTES;
    if (paired) {
        job.first = f->first;
        job.second = f->first + depth;
        dot_by_threes(&job, sums, paired, patches, in_threes, depth);
    }
    if (paired < f->count) {
        job.first = job.second = f->first + paired * depth;
        dot_by_threes(&job, sums + paired, 2, patches, in_threes, depth);
    }
    for (int32_t row = in_threes; row < rows; row++) {
        dot_row(sums + row * SUM_COLUMNS, patches + row * depth, f);
    }
}

static void dot_short_rows(int32_t *sums, const int8_t *patches, int32_t rows,
                           const filter_group *f) {
    short_patches job;
    job.patches = patches;
    job.depth = f->depth;
    job.rows = rows;
    for (int32_t column = 0; column < f->count; column += 4) {
        point_at_four(job.filters, f, column);
        job.sums = sums + column;
        dot_short_patches(&job);
    }
}

#endif
