"""Telling a model's learned weights from its other constants."""

import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from circlet.analysis import fixed_transforms as fixed
from circlet.analysis.axes import axis_after, producer_before_layout, rearranged_input
from circlet.ir import Graph, Model, Node, Source, Tensor
from circlet.ir.loop import with_bodies_inlined
from circlet.ir.storage import holds_reals
from circlet.ir.tensor import is_made_by_importer
from circlet.ops import traits_of
from circlet.ops.registry import COMPOSITES
from circlet.ops.traits import Role

BEFORE_THE_LAYERS = "before the first learned layer, as windows and input statistics are"
REASONS_BY_ROLE = {
    "fixed": "a normalization's statistics or neutral values",
    "neutral": "the ones or zeros of a normalization without weights",
}


@dataclass(eq=False)
class Layer:
    """An operator with weights, or a spelled-out normalization; and any per-channel scale and
    shift that follow, and any learned table that meets their result."""

    node: Node
    roles: dict[Tensor, Role] = field(default_factory=dict)
    uses: list[tuple[Node, Tensor]] = field(default_factory=list)
    """Each weight with each operator that uses it."""


class Frozen(NamedTuple):
    """Why a real constant is no parameter."""

    reason: str
    by_values: bool = False
    """Without its values it would pass for learned, so a skeleton has to keep them."""


def stored_weight(graph: Graph, tensor: Tensor | None) -> Tensor | None:
    """The file's real-valued constant that `tensor` is, or is a rearrangement of."""
    while tensor and tensor in graph.producers:
        tensor = rearranged_input(graph.producers[tensor])
    if tensor is None or not tensor.is_constant or tensor.role in REASONS_BY_ROLE:
        return None
    return tensor if holds_reals(tensor) and tensor.size else None


def _learned_operands(node: Node) -> Sequence[Tensor]:
    traits = traits_of(node.op)
    if traits.learned_operands == "all":
        return node.operands
    return node.operands[:1] if traits.learned_operands or traits.movement == "repeat" else ()


def _ingredients(graph: Graph, tensor: Tensor) -> list[Tensor]:
    """The stored weights from which a constant is computed, as under weight normalization."""
    found, seen, pending = [], set(), [tensor]
    while pending:
        part = pending.pop()
        if part in seen:
            continue
        seen.add(part)
        if node := graph.producers.get(part):
            source = rearranged_input(node)
            pending += [source] if source else reversed(_learned_operands(node))
        elif stored_weight(graph, part) and (part.size > 1 or part.rank > 1):
            found.append(part)
    return found


def readers_of(graph: Graph, tensor: Tensor) -> list[Node]:
    """The nodes that compute with a tensor, after any rearrangements."""
    readers = graph.consumers.get(tensor, [])
    while len(readers) == 1 and rearranged_input(readers[0]) and readers[0].outputs:
        readers = graph.consumers.get(readers[0].output, [])
    return readers


def _long_axes(tensor: Tensor) -> int:
    return sum(size > 1 for size in tensor.shape)


class _Channels(NamedTuple):
    layer: Layer
    axis: int | None
    """Where the layer's channels run, from the end. A normalization's may be any axis."""

    def after(self, rearranging: Node) -> "_Channels | None":
        if self.axis is None:
            return self
        axis = axis_after(rearranging, self.axis)
        return None if axis is None else self._replace(axis=axis)


def _is_per_channel(operand: Tensor, data: Tensor, channels: _Channels, role: Role) -> bool:
    if channels.axis is None:
        has_role = {role, "bias"} & set(channels.layer.roles.values())
        return not has_role and 1 < operand.size == max(operand.shape)
    if operand.rank < -channels.axis:
        return False
    return 1 < operand.size == operand.shape[channels.axis] == data.shape[channels.axis]


