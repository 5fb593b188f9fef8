"""Shaping a forward pass's loops for speed and memory. No value changes, apart from rounding."""

import math
from collections.abc import Sequence
from dataclasses import replace

from circlet.compiler.graph.vmap import Stacking
from circlet.ir import Graph, Node, Tensor
from circlet.ir.loop import Loop, Series, is_loop, loop_results, needed_nodes, stack_of
from circlet.ops import PRIMITIVES, Builder
from circlet.ops.loops import Results, scan, steps_at, steps_first

FEWEST_STEPS_TO_CUT = 12
SAVED_PER_CARRIED = 4
"""About how much more a step saves for its gradient than it hands to the next."""


def arranged(graph: Graph, in_segments: bool) -> Graph:
    g = Builder()
    _arrange(g, needed_nodes(graph.nodes, graph.outputs), in_segments)
    return g.graph(graph.inputs, graph.outputs)


def _arrange(g: Builder, nodes: Sequence[Node], in_segments: bool) -> None:
    for node in nodes:
        if not is_loop(node):
            g.nodes.append(node)
            continue
        g.scope = node.output.name
        given = Loop.of(node)
        loop = replace(
            given,
            sequences=[Series(steps_first(g, s), s.part) for s in given.sequences],
            stacks=[stack_of(s.part, given.steps, name=g.scope) for s in given.stacks],
        )
        if in_segments and _can_be_cut(node):
            _emit_segments(g, loop)
        else:
            _emit_whole(g, loop, in_segments)
        for made, (whole, _, axis) in zip(loop.stacks, given.stacks, strict=True):
            _give(g, steps_at(g, made.whole, axis), whole)


def _give(g: Builder, value: Tensor, wanted: Tensor) -> None:
    """Later nodes read the value as `wanted`."""
    g.nodes.append(Node("reshape", (value,), (wanted,), {"shape": wanted.shape}))


def _emit_whole(g: Builder, loop: Loop, in_segments: bool) -> None:
    # A loop that carries nothing is there to keep its steps' work apart.
    if loop.carries and not loop.recomputes:
        loop = _with_layers_hoisted(g, loop)
    body = Builder()
    _arrange(body, loop.nodes, in_segments)
    g.nodes += replace(loop, nodes=body.nodes).closed("scan")


def _hoistable(loop: Loop) -> list[Node]:
    """The layers that no carry reaches, what they read, and the arithmetic that finishes them."""
    body = loop.body
    carried = body.downstream_of([*(carry.before for carry in loop.carries), *loop_results(body)])
    free = [node for node in body.nodes if node.output not in carried]
    results: set[Tensor] = set()
    for node in free:
        record = PRIMITIVES[node.op]
        follows = any(x in results and x.size == node.output.size for x in node.operands)
        if record.traits.linear or (follows and (record.is_view or record.traits.is_elementwise)):
            results.add(node.output)
    return list(Graph((), tuple(results), body.nodes).pruned().nodes)


def _with_layers_hoisted(g: Builder, loop: Loop) -> Loop:
    """One large product before the loop is far quicker than a small one in every step."""
    hoisted, start = _hoistable(loop), len(g.nodes)
    stacking = Stacking(g, loop.steps, {series.part: series.whole for series in loop.sequences})
    if not stacking.emit(hoisted):
        g.take_back(start)
        return loop
    gone = set(hoisted)
    rest = replace(loop, nodes=[node for node in loop.nodes if node not in gone])
    read = {*rest.body.consumers, *rest.body.outputs}
    sequences = [Series(whole, part) for part, whole in stacking.stacks.items() if part in read]
    return replace(rest, sequences=sequences)


def has_long_loops(graph: Graph) -> bool:
    """Whether cutting loops into segments would change it."""
    loops = filter(is_loop, graph.nodes)
    return any(_can_be_cut(node) or has_long_loops(node.attrs["body"]) for node in loops)


def _can_be_cut(node: Node) -> bool:
    attrs = node.attrs
    return attrs["steps"] >= FEWEST_STEPS_TO_CUT and not attrs["recomputes"]


def _segment_length(steps: int) -> int:
    """Near the one that holds least. A divisor needs no second loop for the rest."""
    best = max(round(math.sqrt(steps / SAVED_PER_CARRIED)), 2)
    divisors = [size for size in range(max(best // 2, 2), 2 * best + 1) if steps % size == 0]
    return min(divisors, key=lambda size: abs(math.log(size / best)), default=best)


def _emit_segments(g: Builder, loop: Loop) -> None:
    """A loop over segments of steps. Only the carries between segments are saved for the backward
    pass, which computes each segment again: memory then grows with the root of the count."""
    scope, length = g.scope, _segment_length(loop.steps)
    count, rest = divmod(loop.steps, length)

    def run(carries: Sequence[Tensor], sequences: Sequence[Tensor], steps: int) -> Results:
        side = Builder()
        side.scope = scope

        def step(befores: list[Tensor], parts: list[Tensor]) -> Results:
            nodes, afters, results = loop.step(befores, parts)
            side.nodes += nodes
            return afters, results

        results = scan(side, step, carries, sequences, steps, loop.backward)
        for node in side.nodes:
            if is_loop(node):
                _emit_whole(g, Loop.of(node), in_segments=True)
            else:
                g.nodes.append(node)
        g.scope = scope
        return results

    def parts_in(times: range) -> list[Tensor]:
        return [g.slice(s.whole, 0, times.start, times.stop) for s in loop.sequences]

    first = rest if loop.backward else 0
    main = parts_in(range(first, first + count * length))
    lasts, stacks = scan(
        g,
        lambda carries, segments: run(carries, segments, length),
        [carry.first for carry in loop.carries],
        [g.reshape(x, (count, length, *x.shape[1:])) for x in main],
        count,
        loop.backward,
        recomputes=True,
    )
    pieces = [[g.reshape(x, (count * length, *x.shape[2:]))] for x in stacks]
    if rest:
        times = range(rest) if loop.backward else range(loop.steps - rest, loop.steps)
        lasts, ends = map(list, run(lasts, parts_in(times), rest))
        for piece, end in zip(pieces, ends, strict=True):
            piece.insert(0 if loop.backward else 1, end)
    for last, carry in zip(lasts, loop.carries, strict=True):
        _give(g, last, carry.last)
    for piece, series in zip(pieces, loop.stacks, strict=True):
        _give(g, g.concatenate(piece, 0), series.whole)
