"""From a graph of Circle's operators to one of primitives."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from circlet.analysis.obstacles import describe_obstacles, find_obstacles
from circlet.analysis.quantized import is_quantized, is_quantized_graph, is_quantized_loop
from circlet.ir import FLOAT32, Graph, Model, Node, Shape, Tensor, is_byte, is_wide
from circlet.ir.loop import Loop
from circlet.ir.state import state_in_variables
from circlet.ir.storage import stand_in
from circlet.ops.builder import Builder
from circlet.ops.loops import Results, scan
from circlet.ops.registry import require
from circlet.quant.fixed_point import Grid
from circlet.quant.integer.elementwise import as_declared
from circlet.quant.lowering import Simulation, Translator
from circlet.quant.rounding import rounded_graph
from circlet.quant.simulation import on_own_grid
from circlet.support.errors import ModelError, UnsupportedError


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
    hidden = (each for each in state_in_variables(graph) if each.before.is_state)
    values.update({each.before: each.at_first() for each in hidden})
    values.update(replacements or {})
    g = Builder(start)
    graph_inputs = [values[tensor] for tensor in graph.inputs]
    for index, tensor in enumerate(graph.inputs):
        if is_wide(given := graph_inputs[index]):
            g.scope = tensor.name
            graph_inputs[index] = replace(given, dtype=FLOAT32, quantization=None)
            values[tensor] = on_own_grid(g, graph_inputs[index], tensor)
    translator = Translator(g, simulation or Simulation())
    _emit(g, translator, graph.pruned().nodes, values)
    results = [as_declared(g, translator.with_gradient(values[t]), t) for t in graph.outputs]
    return g.graph(graph_inputs, results)


def _emit(
    g: Builder, translator: Translator, nodes: Iterable[Node], values: dict[Tensor, Tensor]
) -> None:
    for node in nodes:
        g.scope = node.output.name
        inputs = [tensor and values.get(tensor, tensor) for tensor in node.inputs]
        try:
            if is_quantized_loop(node):
                outputs = _quantized_loop(g, translator, Loop.of(node), values)
            elif is_quantized(node):
                outputs = translator.emit(node, inputs)
            else:
                outputs = translator.in_float(node, inputs, node.attrs)
            require(len(outputs) == len(node.outputs), f"it must have {len(outputs)} output(s)")
        except ModelError as error:
            raise type(error)(f"{node.describe()}: {error}") from None
        values.update(zip(node.outputs, outputs, strict=True))


def _quantized_loop(
    g: Builder, translator: Translator, loop: Loop, values: dict[Tensor, Tensor]
) -> tuple[Tensor, ...]:
    """The body rounds as its file says. What enters and leaves a step does so as real numbers."""
    body = loop.body
    outer = [values[carry.first] for carry in loop.carries]
    outer += [values[series.whole] for series in loop.sequences]

    def step(befores: list[Tensor], parts: list[Tensor]) -> Results:
        inner = translator.for_body()
        for declared, x, source in zip(body.inputs, [*befores, *parts], outer, strict=True):
            # A carry may start as bytes and yet learn, and no gradient passes through bytes.
            is_frozen = is_byte(source) and not inner.needs_gradient(declared)
            values[declared] = g.emit("quantize", x, grid=Grid.of(source)) if is_frozen else x
        _emit(g, inner, body.nodes, values)
        results = [inner.real(values[tensor]) for tensor in body.outputs]
        return results[: len(befores)], results[len(befores) :]

    reals = list(map(translator.real, outer))
    firsts, wholes = reals[: len(loop.carries)], reals[len(loop.carries) :]
    axes = [series.axis for series in (*loop.sequences, *loop.stacks)]
    lasts, stacks = scan(g, step, firsts, wholes, loop.steps, loop.backward, axes)
    return (*lasts, *stacks)


def graph_for_shapes(model: Model, shapes: tuple[Shape, ...]) -> Graph:
    """The model's graph with inputs of exactly `shapes`. Other tensors' shapes may be stale."""
    graph, source = model.graph, model.source
    if source and source.specialize and shapes != tuple(tensor.shape for tensor in graph.inputs):
        if model.restructured:
            raise UnsupportedError("it was rewritten for the shapes that it has now")
        graph = source.specialize(model, shapes)
    pairs = zip(graph.inputs, shapes, strict=True)
    return graph.with_tensors({t: replace(t, shape=shape, unknown_axes=()) for t, shape in pairs})
