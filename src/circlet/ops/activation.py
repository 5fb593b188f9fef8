"""Activation functions, alone or fused into another operator, and the masks of their gradients."""

import math
from typing import Any

import numpy as np

from circlet.ir import FLOAT32, INT8, INT32, Array, Node, Shape, Tensor, is_integer
from circlet.kernels import KernelCall, Operands, pieces
from circlet.ops.builder import Builder
from circlet.ops.elementwise import GradientRule, define, times
from circlet.ops.registry import Context, Epilogue, Primitive, composite, primitive
from circlet.ops.traits import NONNEGATIVE, Traits
from circlet.ops.unary import erf
from circlet.support.errors import UnsupportedError

CLAMPS = {
    "RELU": (0.0, math.inf),
    "RELU6": (0.0, 6.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
    "RELU_0_TO_1": (0.0, 1.0),
}
FUSABLE_ACTIVATIONS = ("RELU", "RELU6", "RELU_N1_TO_1")
"""The clamps that files can hold as another operator's option."""
ACTIVATION = "fused_activation_function"

WORD_BITS = 32


def _pass_between(a: Array, gate: Array, alpha: float, beta: float) -> Array:
    return np.where((alpha < gate) & (gate < beta), a, 0)


def _clamp_gradient(g: Builder, node: Node, dy: Tensor) -> Tensor:
    # The output tells where the input was clamped, and the next layer keeps it anyway.
    return g.emit("pass_between", dy, node.output, **node.attrs)


def _from_output(slope: str) -> GradientRule:
    return lambda g, node, dy: g.emit(slope, dy, node.output)


def _elu_gradient(g: Builder, node: Node, dy: Tensor) -> Tensor:
    return g.mul(dy, g.clamp(g.affine(node.output, 1, 1), 0, 1))


def _normal_share(x: Array) -> Array:
    return np.asarray((1 + erf(x / math.sqrt(2))) / 2)


def _times_gelu_slope(dy: Array, x: Array) -> Array:
    return np.asarray(dy * (_normal_share(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)))


define(
    "pass_between",
    _pass_between,
    lambda g, node, dy: g.emit("pass_between", dy, node.operands[1], **node.attrs),
    None,
)
define("clamp", lambda x, alpha, beta: np.clip(x, alpha, beta), _clamp_gradient)
define("tanh", np.tanh, _from_output("tanh_gradient"))
define("tanh_gradient", lambda dy, y: dy * (1 - y * y))
define("logistic_gradient", lambda dy, y: dy * y * (1 - y))
define(
    "logistic",
    lambda x: np.exp(-np.logaddexp(0, -x)),
    _from_output("logistic_gradient"),
    traits=Traits(is_elementwise=True, squashes=True),
)
define("softplus", lambda x: np.logaddexp(0, x), times("logistic"))
define("elu", lambda x: np.where(x < 0, np.expm1(x), x), _elu_gradient)
define(
    "gelu",
    lambda x: x * _normal_share(x),
    lambda g, node, dy: g.emit("gelu_gradient", dy, node.operands[0]),
)
define("gelu_gradient", _times_gelu_slope)


def activation_of(node: Node) -> str:
    return str(node.attrs.get(ACTIVATION, "NONE"))


def activate(g: Builder, x: Tensor, function: str) -> Tensor:
    """Apply an operator's `fused_activation_function`."""
    if function == "NONE":
        return x
    if function == "TANH":
        return g.emit("tanh", x)
    if function not in CLAMPS:
        raise UnsupportedError(f"the fused activation {function} is not supported")
    low, high = CLAMPS[function]
    if not is_integer(x):
        return g.clamp(x, low, high)
    x = g.emit("maximum", x, g.constant(max(low, np.iinfo(x.dtype).min), x.dtype))
    return x if math.isinf(high) else g.emit("minimum", x, g.constant(high, x.dtype))


def _define_operator(name: str, **traits: Any) -> None:
    @composite(name, is_elementwise=True, **traits)
    def decompose(g: Builder, x: Tensor) -> Tensor:
        return activate(g, x, name) if name in CLAMPS else g.emit(name.lower(), x)


for _name, _bounds in CLAMPS.items():
    # TFLite Micro's RELU6 only clamps, and never rescales.
    _scaling = "same" if _name == "RELU6" else "own"
    _define_operator(_name, bounds=_bounds, scaling=_scaling, integer_form="rescale")
_define_operator(
    "TANH",
    bounds=(-1, 1),
    keeps_nonnegative=True,
    has_slope_at_zero=True,
    output_grid=(1 / 128, 0),
    integer_form="table",
)
_define_operator(
    "LOGISTIC", bounds=(0, 1), squashes=True, output_grid=(1 / 256, -128), integer_form="table"
)
_define_operator("SOFTPLUS", bounds=NONNEGATIVE)
_define_operator("ELU", scaling="own", integer_form="table")


@composite("PRELU", roles={1: "weight"}, is_elementwise=True, scaling="own")
def prelu(g: Builder, x: Tensor, slope: Tensor) -> Tensor:
    positive = g.clamp(x, 0)
    return g.add(positive, g.mul(g.sub(x, positive), slope))


@composite(
    "LEAKY_RELU", is_elementwise=True, keeps_nonnegative=True, scaling="own", integer_form="table"
)
def leaky_relu(g: Builder, x: Tensor, *, alpha: float = 0.0) -> Tensor:
    return prelu(g, x, g.scalar(alpha))


@composite(
    "HARD_SWISH", is_elementwise=True, keeps_nonnegative=True, scaling="own", integer_form="table"
)
def hard_swish(g: Builder, x: Tensor) -> Tensor:
    return g.mul(x, g.clamp(g.affine(x, 1 / 6, 0.5), 0, 1))


@composite("GELU", is_elementwise=True, scaling="own", integer_form="table")
def gelu(g: Builder, x: Tensor, *, approximate: bool = False) -> Tensor:
    if not approximate:
        return g.emit("gelu", x)
    # (1 + tanh u) / 2 is the logistic function of 2u.
    scale = 2 * math.sqrt(2 / math.pi)
    return g.mul(
        x, g.emit("logistic", g.mul(x, g.affine(g.emit("square", x), 0.044715 * scale, scale)))
    )


def _call(kernel: str, node: Node, operands: Operands) -> KernelCall:
    count = node.operands[0].size
    params = {"count": count, **node.attrs}
    return KernelCall(kernel, "circlet_mask", params, operands, pieces(count), count)


def bits_between(values: Array, low: float, high: float) -> Array:
    passes = ((low < values) & (values < high)).ravel()
    whole_words = np.pad(passes, (0, -values.size % WORD_BITS))
    return np.packbits(whole_words, bitorder="little").view(INT32)


@primitive("mask")
class Mask(Primitive):
    """A bit for each value, set if it lies strictly between `low` and `high`."""

    def shape(self, node: Node) -> Shape:
        return (math.ceil(node.operands[0].size / WORD_BITS),)

    def dtype(self, node: Node) -> np.dtype[Any]:
        return INT32

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return bits_between(arrays[0], node.attrs["low"], node.attrs["high"])

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        kernel = node.op
        if node.operands[0].dtype == INT8:
            kernel = "int8_bits" if context.target.isa.is_application_core else "int8_mask"
        return [_call(kernel, node, epilogue.plain_operands(node, "x"))]


@primitive("pass_masked")
class PassMasked(Primitive):
    """(values, mask): the values whose bit is set, and 0 for the others."""

    in_place = True

    def dtype(self, node: Node) -> np.dtype[Any]:
        return FLOAT32

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        values, words = arrays
        bits = np.unpackbits(words.view(np.uint8), count=values.size, bitorder="little")
        return np.where(bits.reshape(values.shape), values, 0)

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        return [_call(node.op, node, epilogue.plain_operands(node, "x", "bits"))]
