"""Convolution in one to three dimensions, and its transpose in one or two."""

import functools
from collections.abc import Sequence

import numpy as np

from circlet.formats.onnx.emitter import Emitter
from circlet.formats.onnx.operators.table import translates
from circlet.formats.onnx.operators.windows import Slide, is_same_padding, slides_over
from circlet.ir import FLOAT32, Tensor
from circlet.ops.registry import require
from circlet.support import limits
from circlet.support.errors import UnsupportedError


def _convolve_images(
    e: Emitter, x: Tensor, filters: Tensor, bias: Tensor | None, slides: Sequence[Slide]
) -> Tensor:
    """NHWC images with OIHW filters."""
    down, across = slides
    channels = x.shape[-1]
    bias = bias or e.constant(np.zeros(filters.shape[0], FLOAT32))  # LiteRT insists on one
    padding = "SAME" if is_same_padding(slides) else "VALID"
    if padding == "VALID":
        x = e.pad(x, [(0, 0), down.margins, across.margins, (0, 0)])
    options = {
        "padding": padding,
        "stride_h": down.stride,
        "stride_w": across.stride,
        "dilation_h_factor": down.dilation,
        "dilation_w_factor": across.dilation,
    }
    if filters.shape[1] == 1 < channels:
        multiplier = filters.shape[0] // channels
        filters = e.move_axis(filters, 0, -1)
        return e.op("DEPTHWISE_CONV_2D", x, filters, bias, depth_multiplier=multiplier, **options)
    return e.op("CONV_2D", x, e.move_axis(filters, 1, -1), bias, **options)


def _convolve(
    e: Emitter, x: Tensor, filters: Tensor, bias: Tensor | None, slides: Sequence[Slide]
) -> Tensor:
    """Channels-last data of any rank, with ONNX's filters."""
    batch = x.shape[0]
    if len(slides) == 2:
        return _convolve_images(e, x, filters, bias, slides)
    if len(slides) == 1:
        y = _convolve(e, e.unsqueeze(x, 1), e.unsqueeze(filters, 2), bias, [Slide(1), *slides])
        return e.reshape(y, (batch, *y.shape[2:]))
    # Each tap along the first axis is a convolution of one dimension less, on a batch of planes.
    deep, *others = slides
    x = e.pad(x, [(0, 0), deep.margins, *[(0, 0)] * len(slides)])
    limits.check_pieces(deep.taps, "taps")
    shares = []
    for tap in range(deep.taps):
        planes = e.take(x, {1: deep.under_tap(tap)})
        planes = e.reshape(planes, (batch * deep.outputs, *x.shape[2:]))
        layer = e.take(filters, {2: range(tap, tap + 1)})
        layer = e.reshape(layer, (*filters.shape[:2], *filters.shape[3:]))
        shares.append(_convolve(e, planes, layer, None if tap else bias, others))
    y = functools.reduce(e.add, shares)
    return e.reshape(y, (batch, deep.outputs, *y.shape[1:]))


def _taps(filters: Tensor, kernel_shape: Sequence[int] | None) -> Sequence[int]:
    taps = filters.shape[2:]
    require(tuple(kernel_shape or taps) == taps, f"kernel_shape {kernel_shape} is not {taps}")
    return taps


@translates("Conv")
def conv(
    e: Emitter,
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    slides = slides_over(x, _taps(filters, kernel_shape), strides, dilations, pads, auto_pad)
    fits = x.shape[1] == filters.shape[1] * group
    require(fits, f"filters {filters.shape} in {group} group(s) do not fit input {x.shape}")
    return e.move_axis(_convolve(e, e.move_axis(x, 1, -1), filters, bias, slides), -1, 1)


def _dilated(e: Emitter, filters: Tensor, slides: Sequence[Slide]) -> Tensor:
    """Filters with zeros between their taps, since TRANSPOSE_CONV has no dilation."""
    for axis, slide in enumerate(slides, 2):
        if slide.span > slide.taps:
            shape = list(filters.shape)
            shape[axis] *= slide.dilation
            gaps = [(0, slide.dilation - 1 if other == axis + 1 else 0) for other in range(5)]
            spaced = e.reshape(e.pad(e.unsqueeze(filters, axis + 1), gaps), shape)
            filters = e.take(spaced, {axis: range(slide.span)})
    return filters


def _full_size(slide: Slide) -> int:
    return (slide.size - 1) * slide.stride + slide.span


def _spread(e: Emitter, x: Tensor, filters: Tensor, slides: Sequence[Slide], group: int) -> Tensor:
    """The uncropped transposed convolution of NHWC images with IOHW filters."""
    down, across = slides
    filters = e.move_axis(_dilated(e, filters, slides), 0, -1)
    shape = e.indices((x.shape[0], _full_size(down), _full_size(across), filters.shape[0]))
    options = {"padding": "VALID", "stride_h": down.stride, "stride_w": across.stride}
    groups = zip(e.split_evenly(filters, group, 3), e.split_evenly(x, group, 3), strict=True)
    return e.concatenate([e.op("TRANSPOSE_CONV", shape, *pair, **options) for pair in groups], 3)


def _cropping(slide: Slide, extra: int, wanted: int | None, auto_pad: str) -> tuple[int, int]:
    """How much of the full result to cut at each end. Less than nothing adds zeros."""
    if wanted is None and auto_pad.startswith("SAME"):
        wanted = slide.size * slide.stride
    if wanted is None:
        return slide.before, slide.after - extra
    total = max(_full_size(slide) + extra - wanted, 0)
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, _full_size(slide) - before - wanted


@translates("ConvTranspose")
def conv_transpose(
    e: Emitter,
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    slides = slides_over(x, _taps(filters, kernel_shape), strides, dilations, pads, auto_pad)
    if len(slides) > 2:
        raise UnsupportedError(f"it has {len(slides)} spatial axes")
    require(x.shape[1] == filters.shape[0], f"filters {filters.shape} do not fit input {x.shape}")
    e.mark(filters, "weight")
    e.mark(bias, "bias")
    extras = output_padding or [0] * len(slides)
    sizes = output_shape[-len(slides) :] if output_shape else [None] * len(slides)
    cuts = [_cropping(*each, auto_pad) for each in zip(slides, extras, sizes, strict=True)]

    x = e.move_axis(x, 1, -1)
    if len(slides) == 1:
        y = _spread(e, e.unsqueeze(x, 1), e.unsqueeze(filters, 2), [Slide(1), *slides], group)
        y = e.reshape(y, (y.shape[0], *y.shape[2:]))
    else:
        y = _spread(e, x, filters, slides, group)
    y = e.pad(y, [(0, 0), *((-before, -after) for before, after in cuts), (0, 0)])
    return e.move_axis(e.add(y, bias) if bias else y, -1, 1)
