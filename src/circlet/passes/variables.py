"""The tensors that stand for weights in training, and their way into a graph of primitives.

An adapter trains a part of a layer's weights, or a low-rank change to them. The layer becomes two,
one frozen and one small, so that no gradient is formed for the rest.

A weight that the graph only ever transposes, as it does ONNX's filters, is kept transposed, so that
no step pays for that. The variable's `axis_order` then says how.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from circlet.analysis.axes import axis_after
from circlet.analysis.branches import branch_input, factor_names
from circlet.ir import FLOAT32, INT32, Array, Graph, Node, Shape, Tensor, constant
from circlet.ir.blocks import Index
from circlet.ir.loop import OpenLoops, is_loop, reached_with_bodies
from circlet.ir.storage import real_part, real_values, stand_in
from circlet.ops import Builder, traits_of
from circlet.ops.activation import ACTIVATION, activation_of
from circlet.ops.dense import matmul
from circlet.ops.quantized import dequantize
from circlet.ops.tracing import Tracer, make_node
from circlet.passes.expansion import expand
from circlet.quant.codes import as_codes, grid_of_part
from circlet.quant.lowering import Simulation, rewritten_with_ranges
from circlet.quant.masters import as_if_stored, takes_codes, through_codes
from circlet.quant.ranges import before_layers
from circlet.quant.rounding import WeightGrid, pinned_weights, rounded, rounded_graph
from circlet.support.errors import UnsupportedError

Axes = tuple[int | None, ...]
"""For each axis of a rearranged weight, the stored axis that it is; None for those of size 1."""

Rewrite = Callable[[Graph, frozenset[Tensor]], Graph]
"""Takes the graph and the weights whose values it must not read."""


class Use(NamedTuple):
    """How layers read a stored weight."""

    op: str
    shape: Shape
    axes: Axes

    @property
    def channel_axis(self) -> int:
        axis = traits_of(self.op).channel_axis
        assert axis is not None
        return axis

    @property
    def channels(self) -> int:
        return self.shape[self.channel_axis]

    @property
    def is_pointwise(self) -> bool:
        """Whether the weight is a matrix of outputs by inputs, but for axes of size 1."""
        return self.channel_axis == 0 and all(size == 1 for size in self.shape[1:-1])

    def storage_order(self, rank: int) -> tuple[int, ...]:
        """The transpose of the stored weight that a reshape turns into the operand."""
        named = [axis for axis in self.axes if axis is not None]
        return (*named, *(axis for axis in range(rank) if axis not in named))


def _axes_after(node: Node, axes: Axes) -> Axes | None:
    traits = traits_of(node.op)
    if not (traits.changes_layout or traits.widens):
        return None
    named = [(own - len(axes), stored) for own, stored in enumerate(axes) if stored is not None]
    moved = {axis_after(node, own): stored for own, stored in named}
    return None if None in moved else tuple(map(moved.get, range(-node.output.rank, 0)))


def _is_plain_layer(node: Node, operand: Tensor) -> bool:
    traits = traits_of(node.op)
    if traits.layer_inputs != (0, 1, 2) or node.inputs.count(operand) > 1:
        return False
    if node.inputs[1] is not operand:
        return False
    # Groups and depth multipliers tie output channels to input channels unevenly.
    return traits.linear == "product" or node.operands[0].shape[-1] == operand.shape[-1]


def _captured_as(node: Node, tensor: Tensor) -> Tensor | None:
    """The tensor's place in a loop's body, if every step reads it whole and in no other way."""
    if not is_loop(node) or node.inputs.count(tensor) > 1:
        return None
    body: Graph = node.attrs["body"]
    index = node.inputs.index(tensor)
    return body.inputs[index] if index >= node.attrs["carries"] + node.attrs["sequences"] else None


def find_use(graph: Graph, weight: Tensor) -> tuple[Use, list[Node]] | None:
    """The layers that read a weight, if nothing else does and they all read it alike."""
    own: Axes = tuple(None if size == 1 else axis for axis, size in enumerate(weight.shape))
    pending, uses, layers = [(graph, weight, own)], set(), []
    while pending:
        within, tensor, axes = pending.pop()
        for node in within.consumers.get(tensor, ()):
            if _is_plain_layer(node, tensor):
                uses.add(Use(node.op, tensor.shape, axes))
                layers.append(node)
            elif inner := _captured_as(node, tensor):
                pending.append((node.attrs["body"], inner, axes))
            elif node.inputs[0] is tensor and (moved := _axes_after(node, axes)) is not None:
                pending.append((within, node.output, moved))
            else:
                return None
    return (uses.pop(), layers) if len(uses) == 1 else None


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return tuple(size if index == axis % len(shape) else n for index, n in enumerate(shape))


# A graph's declared shapes may be stale here, so the parts take theirs from the whole layer.
def _take(t: Tracer, x: Tensor, axis: int, channels: range) -> Tensor:
    if x.dtype != FLOAT32:
        x = t.add_node("DEQUANTIZE", [x], [Tensor(x.name, x.shape)])
    starts = constant(_resized((0,) * x.rank, axis, channels.start), INT32)
    sizes = constant(_resized((-1,) * x.rank, axis, len(channels)), INT32)
    part = Tensor(x.name, _resized(x.shape, axis, len(channels)))
    return t.add_node("SLICE", [x, starts, sizes], [part])


def _layer(t: Tracer, like: Node, channels: int, *inputs: Tensor | None, **attrs: object) -> Tensor:
    output = Tensor(like.output.name, _resized(like.output.shape, -1, channels))
    return t.add_node(like.op, inputs, [output], **{**like.attrs, **attrs})


@dataclass(frozen=True, eq=False)
class Adapter:
    weight: Tensor
    use: Use

    @property
    def parts(self) -> tuple[Tensor, ...]:
        """What trains, as callers see it."""
        raise NotImplementedError

    @property
    def variables(self) -> tuple[Tensor, ...]:
        """The same, as the graph reads it."""
        return self.parts

    def first_values(self, rng: "np.random.Generator") -> list[Array]:
        raise NotImplementedError

    def merged(self, index: Index, *values: Array) -> Array:
        """That block of the whole weight, given the parts."""
        raise NotImplementedError

    def split(self, graph: Graph, layer: Node) -> list[Node]:
        """The nodes that replace one of the weight's layers."""
        raise NotImplementedError

    def composed(self, g: Builder, frozen: Tensor) -> Tensor:
        """The whole weight in primitives, for a quantized layer, which must round it as one."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class SomeChannels(Adapter):
    channels: range
    holds_codes: bool = False
    """Its variable is int8, on the file's scales."""

    @property
    def axis(self) -> int:
        axis = self.use.axes[self.use.channel_axis]
        assert axis is not None
        return axis

    @property
    def _index(self) -> tuple[slice, ...]:
        return (*[slice(None)] * self.axis, slice(self.channels.start, self.channels.stop))

    @cached_property
    def parts(self) -> tuple[Tensor, ...]:
        name = f"{self.weight.name}[{self.channels.start}:{self.channels.stop}]"
        return (Tensor(name, _resized(self.weight.shape, self.axis, len(self.channels))),)

    @cached_property
    def variables(self) -> tuple[Tensor, ...]:
        part, order = self.parts[0], self.use.storage_order(self.weight.rank)
        variable = Tensor(part.name, tuple(part.shape[axis] for axis in order), axis_order=order)
        if self.holds_codes:
            variable = as_codes(variable, grid_of_part(self.weight, self.axis, self.channels))
        return (variable,)

    def own_values(self) -> Array:
        return real_values(self.weight)[self._index]

    def first_values(self, rng: "np.random.Generator") -> list[Array]:
        return [self.own_values()]

    def merged(self, index: Index, *values: Array) -> Array:
        block, axis, own = real_part(self.weight, index), self.axis, self.channels
        start, stop = max(index[axis].start, own.start), min(index[axis].stop, own.stop)
        if start < stop:
            trained = (
                *index[:axis],
                slice(start - own.start, stop - own.start),
                *index[axis + 1 :],
            )
            channels = slice(start - index[axis].start, stop - index[axis].start)
            block[(*[slice(None)] * axis, channels)] = values[0][trained]
        return block

    def composed(self, g: Builder, frozen: Tensor) -> Tensor:
        return self.joined(g, frozen, dequantize(g, self.variables[0]))

    def own_grid(self) -> WeightGrid:
        """In the variable's layout."""
        order = self.use.storage_order(self.weight.rank)
        return WeightGrid.of(self.weight).part(self.axis, self.channels).transposed(order)

    def joined(self, g: Builder, frozen: Tensor, values: Tensor) -> Tensor:
        """The whole weight, with `values` for the variable."""
        axis = self.axis - frozen.rank
        own = g.transpose(values, np.argsort(self.variables[0].axis_order or ()).tolist())
        before = g.slice(frozen, axis, 0, self.channels.start)
        after = g.slice(frozen, axis, self.channels.stop, None)
        return g.concatenate([part for part in (before, own, after) if part.size], axis)

    def split(self, graph: Graph, layer: Node) -> list[Node]:
        x, filters, bias = [*layer.operands, None][:3]
        assert x and filters
        t, results, axis = Tracer(), [], self.use.channel_axis
        is_depthwise = traits_of(layer.op).linear == "depthwise"
        before, after = range(self.channels.start), range(self.channels.stop, self.use.channels)
        for channels in filter(None, (before, self.channels, after)):
            if channels is self.channels:
                own = t.reshape(self.variables[0], _resized(filters.shape, axis, len(channels)))
            else:
                own = _take(t, filters, axis, channels)
            data = _take(t, x, -1, channels) if is_depthwise else x
            shift = _take(t, bias, -1, channels) if bias and bias.size else None
            results.append(_layer(t, layer, len(channels), data, own, shift))
        t.add_node("CONCATENATION", results, layer.outputs, axis=-1)
        return t.nodes


