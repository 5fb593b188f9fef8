"""Finding the nodes that together stand for one float operator."""

from collections import defaultdict
from dataclasses import dataclass, field

from circlet.formats.onnx import protos
from circlet.formats.onnx.integer.forms import DYNAMIC, Form, Steps, form_of
from circlet.formats.onnx.messages import GraphProto, NodeProto, TensorProto
from circlet.formats.onnx.qdq.scales import COPYING_STEPS, KEEPING_STEPS, QUANTIZE, is_qdq

LATER_SCALES = (4, 5)
SOFTMAX_ON_ONE_AXIS_SINCE = 13

Place = tuple[int, int]
"""A node, by its index in the graph, and a position among its inputs."""


@dataclass
class Site:
    form: Form
    nodes: list[int]
    """By index. The operator comes first, and the node that gives the result last."""
    inputs: dict[int, str]
    """By the form's positions. Those that are absent are left out."""
    scales: dict[int, Place] = field(default_factory=dict)
    """Where other nodes hold what the form counts as inputs."""
    shared: list[int] = field(default_factory=list)
    """The products of scales, which several sites may read."""
    has_folded_scales: bool = False
    """An optimizer has multiplied the weight's scale by that of the data."""


def _grid_of(qdq: NodeProto) -> tuple[str, str]:
    return qdq.input[1], [*qdq.input, ""][2]


