/* Runs a bound Program on one batch, without allocating. */
#include <math.h>
#include <stdbool.h>
#include <string.h>

#define CIRCLET_NORM_IN_DOUBLE
#define CIRCLET_CALL_OPERANDS CIRCLET_HOST_OPERANDS
#include "../loop_steps.h"
#include "../noise.h"
#include "../rounding.h"
#include "../step_end.h"
#include "float_mode.h"
#include "host.h"
#include "thread_pool.h"

typedef struct {
    circlet_program *program;
    int64_t samples;
    const int64_t *order;
    double scale;
    int64_t first, end; /* the samples that the workers now have to do */
} batch;

static void run_share(void *context, int32_t task, int32_t thread) {
    const circlet_call *call = context;
    int32_t begin = (int32_t)((int64_t)call->units * task / call->tasks);
    int32_t end = (int32_t)((int64_t)call->units * (task + 1) / call->tasks);
    if (call->shares) {
        begin = call->shares[2 * task];
        end = call->shares[2 * task + 1];
    }
    char *scratch = call->scratch ? call->scratch + thread * call->scratch_stride : NULL;
    call->kernel(call->params, call->operands, begin, end, (float *)scratch);
}

static void run_call(const circlet_program *program, circlet_call *call) {
    if (call->tasks == 1) {
        call->kernel(call->params, call->operands, 0, call->units, (float *)call->scratch);
    } else {
        pool_run(run_share, call, call->tasks, program->threads);
    }
}

/* Runs the calls from `first` to `end`. Returns the one that raised `fault`, or else `end`. */
static int32_t run_calls(const circlet_program *program, circlet_call *calls, int32_t first,
                         int32_t end, const loop_step *around, int32_t *fault) {
    for (int32_t at = first; at < end; at++) {
        circlet_call *call = &calls[at];
        if (!call->kernel) {
            loop_step step = {around, call->params, at + 1, 0};
            at += call->tasks;
            for (; step.index < call->units; step.index++) {
                int32_t stop = run_calls(program, calls, step.first_call, at + 1, &step, fault);
                if (stop > at) continue;
                if (*fault != CIRCLET_SKIPS_STEP) return stop;
                *fault = 0;
            }
            continue;
        }
        double started = program->profiles ? seconds_now() : 0;
        if (around) {
            circlet_call moved = *call;
            move_operands(moved.operands, around, at);
            run_call(program, &moved);
        } else {
            run_call(program, call);
        }
        if (program->profiles) {
            call->seconds += seconds_now() - started;
            call->runs++;
        }
        if (fault && *fault) return at;
    }
    return end;
}

/* Returns how many calls came before the one that raised `fault`, which may be null. */
static int32_t run_entry(const circlet_program *program, circlet_entry entry, int32_t *fault) {
    return run_calls(program, entry.calls, 0, entry.count, NULL, fault);
}

/* Only an exponent of all ones carries into the sign bit. Compilers vectorize this form. */
static bool copy_finite(uint32_t *restrict to, const uint32_t *restrict from, int64_t count) {
    uint32_t carries = 0;
    for (int64_t i = 0; i < count; i++) {
        to[i] = from[i];
        carries |= (from[i] & 0x7f800000u) + 0x00800000u;
    }
    return !(carries >> 31);
}

static bool copy_indices(int32_t *to, const int64_t *from, int64_t count,
                         const circlet_port *port) {
    for (int64_t i = 0; i < count; i++) {
        if (from[i] < port->lowest || from[i] > port->highest) return false;
        to[i] = (int32_t)from[i];
    }
    return true;
}

static bool quantize_finite(uint8_t *restrict to, const float *restrict from, circlet_port port) {
    uint32_t carries = 0;
    for (int64_t i = 0; i < port.sample_bytes; i++) {
        uint32_t bits;
        memcpy(&bits, from + i, sizeof bits);
        carries |= (bits & 0x7f800000u) + 0x00800000u;
        to[i] =
            quantize_value(from[i], port.scale, port.zero_point, port.lowest, port.rounds_as_onnx);
    }
    return !(carries >> 31);
}