@dataclass(frozen=True, eq=False)
class LowRank(Adapter):
    """LoRA: the layer's weights are W + B A, and B starts at zero."""

    rank: int
    is_branch: bool = False
    """It is saved beside the weight, so it is neither merged with that nor rounded as that is."""

    @cached_property
    def parts(self) -> tuple[Tensor, ...]:
        a, b = factor_names(self.weight.name)
        outputs, inputs = self.use.shape[0], self.use.shape[-1]
        return Tensor(a, (self.rank, inputs)), Tensor(b, (outputs, self.rank))

    def first_values(self, rng: "np.random.Generator") -> list[Array]:
        a, b = self.parts
        return [rng.normal(0, a.shape[1] ** -0.5, a.shape), np.zeros(b.shape)]

    def merged(self, index: Index, *values: Array) -> Array:
        order, block = self.use.storage_order(self.weight.rank), real_part(self.weight, index)
        rows, columns = (order[:0], order) if self.use.axes[0] is None else (order[:1], order[1:])
        a = values[0].reshape(self.rank, *(self.weight.shape[axis] for axis in columns))
        a = a[(slice(None), *(index[axis] for axis in columns))].reshape(self.rank, -1)
        change = values[1][tuple(index[axis] for axis in rows)] @ a
        shaped = change.reshape([block.shape[axis] for axis in order])
        return np.asarray(block + shaped.transpose(np.argsort(order)))

    def composed(self, g: Builder, frozen: Tensor) -> Tensor:
        order, (a, b) = self.use.storage_order(frozen.rank), self.parts
        change = g.reshape(matmul(g, b, a), [frozen.shape[axis] for axis in order])
        return g.add(frozen, g.transpose(change, np.argsort(order).tolist()))

    def split(self, graph: Graph, layer: Node) -> list[Node]:
        t, outputs, between = Tracer(), self.use.shape[0], self.use.shape[1:-1]
        a, b = (t.reshape(x, (x.shape[0], *between, x.shape[1])) for x in self.parts)
        linear = {ACTIVATION: "NONE"}
        x = branch_input(graph, layer) if self.is_branch else layer.operands[0]
        narrow = _layer(t, layer, self.rank, x, a, **linear)
        strides = {name: 1 for name in layer.attrs if name.startswith("stride")}
        change = _layer(t, layer, outputs, narrow, b, **strides, **linear)
        frozen = _layer(t, layer, outputs, *layer.inputs, **linear)
        t.add_node("ADD", [frozen, change], layer.outputs, **{ACTIVATION: activation_of(layer)})
        return t.nodes


