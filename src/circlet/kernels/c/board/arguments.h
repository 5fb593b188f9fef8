/* Checking what the caller passes, and putting it into the arena. */
#ifndef CIRCLET_ARGUMENTS_H
#define CIRCLET_ARGUMENTS_H

#include "../rounding.h"
#include "../step_end.h"
#include "control.h"

static int are_finite(const float *values, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (!is_finite(values[i])) return 0;
    }
    return 1;
}

/* A loop, because libc's memcpy takes some 300 bytes that a small model needs nowhere else. */
CIRCLET_OUTLINE void copy_floats(float *to, const float *from, size_t count) {
    for (size_t i = 0; i < count; i++) to[i] = from[i];
}

/* Each of these checks an argument, and puts that many copies of it into the arena. The
 * first copy of an input may be there already, in the type that the model reads. */

CIRCLET_OUTLINE int take_bytes(void *to, const void *from, size_t count, size_t copies) {
    for (size_t i = to == from; from && i < copies; i++)
        memcpy((char *)to + i * count, from, count);
    return from != NULL;
}

CIRCLET_OUTLINE int take_floats(void *to, const float *from, size_t count, size_t copies) {
    if (!from || !are_finite(from, count)) return 0;
    for (size_t i = to == from; i < copies; i++) copy_floats((float *)to + i * count, from, count);
    return 1;
}

CIRCLET_OUTLINE int take_fractions(void *to, const float *from, size_t count, size_t copies,
                                   int are_flags) {
    for (size_t i = 0; from && i < count; i++) {
        if (from[i] < 0.0f || from[i] > 1.0f) return 0;
        if (are_flags && from[i] > 0.0f && from[i] < 1.0f) return 0;
    }
    return take_floats(to, from, count, copies);
}

/* A row is a class or -1; left, top, right and bottom; and whether it is a crowd. */
CIRCLET_OUTLINE int take_boxes(void *to, const float *from, size_t count, size_t copies,
                               int32_t classes, float furthest) {
    for (size_t i = 0; from && i < count; i += 6) {
        const float label = from[i], *box = from + i + 1;
        if (label == -1.0f) continue;
        if (!(label >= 0.0f && label < (float)classes) || label != (float)(int32_t)label) return 0;
        for (int axis = 0; axis < 2; axis++) {
            const float low = box[axis], high = box[axis + 2];
            if (!(-furthest <= low && low < high && high <= 1.0f + furthest)) return 0;
        }
    }
    return take_floats(to, from, count, copies);
}

CIRCLET_OUTLINE int take_indices(void *to, const int32_t *from, size_t count, size_t copies,
                                 int32_t lowest, int32_t highest) {
    for (size_t i = 0; from && i < count; i++) {
        if (from[i] < lowest || from[i] > highest) return 0;
    }
    return take_bytes(to, from, count * sizeof *from, copies);
}

/* These two also count the labels that are kept. The step knows the others as IGNORED. */
#define IGNORED (-100)

CIRCLET_OUTLINE int take_labels(void *to, const int32_t *from, size_t count, size_t copies,
                                int32_t classes, int32_t ignored, uint32_t *kept) {
    int32_t *labels = (int32_t *)to;
    *kept = 0;
    for (size_t i = 0; from && i < count; i++) {
        labels[i] = from[i] == ignored ? IGNORED : from[i];
        if (labels[i] == IGNORED) continue;
        if (labels[i] < 0 || labels[i] >= classes) return 0;
        ++*kept;
    }
    return from && take_bytes(labels + count, labels, count * sizeof *labels, copies - 1);
}

CIRCLET_OUTLINE int take_marks(void *to, const float *from, size_t count, size_t copies,
                               int32_t ignored, uint32_t *kept) {
    float *marks = (float *)to;
    if (!from || !are_finite(from, count)) return 0;
    *kept = 0;
    for (size_t i = 0; i < count; i++) {
        marks[i] = from[i] == (float)ignored ? (float)IGNORED : from[i];
        if (marks[i] == (float)IGNORED) continue;
        if (marks[i] < 0.0f || marks[i] > 1.0f) return 0;
        ++*kept;
    }
    return take_floats(marks + count, marks, count, copies - 1);
}

CIRCLET_OUTLINE int take_reals(void *to, const float *from, size_t count, size_t copies,
                               float scale, int32_t zero_point, int32_t lowest,
                               int32_t rounds_as_onnx) {
    uint8_t *bytes = (uint8_t *)to;
    if (to == from) return take_bytes(to, to, count, copies);
    if (!from || !are_finite(from, count)) return 0;
    for (size_t i = 0; i < count; i++) {
        bytes[i] = quantize_value(from[i], scale, zero_point, lowest, rounds_as_onnx);
    }
    return take_bytes(bytes + count, bytes, count, copies - 1);
}

/* These shift inputs within the arena, between places that may overlap. */

CIRCLET_OUTLINE void move_words(void *arena, int32_t to, int32_t start, int32_t end) {
    char *bytes = (char *)at(arena, start);
    const int32_t size = end - start, stride = to < start ? 4 : -4;
    for (int32_t i = to < start ? 0 : size - 4; i >= 0 && i < size; i += stride) {
        memcpy(bytes + i + (to - start), bytes + i, 4);
        fence(arena); /* or the compiler would call memmove, which nothing else needs */
    }
}

CIRCLET_OUTLINE void reverse_words(char *low, char *end) {
    for (char word[4]; low < (end -= 4); low += 4) {
        memcpy(word, low, 4);
        memcpy(low, end, 4);
        memcpy(end, word, 4);
    }
}

/* What lies before `middle` changes places with the rest. */
CIRCLET_OUTLINE void swap_words(void *arena, int32_t start, int32_t middle, int32_t end) {
    reverse_words((char *)at(arena, start), (char *)at(arena, middle));
    reverse_words((char *)at(arena, middle), (char *)at(arena, end));
    reverse_words((char *)at(arena, start), (char *)at(arena, end));
}

#endif
