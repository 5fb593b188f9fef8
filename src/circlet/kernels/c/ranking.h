/* Finding the few highest of many values. */
#ifndef CIRCLET_RANKING_H
#define CIRCLET_RANKING_H
#include "loops.h"

typedef struct {
    const float *reals;
    const int32_t *integers;
} ranked_row;

/* Of equal values the earlier wins, and a NaN loses to any number. */
static inline int ranks_lower(const ranked_row row, int32_t i, int32_t j) {
    if (row.integers)
        return row.integers[i] == row.integers[j] ? i > j : row.integers[i] < row.integers[j];
    const float a = row.reals[i], b = row.reals[j];
    if (a < b || a > b) return a < b;
    return (a != a) == (b != b) ? i > j : a != a;
}

/* The heap has its lowest at the top. `entry` takes the place of the one at `place`. */
static inline void sift_down(const ranked_row row, int32_t *heap, int32_t size, int32_t place,
                             int32_t entry) {
    while (place < size / 2) {
        int32_t child = 2 * place + 1;
        if (child + 1 < size && ranks_lower(row, heap[child + 1], heap[child])) child++;
        if (!ranks_lower(row, heap[child], entry)) break;
        heap[place] = heap[child];
        place = child;
    }
    heap[place] = entry;
}

/* Fills `heap` with the places of the `kept` highest, the highest first. */
static inline void rank_highest(const ranked_row row, int32_t count, int32_t *heap, int32_t kept) {
    for (int32_t i = kept - 1; i >= 0; i--) sift_down(row, heap, kept, i, i);
    for (int32_t i = kept; i < count; i++) {
        if (ranks_lower(row, heap[0], i)) sift_down(row, heap, kept, 0, i);
    }
    for (int32_t size = kept - 1; size > 0; size--) {
        const int32_t lowest = heap[0];
        sift_down(row, heap, size, 0, heap[size]);
        heap[size] = lowest;
    }
}

#endif
