"""A streaming model's primitives, in the layout in which `Stream` holds the caller's arrays."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from circlet.analysis.state import with_operator_state
from circlet.ir import FLOAT32, Graph, Model, Node, Shape, Tensor, constant
from circlet.ir.graph import NEXT_STATE
from circlet.ir.state import Carried, state_in_variables
from circlet.ir.storage import widen
from circlet.ops import Builder
from circlet.ops.registry import require
from circlet.ops.tracing import make_node
from circlet.passes.driver import primitives_for
from circlet.passes.expansion import graph_for_shapes
from circlet.passes.noise import noise_in
from circlet.passes.variables import Variables
from circlet.quant.fixed_point import Grid
from circlet.quant.integer.elementwise import as_declared
from circlet.quant.lowering import Simulation, Translator
from circlet.runtime.stream import Stream, resized
from circlet.runtime.through_time import Link, Recording


def _learning(graph: Graph, state: Sequence[Carried], variables: Variables) -> set[Tensor]:
    """The state that depends on a weight in training, if only by way of earlier calls."""
    found: set[Tensor] = set()
    while True:
        reached = graph.downstream_of([*variables.weights, *found])
        befores = {each.before for each in state if each.after in reached}
        if befores <= found:
            return found
        found |= befores


def _one_call(model: Model, graph: Graph, state: Sequence[Carried], variables: Variables) -> Graph:
    """Primitives with each part of the state as a further input and output, in real values."""
    opening: list[Node] = []
    closing: list[Node] = []
    befores, afters, swaps = [], [], {}
    for before, after, _ in state:
        swaps[before] = read = replace(before, is_state=False)
        if before.quantization:
            real, result = (Tensor(f"{t.name}/real", before.shape) for t in (before, after))
            opening.append(make_node("QUANTIZE", [real], [read]))
            closing.append(make_node("DEQUANTIZE", [after], [result]))
            read, after = real, result
        befores.append(read)
        afters.append(after)
    learning = _learning(graph, state, variables)
    pairs = zip(befores, state, strict=True)
    changing = frozenset(real.name for real, each in pairs if each.before in learning)
    variables = replace(variables, simulation=replace(variables.simulation, changing=changing))
    marks = {node.output: node.operands[1] for node in graph.nodes if node.op == NEXT_STATE}
    nodes = (*opening, *(node for node in graph.nodes if node.op != NEXT_STATE), *closing)
    data = [tensor for tensor in graph.inputs if tensor not in swaps]
    call = Graph((*data, *befores), (*graph.outputs, *afters), nodes)
    call = call.with_tensors(marks).with_tensors(swaps)
    shapes = tuple(tensor.shape for tensor in call.inputs)
    return primitives_for(replace(model, graph=call, source=None), shapes, variables)


def _in_file_layout(g: Builder, held: Tensor, axis: int | None) -> Tensor:
    if axis is None:
        return held
    order = np.insert(np.arange(1, held.rank - 1), axis, 0).tolist()
    return g.transpose(g.reshape(held, held.shape[: axis + 1] + held.shape[axis + 2 :]), order)


def _as_held(g: Builder, tensor: Tensor, axis: int | None) -> Tensor:
    if axis is None:
        return tensor
    moved = g.transpose(tensor, [axis, *np.delete(range(tensor.rank), axis).tolist()])
    return g.reshape(moved, (tensor.shape[axis], *resized(tensor.shape, axis, 1)))


def _swapped(g: Builder, tensor: Tensor) -> Tensor:
    return g.transpose(tensor, [1, 0, *range(2, tensor.rank)])


def _file_shape(held: Shape, axis: int | None) -> Shape:
    return held if axis is None else resized(held[1:], axis, held[0])


def _state_at(stream: Stream, graph: Graph) -> list[Carried]:
    """In the model's graph for other shapes, where a pair is known by its places."""
    own = stream.model.graph
    found = {each.before: each for each in state_in_variables(graph)}
    for before, each in stream.given.items():
        given = graph.inputs[own.inputs.index(before)]
        if each.after in own.outputs and given not in found:
            found[given] = Carried(given, graph.outputs[own.outputs.index(each.after)])
        require(given in found, f"nothing hands on its state {before.name!r}")
    return list(found.values())


