/* The float product's tiles on Helium: three rows by two vectors, which leaves two registers for b.
 * A value of a stays in a core register, since Helium multiplies by those. */
#include "ending.h"

#define TILE_ROWS 3
#define TILE_VECTORS 2
#define TILE_COLUMNS (TILE_VECTORS * LANES)
#define LISTED_ROWS 24

/* The assembly names each field by the offset that is given here. Steps are in bytes, and the
 * offsets of rows and runs in floats. */
typedef struct {
    float_ending ending;            /* 0 */
    float bias[TILE_COLUMNS];       /* 20 */
    const float *a;                 /* 52 */
    const int32_t *next;            /* 56: the next tile's place in a row_list */
    float *out;                     /* 60 */
    const int32_t *end;             /* 64 */
    int32_t a_step, b_step;         /* 68, 72 */
    const float *b;                 /* 76 */
    int32_t steps;                  /* 80 */
    const int32_t *runs, *runs_end; /* 84, 88: those of a. In a block, b's lie 32 bytes on */
    float odd_sums[TILE_ROWS * TILE_COLUMNS];
} tile_job;

/* A surplus row repeats the last. There is room to write whole vectors, so `out` is at byte 112. */
typedef struct {
    int32_t a[LISTED_ROWS + LANES], out[LISTED_ROWS + LANES];
} row_list;

/* clang-format off */
#define BOTH_VECTORS(upper, middle, lower)                                                         \
    "vfma.f32 q0, q6, " upper "\n"                                                                 \
    "vfma.f32 q2, q6, " middle "\n"                                                                \
    "vfma.f32 q4, q6, " lower "\n"                                                                 \
    "vfma.f32 q1, q7, " upper "\n"                                                                 \
    "vfma.f32 q3, q7, " middle "\n"                                                                \
    "vfma.f32 q5, q7, " lower "\n"

#define NEXT_OF_PANEL "vldrw.32 q6, [r3], #16\n vldrw.32 q7, [r3], #16\n"
#define NEXT_OF_B "vldrw.32 q6, [r3]\n vldrw.32 q7, [r3, #16]\n add r3, r8\n"
#define NEXT_OF_A "ldr r4, [r0, r10]\n ldr r5, [r1, r10]\n ldr r6, [r2, r10]\n add r10, r7\n"
#define TAKE_STRIDES "ldrd r7, r8, [r11, #68]\n mov r10, #0\n"

/* Each of these does one run. r0 to r2 point at its rows of a, r3 at b, and lr has its steps. */
#define RUN_OF_ANY                                                                                 \
    TAKE_STRIDES                                                                                   \
    "3:\n" NEXT_OF_A NEXT_OF_B BOTH_VECTORS("r4", "r5", "r6")                                      \
    "le lr, 3b\n"

/* Two steps at a time, after any odd one. */
#define RUN_BY_TWOS(one, two)                                                                      \
    "lsrs lr, lr, #1\n"                                                                            \
    "bcc 4f\n"                                                                                     \
    one                                                                                            \
    "4:\n"                                                                                         \
    "wls lr, lr, 6f\n"                                                                             \
    "5:\n" two                                                                                     \
    "le lr, 5b\n"                                                                                  \
    "6:\n"

#define RUN_ALONG_ROWS                                                                             \
    RUN_BY_TWOS("ldr r4, [r0], #4\n ldr r5, [r1], #4\n ldr r6, [r2], #4\n"                         \
                NEXT_OF_PANEL BOTH_VECTORS("r4", "r5", "r6"),                                      \
                "ldrd r4, r7, [r0], #8\n ldrd r5, r8, [r1], #8\n ldrd r6, r10, [r2], #8\n"         \
                NEXT_OF_PANEL BOTH_VECTORS("r4", "r5", "r6")                                       \
                NEXT_OF_PANEL BOTH_VECTORS("r7", "r8", "r10"))

#define STEP_ACROSS_ROWS                                                                           \
    "ldm r0, {r4-r6}\n add r0, r7\n" NEXT_OF_PANEL BOTH_VECTORS("r4", "r5", "r6")