class LayerSearch:
    """Finds the layers in one pass, and then the learned tables between them."""

    def __init__(self, graph: Graph, spared_kinds: tuple[str, ...] = ()) -> None:
        self.graph, self._spared_kinds = graph, spared_kinds
        self.frozen: dict[Tensor, Frozen] = {}
        self.owners: dict[Tensor, Layer] = {}
        self.before: dict[Tensor, Layer] = {}
        """For what depends on a learned layer, the latest one."""
        self.varying = graph.downstream_of(graph.inputs)
        self.layers: dict[Layer, int] = {}
        self.by_weights: dict[frozenset[Tensor], Layer] = {}
        self.channels: dict[Tensor, _Channels] = {}
        self.statistics: set[Tensor] = set()
        self.declared: dict[Tensor, tuple[Tensor, ...]] = {
            tensor: (tensor,) for tensor in graph.tensors if tensor.role in ("weight", "bias")
        }
        """For values computed from constants, the weights in them whose role the importer knew."""
        for node in graph.nodes:
            if node.op in COMPOSITES and node.outputs:
                self.visit(node)
            self._note_latest_layer(node)
        self._drop_frozen()
        self._add_tables()

    def add(self, layer: Layer, weight: Tensor, role: Role, node: Node) -> None:
        if weight in self.frozen:
            return
        layer.roles.setdefault(weight, weight.role if weight.role in ("weight", "bias") else role)
        layer.uses.append((node, weight))
        self.layers.setdefault(layer, len(self.layers))
        self.owners.setdefault(weight, layer)
        self.before.update(dict.fromkeys(node.outputs, layer))

    def _note_latest_layer(self, node: Node) -> None:
        layers = [self.before[t] for t in (*node.operands, *node.outputs) if t in self.before]
        if layers:
            self.before.update(
                dict.fromkeys(node.outputs, max(layers, key=self.layers.__getitem__))
            )

    def _drop_frozen(self) -> None:
        """Converters merge equal tensors, so a fixed transform may share its zeros with a layer."""
        for layer in self.layers:
            layer.roles = {t: role for t, role in layer.roles.items() if t not in self.frozen}
            layer.uses = [use for use in layer.uses if use[1] not in self.frozen]

    def visit(self, node: Node) -> None:
        declared = [w for tensor in node.operands for w in self.declared.get(tensor, ())]
        if declared and node.output not in self.varying:
            self.declared.update(dict.fromkeys(node.outputs, tuple(dict.fromkeys(declared))))
            return
        channels = self._own_layer(node) or self._scale_or_shift(node) or self._passed_on(node)
        if declared:
            behind = next(filter(None, map(self.channels.get, node.operands)), None)
            channels = channels or behind or _Channels(Layer(node), None)
            for weight in declared:
                self.add(channels.layer, weight, "weight", node)
        if channels and node.output.rank >= -(channels.axis or 0):
            self.channels[node.output] = channels

    def _own_layer(self, node: Node) -> _Channels | None:
        if node.op == "GATHER" and not self._is_embedding(node):
            return None
        record = COMPOSITES[node.op]
        found: dict[Tensor, Role] = {}
        computed: dict[Tensor, Role] = {}
        for index, tensor in enumerate(node.inputs):
            if index not in record.roles or tensor is None or tensor in self.varying:
                continue
            if weight := stored_weight(self.graph, tensor):
                found[weight] = record.roles[index]
            else:
                computed |= dict.fromkeys(self._unmasked(tensor), record.roles[index])
        if record.linear:
            self._freeze_if_transform(node, computed | found)
        unclaimed = {t: role for t, role in computed.items() if t not in self.declared}
        found = {t: role for t, role in (unclaimed | found).items() if t not in self.frozen}
        if not found:
            return None
        # The steps of an unrolled loop are one layer.
        layer = self.by_weights.setdefault(frozenset(found), Layer(node))
        for weight, role in found.items():
            self.add(layer, weight, role, node)
        is_channels_first = node.op == "INSTANCE_NORM" and node.output.rank == 3
        return _Channels(layer, -2 if is_channels_first else -1)

    def _unmasked(self, computed: Tensor) -> list[Tensor]:
        """Its ingredients, without the mask that prunes it."""
        parts = _ingredients(self.graph, computed)
        for part in parts:
            is_factor = any(reader.op == "MUL" for reader in readers_of(self.graph, part))
            if is_factor and fixed.is_mask(part, multiplies=True):
                self.frozen[part] = Frozen(fixed.MASK, by_values=True)
        return [part for part in parts if part not in self.frozen]

    def _freeze_if_transform(self, node: Node, roles: dict[Tensor, Role]) -> None:
        weights = [tensor for tensor, role in roles.items() if role == "weight"]
        if not weights:
            return
        is_first = self.before.keys().isdisjoint(node.operands)
        # The others are a gain or a window, which say less.
        largest = max(weights, key=lambda tensor: tensor.size)
        if largest in self.owners:
            return
        known = self.frozen.get(largest)
        kind = known.reason if known else fixed.transform_kind(largest, is_first)
        if kind is None or kind in self._spared_kinds:
            return
        self.frozen[largest] = Frozen(kind, by_values=True)
        for tensor, role in roles.items():
            if role == "weight" or is_first:
                self.frozen.setdefault(tensor, Frozen(f"part of {kind}"))
            elif fixed.uniform_value(tensor) is not None:  # or a learned shift was folded into it
                self.frozen.setdefault(tensor, Frozen(f"part of {kind}", by_values=True))

    def _is_embedding(self, node: Node) -> bool:
        """Rows of a matrix, unless they only multiply a layer's output, as rotary tables do."""
        if node.operands[0].rank != 2 or node.attrs.get("axis", 0) not in (0, -2):
            return False
        readers = readers_of(self.graph, node.output)
        is_factor = [r.op == "MUL" and min(t.size for t in r.operands) > 1 for r in readers]
        return not (readers and all(is_factor) and self._meets_layer_output(readers[0]))

    def _meets_layer_output(self, node: Node) -> bool:
        """Whether a layer feeds `node`, looking back through rearrangements."""
        for tensor in node.operands:
            producer = self.graph.producers.get(tensor)
            while producer and (source := rearranged_input(producer)):
                producer = self.graph.producers.get(source)
            if producer and (
                traits_of(producer.op).linear == "product" or producer.op == "RMS_NORM"
            ):
                return True
        return False

    def _scale_or_shift(self, node: Node) -> _Channels | None:
        role = traits_of(node.op).role_per_channel
        if role is None or len(node.operands) != 2:
            return None
        for data, other in (node.operands, node.operands[::-1]):
            channels, weight = self.channels.get(data), stored_weight(self.graph, other)
            if not channels or not weight:
                continue
            if channels.axis is not None or not self._is_of_norm(node, other, channels.layer):
                if not _is_per_channel(other, data, channels, role):
                    continue
                if kind := self._fixed_kind(weight, role):
                    self.frozen[weight] = Frozen(kind, by_values=True)
                    continue
            self.add(channels.layer, weight, role, node)
            return channels
        return None

    def _is_of_norm(self, node: Node, operand: Tensor, norm: Layer) -> bool:
        """Whether its place shows it to be a normalization's gain or shift, whatever it holds."""
        role, weight = traits_of(node.op).role_per_channel, stored_weight(self.graph, operand)
        if weight is None or operand.size == 1 or {role, "bias"} & set(norm.roles.values()):
            return False
        if weight.role == role:
            return _long_axes(operand) == 1  # `visit` adds the others
        if role == "bias":
            return any(operand in self._shifts_after(use, gain.size) for use, gain in norm.uses)
        if _long_axes(operand) > 1:
            # A magnitude has a root too, and a mean and deviation for each position may follow it.
            has_shift = any(
                t.shape == operand.shape for t in self._shifts_after(node, operand.size)
            )
            return has_shift and self._divides_by_root(norm)
        if self._shifts_after(node, operand.size):
            return True
        # Without a shift, it may be a window on the normalized input, or a mask of positions.
        is_along_statistic = operand.shape[-1] > 1 and norm.node.output.shape[-1:] == (1,)
        return is_along_statistic and not self.before.keys().isdisjoint(node.operands)

    def _divides_by_root(self, norm: Layer) -> bool:
        readers = readers_of(self.graph, norm.node.output)
        return norm.node.op == "RSQRT" or any(reader.op == "DIV" for reader in readers)

    def _shifts_after(self, gain: Node, size: int) -> list[Tensor]:
        """Those of that size. Keras multiplies the mean by the gain before it meets the shift."""
        readers = readers_of(self.graph, gain.output)
        products = [r for r in readers if r.op == "MUL" and self.varying.issuperset(r.operands)]
        readers = [*readers, *(r for each in products for r in readers_of(self.graph, each.output))]
        sums = [reader for reader in readers if traits_of(reader.op).role_per_channel == "bias"]
        terms = {t: stored_weight(self.graph, t) for each in sums for t in each.operands}
        return [
            term
            for term, stored in terms.items()
            if stored and term.size == size and not fixed.is_mask(stored, multiplies=False)
        ]

    def _fixed_kind(self, weight: Tensor, role: Role) -> str | None:
        """Of something that stands where a layer's scale or shift would."""
        if fixed.is_mask(weight, multiplies=role == "weight"):
            return fixed.MASK
        is_window = role == "weight" and not self._is_level(weight) and fixed.is_window(weight)
        return fixed.FILTERS if is_window else None

    def _is_level(self, weight: Tensor) -> bool:
        return fixed.is_level(weight)

    def _passed_on(self, node: Node) -> _Channels | None:
        """Follows channels through rearrangements, and a normalization from its mean onwards."""
        source, data = rearranged_input(node), [t for t in node.operands if t in self.varying]
        if source in self.channels and source:
            return self.channels[source].after(node)
        is_from_statistic = len(data) == 1 and data[0] in self.statistics
        if is_from_statistic and traits_of(node.op).takes_root:
            return _Channels(Layer(node), None)
        if traits_of(node.op).sums or (is_from_statistic and not COMPOSITES[node.op].roles):
            self.statistics.add(node.output)
        behind = [c for tensor in data if (c := self.channels.get(tensor)) and c.axis is None]
        return behind[0] if behind and traits_of(node.op).arithmetic == "scale" else None

    def _add_tables(self) -> None:
        """Going backwards, since a table's place is told by the layers on both sides of it."""
        weighted = {node: layer for layer in self.layers for node, _ in layer.uses}
        after: dict[Tensor, Layer] = {}
        meetings = []
        for node in reversed(self.graph.nodes):
            later = weighted.get(node) or next(filter(None, map(after.get, node.outputs)), None)
            if later:
                after.update(dict.fromkeys(node.operands, later))
            if node.op in COMPOSITES and node.outputs:
                meetings.append((node, later))
        for node, later in reversed(meetings):
            for operand in self._tables_of(node):
                for table in _ingredients(self.graph, operand):
                    if table not in self.owners and table not in self.frozen and table.size > 1:
                        self._judge_table(node, table, later)

    def _tables_of(self, node: Node) -> list[Tensor]:
        """The constant operands that could be learned, though the operator has no role for them."""
        record = COMPOSITES[node.op]
        if record.linear and 0 not in record.roles:
            candidates = node.operands[:1]  # learned queries, or a matrix on the left
        elif node.output in self.varying and (
            traits_of(node.op).role_per_channel or node.op == "CONCATENATION"
        ):
            candidates = node.operands
        else:
            return []
        return [tensor for tensor in candidates if tensor not in self.varying]

    def _judge_table(self, node: Node, table: Tensor, later: Layer | None) -> None:
        earlier = next(filter(None, map(self.before.get, node.outputs)), None)
        layer = earlier or later
        if layer is None:
            return
        verdict = self._frozen_by_place(node, table, earlier, later)
        if verdict is None and (kind := self._kind_by_values(node, table, earlier is None)):
            verdict = Frozen(kind, by_values=True)
        if verdict:
            self.frozen[table] = verdict
            return
        is_shift = traits_of(node.op).role_per_channel == "bias" and _long_axes(table) == 1
        layer.roles[table] = "bias" if is_shift else "weight"
        layer.uses.append((node, table))
        self.owners[table] = layer

    def _frozen_by_place(
        self, node: Node, table: Tensor, earlier: Layer | None, later: Layer | None
    ) -> Frozen | None:
        if later is None and not self._is_gate_bias(node, table):
            return Frozen("after the last learned layer, as anchors are")
        if earlier is None and traits_of(node.op).role_per_channel:
            is_scaled = any(self._scales(reader) for reader in readers_of(self.graph, node.output))
            source = next(filter(None, map(self.graph.producers.get, node.operands)), None)
            is_scaled |= source is not None and self._scales(source)
            if node.op != "ADD" or _long_axes(table) < 2 or is_scaled:
                return Frozen(BEFORE_THE_LAYERS)
        if self._is_initial_state(node):
            return Frozen("a recurrent layer's initial state")
        # A scale along a layer's channels would belong to that layer by now.
        follows_layer = any(c and c.axis for c in map(self.channels.get, node.operands))
        if node.op == "MUL" and (_long_axes(table) > 1 or follows_layer):
            return Frozen("a factor for each position, as rotary tables are")
        return None

    def _is_initial_state(self, node: Node) -> bool:
        """Whether a gate multiplies the constant, or a layer that later steps apply to data."""
        if node.op == "MUL":
            sources = filter(None, map(self.graph.producers.get, node.operands))
            return any(source.op == "LOGISTIC" for source in sources)
        if node.output in self.varying:
            return False
        weights = [t for operand in node.operands[1:2] for t in _ingredients(self.graph, operand)]
        uses = [use for t in weights if t in self.owners for use in self.owners[t].uses]
        return any(weight in weights and user.output in self.varying for user, weight in uses)

    def _scales(self, node: Node) -> bool:
        constants = [t for t in node.operands if t not in self.varying and t.size > 1]
        return traits_of(node.op).arithmetic == "scale" and bool(constants)

    def _is_gate_bias(self, node: Node, table: Tensor) -> bool:
        """A shift of the sum of two layers' results, as in an unrolled recurrent layer."""
        sums = [self.graph.producers.get(t) for t in node.operands if t in self.varying]
        if node.op != "ADD" or not sums or sums[0] is None or sums[0].op != "ADD":
            return False
        terms = [(term, self.channels.get(term)) for term in sums[0].operands]
        shift = next(t for t in node.operands if t not in self.varying)
        return all(c and _is_per_channel(shift, term, c, "bias") for term, c in terms)

    def _kind_by_values(self, node: Node, table: Tensor, is_first: bool) -> str | None:
        if node.op == "MUL" and self._meets_normalized(node) and self._is_level(table):
            return None  # a new gain, as in `normalize(x) * gain` or `rms_norm(x) * (1 + gain)`
        value = fixed.uniform_value(table)
        if value is not None and not fixed.is_mask(table, node.op == "MUL"):
            return None if self._starts_uniform(node, value) else "one value throughout"
        if self._is_gate_bias(node, table):  # a new one is zeros, and ones for the forget gate
            return fixed.MASK if fixed.is_mask(table, multiplies=False) else None
        if kind := fixed.table_kind(table, multiplies=node.op == "MUL"):
            return kind
        is_mean = is_first and fixed.has_one_sign(table)
        return fixed.INPUT_NORMALIZATION if is_mean else None

    def _meets_normalized(self, node: Node) -> bool:
        """Whether its data was divided by a statistic, and has met only single numbers since."""
        while True:
            data = [tensor for tensor in node.operands if tensor in self.varying]
            source = producer_before_layout(self.graph, data[0]) if len(data) == 1 else None
            if source is None or self._scales(source):
                return False
            if source.op == "L2_NORMALIZATION":
                return True
            if traits_of(source.op).arithmetic != "scale":
                return False
            if self.varying.issuperset(source.operands):
                return any(map(self._is_from_statistic, source.operands))
            node = source

    def _is_from_statistic(self, tensor: Tensor) -> bool:
        """Whether it is a statistic's root, perhaps kept from zero or repeated."""
        has_root = False
        while (node := self.graph.producers.get(tensor)) and node.op in COMPOSITES:
            if traits_of(node.op).sums:
                return has_root
            data = [t for t in node.operands if t in self.varying and t.dtype.kind != "b"]
            if len(data) != 1 or COMPOSITES[node.op].roles:
                break
            (tensor,) = data
            has_root |= traits_of(node.op).takes_root
        return False

    def _starts_uniform(self, node: Node, value: float) -> bool:
        """Whether it stands where a new position table, class token or layer scale does."""
        readers = readers_of(self.graph, node.output)
        sums = [reader for reader in readers if reader.op == "ADD"]
        if node.op == "ADD":
            return value == 0 and all(reader.op != "SOFTMAX" for reader in readers)
        if node.op == "CONCATENATION":  # not padding: it gets a position of its own
            return value == 0 and any(not self.varying.issuperset(s.operands) for s in sums)
        is_residual = any(self.varying.issuperset(each.operands) for each in sums)
        return node.op == "MUL" and 0 < value < 1 and is_residual


