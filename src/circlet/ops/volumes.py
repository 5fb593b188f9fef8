"""Convolution in three dimensions, as a sum of 2-D convolutions over shifted planes."""

import functools

from circlet.ir import Tensor
from circlet.ops.builder import Builder
from circlet.ops.convolution import conv_2d
from circlet.ops.dense import finish_layer
from circlet.ops.quantized import layer_weights
from circlet.ops.registry import composite, require
from circlet.ops.window import Window


@composite("CONV_3D", roles={1: "weight", 2: "bias"}, is_linear=True)
def conv_3d(
    g: Builder,
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    *,
    padding: str = "SAME",
    stride_d: int = 1,
    stride_h: int = 1,
    stride_w: int = 1,
    dilation_d_factor: int = 1,
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
    fused_activation_function: str = "NONE",
) -> Tensor:
    require(x.rank == 5 and x.size, f"input {x.shape} is not a batch of NDHWC volumes")
    require(filters.rank == 5 and filters.size, f"filters {filters.shape} are not DHWIO")
    require(filters.shape[3] == x.shape[4], f"filters {filters.shape} do not fit input {x.shape}")
    volumes, planes, *image = x.shape
    column, taps = (1, planes, 1, 1), (filters.shape[0], 1)
    depth = Window.over(column, taps, (stride_d, 1), padding, (dilation_d_factor, 1)).down
    padded = g.pad(x, [(depth.before, depth.after), *[(0, 0)] * 3])
    stacked_ohwi = g.transpose(layer_weights(g, filters), (0, 4, 1, 2, 3))

    def convolve_planes(tap: int) -> Tensor:
        under = depth.under_tap(tap)
        images = g.slice(padded, 1, under.start, under.stop, under.step)
        return conv_2d(
            g,
            g.reshape(images, (volumes * depth.outputs, *image)),
            g.reshape(g.slice(stacked_ohwi, 0, tap, tap + 1), stacked_ohwi.shape[1:]),
            padding=padding,
            stride_h=stride_h,
            stride_w=stride_w,
            dilation_h_factor=dilation_h_factor,
            dilation_w_factor=dilation_w_factor,
        )

    y = functools.reduce(g.add, map(convolve_planes, range(depth.taps)))
    y = finish_layer(g, y, bias, fused_activation_function)
    return g.reshape(y, (volumes, depth.outputs, *y.shape[1:]))
