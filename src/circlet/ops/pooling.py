"""Max, average and L2 pooling."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from circlet.ir import FLOAT32, INT32, WORD_BYTES, Array, Node, Shape, Tensor, constant
from circlet.kernels import KernelCall, Operands
from circlet.ops.activation import activate
from circlet.ops.builder import Builder
from circlet.ops.registry import PRIMITIVES, Context, Epilogue, Primitive, composite, primitive
from circlet.ops.window import EachImage, OnImages, Window
from circlet.support import limits

MAX_CHOICES = 128
"""The taps that a signed byte can tell apart."""
SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)


def _maximum(window: Window, x: Array) -> Array:
    views = (view for _, _, view in window.views(window.padded(x, -math.inf)))
    return functools.reduce(np.maximum, views)


def _call(node: Node, operands: Operands, units: int) -> KernelCall:
    window: Window = node.attrs["window"]
    x = node.output if node.op == "max_pool_route" else node.operands[0]
    flops = (
        math.prod(window.output_shape(x.shape, x.shape[-1])) * window.down.taps * window.across.taps
    )
    return KernelCall(node.op, "circlet_window", window.params(x.shape), operands, units, flops)


@primitive("max_pool")
class MaxPool(OnImages):
    def shape(self, node: Node) -> Shape:
        shape = node.operands[0].shape
        window: Window = node.attrs["window"]
        return window.output_shape(shape, shape[-1])

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return _maximum(node.attrs["window"], arrays[0])

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor:
        return g.emit("max_pool_gradient", node.operands[0], dy, **node.attrs)

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        operands = epilogue.plain_operands(node, "x")
        return [_call(node, operands, units=math.prod(node.output.shape[:-2]))]


@primitive("max_pool_gradient")
class MaxPoolGradient(EachImage):
    """(images, the output's gradient). Of equal maxima, the first takes it all."""

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        x, unclaimed = arrays
        window: Window = node.attrs["window"]
        largest = _maximum(window, x)
        padded = window.padded(np.zeros_like(x))
        inputs = window.views(window.padded(x, math.nan))
        for (_, _, values), (_, _, view) in zip(inputs, window.views(padded), strict=True):
            view += np.where(values == largest, unclaimed, 0)
            unclaimed = np.where(values == largest, 0, unclaimed)
        return window.unpadded(padded)

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        operands = epilogue.plain_operands(node, "x", "dy")
        return [_call(node, operands, units=math.prod(node.output.shape[:-3]))]


@primitive("max_pool_choice")
class MaxPoolChoice(Primitive):
    """For each output of the pool, the first tap that holds it: a byte each, four to a word."""

    def shape(self, node: Node) -> Shape:
        return (math.ceil(math.prod(PRIMITIVES["max_pool"].shape(node)) / WORD_BYTES),)

    def dtype(self, node: Node) -> np.dtype[Any]:
        return INT32

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        window: Window = node.attrs["window"]
        views = [view for _, _, view in window.views(window.padded(arrays[0], -math.inf))]
        choices = np.argmax(views, 0).astype(np.int8).ravel()
        return np.pad(choices, (0, -choices.size % WORD_BYTES)).view(INT32)

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        operands = epilogue.plain_operands(node, "x")
        return [_call(node, operands, units=math.prod(PRIMITIVES["max_pool"].shape(node)[:-2]))]


@primitive("max_pool_route")
class MaxPoolRoute(Primitive):
    """(the output's gradient, the choices) to the input's gradient."""

    def shape(self, node: Node) -> Shape:
        shape, window = node.operands[0].shape, node.attrs["window"]
        return tuple(window.input_shape(shape, shape[-1]))

    def dtype(self, node: Node) -> np.dtype[Any]:
        return FLOAT32

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        dy, words = arrays
        window: Window = node.attrs["window"]
        choices = words.view(np.int8)[: dy.size].reshape(dy.shape)
        padded = window.padded(np.zeros(node.output.shape, dy.dtype))
        for tap, (_, _, view) in enumerate(window.views(padded)):
            view += np.where(choices == tap, dy, 0)
        return window.unpadded(padded)

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        operands = epilogue.plain_operands(node, "dy", "choices")
        return [_call(node, operands, units=math.prod(node.output.shape[:-3]))]


def max_pool(g: Builder, x: Tensor, window: Window) -> Tensor:
    x, window = window.absorbing_pad(g, x, -math.inf)
    return g.emit("max_pool", x, window=window)


def average_pool(g: Builder, x: Tensor, window: Window) -> Tensor:
    """The mean of the values under the window; padding does not count."""
    if all(slide.taps == slide.size == slide.padded_size for slide in window):
        return g.mean(x, [-3, -2])
    taps = (window.down.taps, window.across.taps)
    filters = g.full((*taps, x.shape[-1]), 1 / math.prod(taps))
    y = g.emit("depthwise", x, filters, window=window)
    if not any(map(any, window.margins)):
        return y
    limits.check_table(window.down.outputs, window.across.outputs)
    counts = np.outer(window.down.taps_inside(), window.across.taps_inside())[..., None]
    return g.mul(y, constant(math.prod(taps) / counts, FLOAT32, g.scope))


def l2_pool(g: Builder, x: Tensor, window: Window) -> Tensor:
    mean_square = average_pool(g, g.emit("square", x), window)
    # Windows of zeros are common after a ReLU, and the root's slope is infinite there.
    return g.emit("sqrt", g.clamp(mean_square, SMALLEST_NORMAL))


def _define_pool(
    name: str, pool: Callable[[Builder, Tensor, Window], Tensor], **traits: Any
) -> None:
    @composite(name, works_along=(1, 2, 3), **traits)
    def decompose(
        g: Builder,
        x: Tensor,
        *,
        padding: str = "SAME",
        stride_h: int = 1,
        stride_w: int = 1,
        filter_height: int = 1,
        filter_width: int = 1,
        fused_activation_function: str = "NONE",
    ) -> Tensor:
        window = Window.over(x.shape, (filter_height, filter_width), (stride_h, stride_w), padding)
        return activate(g, pool(g, x, window), fused_activation_function)


PLAIN_POOL = {
    "pools": True,
    "keeps_nonnegative": True,
    "applies_activation": True,
    "integer_form": "pool",
}

_define_pool("MAX_POOL_2D", max_pool, selects=True, **PLAIN_POOL)
_define_pool("AVERAGE_POOL_2D", average_pool, scaling="same", **PLAIN_POOL)
_define_pool("L2_POOL_2D", l2_pool)
