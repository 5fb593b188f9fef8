"""If, Loop and Scan, whose graphs the importer translates in place."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from circlet.formats.control_flow.body import AnyStep, Step
from circlet.formats.control_flow.branches import either
from circlet.formats.control_flow.loops import counted_loop
from circlet.formats.onnx import protos
from circlet.formats.onnx.emitter import Emitter, axis_in
from circlet.formats.onnx.messages import GraphProto, NodeProto
from circlet.formats.onnx.operators.movement import gather, slice_positions
from circlet.formats.onnx.sequences import TensorList
from circlet.ir import BOOL, Array, Tensor
from circlet.ops.registry import all_present, require
from circlet.support.errors import ModelError, UnsupportedError

Inline = Callable[[GraphProto, Sequence[Tensor], Sequence[NodeProto]], list[Tensor]]
"""Translates some nodes of a graph for these inputs, and gives the graph's outputs."""


def _origin(graph: GraphProto, name: str) -> str:
    """The value that `name` is a copy of."""
    for node in reversed(graph.node):
        if protos.is_standard(node, "Identity") and node.output[0] == name:
            name = node.input[0]
    return name


def _appending(body: GraphProto, before: str, after: str) -> NodeProto | None:
    """The node that adds one tensor at the end of a carried sequence, if no other needs that."""
    after = _origin(body, after)
    readers = [
        node
        for node in body.node
        if not protos.is_standard(node, "Identity")
        if {before, after} & {_origin(body, name) for name in protos.names_read(node)}
    ]
    given_out = [v for v in body.output if _origin(body, v.name) in (before, after)]
    if len(readers) != 1 or len(given_out) != 1:
        return None
    (node,) = readers
    is_append = protos.is_standard(node, "SequenceInsert") and not any(node.input[2:])
    return node if is_append and node.output[0] == after else None


def _passing_on(append: NodeProto) -> NodeProto:
    """In its place, a node that gives the new part alone."""
    return NodeProto(op_type="Identity", input=append.input[1:2], output=append.output)


