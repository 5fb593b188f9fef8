"""Spelling operators on integers in QDQ form when a file loads, and folding them back to save it.

All between, such as training, new scales and new heads, then sees QDQ nodes only.
"""

from collections.abc import Iterable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from circlet.formats.onnx import protos
from circlet.formats.onnx.integer.forms import DYNAMIC, Gates, Rounded, Steps, Sums, channel_axis
from circlet.formats.onnx.integer.sites import LATER_SCALES, Site, find_sites
from circlet.formats.onnx.messages import ModelProto, NodeProto, make_attribute, make_node
from circlet.formats.onnx.order import sort_nodes
from circlet.formats.onnx.qdq.scales import DEQUANTIZE, QUANTIZE, SCALE_TOLERANCE
from circlet.ir import FLOAT32, INT32, Array
from circlet.ir.storage import bytes_of
from circlet.ops.registry import require
from circlet.support.errors import OutputError

Apart = MutableMapping[str, Array | None]
INTEGER_ATTRIBUTES = ("opset", "channels_last")
"""The float operators lack them."""
ULPS = 2 * float(np.finfo(FLOAT32).eps)
"""What a division and a multiplication may change."""


class _Constants:
    """The stored tensors of a graph that is being edited."""

    def __init__(self, proto: ModelProto, apart: Apart) -> None:
        self._proto, self._apart = proto, apart
        self.messages = protos.stored_tensors(proto.graph)
        self._taken = protos.names_in(proto.graph)
        self._rows: dict[str, list[str]] = {}

    def new_name(self, wanted: str) -> str:
        return protos.claim_name(wanted, self._taken)

    def reserve(self, names: Iterable[str]) -> None:
        self._taken.update(names)

    def shape(self, name: str) -> tuple[int, ...] | None:
        return tuple(self.messages[name].dims) if name in self.messages else None

    def values(self, name: str) -> Array | None:
        """None if they are computed, or offline."""
        raw = self._apart.get(name)
        if name not in self.messages or (raw is None and name in self._apart):
            return None
        return protos.array_of(self.messages[name], raw)

    def add(self, wanted: str, values: Array) -> str:
        name = self.new_name(wanted)
        protos.add_initializer(self._proto, name, values)
        self.messages[name] = self._proto.graph.initializer[-1]
        return name

    def rows(self, name: str) -> list[str]:
        """A new tensor for each index of the first axis. Only scales lose that axis."""
        values = self.values(name)
        if name not in self._rows and values is not None:
            rows = (values[i : i + 1] if values.ndim > 2 else values[i] for i in range(len(values)))
            self._rows[name] = [self.add(f"{name}/{i}", row) for i, row in enumerate(rows)]
        return self._rows.get(name, [])

    def join(self, name: str, rows: Iterable[str]) -> None:
        """The other way round."""
        parts = [values for values in map(self.values, rows) if values is not None]
        before = self.values(name)
        if before is None or len(parts) != len(before):
            raise OutputError(f"{name!r} has scales along two axes, and cannot be offline")
        joined = np.stack(parts).reshape(before.shape)
        if not np.array_equal(joined, before):
            protos.clear_data(self.messages[name])
            self._apart[name] = bytes_of(joined)

    def are_equal(self, first: str, second: str) -> bool:
        a, b = self.values(first), self.values(second)
        return first == second or (a is not None and b is not None and np.array_equal(a, b))

    def combined(self, function: np.ufunc, weights_scale: str, data_scale: str) -> Array | None:
        a, b = self.values(weights_scale), self.values(data_scale)
        if a is None or b is None or b.size != 1:
            return None
        with np.errstate(all="ignore"):  # a file's scales may be anything
            return np.asarray(function(a.astype(np.float64), b.item()), FLOAT32)

    def remove_unused(self, names: Iterable[str]) -> None:
        for name in protos.remove_unused(self._proto.graph, set(names) - {""}):
            self._apart.pop(name, None)


def _copy(node: NodeProto) -> NodeProto:
    copy = NodeProto()
    copy.CopyFrom(node)
    return copy


def _replace_nodes(proto: ModelProto, nodes: Iterable[NodeProto]) -> None:
    copies = list(map(_copy, nodes))
    del proto.graph.node[:]
    proto.graph.node.extend(copies)


def _padded(node: NodeProto) -> list[str]:
    """The inputs of a QuantizeLinear or DequantizeLinear."""
    return [*node.input, ""][:3]


def _set_input(node: NodeProto, position: int, name: str) -> None:
    if name or position < len(node.input):
        node.input.extend([""] * (position + 1 - len(node.input)))
        node.input[position] = name


