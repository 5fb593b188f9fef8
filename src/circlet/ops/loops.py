"""Loops with a fixed count: the `scan` primitive, and SCAN, whose body has Circle's operators.

The compiler stacks, differentiates and lowers a scan by doing so to its body.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from circlet.ir import Array, Graph, Node, Shape, Tensor
from circlet.ir.loop import Carry, Loop, Series, is_loop, like, sequence_of, stack_of
from circlet.kernels import KernelCall, strides_of
from circlet.ops.builder import Builder
from circlet.ops.movement import Gathering
from circlet.ops.registry import (
    PRIMITIVES,
    Context,
    Epilogue,
    Primitive,
    composite,
    primitive,
    require,
)
from circlet.support import limits

Results = tuple[Sequence[Tensor], Sequence[Tensor]]
Step = Callable[[list[Tensor], list[Tensor]], Results]
"""From the carries and this step's part of each sequence, the next carries and the results."""
Axes = int | Sequence[int]
"""Where the steps run: in all sequences and stacks, or in each, the sequences first."""


@primitive("scan")
class Scan(Primitive):
    def can_fault(self, node: Node) -> bool:
        return any(PRIMITIVES[inner.op].can_fault(inner) for inner in node.attrs["body"].nodes)


@primitive("copy")
class Copy(Gathering):
    """Puts a value where a loop keeps it."""

    def view(self, node: Node) -> tuple[int, list[int]]:
        return 0, strides_of(node.output.shape)


@primitive("skip_step_unless")
class SkipStepUnless(Primitive):
    """(x, flags) gives x. If the first flag is 0, a host leaves the loop's step here: the carries
    stay as they are, and the step's part of each stack is undefined."""

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return arrays[0]

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor | None:
        return dy if index == 0 else None

    def can_fault(self, node: Node) -> bool:
        return True

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        x, flags = node.operands
        operands = {"flags": flags, "fault": context.fault}
        test = KernelCall("skip_step", "circlet_rows", {}, operands, units=1)
        return [test, *Copy().lower(Node("copy", (x,), node.outputs), epilogue, context)]


@primitive("strided")
class Strided(Gathering):
    """The values at `offset` and `strides`, which may overlap. A loop's body reads those of its
    sequences where they lie, if it can."""

    def shape(self, node: Node) -> Shape:
        return tuple(node.attrs["shape"])

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        offset, strides = self.view(node)
        positions = offset + np.tensordot(strides, np.indices(node.output.shape), 1)
        return np.asarray(arrays[0].ravel()[positions])

    def view(self, node: Node) -> tuple[int, list[int]]:
        return node.attrs["offset"], list(node.attrs["strides"])


def _most_steps(nodes: Sequence[Node]) -> int:
    """How often the innermost body among them runs."""
    loops = (node.attrs for node in nodes if is_loop(node))
    return max((each["steps"] * _most_steps(each["body"].nodes) for each in loops), default=1)


def traced_loop(
    trace: Callable[[list[Tensor], list[Tensor]], tuple[Sequence[Node], Results]],
    carries: Sequence[Tensor],
    sequences: Sequence[Tensor],
    steps: int,
    backward: bool,
    axes: Axes,
    name: str,
) -> Loop:
    """`trace` runs a step on stand-ins, and gives the nodes that it made too."""
    require(steps > 0, f"a loop cannot have {steps} steps")
    limits.check_count(steps, limits.MAX_STEPS, "steps in a loop")

    def axis(position: int) -> int:
        return axes if isinstance(axes, int) else axes[position]

    read = [sequence_of(whole, axis(position)) for position, whole in enumerate(sequences)]
    for whole, _, along in read:
        fits = whole.shape[along : along + 1] == (steps,)
        require(fits, f"a sequence of shape {whole.shape} does not have {steps} steps")
    befores = [like(first) for first in carries]
    nodes, (afters, results) = trace(befores, [series.part for series in read])
    nested = steps * _most_steps(nodes)
    limits.check_count(nested, limits.MAX_NESTED_STEPS, "steps in loops within each other")
    require(len(afters) == len(befores), "a step must hand on as many values as it takes")
    for before, after in zip(befores, afters, strict=True):
        is_alike = (before.shape, before.dtype) == (after.shape, after.dtype)
        require(is_alike, f"a step turns {before} into {after}; it must keep its shape and type")
    lasts = [like(after, name=name) for after in afters]
    written = [
        stack_of(part, steps, axis(position), name)
        for position, part in enumerate(results, len(read))
    ]
    for series in written:
        limits.check_runnable(series.whole.shape)
    carried = list(map(Carry, carries, befores, afters, lasts))
    return Loop(steps, carried, read, written, nodes, backward)


def scan(
    g: Builder,
    step: Step,
    carries: Sequence[Tensor],
    sequences: Sequence[Tensor],
    steps: int,
    backward: bool = False,
    axes: Axes = 0,
    recomputes: bool = False,
) -> tuple[list[Tensor], list[Tensor]]:
    """The last carries, and each result's stack. `step` emits into `g`, and may read any tensor."""

    def trace(befores: list[Tensor], parts: list[Tensor]) -> tuple[Sequence[Node], Results]:
        start = len(g.nodes)
        results = step(befores, parts)
        return g.take_back(start), results

    scope = g.scope
    loop = traced_loop(trace, carries, sequences, steps, backward, axes, scope)
    g.scope = scope
    if steps == 1:
        return _only_step(g, loop)
    g.nodes += replace(loop, recomputes=recomputes).closed("scan")
    return [carry.last for carry in loop.carries], [series.whole for series in loop.stacks]


def _only_step(g: Builder, loop: Loop) -> tuple[list[Tensor], list[Tensor]]:
    parts = [g.reshape(series.whole, series.part.shape) for series in loop.sequences]
    nodes, afters, results = loop.step([carry.first for carry in loop.carries], parts)
    g.nodes += nodes
    pairs = zip(results, loop.stacks, strict=True)
    return afters, [g.reshape(result, series.whole.shape) for result, series in pairs]


def steps_first(g: Builder, series: Series) -> Tensor:
    others = [axis for axis in range(series.whole.rank) if axis != series.axis]
    return g.transpose(series.whole, [series.axis, *others])


def steps_at(g: Builder, x: Tensor, axis: int) -> Tensor:
    """The reverse of `steps_first`."""
    return g.transpose(x, [*range(1, axis + 1), 0, *range(axis + 1, x.rank)])


@composite("SCAN")
def scan_(
    g: Builder,
    *inputs: Tensor,
    body: Graph | None = None,
    steps: int = 0,
    carries: int = 0,
    sequences: int = 0,
    axes: Sequence[int] = (),
    backward: bool = False,
) -> list[Tensor]:
    """A loop with a fixed count, of at most 1,000,000 steps."""
    assert body is not None
    given = carries + sequences

    def step(befores: list[Tensor], parts: list[Tensor]) -> Results:
        values = dict(zip(body.inputs, [*befores, *parts, *inputs[given:]], strict=True))
        for node in body.nodes:
            outputs = g.emit_all(node.op, [x and values[x] for x in node.inputs], node.attrs)
            values.update(zip(node.outputs, outputs, strict=True))
        results = [values[tensor] for tensor in body.outputs]
        return results[:carries], results[carries:]

    lasts, stacks = scan(g, step, inputs[:carries], inputs[carries:given], steps, backward, axes)
    return [*lasts, *stacks]
