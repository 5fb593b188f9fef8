"""Where a network ends, and its tail begins: arg-max, sampling, suppression or a label look-up.

A model's *network* is the same model with only the outputs that training compares with targets.
It shares the model's tensors, and is never saved.
"""

import difflib
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from circlet.analysis.axes import rearranged_input
from circlet.analysis.layers import Layer, find_layers
from circlet.analysis.mean_action import without_noise
from circlet.analysis.obstacles import describe_obstacles, find_obstacles, fitted_otherwise
from circlet.analysis.state import state_outputs, with_outputs
from circlet.ir import FLOAT32, Graph, Model, Node, Shape, Tensor, has_grid
from circlet.ir.model import check_is_model
from circlet.ir.storage import holds_reals
from circlet.ops import COMPOSITES, traits_of
from circlet.ops.sampling import is_sampling
from circlet.support.errors import ModelError, SettingsError, UnsupportedError, setting

Names = Sequence[str] | None
"""Of the tensors to train against. None leaves them to be found."""
CANDIDATES_NAME = "circlet/candidates"
"""No file has this tensor. To name it is to train a detector on boxes."""
NEXT_TOKENS_NAME = "circlet/next_tokens"
"""Nor this one, which stands for a language model's logits when it is given only token ids."""
MAY_HOLD_WEIGHTS = "may_hold_weights"
"""An importer's note on a node that it could not translate."""


def is_real(tensor: Tensor) -> bool:
    return tensor.dtype == FLOAT32 or has_grid(tensor)


def _values_read(node: Node) -> list[Tensor]:
    return [] if traits_of(node.op).reads_shape else node.operands