static char *slot_of(const circlet_port *port, int32_t worker, int32_t slot) {
    return port->buffer + worker * port->worker_stride + slot * port->sample_bytes;
}

/* Slots past the batch's end repeat its last sample, with weight 0: zeros might give a NaN. */
static bool feed(const batch *b, const circlet_port *port, int32_t worker, int64_t first) {
    const int64_t words = port->sample_bytes / 4;
    for (int32_t slot = 0; slot < b->program->micro_batch; slot++) {
        bool is_real = first + slot < b->samples;
        int64_t sample = is_real ? first + slot : b->samples - 1;
        int64_t row = b->order ? b->order[sample] : sample;
        void *to = slot_of(port, worker, slot);
        if (port->kind == CIRCLET_PORT_FLOATS) {
            if (!copy_finite(to, (const uint32_t *)port->array + row * words, words)) return false;
        } else if (port->kind == CIRCLET_PORT_INDICES) {
            const int64_t *from = (const int64_t *)port->array + row * words;
            if (!copy_indices(to, from, words, port)) return false;
        } else if (port->kind == CIRCLET_PORT_BYTES) {
            memcpy(to, (char *)port->array + row * port->sample_bytes, (size_t)port->sample_bytes);
        } else if (port->kind == CIRCLET_PORT_REALS) {
            const float *from = (const float *)port->array + row * port->sample_bytes;
            if (!quantize_finite(to, from, *port)) return false;
        } else if (port->kind == CIRCLET_PORT_WEIGHTS) {
            float weight = port->array ? ((const float *)port->array)[row] : 1.0f;
            *(float *)to = is_real ? (float)(weight * b->scale) : 0.0f;
        }
    }
    return true;
}

/* Hands out a micro-batch's results and returns its weighted loss. */
static double collect(const batch *b, int32_t worker, int64_t first) {
    const circlet_program *program = b->program;
    int64_t count = b->samples - first;
    const float *weights = NULL, *losses = NULL;
    double loss = 0;
    if (count > program->micro_batch) count = program->micro_batch;
    for (int32_t i = 0; i < program->port_count && count > 0; i++) {
        const circlet_port *port = &program->ports[i];
        const void *buffer = slot_of(port, worker, 0);
        if (port->kind == CIRCLET_PORT_WEIGHTS) weights = buffer;
        if (port->kind == CIRCLET_PORT_LOSSES) losses = buffer;
        if (port->kind == CIRCLET_PORT_OUTPUT && port->array) {
            char *to = (char *)port->array + first * port->sample_bytes;
            memcpy(to, buffer, (size_t)(count * port->sample_bytes));
        }
    }
    for (int64_t i = 0; weights && losses && i < count; i++) loss += (double)weights[i] * losses[i];
    return loss;
}

static bool writes_gradient(const circlet_call *call, const circlet_worker *worker) {
    for (int i = 0; i < CIRCLET_HOST_OPERANDS; i++) {
        if (call->operands[i] == worker->accumulate) return true;
    }
    return false;
}

/* As run_entry. A worker adds to a gradient only once the one before it has. */
static int32_t run_in_turn(const circlet_program *program, circlet_worker *worker) {
    circlet_call *calls = worker->body.calls;
    const int32_t count = worker->body.count;
    for (int32_t first = 0, end; first < count; first = end) {
        const bool writes = writes_gradient(&calls[first], worker);
        for (end = first; end < count && writes_gradient(&calls[end], worker) == writes;) {
            end += calls[end].kernel ? 1 : 1 + calls[end].tasks;
        }
        if (writes && worker != program->workers) pool_wait_until(&worker[-1].calls_done, end);
        const int32_t stop = run_calls(program, calls, first, end, NULL, worker->fault);
        if (stop < end) return stop;
        __atomic_store_n(&worker->calls_done, end, __ATOMIC_RELEASE);
    }
    return count;
}