def chunk_primitives(stream: Stream, shapes: Sequence[Shape], variables: Variables) -> Graph:
    """For samples of one chunk. State that is no input has its first value."""
    model = stream.model
    axes = [stream.axes.get(tensor) for tensor in model.inputs]
    call = primitives_for(model, tuple(map(_file_shape, shapes, axes)), variables)
    if not stream.axes:
        return call
    g = Builder()
    inputs = [replace(t, shape=shape) for t, shape in zip(call.inputs, shapes, strict=True)]
    read = [_in_file_layout(g, held, axis) for held, axis in zip(inputs, axes, strict=True)]
    call = call.with_tensors(dict(zip(call.inputs, read, strict=True)))
    g.nodes += call.nodes
    ends = zip(call.outputs, model.outputs, strict=True)
    return g.graph(inputs, [_as_held(g, t, stream.axes.get(declared)) for t, declared in ends])


def recording_primitives(
    stream: Stream,
    shapes: Sequence[Shape],
    variables: Variables,
    *,
    batch: int,
    steps: int,
    recorded: Collection[Tensor],
    at_end: Collection[str],
) -> Graph:
    """`shapes` are those of one chunk, and the `recorded` inputs have `steps` of them.

    The state among the outputs, and those named `at_end`, are given for the last chunk only."""
    model = stream.model
    axes = [stream.axes.get(tensor) for tensor in model.inputs]
    graph = graph_for_shapes(model, tuple(map(_file_shape, shapes, axes)))
    graph = with_operator_state(graph.pruned())
    state = _state_at(stream, graph)
    call = _one_call(model, graph, state, variables)
    befores = dict(zip((each.before for each in state), call.inputs[-len(state) :], strict=True))

    g, inputs, stacks, firsts, data = Builder(), [], {}, {}, iter(call.inputs)
    g.scope = "recording"
    for declared, own, shape, axis in zip(model.inputs, graph.inputs, shapes, axes, strict=True):
        if own in befores:
            inputs.append(replace(own, shape=shape))
            real = Translator(g, Simulation()).real(inputs[-1])
            firsts[own] = _in_file_layout(g, real, axis)
        elif declared in recorded:
            chunk = next(data)
            sample = shape[1:] if shape[:1] == (batch,) else shape
            inputs.append(replace(chunk, shape=(batch, steps, *sample)))
            stacks[chunk] = g.reshape(_swapped(g, inputs[-1]), (steps, *chunk.shape))
        else:
            inputs.append(next(data))

    noise = noise_in(call)
    stacks |= {each: replace(each, shape=(steps, *each.shape)) for each in noise}
    call = replace(call, inputs=(*noise, *call.inputs))

    links = []
    for each, after in zip(state, call.outputs[-len(state) :], strict=True):
        before = befores[each.before]
        require(after.shape == before.shape, f"its state {before} comes back as {after.shape}")
        links.append(Link(firsts.get(each.before) or _first(each), before, after))
    finals = {each.after: link.after for each, link in zip(state, links, strict=True)}
    ends = list(zip(model.outputs, graph.outputs, call.outputs, strict=False))
    is_last = [t in stream.handed_on or t.name in at_end for t in model.outputs]
    wanted = [finals[own] if t in stream.handed_on else result for t, own, result in ends]
    each_chunk, last_chunk = map(
        iter,
        Recording(g, call, steps, stacks, links).results(
            [tensor for tensor, only in zip(wanted, is_last, strict=True) if not only],
            [tensor for tensor, only in zip(wanted, is_last, strict=True) if only],
        ),
    )

    outputs = []
    for (declared, _, result), only in zip(ends, is_last, strict=True):
        if only:
            last = _stored_like(g, next(last_chunk), result)
            outputs.append(_as_held(g, last, stream.axes.get(declared)))
        else:
            sample = result.shape[1:] if result.shape[:1] == (batch,) else result.shape
            outputs.append(_swapped(g, g.reshape(next(each_chunk), (steps, batch, *sample))))
    return g.graph(inputs, outputs)


def _first(part: Carried) -> Tensor:
    values = part.first_values(part.before.shape)
    return constant(widen(values, part.before.quantization) if part.before.quantization else values)


def _stored_like(g: Builder, tensor: Tensor, like: Tensor) -> Tensor:
    if tensor.dtype != FLOAT32 or like.quantization is None:
        return tensor
    return as_declared(g, g.emit("quantize", tensor, grid=Grid.of(like)), like)