class _Search:
    """Follows the weights' influence forwards, and then goes back from the outputs that lost it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph = graph.pruned()
        self.weights = {weight for layer in find_layers(graph) for weight in layer.roles}
        self.varying = graph.downstream_of(graph.inputs)
        self.learned = set(self.weights)
        """What depends on a weight."""
        self.direct = set(self.weights)
        """What a gradient can leave from without passing a choice."""
        self.chosen: set[Tensor] = set()
        """What depends on a choice among learned scores."""
        self.picked: set[Tensor] = set()
        """Learned values that such a choice has let through."""
        self.blocked: dict[Tensor, Node] = {}
        """What cannot be computed, and the operator that is the cause."""
        for node in graph.nodes:
            self._visit(node)

    def _visit(self, node: Node) -> None:
        traits, read = traits_of(node.op), _values_read(node)
        causes = [self.blocked[tensor] for tensor in node.operands if tensor in self.blocked]
        if node.op not in COMPOSITES or causes:
            self.blocked.update(dict.fromkeys(node.outputs, causes[0] if causes else node))
        if self.learned.isdisjoint(read):
            return
        self.learned.update(node.outputs)
        follows_choice = not self.chosen.isdisjoint(read)
        if traits.chooses or traits.shortlists or follows_choice:
            self.chosen.update(node.outputs)
        reals = [t for t in node.outputs if t.dtype.kind in "fc" or t.quantization]
        is_lookup = traits.movement == "gather" and not self.chosen.isdisjoint(read[1:])
        has_direct, has_picked = (not each.isdisjoint(read) for each in (self.direct, self.picked))
        if traits.shortlists or (is_lookup and read[0] in self.varying):
            self.picked.update(reals)
        elif has_direct or (has_picked and (traits.reduces or traits.linear)):
            # What is picked and then pooled, as by a mixture of experts, is still the network.
            self.direct.update(reals)
        elif has_picked:
            self.picked.update(reals)

    def _is_end(self, tensor: Tensor) -> bool:
        is_sound = tensor in self.direct and tensor not in self.blocked
        return is_sound and tensor in self.varying and is_real(tensor)

    def _before(self, tensors: Iterable[Tensor], stops: Callable[[Tensor], bool]) -> set[Tensor]:
        """They and all that they are computed from, as far back as a tensor that `stops`."""
        found = set(tensors)
        for node in reversed(self.graph.nodes):
            if any(tensor in found and not stops(tensor) for tensor in node.outputs):
                found.update(_values_read(node))
        return found

    def _weights_of(self, tensors: Iterable[Tensor]) -> set[Tensor]:
        return self.weights & self._before(tensors, lambda _: False)

    def _entrances(self, outputs: list[Tensor], kept: list[Tensor]) -> list[Tensor]:
        """What the tail of these outputs reads, without what only repeats another's weights."""
        reached = self._before(outputs, self._is_end)
        found = [t for t in self.graph.tensors if t in reached and self._is_end(t)]
        covered, ends = self._weights_of(kept), list[Tensor]()
        for tensor in found:
            own = self._weights_of([tensor])
            repeats = (
                own <= self._weights_of([each]) for each in ends if self._feeds(each, tensor)
            )
            if not own <= covered and not any(repeats):
                ends.append(tensor)
        return ends

    def _feeds(self, source: Tensor, tensor: Tensor) -> bool:
        return source in self._before([tensor], lambda _: False)

    def _whole_of(self, output: Tensor) -> Tensor:
        """The scores that a label is chosen from, if the output shows only some. All must learn."""
        tensor = output
        while (node := self.graph.producers.get(tensor)) and traits_of(node.op).movement:
            tensor, *others = node.operands
            if not self.varying.isdisjoint(others):
                break
            is_compared = any(traits_of(each.op).chooses for each in self.graph.consumers[tensor])
            if is_compared and tensor.size > output.size:
                return tensor
        return output

    def _is_tail(self, output: Tensor) -> bool:
        if cause := self.blocked.get(output):
            return output in self.learned or is_sampling(cause.op)
        return output in self.learned and output not in self.direct

    def ends(self) -> list[Tensor]:
        outputs = self.graph.outputs
        reals = [tensor for tensor in outputs if is_real(tensor)]
        tails = list(filter(self._is_tail, outputs))
        if not tails:
            return reals
        # Beside a tail there may be constants, such as the version of the file's interface.
        kept = [tensor for tensor in reals if tensor in self.varying and tensor not in tails]
        kept = list(dict.fromkeys(map(self._whole_of, kept)))
        has_result = not set(kept) <= set(state_outputs(self.graph))
        wanted = [tensor for tensor in tails if is_real(tensor) or not has_result]
        ends = [*kept, *self._entrances(wanted, kept)]
        left_out = self._before(tails, self._is_end) - self._before(ends, lambda _: False)
        if any(self._is_stranded_layer(tensor) for tensor in left_out):
            return reals  # what cannot run is part of the network, and will be named
        return ends or reals

    def _is_stranded_layer(self, tensor: Tensor) -> bool:
        node = self.graph.producers.get(tensor)
        if node is None or tensor not in self.blocked:
            return False
        fixed = [each for each in node.operands if each not in self.varying]
        return any(each in self.learned and each not in self.blocked for each in fixed) and (
            node.op in COMPOSITES and bool(traits_of(node.op).roles or traits_of(node.op).linear)
        )

    def _are_probabilities(self, tensor: Tensor | None) -> bool:
        while tensor and (node := self.graph.producers.get(tensor)):
            if traits_of(node.op).squashes:
                return True
            tensor = node.operands[0] if node.op == "DEQUANTIZE" else rearranged_input(node)
        return False

    def doubt(self, ends: Sequence[Tensor]) -> str | None:
        """Why targets that are meant for the model's outputs might teach `ends` the wrong thing."""
        inner = [tensor for tensor in ends if tensor not in self.graph.outputs]
        for end in inner:
            for node in self.graph.consumers[end]:
                if traits_of(node.op).seeks_least and len(ends) == 1:
                    return f"{node.describe()} takes the lowest of {end.name!r}, not the highest"
        scores = [tensor for tensor in inner if not self._are_probabilities(tensor)]
        for output in self.graph.outputs if scores else ():
            cause = self.blocked.get(output)
            if cause is None or is_sampling(cause.op) or self._follows_decision(cause):
                continue
            keeps_size = is_real(output) and any(end.size == output.size for end in scores)
            if keeps_size or self._may_be_layer(cause):
                return f"{cause.op} may be part of the network"
        return None

    def _follows_decision(self, node: Node) -> bool:
        """Whether it reads the result of a choice or a threshold."""
        read = self.learned.intersection(node.operands)
        return not self.chosen.isdisjoint(read) or not self.direct.issuperset(read)

    def _may_be_layer(self, node: Node) -> bool:
        tables = [t for t in node.operands if t.is_constant and holds_reals(t) and t.size > 1]
        if any(name.endswith("subgraph_index") for name in node.attrs):
            return True  # a loop or a branch, with weights of its own
        data = self.varying.intersection(self.learned, node.operands)
        return len(data) <= 1 and bool(tables or node.attrs.get(MAY_HOLD_WEIGHTS))


_Cut = tuple[Graph | None, str | None]
"""The graph, unless it stays as it is; and any doubt about it."""
_CUTS: weakref.WeakKeyDictionary[Graph, dict[tuple[str, ...] | None, _Cut]]
_CUTS = weakref.WeakKeyDictionary()


def _may_have_tail(graph: Graph) -> bool:
    if not all(map(is_real, graph.outputs)):
        return True
    records = (COMPOSITES.get(node.op) for node in graph.nodes)
    return any(each is None or each.chooses or each.shortlists for each in records)