def is_branch(variable: Tensor | Adapter | None) -> bool:
    return isinstance(variable, LowRank) and variable.is_branch


@dataclass(frozen=True, eq=False)
class Variables:
    weights: Mapping[Tensor, Tensor | Adapter] = field(default_factory=dict)
    simulation: Simulation = field(default_factory=Simulation)


def _storage_order(graph: Graph, weight: Tensor) -> tuple[int, ...] | None:
    reader = graph.sole_consumer(weight)
    if reader is None or reader.op != "TRANSPOSE" or len(reader.operands) != 2:
        return None
    listed = reader.operands[1].data
    order = (
        tuple(listed.ravel().tolist()) if listed is not None and listed.dtype.kind == "i" else ()
    )
    return order if weight.rank and sorted(order) == list(range(weight.rank)) else None


def make_variable(graph: Graph, weight: Tensor) -> Tensor:
    order = _storage_order(graph, weight)
    shape = tuple(weight.shape[axis] for axis in order or range(weight.rank))
    return Tensor(weight.name, shape, axis_order=order)


def in_file_layout(variable: Tensor, values: Array) -> Array:
    """A view of a variable's flat values in the shape of its weight."""
    shaped = values.reshape(variable.shape)
    return shaped.transpose(np.argsort(variable.axis_order)) if variable.axis_order else shaped


