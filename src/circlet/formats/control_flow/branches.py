"""A choice between two sides, by a condition that the data decides.

Both sides run, and one's results are selected. The side that is not taken runs on harmless values,
so that it can neither fault nor put a NaN into a gradient.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from circlet.formats.control_flow.moves import varying
from circlet.ir import BOOL, FLOAT32, Graph, Node, Tensor
from circlet.ir.loop import Loop, is_loop
from circlet.ops import traits_of
from circlet.ops.registry import require
from circlet.ops.tracing import Tracer
from circlet.support.errors import ModelError, UnsupportedError

Side = Callable[[], Sequence[Tensor]]
"""Emits one side, and gives its results."""


class Chosen(NamedTuple):
    results: list[Tensor]
    misfit: ModelError | None = None
    """Why one side was left out. Data that takes it stops the run."""


class _Traced(NamedTuple):
    nodes: list[Node]
    results: Sequence[Tensor]
    error: ModelError | None


def either(t: Tracer, condition: Tensor, then: Side, otherwise: Side, name: str) -> Chosen:
    """`name` is what an error at run time calls the choice."""
    is_flag = condition.size == 1 and condition.dtype == BOOL
    require(is_flag, f"its condition must be one bool, not {condition.dtype} {condition.shape}")
    if (known := t.value(condition)) is not None:
        return Chosen(list(then() if known.item() else otherwise()))
    t.check_not_offline(condition)
    holds = t.reshape(condition, ())
    fails = t.op("LOGICAL_NOT", holds)
    inputs = [x for x in _behind(t, condition) if not x.is_constant]
    # A setting, such as a sample rate, stays as it is. A side that it never takes does no harm.
    is_setting = all(x.size == 1 and x.dtype.kind in "iub" for x in inputs)
    first, second = (_trace(t, side, is_setting) for side in (then, otherwise))
    if first.error and second.error:
        raise first.error
    if error := first.error or second.error:
        side, taken = (second, fails) if first.error else (first, holds)
        sources = " and ".join(repr(x.name) for x in inputs)
        problem = (
            f"the value of {sources} makes {name} take its {'first' if first.error else 'second'} "
            f"side, which cannot run on inputs of these shapes: {error}"
        )
        return Chosen(_Guard(t, taken, side).only_if_taken(problem), error)
    require(len(first.results) == len(second.results), "its sides have different outputs")
    _Guard(t, holds, first).make_harmless()
    _Guard(t, fails, second).make_harmless()
    own = Graph((), (), (*first.nodes, *second.nodes))
    pairs = zip(first.results, second.results, strict=True)
    return Chosen([_selected(t, holds, a, b, own) for a, b in pairs])


def _behind(t: Tracer, tensor: Tensor) -> list[Tensor]:
    graph = Graph((), (tensor,), tuple(t.nodes)).pruned()
    return [x for x in graph.tensors if x not in graph.producers]


def _trace(t: Tracer, side: Side, is_optional: bool) -> _Traced:
    start = len(t.nodes)
    try:
        results = side()
    except ModelError as error:
        if isinstance(error, UnsupportedError) and not is_optional:
            raise
        return _Traced([], (), error)
    return _Traced(t.nodes[start:], results, None)


class _Guard:
    """Puts nodes between those of one side and what they read."""

    def __init__(self, t: Tracer, taken: Tensor, side: _Traced) -> None:
        self._t, self._taken, self._side = t, taken, side
        self._varying = varying(t)
        self._own = {tensor for node in side.nodes for tensor in node.outputs}

    def _comes_in(self, x: Tensor) -> bool:
        return x in self._varying and x not in self._own and x.size > 0

    def _rewire(self, rewire: Callable[[Node], None]) -> None:
        """What `rewire` emits comes to stand before the node."""
        t, moved = self._t, set(self._side.nodes)
        # Guards keep shapes and types, so all that was inferred still holds.
        start = next((i for i, node in enumerate(t.nodes) if node in moved), len(t.nodes))
        later = t.nodes[start:]
        del t.nodes[start:]
        for node in later:
            if node in moved:
                rewire(node)
            t.nodes.append(node)

    def make_harmless(self) -> None:
        t = self._t
        made: dict[tuple[Tensor, int], Tensor] = {}

        def guarded(node: Node, index: int, x: Tensor) -> Tensor:
            fill = _harmless_value(node, index) if x in self._varying else None
            if fill is None and self._comes_in(x) and x.dtype == FLOAT32:
                fill = 0
            if fill is None or x.quantization or not x.size:
                return x
            if (x, fill) not in made:
                made[x, fill] = t.op("SELECT_V2", self._taken, x, t.constant(fill, x.dtype))
            return made[x, fill]

        def rewire(node: Node) -> None:
            if is_loop(node):
                self._make_body_harmless(node)
            else:
                inputs = enumerate(node.inputs)
                node.inputs = tuple(x and guarded(node, index, x) for index, x in inputs)

        self._rewire(rewire)

    def _make_body_harmless(self, node: Node) -> None:
        """Each step is a side of its own. Its carries come in too, so they cannot grow."""
        t, loop, start = self._t, Loop.of(node), len(self._t.nodes)
        t.nodes += loop.nodes
        _Guard(t, self._taken, _Traced(list(loop.nodes), (), None)).make_harmless()
        *invariant, closed = replace(loop, nodes=t.nodes[start:]).closed(node.op)
        t.nodes[start:] = invariant
        node.inputs, node.attrs = closed.inputs, closed.attrs

    def only_if_taken(self, problem: str) -> list[Tensor]:
        """The check comes first, where it does not hide from analyses what the results are."""
        made: dict[Tensor, Tensor] = {}

        def checked(x: Tensor) -> Tensor:
            if x not in made:
                made[x] = self._t.op("CHECK", x, self._taken, problem=problem)
            return made[x]

        def rewire(node: Node) -> None:
            node.inputs = tuple(checked(x) if x and self._comes_in(x) else x for x in node.inputs)

        self._rewire(rewire)
        behind = Graph((), (), tuple(self._t.nodes)).downstream_of(made.values())
        return [x if x in behind else checked(x) for x in self._side.results]


def _harmless_value(node: Node, index: int) -> int | None:
    """For an input at which some values give no finite result or slope, or a fault."""
    traits, x = traits_of(node.op), node.inputs[index]
    assert x is not None
    if traits.pole == index:
        return 1
    is_index = x.dtype.kind in "iu" and (traits.movement == "gather" or node.op == "SCATTER_ND")
    becomes_integer = x.dtype == FLOAT32 and node.outputs[0].dtype.kind in "iu"
    return 0 if is_index or becomes_integer or node.op == "EXP" else None


def _selected(t: Tracer, holds: Tensor, a: Tensor, b: Tensor, own: Graph) -> Tensor:
    if a is b:
        return a
    if (a.shape, a.dtype) != (b.shape, b.dtype) or a.packed or b.packed:
        raise UnsupportedError(
            f"its condition depends on the data, and its sides give {a.storage.name} {a.shape} "
            f"and {b.storage.name} {b.shape}; they must be tensors of one shape and type"
        )
    first, second = own.producers.get(a), own.producers.get(b)
    if first is None or second is None or not _end_alike(t, first, second):
        return t.op("SELECT_V2", holds, a, b)
    # A softmax or sigmoid must stay last, where a loss looks for it.
    chosen = _selected(t, holds, first.operands[0], second.operands[0], own)
    return t.op(first.op, chosen, *first.inputs[1:], **first.attrs)


def _end_alike(t: Tracer, first: Node, second: Node) -> bool:
    traits = traits_of(first.op)
    if first.op != second.op or len(first.inputs) != len(second.inputs):
        return False
    if not (traits.squashes or traits.is_softmax or traits.changes_layout or traits.reduces):
        return False
    if first.attrs != second.attrs or first.operands[0].shape != second.operands[0].shape:
        return False
    pairs = zip(first.operands[1:], second.operands[1:], strict=True)
    values = [(t.value(a), t.value(b)) for a, b in pairs]
    return all(a is not None and b is not None and a.tolist() == b.tolist() for a, b in values)
