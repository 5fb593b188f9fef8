"""Rewriting a stretch as a loop over images, whose body goes down an image in bands.

In each step, every node computes the rows that the output's next band needs. Rows that a later
step needs too are handed on, so none is computed twice. The steps between the edges are all alike,
and become one inner loop.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from circlet.compiler.bands.stretch import Stretch
from circlet.ir import Graph, Node, Shape, Tensor
from circlet.ir.loop import Carry, Loop, Series, like, sequence_of, stack_of
from circlet.kernels import strides_of
from circlet.ops import PRIMITIVES, Builder
from circlet.ops.rows import Band, Rows

Held = dict[Tensor, Tensor]
"""For the results of a stretch's nodes, the rows that one step hands to the next."""
ReadInput = Callable[[Tensor, int, range, int], Tensor]
"""Rows of an outer tensor along an axis. They move on by the last number in each step."""


class _Progress(NamedTuple):
    """The rows of one result that a step starts with, computes, and ends with."""

    given: range
    new: range
    kept: range


_Step = dict[Tensor, _Progress]


def _clipped(row: int, size: int) -> int:
    return min(max(row, 0), size)


def _inside(rows: range, size: int) -> range:
    return range(_clipped(rows.start, size), _clipped(rows.stop, size))


def _with_rows(shape: Shape, axis: int, count: int) -> Shape:
    sizes = list(shape)
    sizes[axis] = count
    return tuple(sizes)


class _Pieces:
    """The rows of one result that a step has at hand."""

    def __init__(self, g: Builder, axis: int) -> None:
        self._g, self._axis = g, axis
        self._pieces: list[tuple[range, Tensor]] = []

    def add(self, rows: range, tensor: Tensor) -> None:
        self._pieces.append((rows, tensor))

    def _cut(self, wanted: range, rows: range, tensor: Tensor) -> Tensor:
        start, stop = max(wanted.start, rows.start), min(wanted.stop, rows.stop)
        return self._g.slice(tensor, self._axis, start - rows.start, stop - rows.start)

    def take(self, wanted: range) -> Tensor:
        """From the latest piece that has them all, so that the earlier ones can be freed."""
        for rows, tensor in reversed(self._pieces):
            if wanted[0] in rows and wanted[-1] in rows:
                return self._cut(wanted, rows, tensor)
        given_and_new = [self._cut(wanted, *piece) for piece in self._pieces[:2]]
        joined = self._g.concatenate(given_and_new, self._axis)
        self.add(wanted, joined)
        return joined


