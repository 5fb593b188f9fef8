"""Depthwise convolution with [height, width, channel] filters, and its two gradients."""

import itertools
import math
from typing import Any

import numpy as np

from circlet.ir import Array, Node, Shape, Tensor
from circlet.kernels import KernelCall, Operand, Operands
from circlet.ops.builder import Builder
from circlet.ops.dense import finish_layer
from circlet.ops.narrow_depthwise import with_narrow_filter
from circlet.ops.quantized import layer_weights
from circlet.ops.registry import Context, Epilogue, Fusion, Primitive, composite, primitive, require
from circlet.ops.traits import Traits
from circlet.ops.window import EachImage, OnImages, Window

ALL_FUSIONS: frozenset[Fusion] = frozenset({"bias", "addend", "clamp", "gate"})


def _plain_params(window: Window, out_shape: Shape, epilogue: Epilogue) -> dict[str, Any]:
    """Kernel parameters for a whole filter and a contiguous output."""
    height, width, channels = out_shape[-3:]
    return {
        "window": window.params(out_shape),
        "filter_row_stride": window.across.taps * channels,
        "filter_column_stride": channels,
        "out_image_stride": height * width * channels,
        "out_row_stride": width * channels,
        "out_column_stride": channels,
        "epilogue": epilogue.params(),
    }


def _flops(params: dict[str, Any]) -> int:
    factors = ("images", "out_height", "out_width", "channels", "taps_down", "taps_across")
    return 2 * math.prod(int(params["window"][name]) for name in factors)


def _call(kernel: str, params: dict[str, Any], operands: Operands, context: Context) -> KernelCall:
    window, params = params["window"], {**params, "streams": int(context.outgrows_cache)}
    isa = context.target.isa.suited_to(window["channels"])
    rows, vectors = (
        window["images"] * window["out_height"],
        math.ceil(window["channels"] / isa.lanes),
    )
    units = rows if kernel == "depthwise" else vectors
    return KernelCall(
        kernel, "circlet_depthwise", params, operands, units, _flops(params), isa=isa.name
    )


@primitive("depthwise")
class Depthwise(OnImages):
    """(images, filters), with `window`."""

    traits = Traits(linear="depthwise")

    def shape(self, node: Node) -> Shape:
        shape = node.operands[0].shape
        window: Window = node.attrs["window"]
        return window.output_shape(shape, shape[-1])

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        (x, filters), window = arrays, node.attrs["window"]
        views = window.views(window.padded(x))
        return np.asarray(sum(view * filters[ky, kx] for ky, kx, view in views))

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor:
        x, filters = node.operands
        if index == 0:
            return g.emit("depthwise_input_gradient", dy, filters, **node.attrs)
        return g.emit("depthwise_filter_gradient", x, dy, **node.attrs)

    def legalize(self, g: Builder, node: Node, context: Context) -> Tensor | None:
        return with_narrow_filter(g, node, context)

    def fusions(self, node: Node) -> frozenset[Fusion]:
        return ALL_FUSIONS

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        params = _plain_params(node.attrs["window"], node.output.shape, epilogue)
        x, filters = node.operands
        return [_call(node.op, params, {"a": x, "b": filters, **epilogue.operands()}, context)]


@primitive("depthwise_input_gradient")
class DepthwiseInputGradient(EachImage):
    """(the output's gradient, filters)."""

    def shape(self, node: Node) -> Shape:
        shape = node.operands[0].shape
        window: Window = node.attrs["window"]
        return window.input_shape(shape, shape[-1])

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        dy, filters = arrays
        window: Window = node.attrs["window"]
        padded = window.padded(np.zeros(node.output.shape, dy.dtype))
        for ky, kx, view in window.views(padded):
            view += dy * filters[ky, kx]
        return window.unpadded(padded)

    def legalize(self, g: Builder, node: Node, context: Context) -> Tensor | None:
        return with_narrow_filter(g, node, context)

    def fusions(self, node: Node) -> frozenset[Fusion]:
        return ALL_FUSIONS

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        (dy, filters), (down, across) = node.operands, node.attrs["window"]
        whole = _plain_params(node.attrs["window"], node.output.shape, epilogue)
        filter_row, row, pixel = whole["filter_row_stride"], whole["out_row_stride"], dy.shape[-1]
        calls = []
        for y, x in itertools.product(down.phases(), across.phases()):
            window = whole["window"] | {
                "in_height": down.outputs,
                "in_width": across.outputs,
                "out_height": y.positions,
                "out_width": x.positions,
                "taps_down": y.taps,
                "taps_across": x.taps,
                "stride_down": 1,
                "stride_across": 1,
                "dilation_down": y.spacing,
                "dilation_across": x.spacing,
                "top": -y.origin,
                "left": -x.origin,
            }
            params = whole | {
                "window": window,
                "filter_row_stride": y.tap_step * filter_row,
                "filter_column_stride": x.tap_step * pixel,
                "out_row_stride": down.stride * row,
                "out_column_stride": across.stride * pixel,
            }
            taps = Operand(filters, y.first_tap * filter_row + x.first_tap * pixel)
            outputs = epilogue.operands(y.start * row + x.start * pixel)
            calls.append(_call("depthwise", params, {"a": dy, "b": taps, **outputs}, context))
        return calls


@primitive("depthwise_filter_gradient")
class DepthwiseFilterGradient(Primitive):
    """(images, the output's gradient)."""

    def shape(self, node: Node) -> Shape:
        down, across = node.attrs["window"]
        return (down.taps, across.taps, node.operands[0].shape[-1])

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        (x, dy), window = arrays, node.attrs["window"]
        gradient = np.empty(node.output.shape, dy.dtype)
        for ky, kx, view in window.views(window.padded(x)):
            gradient[ky, kx] = (view * dy).sum(tuple(range(dy.ndim - 1)))
        return gradient

    def fusions(self, node: Node) -> frozenset[Fusion]:
        return frozenset({"accumulate"})

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        x, dy = node.operands
        params = _plain_params(node.attrs["window"], dy.shape, epilogue)
        return [_call(node.op, params, {"a": x, "b": dy, **epilogue.operands()}, context)]


@composite(
    "DEPTHWISE_CONV_2D",
    roles={1: "weight", 2: "bias"},
    linear="depthwise",
    channel_axis=3,
    works_along=(1, 2, 3),
    applies_activation=True,
    integer_form="layer",
)
def depthwise_conv_2d(
    g: Builder,
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    *,
    padding: str = "SAME",
    stride_h: int = 1,
    stride_w: int = 1,
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
    fused_activation_function: str = "NONE",
) -> Tensor:
    require(filters.rank == 4 and filters.shape[0] == 1, f"filters {filters.shape} are not 1HWC")
    _, *taps, outputs = filters.shape
    dilations = (dilation_h_factor, dilation_w_factor)
    window = Window.over(x.shape, taps, (stride_h, stride_w), padding, dilations)
    # Like LiteRT, take the multiplier from the shapes: files often leave the option at 0.
    fits = outputs and x.shape[3] and outputs % x.shape[3] == 0
    require(fits, f"filters {filters.shape} do not fit input {x.shape}")
    x, window = window.absorbing_pad(g, x)
    repeated = g.broadcast(g.reshape(x, (*x.shape, 1)), (*x.shape, outputs // x.shape[3]))
    x = g.reshape(repeated, (*x.shape[:3], outputs)) if outputs > x.shape[3] else x
    filters = g.reshape(layer_weights(g, filters), filters.shape[1:])
    y = g.emit("depthwise", x, filters, window=window)
    return finish_layer(g, y, bias, fused_activation_function)
