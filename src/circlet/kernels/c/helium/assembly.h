/* Helium's innermost loops are whole functions in assembly. They need nearly every register and the
 * loop instructions, which compilers give only in some versions and at some levels of optimization.
 *
 * Such a function gets the address of a record in r0, and loads it with one `ldm`. That fills
 * registers in rising order, so each field names its register. r9 is left to the platform. */
#ifndef CIRCLET_HELIUM_ASSEMBLY_H
#define CIRCLET_HELIUM_ASSEMBLY_H

#include "../simd.h"

#if defined(__clang__) || __GNUC__ >= 11
#define NO_CANARY __attribute__((no_stack_protector))
#else
#define NO_CANARY
#endif

#define ASSEMBLY static __attribute__((naked, noinline, unused, no_instrument_function)) NO_CANARY
#define IN_REGISTER __attribute__((unused))

#define SAVE_REGISTERS "push {r4-r8, r10, r11, lr}\n"
#define RESTORE_AND_RETURN "pop {r4-r8, r10, r11, pc}\n"

#endif
