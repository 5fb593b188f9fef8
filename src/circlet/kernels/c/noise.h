/* Random bits as a function of counters, so that no order of work and no restart can change them.
 */
#ifndef CIRCLET_NOISE_H
#define CIRCLET_NOISE_H

#include <stdint.h>

/* Word `index` of the stream `key`: a Weyl sequence, mixed with MurmurHash3's constants. */
static inline uint32_t noise_at(uint32_t key, uint32_t index) {
    uint32_t bits = key + index * 0x9e3779b9u;
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    return bits ^ bits >> 16;
}

/* The key of a step's stream. */
static inline uint32_t noise_of_step(uint32_t seed, uint32_t step) {
    return noise_at(noise_at(seed, 1), step);
}

#endif