/* Where the three rows are neighbours, as for a weight's gradient, one load brings all. */
#define RUN_ACROSS_ROWS                                                                            \
    "subs r4, r1, r0\n"                                                                            \
    "subs r5, r2, r1\n"                                                                            \
    "cmp r4, #4\n"                                                                                 \
    "it eq\n"                                                                                      \
    "cmpeq r5, #4\n"                                                                               \
    "beq 7f\n"                                                                                     \
    RUN_OF_ANY                                                                                     \
    "b 6f\n"                                                                                       \
    "7:\n"                                                                                         \
    "ldr r7, [r11, #68]\n"                                                                         \
    RUN_BY_TWOS(STEP_ACROSS_ROWS, STEP_ACROSS_ROWS STEP_ACROSS_ROWS)

#define RUN_OF_ONE_VECTOR                                                                          \
    TAKE_STRIDES                                                                                   \
    "3:\n" NEXT_OF_A                                                                               \
    "vldrw.32 q6, [r3]\n"                                                                          \
    "add r3, r8\n"                                                                                 \
    "vfma.f32 q0, q6, r4\n"                                                                        \
    "vfma.f32 q2, q6, r5\n"                                                                        \
    "vfma.f32 q4, q6, r6\n"                                                                        \
    "le lr, 3b\n"

#define RUN_OF_ONE_ROW                                                                             \
    "ldrd r7, r8, [r11, #68]\n"                                                                    \
    "3:\n"                                                                                         \
    "ldr r4, [r0]\n"                                                                               \
    "add r0, r7\n" NEXT_OF_B                                                                       \
    "vfma.f32 q0, q6, r4\n"                                                                        \
    "vfma.f32 q1, q7, r4\n"                                                                        \
    "le lr, 3b\n"

#define EACH_OF_ROW(step, upper, middle, lower)                                                    \
    step("q0", "[" upper "]") step("q1", "[" upper ", #16]")
#define EACH_OF_COLUMN(step, upper, middle, lower)                                                 \
    step("q0", "[" upper "]") step("q2", "[" middle "]") step("q4", "[" lower "]")
#define EACH_OF_TILE(step, upper, middle, lower)                                                   \
    EACH_OF_COLUMN(step, upper, middle, lower)                                                     \
    step("q1", "[" upper ", #16]") step("q3", "[" middle ", #16]") step("q5", "[" lower ", #16]")
#define BESIDE_ROWS(distance)                                                                      \
    "add r4, r0, " distance "\n add r5, r1, " distance "\n add r6, r2, " distance "\n"

#define START_SUM(sum, place) "vldrw.32 " sum ", " place "\n"
#define ROWS_FROM(base)                                                                            \
    "add r0, " base ", r0, lsl #2\n add r1, " base ", r1, lsl #2\n add r2, " base ", r2, lsl #2\n"

#define EACH_TILE(run, each)                                                                       \
    SAVE_REGISTERS                                                                                 \
    "vpush {d8-d15}\n"                                                                             \
    "mov r11, r0\n"                                                                                \
    "1:\n"                                                                                         \
    "add r4, r11, #20\n"                                                                           \
    each(START_SUM, "r4", "r4", "r4")                                                              \
    "ldr r12, [r11, #84]\n"                                                                        \
    "2:\n"                                                                                         \
    "ldrd r4, r5, [r11, #52]\n"                                                                    \
    "ldm r5, {r0-r2}\n"                                                                            \
    "ldr r6, [r12, #32]\n"                                                                         \
    "ldr r5, [r12], #4\n"                                                                          \
    "add r4, r4, r5, lsl #2\n"                                                                     \
    ROWS_FROM("r4")                                                                                \
    "ldrd r3, lr, [r11, #76]\n"                                                                    \
    "add r3, r3, r6, lsl #2\n"                                                                     \
    run                                                                                            \
    "ldr r4, [r11, #88]\n"                                                                         \
    "cmp r12, r4\n"                                                                                \
    "bne 2b\n"                                                                                     \
    "ldrd lr, r4, [r11, #56]\n"                                                                    \
    "add r5, lr, #112\n"                                                                           \
    "ldm r5, {r0-r2}\n"                                                                            \
    ROWS_FROM("r4")                                                                                \
    END_SUMS(each, BESIDE_ROWS)                                                                    \
    "add lr, #12\n"                                                                                \
    "str lr, [r11, #56]\n"                                                                         \
    "ldr r4, [r11, #64]\n"                                                                         \
    "cmp lr, r4\n"                                                                                 \
    "blo 1b\n"                                                                                     \
    "vpop {d8-d15}\n"                                                                              \
    RESTORE_AND_RETURN

