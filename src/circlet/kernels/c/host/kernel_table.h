/* Kernels by name. Each file in tables/ is one family of them, and is compiled once for each
 * instruction set, which KERNEL_SET names. */
#ifndef CIRCLET_KERNEL_TABLE_H
#define CIRCLET_KERNEL_TABLE_H

#include <stddef.h>
#include <string.h>

#include "../params.h"

typedef struct {
    const char *name;
    circlet_kernel kernel;
} named_kernel;

#define TABLE_NAME(set, family) kernels_##set##_##family
#define TABLE_OF(set, family) const named_kernel TABLE_NAME(set, family)[]
#define KERNEL_TABLE(family) TABLE_OF(KERNEL_SET, family)
#define ENTRY(name) {#name, kernel_##name}

/* Null if the table has no such kernel. */
static inline circlet_kernel kernel_named(const named_kernel *table, const char *name) {
    while (table->name && strcmp(table->name, name) != 0) table++;
    return table->kernel;
}

#endif