@dataclass(frozen=True)
class _Spelled:
    site: Site
    operator: str
    """The first output of the float operator."""
    made: frozenset[str]
    """The outputs of all its nodes."""
    shapes: list[tuple[int, ...] | None]
    """Of its inputs that are stored."""


class _Speller:
    def __init__(self, constants: _Constants, site: Site, node: NodeProto, result: str) -> None:
        self._constants, self._site, self._node, self._result = constants, site, node, result
        self._scales: list[str] = []
        self.nodes: list[NodeProto] = []
        self.operator = ""

    def _name(self, part: str) -> str:
        return self._constants.new_name(f"{self._result or self._node.op_type}/{part}")

    def _add(self, op_type: str, inputs: list[str], outputs: list[str], **options: Any) -> str:
        while inputs and not inputs[-1]:
            inputs = inputs[:-1]
        self.nodes.append(make_node(op_type, inputs, outputs, **options))
        return next(filter(None, outputs))

    def _dequantized(self, inputs: list[str], axis: int = -1) -> str:
        return self._add(DEQUANTIZE, inputs, [self._name("dequantized")], axis=axis)

    def _as_vector(self, name: str) -> str:
        """A scale that follows a layer has the shape in which it broadcasts."""
        shape = self._constants.shape(name) or ()
        if len(shape) < 2 or sum(size != 1 for size in shape) > 1:
            return name
        values = self._constants.values(name)
        return name if values is None else self._constants.add(f"{name}/vector", values.ravel())

    def _steps(self, steps: Steps) -> str:
        values, scale, zero_point = (self._site.inputs.get(each, "") for each in steps.positions)
        scale = scale or self._constants.add(f"{values}_scale", np.ones((), FLOAT32))
        if self._site.has_folded_scales and self._scales:
            own = self._constants.combined(np.divide, scale, self._scales[0])
            scale = scale if own is None else self._constants.add(f"{scale}/own", own)
        self._scales.append(self._as_vector(scale))
        inputs = [values, self._scales[-1], self._as_vector(zero_point)]
        return self._dequantized(inputs, channel_axis(self._node, steps))

    def _gates(self, gates: Gates) -> str:
        """A tensor has scales along one axis only, so each direction may need its own."""
        names = [self._site.inputs.get(each, "") for each in gates.positions]
        shape = self._constants.shape(names[1]) or ()
        if len(shape) < 2 or shape[0] == 1:
            real = self._steps(gates._replace(axis=0) if len(shape) < 2 else gates)
        else:
            rows = list(map(self._constants.rows, names))
            require(
                rows[0] and len(set(map(len, rows))) == 1,
                f"the scales of {names[0]!r} do not fit it",
            )
            directions = zip(*rows, strict=True)
            parts = [self._dequantized(list(inputs)) for inputs in directions]
            real = self._add("Concat", parts, [self._name("directions")], axis=0)
        return self._add("Transpose", [real], [self._name("transposed")], perm=[0, 2, 1])

    def _operand(self, operand: int | Steps | Rounded | Sums) -> str:
        name = self._site.inputs.get(operand if isinstance(operand, int) else operand.values, "")
        if isinstance(operand, int) or not name:
            return name
        if isinstance(operand, Gates):
            return self._gates(operand)
        if isinstance(operand, Steps):
            return self._steps(operand)
        if isinstance(operand, Rounded):
            parts = [self._name(part) for part in ("steps", "scale", "zero_point")]
            self._add(DYNAMIC, [name], parts)
            return self._dequantized(parts)
        data_scale, weights_scale = [*self._scales, "", ""][:2]
        scale = self._constants.combined(np.multiply, weights_scale, data_scale)
        if scale is None:  # the translation of the operands says why
            return name
        return self._dequantized([name, self._constants.add(f"{name}_scale", scale)])

    def spell(self) -> None:
        form, node, given = self._site.form, self._node, self._site.inputs
        inputs = [self._operand(operand) for operand in form.operands]
        grid = [given.get(position, "") for position in form.result or ()]
        bias = "" if form.added is None else given.get(form.added, "")
        is_last = not (bias or any(grid[:1]))
        outputs = [self._result if is_last else self._name("real"), *node.output[1:]]
        self.operator = self._add(form.op_type, inputs, outputs, domain=form.domain)
        self.nodes[-1].name = node.name
        attributes = self.nodes[-1].attribute
        attributes.extend(each for each in node.attribute if each.name not in INTEGER_ATTRIBUTES)
        names = {each.name for each in node.attribute}
        if node.op_type == "QGemm" and "alpha" in names:  # which scales its bias too
            attributes.append(make_attribute("beta", protos.attribute(node, "alpha", 1.0)))
        if node.op_type == "QLinearSoftmax" and "axis" not in names:
            attributes.append(make_attribute("axis", -1))
        if bias:
            self._add("Add", [self.operator, bias], [self._result])
        elif not is_last:
            self._add(QUANTIZE, [self.operator, *grid], [self._result])