static int32_t run_micro_batches(const batch *b, int32_t index) {
    const circlet_program *program = b->program;
    const int64_t stride = (int64_t)program->micro_batch * program->worker_count;
    const int64_t start = b->first + (int64_t)program->micro_batch * index;
    const int64_t opener = program->takes_turns ? 0 : start;
    circlet_worker *worker = &program->workers[index];
    /* Gradients are written once at least: without samples, as zeros. */
    for (int64_t first = start; first == opener || first < b->end; first += stride) {
        for (int32_t i = 0; i < program->port_count; i++) {
            if (!feed(b, &program->ports[i], index, first)) return CIRCLET_BAD_DATA;
        }
        if (worker->accumulate) *worker->accumulate = first != opener;
        if (worker->fault) *worker->fault = 0;
        const int32_t calls = program->takes_turns
                                  ? run_in_turn(program, worker)
                                  : run_entry(program, worker->body, worker->fault);
        if (calls < worker->body.count) {
            worker->faulty_call = calls;
            return CIRCLET_FAULT;
        }
        worker->loss += collect(b, index, first);
    }
    return CIRCLET_OK;
}

static void run_worker(void *context, int32_t index, int32_t thread) {
    const batch *b = context;
    circlet_worker *worker = &b->program->workers[index];
    (void)thread;
    worker->status = run_micro_batches(b, index);
    __atomic_store_n(&worker->calls_done, INT32_MAX, __ATOMIC_RELEASE); /* also after a failure */
}

/* Workers that take turns meet after each round, so none waits for one that has yet to start. */
static int32_t run_workers(batch *b) {
    circlet_program *program = b->program;
    circlet_worker *workers = program->workers;
    const int32_t count = program->worker_count;
    const int64_t round = program->takes_turns ? (int64_t)program->micro_batch * count : b->samples;
    for (int32_t i = 0; i < count; i++) workers[i].loss = 0;
    do {
        b->end = b->first + round < b->samples ? b->first + round : b->samples;
        for (int32_t i = 0; i < count; i++) workers[i].calls_done = 0;
        pool_run(run_worker, b, count, program->threads);
        for (int32_t i = 0; i < count; i++) {
            if (workers[i].status != CIRCLET_OK) return workers[i].status;
        }
        b->first = b->end;
    } while (b->first < b->samples);
    return CIRCLET_OK;
}

static int32_t run_batch(batch *b, circlet_scalars scalars) {
    circlet_program *program = b->program;
    run_entry(program, program->prepare, NULL);
    const int32_t status = run_workers(b);
    program->loss = 0;
    if (status != CIRCLET_OK) return status;
    for (int32_t i = 0; i < program->worker_count; i++) program->loss += program->workers[i].loss;
    if (!isfinite(program->loss)) return CIRCLET_BAD_LOSS;
    run_entry(program, program->gather, NULL);
    /* The samples' weights have scaled the gradients already. */
    if (program->gradient_squares &&
        !admit_gradients(program->gradients, (size_t)program->gradient_count,
                         *program->gradient_squares, program->clip_norm, scalars.learning_rate)) {
        return CIRCLET_BAD_GRADIENT;
    }
    if (program->scalars) *program->scalars = scalars;
    int32_t calls = run_entry(program, program->update, program->workers[0].fault);
    return calls < program->update.count ? CIRCLET_BAD_GRADIENT : CIRCLET_OK;
}

int32_t circlet_run(circlet_program *program, int64_t samples, const int64_t *order, double scale,
                    float learning_rate, circlet_progress *progress) {
    batch b = {program, samples, order, scale, 0, samples};
    const float_mode callers_mode = get_float_mode();
    set_float_mode(KERNEL_FLOAT_MODE);
    const int64_t step = progress ? progress->step + 1 : 0, seed = progress ? progress->seed : 0;
    const uint32_t noise = noise_of_step((uint32_t)seed, (uint32_t)step);
    int32_t status = run_batch(&b, (circlet_scalars){learning_rate, (float)step, noise});
    set_float_mode(callers_mode);
    if (status == CIRCLET_OK && progress) {
        progress->step++;
        progress->position += order ? samples : 0;
        progress->loss_sum += order ? program->loss / scale : 0;
    }
    return status;
}
