"""Following the rows that fill up a result whose length the data decides, out to the outputs.

They may pass through whatever treats each row by itself. An output then has -1 or 0 in them.
"""

from collections.abc import Sequence
from typing import NamedTuple

from circlet.formats.onnx.emitter import Emitter
from circlet.ir import Node, Tensor
from circlet.ops import traits_of

OBSTACLE = "ONNX:NonMaxSuppression (more is done with its boxes than to look them up)"


class _Rows(NamedTuple):
    source: Tensor
    """[row, ...], with -1 in those that fill it up."""
    axis: int | None
    """None once they have been mixed with the real ones."""


def _axis_after(node: Node, output: Tensor, x: Tensor, rows: _Rows) -> int | None:
    traits, count = traits_of(node.op), rows.source.shape[0]
    if rows.axis is None or traits.movement == "reorder":
        return None
    if not (traits.is_elementwise or traits.movement or node.op == "CAST"):
        return None
    if traits.movement == "gather":
        table, indices = node.operands[:2]
        axis = int(node.attrs.get("axis", 0)) % table.rank
        if x is indices:
            return axis + rows.axis
        if rows.axis == axis:
            return None
        return rows.axis + (indices.rank - 1 if rows.axis > axis else 0)
    if traits.movement == "transpose" and node.operands[1].data is not None:
        return int(node.operands[1].data.tolist().index(rows.axis))
    fitting = [axis for axis, size in enumerate(output.shape) if size == count]
    if len(fitting) == 1 and x.shape.count(count) == 1:
        return fitting[0]
    same = rows.axis if traits.movement else rows.axis + output.rank - x.rank
    return same if same in fitting else None


def _followed(nodes: Sequence[Node]) -> dict[Tensor, _Rows]:
    found: dict[Tensor, _Rows] = {}
    for node in nodes:
        carriers = [tensor for tensor in node.operands if tensor in found]
        for output in node.outputs if carriers else ():
            after = {(found[x].source, _axis_after(node, output, x, found[x])) for x in carriers}
            source, axis = after.pop()
            found[output] = _Rows(source, None if after else axis)
        if traits_of(node.op).fills_up and not carriers:
            found[node.output] = _Rows(node.output, 0)
    return found


def with_marked_rows(e: Emitter, outputs: Sequence[Tensor]) -> list[Tensor]:
    """An output that the filling would falsify comes from a node that cannot run."""
    found, marked = _followed(e.nodes), []
    for output in outputs:
        rows = found.get(output)
        if rows is None:
            marked.append(output)
        elif rows.axis is None:
            marked.append(Tensor(output.name, output.shape, output.dtype))
            e.opaque(OBSTACLE, [output], marked[-1:])
        else:
            shape = [1] * output.rank
            shape[rows.axis] = rows.source.shape[0]
            first = e.reshape(e.take(rows.source, {1: range(1)}), shape)
            filler = -1 if output.dtype.kind == "i" else 0
            marked.append(e.select(e.binary("LESS", first, 0), filler, output))
    return marked
