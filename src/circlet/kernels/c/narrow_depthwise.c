/* The depthwise convolution with a filter of a narrow type, widened a few channels at a time. */
#include "depthwise.h"
#include "narrow.h"

/* A unit is a strip of channels. */
CIRCLET_KERNEL(narrow_depthwise) {
    const circlet_narrow_depthwise *p = (const circlet_narrow_depthwise *)params;
    const circlet_window *w = &p->depthwise.window;
    const narrow_weight filter =
        narrow_weight_of(&p->form, operands[CIRCLET_NARROW_B], operands[CIRCLET_NARROW_SCALES]);
    const narrow_stride along = {p->channel_stride, p->channel_scale_stride};
    const span rows = {0, w->images * w->out_height};
    circlet_depthwise widened = p->depthwise;
    widened.filter_row_stride = w->taps_across * p->strip;
    widened.filter_column_stride = p->strip;
    for (int32_t first = begin * p->strip; begin < end; begin++, first += p->strip) {
        const int32_t count = min_int(p->strip, w->channels - first);
        const span channels = {0, count};
        void *shifted[CIRCLET_MAX_OPERANDS] = {NULL};
        float *to = scratch;
        for (int32_t y = 0; y < w->taps_down; y++) {
            ptrdiff_t at = p->offset + y * p->depthwise.filter_row_stride + first * along.value;
            for (int32_t x = 0; x < w->taps_across; x++, to += p->strip) {
                widen_line(to, &filter, at + x * p->depthwise.filter_column_stride, &along, count);
            }
        }
        for (int i = CIRCLET_A; i <= CIRCLET_GATE; i++) {
            if (operands[i] && i != CIRCLET_B) shifted[i] = (float *)operands[i] + first;
        }
        shifted[CIRCLET_B] = scratch;
        run_rows(&widened, shifted, rows, channels, 0);
    }
}