class ControlFlow:
    OPERATORS = ("If", "Loop", "Scan")

    def __init__(self, emitter: Emitter) -> None:
        self._e = emitter
        self._any_step: AnyStep | None = None
        """Of the innermost loop that is being traced for all its steps."""
        self._depth = 0
        """How many loops the node in hand lies in."""
        self.misfits: list[ModelError] = []
        """Why sides were left out, that the inputs may yet ask for."""

    def translate(
        self, node: NodeProto, inputs: Sequence[Tensor | None], inline: Inline, opset: int
    ) -> list[Tensor]:
        if node.op_type == "If":
            return self._if(node, inputs, inline)
        if node.op_type == "Loop":
            return self._loop(protos.attribute(node, "body", None), inputs, inline)
        if opset < 9:
            raise UnsupportedError("its form of opset 8 is not supported")
        return self._scan(node, inputs, inline)

    def _if(self, node: NodeProto, inputs: Sequence[Tensor | None], inline: Inline) -> list[Tensor]:
        (condition,) = all_present(inputs)
        graphs = [protos.attribute(node, name, None) for name in ("then_branch", "else_branch")]
        then, otherwise = (partial(inline, graph, (), graph.node) for graph in graphs)
        if (known := self._e.value(condition)) is not None:
            return then() if known.item() else otherwise()
        name = f"If {node.name or node.output[0]!r}"
        results, misfit = either(self._e, condition, then, otherwise, name)
        self.misfits += [misfit] if misfit else []
        return results

    def _stepping(
        self, step: Callable[[list[Tensor]], Step]
    ) -> Callable[[list[Tensor], AnyStep | None], Step]:
        def body(carries: list[Tensor], any_step: AnyStep | None) -> Step:
            outer = self._any_step
            self._depth += 1
            if any_step:
                self._any_step = any_step
                self._e.varying.update(any_step.placeholders.values())
            try:
                return step(carries)
            finally:
                self._any_step = outer
                self._depth -= 1

        return body

    def _loop(
        self, body: GraphProto, inputs: Sequence[Tensor | None], inline: Inline
    ) -> list[Tensor]:
        e, (most, enters), given = self._e, [*inputs, None][:2], all_present(inputs[2:])
        fits = len(body.input) == len(given) + 2 and len(body.output) > len(given)
        require(fits, "its body does not fit its inputs")
        names = [(v.name, w.name) for v, w in zip(body.input[2:], body.output[1:], strict=False)]
        # A sequence that only grows is a stacked result.
        lists = {i: x for i, x in enumerate(given) if isinstance(x, TensorList)}
        appends = {i: node for i in lists if (node := _appending(body, *names[i]))}
        kept = {i for i, (before, after) in enumerate(names) if _origin(body, after) == before}
        kept |= set(appends)
        nodes = [_passing_on(node) if node in appends.values() else node for node in body.node]
        initial = [x if i in kept else e.widened(x) for i, x in enumerate(given)]

        def step(carries: list[Tensor]) -> Step:
            *values, count = carries
            goes_on, *outputs = inline(body, [count, e.constant(True, BOOL), *values], nodes)
            nexts = [x if i in kept else e.widened(outputs[i]) for i, x in enumerate(values)]
            results = [*(outputs[i] for i in appends), *outputs[len(values) :]]
            return Step([*nexts, e.add(count, 1)], list(map(e.widened, results)), goes_on)

        counter = e.constant(0, np.int64)
        (*finals, _), stacks = counted_loop(
            e, self._stepping(step), [*initial, counter], most, enters, kept
        )
        for index, stack in zip(appends, stacks, strict=False):
            finals[index] = lists[index].followed_by(stack)
        return [*finals, *stacks[len(appends) :]]

    def _scan(
        self, node: NodeProto, inputs: Sequence[Tensor | None], inline: Inline
    ) -> list[Tensor]:
        e, body = self._e, protos.attribute(node, "body", None)
        given = [e.widened(x) for x in all_present(inputs)]
        states = len(given) - protos.attribute(node, "num_scan_inputs", 0)
        fits = 0 <= states < len(given) == len(body.input) and len(body.output) >= states
        require(fits, "its body does not fit its inputs")

        def courses(side: str, tensors: Sequence[Tensor]) -> list[tuple[Tensor, int, bool]]:
            """Each tensor, the axis of its steps, and whether they run backward."""
            axes, directions = (
                protos.attribute(node, f"scan_{side}_{key}", [0] * len(tensors))
                for key in ("axes", "directions")
            )
            listed = zip(tensors, axes, directions, strict=True)
            return [(x, axis_in(axis, x.rank), bool(backward)) for x, axis, backward in listed]

        sequences = courses("input", given[states:])
        lengths = {x.shape[axis] for x, axis, _ in sequences}
        require(len(lengths) == 1, f"its sequences have the lengths {sorted(lengths)}")
        (steps,) = lengths

        def step(carries: list[Tensor]) -> Step:
            *values, count = carries
            parts = [
                self._part(x, e.sub(steps - 1, count) if backward else count, axis)
                for x, axis, backward in sequences
            ]
            outputs = list(map(e.widened, inline(body, [*values, *parts], body.node)))
            return Step([*outputs[:states], e.add(count, 1)], outputs[states:])

        kept = {
            i for i in range(states) if _origin(body, body.output[i].name) == body.input[i].name
        }
        initial = [*given[:states], e.indices(0)]
        (*finals, _), stacks = counted_loop(
            e, self._stepping(step), initial, e.constant(steps, np.int64), kept=kept
        )
        for x, axis, backward in courses("output", stacks):
            in_order = e.take(x, {0: range(steps)[::-1]}) if backward else x
            finals.append(e.move_axis(in_order, 0, axis))
        return finals

    def _part(self, x: Tensor, index: Tensor, axis: int) -> Tensor:
        """Where a step's own weights are cut from a stack, they are known for weights."""
        e = self._e
        position = e.value(index) if x.rank > 2 and x not in e.varying else None
        if position is None or position.ndim or not 0 <= position < x.shape[axis]:
            return gather(e, x, index, axis=axis)
        part = e.take(x, {axis: range(int(position), int(position) + 1)})
        return e.reshape(part, x.shape[:axis] + x.shape[axis + 1 :])

    def counted(self, node: NodeProto, inputs: Sequence[Tensor | None]) -> Tensor | None:
        """The node's result, if it reads or writes at positions that a loop's counters give."""
        if self._depth and protos.is_standard(node, "Gather"):
            x, index = all_present(inputs)
            return self._part(x, index, axis_in(protos.attribute(node, "axis", 0), x.rank))
        step = self._any_step
        if step is None or not protos.is_standard(node, "Slice", "ScatterND") or None in inputs:
            return None
        x, *others = map(self._e.widened, all_present(inputs))
        if node.op_type == "Slice":
            return self._slice(step, x, *others) if step.counts(*others) else None
        indices, updates = others
        if protos.attribute(node, "reduction", "none") != "none" or not step.counts(indices):
            return None
        return self._write(step, x, indices, updates)

    def _positions(
        self, step: AnyStep, sources: Sequence[Tensor], rule: Callable[..., Array]
    ) -> Tensor:
        positions = step.positions(sources, rule)
        self._e.varying.add(positions)
        return positions

    def _slice(
        self,
        step: AnyStep,
        x: Tensor,
        starts: Tensor,
        ends: Tensor,
        axes: Tensor | None = None,
        strides: Tensor | None = None,
    ) -> Tensor:
        e = self._e
        chosen = e.integers(axes, "axes") if axes else range(starts.size)
        steps = e.integers(strides, "steps") if strides else [1] * starts.size

        def rule(index: int, size: int, firsts: Array, lasts: Array) -> Array:
            span = slice_positions(int(firsts[index]), int(lasts[index]), steps[index], size)
            return np.arange(span.start, span.stop, span.step)

        for index, axis in enumerate(axis_in(axis, x.rank) for axis in chosen):
            positions = self._positions(step, [starts, ends], partial(rule, index, x.shape[axis]))
            x = e.op("GATHER", x, positions, axis=axis)
        return x

    def _write(self, step: AnyStep, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor | None:
        """PyTorch's x[:, t] = value lists every position of the axes before that of the steps."""
        axis = indices.shape[-1] - 1
        if updates.size * x.shape[axis] != x.size:
            return None
        slab = np.indices((*x.shape[:axis], 1)).reshape(axis + 1, -1).T[:, :axis]

        def rule(coordinates: Array) -> Array:
            listed = coordinates.reshape(-1, axis + 1)
            position = listed[0, axis]
            if not (np.array_equal(listed[:, :axis], slab) and (listed[:, axis] == position).all()):
                raise UnsupportedError("its steps write to scattered positions")
            require(-x.shape[axis] <= position < x.shape[axis], "an index is out of range")
            return np.asarray(position % x.shape[axis])

        return step.write(x, updates, self._positions(step, [indices], rule), axis)
