/* Depthwise convolution on int8 without vectors. A strip of the image is widened into the scratch
 * with its padding, a few channels at a time, so that the inner loops know nothing of borders or
 * zero points. There is a kernel for each rounding, so that an export links only its own. */
#include "int8_finish.h"
#include "window.h"

/* Some columns of the output, and the columns of the padded input under them. */
typedef struct {
    int32_t first, outputs, left, inputs;
    span inside; /* the inputs that are not padding */
} strip;

CIRCLET_INLINE strip strip_at(const circlet_int8_strips *p, int32_t first) {
    const circlet_window *w = &p->layer.window;
    strip s;
    s.first = first;
    s.outputs = min_int(p->width, w->out_width - first);
    s.left = first * w->stride_across - w->left;
    s.inputs = (s.outputs - 1) * w->stride_across + (w->taps_across - 1) * w->dilation_across + 1;
    s.inside.first = min_int(max_int(-s.left, 0), s.inputs);
    s.inside.end = max_int(min_int(w->in_width - s.left, s.inputs), s.inside.first);
    return s;
}

/* The sums of these rows of a strip. Only whole rows follow each other in the output. */
CIRCLET_INLINE void finish_band(sums_block *block, const int32_t *sums, const strip *s, span rows,
                                finisher ending) {
    const int32_t width = block->layer->window.out_width;
    const int32_t together = s->outputs == width ? rows.end - rows.first : 1;
    block->pixels = together * s->outputs;
    for (ptrdiff_t row = rows.first; row < rows.end; row += together) {
        block->sums = sums;
        block->at = (row * width + s->first) * block->layer->columns + block->first_channel;
        ending(block);
        sums += block->pixels * block->channels;
    }
}

#include "int8_strips_plain.h"

FINISHER(finish_plane, IN_PLANE, AS_LITERT)
FINISHER(finish_onnx_plane, IN_PLANE, AS_ONNX)

/* For any layer. A unit is an image. */
CIRCLET_KERNEL(int8_planes) {
    run_planes((const circlet_int8_strips *)params, operands, begin, end, scratch, finish_plane);
}

CIRCLET_KERNEL(int8_planes_onnx) {
    run_planes((const circlet_int8_strips *)params, operands, begin, end, scratch,
               finish_onnx_plane);
}

#if CIRCLET_PAIRS
#include "int8_strips_pairs.h"

FINISHER(finish_cells, IN_CELLS, AS_LITERT)
FINISHER(finish_onnx_cells, IN_CELLS, AS_ONNX)
#else
#define run_cells run_planes
#define finish_cells finish_plane
#define finish_onnx_cells finish_onnx_plane
#endif

/* For at least CELL_CHANNELS channels with one filter each, and no dilation across. */
CIRCLET_KERNEL(int8_cells) {
    run_cells((const circlet_int8_strips *)params, operands, begin, end, scratch, finish_cells);
}

CIRCLET_KERNEL(int8_cells_onnx) {
    run_cells((const circlet_int8_strips *)params, operands, begin, end, scratch,
              finish_onnx_cells);
}
