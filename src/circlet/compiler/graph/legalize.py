"""Turning each primitive into the form that the target's kernels take."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace

from circlet.compiler.graph.step import StepGraph
from circlet.ir import Node, Tensor
from circlet.ir.loop import Loop, is_loop, loop_results
from circlet.ops import PRIMITIVES, Builder, Context

MOST_WEIGHTS_COPIED = 32 << 20
"""In values. Beyond it, a second copy costs more memory than its few percent of speed are worth."""


def legalize(step: StepGraph) -> StepGraph:
    """Tensors keep their identity. Nodes on constants stay as they are, for the folder."""
    graph, rounds = step.graph, step.options.batching.rounds
    varying = graph.downstream_of([*graph.inputs, *loop_results(graph)])
    trained = graph.downstream_of(step.task.state.tensors) - varying
    frozen = frozenset(graph.tensors) - varying - trained
    context = replace(step.context, steady=frozen | trained)
    weights = sum(tensor.size for tensor in frozen if tensor.is_constant)
    context = replace(context, spares_weights=weights > MOST_WEIGHTS_COPIED)
    if context.policy.keeps_copies:
        reused = frozenset(trained if rounds > 1 else ())
        context = replace(context, frozen=frozen, reused=reused, rounds=rounds)
    elif context.target.has_flash:
        context = replace(context, frozen=frozen)
    g = Builder()
    _legalize_nodes(g, graph.nodes, frozen, context)
    return replace(step, graph=g.graph(graph.inputs, graph.outputs))


def _legalize_nodes(
    g: Builder, nodes: Sequence[Node], frozen: Collection[Tensor], context: Context
) -> None:
    for node in nodes:
        g.scope = node.output.name
        if is_loop(node):
            _legalize_loop(g, Loop.of(node), context)
            continue
        runs = node.output not in frozen and node.output.size > 0
        result = PRIMITIVES[node.op].legalize(g, node, context) if runs else None
        if result is None:
            g.nodes.append(node)
        else:
            assert result is g.nodes[-1].output and result.shape == node.output.shape
            g.nodes[-1] = replace(g.nodes[-1], outputs=node.outputs)


def _legalize_loop(g: Builder, loop: Loop, context: Context) -> None:
    """Each step reads the captured tensors unchanged, so what is made of them leaves the loop."""
    reused = frozenset(loop.captured if context.policy.packs_for_loops else ())
    start, inside = len(g.nodes), replace(context, reused=reused, rounds=loop.steps)
    _legalize_nodes(g, loop.nodes, (), inside)
    g.nodes += _without_repeats(replace(loop, nodes=g.take_back(start))).closed("scan")


def _without_repeats(loop: Loop) -> Loop:
    """A body may run a layer several times, as bands do. One copy of its weights serves them."""
    body = loop.body
    own = body.downstream_of(body.inputs).union(body.outputs)
    firsts: dict[Hashable, Tensor] = {}
    repeats: dict[Tensor, Tensor] = {}
    for node in (node for node in body.nodes if own.isdisjoint(node.outputs)):
        key = node.op, repr(node.attrs), *(repeats.get(x, x) for x in node.operands)
        if not is_loop(node) and firsts.setdefault(key, node.output) is not node.output:
            repeats[node.output] = firsts[key]
    if not repeats:
        return loop
    kept = replace(body, nodes=tuple(node for node in body.nodes if node.output not in repeats))
    return replace(loop, nodes=kept.with_tensors(repeats).nodes)
