/* Runs the kernel calls in a file that kernel_cases.py wrote, and names those that go wrong. */
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h" /* the kernels' files, and the array `kernels` */

#define GUARD_BYTES 16
#define FILLER 0x5b

typedef struct {
    int32_t kernel, units, params_bytes, scratch_bytes, out, operand_bytes[CIRCLET_MAX_OPERANDS];
} header;

#ifdef EMULATED_BOARD
/* Blocks lie between guards, where a host has the sanitizers. */
static uint32_t pool[48 * 1024];
static unsigned char *unused = (unsigned char *)pool;

static unsigned char *take(size_t size) {
    unsigned char *block = unused + GUARD_BYTES;
    if (block + size + GUARD_BYTES > (unsigned char *)pool + sizeof pool) exit(2);
    memset(unused, FILLER, size + 2 * GUARD_BYTES);
    unused += (size + 2 * GUARD_BYTES + 3) / 4 * 4;
    return block;
}

static int release(unsigned char *block, size_t size) {
    int is_whole = 1;
    for (int i = 0; i < GUARD_BYTES; i++) {
        is_whole &= block[-1 - i] == FILLER && block[size + i] == FILLER;
    }
    unused = (unsigned char *)pool;
    return is_whole;
}
#else
static unsigned char *take(size_t size) { return memset(malloc(size ? size : 1), FILLER, size); }

static int release(unsigned char *block, size_t size) {
    (void)size;
    free(block);
    return 1;
}
#endif

static void read_bytes(void *to, size_t size, FILE *file) {
    if (size && fread(to, size, 1, file) != 1) exit(2);
}

static int run_case(const header *h, FILE *file) {
    const size_t out_bytes = (size_t)h->operand_bytes[h->out];
    unsigned char *params = take(h->params_bytes), *scratch = take(h->scratch_bytes);
    unsigned char *expected = take(out_bytes), *blocks[CIRCLET_MAX_OPERANDS];
    void *operands[CIRCLET_MAX_OPERANDS];
    int is_right;
    read_bytes(params, h->params_bytes, file);
    for (int i = 0; i < CIRCLET_MAX_OPERANDS; i++) {
        /* As in an export's block of weights, only whole words are aligned. */
        const size_t size = h->operand_bytes[i], skew = size % 4;
        blocks[i] = take(skew + size);
        operands[i] = size ? blocks[i] + skew : NULL;
        read_bytes(i == h->out ? expected : operands[i], size, file);
    }
    kernels[h->kernel](params, operands, 0, h->units / 2, (float *)scratch);
    kernels[h->kernel](params, operands, h->units / 2, h->units, (float *)scratch);
    is_right = !memcmp(operands[h->out], expected, out_bytes);
    for (int i = 0; i < CIRCLET_MAX_OPERANDS; i++) {
        is_right &= release(blocks[i], h->operand_bytes[i] + h->operand_bytes[i] % 4);
    }
    is_right &= release(scratch, h->scratch_bytes);
    return is_right & release(params, h->params_bytes) & release(expected, out_bytes);
}

int main(int argc, char **argv) {
    FILE *file = fopen("cases.bin", "rb");
    header h;
    int count = 0;
    (void)argc;
    (void)argv;
    for (; file && fread(&h, sizeof h, 1, file) == 1; count++) {
        if (!run_case(&h, file)) printf("wrong: %d\n", count);
    }
    printf("cases: %d\n", count);
    return file ? fclose(file) : 2;
}
