"""A detector's head: its class layers, and all that depends on the number of classes.

The classes are followed back from the table of scores. A background counts as one of them here.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from circlet.analysis.axes import axis_after, values_after
from circlet.analysis.detector import Detector, require_detector
from circlet.analysis.head import Axes, ClassConstant, ConstantSearch, matrix_axis
from circlet.analysis.resizing import Runs
from circlet.ir import Array, Graph, Model, Node, Tensor, constant
from circlet.ir.storage import real_values
from circlet.ops import traits_of
from circlet.ops.activation import activation_of
from circlet.ops.shortlists import DETECTION
from circlet.ops.tracing import folded_values
from circlet.support.errors import UnsupportedError

Place = tuple[int, tuple[int, ...]]
"""An axis, and where the runs of classes begin along it."""


@dataclass
class ClassLayers:
    detector: Detector
    layers: list[Node] = field(default_factory=list)
    axes: Axes = field(default_factory=dict)
    runs: Runs = field(default_factory=dict)
    """For the layers' results and what follows, and for each form of their constants."""
    constants: list[ClassConstant] = field(default_factory=list)
    logits: set[Tensor] = field(default_factory=set)
    probabilities: set[Tensor] = field(default_factory=set)
    turning: list[Node] = field(default_factory=list)
    """As `Resizing.turning`."""

    @property
    def run_length(self) -> int:
        return self.detector.classes + self.detector.has_background

    def has_only_classes(self, tensor: Tensor) -> bool:
        runs = self.runs.get(tensor)
        return bool(runs and len(runs) * self.run_length == tensor.shape[self.axes[tensor]])

    def blank_classes(self) -> Array:
        """A mask of the objects' classes whose weights are still zero, or the background's."""
        first, is_blank = int(self.detector.has_background), np.ones(self.detector.classes, bool)
        for _, weight, forms in (each for each in self.constants if each.role == "matrix"):
            values = real_values(weight)
            if weight not in forms:
                is_blank &= not values.any()
                continue
            rows = np.moveaxis(values, forms[weight], 0).reshape(values.shape[forms[weight]], -1)
            for start in self.runs[weight]:
                own = rows[start + first : start + self.run_length]
                is_blank &= ~own.any(1) | (bool(first) & (own == rows[start]).all(1))
        return is_blank


def cut_positions(node: Node, axis: int) -> list[list[int]]:
    """For each output of a slice or a split, the positions that it takes along an axis."""
    index = traits_of(node.op).data_input
    x = node.operands[index]
    positions = np.arange(x.shape[axis], dtype=np.int32).reshape(-1, *[1] * (-axis - 1))
    inputs = list(node.inputs)
    inputs[index] = constant(np.broadcast_to(positions, x.shape))
    return [
        np.flatnonzero(np.bincount(part.ravel())).tolist() for part in folded_values(node, inputs)
    ]


