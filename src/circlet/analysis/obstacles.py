"""What keeps a graph from running, and what its user can do about it."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from circlet.analysis.quantized import is_quantized, layer_fault
from circlet.analysis.quantized_lstm import is_integer_lstm
from circlet.ir import Graph, Node, Tensor, has_grid, is_wide
from circlet.ir.loop import CARRY, with_bodies_inlined
from circlet.ir.state import is_variable
from circlet.ir.tensor import is_packed_weight
from circlet.ops.registry import COMPOSITES, PRIMITIVES, traits_of

ADVICE = {
    "WHILE": "a loop runs if its number of steps follows from constants and shapes, so give it "
    "a fixed count and mask the steps that are too many",
    "IF": "a branch runs if both of its sides do, and give tensors of one shape",
    "variables": "a weight in a variable needs its values in the file, not in a checkpoint that "
    "a signature restores; convert the model with those values loaded",
    "CUSTOM:": "Flex operators other than tensor lists need TensorFlow, so convert with builtin "
    "operators only",
}
# The one operator into which an accelerator's compiler packs a network.
COMPILED_FOR = {
    "CUSTOM:edgetpu-custom-op": ("for an Edge TPU", "edgetpu_compiler", "_edgetpu"),
    "CUSTOM:ethos-u": ("by Vela for an Ethos-U", "vela", "_vela"),
}
# Whole models in one operator, by the start of its name.
NOT_NETWORKS = {
    "ONNX:ai.onnx.ml.TreeEnsemble": "a tree ensemble",
    "ONNX:ai.onnx.ml.SVM": "a support vector machine",
}


def _has_sound_scales(tensor: Tensor) -> bool:
    assert tensor.quantization is not None
    scale, zero_point = tensor.quantization.scale, tensor.quantization.zero_point
    limits = np.iinfo(tensor.dtype)
    if is_wide(tensor) and zero_point.any():
        return False
    # Converters give a channel of zero weights the scale 0.
    is_positive = scale >= (0 if tensor.is_constant else np.finfo(scale.dtype).tiny)
    is_inside = (limits.min <= zero_point) & (zero_point <= limits.max)
    stays_finite = scale <= np.finfo(np.float32).max / (limits.max - limits.min + 1)
    return bool((stays_finite & is_positive & is_inside).all())


def _runs_in_parts(graph: Graph, node: Node, tensor: Tensor) -> bool:
    """Whether it is a complex tensor that the node can treat as two real ones."""
    if tensor.dtype != np.complex64 or tensor in graph.inputs or tensor in graph.outputs:
        return False
    traits = traits_of(node.op)
    if tensor in node.outputs:
        return traits.gives_complex or traits.rearranges
    only_moves = traits.rearranges and all(t.dtype == tensor.dtype for t in node.outputs)
    return traits.reads_complex or traits.reads_shape or only_moves


def _widens_packed(node: Node, tensor: Tensor) -> bool:
    traits = traits_of(node.op)
    if tensor.blocks:
        places = [index for index, each in enumerate(node.inputs) if each is tensor]
        roles = COMPOSITES[node.op].roles if node.op in COMPOSITES else {}
        is_weight = all(roles.get(index) == "weight" for index in places)
        widens = traits.widens or (traits.linear and is_weight and not is_quantized(node))
    else:
        widens = traits.widens or traits.casts
    return bool(widens) and is_packed_weight(tensor) and node.output.dtype == np.float32


def _obstacle(graph: Graph, node: Node, varying: set[Tensor]) -> str | None:
    if node.op not in COMPOSITES and node.op not in PRIMITIVES and node.op != CARRY:
        return str(node.attrs.get("obstacle", node.op))
    in_parts = {t for t in (*node.operands, *node.outputs) if _runs_in_parts(graph, node, t)}
    for tensor in (t for t in (*node.operands, *node.outputs) if t not in in_parts):
        is_own_state = tensor.is_state and not is_variable(graph, tensor)
        if is_own_state and not graph.sole_consumer(tensor):
            return f"{node.op} sharing its state"
        if tensor.packed and not _widens_packed(node, tensor):
            return f"{node.op} on {tensor.packed.name} data"
        is_long = tensor.is_constant and tensor.dtype.itemsize == 8 and is_quantized(node)
        is_long = is_long and not any(map(is_wide, node.operands))
        has_unknown_state = is_own_state and not is_integer_lstm(node)
        if tensor.dtype.kind == "c" or (tensor.quantization and (has_unknown_state or is_long)):
            return f"{node.op} on {tensor.dtype}"
        if is_quantized(node) and has_grid(tensor) and not _has_sound_scales(tensor):
            return f"{node.op} with an impossible scale or zero point"
    for tensor in (t for t in (*node.outputs, *node.operands[:1]) if t not in in_parts):
        if tensor in varying and not (tensor.storage.is_word or has_grid(tensor)):
            return f"{node.op} on {tensor.dtype}"
        if tensor in varying and tensor.quantization and tensor.quantization.scale.size > 1:
            return f"{node.op} on activations with a scale for each channel"
    for tensor in node.operands if any(map(has_grid, node.outputs)) else ():
        if tensor.dtype in (np.int8, np.uint8) and not tensor.quantization:
            return f"{node.op} on {tensor.dtype} without a scale"
    fault = layer_fault(node)
    return fault and f"{node.op} {fault}"


def find_obstacles(graph: Graph) -> list[str]:
    """Everything that keeps the graph from running, each kind once, with its count."""
    graph, _ = with_bodies_inlined(graph.pruned())
    varying = graph.downstream_of(graph.inputs)
    found = Counter(
        filter(None, (_obstacle(graph, node, varying) for node in graph.pruned().nodes))
    )
    # An end has its grid even if no quantized operator touches it.
    ends = (t for t in (*graph.inputs, *graph.outputs) if has_grid(t))
    if not found and not all(map(_has_sound_scales, ends)):
        return ["an input or output with an impossible scale or zero point"]
    return [name if count == 1 else f"{name} ({count} times)" for name, count in found.items()]


def fitted_otherwise(obstacles: Sequence[str]) -> str | None:
    """The one cause worth naming, if the model is no network."""
    for prefix, kind in NOT_NETWORKS.items():
        if any(obstacle.startswith(prefix) for obstacle in obstacles):
            return (
                f"it predicts with {kind}, which gradient descent does not train; fit it again "
                "with the library that made it"
            )
    return None


def describe_obstacles(obstacles: Sequence[str]) -> str:
    if cause := fitted_otherwise(obstacles):
        return cause
    kinds = {obstacle.split()[0].partition("Flex")[0] for obstacle in obstacles}
    for op, (how, compiler, suffix) in COMPILED_FOR.items():
        if op in kinds:
            return (
                f"it was compiled {how}, so its layers and weights are in a form that only that "
                f"chip reads; use the file that was given to {compiler}, usually named without "
                f"{suffix!r}, and compile the result again"
            )
    advice = [text for kind, text in ADVICE.items() if kind in kinds]
    if any(" on INT4" in obstacle for obstacle in obstacles):
        advice.append("only int8, uint8 and int16 run; other quantized types load and save")
    if any(kind.startswith("CUSTOM:") and kind != "CUSTOM:" for kind in kinds):
        advice.append("define a custom operator with circlet.register_op")
    return "; ".join([f"these operators are not supported: {', '.join(obstacles)}", *advice])
