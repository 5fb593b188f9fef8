/* Looking rows up in a table of a narrow type, and widening only those. */
#include "loops.h"
#include "narrow.h"

/* A unit is one row of the output. An index out of range raises the fault flag. */
CIRCLET_KERNEL(narrow_gather) {
    const circlet_narrow_gather *p = (const circlet_narrow_gather *)params;
    const narrow_weight table = narrow_weight_of(&p->form, operands[CIRCLET_NARROW_GATHER_TABLE],
                                                 operands[CIRCLET_NARROW_GATHER_SCALES]);
    const int32_t *indices = (const int32_t *)operands[CIRCLET_NARROW_GATHER_INDICES];
    const circlet_axis *inner = p->inner;
    const narrow_stride along = {inner[2].b, inner[2].c};
    const int32_t lines = count_iterations(inner, 2);
    float *out = (float *)operands[CIRCLET_NARROW_GATHER_OUT];
    (void)scratch;
    out += (ptrdiff_t)begin * lines * inner[2].size;
    for (int32_t unit = begin; unit < end; unit++) {
        const cursor list = cursor_at(p->lists, CIRCLET_MAX_AXES, unit / p->count);
        const int32_t index = indices[list.a + unit % p->count];
        cursor line = cursor_at(inner, 2, 0);
        if (index < 0 || index >= p->rows) {
            *(int32_t *)operands[CIRCLET_NARROW_GATHER_FAULT] = 1;
            return;
        }
        for (int32_t i = 0; i < lines; i++, out += inner[2].size) {
            const ptrdiff_t at = p->offset + list.b + index * p->row_stride + line.b;
            widen_line(out, &table, at, &along, inner[2].size);
            cursor_advance(&line, inner, 2);
        }
    }
}
