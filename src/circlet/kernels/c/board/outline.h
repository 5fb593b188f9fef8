/* Only a hint: a helper that is called from several places takes less flash if it is not inlined.
 * Not every model calls each one. */
#ifndef OUTLINE
#ifdef __GNUC__
#define OUTLINE static __attribute__((noinline, unused))
#else
#define OUTLINE static inline
#endif
#endif
