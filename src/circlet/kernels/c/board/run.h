/* Running a table of kernel calls, with the caller's hook between them. */
#ifndef CIRCLET_RUN_H
#define CIRCLET_RUN_H

#include "control.h"

typedef struct {
    void *arena;
    const kernel_call *table;
    int32_t fault;  /* the place of the flag that a kernel may raise */
    int can_cancel; /* stopping anywhere in the table would change nothing */
} job;

CIRCLET_OUTLINE int wants_cancel(const void *arena, int can_cancel) {
    const control *now = (const control *)arena;
    API(hook) hook;
    void *context;
    if (!now->has_hook) return 0;
    memcpy(&hook, now->hook, sizeof hook);
    memcpy(&context, now->context, sizeof context);
    return hook(context, can_cancel) && can_cancel;
}

/* With a hook, a long call is made in slices of its units, which gives the same bits. */
static API(status) run_table_row(const job *j, int32_t row, const loop_step *around) {
    const kernel_call *call = &j->table[row];
    const int32_t slice = ((const control *)j->arena)->has_hook ? call->slice : call->units;
    void *operands[CIRCLET_MAX_OPERANDS];
    for (int i = 0; i < CIRCLET_MAX_OPERANDS; i++) operands[i] = at(j->arena, call->operands[i]);
    if (HAS_LOOPS) move_operands(operands, around, row);
    for (int32_t begin = 0; begin < call->units; begin += slice) {
        const int32_t end = call->units - begin > slice ? begin + slice : call->units;
        if (wants_cancel(j->arena, j->can_cancel)) return MODEL(CANCELLED);
        call->kernel(call->params, operands, begin, end, (float *)at(j->arena, call->scratch));
        fence(j->arena);
    }
    return j->fault != NONE && *(int32_t *)at(j->arena, j->fault) ? MODEL(BAD_INPUT) : MODEL(OK);
}

/* Runs the rows from `row` to `end` or to the table's end. */
static API(status) run_table(const job *j, int32_t row, int32_t end, const loop_step *around) {
    API(status) status = MODEL(OK);
    for (; status == MODEL(OK) && row < end && j->table[row].params; row++) {
        const kernel_call *call = &j->table[row];
        if (HAS_LOOPS && !call->kernel) {
            loop_step step = {around, (const circlet_strides *)call->params, row + 1, 0};
            row += call->scratch;
            for (; status == MODEL(OK) && step.index < call->units; step.index++) {
                status = run_table(j, step.first_call, row + 1, &step);
            }
        } else {
            status = run_table_row(j, row, around);
        }
    }
    return status;
}

/* BAD_INPUT means that a kernel has raised the flag. */
CIRCLET_OUTLINE API(status) run(const job *j, int32_t row, int32_t end) {
    if (j->fault != NONE) *(int32_t *)at(j->arena, j->fault) = 0;
    return run_table(j, row, end, NULL);
}

static API(status) run_all(const job *j) { return run(j, 0, INT32_MAX); }

/* A sample: in the arena if this is null, or else a record of features. Only a program that passes
 * features links the code that `runs` a job from them, and its routes. */
typedef struct {
    API(status) (*runs)(const job *j, const void *record);
    const void *record;
} sample_source;

static API(status) run_on(const job *j, const sample_source *sample) {
    return sample ? sample->runs(j, sample->record) : run_all(j);
}

#endif