class _Descent:
    """The steps down one image. `images` has that image of each input that is data."""

    def __init__(self, stretch: Stretch, images: dict[Tensor, Tensor]) -> None:
        self._stretch, self._images, self._flows = stretch, images, stretch.flows
        self._axes = {node.output: stretch.flows[node.output].axis for node in stretch.nodes}
        self._reads = {
            node: PRIMITIVES[node.op].rows_read(node, self._axes[node.output]) or []
            for node in stretch.nodes
        }
        self._readers: dict[Tensor, list[tuple[Node, Rows]]] = {x: [] for x in self._axes}
        for node, reads in self._reads.items():
            for x, rows in zip(node.operands, reads, strict=True):
                if rows and x in self._readers:
                    self._readers[x].append((node, rows))

    def _size(self, result: Tensor) -> int:
        return result.shape[self._axes[result]]

    def _pace(self, result: Tensor) -> int:
        return self._stretch.height * self._flows[result].rate

    def _steps(self) -> Iterator[_Step]:
        """The first ones may only fill the earlier nodes' rows, and give none of the output."""
        ahead = max(math.ceil(self._flows[x].lead / self._pace(x)) for x in self._axes)
        bands = math.ceil(self._size(self._stretch.output) / self._stretch.height)
        held = dict.fromkeys(self._axes, range(0))
        for count in range(1 - ahead, bands + 1):
            done = {
                x: _clipped(count * self._pace(x) + self._flows[x].lead, self._size(x))
                for x in self._axes
            }
            step = {}
            for x, readers in self._readers.items():
                wanted = [
                    done[node.output] * rows.stride - rows.before
                    for node, rows in readers
                    if done[node.output] < self._size(node.output)
                ]
                kept = range(_clipped(min(wanted, default=done[x]), done[x]), done[x])
                step[x] = _Progress(held[x], range(held[x].stop, done[x]), kept)
                held[x] = kept
            yield step

    def _pattern(self, numbered: tuple[int, _Step]) -> Hashable:
        """Equal for steps that differ only in how far down they are."""
        index, step = numbered
        pattern = []
        for node, reads in self._reads.items():
            progress, shift = step[node.output], index * self._pace(node.output)
            pattern += [(rows.start - shift, rows.stop - shift) for rows in progress]
            for x, rows in zip(node.operands, reads, strict=True):
                if rows and progress.new:
                    under = rows.under(progress.new)
                    inside = _inside(under, x.shape[rows.axis])
                    pattern.append((inside.start - under.start, len(inside)))
        return tuple(pattern)

    def _emit_band(
        self, g: Builder, node: Node, new: range, pieces: dict[Tensor, _Pieces], read: ReadInput
    ) -> Tensor:
        out, inputs, margins = node.output, [], []
        for x, rows in zip(node.operands, self._reads[node], strict=True):
            if rows is None:
                inputs.append(x)
                continue
            under = rows.under(new)
            inside = _inside(under, x.shape[rows.axis])
            before = _clipped(-under.start, len(under))
            margins.append((before, len(under) - len(inside) - before))
            if not inside:
                shape = _with_rows((1, *x.shape[1:]), rows.axis, 0)
                inputs.append(replace(like(x, shape), data=np.empty(shape, x.dtype)))
            elif x in pieces:
                inputs.append(pieces[x].take(inside))
            else:
                pace = self._pace(out) * rows.stride
                inputs.append(read(self._images.get(x, x), rows.axis, inside, pace))
        shape = _with_rows((1, *out.shape[1:]), self._axes[out], len(new))
        band = Band(self._axes[out], shape, inputs[0].shape, *margins[0])
        attrs = PRIMITIVES[node.op].band_attrs(node, band)
        g.nodes.append(Node(node.op, tuple(inputs), (like(out, shape),), attrs))
        return g.nodes[-1].output

    def _emit_step(
        self, g: Builder, step: _Step, held: Held, read: ReadInput
    ) -> tuple[Held, Tensor | None]:
        """What it hands on, and its band of the output."""
        pieces = {x: _Pieces(g, axis) for x, axis in self._axes.items()}
        for x, tensor in held.items():
            pieces[x].add(step[x].given, tensor)
        handed_on: Held = {}
        for node in self._stretch.nodes:
            g.scope = node.output.name
            if new := step[node.output].new:
                pieces[node.output].add(new, self._emit_band(g, node, new, pieces, read))
            for x in dict.fromkeys(node.operands):
                if x in step and step[x].kept and self._readers[x][-1][0] is node:
                    handed_on[x] = pieces[x].take(step[x].kept)
        given = step[self._stretch.output].new
        return handed_on, pieces[self._stretch.output].take(given) if given else None

    def _emit_one(self, g: Builder, step: _Step, held: Held) -> tuple[Held, Tensor | None]:
        def read(x: Tensor, axis: int, rows: range, _: int) -> Tensor:
            shape, strides = _with_rows(x.shape, axis, len(rows)), strides_of(x.shape)
            return _strided(g, x, rows.start * strides[axis], shape, strides)

        return self._emit_step(g, step, held, read)

    def _emit_loop(self, g: Builder, step: _Step, count: int, held: Held) -> tuple[Held, Tensor]:
        """`count` steps, from this one on."""
        body, sequences = Builder(), []

        def read(x: Tensor, axis: int, rows: range, pace: int) -> Tensor:
            # A step's part is all from the band's first value to its last, so it is one run.
            shape, strides = _with_rows(x.shape, axis, len(rows)), strides_of(x.shape)
            span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            start, pitch = rows.start * strides[axis], pace * strides[axis]
            sequences.append(sequence_of(_strided(g, x, start, (count, span), (pitch, 1))))
            return _strided(body, sequences[-1].part, 0, shape, strides)

        befores = {x: like(first) for x, first in held.items()}
        afters, band = self._emit_step(body, step, befores, read)
        assert band, "steps are alike only if every node advances in them"
        carries = {x: Carry(held[x], befores[x], afters[x], like(held[x])) for x in held}
        stack, axis = stack_of(band, count), self._axes[self._stretch.output]
        g.nodes += Loop(count, list(carries.values()), sequences, [stack], body.nodes).closed(
            "scan"
        )
        joined = g.reshape(stack.whole, _with_rows(band.shape, axis, count * band.shape[axis]))
        return {x: carry.last for x, carry in carries.items()}, joined

    def emit(self, g: Builder) -> Tensor:
        """One image of the output."""
        held: Held = {}
        bands: list[Tensor | None] = []
        for _, alike in itertools.groupby(enumerate(self._steps()), self._pattern):
            (_, step), *more = alike
            held, band = (
                self._emit_loop(g, step, 1 + len(more), held)
                if more
                else self._emit_one(g, step, held)
            )
            bands.append(band)
        return g.concatenate(list(filter(None, bands)), self._axes[self._stretch.output])


def _strided(g: Builder, x: Tensor, offset: int, shape: Shape, strides: Sequence[int]) -> Tensor:
    return g.emit("strided", x, offset=offset, shape=shape, strides=tuple(strides))


def _emit_stretch(g: Builder, stretch: Stretch, data: set[Tensor]) -> None:
    output, body = stretch.output, Builder()
    g.scope, images = output.name, output.shape[0]
    results = {node.output for node in stretch.nodes}
    read = dict.fromkeys(x for node in stretch.nodes for x in node.operands)
    sequences: dict[Tensor, Series] = {
        x: sequence_of(g.reshape(x, (images, 1, *x.shape[1:])))
        for x in read
        if x in data and x not in results
    }
    image = _Descent(stretch, {x: series.part for x, series in sequences.items()}).emit(body)
    stack = stack_of(image, images, name=output.name)
    g.nodes += Loop(images, [], list(sequences.values()), [stack], body.nodes).closed("scan")
    g.nodes.append(Node("reshape", (stack.whole,), (output,), {"shape": output.shape}))


def banded(graph: Graph, stretches: Sequence[Stretch]) -> Graph:
    """Tensors outside the stretches keep their identity."""
    g, data = Builder(), graph.downstream_of(graph.inputs)
    ending = {stretch.nodes[-1]: stretch for stretch in stretches}
    replaced = {node for stretch in stretches for node in stretch.nodes}
    for node in graph.nodes:
        if node in ending:
            _emit_stretch(g, ending[node], data)
        elif node not in replaced:
            g.nodes.append(node)
    return g.graph(graph.inputs, graph.outputs)
