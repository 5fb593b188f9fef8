/* The epilogue of float kernels, in assembly. See epilogue.h for what it does. */
#ifndef CIRCLET_HELIUM_ENDING_H
#define CIRCLET_HELIUM_ENDING_H

#include "../epilogue.h"
#include "assembly.h"

#define FLOAT_BYTES ((int32_t)sizeof(float))

enum { ADDS = 1, GATES = 2, CLAMPS_BELOW = 4, CLAMPS_ABOVE = 8 };

typedef struct {
    int32_t tasks;          /* r3 */
    uintptr_t addend, gate; /* r7, r8: bytes from the output */
    float low, high;        /* r10, r12 */
} float_ending;

CIRCLET_INLINE float_ending ending_of(const epilogue *e) {
    const int clamps = e->clamps && !e->gate;
    float_ending ending;
    ending.tasks = (e->addend ? ADDS : 0) | (e->gate ? GATES : 0) | (clamps ? CLAMPS_BELOW : 0) |
                   (clamps && e->high < INFINITY ? CLAMPS_ABOVE : 0);
    ending.addend = (uintptr_t)e->addend - (uintptr_t)e->out;
    ending.gate = (uintptr_t)e->gate - (uintptr_t)e->out;
    ending.low = e->low;
    ending.high = e->high;
    return ending;
}

/* clang-format off */
#define END_ADD(sum, place) "vldrw.32 q6, " place "\n vadd.f32 " sum ", " sum ", q6\n"

#define END_GATE(sum, place)                                                                       \
    "vldrw.32 q6, " place "\n"                                                                     \
    "vpt.f32 gt, q6, r10\n"                                                                        \
    "vcmpt.f32 lt, q6, r12\n"                                                                      \
    "vpsel " sum ", " sum ", q7\n"

/* A NaN fails both tests, and stays. */
#define END_RAISE(sum, place) "vpt.f32 gt, q6, " sum "\n vorrt " sum ", q6, q6\n"
#define END_LOWER(sum, place) "vpt.f32 gt, " sum ", q6\n vorrt " sum ", q6, q6\n"
#define END_STORE(sum, place) "vstrw.32 " sum ", " place "\n"

/* r11 points at the float_ending, and r0 to r2 at outputs. `each` applies a step to all the sums,
 * given those registers. `beside` sets r4 to r6 to them plus a distance. All is read before
 * anything is stored, so two of the outputs may be one. */
#define END_SUMS(each, beside)                                                                     \
    "ldm r11, {r3, r7, r8, r10, r12}\n"                                                            \
    "cmp r3, #0\n"                                                                                 \
    "beq 93f\n"                                                                                    \
    "tst r3, #1\n"                                                                                 \
    "beq 91f\n"                                                                                    \
    beside("r7") each(END_ADD, "r4", "r5", "r6")                                                   \
    "91:\n"                                                                                        \
    "tst r3, #2\n"                                                                                 \
    "beq 92f\n"                                                                                    \
    "vmov.i32 q7, #0\n"                                                                            \
    beside("r8") each(END_GATE, "r4", "r5", "r6")                                                  \
    "92:\n"                                                                                        \
    "cmp r3, #4\n"                                                                                 \
    "blt 93f\n"                                                                                    \
    "vdup.32 q6, r10\n"                                                                            \
    each(END_RAISE, "", "", "")                                                                    \
    "cmp r3, #8\n"                                                                                 \
    "blt 93f\n"                                                                                    \
    "vdup.32 q6, r12\n"                                                                            \
    each(END_LOWER, "", "", "")                                                                    \
    "93:\n"                                                                                        \
    each(END_STORE, "r0", "r1", "r2")
/* clang-format on */

#endif
