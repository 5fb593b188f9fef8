/* x86-64 with AVX2 and dot products of bytes, but perhaps without AVX-512. */
#define DOTS_BYTES
#include "avx2.h"
