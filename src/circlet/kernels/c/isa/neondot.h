/* 64-bit Arm with the dot products of bytes that Armv8.2 added. */
#define DOTS_BYTES
#include "neon.h"
