"""Stopping the gradients of clipped bytes without a mask, where the backward pass widens them.

The real values then show as well where the bytes were clipped, and the kernel that computes the
gradient can stop it on the way out, as it does for a float ReLU.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np

from circlet.ir import FLOAT32, INT8, Node, Tensor
from circlet.quant.fixed_point import HIGHEST, LOWEST, Grid

SCALES = (1e-30, 1e30)
"""Between these, each byte has a real value of its own, and none is a denormal."""


def _real_bound(grid: Grid, code: float) -> float:
    if not LOWEST <= code <= HIGHEST:
        return math.copysign(math.inf, code)
    return float(grid.reals(np.array(code, FLOAT32)))


def _gated(node: Node, mask: Node, reals: Tensor) -> Node:
    dy, grid = node.operands[0], Grid.of(mask.operands[0])
    if dy.shape != reals.shape or not SCALES[0] < grid.scale < SCALES[1]:
        return node
    alpha, beta = (_real_bound(grid, mask.attrs[end]) for end in ("low", "high"))
    return Node("pass_between", (dy, reals), node.outputs, {"alpha": alpha, "beta": beta})


def with_gates(nodes: Sequence[Node], late: Collection[Node]) -> list[Node]:
    """`late` are the nodes that only the backward pass reads. Masks may be left without readers."""
    widened = {
        node.operands[0]: node.output
        for node in nodes
        if node in late and node.op == "dequantize" and node.operands[0].dtype == INT8
    }
    masks = {n.output: n for n in nodes if n.op == "mask" and n.operands[0] in widened}
    gated = []
    for node in nodes:
        mask = masks.get(node.operands[1]) if node.op == "pass_masked" else None
        gated.append(_gated(node, mask, widened[mask.operands[0]]) if mask else node)
    return gated
