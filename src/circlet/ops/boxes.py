"""The geometry of boxes, which are given by two corners unless it says otherwise."""

from collections.abc import Sequence

import numpy as np

from circlet.ir import Array, Tensor
from circlet.ops.builder import Builder
from circlet.ops.registry import require


def areas(boxes: Array) -> Array:
    return np.asarray((boxes[..., 2:] - boxes[..., :2]).clip(min=0).prod(-1))


def overlaps(boxes: Array, others: Array, are_crowds: Array | bool = False) -> Array:
    """[box, other]: the intersection over the union; with a crowd, over the box's own area."""
    low = np.maximum(boxes[:, None, :2], others[:, :2])
    shared = (np.minimum(boxes[:, None, 2:], others[:, 2:]) - low).clip(min=0).prod(-1)
    whole = areas(boxes)[:, None] + np.where(are_crowds, 0, areas(others) - shared)
    return np.asarray(shared / np.where(shared > 0, whole, 1))


def corners_of(g: Builder, centres: Tensor, sizes: Tensor) -> Tensor:
    halves = g.affine(sizes, 0.5)
    return g.concatenate([g.sub(centres, halves), g.add(centres, halves)], -1)


def decoded(g: Builder, offsets: Tensor, anchors: Tensor, scales: Sequence[float]) -> Tensor:
    """Both are (y, x, height, width)."""
    require(all(scales), "its scales must not be 0")
    offsets = g.div(g.slice(offsets, -1, 0, 4), g.constant(scales))
    centres, sizes = g.slice(anchors, -1, 0, 2), g.slice(anchors, -1, 2, 4)
    centres = g.add(g.mul(g.slice(offsets, -1, 0, 2), sizes), centres)
    return corners_of(g, centres, g.mul(g.emit("EXP", g.slice(offsets, -1, 2, 4)), sizes))
