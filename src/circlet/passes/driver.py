"""Running passes until none changes anything."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from circlet.analysis.quantized import is_quantized_graph
from circlet.ir import Graph, Model, Shape, Tensor
from circlet.ir.model import learned_scalars
from circlet.passes import chains, cleanup, fusion, pads, patterns, transposes
from circlet.passes.editor import Editor, Goal, Pass, with_checked_sizes
from circlet.passes.expansion import graph_for_shapes
from circlet.passes.noise import with_noise
from circlet.passes.variables import Variables, expand_quantized, with_rounded_variables

PASSES: list[Pass] = [
    *cleanup.PASSES,
    chains.PASS,
    transposes.PASS,
    patterns.PASS,
    pads.PASS,
    *fusion.PASSES,
    cleanup.MERGE_CONSTANTS,
]
MAX_ROUNDS = 64
"""Far more than any graph has needed. Stopping early leaves a correct graph."""

# A graph with none of these gives the compiler's passes nothing to gain.
WORTH_REWRITING = {"TRANSPOSE", "MUL", "DIV", "ERF"}

Observer = Callable[[Pass, Graph], None]


def run_passes(
    graph: Graph, passes: Sequence[Pass], goal: Goal, observer: Observer | None = None
) -> tuple[Graph, Counter[str]]:
    """The rewritten graph, and how much each pass changed. `observer` sees each change."""
    checked, sizes = with_checked_sizes(graph)
    editor = Editor(checked, sizes, goal)
    changes = _to_fixed_point(editor, passes, observer)
    if not changes:
        return graph, changes
    return _with_names_kept(sizes.restored(editor.graph()), graph), changes


def _to_fixed_point(
    editor: Editor, passes: Sequence[Pass], observer: Observer | None = None
) -> Counter[str]:
    changes: Counter[str] = Counter()
    for _ in range(MAX_ROUNDS):
        before = changes.total()
        for one in passes:
            if count := one.run(editor):
                changes[one.name] += count
                if observer:
                    observer(one, editor.graph())
        if changes.total() == before:
            break
    return changes


def _with_names_kept(graph: Graph, original: Graph) -> Graph:
    """Inputs and outputs keep their names, and all other names are made unique."""
    renamed = {
        new: replace(new, name=old.name, origin=old.origin, unknown_axes=old.unknown_axes)
        for new, old in zip(graph.outputs, original.outputs, strict=True)
        if new is not old and new not in graph.inputs
    }
    taken = {tensor.name for tensor in (*original.inputs, *original.outputs)}
    ends, known = {*graph.inputs, *graph.outputs}, set(original.tensors)
    inner = [tensor for tensor in graph.tensors if tensor not in ends]
    # Old tensors choose first, then weights.
    inner.sort(key=lambda tensor: (tensor not in known, not tensor.is_constant))
    for number, tensor in enumerate(inner):
        name = tensor.name
        while name in taken or not name:
            name = f"{name}_{number}"
        taken.add(name)
        if name != tensor.name:
            renamed[tensor] = replace(tensor, name=name)
    return graph.with_tensors(renamed)


def _with_fewer_moves(unread: frozenset[Tensor], graph: Graph, trained: frozenset[Tensor]) -> Graph:
    """Only the passes that move values: any other would change where a quantized graph rounds."""
    checked, sizes = with_checked_sizes(graph)
    editor = Editor(checked, sizes, Goal(unread=unread | trained))
    _to_fixed_point(editor, [chains.PASS, transposes.PASS, pads.PASS])
    return editor.graph()


def primitives_for(model: Model, shapes: tuple[Shape, ...], variables: Variables) -> Graph:
    """What the compiler takes: the model for inputs of `shapes`, optimized and decomposed.

    `variables` stand in for the weights in training. They have no data, so no pass can merge or
    fold them, and each keeps its identity.
    """
    graph = with_noise(graph_for_shapes(model, shapes))
    if is_quantized_graph(graph):
        return expand_quantized(
            graph, variables, partial(_with_fewer_moves, learned_scalars(model))
        )
    graph, expanding = with_rounded_variables(graph, variables)
    plain = expanding(graph)  # an invalid model is reported in its own terms
    if WORTH_REWRITING.isdisjoint(node.op for node in graph.nodes):
        return plain
    checked, sizes = with_checked_sizes(graph)
    editor = Editor(checked, sizes, Goal(unread=learned_scalars(model)))
    passes = [one for one in PASSES if one.serves_compiler]
    if not _to_fixed_point(editor, passes):
        return plain
    del plain  # its memory serves the second expansion
    return expanding(editor.graph())
