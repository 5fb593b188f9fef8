"""A classifier's head: its last layer, and all that depends on the number of classes.

This one finder serves every format. It only says where the classes are; `tools.heads` and
`formats.onnx.head` resize what it found.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from circlet.analysis.axes import after_reshape, axis_after, values_after
from circlet.analysis.obstacles import find_obstacles
from circlet.analysis.state import state_outputs
from circlet.analysis.tail import is_real, without_state_outputs, without_tail
from circlet.ir import Array, Graph, Model, Node, Shape, Tensor
from circlet.ir.storage import real_values
from circlet.ir.tensor import is_made_by_importer, is_stored
from circlet.ops.activation import CLAMPS, activation_of
from circlet.ops.registry import COMPOSITES, traits_of
from circlet.support.errors import UnsupportedError, setting

Axes = dict[Tensor, int]
"""The axis that counts the classes, from the end."""


class ClassConstant(NamedTuple):
    """A constant that holds something for each class."""

    role: Literal["matrix", "scale", "bias", "shift", "filler"]
    """A filler is the zeros that stand for a bias which the layer does not have. A shift is a bias
    before a detector's last."""
    weight: Tensor
    """As it is stored."""
    forms: Axes
    """The operand, then what it is rearranged from, as far back as the classes have one axis."""


@dataclass(frozen=True)
class Head:
    layer: Node
    axes: Axes
    """Of the layer's result, and of those after it that still have a value for each class."""
    constants: list[ClassConstant]
    """The matrix comes first."""
    is_clamped: bool
    """Whether a ReLU or the like follows the layer."""

    @property
    def classes(self) -> int:
        return self.layer.output.shape[-1]

    @property
    def features(self) -> int:
        return self.layer.operands[1].size // self.classes

    def blank_classes(self) -> Array:
        """A mask of those whose weights are still zero, as in a new or grown head."""
        _, matrix, forms = self.constants[0]
        if matrix.blocks:  # no new head is, and its floats would be large
            return np.zeros(self.classes, bool)
        values = real_values(matrix)
        if matrix not in forms:
            return np.full(self.classes, not values.any())
        return np.asarray(~np.moveaxis(values, forms[matrix], 0).reshape(self.classes, -1).any(1))


def find_head(model: Model, graph: Graph) -> Head:
    """`graph` is the model's own, or another translation of its file."""
    graph = without_state_outputs(without_tail(graph))
    if len(graph.outputs) != 1:
        raise UnsupportedError(
            f"{model.label} has {len(graph.outputs)} outputs; a head can be replaced only in a "
            "model with one"
        )
    head = _Search(model, graph).head()
    if head.is_clamped and not any(each.role == "bias" for each in head.constants):
        raise UnsupportedError("the head has a ReLU and no bias, so new classes could not learn")
    return head


def first_result(graph: Graph) -> Tensor:
    """What an added head reads: the first output that does not hand on state."""
    state = state_outputs(graph)
    return next((tensor for tensor in graph.outputs if tensor not in state), graph.outputs[0])


def why_no_added_head(model: Model) -> str | None:
    """If it is the model's tail that stands in the way."""
    graph = model.graph
    result, network = first_result(graph), without_tail(graph)
    if network is graph or (is_real(result) and result.rank > 1 and not find_obstacles(graph)):
        return None
    return (
        "it ends in labels, a choice or sampling, and not in features that a head could be added "
        "to; train it with the classes that it has, or export it again with the new number"
    )


def through_tail(model: Model, graph: Graph, classes: int, labels: Iterable[Tensor] = ()) -> Head:
    """The head, with the tail's tensors that count the classes too, if that can take `classes`.

    `labels` are the results of the look-ups whose lists the caller rewrites.
    """
    head, network = find_head(model, graph), set(without_tail(graph).nodes)
    axes, lookups = dict(head.axes), set(replace(graph, outputs=tuple(labels)).pruned().nodes)
    after = values_after(graph, head.layer.outputs)
    for node in graph.pruned().nodes:
        if node in network or after.isdisjoint(node.outputs):
            continue
        scores = [tensor for tensor in node.operands if tensor in axes]
        if not scores:  # the classes are chosen by now
            fits = node in lookups or _passes_choice_on(node)
        elif _chooses_class(node, axes[scores[0]]):
            fits = classes >= max(2, node.output.shape[-1] if len(node.outputs) > 1 else 0)
        else:
            moved = _axis_after(node, scores[0], axes[scores[0]]) if node.op in COMPOSITES else None
            fits = moved is not None and _has_no_table(graph, node)
            axes[node.output] = moved or -1
        if not fits:
            raise UnsupportedError(
                f"{model.label} cannot get a head for {classes} classes: after its last layer, "
                f"{node.describe()} is made for the {head.classes} that it has"
            )
    return replace(head, axes=axes)


