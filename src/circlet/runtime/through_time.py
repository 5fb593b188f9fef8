"""From the primitives of one call of a streaming model to those of a whole recording.

Only what leads from one state to the next runs in the loop. The layers before and after it take
all chunks at once, and a final softmax or sigmoid stays where a loss can find it.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from circlet.analysis.logits import prediction_of
from circlet.compiler.graph.vmap import Stacking
from circlet.ir import Graph, Node, Tensor
from circlet.ops import Builder
from circlet.ops.loops import Results, scan


class Link(NamedTuple):
    """A part of the state, in a graph of primitives."""

    first: Tensor
    before: Tensor
    after: Tensor


def _needed(nodes: Sequence[Node], results: Iterable[Tensor]) -> tuple[Node, ...]:
    return Graph((), tuple(results), tuple(nodes)).pruned().nodes


def _read_by(nodes: Iterable[Node], results: Iterable[Tensor]) -> list[Tensor]:
    return list(dict.fromkeys([*(t for node in nodes for t in node.operands), *results]))


def _emit_copy(
    g: Builder, nodes: Sequence[Node], given: Mapping[Tensor, Tensor], results: Iterable[Tensor]
) -> list[Tensor]:
    graph = Graph((), tuple(results), tuple(nodes))
    graph = graph.with_tensors({**{t: replace(t) for t in graph.producers}, **given})
    g.nodes += graph.nodes
    return list(graph.outputs)


class Recording:
    """`stacks` has, for each input that changes from chunk to chunk, all its values by time."""

    def __init__(
        self,
        g: Builder,
        call: Graph,
        steps: int,
        stacks: Mapping[Tensor, Tensor],
        links: Sequence[Link],
    ) -> None:
        self._g, self._call, self._steps, self._links = g, call, steps, links
        self._stacking = Stacking(g, steps, dict(stacks))
        self._stacks = self._stacking.stacks
        self._recurrent = call.downstream_of(link.before for link in links)

    def results(self, each: Sequence[Tensor], last: Sequence[Tensor]) -> Results:
        """For `each` its values by time, and for `last` those of the last chunk."""
        call, afters = self._call, [link.after for link in self._links]
        recurrent = [node for node in call.nodes if node.output in self._recurrent]
        self._for_all_chunks(node for node in call.nodes if node.output not in self._recurrent)

        in_loop = _needed(recurrent, afters)
        kept = {t for node in in_loop for t in node.outputs} - self._squashed([*each, *last])
        later = [node for node in recurrent if node.output not in kept]
        ending = [tensor for tensor in last if tensor not in afters]
        for_each, for_last = _needed(later, each), _needed(later, ending)
        made = {tensor for node in later for tensor in node.outputs}
        read = _read_by([*for_each, *for_last], [*each, *ending])
        stacked = [t for t in read if t in self._recurrent and t not in made]
        finals = self._loop(in_loop, self._links, stacked)

        ends = {t: self._last_of(t) for t in _read_by(for_last, ending) if t in self._stacks}
        found = dict(zip(ending, _emit_copy(self._g, for_last, ends, ending), strict=True))
        self._for_all_chunks(for_each)
        found.update(zip(afters, finals, strict=True))
        return list(map(self._stacking.stack_of, each)), [found[tensor] for tensor in last]

    def _squashed(self, outputs: Collection[Tensor]) -> set[Tensor]:
        """What follows their logits. Even if it is state too, it is computed after the loop."""
        predictions = (prediction_of(self._call, output, None) for output in outputs)
        logits = {each.logits for each in predictions if each.logits is not each.output}
        return self._call.downstream_of(logits) - logits

    def _for_all_chunks(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if not self._stacking.emit([node]):
                self._loop([node], (), node.outputs)

    def _loop(
        self, nodes: Sequence[Node], links: Sequence[Link], stacked: Sequence[Tensor]
    ) -> list[Tensor]:
        """Adds to the stacks, and gives the last state."""
        results = [*(link.after for link in links), *stacked]
        read = [tensor for tensor in _read_by(nodes, results) if tensor in self._stacks]
        changing = [*(link.before for link in links), *read]

        def step(befores: list[Tensor], parts: list[Tensor]) -> Results:
            given = dict(zip(changing, [*befores, *parts], strict=True))
            values = _emit_copy(self._g, nodes, given, results)
            return values[: len(links)], values[len(links) :]

        self._g.scope = "recording"
        firsts, sequences = [link.first for link in links], [self._stacks[t] for t in read]
        finals, stacks = scan(self._g, step, firsts, sequences, self._steps)
        self._stacks.update(zip(stacked, stacks, strict=True))
        return finals

    def _last_of(self, tensor: Tensor) -> Tensor:
        stack = self._stacks[tensor]
        return self._g.reshape(self._g.slice(stack, -stack.rank, -1, None), tensor.shape)
