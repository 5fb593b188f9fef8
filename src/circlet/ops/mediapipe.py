"""MediaPipe's custom operators, which its segmenters use."""

import itertools
import math

import numpy as np

from circlet.ir import FLOAT32, INT32, Tensor
from circlet.ops.activation import activate
from circlet.ops.builder import Builder
from circlet.ops.convolution import transpose_conv
from circlet.ops.registry import composite, require
from circlet.ops.window import Window
from circlet.support import limits
from circlet.support.errors import UnsupportedError

TRANSPOSE_CONV_BIAS = "CUSTOM:Convolution2DTransposeBias"
MAX_POOL_ARGMAX = "CUSTOM:MaxPoolingWithArgmax2D"
MAX_UNPOOL = "CUSTOM:MaxUnpooling2D"

INDEX_MARGIN = 0.1
"""MediaPipe's indices are floats, this much above their whole numbers."""


def upsampled_size(size: int, taps: int, stride: int, padding: str) -> int:
    """The usual size of a transposed convolution's output. A stride leaves room for others."""
    return size * stride if padding == "SAME" else (size - 1) * stride + taps


@composite(
    TRANSPOSE_CONV_BIAS,
    roles={1: "weight", 2: "bias"},
    linear="convolution",
    channel_axis=0,
    works_along=(1, 2, 3),
    stays_float="MediaPipe has it only in float32",
)
def transpose_conv_bias(
    g: Builder,
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    *,
    padding: str = "SAME",
    stride_h: int = 1,
    stride_w: int = 1,
    extra_h: int = 0,
    extra_w: int = 0,
) -> Tensor:
    """Its output has the size that the file declares, as in LiteRT."""
    require(x.rank == filters.rank == 4, f"filters {filters.shape} do not fit {x.shape}")
    height = upsampled_size(x.shape[1], filters.shape[1], stride_h, padding) + extra_h
    width = upsampled_size(x.shape[2], filters.shape[2], stride_w, padding) + extra_w
    shape = (x.shape[0], height, width, filters.shape[0])
    window = Window.over(shape, filters.shape[1:3], (stride_h, stride_w), padding)
    fits = window.output_shape(shape, x.shape[3]) == x.shape
    require(fits, f"its output {shape} does not fit its input {x.shape} and its strides")
    sizes = g.constant(shape, INT32)
    return transpose_conv(
        g, sizes, filters, x, bias, padding=padding, stride_h=stride_h, stride_w=stride_w
    )


@composite(MAX_POOL_ARGMAX, works_along=(1, 2, 3))
def max_pool_argmax(
    g: Builder,
    x: Tensor,
    *,
    padding: str = "SAME",
    stride_h: int = 1,
    stride_w: int = 1,
    filter_height: int = 1,
    filter_width: int = 1,
    fused_activation_function: str = "NONE",
) -> tuple[Tensor, Tensor]:
    """Also gives the place of each window's first maximum, counted row by row."""
    window = Window.over(x.shape, (filter_height, filter_width), (stride_h, stride_w), padding)
    limits.check_pieces(filter_height * filter_width, "taps")
    largest = g.emit("max_pool", x, window=window)
    padded = g.pad(x, window.margins, -math.inf)
    # The place is the number of taps before the first that holds the maximum.
    place, is_before = g.full(largest.shape, INDEX_MARGIN), g.scalar(1)
    for row, column in itertools.product(range(filter_height), range(filter_width)):
        rows = range(padded.shape[1])[window.down.under_tap(row)]
        columns = range(padded.shape[2])[window.across.under_tap(column)]
        values = g.slices(padded, [rows, columns, range(x.shape[3])])
        is_before = g.mul(is_before, g.cast(g.emit("LESS", values, largest), FLOAT32))
        place = g.add(place, is_before)
    return activate(g, largest, fused_activation_function), place


@composite(MAX_UNPOOL, works_along=(1, 2, 3))
def max_unpool(
    g: Builder,
    x: Tensor,
    places: Tensor,
    *,
    stride_h: int = 1,
    stride_w: int = 1,
    filter_height: int = 1,
    filter_width: int = 1,
) -> Tensor:
    """Its strides must equal its window."""
    if places.dtype != FLOAT32:
        # TensorFlow has an operator of the same name, whose integers count through the image.
        raise UnsupportedError("its indices are not those of MaxPoolingWithArgmax2D")
    if (stride_h, stride_w) != (filter_height, filter_width):
        raise UnsupportedError("its strides differ from its window")
    require(x.rank == 4 and places.shape == x.shape, f"indices {places.shape} do not fit {x.shape}")
    require(min(filter_height, filter_width) >= 1, "its window must be positive")
    limits.check_table(filter_height, filter_width)
    images, height, width, channels = x.shape
    spread = (images * height, 1, width, 1, channels)
    taps = np.arange(filter_height * filter_width).reshape(filter_height, 1, filter_width, 1)
    is_chosen = g.emit("EQUAL", g.reshape(g.emit("floor", places), spread), g.constant(taps))
    y = g.emit("SELECT_V2", is_chosen, g.reshape(x, spread), g.scalar(0))
    return g.reshape(y, (images, height * filter_height, width * filter_width, channels))
