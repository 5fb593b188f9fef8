/* The sum of two int8 tensors on Helium, as a residual connection has it. */
#include "helium/assembly.h"

typedef struct {
    const int8_t *a, *b;   /* r0, r1 */
    int8_t *out;           /* r2 */
    int32_t offsets[2];    /* r3, r4: what the zero points take from the raised values */
    int32_t exponents[3];  /* r5 to r7 */
    int32_t is_shifted[3]; /* r8, r10, r11: 1 if ties must be moved away from zero */
    int32_t zero_point;    /* r12 */
    int32_t count;         /* lr */
    int32_t constants[6];  /* q2 to q7: three multipliers, 2^HEADROOM_BITS, lowest and highest */
} fixed_point_sum;

typedef struct {
    const int8_t *a, *b;              /* r0, r1 */
    int8_t *out;                      /* r2 */
    int32_t real_a, real_b;           /* r3, r4: the bits of floats */
    float offset, lowest;             /* r5, r6: for uint8 */
    int32_t highest, unsigned_offset; /* r7, r12 */
    int32_t count;                    /* lr */
} real_sum;

/* clang-format off */
#define RESCALE_TERM(value, multiplier, exponent, is_shifted)                                      \
    "vqrdmulh.s32 " value ", " value ", " multiplier "\n"                                          \
    "vqdmlah.s32 " value ", " value ", " is_shifted "\n"                                           \
    "vrshl.s32 " value ", " exponent "\n"

ASSEMBLY void add_as_litert(IN_REGISTER const fixed_point_sum *job) {
    __asm__(SAVE_REGISTERS
            "vpush {d8-d15}\n"
            "add r1, r0, #52\n"
            "ldm r1, {r2-r7}\n"
            "vdup.32 q2, r2\n"
            "vdup.32 q3, r3\n"
            "vdup.32 q4, r4\n"
            "vdup.32 q5, r5\n"
            "vdup.32 q6, r6\n"
            "vdup.32 q7, r7\n"
            "ldm r0, {r0-r8, r10-r12, lr}\n"
            "dlstp.32 lr, lr\n"
            "1:\n"
            "vldrb.s32 q0, [r0], #4\n"
            "vmlas.u32 q0, q5, r3\n"
            RESCALE_TERM("q0", "q2", "r5", "r8")
            "vldrb.s32 q1, [r1], #4\n"
            "vmlas.u32 q1, q5, r4\n"
            RESCALE_TERM("q1", "q3", "r6", "r10")
            "vadd.i32 q0, q0, q1\n"
            RESCALE_TERM("q0", "q4", "r7", "r11")
            "vqadd.s32 q0, q0, r12\n"
            "vmax.s32 q0, q0, q6\n"
            "vmin.s32 q0, q0, q7\n"
            "vstrb.32 q0, [r2], #4\n"
            "letp lr, 1b\n"
            "vpop {d8-d15}\n"
            RESTORE_AND_RETURN);
}

#define ADD_REAL_TERM(from, real)                                                                  \
    "vldrb.s32 q1, [" from "], #4\n"                                                               \
    "vadd.i32 q1, q1, r12\n"                                                                       \
    "vcvt.f32.s32 q1, q1\n"                                                                        \
    "vfma.f32 q0, q1, " real "\n"

ASSEMBLY void add_as_onnxruntime(IN_REGISTER const real_sum *job) {
    __asm__("push {r4-r7, lr}\n"
            "ldm r0, {r0-r7, r12, lr}\n"
            "vdup.32 q2, r6\n"
            "vdup.32 q3, r7\n"
            "dlstp.32 lr, lr\n"
            "1:\n"
            "vdup.32 q0, r5\n"
            ADD_REAL_TERM("r1", "r4")
            ADD_REAL_TERM("r0", "r3")
            "vmaxnm.f32 q0, q0, q2\n"
            "vcvtn.s32.f32 q0, q0\n"
            "vmin.s32 q0, q0, q3\n"
            "vsub.i32 q0, q0, r12\n"
            "vstrb.32 q0, [r2], #4\n"
            "letp lr, 1b\n"
            "pop {r4-r7, pc}\n");
}
/* clang-format on */

/* Returns 0, having done nothing, if a factor is 1 or more. */
CIRCLET_OUTLINE int add_bytes(const circlet_int8_map *p, const int8_t *a, const int8_t *b,
                              int8_t *out, int32_t count) {
    const circlet_int8_output grid = p->output;
    fixed_point_sum job;
    if (grid.rounds_as_onnx) {
        const real_sum reals = {a,
                                b,
                                out,
                                p->factors[0].multiplier,
                                p->factors[1].multiplier,
                                p->offset,
                                (float)(grid.lowest + UNSIGNED_OFFSET),
                                grid.highest + UNSIGNED_OFFSET,
                                UNSIGNED_OFFSET,
                                count};
        add_as_onnxruntime(&reals);
        return 1;
    }
    for (int i = 0; i < 3; i++) {
        if (p->factors[i].exponent > 0) return 0;
        job.exponents[i] = p->factors[i].exponent;
        job.is_shifted[i] = p->factors[i].exponent < 0;
        job.constants[i] = p->factors[i].multiplier;
    }
    job.a = a;
    job.b = b;
    job.out = out;
    job.offsets[0] = -p->zero_points[0] * (1 << HEADROOM_BITS);
    job.offsets[1] = -p->zero_points[1] * (1 << HEADROOM_BITS);
    job.zero_point = grid.zero_point;
    job.count = count;
    job.constants[3] = 1 << HEADROOM_BITS;
    job.constants[4] = grid.lowest;
    job.constants[5] = grid.highest;
    add_as_litert(&job);
    return 1;
}
