"""Pooling over any number of spatial axes."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from circlet.formats.onnx.emitter import Emitter
from circlet.formats.onnx.operators.arithmetic import power
from circlet.formats.onnx.operators.reduction import root
from circlet.formats.onnx.operators.table import translates
from circlet.formats.onnx.operators.windows import Slide, is_same_padding, slides_over
from circlet.ir import FLOAT32, Array, Tensor
from circlet.ops.registry import require
from circlet.support import limits
from circlet.support.errors import UnsupportedError


def _rounded(slides: list[Slide], ceil_mode: int) -> list[Slide]:
    slides = [slide.rounded_up() if ceil_mode else slide for slide in slides]
    require(all(slide.outputs > 0 for slide in slides), "its window is larger than its input")
    return slides


def _fits_circle(x: Tensor, slides: Sequence[Slide]) -> bool:
    return x.dtype == FLOAT32 and len(slides) <= 2 and all(s.span == s.taps for s in slides)


def _circle_pool(
    e: Emitter, op: str, x: Tensor, slides: Sequence[Slide], fill: float | None
) -> Tensor:
    """Pads with `fill`; None leaves it to the operator's SAME."""
    if len(slides) == 1:
        y = _circle_pool(e, op, e.unsqueeze(x, 2), [Slide(1), *slides], fill)
        return e.reshape(y, (*y.shape[:2], y.shape[3]))
    down, across = slides
    images = e.move_axis(x, 1, -1)
    if fill is not None:
        images = e.pad(images, [(0, 0), down.margins, across.margins, (0, 0)], fill)
    pooled = e.op(
        op,
        images,
        padding="SAME" if fill is None else "VALID",
        stride_h=down.stride,
        stride_w=across.stride,
        filter_height=down.taps,
        filter_width=across.taps,
    )
    return e.move_axis(pooled, -1, 1)


def _tap_by_tap(e: Emitter, op: str, x: Tensor, slides: Sequence[Slide], fill: float) -> Tensor:
    """Combine the values under each window with a binary operator, one axis after another."""
    x = e.pad(x, [(0, 0), (0, 0), *(slide.margins for slide in slides)], fill)
    for axis, slide in enumerate(slides, 2):
        limits.check_pieces(slide.taps, "taps")
        views = [e.take(x, {axis: slide.under_tap(tap)}) for tap in range(slide.taps)]
        x = functools.reduce(functools.partial(e.binary, op), views)
    return x


@translates("MaxPool")
def max_pool(
    e: Emitter,
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    storage_order: int = 0,
    strides: Sequence[int] | None = None,
) -> Tensor:
    if e.output_count > 1:
        raise UnsupportedError("it gives the indices of its maxima")
    slides = _rounded(slides_over(x, kernel_shape, strides, dilations, pads, auto_pad), ceil_mode)
    lowest = -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    if _fits_circle(x, slides):
        return _circle_pool(
            e, "MAX_POOL_2D", x, slides, None if is_same_padding(slides) else lowest
        )
    return _tap_by_tap(e, "MAXIMUM", x, slides, lowest)


def _counts(slides: Sequence[Slide], with_padding: bool) -> Array:
    """How many values each window averages. An overhang never counts."""
    counts = np.ones(())
    for slide in slides:
        limits.check_pieces(slide.taps, "taps")
        limits.check_table(counts.size, slide.before + slide.size + slide.after + slide.overhang)
        padding = (slide.before, slide.after)
        counted = np.pad(np.ones(slide.size), padding, constant_values=with_padding)
        counted = np.pad(counted, (0, slide.overhang))
        along_axis = sum(counted[slide.under_tap(tap)] for tap in range(slide.taps))
        counts = np.multiply.outer(counts, along_axis)
    return np.maximum(counts, 1)


@translates("AveragePool")
def average_pool(
    e: Emitter,
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    slides = _rounded(slides_over(x, kernel_shape, strides, dilations, pads, auto_pad), ceil_mode)
    if count_include_pad and any(slide.overhang and slide.dilation > 1 for slide in slides):
        # ONNX's tests count the overhang here, and onnxruntime does not.
        raise UnsupportedError("runtimes disagree on dilation with ceil_mode and count_include_pad")
    counts = _counts(slides, bool(count_include_pad))
    if not _fits_circle(x, slides):
        return e.div(_tap_by_tap(e, "ADD", x, slides, 0), e.constant(counts, x.dtype))
    if is_same_padding(slides) and not count_include_pad:
        return _circle_pool(e, "AVERAGE_POOL_2D", x, slides, None)
    means = _circle_pool(e, "AVERAGE_POOL_2D", x, slides, 0)
    correction = math.prod(kernel_shape) / counts
    return means if (correction == 1).all() else e.mul(means, e.constant(correction, FLOAT32))


def _powers(e: Emitter, x: Tensor, p: int) -> Tensor:
    return power(e, x if p == 2 else e.op("ABS", x), p)


def _norm_from(e: Emitter, sums: Tensor, p: int) -> Tensor:
    return root(e, sums) if p == 2 else power(e, sums, 1 / p)


@translates("LpPool")
def lp_pool(
    e: Emitter,
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    p: int = 2,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    slides = _rounded(slides_over(x, kernel_shape, strides, dilations, pads, auto_pad), ceil_mode)
    return _norm_from(e, _tap_by_tap(e, "ADD", _powers(e, x, p), slides, 0), p)


def _globally(op: str, e: Emitter, x: Tensor) -> Tensor:
    # Channels last, as the convolution before it leaves them, so that the transposes cancel.
    pooled = e.reduce(op, e.move_axis(x, 1, -1), range(1, x.rank - 1))
    return e.move_axis(pooled, -1, 1)


translates("GlobalAveragePool")(functools.partial(_globally, "MEAN"))
translates("GlobalMaxPool")(functools.partial(_globally, "REDUCE_MAX"))


@translates("GlobalLpPool")
def global_lp_pool(e: Emitter, x: Tensor, *, p: int = 2) -> Tensor:
    return _norm_from(e, _globally("SUM", e, _powers(e, x, p)), p)
