/* What the host library offers Python, which reads this file. */
#ifndef CIRCLET_HOST_H
#define CIRCLET_HOST_H

#include "../params.h"

#define CIRCLET_MAX_THREADS 256

/* The instruction sets that this build has and this CPU runs, best first; then null. */
const char *circlet_instruction_set(int32_t index);

/* Null if there is no such kernel or instruction set. */
circlet_kernel circlet_find_kernel(const char *instruction_set, const char *name);

/* One without a kernel is a loop: it runs the next `tasks` calls `units` times. Its `params` are
 * their circlet_strides. */
typedef struct {
    circlet_kernel kernel;
    const void *params;
    void *operands[CIRCLET_HOST_OPERANDS];
    char *scratch;
    int64_t scratch_stride; /* bytes from one thread's scratch to the next */
    int32_t units, tasks;
    const int32_t *shares; /* each task's first unit and end; null for equal shares in order */
    double seconds;        /* this and the next count while the program is profiled */
    int64_t runs;
} circlet_call;

typedef struct {
    circlet_call *calls;
    int32_t count;
} circlet_entry;

/* What moves between the caller's arrays and a micro-batch. */
enum {
    CIRCLET_PORT_FLOATS,  /* in; must be finite */
    CIRCLET_PORT_INDICES, /* in, int64 narrowed to int32; must be in [lowest, highest] */
    CIRCLET_PORT_BYTES,   /* in, quantized already */
    CIRCLET_PORT_REALS,   /* in, finite floats that become bytes from `lowest` on */
    CIRCLET_PORT_WEIGHTS, /* in, one per sample, times `scale`; 1 if there is no array */
    CIRCLET_PORT_OUTPUT,  /* out, if there is an array */
    CIRCLET_PORT_LOSSES   /* one per sample, weighted and added to `loss` */
};

typedef struct {
    int32_t kind, lowest, highest, zero_point, rounds_as_onnx;
    float scale;
    int64_t sample_bytes; /* in the workspace */
    char *buffer;
    int64_t worker_stride;
    void *array;
} circlet_port;

/* A worker works through its share of the micro-batches in a part of the workspace of its own. */
typedef struct {
    circlet_entry body;
    int32_t *accumulate; /* set for all but its first micro-batch; may be null */
    int32_t *fault;      /* raised by a kernel that meets an impossible integer; may be null */
    int32_t status, faulty_call;
    int32_t calls_done; /* of this round's micro-batch, where workers take turns */
    double loss;
} circlet_worker;

typedef struct {
    circlet_entry prepare, gather, update;
    circlet_worker *workers;
    circlet_port *ports;
    int32_t worker_count, port_count, micro_batch, threads, profiles;
    int32_t takes_turns; /* all add to one set of gradients, in the order of their micro-batches */
    const float *gradient_squares; /* written by `gather`; may be null */
    float *gradients;              /* their total; scaled down to `clip_norm` unless that is 0 */
    int64_t gradient_count;
    double clip_norm;
    circlet_scalars *scalars; /* read by `update`; may be null */
    double loss;
} circlet_program;

/* Advanced together with the update. */
typedef struct {
    int64_t step;
    int64_t position; /* this and the loss count only batches that have an `order` */
    double loss_sum;
    int64_t seed; /* of the update's noise; its low 32 bits count */
} circlet_progress;

enum { CIRCLET_OK, CIRCLET_BAD_DATA, CIRCLET_FAULT, CIRCLET_BAD_LOSS, CIRCLET_BAD_GRADIENT };

/* Runs one batch: the arrays' first `samples` rows, or those listed in `order`.
 * The update is the only part that writes state, and it runs only if all else was finite. A fused
 * update holds the rest of the backward pass too, and stops at a gradient that is not finite.
 * `progress` may be null for a program without one. */
int32_t circlet_run(circlet_program *program, int64_t samples, const int64_t *order, double scale,
                    float learning_rate, circlet_progress *progress);

#endif
