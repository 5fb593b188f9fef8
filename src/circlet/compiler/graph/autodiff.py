"""Reverse-mode differentiation. The backward pass is ordinary nodes after the forward one."""

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from circlet.compiler.loops.gradient import Shares, loop_gradients
from circlet.ir import FLOAT32, Graph, Node, Tensor
from circlet.ir.loop import is_loop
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

    def __init__(self, g: Builder) -> None:
        self._g = g
        self._totals: dict[Tensor, Tensor] = {}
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


def _add_shares(g: Builder, node: Node, wanted: Collection[Tensor], sums: _Sums) -> None:
    dy = sums.total(node.output)
    if dy is None:
        return
    # Weights come last among the inputs. Their gradients go first, to free saved activations.
    indices = [index for index, tensor in enumerate(node.operands) if tensor in wanted][::-1]
    for index, share in PRIMITIVES[node.op].gradients(g, node, indices, dy) if indices else ():
        tensor = node.operands[index]
        assert share.shape == tensor.shape, f"{node.describe()} gave {share} for {tensor}"
        sums.add(tensor, share)


def _backpropagate(g: Builder, seeds: Shares, wrt: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """Only those of `wrt` that get a gradient are in the result."""
    forward = Graph((), (), tuple(g.nodes))
    wanted = {tensor for tensor in forward.downstream_of(wrt) if tensor.dtype == FLOAT32}
    wanted.update(tensor for tensor in wrt if tensor.quantization)  # weights that train as codes
    sums = _Sums(g)
    for tensor, seed in seeds:
        sums.add(tensor, seed)
    for position, node in reversed(list(enumerate(forward.nodes))):
        g.scope = node.output.name
        if not is_loop(node):
            _add_shares(g, node, wanted, sums)
            continue
        dys = {tensor: dy for tensor in node.outputs if (dy := sums.total(tensor))}
        if dys and not wanted.isdisjoint(node.inputs):
            g.nodes[position], shares = loop_gradients(g, node, dys, wanted, _backpropagate)
            for tensor, share in shares:
                sums.add(tensor, share)
    return {tensor: total for tensor in wrt if (total := sums.total(tensor))}


def differentiate(
    g: Builder, seeds: Mapping[Tensor, Tensor], wrt: Sequence[Tensor]
) -> list[Tensor]:
    """Emit the gradients of `wrt`, given those of some tensors that `g` has computed."""
    found = _backpropagate(g, list(seeds.items()), wrt)
    return [found.get(tensor) or g.full(tensor.shape, 0.0) for tensor in wrt]