def _chooses_class(node: Node, axis: int) -> bool:
    traits, x = traits_of(node.op), node.operands[0]
    if traits.shortlists:
        return traits.works_along == (axis,)
    listed = _integers(node.operands[1]) if traits.chooses else None
    return listed is not None and listed[0] % x.rank - x.rank == axis


def _has_no_table(graph: Graph, node: Node) -> bool:
    varying = graph.downstream_of(graph.inputs)
    is_listed = (tensor.size > 1 for tensor in node.operands if tensor not in varying)
    return not (traits_of(node.op).is_elementwise and any(is_listed))


def _passes_choice_on(node: Node) -> bool:
    """Arithmetic on a class's index, or a test of it, would count on the old classes."""
    traits = traits_of(node.op)
    is_lookup = traits.movement == "gather"
    return (bool(traits.movement) and not is_lookup) or traits.selects or traits.casts


def _after_reshape(axis: int, old: Shape, new: Shape) -> int | None:
    """A single class could be any axis of size 1. It stays last, or else stays in its place."""
    place = axis % len(old)
    if axis != -1 and old[: place + 1] == new[: place + 1]:
        return place - len(new)
    return after_reshape(axis, old, new)


def _integers(tensor: Tensor) -> list[int] | None:
    return None if tensor.data is None else tensor.data.ravel().tolist()


def _after_reduction(node: Node, axis: int) -> int | None:
    x, listed = node.operands[0], _integers(node.operands[1])
    reduced = {each % x.rank - x.rank for each in listed or ()}
    if listed is None or axis in reduced:
        return None
    return axis if node.output.rank == x.rank else axis + sum(each > axis for each in reduced)


def _axis_after(node: Node, x: Tensor, axis: int) -> int | None:
    """Where the classes of `x` are in the node's output, if they are all there."""
    traits, out = traits_of(node.op), node.output
    moved: int | None = None
    if traits.movement == "reshape":
        moved = _after_reshape(axis, x.shape, out.shape)
        if moved == -out.rank and -axis < x.rank and out.rank > 1:
            return None  # a single class was squeezed out, and this is a batch of one
    elif traits.movement == "transpose":
        moved = axis_after(node, axis)
    elif traits.reduces:
        moved = _after_reduction(node, axis)
    elif traits.is_elementwise or traits.is_softmax:
        moved = axis
    elif traits.pools or traits.resizes:
        moved = axis if axis == -1 else None
    elif _picks_positions(node):
        moved = None if node.attrs.get("axis", 0) % x.rank == axis % x.rank else axis
    elif _pads_or_slices(node) and out.rank == x.rank:
        starts = node.operands[1].data
        is_whole = starts is not None and len(starts) == x.rank and not starts[axis].any()
        moved = axis if is_whole else None
    return moved if moved and out.shape[moved] == x.shape[axis] else None


def _pads_or_slices(node: Node) -> bool:
    """As a pooling does that is spelled out."""
    traits = traits_of(node.op)
    listed = [node.operands[index] for index in traits.per_axis_inputs]
    is_fixed = bool(listed) and all(each.data is not None and each.rank for each in listed)
    return traits.movement in ("pad", "cut") and is_fixed


def _picks_positions(node: Node) -> bool:
    """As a resize does that is spelled out."""
    if traits_of(node.op).movement != "gather" or "axis" not in node.attrs:
        return False
    indices = node.operands[1]
    return indices.is_constant and indices.rank == 1


