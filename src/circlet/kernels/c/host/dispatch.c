/* Finds the kernels that this CPU can run. Compiled for the baseline, so it runs anywhere.
 *
 * The build writes built_sets.h from isa/sets.json: the best set first, and a line for each family
 * of its kernels. */
#ifdef __linux__
#include <sys/auxv.h>
#endif

#include "host.h"
#include "kernel_table.h"

#define INSTRUCTION_SET(name, is_usable)
#define FAMILY(set, family) extern TABLE_OF(set, family);
#include "built_sets.h"
#undef INSTRUCTION_SET
#undef FAMILY

const char *circlet_instruction_set(int32_t index) {
#define INSTRUCTION_SET(name, is_usable)                                                           \
    if ((is_usable) && index-- == 0) return #name;
#define FAMILY(set, family)
#include "built_sets.h"
#undef INSTRUCTION_SET
#undef FAMILY
    return NULL;
}

circlet_kernel circlet_find_kernel(const char *set_name, const char *name) {
    circlet_kernel kernel = NULL;
    int is_wanted;
#define INSTRUCTION_SET(set, is_usable) is_wanted = strcmp(#set, set_name) == 0 && (is_usable);
#define FAMILY(set, family)                                                                        \
    if (is_wanted && !kernel) kernel = kernel_named(TABLE_NAME(set, family), name);
#include "built_sets.h"
#undef INSTRUCTION_SET
#undef FAMILY
    return kernel;
}
