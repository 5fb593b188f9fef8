/* A function that is not inlined: called from several places it takes less flash, and with
 * assembly it has the registers to itself. Not every model calls each one. */
#ifndef CIRCLET_OUTLINE
#ifdef __GNUC__
#define CIRCLET_OUTLINE static __attribute__((noinline, unused))
#else
#define CIRCLET_OUTLINE static inline
#endif
#endif