def _may_follow_head(node: Node) -> bool:
    """A new head gives zeros, and gradients must reach it from there."""
    traits = traits_of(node.op)
    is_neutral = traits.changes_layout or traits.widens or _pads_or_slices(node)
    is_activation = traits.is_softmax or traits.squashes or node.op in CLAMPS
    has_slope = traits.has_slope_at_zero or traits.pools or traits.arithmetic is not None
    return is_neutral or is_activation or has_slope or traits.resizes or _picks_positions(node)


def matrix_axis(node: Node, is_any_size: bool = False) -> int | None:
    """The classes' axis in the weights, if the node is a layer that mixes only channels, or else
    all of them under a window that `is_any_size`."""
    traits = traits_of(node.op)
    if traits.linear == "product" and node.operands[1].rank == 2:
        is_by_row = traits.channel_axis == 0 or node.attrs.get("adjoint_rhs")
        return -2 if is_by_row else -1
    if traits.linear == "convolution" and traits.channel_axis == traits.data_input == 0:
        x, weights = node.operands[:2]
        fits = is_any_size or all(size == 1 for size in weights.shape[1:-1])
        return -weights.rank if fits and weights.shape[-1] == x.shape[-1] else None
    return None


class _Search:
    def __init__(self, model: Model, graph: Graph) -> None:
        self._model, self._label, self._graph = model, model.label, graph
        self._varying = values_after(graph, graph.inputs)

    def head(self) -> Head:
        layer, path = self._last_layer()
        after = values_after(self._graph, layer.outputs)
        tail = [n for n in self._graph.nodes if n is not layer and not after.isdisjoint(n.outputs)]
        axes, statistics = self._follow_classes(layer, tail, path)
        search = ConstantSearch(self._model, self._graph)
        if search.is_fixed_transform(layer):
            raise self._no_head(layer)
        constants = search.of_layer(layer)
        for node in tail:
            if node.output not in statistics:
                constants += search.of_later(node, axes[node.output])
        return Head(layer, axes, constants, any(map(self._clamps, (layer, *path))))

    def _clamps(self, node: Node) -> bool:
        is_bound = traits_of(node.op).arithmetic == "bound" and len(self._data(node)) == 1
        return is_bound or node.op in CLAMPS or activation_of(node) in CLAMPS

    def _no_head(self, node: Node | None) -> UnsupportedError:
        add = setting("add_head", ..., python="circlet.add_head")
        advice = why_no_added_head(self._model) or f"to give it a head, use {add}"
        return UnsupportedError(
            f"{self._label} does not end in a dense or 1x1 convolution layer that gives one score "
            f"per class; going back from its output, the first other operator is "
            f"{node.describe() if node else 'the input'}; {advice}"
        )

    def _data(self, node: Node) -> list[Tensor]:
        return [tensor for tensor in node.operands if tensor in self._varying]

    def _last_layer(self) -> tuple[Node, list[Node]]:
        """The layer, and the nodes that hand its scores on to the output."""
        path: list[Node] = []
        node = self._graph.producers.get(self._graph.outputs[0])
        while node and _may_follow_head(node):
            data = self._data(node)
            # Scores meet each other only in a spelled-out log-softmax, pooling or resize.
            may_meet = traits_of(node.op).arithmetic in ("shift", "bound")
            if not data or (len(data) > 1 and not may_meet):
                break
            path.append(node)
            node = self._graph.producers.get(data[0])
        if node is None or matrix_axis(node) is None or self._data(node) != node.operands[:1]:
            joins = (each for each in path if len(self._data(each)) > 1)
            raise self._no_head(next(joins, node))
        return node, path

    def _follow_classes(
        self, layer: Node, tail: list[Node], path: list[Node]
    ) -> tuple[Axes, set[Tensor]]:
        """Also the tensors in which the classes have been reduced to one value."""
        axes, statistics = {layer.output: -1}, set[Tensor]()
        for node in tail:
            traits, data = traits_of(node.op), self._data(node)
            scores = [tensor for tensor in data if tensor not in statistics]
            if len(node.outputs) != 1 or not all(tensor in axes for tensor in scores):
                raise self._no_head(node)
            moved = {_axis_after(node, tensor, axes[tensor]) for tensor in scores}
            if len(moved) == 1 and (axis := moved.pop()):
                axes[node.output] = axis
            elif node not in path and (traits.reduces or not scores):
                statistics.add(node.output)
            else:
                raise self._no_head(node)
        return axes, statistics