class _Search:
    def __init__(self, model: Model, graph: Graph) -> None:
        self._model, self._graph = model, graph
        self._varying = values_after(graph, graph.inputs)
        self._found = ClassLayers(require_detector(graph, model.label))
        self._length = self._found.run_length
        self._path: list[Node] = []

    def _refusal(self, why: str) -> UnsupportedError:
        return UnsupportedError(f"{self._model.label} cannot get other classes: {why}")

    def _obstacle(self, node: Node) -> UnsupportedError:
        count = self._found.detector.classes
        return self._refusal(
            f"{node.describe()} is made for the {count} that it has; train it with those, or "
            "export it again with the new number"
        )

    def class_layers(self) -> ClassLayers:
        found, (scores, is_transposed) = self._found, self._found.detector.score_table
        axis = -2 if is_transposed else -1
        found.axes[scores], found.runs[scores] = axis, (scores.shape[axis] - self._length,)
        for node in reversed(self._graph.nodes):
            if not found.axes.keys().isdisjoint(node.outputs):
                self._follow_back(node)
        self._check_other_readers()
        squashed = [node.output for node in self._path if traits_of(node.op).squashes]
        found.probabilities = self._graph.downstream_of(squashed) & found.axes.keys()
        found.logits = found.axes.keys() - found.probabilities
        self._find_constants()
        return found

    def _follow_back(self, node: Node) -> None:
        found = self._found
        out = next(tensor for tensor in node.outputs if tensor in found.axes)
        data = [tensor for tensor in node.operands if tensor in self._varying]
        if traits_of(node.op).linear:
            is_plain = data == node.operands[:1] and activation_of(node) == "NONE"
            if not is_plain or found.axes[out] != -1 or not matrix_axis(node, is_any_size=True):
                raise self._refusal(
                    f"its scores come from {node.describe()}, which is no plain dense or "
                    "convolution layer with a channel for each class"
                )
            found.layers.append(node)
            return
        places = self._places_before(node, out, data)
        if not places or activation_of(node) != "NONE":
            raise self._obstacle(node)
        for tensor, (axis, runs) in places.items():
            known = found.axes.setdefault(tensor, axis), found.runs.setdefault(tensor, runs)
            if known != (axis, runs) or tensor not in self._varying:
                raise self._obstacle(node)
        self._path.append(node)

    def _places_before(self, node: Node, out: Tensor, data: list[Tensor]) -> dict[Tensor, Place]:
        """Empty if the classes cannot be followed through the node."""
        traits, axis, runs = traits_of(node.op), self._found.axes[out], self._found.runs[out]
        x = node.operands[traits.data_input]
        if traits.movement == "reshape":
            place = self._before_reshape(x, out)
            if place and place[0] == -x.rank and x.rank > 2 and x.shape[-1] == 1:
                self._found.turning.append(node)  # the first axis is the batch, and no class
                place = (-1, (0,))
            return {x: place} if place else {}
        if traits.movement == "transpose":
            before = {axis_after(node, each): each for each in range(-x.rank, 0)}
            return {x: (before[axis], runs)} if axis in before else {}
        if traits.movement == "join" and x.rank == out.rank:
            if node.attrs["axis"] % out.rank == axis % out.rank:
                return self._among_parts(node.operands, axis, runs)
            return dict.fromkeys(node.operands, (axis, runs))
        if traits.movement == "cut" and x.rank == out.rank:
            taken = cut_positions(node, axis)[node.outputs.index(out)]
            is_one_stretch = taken == list(range(taken[0], taken[0] + out.shape[axis]))
            return {x: (axis, tuple(taken[start] for start in runs))} if is_one_stretch else {}
        keeps_places = traits.is_elementwise or traits.is_softmax or traits.widens
        if keeps_places and len(data) == 1 and data[0].shape == out.shape:
            return {data[0]: (axis, runs)}
        return {}

    def _before_reshape(self, x: Tensor, out: Tensor) -> Place | None:
        """The classes keep their distance in memory, and every row of the axis must be alike."""
        axis, runs = self._found.axes[out], self._found.runs[out]
        stride = math.prod(out.shape[axis:][1:])
        row = np.full(out.shape[axis], -1)
        for start in runs:
            row[start : start + self._length] = np.arange(self._length)
        classes = np.tile(row, math.prod(out.shape[:axis]))
        for candidate in range(-1, -x.rank - 1, -1):
            if math.prod(x.shape[candidate:][1:]) == stride:
                rows = classes.reshape(-1, x.shape[candidate])
                if (rows == rows[0]).all():
                    return candidate, tuple(np.flatnonzero(rows[0] == 0).tolist())
        return None

    def _among_parts(
        self, parts: list[Tensor], axis: int, runs: tuple[int, ...]
    ) -> dict[Tensor, Place]:
        places, offset = {}, 0
        for part in parts:
            own = tuple(start - offset for start in runs if 0 <= start - offset < part.shape[axis])
            if own and own[-1] + self._length > part.shape[axis]:
                return {}
            if own:
                places[part] = (axis, own)
            offset += part.shape[axis]
        return places

    def _check_other_readers(self) -> None:
        """They may only cut out what lies between the classes."""
        axes, followed = self._found.axes, set(self._path)
        for node in self._graph.nodes:
            traits, read = traits_of(node.op), [x for x in node.operands if x in axes]
            if not read or traits.reads_shape or node.op == DETECTION:
                continue
            if traits.movement != "cut":
                if node not in followed:
                    raise self._obstacle(node)
                continue
            runs = self._found.runs[read[0]]
            classes = {start + each for start in runs for each in range(self._length)}
            for out, taken in zip(node.outputs, cut_positions(node, axes[read[0]]), strict=True):
                if out not in axes and not classes.isdisjoint(taken):
                    raise self._obstacle(node)

    def _find_constants(self) -> None:
        """Only the last bias on a score's way is called so, since it alone sets the start."""
        found, has_bias = self._found, set[Tensor]()
        search = ConstantSearch(self._model, self._graph, {*found.layers, *self._path})
        for node in (*self._path, *found.layers):
            out = next(tensor for tensor in node.outputs if tensor in found.axes)
            is_layer = node in found.layers
            own = search.of_layer(node) if is_layer else search.of_later(node, found.axes[out])
            if out in has_bias or any(each.role == "bias" for each in own):
                has_bias.update(node.operands)
            elif is_layer:
                raise self._refusal(f"{node.describe()} has no bias, to make new classes rare")
            for each in own:
                is_earlier = each.role == "bias" and out in has_bias
                self._add(node, each._replace(role="shift") if is_earlier else each, out)

    def _add(self, node: Node, new: ClassConstant, result: Tensor) -> None:
        """The scales of a feature pyramid may share their constants."""
        found = self._found
        for form, axis in new.forms.items():
            found.axes[form] = axis
            if found.runs.setdefault(form, found.runs[result]) != found.runs[result]:
                raise self._obstacle(node)
        for known in found.constants:
            if known.weight is new.weight:
                known.forms.update(new.forms)
                return
        found.constants.append(new)


def find_class_layers(model: Model, graph: Graph) -> ClassLayers:
    """`graph` is the model's own, or another translation of its file."""
    return _Search(model, graph).class_layers()
