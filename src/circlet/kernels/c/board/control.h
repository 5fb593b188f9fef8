/* What an arena starts with, and the addresses of its places. */
#ifndef CIRCLET_CONTROL_H
#define CIRCLET_CONTROL_H

#include <string.h>

#include "../outline.h"
#include "fence.h"

/* The weights and each moment follow it, in STATE_WORDS words each. Pointers are held as bytes, so
 * that the arena needs no more alignment. */
typedef struct {
    uint32_t tag, step, pending; /* samples; or where some may be ignored, the kept labels */
    float learning_rate;
    unsigned char weights[8], hook[8], context[8];
    unsigned char has_hook;
    unsigned char is_prepared; /* the workspace holds what `prepare_calls` make of the weights */
    unsigned char slots_note;
} control;

typedef char control_fits[sizeof(control) <= SOUND ? 1 : -1];

CIRCLET_OUTLINE int is_ready(const void *arena) {
    fence(arena);
    return arena && (uintptr_t)arena % 4 == 0 && ((const control *)arena)->tag == CODE_TAG;
}

static void *at(const void *arena, int32_t place) {
    const char *weights;
    fence(arena);
    if (place == NONE) return NULL;
    if (place > 0) return (char *)arena + place;
    memcpy(&weights, ((const control *)arena)->weights, sizeof weights);
    return (char *)weights - place;
}

static inline void forget_sound(void *arena) {
#if SOUND_BYTES
    memset(at(arena, SOUND), 0, SOUND_BYTES);
#endif
    (void)arena;
}

/* Before a weight changes, and before training's calls get the workspace. */
static void forget_prepared(void *arena) { ((control *)arena)->is_prepared = 0; }

#endif
