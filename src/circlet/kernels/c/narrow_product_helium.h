/* Widening a narrow b to panels of [step, column], on Helium. */
#define STAGED_STEPS 16

typedef struct {
    float *to;                     /* r0 */
    const int8_t *from;            /* r1 */
    const float *scales;           /* r2 */
    int32_t from_step, scale_step; /* r3, r4: in bytes */
    int32_t steps;                 /* lr */
} byte_panel;

/* clang-format off */
/* Eight int8 of each step, with its scale: a layer's frozen filters, as its gradient reads them. */
ASSEMBLY void widen_byte_panel(IN_REGISTER const byte_panel *job) {
    __asm__("push {r4, lr}\n"
            "ldm r0, {r0-r4, lr}\n"
            "1:\n"
            "ldr r12, [r2]\n"
            "vldrb.s32 q0, [r1]\n"
            "vcvt.f32.s32 q0, q0\n"
            "vldrb.s32 q1, [r1, #4]\n"
            "vcvt.f32.s32 q1, q1\n"
            "add r1, r3\n"
            "vmul.f32 q0, q0, r12\n"
            "vstrw.32 q0, [r0], #16\n"
            "vmul.f32 q1, q1, r12\n"
            "vstrw.32 q1, [r0], #16\n"
            "add r2, r4\n"
            "le lr, 1b\n"
            "pop {r4, pc}\n");
}
/* clang-format on */

/* Where each column is contiguous: a few steps of a vector's columns are widened, and then turned.
 */
CIRCLET_OUTLINE void widen_by_columns(float *to, const product_block *block, const narrow_matrix *b,
                                      ptrdiff_t at) {
    float staged[LANES * STAGED_STEPS];
    for (int32_t c = 0; c < block->columns; c += LANES) {
        const int32_t columns = min_int(LANES, block->columns - c);
        for (int32_t step = 0; step < block->steps; step += STAGED_STEPS) {
            const int32_t steps = min_int(STAGED_STEPS, block->steps - step);
            for (int32_t i = 0; i < columns; i++) {
                widen_line(staged + i * STAGED_STEPS, &b->weight,
                           at + step + (c + i) * b->column.value, &b->step, steps);
            }
            gather_run(to + step * block->b_step + c, block->b_step, staged, steps, 1, columns,
                       STAGED_STEPS);
        }
    }
}

/* Lanes past the panel's columns keep values that no result depends on. */
static void widen_panel(product_block *block, const narrow_matrix *b, ptrdiff_t first,
                        const int32_t *runs, float *scratch) {
    const narrow_weight *w = &b->weight;
    const int is_byte_panel = w->form.type == CIRCLET_STORED_INT8 && !w->zero_points &&
                              block->columns == TILE_COLUMNS && b->column.value == 1 &&
                              !b->column.scale;
    block->b_step = divide_up(block->columns, LANES) * LANES;
    block->b_column_stride = 1;
    for (int32_t run = 0; run < block->runs; run++) {
        const ptrdiff_t at = first + runs[run];
        block->b_runs[run] = run * block->steps * block->b_step;
        float *to = scratch + block->b_runs[run];
        if (is_byte_panel) {
            const byte_panel job = {to,
                                    (const int8_t *)w->values + at,
                                    w->scales + channel_of(w, at),
                                    b->step.value,
                                    b->step.scale * FLOAT_BYTES,
                                    block->steps};
            widen_byte_panel(&job);
        } else if (b->step.value == 1 && block->steps >= LANES) {
            widen_by_columns(to, block, b, at);
        } else {
            for (int32_t step = 0; step < block->steps; step++, to += block->b_step) {
                widen_line(to, w, at + step * b->step.value, &b->column, block->columns);
            }
        }
    }
}
