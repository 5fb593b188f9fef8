"""Finding a streaming model's state, also where it goes out as an output and comes back in.

Equal shapes prove nothing, since a denoiser's output has its input's shape too. An input and an
output are a pair if their names say so, or if the graph treats them as only state is treated.
"""

import re
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from circlet.analysis.axes import values_after
from circlet.ir import Graph, Node, Tensor
from circlet.ir.loop import is_loop, like
from circlet.ir.state import GIVES_STATE, Carried, is_variable, next_state, state_in_variables
from circlet.ops import traits_of

STATE_WORDS = re.compile(r"states?n?|caches?|memory|mem|carry|buffers?|[hc][nx]?")
DIRECTION_WORDS = re.compile(
    r"in(put)?s?|out(put)?s?|prev(ious)?|old|init(ial)?|new|next|last|final|updated|n|"
    r"serving|default"
)


def _words(tensor: Tensor) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", tensor.name.partition(":")[0])
    return re.findall(r"[a-z]+|\d+", spaced.lower())


def _is_named_as_state(tensor: Tensor) -> bool:
    """A transformer's hidden states are its activations."""
    words = _words(tensor)
    return any(map(STATE_WORDS.fullmatch, words)) and "hidden states" not in " ".join(words)


def _are_namesakes(before: Tensor, after: Tensor) -> bool:
    """As state_in and state_out, cache_3 and new_cache_3, or h0 and hn."""
    first, second = (
        [word.removesuffix("n") for word in _words(tensor) if not DIRECTION_WORDS.fullmatch(word)]
        for tensor in (before, after)
    )
    return first in (second, [*second, "0"])


def _only_moves(node: Node) -> bool:
    traits = traits_of(node.op)
    return bool(traits.movement) or traits.changes_precision


def _is_linear(node: Node) -> bool:
    return _only_moves(node) or traits_of(node.op).arithmetic in ("shift", "scale")


def _is_no_layer(node: Node) -> bool:
    return _only_moves(node) or traits_of(node.op).is_elementwise


def _saturates(node: Node) -> bool:
    """As the tanh and the sigmoid of a recurrent cell do."""
    traits = traits_of(node.op)
    return traits.is_elementwise and traits.bounds[0] >= -1 and traits.bounds[1] <= 1


class _Evidence:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._reach = {given: values_after(graph, [given]) for given in graph.inputs}

    def _after(self, sources: Iterable[Tensor], passes: Callable[[Node], bool]) -> set[Tensor]:
        return values_after(self._graph, sources, passes)

    def _before(self, result: Tensor, passes: Callable[[Node], bool]) -> list[Node]:
        """The nodes of that kind by way of which it gets its values."""
        wanted, nodes = {result}, []
        for node in reversed(self._graph.nodes):
            if not wanted.isdisjoint(node.outputs) and passes(node):
                wanted.update(node.operands)
                nodes.append(node)
        return nodes

    def _has_news(self, tensors: Sequence[Tensor], before: Tensor) -> bool:
        """Whether another input of real values has a part in one of them."""
        others = (
            reach
            for given, reach in self._reach.items()
            if given is not before and (given.dtype.kind == "f" or given.quantization)
        )
        return any(not reach.isdisjoint(tensors) for reach in others)

    def _is_delay_line(self, before: Tensor, after: Tensor) -> bool:
        """The output is the input, moved along by new values."""
        moved = self._after([before], _only_moves)
        return any(
            traits_of(node.op).movement == "join"
            and node.output in moved
            and self._has_news([each for each in node.operands if each not in moved], before)
            for node in self._before(after, _only_moves)
        )

    def _is_gated(self, before: Tensor, after: Tensor) -> bool:
        """The output is a share of the input plus something new, as in an LSTM or a GRU."""
        carried, nodes = self._after([before], _is_linear), self._before(after, _is_linear)
        gates = [node.output for node in self._graph.nodes if _saturates(node)]
        shares = self._after(gates, _is_linear)
        gated = [
            node.output
            for node in nodes
            if traits_of(node.op).arithmetic == "scale" and node.output in carried
            if self._has_news([each for each in node.operands if each in shares], before)
        ]
        kept = self._after(gated, _only_moves)
        return any(
            traits_of(node.op).arithmetic == "shift"
            and not kept.isdisjoint(node.operands)
            and self._has_news([each for each in node.operands if each not in kept], before)
            for node in nodes
        )

    def _is_cell_output(self, before: Tensor, after: Tensor) -> bool:
        """The output squashes one dense layer on the input and on new values."""
        moved = self._after([before], _only_moves)
        products = [
            node.output
            for node in self._graph.nodes
            if traits_of(node.op).linear == "product" and node.inputs[0] in moved
        ]
        sums = self._after(products, _is_linear)
        return any(
            _saturates(node) and node.inputs[0] in sums and self._has_news(node.operands, before)
            for node in self._before(after, _is_no_layer)
        )

    def _is_carry(self, before: Tensor, after: Tensor) -> bool:
        """The input starts a loop's carry, and the output is how that ends."""
        moved = self._after([before], _only_moves)
        lasts = [
            last
            for node in filter(is_loop, self._graph.nodes)
            for first, last in zip(node.inputs[: node.attrs["carries"]], node.outputs, strict=False)
            if first in moved
        ]
        return after in self._after(lasts, _only_moves)

    def strength(self, before: Tensor, after: Tensor) -> tuple[bool, ...]:
        """The kinds of evidence for a pair, the strongest first."""
        others = [each for each in self._graph.outputs if each is not after]
        is_named = _is_named_as_state(before)
        are_namesakes = is_named and _are_namesakes(before, after)
        if self._reach[before].isdisjoint(others):
            return ()
        if not any(after in reach for given, reach in self._reach.items() if given is not before):
            return (are_namesakes,)  # a counter, perhaps
        tests = (self._is_delay_line, self._is_gated, self._is_carry)
        is_kept = any(test(before, after) for test in tests)
        is_named = is_named and after in self._reach[before]
        return are_namesakes, is_kept, self._is_cell_output(before, after), is_named


