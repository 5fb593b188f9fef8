"""Reads and writes at positions that a loop's counters give, as converters spell them."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from circlet.analysis.quantized import single_scale
from circlet.formats.circle.copier import Copier
from circlet.formats.control_flow.body import AnyStep
from circlet.ir import INT32, Array, Graph, Node, Tensor
from circlet.ops.registry import require
from circlet.support.errors import UnsupportedError

UPDATE = "DYNAMIC_UPDATE_SLICE"


def _part(t: Copier, x: Tensor, axis: int, start: int, size: int) -> Tensor:
    begin, sizes = [0] * x.rank, [-1] * x.rank
    begin[axis], sizes[axis] = start, size
    return t.op("SLICE", x, t.constant(begin, INT32), t.constant(sizes, INT32))


def with_block(t: Copier, x: Tensor, block: Tensor, starts: Sequence[int], axis: int = 0) -> Tensor:
    """`x`, with the block at a known place."""
    if x.shape[axis:] == block.shape[axis:]:
        return block
    start, size, whole = starts[axis], block.shape[axis], x.shape[axis]
    if size == whole:
        return with_block(t, x, block, starts, axis + 1)
    parts = [with_block(t, _part(t, x, axis, start, size), block, starts, axis + 1)]
    if start:
        parts.insert(0, _part(t, x, axis, 0, start))
    if start + size < whole:
        parts.append(_part(t, x, axis, start + size, -1))
    return t.op("CONCATENATION", *parts, axis=axis)


def _write(step: AnyStep, t: Copier, x: Tensor, row: Tensor, position: Tensor, axis: int) -> Tensor:
    if single_scale(x) != single_scale(row):
        raise UnsupportedError("its steps write rows of another scale")
    value = t.op("SQUEEZE", t.as_real(row), squeeze_dims=(axis,))
    return t.on_grid_of(x, step.write(t.as_real(x), value, position, axis))


def update_slice(t: Copier, step: AnyStep | None, x: Tensor, block: Tensor, at: Tensor) -> Tensor:
    """The place moves as far as it must for the block to fit."""
    require(x.rank == block.rank == at.size and x.dtype == block.dtype, f"its {UPDATE} is unsound")
    room = np.subtract(x.shape, block.shape)
    require((room >= 0).all(), f"it writes {block.shape} into {x.shape}")
    if not room.any():
        return block
    if (known := t.value(at)) is not None:
        return with_block(t, x, block, np.clip(known.ravel(), 0, room).tolist())
    axis, *others = np.flatnonzero(room).tolist()
    if step is None or not step.counts(at):
        raise UnsupportedError("it writes at a position that depends on the data")
    if others or block.shape[axis] != 1:
        raise UnsupportedError("its steps write more than one row each")
    position = step.positions([at], lambda starts: np.clip(starts.ravel()[axis], 0, room[axis]))
    return _write(step, t, x, block, position, axis)


def splices(graph: Graph) -> dict[Node, tuple[Node, Node]]:
    """Each join of a new row with the rows before and after it, and the nodes that cut those."""
    found = {}
    for node in graph.nodes:
        if node.op != "CONCATENATION" or len(node.operands) != 3 or node.attrs["axis"] != 0:
            continue
        ends = node.operands[::2]
        head, tail = (graph.producers.get(x) if graph.sole_consumer(x) else None for x in ends)
        if not (head and tail and head.op == tail.op == "SLICE"):
            continue
        if len(head.operands) == len(tail.operands) == 3 and head.inputs[0] is tail.inputs[0]:
            found[node] = head, tail
    return found


def with_buffers_in_steps(body: Graph, cond: Graph) -> tuple[Graph, dict[int, Node]]:
    """An int8 body quantizes its whole buffer, writes a row, and dequantizes it again.

    Gives the body without that, and by each such carry's position, the node that quantizes it."""
    inputs, outputs, openings = list(body.inputs), list(body.outputs), {}
    writers = {node: cuts[0].inputs[0] for node, cuts in splices(body).items()}
    writers |= {node: node.inputs[0] for node in body.nodes if node.op == UPDATE and node.inputs}
    for index, (before, after) in enumerate(zip(body.inputs, body.outputs, strict=True)):
        opening, closing = body.sole_consumer(before), body.producers.get(after)
        if not (opening and closing and (opening.op, closing.op) == ("QUANTIZE", "DEQUANTIZE")):
            continue
        if cond.consumers.get(cond.inputs[index]) or not closing.operands:
            continue
        writer = body.producers.get(closing.operands[0])
        is_written = writer is not None and writers.get(writer) is opening.output
        if is_written and single_scale(opening.output) == single_scale(closing.operands[0]):
            inputs[index], outputs[index] = opening.output, closing.operands[0]
            openings[index] = opening
    nodes = tuple(node for node in body.nodes if node not in openings.values())
    return Graph(tuple(inputs), tuple(outputs), nodes), openings


