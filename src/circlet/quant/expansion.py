"""From a graph of Circle's operators to one of primitives."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from circlet.ir import Graph, Model, Node, Shape, Tensor, is_byte
from circlet.ir.storage import stand_in
from circlet.ops.builder import Builder
from circlet.ops.registry import COMPOSITES, PRIMITIVES, require
from circlet.quant import Simulation, Translator, is_quantized, is_quantized_graph
from circlet.quant.integer.elementwise import as_declared
from circlet.quant.rounding import layer_fault, rounded_graph
from circlet.support.errors import ModelError, UnsupportedError

ADVICE = {
    ("WHILE", "IF"): "export the model with its loops unrolled and its branches fixed",
    ("CUSTOM:",): "Flex operators need TensorFlow, so convert with builtin operators only",
}


def _has_sound_scales(tensor: Tensor) -> bool:
    assert tensor.quantization is not None
    scale, zero_point = tensor.quantization.scale, tensor.quantization.zero_point
    limits = np.iinfo(tensor.dtype)
    # Converters give a channel of zero weights the scale 0.
    is_positive = scale >= (0 if tensor.is_constant else np.finfo(scale.dtype).tiny)
    is_inside = (limits.min <= zero_point) & (zero_point <= limits.max)
    stays_finite = scale <= np.finfo(np.float32).max / (limits.max - limits.min + 1)
    return bool((stays_finite & is_positive & is_inside).all())


def _obstacle(graph: Graph, node: Node, varying: set[Tensor]) -> str | None:
    if node.op not in COMPOSITES and node.op not in PRIMITIVES:
        return node.op
    for tensor in (*node.operands, *node.outputs):
        if tensor.is_state and not graph.sole_consumer(tensor):
            return f"{node.op} sharing its state"
        if tensor.packed:
            return f"{node.op} on {tensor.packed.name} data"
        is_long = tensor.is_constant and tensor.dtype.itemsize == 8 and is_quantized(node)
        if tensor.dtype.kind == "c" or (tensor.quantization and (tensor.is_state or is_long)):
            return f"{node.op} on {tensor.dtype}"
        if is_quantized(node) and is_byte(tensor) and not _has_sound_scales(tensor):
            return f"{node.op} with an impossible scale or zero point"
    for tensor in (*node.outputs, *node.operands[:1]):
        if tensor in varying and not (tensor.storage.is_word or is_byte(tensor)):
            return f"{node.op} on {tensor.dtype}"
        if tensor in varying and tensor.quantization and tensor.quantization.scale.size > 1:
            return f"{node.op} on activations with a scale for each channel"
    for tensor in node.operands if any(map(is_byte, node.outputs)) else ():
        if tensor.dtype in (np.int8, np.uint8) and not tensor.quantization:
            return f"{node.op} on {tensor.dtype} without a scale"
    fault = layer_fault(node)
    return fault and f"{node.op} {fault}"


def find_obstacles(graph: Graph) -> list[str]:
    """Everything that keeps the graph from running, each kind once, with its count."""
    varying = graph.downstream_of(graph.inputs)
    found = Counter(
        filter(None, (_obstacle(graph, node, varying) for node in graph.pruned().nodes))
    )
    return [name if count == 1 else f"{name} ({count} times)" for name, count in found.items()]


def describe_obstacles(obstacles: Sequence[str]) -> str:
    kinds = {obstacle.split()[0].partition("Flex")[0] for obstacle in obstacles}
    advice = [text for names, text in ADVICE.items() if kinds.intersection(names)]
    if any(" on int16" in obstacle or " on INT4" in obstacle for obstacle in obstacles):
        advice.append("of the quantized types only int8 and uint8 run; the others load and save")
    if any(kind.startswith("CUSTOM:") and kind != "CUSTOM:" for kind in kinds):
        advice.append("define a custom operator with circlet.register_op")
    return "; ".join([f"these operators are not supported: {', '.join(obstacles)}", *advice])


def expand(
    graph: Graph,
    replacements: Mapping[Tensor, Tensor] | None = None,
    simulation: Simulation | None = None,
    start: Iterable[Node] = (),
) -> Graph:
    """Decompose every composite, inferring all shapes anew.

    `replacements` stand in for inputs (to give them other shapes) and for weights in training.
    The primitives of `start` may compute them.
    """
    if obstacles := find_obstacles(graph):
        raise UnsupportedError(describe_obstacles(obstacles))
    if is_quantized_graph(graph):
        graph = rounded_graph(graph, except_for=replacements or ())
    values = {tensor: stand_in(tensor) for tensor in graph.tensors}
    values.update(replacements or {})
    g = Builder(start)
    translator = Translator(g, simulation or Simulation())
    for node in graph.pruned().nodes:
        g.scope = node.output.name
        inputs = [tensor and values.get(tensor, tensor) for tensor in node.inputs]
        try:
            if is_quantized(node):
                outputs = translator.emit(node, inputs)
            else:
                outputs = translator.in_float(node, inputs, node.attrs)
            require(len(outputs) == len(node.outputs), f"it must have {len(outputs)} output(s)")
        except ModelError as error:
            raise type(error)(f"{node.describe()}: {error}") from None
        values.update(zip(node.outputs, outputs, strict=True))
    results = [as_declared(g, values[tensor], tensor) for tensor in graph.outputs]
    return g.graph([values[tensor] for tensor in graph.inputs], results)


def graph_for_shapes(model: Model, shapes: tuple[Shape, ...]) -> Graph:
    """The model's graph with inputs of exactly `shapes`. Other tensors' shapes may be stale."""
    graph, source = model.graph, model.source
    if source and source.specialize and shapes != tuple(tensor.shape for tensor in graph.inputs):
        if model.restructured:
            raise UnsupportedError("it was rewritten for the shapes that it has now")
        graph = source.specialize(model, shapes)
    pairs = zip(graph.inputs, shapes, strict=True)
    return graph.with_tensors({t: replace(t, shape=shape, unknown_axes=()) for t, shape in pairs})


def make_node(op: str, inputs: Sequence[Tensor | None], name: str, **attrs: Any) -> Node:
    """A node that stays whole, with outputs of the shapes that its decomposition gives."""
    results = Builder().emit_all(op, inputs, attrs)
    names = [name, *(f"{name}:{index}" for index in range(1, len(results)))]
    outputs = [Tensor(n, t.shape, t.dtype) for n, t in zip(names, results, strict=True)]
    defaults = COMPOSITES[op].defaults if op in COMPOSITES else {}
    return Node(op, tuple(inputs), tuple(outputs), defaults | attrs)
