"""The geometry of a window that slides over NHWC images."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from circlet.ir import Array, Node, Shape, Tensor
from circlet.ops.builder import Builder
from circlet.ops.registry import Primitive, require
from circlet.ops.rows import Band, Rows, RowsRead, rows_of_first

MAX_OVERHANG = 4096
"""By how much a window may exceed its input."""


class Phase(NamedTuple):
    """The input positions start, start + stride, ..., whose gradients use the same taps.

    The j-th gets the sum over t < taps of dy[origin + j + t * spacing] times the filter's tap
    first_tap + t * tap_step: a convolution of dy at stride 1.
    """

    start: int
    positions: int
    taps: int
    origin: int = 0
    spacing: int = 1
    first_tap: int = 0
    tap_step: int = 0


class Slide(NamedTuple):
    """One axis of a window: output i, tap t reads input i * stride + t * dilation - before."""

    size: int
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def padded_size(self) -> int:
        return self.before + self.size + self.after

    @property
    def outputs(self) -> int:
        return (self.padded_size - self.reach) // self.stride + 1

    def with_outputs(self, count: int) -> "Slide":
        """Padded at the end, if need be, to have that many outputs."""
        needed = (count - 1) * self.stride + self.reach - self.before - self.size
        return self._replace(after=max(self.after, needed))

    def under_tap(self, tap: int) -> slice:
        """The positions of the padded input that one tap reads."""
        start = tap * self.dilation
        return slice(start, start + (self.outputs - 1) * self.stride + 1, self.stride)

    def taps_inside(self) -> Array:
        """For each output, how many taps read the input and not its padding."""
        starts = np.arange(self.outputs) * self.stride - self.before
        first = np.maximum(-(starts // self.dilation), 0)
        last = np.minimum((self.size - 1 - starts) // self.dilation, self.taps - 1)
        return np.asarray(np.maximum(last - first + 1, 0))

    def phases(self) -> list[Phase]:
        """Splits the input gradient so that no zeros are multiplied at strides above 1."""
        return [self._phase(start) for start in range(min(self.stride, self.size))]

    def _phase(self, start: int) -> Phase:
        count = math.ceil((self.size - start) / self.stride)
        distances = {tap: start + self.before - tap * self.dilation for tap in range(self.taps)}
        taps = [tap for tap, distance in distances.items() if distance % self.stride == 0]
        if not taps:
            return Phase(start, count, taps=0)
        shared = math.gcd(self.stride, self.dilation)
        return Phase(
            start,
            count,
            len(taps),
            origin=distances[taps[-1]] // self.stride,
            spacing=self.dilation // shared,
            first_tap=taps[-1],
            tap_step=-self.stride // shared,
        )


def _slide(size: int, taps: int, stride: int, dilation: int, padding: str) -> Slide:
    require(min(taps, stride, dilation) >= 1, "its window, stride and dilation must be positive")
    require(padding in ("SAME", "VALID"), f"its padding {padding} is unknown")
    # A stride far past the end gives one output either way, and could overflow a kernel's int32.
    slide = Slide(size, taps, min(stride, size + MAX_OVERHANG), dilation)
    require(slide.reach <= size + MAX_OVERHANG, f"its window of {slide.reach} is far too large")
    if padding == "SAME":
        total = max((math.ceil(size / slide.stride) - 1) * slide.stride + slide.reach - size, 0)
        slide = slide._replace(before=total // 2, after=total - total // 2)
    require(slide.outputs >= 1, f"a window of {slide.reach} does not fit an input of {size}")
    return slide


class Window(NamedTuple):
    down: Slide
    across: Slide

    @classmethod
    def over(
        cls,
        shape: Shape,
        taps: Sequence[int],
        strides: Sequence[int],
        padding: str,
        dilations: Sequence[int] = (1, 1),
    ) -> "Window":
        require(len(shape) == 4, f"input {shape} is not a batch of NHWC images")
        return cls(*map(_slide, shape[1:3], taps, strides, dilations, [padding] * 2))

    @property
    def is_pointwise(self) -> bool:
        """Whether each output pixel reads the input pixel in its own place, and no other."""
        return all(s.taps == 1 and s.outputs == s.size and s.before == s.after == 0 for s in self)

    def absorbing_pad(self, g: Builder, x: Tensor, value: float = 0.0) -> tuple[Tensor, "Window"]:
        """If `x` is an image padded with `value`: that image, and the window with that padding."""
        pad = g.producer(x)
        if pad is None or pad.op != "pad" or pad.attrs["value"] != value:
            return x, self
        *leading, down, across, channels = [(0, 0)] * 3 + list(pad.attrs["amounts"])
        slides = [
            s._replace(
                size=s.size - before - after, before=s.before + before, after=s.after + after
            )
            for s, (before, after) in zip(self, (down, across), strict=True)
        ]
        # Every window must still touch the image.
        touches = all(s.size > 0 and max(s.before, s.after) < s.reach for s in slides)
        if any(map(any, (*leading, channels))) or not touches:
            return x, self
        return pad.operands[0], Window(*slides)

    @property
    def margins(self) -> list[tuple[int, int]]:
        """The padding of an image's three axes."""
        return [(slide.before, slide.after) for slide in self] + [(0, 0)]

    def output_shape(self, shape: Shape, channels: int) -> Shape:
        return (*shape[:-3], self.down.outputs, self.across.outputs, channels)

    def input_shape(self, shape: Shape, channels: int) -> Shape:
        return (*shape[:-3], self.down.size, self.across.size, channels)

    def padded(self, images: Array, value: float = 0.0) -> Array:
        return np.pad(images, [(0, 0)] * (images.ndim - 3) + self.margins, constant_values=value)

    def unpadded(self, images: Array) -> Array:
        rows, columns = (slice(slide.before, slide.before + slide.size) for slide in self)
        return images[..., rows, columns, :]

    def views(self, padded: Array) -> Iterator[tuple[int, int, Array]]:
        """For each tap (y, x), a view of what it reads, shaped like the output."""
        for y, x in itertools.product(range(self.down.taps), range(self.across.taps)):
            yield y, x, padded[..., self.down.under_tap(y), self.across.under_tap(x), :]

    def params(self, shape: Shape) -> dict[str, Any]:
        """The circlet_window for images that lead and end like `shape`."""
        down, across = self
        return {
            "images": math.prod(shape[:-3]),
            "channels": shape[-1],
            "in_height": down.size,
            "in_width": across.size,
            "out_height": down.outputs,
            "out_width": across.outputs,
            "taps_down": down.taps,
            "taps_across": across.taps,
            "stride_down": down.stride,
            "stride_across": across.stride,
            "dilation_down": down.dilation,
            "dilation_across": across.dilation,
            "top": down.before,
            "left": across.before,
        }


class EachImage(Primitive):
    """A primitive that treats each image of its first input alone."""

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return not any(varies[1:]) and math.prod(node.output.shape[:-3]) % samples == 0


class OnImages(EachImage):
    """Each pixel of its output comes from those of the first input under its `window`."""

    pads_a_copy: ClassVar[bool] = False
    """Its kernel knows no edges, so it reads a padded copy of the images."""

    def rows_read(self, node: Node, axis: int) -> RowsRead | None:
        if axis not in (-3, -2):
            return None
        slide: Slide = node.attrs["window"][axis + 3]
        if max(slide.before, slide.after) >= slide.reach:
            return None  # a band might read nothing but padding
        return rows_of_first(node, Rows(axis, slide.stride, slide.reach, slide.before))

    def band_attrs(self, node: Node, band: Band) -> Mapping[str, Any]:
        slides, size = list(node.attrs["window"]), band.input_shape[band.axis]
        whole = slides[band.axis + 3]
        slides[band.axis + 3] = whole._replace(size=size, before=band.before, after=band.after)
        return {**node.attrs, "window": Window(*slides)}
