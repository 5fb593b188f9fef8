/* Patches times filters with SMLAD, which multiplies two pairs of int16.
 *
 * A word of a filter holds a group of four weights, and widens into its even and its odd pair. So
 * the patches lie as [group, pixel, even and odd pair]. If the depth is no multiple of 4, the first
 * group is the short one, and zeros meet the weights that the second group reads again. That way
 * nothing past a filter's end is read. */

CIRCLET_INLINE int32_t first_group_size(int32_t depth) { return ((depth - 1) & 3) + 1; }

/* The patches of `count` pixels, which follow each other at `from`. */
CIRCLET_INLINE void widen_patches(uint32_t *to, const int8_t *from, const patch_slot *slot,
                                  const int count) {
    const int32_t depth = slot->depth, head = first_group_size(depth);
    const int32_t step = 2 * (count > 1 ? count : slot->pixels);
    const uint32_t offset = pair_of(-slot->zero_point, -slot->zero_point);
    const int8_t *const end = from + depth;
    if (head < 4) {
        for (int i = 0; i < count; i++) {
            uint32_t word = (uint8_t)slot->zero_point * 0x01010101u;
            for (int32_t k = head; k--;) word = word << 8 | (uint8_t)from[i * depth + k];
            to[2 * i] = add_even_bytes(offset, word);
            to[2 * i + 1] = add_odd_bytes(offset, word);
        }
        from += head;
        to += step;
    }
    for (; from != end; from += 4, to += step) {
        UNROLL for (int i = 0; i < count; i++) {
            const uint32_t word = load_four_bytes(from + i * depth);
            store_pairs(to + 2 * i, add_even_bytes(offset, word), add_odd_bytes(offset, word));
        }
    }
}

CIRCLET_OUTLINE void widen_patch(const patch_slot *slot, const int8_t *from) {
    widen_patches((uint32_t *)slot->patches + 2 * slot->pixel, from, slot, 1);
}

CIRCLET_OUTLINE void put_pixels(const patch_slot *slot, const int8_t *from) {
    if (slot->pixels == 1) {
        widen_patch(slot, from);
    } else {
        widen_patches((uint32_t *)slot->patches, from, slot, TILE_PIXELS);
    }
}

CIRCLET_INLINE void put_padding(const patch_slot *slot, int32_t at, int32_t end) {
    if (at < end) memset(slot->bytes + at, slot->zero_point, (size_t)(end - at));
}

CIRCLET_INLINE void put_rows(const patch_slot *slot, int32_t at, const int8_t *from, int32_t size,
                             int32_t rows, ptrdiff_t step) {
    int8_t *to = slot->bytes + at;
    for (;; from += step, to += size) {
        if (size < 4) {
            to[0] = from[0];
            to[size / 2] = from[size / 2];
            to[size - 1] = from[size - 1];
        } else {
            /* From the end, and the last word may overlap the one before. */
            for (int32_t i = size - 4; i > 0; i -= 4) copy_four_bytes(to + i, from + i);
            copy_four_bytes(to, from);
        }
        if (!--rows) break;
    }
}

CIRCLET_INLINE void close_patch(const patch_slot *slot) { widen_patch(slot, slot->bytes); }

CIRCLET_INLINE int32_t patch_total(const patch_slot *slot, int32_t pixel) {
    const uint32_t *pairs = (const uint32_t *)slot->patches + 2 * pixel, ones = pair_of(1, 1);
    int32_t total = 0;
    for (int32_t group = 0; 4 * group < slot->depth; group++) {
        const uint32_t *two = pairs + 2 * group * slot->pixels;
        total = dot_pairs(dot_pairs(total, two[0], ones), two[1], ones);
    }
    return total;
}

#if HAS_DSP
/* clang-format off */

/* Both loops start like this. The stack gets what each filter starts from: the patches, the first
 * group's size, and how many groups follow. Then come the next sums' place and their end. */
#define START_FILTERS(sum_shift)                                                                   \
    "ldm r0, {r2-r7}\n"                                                                            \
    "mov r1, r3\n"                                                                                 \
    "mov lr, r4\n"                                                                                 \
    "add r6, r5, r6, lsl #" sum_shift "\n"                                                         \
    "subs r4, r7, #1\n"                                                                            \
    "and r3, r4, #3\n"                                                                             \
    "adds r3, #1\n"                                                                                \
    "lsrs r4, #2\n"                                                                                \
    "push {r2-r6}\n"

/* The sums are in r8 to r11. */
#define NEXT_FILTER                                                                                \
    "ldrd r2, r3, [sp, #12]\n"                                                                     \
    "stm r2!, {r8-r11}\n"                                                                          \
    "str r2, [sp, #12]\n"                                                                          \
    "cmp r2, r3\n"                                                                                 \
    "blo 1b\n"                                                                                     \
    "add sp, #20\n"

/* The four weights in r7, times four pixels. Their sums start from a, b and c, and r11. */
#define TILE_GROUP_FROM(a, b, c)                                                                   \
    "sxtb16 r6, r7\n"                                                                              \
    "sxtb16 r7, r7, ror #8\n"                                                                      \
    "ldm r0!, {r2-r5}\n"                                                                           \
    "smlad r8, r2, r6, " a "\n"                                                                    \
    "smlad r9, r4, r6, " b "\n"                                                                    \
    "smlad r8, r3, r7, r8\n"                                                                       \
    "smlad r9, r5, r7, r9\n"                                                                       \
    "ldm r0!, {r2-r5}\n"                                                                           \
    "smlad r10, r2, r6, " c "\n"                                                                   \
    "smlad r11, r4, r6, r11\n"                                                                     \
    "smlad r10, r3, r7, r10\n"                                                                     \
    "smlad r11, r5, r7, r11\n"

