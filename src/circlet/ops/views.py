"""Values that lie in another tensor, as reshapes, transposes, slices and broadcasts find them."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from circlet.ir import Node, Shape
from circlet.kernels import Axis, coalesce

Loops = list[Axis]
"""Outermost first, with the stride in `a`."""

remembered = functools.lru_cache(maxsize=256)
"""Each layer of a model asks what the one before it did."""


class View(NamedTuple):
    shape: Shape
    loops: tuple[Axis, ...]
    """They visit its values in order. An axis may take several, and several axes may share one."""
    offset: int = 0

    @staticmethod
    def whole(shape: Shape) -> "View":
        return View(shape, (Axis(math.prod(shape), 1),))

    def __repr__(self) -> str:
        return f"{self.offset}+" + "/".join(f"{loop.size}x{loop.a}" for loop in self.loops)

    def by_axis(self) -> list[Loops] | None:
        """None if a reshape has drawn its axes across the loops."""
        left, axes = coalesce(self.loops), list[Loops]()
        for size in reversed(self.shape):
            own: Loops = []
            while size > 1:
                loop = left.pop()
                if max(size, loop.size) % min(size, loop.size):
                    return None
                if loop.size > size:
                    left.append(Axis(loop.size // size, loop.a * size))
                own.insert(0, Axis(min(size, loop.size), loop.a))
                size //= own[0].size
            axes.insert(0, own)
        return axes

    @remembered
    def strides(self) -> tuple[int, ...] | None:
        """If one for each axis will do."""
        axes = self.by_axis()
        if axes is None or any(len(loops) > 1 for loops in axes):
            return None
        return tuple(loops[0].a if loops else 0 for loops in axes)

    def reshaped(self, shape: Shape) -> "View":
        return self._replace(shape=shape)

    def transposed(self, permutation: Sequence[int]) -> "View | None":
        axes = self.by_axis()
        if axes is None:
            return None
        shape = tuple(self.shape[axis] for axis in permutation)
        return _joined(shape, [axes[axis] for axis in permutation], self.offset)

    @remembered
    def broadcast(self, shape: Shape) -> "View | None":
        padded = self.reshaped((1,) * (len(shape) - len(self.shape)) + self.shape)
        axes = padded.by_axis()
        if axes is None:
            return None
        pairs = zip(axes, shape, strict=True)
        return _joined(shape, [loops or [Axis(size)] for loops, size in pairs], self.offset)

    def sliced(self, ranges: Sequence[range]) -> "View | None":
        """`ranges` are of the last axes."""
        axes, shape, offset = self.by_axis(), list(self.shape), self.offset
        if axes is None:
            return None
        for axis, taken in enumerate(ranges, len(shape) - len(ranges)):
            if taken == range(shape[axis]):
                continue
            if len(axes[axis]) != 1:
                return None
            stride = axes[axis][0].a
            offset += taken.start * stride
            shape[axis], axes[axis] = len(taken), [Axis(len(taken), taken.step * stride)]
        return _joined(tuple(shape), axes, offset)

    def after(self, node: Node) -> "View | None":
        """The output of a node that `is_viewing`, if this is its input."""
        if node.op == "transpose":
            return self.transposed(node.attrs["permutation"])
        if node.op == "slice":
            return self.sliced(node.attrs["ranges"])
        shape = node.output.shape
        return self.broadcast(shape) if node.op == "broadcast" else self.reshaped(shape)

    def before(self, node: Node) -> "View | None":
        """The input of a reshape or a transpose, if this is its output."""
        if node.op == "reshape":
            return self.reshaped(node.operands[0].shape)
        permutation = node.attrs["permutation"]
        return self.transposed([permutation.index(axis) for axis in range(len(permutation))])


def is_viewing(node: Node) -> bool:
    return node.op in ("reshape", "transpose", "slice", "broadcast")


def _joined(shape: Shape, axes: Sequence[Loops], offset: int) -> View:
    return View(shape, tuple(coalesce(itertools.chain(*axes))), offset)


@remembered
def shared_axes(views: tuple[View, ...], kept: int) -> Shape | None:
    """The fewest axes along which each has one stride, in place of all but its last `kept`."""
    ends = {1}
    for view in views:
        axes = view.by_axis()
        if axes is None:
            return None
        sizes = [loop.size for loop in coalesce(itertools.chain(*axes[:-kept]))]
        ends.update(math.prod(sizes[start:]) for start in range(len(sizes)))
    pairs = list(itertools.pairwise(sorted(ends, reverse=True)))
    if any(outer % inner for outer, inner in pairs):
        return None
    return tuple(outer // inner for outer, inner in pairs)
