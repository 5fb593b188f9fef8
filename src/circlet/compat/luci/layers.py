"""Rewrites that end in a convolution or a fully connected layer."""

import math
from typing import NamedTuple

import numpy as np

from circlet.compat.luci.matching import (
    finite_values,
    fits_float32,
    is_float,
    plain_producer,
    weight,
    with_constant,
)
from circlet.ir import FLOAT32, Array, Node, Tensor
from circlet.ops.activation import FUSABLE_ACTIVATIONS, activation_of
from circlet.passes.editor import Editor
from circlet.passes.patterns import ERFS

FC = "FULLY_CONNECTED"
ROUNDING = 1e-6
"""How far, relatively, a weight may be from the value that a converter meant."""


def _geometry(padding: str, size: int, taps: int, stride: int) -> tuple[int, int]:
    """For a transposed convolution's output size: the input's size, and the rows cut off first."""
    inputs = (size + stride - (1 if padding == "SAME" else taps)) // stride
    return inputs, max((inputs - 1) * stride + taps - size, 0) // 2


def _padding_for(layer: Node, begin: list[int], out: Tensor) -> str | None:
    """The padding with which the layer gives just the slice, from the input that it has."""
    filters, x = layer.operands[1:3]
    strides = {1: layer.attrs.get("stride_h", 1), 2: layer.attrs.get("stride_w", 1)}

    def fits(padding: str, axis: int) -> bool:
        window = (filters.shape[axis], strides[axis])
        _, cut = _geometry(layer.attrs.get("padding", "SAME"), layer.output.shape[axis], *window)
        return _geometry(padding, out.shape[axis], *window) == (x.shape[axis], cut + begin[axis])

    return next((p for p in ("VALID", "SAME") if fits(p, 1) and fits(p, 2)), None)


def slice_transposed_convolution(e: Editor, node: Node) -> Tensor | None:
    if len(node.operands) != 3 or len(node.outputs) != 1:
        return None
    layer, out = e.private_producer(node.operands[0], "TRANSPOSE_CONV"), node.output
    if layer is None or len(layer.operands) < 3 or not e.sizes.are_known(layer.output, out):
        return None
    begin, old_shape = e.integers(node.operands[1]), e.integers(layer.operands[0])
    if not begin or not old_shape or out.rank != 4 or out.dtype != FLOAT32:
        return None
    if out.shape[0] != layer.output.shape[0] or not (padding := _padding_for(layer, begin, out)):
        return None
    inputs = [e.constant([old_shape[0], *out.shape[1:]]), *layer.operands[1:]]
    if out.shape[3] != layer.output.shape[3]:
        for position in range(1, len(inputs), 2):  # the filters, and the bias if there is one
            if (values := e.value(inputs[position])) is None:
                return None
            kept = values[begin[3] : begin[3] + out.shape[3]]
            inputs[position] = weight(e, kept, inputs[position].name)
    return e.redo(layer, inputs, [e.like(out)], padding=padding)[0]


def _is_per_channel(values: Array, x: Tensor) -> bool:
    return x.rank == 4 and values.shape[-1:] == (values.size,) == x.shape[-1:]


def scale_and_shift_as_depthwise(e: Editor, node: Node) -> Tensor | None:
    for scaled, shift in with_constant(e, node):
        for x, scale in with_constant(e, plain_producer(e, scaled, "MUL")):
            if _is_per_channel(scale, x) and _is_per_channel(shift, x):
                filters = weight(e, np.reshape(scale, (1, 1, 1, -1)), f"{node.output.name}/filter")
                bias = weight(e, shift.ravel(), f"{node.output.name}/bias")
                attrs = {"depth_multiplier": 1, "fused_activation_function": activation_of(node)}
                return e.op("DEPTHWISE_CONV_2D", x, filters, bias, out=e.like(node.output), **attrs)
    return None


class _Dense(NamedTuple):
    """A float layer with constant weights. A missing bias counts as zeros."""

    node: Node
    weights: Array
    bias: Array

    @property
    def x(self) -> Tensor:
        return self.node.operands[0]


def _bias_of(node: Node) -> Tensor | None:
    return next((tensor for tensor in node.operands[2:] if tensor.size), None)


def _dense(e: Editor, node: Node | None) -> _Dense | None:
    if node is None or not (is_float(node, 2) or is_float(node, 3)):
        return None
    weights = finite_values(e, node.inputs[1])
    if weights is None or weights.ndim != 2 or node.attrs.get("weights_format"):
        return None
    bias = finite_values(e, _bias_of(node)) if _bias_of(node) else np.zeros(len(weights))
    if bias is None or bias.size != len(weights):
        return None
    return _Dense(node, weights, bias.ravel())


