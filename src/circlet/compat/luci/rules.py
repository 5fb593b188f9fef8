"""Rewrites of constants and arithmetic, and those that end in a convolution or a dense layer."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from circlet.formats.circle.document import origin_of
from circlet.ir import FLOAT32, Array, Node, Tensor
from circlet.ir.storage import holds_reals, real_values
from circlet.ops.activation import FUSABLE_ACTIVATIONS, activation_of
from circlet.passes.editor import Editor, Rule, same_type
from circlet.passes.patterns import ERFS
from circlet.support.errors import ModelError

DENSE = 0

FC = "FULLY_CONNECTED"
ROUNDING = 1e-6
"""How far, relatively, a weight may be from the value that a converter meant."""


def when(condition: Callable[[Editor, Node], object], rule: Rule) -> Rule:
    def restricted(e: Editor, node: Node) -> Tensor | Sequence[Tensor] | None:
        return rule(e, node) if condition(e, node) else None

    return restricted


def after(op: str, rule: Rule) -> Rule:
    """The rule, for nodes that read the result of an `op`."""
    return when(lambda e, node: any(e.producer(tensor, op) for tensor in node.operands), rule)


def is_float(node: Node, operands: int) -> bool:
    """Whether it computes one float32 tensor from that many."""
    tensors = (*node.operands, *node.outputs)
    has_form = len(node.operands) == operands and len(node.outputs) == 1
    return has_form and all(tensor.dtype == FLOAT32 for tensor in tensors)


def plain_producer(e: Editor, tensor: Tensor | None, op: str) -> Node | None:
    """Its producer, if that is an `op` with no activation and no other reader."""
    node = e.private_producer(tensor, op)
    return node if node and activation_of(node) == "NONE" else None


def finite_values(e: Editor, tensor: Tensor | None) -> Array | None:
    """A float constant in float64. An infinity is a mask, and must stay where it is."""
    values = e.value(tensor)
    if values is None or values.dtype != FLOAT32 or not np.isfinite(values).all():
        return None
    return values.astype(np.float64)


def with_constant(e: Editor, node: Node | None) -> Iterator[tuple[Tensor, Array]]:
    """The ways to read a commutative node as data and a constant that does not enlarge it."""
    if node and is_float(node, 2):
        for x, other in (node.operands, node.operands[::-1]):
            values = finite_values(e, other)
            keeps_shape = x.shape == node.output.shape
            if values is not None and keeps_shape and (values.size == 1 or e.sizes.are_known(x)):
                yield x, values


def fits_float32(values: Array) -> bool:
    return bool((np.abs(values) <= np.finfo(FLOAT32).max).all())


def weight(e: Editor, values: ArrayLike, name: str) -> Tensor:
    tensor = e.constant(values, FLOAT32)
    tensor.name = name
    return tensor


def dense_values(tensor: Tensor, dtype: np.dtype[Any]) -> Array:
    try:
        return _densify(tensor, origin_of(tensor).record.sparsity, dtype)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise ModelError(f"the sparse tensor {tensor.name!r} is damaged") from None


def _walk(levels: list[Any], limit: int) -> list[Array]:
    """For each level of the storage tree, every stored value's index there."""
    positions = np.zeros(1, np.int64)
    indices: list[Array] = []
    for level in levels:
        if level.format == DENSE:
            starts, counts = positions * level.denseSize, np.full_like(positions, level.denseSize)
        else:
            segments = np.asarray(level.arraySegments.values, np.int64)
            starts, counts = segments[positions], np.diff(segments)[positions]
        if counts.sum() > limit:
            raise ValueError("more entries than the dense tensor has")
        parents = np.repeat(np.arange(len(positions)), counts)
        within = np.arange(len(parents)) - (np.cumsum(counts) - counts)[parents]
        positions = starts[parents] + within
        if level.format != DENSE:
            within = np.asarray(level.arrayIndices.values, np.int64)[positions]
        indices = [*(earlier[parents] for earlier in indices), within]
    return indices


def _densify(tensor: Tensor, sparsity: Any, dtype: np.dtype[Any]) -> Array:
    """Axes beyond the tensor's rank run within blocks, along the axes that the block map names."""
    assert tensor.data is not None
    order, levels = list(sparsity.traversalOrder), sparsity.dimMetadata
    by_axis = dict(zip(order, _walk(levels, tensor.size), strict=True))
    coordinates = [by_axis[axis] for axis in range(tensor.rank)]
    block_map = () if sparsity.blockMap is None else sparsity.blockMap
    for block_axis, axis in enumerate(block_map, tensor.rank):
        block_size = levels[order.index(block_axis)].denseSize
        coordinates[axis] = coordinates[axis] * block_size + by_axis[block_axis]
    dense = np.zeros(tensor.shape, dtype)
    positions = np.ravel_multi_index(coordinates, tensor.shape)
    dense.reshape(-1)[positions] = tensor.data.view(dtype).reshape(positions.shape)
    return dense