def _with_adapters(graph: Graph, variables: Variables) -> Graph:
    # A weight that only the tail reads is not in the graph, and stays as it is.
    read = (each for weight, each in variables.weights.items() if weight in graph.consumers)
    adapters = [each for each in read if isinstance(each, Adapter)]
    if not adapters:
        return Graph(graph.inputs, graph.outputs, graph.nodes)
    loops, split = OpenLoops(graph), dict[Node, list[Node]]()
    for adapter in adapters:
        found = find_use(loops.flat, adapter.weight)
        if found is None or found[0] != adapter.use:
            raise UnsupportedError(f"at these shapes {adapter.weight.name!r} can only train whole")
        split |= {layer: adapter.split(loops.flat, layer) for layer in found[1]}
    return Graph(graph.inputs, graph.outputs, loops.nodes_with(split))


def with_variables(graph: Graph, variables: Variables) -> Graph:
    """A transposed variable is turned back first, which cancels the graph's own transpose."""
    whole = {weight: each for weight, each in variables.weights.items() if isinstance(each, Tensor)}
    replacements, turns = dict(whole), []
    for weight, variable in whole.items():
        if variable.axis_order:
            replacements[weight] = Tensor(weight.name, weight.shape)
            back = constant(np.argsort(variable.axis_order), INT32)
            turns.append(make_node("TRANSPOSE", (variable, back), (replacements[weight],)))
    replaced = _with_adapters(graph, variables).with_tensors(replacements)
    return Graph(replaced.inputs, replaced.outputs, (*turns, *replaced.nodes)).pruned()


def _holds_codes(variable: Tensor | Adapter) -> bool:
    """Then it needs no rounding: they are the ones that will be saved."""
    held = variable.variables[0] if isinstance(variable, Adapter) else variable
    return held.quantization is not None


def _as_saved(g: Builder, weight: Tensor, variable: Tensor | Adapter, is_pinned: bool) -> Tensor:
    """A weight in training as saving would round it; in the variable's layout, if it has one."""
    g.scope, unchanged = weight.name, tuple(range(weight.rank))
    if isinstance(variable, Adapter):
        master = variable.composed(g, dequantize(g, stand_in(weight)))
        if _holds_codes(variable):
            return master
        return as_if_stored(g, master, weight, unchanged, is_pinned)
    if _holds_codes(variable):
        return dequantize(g, variable)
    return as_if_stored(g, variable, weight, variable.axis_order or unchanged, is_pinned)


