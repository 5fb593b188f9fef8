"""Changing the layout of a model's inputs and outputs, and single steps of the layout passes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from circlet.analysis.layers import with_graph
from circlet.formats.input_shapes import with_input_shapes
from circlet.ir import Model, Node, Tensor
from circlet.ops import COMPOSITES
from circlet.ops.tracing import make_node
from circlet.passes import chains
from circlet.passes.editor import Editor
from circlet.support.errors import SettingsError

ELEMENTWISE = (
    *("ABS", "NEG", "LOGISTIC", "TANH", "RELU", "RELU6", "GELU", "EXP", "SQRT", "RSQRT"),
    *("ADD", "SUB", "MUL", "DIV"),
)


def with_single_batch(model: Model) -> Model:
    """Inputs whose first size is unknown get 1 there."""
    dynamic = [tensor for tensor in model.inputs if 0 in tensor.unknown_axes]
    if not dynamic:
        return model
    if any(tensor.shape[0] != 1 for tensor in dynamic):
        return with_input_shapes(model, {t.name: (1, *t.shape[1:]) for t in dynamic})
    # The placeholders are right already, so this works for operators without a shape rule too.
    closed = {t: replace(t, unknown_axes=tuple(filter(None, t.unknown_axes))) for t in dynamic}
    graph = model.graph.with_tensors(closed)
    opaque = [t for node in graph.nodes if node.op not in COMPOSITES for t in node.outputs]
    causes = [t for t in opaque if t.unknown_axes not in ((), (0,))]
    still_open = graph.downstream_of([*causes, *(t for t in graph.inputs if t.unknown_axes)])
    fixed = [t for t in graph.tensors if t.unknown_axes and t not in still_open]
    return with_graph(model, graph.with_tensors({t: replace(t, unknown_axes=()) for t in fixed}))


def with_outputs(model: Model, names: Sequence[str]) -> Model:
    computed = {tensor.name: tensor for tensor in model.graph.producers}
    if missing := [name for name in names if name not in computed]:
        raise SettingsError(f"--change_outputs: no operator computes a tensor {missing[0]!r}")
    if len(set(names)) != len(names) or len(names) != len(model.outputs):
        raise SettingsError(
            f"--change_outputs takes a different name for each of the model's "
            f"{len(model.outputs)} output(s), but got {','.join(names)}"
        )
    outputs = tuple(computed[name] for name in names)
    return with_graph(model, replace(model.graph, outputs=outputs).pruned())


def _is_plain_reshape(e: Editor, node: Node) -> bool:
    return node.op == "RESHAPE" and chains.as_move(e, node) is not None


def _reshaped(e: Editor, x: Tensor, out: Tensor) -> Tensor | None:
    return e.reshape(x, out.shape, always=True) if e.sizes.can_reshape_to(out.shape) else None


def as_reshape(e: Editor, node: Node) -> Tensor | None:
    """For a SQUEEZE, an EXPAND_DIMS, or a TRANSPOSE that moves only axes of size 1."""
    step = chains.as_move(e, node)
    if step is None:
        return None
    x = node.operands[0]
    moved = [axis for axis in e.permutation(node) or () if x.shape[axis] != 1]
    return _reshaped(e, x, node.output) if moved == sorted(moved) else None


def merge_reshapes(e: Editor, node: Node) -> Tensor | None:
    inner = e.producer(node.operands[0]) if chains.as_move(e, node) else None
    if inner is None or not _is_plain_reshape(e, inner):
        return None
    return _reshaped(e, inner.operands[0], node.output)


def _only_data(node: Node) -> Tensor | None:
    """An elementwise node's one operand that is not a single constant value."""
    data = [tensor for tensor in node.operands if not (tensor.is_constant and tensor.size == 1)]
    is_regular = len(data) == 1 and len(node.outputs) == 1 and data[0].shape == node.output.shape
    return data[0] if is_regular else None


def _before_reshape(e: Editor, node: Node) -> Tensor | None:
    """The result of an elementwise node, computed on what was reshaped for it."""
    data = _only_data(node)
    inner = e.private_producer(data)
    if inner is None or not _is_plain_reshape(e, inner):
        return None
    x = inner.operands[0]
    if any(tensor.rank > x.rank for tensor in node.operands if tensor is not data):
        return None
    inputs = [x if tensor is data else tensor for tensor in node.inputs]
    return e.redo(node, inputs, [e.like(node.output, x.shape)])[0]