def _rebuilt(
    e: Editor, layer: _Dense, x: Tensor, weights: Array, bias: Array, activation: str | None = None
) -> Tensor | None:
    """The layer on `x` with these values. Constants that do not change stay shared."""
    if not fits_float32(weights) or not fits_float32(bias):
        return None
    node, old_bias = layer.node, _bias_of(layer.node)
    inputs = [x, node.operands[1], old_bias]
    if weights is not layer.weights:
        inputs[1] = weight(e, weights, node.operands[1].name)
    if not np.array_equal(bias, layer.bias):
        inputs[2] = weight(e, bias, old_bias.name if old_bias else f"{node.output.name}/bias")
    return e.redo(node, inputs, fused_activation_function=activation or activation_of(node))[0]


def _feature_step(e: Editor, layer: _Dense, op: str) -> tuple[Tensor, Array] | None:
    """The data and the per-feature constant of an `op` right before the layer."""
    features = layer.weights.shape[1]
    for x, values in with_constant(e, plain_producer(e, layer.x, op)):
        if values.size == 1 or values.shape[-1:] == (values.size,) == (features,):
            return x, np.broadcast_to(values.ravel(), features)
    return None


def absorb_shift_before(e: Editor, node: Node) -> Tensor | None:
    layer = _dense(e, node)
    if layer is None or (step := _feature_step(e, layer, "ADD")) is None:
        return None
    x, shift = step
    return _rebuilt(e, layer, x, layer.weights, layer.bias + layer.weights @ shift)


def absorb_scale_before(e: Editor, node: Node) -> Tensor | None:
    layer = _dense(e, node)
    if layer is None or (step := _feature_step(e, layer, "MUL")) is None:
        return None
    x, scale = step
    return _rebuilt(e, layer, x, layer.weights * scale, layer.bias)


def _are_parallel(first: _Dense, second: _Dense) -> bool:
    same_shapes = first.weights.shape == second.weights.shape
    return (
        first.x is second.x and same_shapes and first.node.output.shape == second.node.output.shape
    )


def merge_summed_layers(e: Editor, node: Node) -> Tensor | None:
    if not is_float(node, 2):
        return None
    first, second = (_dense(e, plain_producer(e, tensor, FC)) for tensor in node.operands)
    if first is None or second is None or not _are_parallel(first, second):
        return None
    weights, bias = first.weights + second.weights, first.bias + second.bias
    return _rebuilt(e, first, first.x, weights, bias, activation_of(node))


def _erf_argument(e: Editor, gate: Tensor) -> Tensor | None:
    """The z of 1 + erf(z)."""
    for x, values in with_constant(e, plain_producer(e, gate, "ADD")):
        if (values == 1).all() and (erf := e.private_producer(x, *ERFS)):
            return erf.operands[0]
    return None


def _is_scaled_for_erf(front: _Dense, twin: _Dense) -> bool:
    pairs = ((front.weights, twin.weights), (front.bias, twin.bias))
    return all(np.allclose(b * math.sqrt(2), a, rtol=ROUNDING, atol=0) for a, b in pairs)


def recover_gelu(e: Editor, node: Node) -> Tensor | None:
    """A converter may have folded GELU's two constants into the layers around it."""
    back = _dense(e, node)
    product = plain_producer(e, back.x, "MUL") if back else None
    if back is None or product is None or not is_float(product, 2):
        return None
    for hidden, gate in (product.operands, product.operands[::-1]):
        front = _dense(e, plain_producer(e, hidden, FC))
        twin = _dense(e, plain_producer(e, _erf_argument(e, gate), FC))
        if front and twin and _are_parallel(front, twin) and _is_scaled_for_erf(front, twin):
            activated = e.op("GELU", hidden, out=e.like(hidden))
            return _rebuilt(e, back, activated, 2 * back.weights, back.bias)
    return None


def as_batch_matmul(e: Editor, node: Node) -> Tensor | None:
    """For a layer whose weights depend on the data."""
    if not (is_float(node, 2) or is_float(node, 3)) or not e.varies(node.operands[1]):
        return None
    (x, weights), bias, out = node.operands[:2], _bias_of(node), node.output
    activation = activation_of(node)
    if weights.rank != 2 or not weights.size or activation not in ("NONE", *FUSABLE_ACTIVATIONS):
        return None
    if x.rank != out.rank or x.shape[:-1] != out.shape[:-1] or x.rank < 2:
        rows = (x.size // weights.shape[1], weights.shape[1])
        is_known = e.sizes.are_known(x, weights) and e.sizes.can_reshape_to(rows)
        if not is_known or not e.sizes.can_reshape_to(out.shape):
            return None
        x = e.reshape(x, rows)
    product = e.like(out, (*x.shape[:-1], weights.shape[0]))
    y = e.reshape(e.op("BATCH_MATMUL", x, weights, out=product, adjoint_rhs=True), out.shape)
    if bias and bias.dtype == FLOAT32:
        vector = e.reshape(bias, (bias.size,))
        return e.op("ADD", y, vector, out=e.like(out), fused_activation_function=activation)
    return y if activation == "NONE" else e.op(activation, y, out=e.like(out))