def _could_pair(before: Tensor, after: Tensor) -> bool:
    is_alike = (before.shape, before.dtype) == (after.shape, after.dtype)
    return is_alike and before is not after and before.size > 0


def _find_pairs(graph: Graph, known: Sequence[Carried]) -> list[Carried]:
    """Where two readings have the same evidence, neither is taken."""
    taken = {tensor for each in known for tensor in (each.before, each.after)}
    inputs, outputs = (
        [t for t in ends if t not in taken] for ends in (graph.inputs, graph.outputs)
    )
    candidates = [(a, b) for a in inputs for b in outputs if _could_pair(a, b)]
    if len(inputs) < 2 or len(outputs) < 2 or not candidates:
        return []
    evidence = _Evidence(graph)
    open_pairs = {pair: found for pair in candidates if any(found := evidence.strength(*pair))}
    pairs: dict[Tensor, Tensor] = {}
    while sure := [pair for pair in open_pairs if _beats_rivals(pair, open_pairs)]:
        pairs.update(sure)
        used = {tensor for pair in sure for tensor in pair}
        open_pairs = {pair: found for pair, found in open_pairs.items() if used.isdisjoint(pair)}
    if len(pairs) in (len(inputs), len(outputs)):  # something must be data, and a result
        return []
    return [Carried(before, pairs[before]) for before in inputs if before in pairs]


def _beats_rivals(
    pair: tuple[Tensor, Tensor], strengths: dict[tuple[Tensor, Tensor], tuple[bool, ...]]
) -> bool:
    rivals = (other for other in strengths if other != pair and not set(other).isdisjoint(pair))
    return all(strengths[other] < strengths[pair] for other in rivals)


_FOUND: weakref.WeakKeyDictionary[Graph, tuple[Carried, ...]] = weakref.WeakKeyDictionary()


def state_of(graph: Graph) -> tuple[Carried, ...]:
    """That in variables, and then that among the inputs and outputs."""
    if graph not in _FOUND:
        known = state_in_variables(graph)
        _FOUND[graph] = (*known, *_find_pairs(graph, known))
    return _FOUND[graph]


def state_outputs(graph: Graph) -> list[Tensor]:
    """The outputs that only exist to come back in."""
    afters = {each.after for each in state_of(graph) if each.before in graph.inputs}
    return [tensor for tensor in graph.outputs if tensor in afters]


def with_outputs(graph: Graph, outputs: Sequence[Tensor]) -> Graph:
    """The graph for other outputs. State that is no longer among them is still handed on."""
    marked = {each.before for each in state_in_variables(graph)}
    marks = (next_state(a, b) for a, b, _ in state_of(graph) if a not in marked)
    return Graph(graph.inputs, tuple(outputs), (*graph.nodes, *marks)).pruned()


def operator_state(graph: Graph) -> list[Tensor]:
    """That of recurrent operators, which LiteRT also keeps between calls."""
    return [t for t in graph.tensors if t.is_state and not is_variable(graph, t)]


def with_operator_state(graph: Graph) -> Graph:
    """Each recurrent operator also gives its last state, as if to a variable."""
    own, nodes = set(operator_state(graph)), []
    for node in graph.nodes:
        places = tuple(index for index, tensor in enumerate(node.inputs) if tensor in own)
        lasts = {t: like(t, name=f"{t.name}/last") for t in node.operands if t in own}
        if places:
            attrs = {**node.attrs, GIVES_STATE: places}
            node = replace(node, outputs=(*node.outputs, *lasts.values()), attrs=attrs)
        nodes += [node, *(next_state(before, after) for before, after in lasts.items())]
    return replace(graph, nodes=tuple(nodes)) if own else graph