class _Found(NamedTuple):
    layers: list[Layer]
    frozen: dict[Tensor, Frozen]
    after_layers: Collection[Tensor]


_FOUND: weakref.WeakKeyDictionary[Graph, _Found] = weakref.WeakKeyDictionary()


def outside_loops(layer: Layer, loops: Mapping[Node, Node]) -> Layer:
    """What lies in a loop's body is, to the graph, part of that one operator."""
    uses = [(loops.get(node, node), weight) for node, weight in layer.uses]
    return Layer(loops.get(layer.node, layer.node), layer.roles, uses)


def searched(graph: Graph, kind: type[LayerSearch]) -> _Found:
    inlined, loops = with_bodies_inlined(graph)
    search = kind(inlined)
    if search.frozen and not search.layers:
        # A model's only layer may well start as an identity.
        search = kind(inlined, fixed.PLAIN_KINDS)
    layers = [outside_loops(layer, loops) for layer in search.layers if layer.roles]
    return _Found(layers, search.frozen, search.before)


def _found(graph: Graph) -> _Found:
    if graph not in _FOUND:
        _FOUND[graph] = searched(graph, LayerSearch)
    return _FOUND[graph]


def find_layers(graph: Graph) -> list[Layer]:
    return list(_found(graph).layers)


def frozen_constants(graph: Graph) -> dict[Tensor, Frozen]:
    """The file's real constants that do not train by default, in the graph's order."""
    layers, judged, _ = _found(graph)
    learned = {tensor for layer in layers for tensor in layer.roles}
    return {
        tensor: judged.get(tensor) or _frozen_by_default(graph, tensor)
        for tensor in graph.tensors
        if tensor.is_constant and holds_reals(tensor) and tensor.size
        if tensor not in learned and not is_made_by_importer(tensor)
    }


