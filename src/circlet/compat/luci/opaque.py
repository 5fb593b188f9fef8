"""Replacing operators that Circlet cannot run.

The Editor never removes such a node, since it might have side effects; so these rewrites work on
the graph itself. A resolver adds nodes to a Tracer and returns what stands for the node's outputs.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from circlet.compat.luci.rules import dense_values
from circlet.formats.circle.schema import SPARSE
from circlet.ir import FLOAT32, INT32, Graph, Node, Tensor, constant
from circlet.ir.graph import Names
from circlet.ops.tracing import Tracer

Resolver = Callable[[Tracer, Graph, Node], Sequence[Tensor] | None]

BROADCASTS = ("CUSTOM:BroadcastTo", "BROADCAST_TO")


class _Slide(NamedTuple):
    taps: int
    stride: int
    outputs: int
    pads: tuple[int, int]

    def end(self, tap: int) -> int:
        return tap + (self.outputs - 1) * self.stride + 1

    def starts(self) -> list[int]:
        """Where each window begins, in the input without its padding."""
        return [index * self.stride - self.pads[0] for index in range(self.outputs)]


def _slide(size: int, taps: int, stride: int, padding: str) -> _Slide:
    outputs = (size + stride - (1 if padding == "SAME" else taps)) // stride
    missing = max((outputs - 1) * stride + taps - size, 0)
    return _Slide(taps, stride, outputs, (missing // 2, missing - missing // 2))


def _is_spatial(sizes: object) -> bool:
    if not isinstance(sizes, list) or len(sizes) != 4:
        return False
    return all(isinstance(n, int) and n > 0 for n in sizes) and sizes[0] == sizes[3] == 1


def max_pool_with_argmax(t: Tracer, graph: Graph, node: Node) -> Sequence[Tensor] | None:
    """The index of a maximum is (row * width + column) * channels + channel."""
    taps, strides, padding = (node.attrs.get(key, ()) for key in ("ksize", "strides", "padding"))
    if len(node.operands) != 1 or len(node.outputs) != 2 or padding not in ("SAME", "VALID"):
        return None
    x = node.operands[0]
    if x.rank != 4 or x.dtype != FLOAT32 or x.unknown_axes or x.size >= 2**31:
        return None
    if not _is_spatial(taps) or not _is_spatial(strides):
        return None
    down, across = (_slide(x.shape[axis], taps[axis], strides[axis], padding) for axis in (1, 2))
    window = {"filter_height": down.taps, "filter_width": across.taps, "padding": padding}
    pooled = t.op("MAX_POOL_2D", x, stride_h=down.stride, stride_w=across.stride, **window)

    indices = _indices(t, x, down, across, bool(node.attrs.get("include_batch_in_index")))
    if node.outputs[1].dtype != INT32:
        indices = t.op("CAST", indices, out_data_type=node.outputs[1].dtype)
    return [pooled, indices]


def _indices(t: Tracer, x: Tensor, down: _Slide, across: _Slide, counts_batch: bool) -> Tensor:
    batch, height, width, channels = x.shape
    if any((*down.pads, *across.pads)):
        pads = t.constant([(0, 0), down.pads, across.pads, (0, 0)], INT32)
        x = t.op("PADV2", x, pads, t.constant(np.finfo(FLOAT32).min, FLOAT32))
    taps = list(itertools.product(range(down.taps), range(across.taps)))
    steps = t.constant([1, down.stride, across.stride, 1], INT32)
    views = []
    for row, column in taps:
        begin = t.constant([0, row, column, 0], INT32)
        end = t.constant([batch, down.end(row), across.end(column), channels], INT32)
        views.append(t.op("STRIDED_SLICE", x, begin, end, steps))
    winner = t.op("ARG_MAX", t.op("PACK", *views, axis=4), t.constant(4, INT32))

    offsets = t.constant([(row * width + column) * channels for row, column in taps], INT32)
    corners = np.add.outer(np.multiply(down.starts(), width), across.starts())[None, :, :, None]
    if counts_batch:
        corners = corners + height * width * np.arange(batch).reshape(-1, 1, 1, 1)
    indices = t.op("ADD", t.op("GATHER", offsets, winner), t.constant(corners * channels, INT32))
    return t.op("ADD", indices, t.constant(np.arange(channels), INT32))


def resolve(graph: Graph, resolvers: Sequence[tuple[str, Resolver]]) -> Graph:
    """The same graph object if no resolver applied."""
    names = Names(graph.tensors)
    replacements: dict[Tensor, Tensor] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        for resolver in (resolver for op, resolver in resolvers if op == node.op):
            tracer = Tracer()
            if results := resolver(tracer, graph, node):
                nodes += [replace(made, trains=node.trains) for made in tracer.nodes]
                replacements |= _adopted(graph, node, tracer.nodes, results, names)
                break
        else:
            nodes.append(node)
    if not replacements:
        return graph
    resolved = replace(graph, nodes=tuple(nodes)).with_tensors(replacements)
    needed = {*resolved.outputs, *(t for node in resolved.nodes for t in node.operands)}
    idle = {n for n in resolved.nodes if n.op in BROADCASTS and needed.isdisjoint(n.outputs)}
    return replace(resolved, nodes=tuple(node for node in resolved.nodes if node not in idle))


def _adopted(
    graph: Graph, node: Node, made: Sequence[Node], results: Sequence[Tensor], names: Names
) -> Mapping[Tensor, Tensor]:
    """The results take the place of the old outputs, and the other new tensors get names."""
    old = {*node.operands, *node.outputs}
    old.update(
        t for x in node.operands if x in graph.producers for t in graph.producers[x].operands
    )
    fresh = dict.fromkeys(t for one in made for t in (*one.operands, *one.outputs) if t not in old)
    replacements = {t: replace(t, name=names.claim(f"{node.output.name}/part")) for t in fresh}
    for output, result in zip(node.outputs, results, strict=True):
        adopted = replace(output, shape=result.shape, data=result.data)
        replacements[output] = replacements[result] = adopted
    return replacements


def _builtin(
    t: Tracer, node: Node, op: str, inputs: Sequence[Tensor | None], **attrs: Any
) -> Sequence[Tensor]:
    t.add_node(op, inputs, node.outputs, **attrs)
    return node.outputs


def _has_form(node: Node, inputs: int, outputs: int = 1) -> bool:
    return len(node.inputs) == len(node.operands) == inputs and len(node.outputs) == outputs


def _broadcast_shape(*tensors: Tensor) -> tuple[int, ...] | None:
    try:
        return np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    except ValueError:
        return None


def fold_add_v2(t: Tracer, graph: Graph, node: Node) -> Sequence[Tensor] | None:
    if not _has_form(node, 2) or _broadcast_shape(*node.operands) is None:
        return None
    a, b = node.operands
    if a.data is None or b.data is None or any(x.packed or x.quantization for x in (a, b)):
        return None
    with np.errstate(all="ignore"):
        return [constant(a.data + b.data, node.output.dtype)]


def fold_densify(t: Tracer, graph: Graph, node: Node) -> Sequence[Tensor] | None:
    if not _has_form(node, 1) or node.output.packed:
        return None
    x = node.operands[0]
    if x.packed != SPARSE or not x.is_constant:
        return None
    return [constant(dense_values(x, node.output.dtype))]


def fold_sparse_to_dense(t: Tracer, graph: Graph, node: Node) -> Sequence[Tensor] | None:
    """With no indices, all is the default value."""
    if not _has_form(node, 4):
        return None
    indices, shape, _, default = node.operands
    if indices.size or indices.unknown_axes or shape.data is None or default.data is None:
        return None
    if default.size != 1 or shape.dtype.kind != "i" or (shape.data < 0).any():
        return None
    return [constant(np.full(shape.data.ravel(), default.data.item()), node.output.dtype)]


def add(t: Tracer, graph: Graph, node: Node) -> Sequence[Tensor] | None:
    """ADD broadcasts by itself, so a BroadcastTo goes where the other operand implies it."""
    if not _has_form(node, 2):
        return None
    inputs, shape = node.operands, _broadcast_shape(*node.operands)
    for position, tensor in enumerate(node.operands):
        source, other = graph.producers.get(tensor), inputs[1 - position]
        if not source or source.op not in BROADCASTS or not _has_form(source, 2):
            continue
        x, target = source.operands
        if target.data is None or x.unknown_axes or other.unknown_axes:
            continue
        is_declared_right = tuple(target.data.ravel()) == tensor.shape
        if is_declared_right and shape and _broadcast_shape(x, other) == shape:
            inputs[position] = x
    return _builtin(t, node, "ADD", inputs)


def batch_matmul(t: Tracer, graph: Graph, node: Node) -> Sequence[Tensor] | None:
    if not _has_form(node, 2):
        return None
    flips = {"adjoint_lhs": node.attrs.get("adj_x"), "adjoint_rhs": node.attrs.get("adj_y")}
    attrs = {name: bool(value) for name, value in flips.items()}
    return _builtin(t, node, "BATCH_MATMUL", node.inputs, **attrs)


def matmul(t: Tracer, graph: Graph, node: Node) -> Sequence[Tensor] | None:
    if not _has_form(node, 2) or any(x.rank != 2 or x.packed for x in node.operands):
        return None
    if any(x.quantization and x.quantization.scale.size > 1 for x in node.operands):
        return None

    def transposed(x: Tensor) -> Tensor:
        unknown = tuple(1 - axis for axis in reversed(x.unknown_axes))
        out = Tensor("", x.shape[::-1], x.dtype, quantization=x.quantization, unknown_axes=unknown)
        if x.data is not None:
            return replace(out, data=np.ascontiguousarray(x.data.T))
        return t.add_node("TRANSPOSE", [x, constant([1, 0], INT32)], [out])

    a, b = node.operands
    a = transposed(a) if node.attrs.get("transpose_a") else a
    # A dense layer holds its weights transposed.
    b = b if node.attrs.get("transpose_b") else transposed(b)
    return _builtin(t, node, "FULLY_CONNECTED", [a, b, None])


def split_v(t: Tracer, graph: Graph, node: Node) -> Sequence[Tensor] | None:
    if not node.outputs or not _has_form(node, 3, len(node.outputs)):
        return None
    x, sizes, axis = node.operands
    if sizes.data is None or axis.data is None or sizes.size != len(node.outputs):
        return None
    return _builtin(
        t, node, "SPLIT_V", [x, constant(sizes.data, INT32), constant(axis.data, INT32)]
    )


def broadcast_to(t: Tracer, graph: Graph, node: Node) -> Sequence[Tensor] | None:
    return _builtin(t, node, "BROADCAST_TO", node.inputs) if _has_form(node, 2) else None