@dataclass(frozen=True)
class Spelling:
    spelled: tuple[_Spelled, ...] = ()
    originals: Mapping[int, NodeProto] | None = None
    """The file's nodes that the sites consist of, by their index there."""

    def fold(self, proto: ModelProto, apart: Apart) -> None:
        """Give a spelled graph the file's own nodes again, on the tensors that it has now."""
        if self.originals:
            _Folder(proto, apart, self.originals).fold(self.spelled)


def spell_as_qdq(proto: ModelProto, apart: Apart) -> Spelling:
    sites = find_sites(proto.graph, protos.opset_of(proto))
    if not sites:
        return Spelling()
    constants, nodes = _Constants(proto, apart), list(proto.graph.node)
    replacements: dict[int, list[NodeProto]] = {}
    spelled = []
    for site in sites:
        speller = _Speller(constants, site, nodes[site.nodes[0]], nodes[site.nodes[-1]].output[0])
        speller.spell()
        replacements |= {index: [] for index in site.nodes} | {site.nodes[-1]: speller.nodes}
        made = frozenset(name for node in speller.nodes for name in node.output if name)
        shapes = list(map(constants.shape, site.inputs.values()))
        spelled.append(_Spelled(site, speller.operator, made, shapes))
    shared = {index for site in sites for index in site.shared}
    originals = {index: _copy(nodes[index]) for index in (*replacements, *shared)}
    kept = (new for i, node in enumerate(nodes) for new in replacements.get(i, [node]))
    read = {name for node in kept for name in protos.names_read(node)}
    read.update(value.name for value in proto.graph.output)
    replacements |= {index: [] for index in shared if nodes[index].output[0] not in read}
    _replace_nodes(proto, (new for i, n in enumerate(nodes) for new in replacements.get(i, [n])))
    return Spelling(tuple(spelled), originals)