#define TILES(name, run, each)                                                                     \
    ASSEMBLY void name(IN_REGISTER tile_job *job) { __asm__(EACH_TILE(run, each)); }

/* The first two need a packed panel, and the first also steps of one along a. */
TILES(tiles_along_rows, RUN_ALONG_ROWS, EACH_OF_TILE)
TILES(tiles_across_rows, RUN_ACROSS_ROWS, EACH_OF_TILE)
TILES(tiles_of_any_strides, RUN_OF_ANY, EACH_OF_TILE)
TILES(tiles_of_one_vector, RUN_OF_ONE_VECTOR, EACH_OF_COLUMN)
TILES(tile_of_one_row, RUN_OF_ONE_ROW, EACH_OF_ROW)

typedef struct {
    const float *a;            /* r0 */
    const float *b[LANES];     /* r1 to r4 */
    float *sums;               /* r5 */
    int32_t steps;             /* lr */
} four_dots;

#define DOT_FLOATS(sum, column) "vldrw.32 q5, [" column "], #16\n vfma.f32 " sum ", q4, q5\n"

/* A row times four columns that are all contiguous. It writes four vectors, which add up to them. */
ASSEMBLY void dot_four_columns(IN_REGISTER const four_dots *job) {
    __asm__("push {r4, r5, lr}\n"
            "vpush {d8-d11}\n"
            "ldm r0, {r0-r5, lr}\n"
            "vmov.i32 q0, #0\n"
            "vmov.i32 q1, #0\n"
            "vmov.i32 q2, #0\n"
            "vmov.i32 q3, #0\n"
            "dlstp.32 lr, lr\n"
            "1:\n"
            "vldrw.32 q4, [r0], #16\n"
            DOT_FLOATS("q0", "r1") DOT_FLOATS("q1", "r2")
            DOT_FLOATS("q2", "r3") DOT_FLOATS("q3", "r4")
            "letp lr, 1b\n"
            "vst40.32 {q0, q1, q2, q3}, [r5]\n"
            "vst41.32 {q0, q1, q2, q3}, [r5]\n"
            "vst42.32 {q0, q1, q2, q3}, [r5]\n"
            "vst43.32 {q0, q1, q2, q3}, [r5]\n"
            "vpop {d8-d11}\n"
            "pop {r4, r5, pc}\n");
}

typedef struct {
    float *to;                      /* r0 */
    const float *from;              /* r1 */
    int32_t to_step, from_step;     /* r2, r3: in bytes */
    int32_t columns, column_stride; /* r4, r12 */
    int32_t steps;                  /* lr */
} panel_strip;

#define EACH_STEP_OF_STRIP(load)                                                                   \
    "vpst\n" load "\n"                                                                             \
    "add r1, r3\n"                                                                                 \
    "vstrw.32 q0, [r0]\n"                                                                          \
    "add r0, r2\n"

/* Packs one vector's columns, and zeros for any that are missing. */
ASSEMBLY void pack_strip(IN_REGISTER const panel_strip *job) {
    __asm__("push {r4, lr}\n"
            "ldm r0, {r0-r4, r12, lr}\n"
            "vctp.32 r4\n"
            "cmp r12, #1\n"
            "bne 2f\n"
            "1:\n" EACH_STEP_OF_STRIP("vldrwt.32 q0, [r1]")
            "le lr, 1b\n"
            "pop {r4, pc}\n"
            "2:\n"
            "movs r4, #0\n"
            "vidup.u32 q1, r4, #1\n"
            "vmul.i32 q1, q1, r12\n"
            "3:\n" EACH_STEP_OF_STRIP("vldrwt.u32 q0, [r1, q1, uxtw #2]")
            "le lr, 3b\n"
            "pop {r4, pc}\n");
}
/* clang-format on */