def _frozen_by_default(graph: Graph, tensor: Tensor) -> Frozen:
    if tensor.role in REASONS_BY_ROLE:
        return Frozen(REASONS_BY_ROLE[tensor.role], by_values=tensor.role == "neutral")
    if tensor.size == 1:
        return Frozen("a single number")
    readers = readers_of(graph, tensor)
    if any(reader.op not in COMPOSITES for reader in readers):
        return Frozen("read by an operator that Circlet cannot run")
    found = _found(graph)
    if found.layers and not any(t in found.after_layers for r in readers for t in r.outputs):
        return Frozen(BEFORE_THE_LAYERS)
    return Frozen("not where a layer has a weight")


def operator_weights(graph: Graph, layers: list[Layer]) -> list[list[Tensor]]:
    """The parameters of each operator, in the graph's order."""
    owned: dict[Node, list[Tensor]] = {node: [] for node in graph.nodes}
    for layer in layers:
        for node, weight in layer.uses:
            owned[node].append(weight)
    return list(owned.values())


def model_of(graph: Graph, source: Source | None = None, restructured: bool = False) -> Model:
    weights = [tensor for layer in find_layers(graph) for tensor in layer.roles]
    return Model(graph, {tensor.name: tensor for tensor in weights}, source, restructured)


def with_graph(model: Model, graph: Graph) -> Model:
    """The model after a rewrite of its graph."""
    rewritten = model_of(graph, model.source, restructured=True)
    return replace(rewritten, settings=model.settings, card=model.card)
