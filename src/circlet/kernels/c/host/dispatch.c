/* Finds the kernels that this CPU can run. Compiled for the baseline, so it runs anywhere.
 *
 * The build writes built_sets.h from isa/sets.json: a line for each set, the best first. */
#include <stddef.h>
#include <string.h>
#ifdef __linux__
#include <sys/auxv.h>
#endif

#include "host.h"
#include "kernel_table.h"

#define INSTRUCTION_SET(name, is_usable) extern const named_kernel kernels_##name[];
#include "built_sets.h"
#undef INSTRUCTION_SET

typedef struct {
    const char *name;
    const named_kernel *kernels;
} instruction_set;

/* Its name is null past the last. */
static instruction_set usable_set(int32_t index) {
#define INSTRUCTION_SET(name, is_usable)                                                           \
    if ((is_usable) && index-- == 0) return (instruction_set){#name, kernels_##name};
#include "built_sets.h"
#undef INSTRUCTION_SET
    return (instruction_set){NULL, NULL};
}

const char *circlet_instruction_set(int32_t index) { return usable_set(index).name; }

circlet_kernel circlet_find_kernel(const char *set_name, const char *name) {
    instruction_set set;
    for (int32_t i = 0; (set = usable_set(i)).name; i++) {
        if (strcmp(set.name, set_name) != 0) continue;
        for (const named_kernel *entry = set.kernels; entry->name; entry++) {
            if (strcmp(entry->name, name) == 0) return entry->kernel;
        }
    }
    return NULL;
}
