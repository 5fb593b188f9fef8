/* Why an export needs no -fno-strict-aliasing.
 *
 * The arena's bytes are floats at one time and integers at another, whatever type the caller has
 * declared. They change type only across a fence, over which no compiler moves an access:
 *
 * - `at` and `is_ready` begin with one, and every kernel call is followed by one.
 * - No function of the API is inlined, so to its caller each is a fence as a whole.
 *
 * So a kernel must give each operand, and each part of its scratch, one type for the whole call.
 * It reads or writes any other through memcpy. In place, a result may replace the very value that
 * it is computed from. */
#ifndef CIRCLET_FENCE_H
#define CIRCLET_FENCE_H

#ifdef __GNUC__
static inline void fence(const void *memory) {
    __asm__ __volatile__("" : : "r"(memory) : "memory");
}
#else
static void ignore_memory(const void *memory) { (void)memory; }

/* A call through a volatile pointer could do anything. */
static void fence(const void *memory) {
    void (*volatile unknown)(const void *) = ignore_memory;
    unknown(memory);
}
#endif

#endif
