/* x86-64 with AVX-512 and its dot products of bytes. */
#define DOTS_BYTES
#include "avx512.h"
