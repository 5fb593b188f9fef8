"""Rewrites of constants and elementwise arithmetic."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from circlet.compat.luci.matching import (
    finite_values,
    fits_float32,
    is_float,
    plain_producer,
    weight,
    with_constant,
)
from circlet.formats.circle.document import origin_of
from circlet.ir import FLOAT32, Array, Node, Tensor
from circlet.ir.storage import holds_reals, real_values
from circlet.ops.activation import activation_of
from circlet.passes.editor import Editor, same_type
from circlet.support.errors import ModelError

DENSE = 0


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
