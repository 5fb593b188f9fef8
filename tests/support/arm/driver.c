/* Calls circlet_run for requests on standard input, until that closes. request.py writes them.
 *
 * A request is a memory image, then a program whose pointers are offsets into that image. The
 * answer is the outcome, then the image as the run left it. Numbers are 64 bits on every machine.
 */
#include <stdio.h>
#include <stdlib.h>

#include "host.h"

#define ALIGNMENT 64

static char *image;

static void require(int condition, const char *problem) {
    if (condition) return;
    fprintf(stderr, "driver: %s\n", problem);
    exit(1);
}

static void *allocate(int32_t count, size_t size) {
    void *block = calloc((size_t)count + 1, size);
    require(block != NULL, "out of memory");
    return block;
}

static void read_bytes(void *to, size_t size) {
    require(fread(to, 1, size, stdin) == size, "the request ends early");
}

static int64_t read_integer(void) {
    int64_t value;
    read_bytes(&value, sizeof value);
    return value;
}

static double read_real(void) {
    double value;
    read_bytes(&value, sizeof value);
    return value;
}

static void *read_pointer(void) {
    int64_t offset = read_integer();
    return offset < 0 ? NULL : image + offset;
}

static void write_integer(int64_t value) { fwrite(&value, sizeof value, 1, stdout); }

static void read_call(circlet_call *call) {
    const char *instruction_set = read_pointer();
    const char *name = read_pointer();
    if (name) { /* a loop has none */
        call->kernel = circlet_find_kernel(instruction_set, name);
        if (!call->kernel) fprintf(stderr, "driver: looked for %s in %s\n", name, instruction_set);
        require(call->kernel != NULL, "there is no such kernel");
    }
    call->params = read_pointer();
    int64_t operand_count = read_integer();
    require(operand_count <= CIRCLET_HOST_OPERANDS, "too many operands");
    for (int64_t i = 0; i < operand_count; i++) call->operands[i] = read_pointer();
    call->scratch = read_pointer();
    call->scratch_stride = read_integer();
    call->units = read_integer();
    call->tasks = read_integer();
}

static void read_entry(circlet_entry *entry) {
    entry->count = read_integer();
    entry->calls = allocate(entry->count, sizeof *entry->calls);
    for (int32_t i = 0; i < entry->count; i++) read_call(&entry->calls[i]);
}

static void read_worker(circlet_worker *worker) {
    read_entry(&worker->body);
    worker->accumulate = read_pointer();
    worker->fault = read_pointer();
}

static void read_port(circlet_port *port) {
    port->kind = read_integer();
    port->lowest = read_integer();
    port->highest = read_integer();
    port->zero_point = read_integer();
    port->scale = (float)read_real();
    port->sample_bytes = read_integer();
    port->buffer = read_pointer();
    port->worker_stride = read_integer();
    port->array = read_pointer();
}

static void read_program(circlet_program *program) {
    read_entry(&program->prepare);
    read_entry(&program->gather);
    read_entry(&program->update);
    program->worker_count = read_integer();
    program->workers = allocate(program->worker_count, sizeof *program->workers);
    for (int32_t i = 0; i < program->worker_count; i++) read_worker(&program->workers[i]);
    program->port_count = read_integer();
    program->ports = allocate(program->port_count, sizeof *program->ports);
    for (int32_t i = 0; i < program->port_count; i++) read_port(&program->ports[i]);
    program->micro_batch = read_integer();
    program->threads = read_integer();
    program->takes_turns = read_integer();
    program->gradient_squares = read_pointer();
    program->scalars = read_pointer();
}

static void free_program(circlet_program *program) {
    free(program->prepare.calls);
    free(program->gather.calls);
    free(program->update.calls);
    for (int32_t i = 0; i < program->worker_count; i++) free(program->workers[i].body.calls);
    free(program->workers);
    free(program->ports);
}

static int32_t run_requested_batch(circlet_program *program) {
    int64_t samples = read_integer();
    const int64_t *order = read_pointer();
    double scale = read_real();
    float learning_rate = (float)read_real();
    circlet_progress *progress = read_pointer();
    return circlet_run(program, samples, order, scale, learning_rate, progress);
}

static void serve(size_t image_bytes) {
    image = aligned_alloc(ALIGNMENT, image_bytes);
    require(image != NULL, "out of memory");
    read_bytes(image, image_bytes);
    circlet_program program = {0};
    read_program(&program);

    write_integer(run_requested_batch(&program));
    fwrite(&program.loss, sizeof program.loss, 1, stdout);
    for (int32_t i = 0; i < program.worker_count; i++) {
        write_integer(program.workers[i].status);
        write_integer(program.workers[i].faulty_call);
    }
    fwrite(image, 1, image_bytes, stdout);
    require(fflush(stdout) == 0, "the answer could not be written");

    free_program(&program);
    free(image);
}

int main(void) {
    int64_t image_bytes;
    while (fread(&image_bytes, sizeof image_bytes, 1, stdin) == 1) serve((size_t)image_bytes);
    return 0;
}