class _Finder:
    def __init__(self, graph: GraphProto, opset: int) -> None:
        self._nodes, self._opset = list(graph.node), opset
        self._stored = protos.stored_tensors(graph)
        self._outputs = {value.name for value in graph.output}
        self._producers = {name: i for i, node in enumerate(self._nodes) for name in node.output}
        self._readers: dict[str, list[int]] = defaultdict(list)
        for index, node in enumerate(self._nodes):
            for name in protos.names_read(node):
                self._readers[name].append(index)
        self._grids: dict[str, tuple[str, str]] = {}
        """For bytes, the names of their scale and zero point."""

    def _producer(self, name: str, op_type: str) -> NodeProto | None:
        node = self._nodes[self._producers[name]] if name in self._producers else None
        return node if node and protos.is_standard(node, op_type) else None

    def _sole_reader(self, index: int, op_type: str, inputs: int) -> int | None:
        name = self._nodes[index].output[0]
        if name in self._outputs or len(self._readers[name]) != 1:
            return None
        reader = self._nodes[self._readers[name][0]]
        is_whole = len(reader.input) == inputs and len(reader.output) == 1
        return self._readers[name][0] if is_whole and protos.is_standard(reader, op_type) else None

    def _factors(self, index: int, position: int) -> list[Place]:
        """What a Mul reads at that position, or the two values of which that is the product."""
        name = self._nodes[index].input[position]
        product = self._producer(name, "Mul")
        if product is None or len(product.input) != 2:
            return [(index, position)]
        return [(self._producers[name], 0), (self._producers[name], 1)]

    def _name_at(self, place: Place) -> str:
        return str(self._nodes[place[0]].input[place[1]])

    def _is_scale_for(self, name: str, site: Site, side: int) -> bool:
        """Whether multiplying the sums by it is as scaling that operand."""
        values, operand = site.inputs[side], site.form.operands[side]
        assert isinstance(operand, Steps)
        if dynamic := self._producer(values, DYNAMIC):
            return name in dynamic.output[1:2]
        scale, weight = self._stored.get(name), self._stored.get(values)
        if scale is None or scale.data_type != TensorProto.FLOAT:
            return False
        long_axes = [axis - len(scale.dims) for axis, size in enumerate(scale.dims) if size != 1]
        rank = len(weight.dims) if weight else 2
        channels = 1 - rank if operand.axis == 0 else -1
        return len(scale.dims) <= rank and (not long_axes or (side, long_axes) == (1, [channels]))

    def _with_factors(self, site: Site, factors: list[Place]) -> dict[int, Place] | None:
        """Quantizers name the data's scale first, and a lone constant is the weight's."""
        scales = dict(site.scales)
        for place in reversed(factors):
            free = (side for side in (1, 0) if LATER_SCALES[side] not in scales)
            side = next(
                (s for s in free if self._is_scale_for(self._name_at(place), site, s)), None
            )
            if side is None:
                return None
            scales[LATER_SCALES[side]] = place
        return scales

    def _find_later_scales(self, site: Site) -> bool:
        cast = self._sole_reader(site.nodes[0], "Cast", 1)
        if cast is None or protos.attribute(self._nodes[cast], "to", 0) != TensorProto.FLOAT:
            return False
        site.nodes.append(cast)
        while (mul := self._sole_reader(site.nodes[-1], "Mul", 2)) is not None:
            is_first = self._nodes[mul].input[0] == self._nodes[site.nodes[-1]].output[0]
            factors = self._factors(mul, int(is_first))
            if (scales := self._with_factors(site, factors)) is None:
                break
            site.scales = scales
            site.nodes.append(mul)
            site.shared += {index for index, _ in factors} - {mul}
        site.inputs |= {position: self._name_at(place) for position, place in site.scales.items()}
        if list(site.scales) == [LATER_SCALES[1]] and (grid := self._known_grid(site.inputs[0])):
            site.inputs[LATER_SCALES[0]], site.has_folded_scales = grid[0], True
        # A dynamic operand whose scale is missing has no real value.
        unscaled = (side for side in (0, 1) if LATER_SCALES[side] not in site.scales)
        return not any(self._producer(site.inputs[side], DYNAMIC) for side in unscaled)

    def _known_grid(self, name: str) -> tuple[str, str] | None:
        """Of bytes whose scale is stored."""
        readers = (self._nodes[index] for index in self._readers[name])
        grids = (_grid_of(node) for node in readers if is_qdq(node) and node.input[0] == name)
        grid = self._grids.get(name) or next(grids, None)
        return grid if grid and grid[0] in self._stored else None

    def _find_kept_scale(self, site: Site, node: NodeProto) -> bool:
        is_filled = (
            node.op_type == "Pad" and protos.attribute(node, "mode", "constant") == "constant"
        )
        if site.inputs[0] not in self._grids or (is_filled and 2 not in site.inputs):
            return False
        site.inputs[-2], site.inputs[-1] = self._grids[site.inputs[0]]
        return True

    def _has_float_meaning(self, node: NodeProto) -> bool:
        opset = protos.attribute(node, "opset", self._opset)
        is_alike = (opset < SOFTMAX_ON_ONE_AXIS_SINCE) == (self._opset < SOFTMAX_ON_ONE_AXIS_SINCE)
        is_along_last = protos.attribute(node, "axis", -1) == -1
        return (is_alike or is_along_last) and not protos.attribute(node, "channels_last", 0)

    def _site(self, index: int, node: NodeProto, form: Form) -> Site | None:
        site = Site(form, [index], {i: name for i, name in enumerate(node.input) if name})
        if 0 not in site.inputs or not any(node.output) or not self._has_float_meaning(node):
            return None
        if form.keeps_scale:
            return site if self._find_kept_scale(site, node) else None
        if form.scaled_later:
            is_whole = 1 in site.inputs and len(node.input) <= LATER_SCALES[0]
            return site if is_whole and self._find_later_scales(site) else None
        operands = [each for each in form.operands if isinstance(each, Steps)]
        lacks_scale = any(s.values in site.inputs and s.scale not in site.inputs for s in operands)
        return None if lacks_scale else site

    def _note_grid(self, node: NodeProto, site: Site | None) -> None:
        grid = None
        if site and site.form.result and site.form.result[0] in site.inputs:
            grid = site.inputs[site.form.result[0]], site.inputs.get(site.form.result[1], "")
        elif is_qdq(node) and node.op_type == QUANTIZE:
            grid = _grid_of(node)
        elif node.input and protos.is_standard(node, *KEEPING_STEPS, *COPYING_STEPS):
            grid = self._grids.get(node.input[0])
        if grid:
            is_split = node.op_type == "Split"
            self._grids |= dict.fromkeys(node.output[: None if is_split else 1], grid)

    def sites(self) -> list[Site]:
        found = []
        for index, node in enumerate(self._nodes):
            form = form_of(node)
            if site := form and self._site(index, node, form):
                found.append(site)
            self._note_grid(node, site or None)
        return found


def find_sites(graph: GraphProto, opset: int) -> list[Site]:
    forms = filter(None, map(form_of, graph.node))
    if all(form.keeps_scale for form in forms) and not any(map(is_qdq, graph.node)):
        return []
    return _Finder(graph, opset).sites()
