"""Reverse-mode differentiation. The backward pass is ordinary nodes after the forward one."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from circlet.ir import FLOAT32, Graph, Tensor
from circlet.ops import PRIMITIVES, Builder


class _Piece(NamedTuple):
    """A gradient that is zero outside one stretch of one axis."""

    start: int
    values: Tensor
    padded: Tensor


class _Sums:
    """Each tensor's gradient so far.

    The gradients of slices wait, to be joined: padding and adding each would make the cost of an
    unrolled loop grow with the square of its length.
    """

    def __init__(self, g: Builder, seeds: Mapping[Tensor, Tensor]) -> None:
        self._g = g
        self._totals = dict(seeds)
        self._pieces: dict[Tensor, dict[int, list[_Piece]]] = defaultdict(lambda: defaultdict(list))

    def add(self, tensor: Tensor, share: Tensor) -> None:
        last = self._g.nodes[-1] if self._g.nodes else None
        if last and last.output is share and last.op == "pad" and last.attrs["value"] == 0:
            amounts = last.attrs["amounts"]
            axes = [axis - len(amounts) for axis, amount in enumerate(amounts) if any(amount)]
            if len(axes) == 1:
                piece = _Piece(amounts[axes[0]][0], last.operands[0], share)
                self._pieces[tensor][axes[0]].append(piece)
                return
        self._add_whole(tensor, share)

    def _add_whole(self, tensor: Tensor, share: Tensor) -> None:
        earlier = self._totals.get(tensor)
        self._totals[tensor] = self._g.add(share, earlier) if earlier else share

    def total(self, tensor: Tensor) -> Tensor | None:
        for axis, pieces in self._pieces.pop(tensor, {}).items():
            self._add_whole(tensor, self._joined(pieces, axis, tensor.shape[axis]))
        return self._totals.get(tensor)

    def _joined(self, pieces: list[_Piece], axis: int, size: int) -> Tensor:
        g, parts, overlapping, end = self._g, [], [], 0
        rest = [(0, 0)] * (-axis - 1)
        for start, values, padded in sorted(pieces, key=lambda piece: piece.start):
            if start < end:
                overlapping.append(padded)
                continue
            parts.append(g.pad(values, [(start - end, 0), *rest]))
            end = start + values.shape[axis]
        joined = g.pad(g.concatenate(parts, axis), [(0, size - end), *rest])
        return functools.reduce(
            g.add, overlapping, pieces[0].padded if len(pieces) == 1 else joined
        )


def differentiate(
    g: Builder, seeds: Mapping[Tensor, Tensor], wrt: Sequence[Tensor]
) -> list[Tensor]:
    """Emit the gradients of `wrt`, given those of some tensors that `g` has computed."""
    forward = Graph((), (), tuple(g.nodes))
    wanted = {tensor for tensor in forward.downstream_of(wrt) if tensor.dtype == FLOAT32}
    sums = _Sums(g, seeds)
    for node in reversed(forward.nodes):
        g.scope = node.output.name
        dy = sums.total(node.output)
        if dy is None:
            continue
        # Weights come last among the inputs. Their gradients go first, to free saved activations.
        for index, tensor in reversed(list(enumerate(node.operands))):
            share = PRIMITIVES[node.op].gradient(g, node, index, dy) if tensor in wanted else None
            if share is not None:
                assert share.shape == tensor.shape, f"{node.describe()} gave {share} for {tensor}"
                sums.add(tensor, share)
    return [sums.total(tensor) or g.full(tensor.shape, 0.0) for tensor in wrt]
