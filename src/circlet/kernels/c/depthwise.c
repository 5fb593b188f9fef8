/* Depthwise convolution, and the gradient of its filter. */
#include "depthwise.h"

/* a is the input and b the filter. A unit is an output row. */
CIRCLET_KERNEL(depthwise) {
    const circlet_depthwise *p = (const circlet_depthwise *)params;
    const span rows = {begin, end}, channels = {0, p->window.channels};
    (void)scratch;
    run_rows(p, operands, rows, channels, 0);
}

/* a is the input and b the output's gradient. A unit is a vector of channels. */
CIRCLET_KERNEL(depthwise_filter_gradient) {
    const circlet_depthwise *p = (const circlet_depthwise *)params;
    const circlet_window *w = &p->window;
    const span rows = {0, w->images * w->out_height};
    const span channels = {begin * LANES, min_int(end * LANES, w->channels)};
    (void)scratch;
    if (!accumulates(operands)) {
        for (int32_t tap = 0; tap < w->taps_down * w->taps_across; tap++) {
            float *filter = (float *)operands[CIRCLET_OUT] + tap * w->channels + channels.first;
            memset(filter, 0, (size_t)(channels.end - channels.first) * sizeof(float));
        }
    }
    run_rows(p, operands, rows, channels, 1);
}
