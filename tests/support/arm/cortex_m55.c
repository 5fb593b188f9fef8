/* The driver on QEMU's mps3-an547, with the host's runner, Helium's kernels and no threads. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The host's mode would clear the field of FPSCR that predicates loops. */
#define CIRCLET_FLOAT_MODE_H
#define KERNEL_FLOAT_MODE 0
#define get_float_mode() 0
#define set_float_mode(mode) (void)(mode)
typedef int float_mode;

#include "kernel_table.h"
#include "run.c"

#define COPROCESSOR_ACCESS (*(volatile uint32_t *)0xe000ed88)
#define MPU ((volatile uint32_t *)0xe000ed94) /* control, number, base, limit */
#define FENCE_BYTES 32

extern TABLE_OF(helium, products);
extern TABLE_OF(helium, windows);
extern TABLE_OF(helium, integers);
extern TABLE_OF(helium, transformers);
extern TABLE_OF(helium, others);
extern TABLE_OF(helium, own);
void initialise_monitor_handles(void);
int main(void);

void pool_run(pool_task task, void *context, int32_t count, int32_t threads) {
    for (int32_t i = 0; i < count; i++) task(context, i, i % threads);
}

void pool_wait_until(const int32_t *counter, int32_t value) { (void)counter, (void)value; }

double seconds_now(void) { return 0; }

static void set_region(uint32_t number, uint32_t first, uint32_t last) {
    MPU[1] = number;
    MPU[2] = first;
    MPU[3] = last ? (last & -FENCE_BYTES) | 1 : 0;
}

/* A kernel after which any access to 32 bytes from each operand faults, as regions overlap there.
 */
static void fence(const void *params, void *const *operands, int32_t begin, int32_t end,
                  float *scratch) {
    (void)params, (void)begin, (void)end, (void)scratch;
    MPU[0] = 0;
    set_region(CIRCLET_MAX_OPERANDS, 0x60000000, 0x6fffffff);
    for (uint32_t i = 0; i < CIRCLET_MAX_OPERANDS; i++) {
        set_region(i, (uint32_t)operands[i], (uint32_t)operands[i]);
    }
    MPU[0] = operands[0] ? 5 : 0;
    __asm__ volatile("dsb\n isb" ::: "memory");
}

circlet_kernel circlet_find_kernel(const char *set_name, const char *name) {
    (void)set_name;
    if (strcmp(name, "fence") == 0) return fence;
    const named_kernel *tables[] = {kernels_helium_products, kernels_helium_windows,
                                    kernels_helium_integers, kernels_helium_transformers,
                                    kernels_helium_others};
    circlet_kernel kernel = kernel_named(kernels_helium_own, name);
    for (size_t i = 0; i < sizeof tables / sizeof *tables && !kernel; i++) {
        kernel = kernel_named(tables[i], name);
    }
    return kernel;
}

__attribute__((noinline)) static void start(void) {
    initialise_monitor_handles();
    if (!freopen("/dev/stdin", "rb", stdin) || !freopen("/dev/stdout", "wb", stdout)) exit(1);
    exit(main());
}

void reset(void) {
    COPROCESSOR_ACCESS |= 0xfu << 20;
    __asm__ volatile("dsb\n isb" ::: "memory");
    start();
}

static void fault(void) {
    fputs("driver: the processor faulted\n", stderr);
    _exit(1);
}

void _fini(void) {}

__attribute__((section(".boot"), used)) static const struct {
    uint32_t stack;
    void (*handlers[6])(void);
} vectors = {0x70000000, {reset, fault, fault, fault, fault, fault}};

/* newlib has only this older function under aligned_alloc. */
void *memalign(size_t alignment, size_t size);
void *aligned_alloc(size_t alignment, size_t size) { return memalign(alignment, size); }