def _named(graph: Graph, names: Sequence[str]) -> list[Tensor]:
    computed = {tensor.name: tensor for tensor in (*graph.producers, *graph.outputs)}
    for name in names:
        if name not in computed:
            reals = [each for each, tensor in computed.items() if is_real(tensor)]
            close = difflib.get_close_matches(name, reals, n=3) or reals[-3:]
            raise SettingsError(
                f"{setting('outputs')} names {name!r}, but the model computes no such tensor; did "
                f"you mean {' or '.join(map(repr, close))}?"
            )
        if not is_real(computed[name]):
            raise SettingsError(
                f"{setting('outputs')} names {name!r}, which is {computed[name].dtype} and so has "
                "no gradient"
            )
    return [computed[name] for name in names]


def _cut(graph: Graph, names: Names) -> _Cut:
    key, known = None if names is None else tuple(names), _CUTS.setdefault(graph, {})
    if key in known:
        return known[key]
    # A decoder's keys and values are for its next run, and have no targets.
    ends, doubt = [tensor for tensor in graph.outputs if tensor.role != "cache"], None
    network = graph
    if key == (CANDIDATES_NAME,) and ends[0].name != CANDIDATES_NAME:
        from circlet.analysis.candidates import with_candidates

        network = with_candidates(graph)
        ends = list(network.outputs)
    elif key == (NEXT_TOKENS_NAME,) and ends[0].name != NEXT_TOKENS_NAME:
        from circlet.analysis.next_tokens import with_next_tokens

        network = with_next_tokens(graph)
        ends = list(network.outputs)
    elif names is not None:
        ends, network = _named(graph, names), without_noise(graph)
    elif _may_have_tail(graph):
        search = _Search(replace(graph, outputs=tuple(ends)))
        found = search.ends()
        if not set(found) <= set(ends) and (network := without_noise(graph)) is not graph:
            search = _Search(replace(network, outputs=tuple(ends)))
            found = [tensor for tensor in search.ends() if tensor in search.varying]
        ends = found or ends
        doubt = search.doubt(ends)
    is_whole = network is graph and ends == list(graph.outputs)
    cut = None if is_whole else with_outputs(network, ends)
    if cut:
        _CUTS[cut] = {None: (None, None)}
    known[key] = cut, doubt
    return known[key]


def without_tail(graph: Graph, names: Names = None) -> Graph:
    """The graph itself if it has no tail."""
    return _cut(graph, names)[0] or graph


def _specialized(
    specialize: Callable[[Model, tuple[Shape, ...]], Graph],
    names: Sequence[str],
    inputs: tuple[Tensor, ...],
    model: Model,
    shapes: tuple[Shape, ...],
) -> Graph:
    if len(inputs) > len(shapes):  # those that follow from the token ids have their shape
        model = replace(model, graph=replace(model.graph, inputs=inputs))
        shapes *= len(inputs)
    try:
        return without_tail(specialize(model, shapes), names)
    except SettingsError:
        raise ModelError(f"for these shapes it does not compute all of {names}") from None


def network_of(model: Model, names: Names = None) -> Model:
    """The model up to the tensors that are named, or else up to its tail, if it has one."""
    check_is_model(model)
    graph = without_tail(model.graph, names)
    if graph is model.graph:
        return model
    used, source = set(graph.tensors), model.source
    if source and source.specialize:
        ends = [tensor.name for tensor in graph.outputs]
        specialize = partial(_specialized, source.specialize, ends, model.graph.inputs)
        source = replace(source, specialize=specialize)
    parameters = {name: weight for name, weight in model.parameters.items() if weight in used}
    return replace(model, graph=graph, parameters=parameters, source=source)


def without_state_outputs(graph: Graph) -> Graph:
    """A streaming network with only the outputs that are its results."""
    state = state_outputs(graph)
    names = [tensor.name for tensor in graph.outputs if tensor not in state and is_real(tensor)]
    return without_tail(graph, names) if state and names else graph


def checked_network(model: Model, names: Names = None) -> Model:
    """For training and scoring, which must be sure of where the network ends."""
    network = network_of(model, names)
    if doubt := _cut(model.graph, names)[1]:
        ends = [tensor.name for tensor in network.outputs]
        shown = setting("outputs", ",".join(ends), python=f"outputs={ends}")
        obstacles = find_obstacles(model.graph)
        if cause := fitted_otherwise(obstacles):
            raise UnsupportedError(f"{model.label} cannot train: {cause}")
        if obstacles:
            doubt = f"{describe_obstacles(obstacles)}. {doubt}"
        raise UnsupportedError(
            f"{model.label} cannot train as it is: {doubt}; if the targets are meant for what "
            f"comes before that, say so with {shown}"
        )
    return network


def layers_before(graph: Graph, names: Names) -> list[Layer]:
    """Those that the named tensors depend on; without names, all."""
    layers = find_layers(graph)
    if names is None:
        return layers
    used = set(without_tail(graph, names).tensors)
    return [layer for layer in layers if not used.isdisjoint(layer.roles)]
