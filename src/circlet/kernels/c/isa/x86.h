/* What the sets of x86-64 share. Needs vector.h, and X86 to name the intrinsic for their width. */
#ifndef __SSE2__
#error "this code was exported for another processor"
#endif

#include <immintrin.h>

CIRCLET_INLINE vec v_splat(float value) { return X86(set1)(value); }
CIRCLET_INLINE vec v_add(vec a, vec b) { return a + b; }
CIRCLET_INLINE vec v_sub(vec a, vec b) { return a - b; }
CIRCLET_INLINE vec v_mul(vec a, vec b) { return a * b; }
CIRCLET_INLINE vec v_max(vec a, vec b) { return X86(max)(a, b); }
CIRCLET_INLINE vec v_min(vec a, vec b) { return X86(min)(a, b); }
CIRCLET_INLINE vec v_sqrt(vec a) { return X86(sqrt)(a); }
