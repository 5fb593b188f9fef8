"""Removing work that is constant, repeated or without effect."""

from collections.abc import Hashable, Sequence

from circlet.analysis.layers import find_layers
from circlet.ir import FLOAT32, Node, Tensor
from circlet.ops import COMPOSITES, Builder, operators_with
from circlet.ops.activation import CLAMPS
from circlet.ops.traits import Traits
from circlet.passes.editor import (
    SMALL_CONSTANT_BYTES,
    Editor,
    Pass,
    has_effects,
    same_type,
    sweeping,
)
from circlet.support.errors import ModelError


def fold_constants(e: Editor, node: Node) -> Sequence[Tensor] | None:
    """A result replaces its inputs in the file only where nothing else reads them."""
    if not node.operands or any(e.value(tensor) is None for tensor in node.operands):
        return None
    freed = sum(tensor.nbytes for tensor in set(node.operands) if e.has_one_reader(tensor))
    fits = sum(tensor.nbytes for tensor in node.outputs) <= freed + SMALL_CONSTANT_BYTES
    return e.folded(node) if fits and e.sizes.are_known(*node.outputs) else None


def fold_shape(e: Editor, node: Node) -> Tensor | None:
    if len(node.operands) != 1 or len(node.outputs) != 1:
        return None
    x = node.operands[0]
    if not (e.sizes.are_fixed(x) if node.op == "SHAPE" else e.sizes.are_known(x)):
        return None
    return e.constant(x.shape if node.op == "SHAPE" else x.rank, node.output.dtype)


def _content(tensor: Tensor) -> Hashable:
    assert tensor.data is not None
    return tensor.dtype, tensor.shape, tensor.data.tobytes()


def merge_constants(e: Editor) -> int:
    """Equal parameters stay apart: merging them would tie them in training."""
    layers = find_layers(e.graph()) if e.goal.format else []
    parameters = {tensor for layer in layers for tensor in layer.roles}
    first: dict[Hashable, Tensor] = {}
    merged: dict[Tensor | None, Tensor] = {}
    changes = 0
    for node in e.nodes():
        for tensor in node.operands:
            if tensor not in merged and tensor not in parameters and e.value(tensor) is not None:
                merged[tensor] = first.setdefault(_content(tensor), tensor)
        inputs = tuple(merged.get(tensor, tensor) for tensor in node.inputs)
        if inputs != node.inputs:
            e.rewire(node, inputs)
            changes += 1
    return changes


def share_subexpressions(e: Editor) -> int:
    seen: dict[Hashable, Node] = {}

    def identity_of(tensor: Tensor | None) -> Hashable:
        """Equal shapes, axes and scalars count as the same input."""
        values = e.value(tensor)
        is_structural = values is not None and (values.dtype != FLOAT32 or values.ndim == 0)
        return _content(tensor) if tensor and is_structural else tensor

    def share(e: Editor, node: Node) -> Sequence[Tensor] | None:
        if has_effects(node):
            return None
        key = (node.op, tuple(map(identity_of, node.inputs)), repr(sorted(node.attrs.items())))
        twin = seen.get(key)
        is_alive = twin and e.producer(twin.output) and len(twin.outputs) == len(node.outputs)
        if twin and is_alive and all(map(same_type, twin.outputs, node.outputs)):
            return twin.outputs
        seen[key] = node
        return None

    return e.sweep({None: [share]})


NEUTRAL = {"ADD": (0, (0, 1)), "SUB": (0, (1,)), "MUL": (1, (0, 1)), "DIV": (1, (1,))}
"""The value that changes nothing, and the positions in which it may stand."""


def drop_neutral_arithmetic(e: Editor, node: Node) -> Tensor | None:
    if len(node.operands) != 2 or len(node.outputs) != 1:
        return None
    value, positions = NEUTRAL[node.op]
    for position in positions:
        constant, x = node.operands[position], node.operands[1 - position]
        keeps_form = x.shape == node.output.shape and same_type(x, node.output)
        if not keeps_form or e.scalar(constant) != value:
            continue
        if constant.size > 1 and not e.sizes.are_known(x):
            continue
        activation = node.attrs.get("fused_activation_function", "NONE")
        if activation in CLAMPS and x.dtype == FLOAT32:
            return e.op(activation, x, out=e.like(node.output))
        return x if activation == "NONE" else None
    return None


def _may_be_idle(traits: Traits) -> bool:
    return traits.reduces or traits.movement in ("cut", "join", "repeat", "pad")


def drop_idle_operator(e: Editor, node: Node) -> Tensor | None:
    """An operator that decomposes into nothing, or only reshapes, is just that."""
    position = COMPOSITES[node.op].data_input
    x = node.inputs[position] if position < len(node.inputs) else None
    if x is None or len(node.outputs) != 1:
        return None
    out = node.output
    if x.size != out.size or not same_type(x, out):
        return None
    if node.op == "CAST":
        return x
    if not e.sizes.are_known(x, out) or not e.sizes.can_reshape_to(out.shape):
        return None
    g, plain = Builder(), Tensor(x.name, x.shape, FLOAT32 if x.quantization else x.dtype)
    try:
        g.emit_all(node.op, [plain if t is x else t for t in node.inputs], node.attrs)
    except ModelError:
        return None
    only_reshapes = all(made.op == "reshape" for made in g.nodes)
    return e.reshape(x, out.shape) if only_reshapes else None


PASSES = [
    Pass("dead-code", "Removes operators whose results nothing needs", Editor.remove_dead_nodes),
    Pass(
        "fold-constants",
        "Evaluates operators on constants and fixed shapes, unless the file would grow",
        sweeping(
            (operators_with(lambda traits: traits.reads_shape), fold_shape), (None, fold_constants)
        ),
    ),
    Pass(
        "identities",
        "Removes x + 0, x * 1, and casts, slices, splits, pads and joins that change nothing",
        sweeping(
            (list(NEUTRAL), drop_neutral_arithmetic),
            ([*operators_with(_may_be_idle), "CAST"], drop_idle_operator),
        ),
    ),
    Pass(
        "common-subexpressions",
        "Computes equal operators on equal inputs once",
        share_subexpressions,
    ),
]
MERGE_CONSTANTS = Pass(
    "duplicate-constants", "Stores equal constants once, except parameters", merge_constants, False
)
