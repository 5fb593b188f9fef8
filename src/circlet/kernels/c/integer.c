/* Elementwise integer arithmetic and conversions. Values are int32; a result that leaves its
 * bounds, or a division by zero, raises the fault flag instead of wrapping. */
#include "loops.h"

#define NO_RESULT INT64_MAX

static int64_t divide(int function, int64_t a, int64_t b) {
    int64_t quotient, rest;
    if (b == 0) return NO_RESULT;
    quotient = a / b;
    rest = a % b;
    if (function == CIRCLET_DIV) return quotient;
    if (rest != 0 && (rest < 0) != (b < 0)) {
        quotient--;
        rest += b;
    }
    return function == CIRCLET_FLOOR_DIV ? quotient : rest;
}

static int64_t combine(int function, int64_t a, int64_t b) {
    switch (function) {
    case CIRCLET_ADD: return a + b;
    case CIRCLET_SUB: return a - b;
    case CIRCLET_MUL: return a * b;
    case CIRCLET_MAXIMUM: return a > b ? a : b;
    case CIRCLET_MINIMUM: return a < b ? a : b;
    case CIRCLET_LESS: return a < b;
    case CIRCLET_EQUAL: return a == b;
    case CIRCLET_CAST: return a;
    default: return divide(function, a, b);
    }
}

static int64_t read_integer(const void *from, ptrdiff_t at, int is_float) {
    float value;
    if (!is_float) return ((const int32_t *)from)[at];
    value = ((const float *)from)[at];
    return fabsf(value) < 4e9f ? (int64_t)value : NO_RESULT;
}

/* A unit is a row of the last axis. */
CIRCLET_KERNEL(integer_map) {
    const circlet_integer_map *p = (const circlet_integer_map *)params;
    const circlet_axis inner = p->axis[p->rank - 1];
    cursor row = cursor_at(p->axis, p->rank - 1, begin);
    (void)scratch;
    for (int32_t unit = begin; unit < end; unit++, cursor_advance(&row, p->axis, p->rank - 1)) {
        for (int32_t i = 0; i < inner.size; i++) {
            int64_t a = read_integer(operands[CIRCLET_MAP_A], row.a + i * inner.a, p->reads_floats);
            int64_t b = read_integer(operands[CIRCLET_MAP_B], row.b + i * inner.b, p->reads_floats);
            int64_t result = combine(p->function, a, b);
            if (result < p->lowest || result > p->highest) {
                *(int32_t *)operands[CIRCLET_MAP_FAULT] = 1;
                return;
            }
            if (p->writes_floats) {
                ((float *)operands[CIRCLET_MAP_OUT])[row.c + i] = (float)result;
            } else {
                ((int32_t *)operands[CIRCLET_MAP_OUT])[row.c + i] = (int32_t)result;
            }
        }
    }
}