def _from_codes(g: Builder, weight: Tensor, variable: Tensor | Adapter) -> Tensor:
    """As `_as_saved`, for integer layers. Channels that do not train are left as they lie."""
    g.scope, grid = weight.name, WeightGrid.of(weight)
    if isinstance(variable, Tensor):
        order = variable.axis_order or range(weight.rank)
        return through_codes(g, variable, weight, grid.transposed(order))
    frozen = dequantize(g, rounded(weight))
    if isinstance(variable, SomeChannels):
        own = through_codes(g, variable.variables[0], weight, variable.own_grid())
        return variable.joined(g, frozen, own)
    return through_codes(g, variable.composed(g, frozen), weight, grid)


def with_rounded_variables(
    graph: Graph, variables: Variables
) -> tuple[Graph, Callable[[Graph], Graph]]:
    """For a float graph: `with_variables`, and the function that expands it or a rewrite of it.

    Weights that the file stores in a narrower type are rounded on their way into the graph."""
    g, weights, as_saved = Builder(), dict(variables.weights), {}
    pinned = pinned_weights(graph)
    for weight, variable in variables.weights.items():
        if weight.storage.is_narrow and not is_branch(variable):
            values = _as_saved(g, weight, variable, weight in pinned)
            order = variable.axis_order if isinstance(variable, Tensor) else None
            weights[weight] = holder = Tensor(weight.name, values.shape, axis_order=order)
            as_saved[holder] = values
    expanding = partial(expand, replacements=as_saved, start=tuple(g.nodes))
    graph = rounded_graph(graph, except_for=weights)
    return with_variables(graph, replace(variables, weights=weights)), expanding


def _masters(g: Builder, graph: Graph, variables: Variables) -> dict[Tensor, Tensor]:
    """What stands in for each weight in training, or for its transpose."""
    replacements, pinned = {}, pinned_weights(graph)
    for weight, variable in variables.weights.items():
        if takes_codes(weight) and weight not in pinned and not _holds_codes(variable):
            values = _from_codes(g, weight, variable)
        else:
            values = _as_saved(g, weight, variable, weight in pinned)
        reader = graph.sole_consumer(weight)
        order = variable.axis_order if isinstance(variable, Tensor) else None
        if order and reader and _transposes_to(reader.operands[-1], order):
            replacements[reader.output] = values
        else:
            back = np.argsort(order or range(weight.rank))
            replacements[weight] = g.transpose(values, back.tolist())
    return replacements


def _transposes_to(listed: Tensor, order: tuple[int, ...]) -> bool:
    return listed.data is not None and tuple(listed.data.ravel().tolist()) == order


def expand_quantized(graph: Graph, variables: Variables, rewrite: Rewrite) -> Graph:
    g, simulation = Builder(), variables.simulation
    replacements = _masters(g, graph, variables)
    kept = (node for node in graph.nodes if replacements.keys().isdisjoint(node.outputs))
    graph = replace(graph, nodes=tuple(kept))

    def primitives(graph: Graph, simulation: Simulation) -> Graph:
        carried = [tensor for tensor in graph.inputs if tensor.name in simulation.changing]
        changing = frozenset(t.name for t in reached_with_bodies(graph, [*replacements, *carried]))
        simulation = replace(simulation, changing=changing)
        if not (carried or simulation.reads_all_rows):  # what is carried, a loop will learn
            varying = (t.name for t in graph.downstream_of(graph.inputs))
            in_integers = changing.intersection(varying)
            inner = in_integers.intersection(t.name for t in before_layers(graph))
            simulation = replace(simulation, in_integers=in_integers, inner=inner)
        return expand(graph, replacements, simulation, g.nodes)

    plain = primitives(graph, simulation)  # an invalid model is reported in its own terms
    if not any(node.op == "TRANSPOSE" for node in graph.nodes):
        return plain
    graph = rounded_graph(graph, except_for=replacements)
    trained = frozenset(replacements)
    return primitives(*rewritten_with_ranges(graph, simulation, lambda old: rewrite(old, trained)))