#define TILE_GROUP "ldr r7, [r1], #4\n" TILE_GROUP_FROM("r8", "r9", "r10")

/* One filter at a time: 13 instructions for 16 products. */
CIRCLET_OUTLINE void dot_tile(const tile_job *job) {
    WITH_ALL_REGISTERS(job,
        START_FILTERS("4")
        "1: ldm sp, {r0, r2, r12}\n"
        "ldr r11, [lr], #4\n"
        "ldr r7, [r1]\n"
        "add r1, r2\n"
        TILE_GROUP_FROM("r11", "r11", "r11")
        "lsls r2, r12, #31\n" /* the two low bits of the count go to N and C */
        "bpl 2f\n"
        TILE_GROUP
        "2: bcc 3f\n"
        TILE_GROUP TILE_GROUP
        "3: lsrs r12, r12, #2\n"
        "beq 5f\n"
        "4:\n"
        TILE_GROUP TILE_GROUP TILE_GROUP TILE_GROUP
        "subs r12, r12, #1\n"
        "bne 4b\n"
        "5:\n"
        NEXT_FILTER);
}

/* The pixel's pairs in r2 and r3, times the weights at an address. */
#define PIXEL_FILTER(sum, address)                                                                 \
    "ldr r7, " address "\n"                                                                        \
    "sxtb16 r6, r7\n"                                                                              \
    "sxtb16 r7, r7, ror #8\n"                                                                      \
    "smlad " sum ", r2, r6, " sum "\n"                                                             \
    "smlad " sum ", r3, r7, " sum "\n"

/* r4 is the depth, and r5 three times that. */
#define PIXEL_GROUP                                                                                \
    "ldm r0!, {r2, r3}\n"                                                                          \
    PIXEL_FILTER("r9", "[r1, r4]")                                                                 \
    PIXEL_FILTER("r10", "[r1, r4, lsl #1]")                                                        \
    PIXEL_FILTER("r11", "[r1, r5]")                                                                \
    PIXEL_FILTER("r8", "[r1], #4")

/* Four filters at a time. The count is a multiple of that, or else they are all the first. */
CIRCLET_OUTLINE void dot_pixel(const tile_job *job) {
    WITH_ALL_REGISTERS(job,
        START_FILTERS("2")
        "ldr r4, [r0, #16]\n"
        "lsrs r4, #2\n"
        "it ne\n"
        "movne r4, r7\n"
        "add r5, r4, r4, lsl #1\n"
        "1: ldr r0, [sp]\n"
        "ldm lr!, {r8-r11}\n"
        PIXEL_GROUP
        "ldrd r2, r12, [sp, #4]\n"
        "subs r2, #4\n"
        "add r1, r2\n"
        "lsrs r12, r12, #1\n"
        "bcc 2f\n"
        PIXEL_GROUP
        "2: beq 4f\n"
        "3:\n"
        PIXEL_GROUP PIXEL_GROUP
        "subs r12, r12, #1\n"
        "bne 3b\n"
        "4: add r1, r5\n"
        NEXT_FILTER);
}

/* clang-format on */
#else
/* What the assembly does. */
CIRCLET_INLINE void multiply_groups(const tile_job *job, int32_t pixels) {
    for (int32_t i = 0; i < job->count * pixels; i++) {
        const int8_t *filter = job->filters + i / pixels * job->depth;
        const uint32_t *pairs = (const uint32_t *)job->patches;
        int32_t sum = job->bias[i / pixels], at = 2 * (i % pixels);
        for (int32_t k = 0; k < job->depth; k += k ? 4 : first_group_size(job->depth)) {
            const uint32_t weights = load_four_bytes(filter + k);
            sum = dot_pairs(sum, pairs[at], add_even_bytes(0, weights));
            sum = dot_pairs(sum, pairs[at + 1], add_odd_bytes(0, weights));
            at += 2 * pixels;
        }
        job->sums[i] = sum;
    }
}

CIRCLET_OUTLINE void dot_tile(const tile_job *job) { multiply_groups(job, TILE_PIXELS); }
CIRCLET_OUTLINE void dot_pixel(const tile_job *job) { multiply_groups(job, 1); }
#endif

/* Filters from the `first` on, one by one: those that are shorter than a word, or fill no four. */
CIRCLET_OUTLINE void multiply_apart(const tile_job *job, int32_t pixels, int32_t first) {
    for (int32_t i = first; i < job->count; i++) {
        const int32_t bias[4] = {job->bias[i], 0, 0, 0};
        int32_t sums[4];
        int8_t padded[4] = {0};
        tile_job one = {job->patches, job->filters + i * job->depth, bias, sums, 1, job->depth};
        if (job->depth < 4) {
            memcpy(padded, one.filters, (size_t)job->depth);
            one.filters = padded;
        }
        if (pixels == 1) {
            dot_pixel(&one);
            job->sums[i] = sums[0];
        } else {
            one.sums = job->sums + i * TILE_PIXELS;
            dot_tile(&one);
        }
    }
}

CIRCLET_INLINE void multiply_patches(const tile_job *job, int32_t pixels) {
    if (job->depth < 4) {
        multiply_apart(job, pixels, 0);
    } else if (pixels > 1) {
        dot_tile(job);
    } else {
        tile_job fours = *job;
        fours.count &= ~3;
        if (fours.count) dot_pixel(&fours);
        if (fours.count < job->count) multiply_apart(job, 1, fours.count);
    }
}
