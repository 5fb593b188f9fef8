/* Preloaded on x86-64 Linux, it makes this process see a lesser CPU, so that LiteRT chooses its
 * kernels for that one. HIDDEN_LEVEL is 1 to hide VNNI, 2 for AVX-512 too, and 3 for all AVX.
 * The kernel traps each CPUID instruction, and the handler gives the changed answer. */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#define AVX_VNNI (1u << 4)
#define AMX (7u << 22 | 1u << 25)
#define AVX_512                                                                                    \
    (bit_AVX512F | bit_AVX512DQ | bit_AVX512IFMA | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL)

static int level;

static long allow_cpuid(int allows) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allows); }

static void answer(int signal_number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const unsigned char *code = (const unsigned char *)registers[REG_RIP];
    const unsigned leaf = registers[REG_RAX], part = registers[REG_RCX];
    unsigned a, b, c, d;
    (void)info;
    if (code[0] != 0x0f || code[1] != 0xa2) { /* a real fault, which now happens again */
        signal(signal_number, SIG_DFL);
        return;
    }
    allow_cpuid(1);
    __cpuid_count(leaf, part, a, b, c, d);
    allow_cpuid(0);
    if (leaf == 7 && part == 0) {
        c &= ~(bit_AVX512VNNI | (level > 1 ? bit_AVX512VBMI | bit_AVX512VBMI2 : 0));
        b &= ~((level > 1 ? AVX_512 : 0) | (level > 2 ? bit_AVX2 : 0));
        d &= ~AMX;
    }
    if (leaf == 7 && part == 1) a &= ~AVX_VNNI, d = 0;
    if (leaf == 1 && level > 2) {
        c &= ~(bit_AVX | bit_F16C | bit_FMA);
    }
    registers[REG_RAX] = a;
    registers[REG_RBX] = b;
    registers[REG_RCX] = c;
    registers[REG_RDX] = d;
    registers[REG_RIP] += 2;
}

__attribute__((constructor)) static void start(void) {
    const struct sigaction action = {.sa_sigaction = answer, .sa_flags = SA_SIGINFO};
    const char *given = getenv("HIDDEN_LEVEL");
    level = given ? atoi(given) : 1;
    sigaction(SIGSEGV, &action, NULL);
    if (allow_cpuid(0) != 0) {
        fputs("this processor cannot trap CPUID, so its features cannot be hidden\n", stderr);
        exit(1);
    }
}
