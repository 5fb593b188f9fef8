"""Runs of nodes that can be computed in bands, and how rows flow through them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from circlet.ir import Node, Tensor
from circlet.ops import PRIMITIVES
from circlet.ops.rows import Rows, RowsRead


class Flow(NamedTuple):
    """When a stretch has given n rows, rate * n + lead rows of this tensor have been needed, and
    those from rate * n + tail on will be needed again."""

    axis: int
    rate: int = 1
    lead: int = 0
    tail: int = 0

    @property
    def overlap(self) -> int:
        return max(self.lead - self.tail, 0)

    def through(self, rows: Rows) -> "Flow":
        """That of an input, if this is the output's."""
        tail = self.lead * rows.stride - rows.before
        return Flow(rows.axis, self.rate * rows.stride, tail - rows.stride + rows.reach, tail)

    def joined(self, other: "Flow") -> "Flow | None":
        """For a tensor with two readers, unless they would drift apart."""
        if (self.axis, self.rate) != (other.axis, other.rate):
            return None
        return self._replace(lead=max(self.lead, other.lead), tail=min(self.tail, other.tail))


@dataclass(frozen=True)
class Stretch:
    """Only the last node's result is read outside it."""

    nodes: Sequence[Node]
    flows: Mapping[Tensor, Flow]
    """Of the nodes' results, at least."""
    height: int
    """The rows of the last result in each band."""

    @property
    def output(self) -> Tensor:
        return self.nodes[-1].output


def rows_read(node: Node, axis: int, data: Collection[Tensor]) -> RowsRead | None:
    """As its record says, if it can also run on one image of the first axis at a time."""
    record, out = PRIMITIVES[node.op], node.output
    reads = record.rows_read(node, axis) if -axis < out.rank and out.size else None
    if reads is None:
        return None
    images, varies = out.shape[0], [x in data for x in node.operands]
    for x, rows, is_data in zip(node.operands, reads, varies, strict=True):
        if rows and (not x.size or (x.quantization and x.quantization.scale.size > 1)):
            return None
        if is_data and not (rows and -rows.axis < x.rank and x.shape[0] == images):
            return None
        differs_by_image = x.rank == out.rank and x.shape[0] > 1 and not record.traits.linear
        if not is_data and images > 1 and differs_by_image:
            return None
    return reads if images == 1 or record.keeps_samples_apart(node, images, varies) else None