def _spliced_row(shape: Sequence[int], *bounds: Array) -> Array:
    head_start, head_size, tail_start, tail_size = (each.ravel().tolist() for each in bounds)
    row, zeros = head_size[0], [0] * (len(shape) - 1)
    rest = [shape[0] - row - 1, *shape[1:]]
    sizes, wanted = [*head_size[1:], *tail_size], [*shape[1:], *rest]
    is_whole = len(sizes) == len(wanted) and all(
        size in (-1, whole) for size, whole in zip(sizes, wanted, strict=True)
    )
    if not (is_whole and (head_start, tail_start) == ([0, *zeros], [row + 1, *zeros])):
        raise UnsupportedError("its steps work on parts of different sizes")
    return np.asarray(row)


def splice(t: Copier, step: AnyStep, x: Tensor, row: Tensor, bounds: Sequence[Tensor]) -> Tensor:
    require(x.rank and all(each.size == x.rank for each in bounds), "its slices are unsound")
    if row.shape != (1, *x.shape[1:]):
        raise UnsupportedError("its steps write more than one row each")
    return _write(step, t, x, row, step.positions(bounds, partial(_spliced_row, x.shape)), 0)


def _slice_positions(axis: int, whole: int, begin: Array, sizes: Array) -> Array:
    start, size = int(begin[axis]), int(sizes[axis])
    stop = whole if size == -1 else start + size
    require(0 <= start <= stop <= whole, f"a slice leaves an axis of size {whole}")
    return np.arange(start, stop)


def _strided_positions(
    masks: Mapping[str, int], axis: int, whole: int, begin: Array, end: Array, strides: Array
) -> Array:
    bit, stride = 1 << axis, int(strides[axis])
    start = None if masks["begin_mask"] & bit else int(begin[axis])
    if masks["shrink_axis_mask"] & bit:
        require(-whole <= (start or 0) < whole, f"index {start} is outside an axis of size {whole}")
        return np.asarray((start or 0) % whole)
    require(stride != 0, "it has a stride of 0")
    stop = None if masks["end_mask"] & bit else int(end[axis])
    span = range(whole)[start:stop:stride]
    return np.arange(span.start, span.stop, span.step)


def counted_slice(t: Copier, step: AnyStep, node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    """A slice whose bounds count, as the GATHER from which a loop makes a sequence."""
    if (node.op, len(inputs)) not in (("SLICE", 3), ("STRIDED_SLICE", 4)):
        return None
    x, *bounds = inputs
    is_plain = not any(map(node.attrs.get, ("ellipsis_mask", "new_axis_mask", "offset")))
    named = x.rank if node.op == "SLICE" else min(bounds[0].size, x.rank)
    if not is_plain or any(each.shape != (named,) for each in bounds) or not step.counts(*bounds):
        return None
    rule = _slice_positions if node.op == "SLICE" else partial(_strided_positions, node.attrs)
    rules = {axis: partial(rule, axis, x.shape[axis]) for axis in range(named)}
    positions = {axis: step.positions(bounds, each) for axis, each in rules.items()}
    # Positions never repeat or leave the axis, so as many as it has are all of it, in some order.
    strides = t.value(bounds[2]) if node.op == "STRIDED_SLICE" else np.ones(named)
    for axis in reversed(range(named)):
        is_ordered = strides is not None and strides[axis] > 0
        if positions[axis].shape != (x.shape[axis],) or not is_ordered:
            x = t.op("GATHER", x, positions[axis], axis=axis)
    return x