class ConstantSearch:
    """Finds the constants of a head's nodes. Only `sharers` may have one in common."""

    def __init__(self, model: Model, graph: Graph, sharers: Collection[Node] = ()) -> None:
        self._graph, self._sharers = graph, sharers
        self._parameters: Mapping[str, Tensor] = model.parameters
        self._varying = values_after(graph, graph.inputs)

    def _matrix(self, layer: Node) -> ClassConstant:
        axis = matrix_axis(layer, is_any_size=True) or -1
        return ClassConstant("matrix", *self._stored(layer.operands[1], axis))

    def is_fixed_transform(self, layer: Node) -> bool:
        return self._matrix(layer).weight.name not in self._parameters

    def of_layer(self, layer: Node) -> list[ClassConstant]:
        found = [self._matrix(layer)]
        for bias in layer.operands[2:]:
            is_made = bias.role == "fixed" and not is_stored(bias)
            if is_made and bias.data is not None and not bias.data.any():
                found.append(ClassConstant("filler", bias, {bias: -1}))
            elif bias.size:
                found.append(self._learned("bias", bias, -1))
        return found

    def of_later(self, node: Node, axis: int) -> list[ClassConstant]:
        traits = traits_of(node.op)
        if not traits.is_elementwise:
            return []
        classes = node.output.shape[axis]
        return [
            self._learned("bias" if traits.arithmetic == "shift" else "scale", operand, axis)
            for operand in node.operands
            if operand not in self._varying and operand.rank >= -axis
            if operand.shape[axis] == classes and (classes > 1 or self._is_bias(operand))
        ]

    def _is_bias(self, operand: Tensor) -> bool:
        """For a single class, only the importer can tell a bias from any other number."""
        while source := self._source(operand):
            operand = source
        return operand.role == "bias"

    def _learned(self, role: Literal["scale", "bias"], operand: Tensor, axis: int) -> ClassConstant:
        weight, forms = self._stored(operand, axis)
        if weight.name not in self._parameters:
            raise UnsupportedError(f"the constant {weight.name!r} after the head is not a weight")
        return ClassConstant(role, weight, forms)

    def _source(self, tensor: Tensor) -> Tensor | None:
        """The constant that this one is another form of."""
        node = self._graph.producers.get(tensor)
        if node is None:
            return None
        traits = traits_of(node.op)
        is_gemm_factor = node.op == "MUL" and is_made_by_importer(node.operands[1])
        is_form = traits.changes_layout or traits.widens or traits.casts or is_gemm_factor
        return node.operands[0] if is_form else None

    def _stored(self, operand: Tensor, axis: int) -> tuple[Tensor, Axes]:
        tensor, forms = operand, {operand: axis}
        chain = [operand]
        while source := self._source(tensor):
            if tensor in forms and (earlier := self._axis_before(tensor, source, forms[tensor])):
                forms[source] = earlier
            chain.append(tensor := source)
        if not tensor.is_constant:
            raise UnsupportedError(f"the head's weight {operand.name!r} is computed, not stored")
        if not (all(map(self._graph.sole_consumer, chain)) or self._serves_only_sharers(tensor)):
            raise UnsupportedError(f"the head shares its weight {tensor.name!r} with another layer")
        return tensor, forms

    def _serves_only_sharers(self, tensor: Tensor) -> bool:
        return tensor not in self._graph.outputs and all(
            reader in self._sharers
            or (self._source(reader.output) is tensor and self._serves_only_sharers(reader.output))
            for reader in self._graph.consumers[tensor]
        )

    def _axis_before(self, tensor: Tensor, source: Tensor, axis: int) -> int | None:
        node = self._graph.producers[tensor]
        if traits_of(node.op).movement == "transpose":
            order = _integers(node.operands[1])
            return order[axis] % source.rank - source.rank if order else None
        return _after_reshape(axis, tensor.shape, source.shape)
