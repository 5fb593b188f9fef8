/* A tile of plain patches times filters on Arm cores without the DSP extension. The sums fill the
 * registers, and compilers then spill. */

#if IS_THUMB_1
/* clang-format off */

/* Two pixels' values in one word, times the weight in r2. */
#define THUMB_PAIR(word, low, high)                                                                \
    "sxth r5, " word "\n"                                                                          \
    "muls r5, r2, r5\n"                                                                            \
    "add " low ", r5\n"                                                                            \
    "asrs " word ", " word ", #16\n"                                                               \
    "muls " word ", r2, " word "\n"                                                                \
    "add " high ", " word "\n"

/* r1 is the filter's end, and r6 counts up to 0. */
#define THUMB_STEP                                                                                 \
    "ldrsb r2, [r1, r6]\n"                                                                         \
    "ldm r0!, {r3, r4}\n"                                                                          \
    THUMB_PAIR("r3", "r8", "r10")                                                                  \
    THUMB_PAIR("r4", "r12", "lr")                                                                  \
    "adds r6, #1\n"

CIRCLET_OUTLINE void dot_filter(const void *patches, const int8_t *filter, int32_t depth,
                               int32_t *sums) {
    register const void *in_r0 __asm__("r0") = patches;
    register const int8_t *in_r1 __asm__("r1") = filter;
    register int32_t in_r2 __asm__("r2") = depth;
    register int32_t *in_r3 __asm__("r3") = sums;
    __asm__ volatile(
        ".syntax unified\n"
        "push {r3}\n"
        "ldr r3, [r3]\n"
        "mov r8, r3\n"
        "mov r10, r3\n"
        "mov r12, r3\n"
        "mov lr, r3\n"
        "adds r1, r1, r2\n"
        "rsbs r6, r2, #0\n"
        "lsrs r2, r2, #1\n"
        "bcs 2f\n"
        "1:\n"
        THUMB_STEP
        "2:\n"
        THUMB_STEP
        "bne 1b\n"
        "pop {r0}\n"
        "mov r1, r8\n"
        "mov r2, r10\n"
        "mov r3, r12\n"
        "mov r4, lr\n"
        "stm r0!, {r1-r4}\n"
        : "+l"(in_r0), "+l"(in_r1), "+l"(in_r2), "+l"(in_r3)
        :
        : "r4", "r5", "r6", "r8", "r10", "r12", "lr", "cc", "memory");
}

/* clang-format on */

/* Each filter's first sum brings its bias. */
CIRCLET_OUTLINE void dot_tile(const tile_job *job) {
    const int8_t *filter = job->filters;
    int32_t *sums = job->sums;
    for (int32_t i = 0; i < job->count; i++, filter += job->depth, sums += TILE_PIXELS) {
        *sums = job->bias[i];
        dot_filter(job->patches, filter, job->depth, sums);
    }
}
#else
typedef struct {
    const void *patches;
    const int8_t *filter;
    int32_t step; /* to the second filter */
    int32_t biases[2], depth;
    int32_t *sums;
} filter_pair;

/* clang-format off */
#define THUMB_PIXEL(first, second)                                                                 \
    "ldrsh r3, [r0], #2\n"                                                                         \
    "mla " first ", r3, r12, " first "\n"                                                          \
    "mla " second ", r3, lr, " second "\n"

#define THUMB_STEP                                                                                 \
    "ldrsb lr, [r1, r2]\n"                                                                         \
    "ldrsb r12, [r1], #1\n"                                                                        \
    THUMB_PIXEL("r4", "r8") THUMB_PIXEL("r5", "r9")                                                \
    THUMB_PIXEL("r6", "r10") THUMB_PIXEL("r7", "r11")

/* The stack gets the filter's end, and the sums' place. */
CIRCLET_OUTLINE void dot_filters(const filter_pair *job) {
    WITH_ALL_REGISTERS(job,
        "ldm r0, {r0-r2, r4, r8, r12, lr}\n"
        "add r3, r1, r12\n"
        "push {r3, lr}\n"
        "mov r5, r4\n" "mov r6, r4\n" "mov r7, r4\n"
        "mov r9, r8\n" "mov r10, r8\n" "mov r11, r8\n"
        "lsls r3, r12, #31\n" /* the two low bits of the depth go to N and C */
        "bpl 1f\n"
        THUMB_STEP
        "1: bcc 3f\n"
        THUMB_STEP THUMB_STEP
        "b 3f\n"
        "2:\n"
        THUMB_STEP THUMB_STEP THUMB_STEP THUMB_STEP
        "3: ldr r3, [sp]\n"
        "cmp r1, r3\n"
        "bne 2b\n"
        "pop {r0, r1}\n"
        "stm r1, {r4-r11}\n");
}
/* clang-format on */

/* An odd last filter is its own second. */
CIRCLET_OUTLINE void dot_tile(const tile_job *job) {
    const int32_t *bias = job->bias, *const last = bias + job->count - 1, depth = job->depth;
    filter_pair pair = {job->patches, job->filters, depth, {0, 0}, depth, job->sums};
    for (;; bias += 2, pair.filter += 2 * depth, pair.sums += 2 * TILE_PIXELS) {
        pair.biases[0] = bias[0];
        if (bias == last) {
            pair.step = 0;
        } else {
            pair.biases[1] = bias[1];
        }
        dot_filters(&pair);
        if (last - bias < 2) break;
    }
}
#endif