class _Folder:
    def __init__(self, proto: ModelProto, apart: Apart, originals: Mapping[int, NodeProto]) -> None:
        self._proto, self._originals = proto, originals
        self._constants = _Constants(proto, apart)
        self._constants.reserve(name for node in originals.values() for name in node.output)
        self._producers = {name: node for node in proto.graph.node for name in node.output}
        self._restored: dict[int, list[NodeProto]] = {}
        """By the index in the file."""
        self._gone: set[str] = set()
        """The outputs of the nodes that go."""
        self._stale: set[str] = set()
        """Values whose declared shapes no longer hold."""
        self._replaced: set[str] = set()
        """Tensors that nothing may read any more."""

    def _in_shape_of(self, old: str, new: str) -> str:
        """The other way round from `_as_vector`."""
        shape, values = self._constants.shape(old), self._constants.values(new)
        if shape is None or values is None or len(shape) < 2 or values.ndim > 1:
            return new
        values = values.reshape([1 if size == 1 else -1 for size in shape])
        before = self._constants.values(old)
        if before is not None and np.array_equal(before, values):
            return old
        return self._constants.add(old, values)

    def _bias(self, real: str, scales: list[str]) -> str:
        """On the scale that the integer operator takes it to have."""
        node = self._producers.get(real)
        if node is None or node.op_type != DEQUANTIZE:
            return real
        self._gone.add(real)
        name, needed = node.input[0], self._constants.combined(np.multiply, scales[1], scales[0])
        steps, own = self._constants.values(name), self._constants.values(node.input[1])
        if steps is None or own is None or needed is None:
            return str(name)
        if np.allclose(own, needed, SCALE_TOLERANCE, 0):
            return str(name)
        moved = np.rint(steps * own.astype(np.float64) / needed)
        if np.abs(moved).max() > np.iinfo(INT32).max:
            raise OutputError(f"the bias {name!r} is too large for the scales of its layer")
        return self._constants.add(name, moved.astype(INT32))

    def _folded_scales(self, old: str, weights_scale: str, data_scale: str) -> str:
        product = self._constants.combined(np.multiply, weights_scale, data_scale)
        before = self._constants.values(old)
        if product is None or before is None:
            return old
        is_as_before = product.size == before.size and np.allclose(product, before.ravel(), ULPS, 0)
        return old if is_as_before else self._constants.add(old, product)

    def _gates(self, site: Site, gates: Gates, real: str) -> dict[int, str]:
        node = self._producers[real]
        if node.op_type == DEQUANTIZE:
            return dict(zip(gates.positions, _padded(node), strict=True))
        directions = (_padded(self._producers[name]) for name in node.input)
        for position, *rows in zip(gates.positions, *directions, strict=True):
            self._constants.join(site.inputs[position], rows)
        return {}

    def _current_inputs(self, each: _Spelled, result: str) -> dict[int, str]:
        form, operator = each.site.form, self._producers[each.operator]
        inputs, scales = {}, []
        for operand, name in zip(form.operands, operator.input, strict=False):
            if isinstance(operand, int):
                inputs[operand] = name
            elif name and isinstance(operand, Gates):
                inputs |= self._gates(each.site, operand, self._producers[name].input[0])
            elif name and isinstance(operand, Steps):
                self._gone.add(name)
                found = _padded(self._producers[name])
                inputs |= zip(operand.positions, found, strict=True)
                scales.append(found[1])
            elif name and isinstance(operand, Sums):
                inputs[operand.values] = self._bias(name, [*scales, "", ""])
        last = self._producers[result or each.operator]
        if last is not operator and form.result:
            inputs |= zip(form.result, _padded(last)[1:], strict=True)
        elif last is not operator and form.added is not None:
            inputs[form.added] = last.input[1]
        return inputs

    def _keeps_scale(self, each: _Spelled) -> bool:
        """Where training has set the scales around it apart, only the QDQ form can say so."""
        nodes = (self._producers[name] for name in each.made if name != each.operator)
        first, *others = (_padded(node)[1:] for node in nodes)
        return all(all(map(self._constants.are_equal, first, other)) for other in others)

    def _scaled_after(self, node: NodeProto, scale: str) -> NodeProto:
        """A file whose weights had no scale gets one when training needs it."""
        result = node.output[0]
        node.output[0] = self._constants.new_name(f"{result}/unscaled")
        return make_node("Mul", [node.output[0], scale], [result])

    def _own_products(self, site: Site, nodes: dict[int, NodeProto]) -> None:
        """A product of scales that several nodes read may no longer suit them all."""
        for index in site.shared:
            product, known = nodes[index], self._restored.setdefault(index, [])
            old = product.output[0]
            in_graph = [self._producers[old]] if old in self._producers else []
            same = next((n for n in (*in_graph, *known) if n.input == product.input), None)
            if same is None:
                if in_graph or known:
                    product.output[0] = self._constants.new_name(old)
                    product.ClearField("name")
                known.append(same := product)
            for reader in (nodes[each] for each in site.nodes):
                reader.input[:] = [same.output[0] if name == old else name for name in reader.input]

    def _fold_site(self, each: _Spelled) -> None:
        site = each.site
        nodes = {index: _copy(self._originals[index]) for index in (*site.nodes, *site.shared)}
        first, last = nodes[site.nodes[0]], nodes[site.nodes[-1]]
        if site.form.keeps_scale and not self._keeps_scale(each):
            return
        inputs = self._current_inputs(each, last.output[0])
        added: list[NodeProto] = []
        self._gone |= each.made
        self._replaced.update(site.inputs.values())
        if site.has_folded_scales:
            data_scale, own = (inputs.pop(position) for position in LATER_SCALES)
            old = site.inputs[LATER_SCALES[1]]
            inputs[LATER_SCALES[1]] = self._folded_scales(old, own, data_scale)
        for position, name in inputs.items():
            name = self._in_shape_of(site.inputs.get(position, ""), name)
            if position in site.scales:
                index, place = site.scales[position]
                nodes[index].input[place] = name
            elif site.form.scaled_later and position >= LATER_SCALES[0]:
                if np.any(self._constants.values(name) != 1):
                    added.append(self._scaled_after(added[-1] if added else last, name))
            elif position >= 0:
                _set_input(first, position, name)
        self._own_products(site, nodes)
        self._restored |= {index: [nodes[index]] for index in site.nodes}
        self._restored[site.nodes[-1]] += added
        weights = [inputs.get(position, name) for position, name in site.inputs.items()]
        if list(map(self._constants.shape, weights))[:2] != each.shapes[:2]:
            inner = (*site.nodes[:-1], *site.shared)
            self._stale.update(self._originals[index].output[0] for index in inner)

    def fold(self, spelled: Iterable[_Spelled]) -> None:
        for each in spelled:
            self._fold_site(each)
        graph, nodes = self._proto.graph, []
        for node in graph.node:
            if self._gone.isdisjoint(node.output):
                nodes.append(node)
            else:
                self._replaced.update(node.input)
        for index, restored in sorted(self._restored.items()):
            nodes[index:index] = restored
        _replace_nodes(self._proto, nodes)
        for index in reversed(range(len(graph.value_info))):
            if graph.value_info[index].name in self._stale:
                del graph.value_info[index]
        self._constants.remove_unused(self._replaced & self._constants.messages.keys())
        sort_nodes(self._proto)
