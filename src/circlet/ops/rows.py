"""How rows pass through a primitive, so that it can be computed a band of rows at a time."""

from typing import NamedTuple

from circlet.ir import Node, Shape


class Rows(NamedTuple):
    """Row i of an output needs `reach` rows of an input, from i * stride - before on.

    Those that the input does not have are padding.
    """

    axis: int
    """The input's, from the end."""
    stride: int = 1
    reach: int = 1
    before: int = 0

    def under(self, band: range) -> range:
        """What these rows of the output need, with the padding."""
        first, last = (row * self.stride - self.before for row in (band[0], band[-1]))
        return range(first, last + self.reach)


RowsRead = list[Rows | None]
"""For each input. None stands for one that every band reads whole."""


class Band(NamedTuple):
    """Some rows of a node's output, for one image."""

    axis: int
    shape: Shape
    input_shape: Shape
    """Of what it reads of the first input."""
    before: int
    after: int
    """The rows of padding around that."""


def rows_of_first(node: Node, rows: Rows) -> RowsRead:
    """For a node whose other inputs are weights or tables."""
    return [rows, *[None] * (len(node.operands) - 1)]


def same_rows(node: Node, axis: int) -> RowsRead:
    """For a node whose inputs have the output's rows, or are broadcast along them."""
    size = node.output.shape[axis]
    return [
        Rows(axis) if x.rank >= -axis and x.shape[axis] == size else None for x in node.operands
    ]