def drop_idle_reshape(e: Editor, node: Node) -> Tensor | None:
    """One to the same shape, or one that undoes another across an elementwise operator."""
    if chains.as_move(e, node) is None:
        return None
    x = node.operands[0]
    if x.shape == node.output.shape:
        return x
    between = e.private_producer(x, *ELEMENTWISE)
    result = _before_reshape(e, between) if between else None
    return result if result and result.shape == node.output.shape else None


def forward_reshape(e: Editor, node: Node) -> Tensor | None:
    result = _before_reshape(e, node)
    return result and _reshaped(e, result, node.output)


def _mean_axes(e: Editor, node: Node) -> set[int] | None:
    if len(node.operands) != 2 or len(node.outputs) != 1:
        return None
    axes, rank = e.integers(node.operands[1]), node.operands[0].rank
    if not axes or not all(-rank <= axis < rank for axis in axes):
        return None
    return {axis % rank for axis in axes}


def forward_reshape_past_mean(e: Editor, node: Node) -> Tensor | None:
    """Possible where the reshape touches only axes behind the reduced ones."""
    axes = _mean_axes(e, node)
    inner = e.private_producer(node.operands[0]) if axes else None
    if not axes or inner is None or not _is_plain_reshape(e, inner):
        return None
    x, leading = inner.operands[0], max(axes) + 1
    if x.shape[:leading] != inner.output.shape[:leading]:
        return None
    out = e.like(node.output, [1 if axis in axes else n for axis, n in enumerate(x.shape)])
    mean = e.redo(node, [x, e.constant(sorted(axes))], [out], keep_dims=True)[0]
    return _reshaped(e, mean, node.output)


def forward_transpose(e: Editor, node: Node) -> Tensor | None:
    """For an elementwise node whose operands are all transposed alike, or constant."""
    data = [tensor for tensor in node.operands if not tensor.is_constant]
    inner = {t: n for t in data if (n := e.private_producer(t, "TRANSPOSE"))}
    orders = {tuple(e.permutation(transpose) or ()) for transpose in inner.values()}
    if len(inner) != len(set(data)) or len(orders) != 1 or len(node.outputs) != 1:
        return None
    order = orders.pop()
    if not order or len(order) != node.output.rank:
        return None
    back = np.argsort(order).tolist()
    inputs = []
    for tensor in node.operands:
        if tensor in inner:
            inputs.append(inner[tensor].operands[0])
        elif tensor.size == 1:
            inputs.append(tensor)
        elif e.value(tensor) is not None:
            whole = e.reshape(tensor, (1,) * (len(order) - tensor.rank) + tensor.shape)
            inputs.append(e.transpose(whole, back))
        else:
            return None
    return e.transpose(e.redo(node, inputs, [e.like_transposed(node.output, back)])[0], order)


def collapse_transpose_reshape_transpose(e: Editor, node: Node) -> Tensor | None:
    reshape = e.producer(node.operands[0], "RESHAPE") if node.operands else None
    if reshape and reshape.operands and e.producer(reshape.operands[0], "TRANSPOSE"):
        return chains.collapse_chain(e, node)
    return None


def mean_before_transpose(e: Editor, node: Node) -> Tensor | None:
    axes = _mean_axes(e, node)
    inner = e.producer(node.operands[0], "TRANSPOSE") if axes else None
    order = e.permutation(inner) if inner else None
    if not axes or not inner or not order or node.attrs.get("keep_dims"):
        return None
    surviving = [source for axis, source in enumerate(order) if axis not in axes]
    if surviving != sorted(surviving):
        return None
    return e.redo(node, [inner.operands[0], e.constant(sorted(order[axis] for axis in axes))])[0]


def split_evenly(e: Editor, node: Node) -> Sequence[Tensor] | None:
    if len(node.operands) != 3 or len({tensor.shape for tensor in node.outputs}) != 1:
        return None
    x, sizes, axis = node.operands[0], e.integers(node.operands[1]), e.integers(node.operands[2])
    if not sizes or not axis:
        return None
    # A size of -1 takes the rest, which is equal to the others only for one size of the axis.
    if (-1 in sizes and not e.sizes.are_known(x)) or len(set(sizes) - {-1}) > 1:
        return None
    outputs = tuple(map(e.like, node.outputs))
    attrs = {"num_splits": len(outputs)}
    return e.add(make_node("SPLIT", (e.constant(axis[0]), x), outputs, attrs, trains=node.trains))