def fold(e: Editor, node: Node) -> Sequence[Tensor] | None:
    """Unlike the general pass, a flag folds even where the file grows."""
    return e.folded(node)


def _widened(e: Editor, tensor: Tensor) -> Tensor | None:
    if tensor.data is None or not holds_reals(tensor):
        return None
    return weight(e, real_values(tensor), tensor.name)


def fold_dequantize(e: Editor, node: Node) -> Tensor | None:
    if len(node.operands) != 1 or [tensor.dtype for tensor in node.outputs] != [FLOAT32]:
        return None
    x = node.operands[0]
    lookup = e.private_producer(x, "GATHER")
    if lookup is None or not same_type(lookup.operands[0], x):
        return _widened(e, x)
    table = _widened(e, lookup.operands[0])
    return table and e.redo(lookup, [table, *lookup.inputs[1:]], [e.like(node.output)])[0]


def _scalar_ratio(e: Editor, above: float, below: float) -> Tensor | None:
    ratio = np.asarray(above / below if below else np.inf)
    is_normal = ratio == 0 or abs(ratio) >= np.finfo(FLOAT32).tiny
    return e.constant(ratio, FLOAT32) if is_normal and fits_float32(ratio) else None


def merge_scale_into_division(e: Editor, node: Node) -> Tensor | None:
    """b / (x * a) is (b / a) / x, and (x * a) / b is x * (a / b)."""
    if not is_float(node, 2):
        return None
    for position, scaled in enumerate(node.operands):
        b = finite_values(e, node.operands[1 - position])
        if b is None or b.size != 1 or scaled.shape != node.output.shape:
            continue
        for x, a in with_constant(e, plain_producer(e, scaled, "MUL")):
            if a.size != 1:
                continue
            if position == 1 and (ratio := _scalar_ratio(e, b.item(), a.item())):
                return e.redo(node, [ratio, x])[0]
            if position == 0 and (ratio := _scalar_ratio(e, a.item(), b.item())):
                return _binary(e, "MUL", x, ratio, node)
    return None


def _binary(e: Editor, op: str, a: Tensor, b: Tensor, old: Node) -> Tensor:
    """Another operator in the place of `old`, with its activation."""
    return e.op(op, a, b, out=e.like(old.output), fused_activation_function=activation_of(old))


def add_negated(e: Editor, node: Node) -> Tensor | None:
    if not is_float(node, 2) or (values := e.value(node.operands[1])) is None:
        return None
    return _binary(e, "ADD", node.operands[0], weight(e, -values, node.operands[1].name), node)


def expand_broadcast_constant(e: Editor, node: Node) -> Tensor | None:
    if not is_float(node, 2) or not e.sizes.are_fixed(node.output):
        return None
    inputs, shape = node.operands, node.output.shape
    for position, tensor in enumerate(node.operands):
        values = e.value(tensor)
        if values is not None and values.shape != shape and e.varies(node.output):
            inputs[position] = weight(e, np.broadcast_to(values, shape), tensor.name)
            return e.redo(node, inputs)[0]
    return None


def decompose_hard_swish(e: Editor, node: Node) -> Tensor | None:
    if not is_float(node, 1):
        return None
    x, out = node.operands[0], node.output
    shifted = e.op("ADD", x, e.constant(3, FLOAT32), out=e.like(out))
    gated = e.op("MUL", x, e.op("RELU6", shifted, out=e.like(out)), out=e.like(out))
    return e.op("MUL", gated, e.constant(1 / 6, FLOAT32), out=e.like(out))


def decompose_softmax(e: Editor, node: Node) -> Tensor | None:
    beta = node.attrs.get("beta", 1.0)
    if not is_float(node, 1) or not node.output.rank or beta < 0:
        return None
    x, out = node.operands[0], node.output

    def along_rows(op: str, values: Tensor) -> Tensor:
        column = e.like(out, (*out.shape[:-1], 1))
        column.unknown_axes = tuple(axis for axis in out.unknown_axes if axis < out.rank - 1)
        return e.op(op, values, e.constant([out.rank - 1]), out=column, keep_dims=True)

    shifted = e.op("SUB", x, along_rows("REDUCE_MAX", x), out=e.like(out))
    if beta != 1:
        shifted = e.op("MUL", shifted, e.constant(beta, FLOAT32), out=e.like(out))
    powers = e.op("EXP", shifted, out=e.like(out))
    return e.op("DIV", powers, along_rows("SUM", powers), out=e.like(out))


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
