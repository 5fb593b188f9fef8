"""Windows that slide along the spatial axes: convolution, its transpose, and pooling."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from circlet.formats.onnx.emitter import Emitter, translates
from circlet.formats.onnx.operators.elementwise import power
from circlet.formats.onnx.operators.reduction import root
from circlet.ir import FLOAT32, Array, Tensor
from circlet.ops.registry import require
from circlet.support import limits
from circlet.support.errors import UnsupportedError


class Slide(NamedTuple):
    """A window's path along one axis."""

    size: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    overhang: int = 0
    """What the last window needs beyond the padding, where the output size is rounded up."""

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def margins(self) -> tuple[int, int]:
        return self.before, self.after + self.overhang

    @property
    def outputs(self) -> int:
        return (self.size + sum(self.margins) - self.span) // self.stride + 1

    def padded_same(self, extra_first: bool = False) -> "Slide":
        outputs = math.ceil(self.size / self.stride)
        total = max((outputs - 1) * self.stride + self.span - self.size, 0)
        before = (total + extra_first) // 2
        return self._replace(before=before, after=total - before, overhang=0)

    def rounded_up(self) -> "Slide":
        """With one more window if values are left over, unless it would start in the padding."""
        start = self.outputs * self.stride
        overhang = start + self.span - (self.before + self.size + self.after)
        if overhang < self.stride and start < self.before + self.size:
            return self._replace(overhang=overhang)
        return self

    def under_tap(self, tap: int) -> range:
        """The padded positions that one tap reads."""
        first = tap * self.dilation
        return range(first, first + self.outputs * self.stride, self.stride)


def slides_over(
    x: Tensor,
    taps: Sequence[int],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str,
) -> list[Slide]:
    """One slide for each spatial axis of a channels-first tensor."""
    count = x.rank - 2
    strides, dilations = strides or [1] * count, dilations or [1] * count
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * count
    fits = len(taps) == len(strides) == len(dilations) == len(pads) / 2 == count > 0
    require(fits, f"its window {tuple(taps)}, strides or pads do not fit input {x.shape}")
    require(min(*taps, *strides, *dilations) > 0, "its window, strides or dilations are below 1")
    require(min(pads) >= 0, f"its pads {list(pads)} are negative")
    slides = list(map(Slide, x.shape[2:], taps, strides, dilations, pads[:count], pads[count:]))
    if auto_pad in ("NOTSET", "VALID"):
        return slides
    require(auto_pad in ("SAME_UPPER", "SAME_LOWER"), f"{auto_pad!r} is not a kind of padding")
    return [slide.padded_same(extra_first=auto_pad == "SAME_LOWER") for slide in slides]


def is_same_padding(slides: Sequence[Slide]) -> bool:
    """Whether there is padding, and Circle's SAME puts the same windows in the same places."""
    pairs = [(slide, slide.padded_same()) for slide in slides]
    is_padded = any(any(slide.margins) for slide in slides)
    return is_padded and all((a.before, a.outputs) == (b.before, b.outputs) for a, b in pairs)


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
