/* A whole weight of a narrow type to float32. A unit is CIRCLET_PIECE values. */
#include "narrow.h"

CIRCLET_KERNEL(narrow_widen) {
    const circlet_narrow_widen *p = (const circlet_narrow_widen *)params;
    const narrow_weight weight =
        narrow_weight_of(&p->form, operands[CIRCLET_WHOLE_X], operands[CIRCLET_WHOLE_SCALES]);
    const int32_t stop = min_int(end * CIRCLET_PIECE, p->count);
    /* A line is a run of one channel; or, where runs are single, of all channels. */
    const narrow_stride along = {1, p->form.run == 1};
    const int32_t line = along.scale ? p->form.channels : p->form.run;
    (void)scratch;
    for (int32_t at = begin * CIRCLET_PIECE, count; at < stop; at += count) {
        count = min_int(line - at % line, stop - at);
        widen_line((float *)operands[CIRCLET_WHOLE_OUT] + at, &weight, at, &along, count);
    }
}
