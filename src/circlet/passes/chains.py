"""Collapsing chains of transposes and reshapes to the fewest operators.

What a chain of them does to a row-major tensor is a *walk*: nested loops (size, stride) over its
elements. With unit loops dropped and contiguous neighbours merged a walk is unique, so two chains
are the same exactly when their walks are.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from circlet.ir import Node, Shape, Tensor
from circlet.ops import operators_with
from circlet.passes.editor import Editor, Pass, only_moves, sweeping

LAYOUT_OPS = operators_with(lambda traits: traits.changes_layout)
LOOK_BACK = 8
"""A sweep has collapsed all before a node already, so this covers chains of any length."""
LARGEST_TRACED = 2**16
"""In elements."""
WIDEST_TRANSPOSE = 5
"""In axes: what LiteRT and onert take."""


class Loop(NamedTuple):
    size: int
    stride: int


class Move(NamedTuple):
    kind: Literal["transpose", "reshape"]
    numbers: tuple[int, ...]
    """The order of the axes, or the new shape."""


Walk = list[Loop]


def _merged(loops: Iterable[Loop]) -> Walk:
    walk: Walk = []
    for loop in (loop for loop in loops if loop.size != 1):
        if walk and walk[-1].stride == loop.size * loop.stride:
            loop = Loop(walk.pop().size * loop.size, loop.stride)
        walk.append(loop)
    return walk


def _cut(walk: Walk, sizes: Sequence[int]) -> list[Walk] | None:
    """The loops of each of `sizes`; None if a cut would fall unevenly within a loop."""
    left, pieces = walk[::-1], []
    for size in sizes:
        piece = []
        while size > 1:
            loop = left.pop()
            if loop.size > size and loop.size % size == 0:
                left.append(Loop(loop.size // size, loop.stride))
                loop = Loop(size, left[-1].size * loop.stride)
            if size % loop.size:
                return None
            size //= loop.size
            piece.append(loop)
        pieces.append(piece)
    return pieces


def _transposed(walk: Walk, shape: Shape, order: Sequence[int]) -> Walk | None:
    # Axes that stay neighbours move as one block, and need no cut between them.
    moved = [axis for axis in order if shape[axis] != 1]
    rank_of = {axis: rank for rank, axis in enumerate(sorted(moved))}
    blocks: list[list[int]] = []
    for axis in moved:
        if blocks and rank_of[blocks[-1][-1]] + 1 == rank_of[axis]:
            blocks[-1].append(axis)
        else:
            blocks.append([axis])
    before = sorted(blocks)
    pieces = _cut(walk, [math.prod(shape[axis] for axis in block) for block in before])
    if pieces is None:
        return None
    return _merged(loop for block in blocks for loop in pieces[before.index(block)])


def walk_of(shape: Shape, moves: Iterable[Move]) -> Walk | None:
    """None if the chain's order of elements is not one of nested loops at each of its moves."""
    walk: Walk | None = _merged([Loop(math.prod(shape), 1)])
    for kind, numbers in moves:
        if kind == "transpose" and walk is not None:
            walk = _transposed(walk, shape, numbers)
        shape = tuple(shape[axis] for axis in numbers) if kind == "transpose" else numbers
    return walk


def traced_walk(shape: Shape, moves: Iterable[Move]) -> Walk | None:
    """Found by moving numbered elements: moves that have no walk can still add up to one."""
    numbered = np.arange(math.prod(shape)).reshape(shape)
    for kind, numbers in moves:
        numbered = numbered.transpose(numbers) if kind == "transpose" else numbered.reshape(numbers)
    starts = numbered.ravel()
    walk: Walk = []
    while starts.size > 1:
        stride = int(starts[1])
        breaks = np.flatnonzero(starts != stride * np.arange(starts.size))
        size = int(breaks[0]) if breaks.size else starts.size
        if starts.size % size:
            return None
        runs = starts.reshape(-1, size)
        if (np.diff(runs) != stride).any():
            return None
        walk.insert(0, Loop(size, stride))
        starts = runs[:, 0]
    return walk


def _by_stride(loops: Sequence[Loop]) -> list[int]:
    return sorted(range(len(loops)), key=lambda index: -loops[index].stride)


def _reshape_then_transpose(loops: Sequence[Loop]) -> list[Move]:
    source = _by_stride(loops)
    shape = tuple(loops[index].size for index in source)
    return [Move("reshape", shape), Move("transpose", tuple(map(source.index, range(len(loops)))))]


def _order_of_axes(walk: Walk, old: Shape, new: Shape) -> tuple[int, ...] | None:
    """The transpose of `old` that has this walk, if there is one."""
    order = []
    for loop in walk:
        for axis, size in enumerate(old):
            stride = math.prod(old[axis + 1 :])
            if size > 1 and loop.stride <= stride < loop.stride * loop.size:
                order.append(axis)
    # Unit axes go where the new shape has them, which may save the reshape.
    units = [axis for axis, size in enumerate(old) if size == 1]
    for position in (position for position, size in enumerate(new) if size == 1):
        if units:
            order.insert(position, units.pop(0))
    order += units
    if sorted(order) != list(range(len(old))):
        return None
    return tuple(order) if walk_of(old, [Move("transpose", tuple(order))]) == walk else None


def shortest_chains(walk: Walk, old: Shape, new: Shape) -> list[list[Move]]:
    """Chains from `old` to `new` with this walk, shortest first. None has a second transpose."""
    if len(walk) <= 1:
        return [[Move("reshape", new)] if old != new else []]
    chains = []
    if order := _order_of_axes(walk, old, new):
        fits = tuple(old[axis] for axis in order) == new
        chains.append([Move("transpose", order), *([] if fits else [Move("reshape", new)])])
    pieces = _cut(walk, new)
    if pieces is not None and all(len(piece) <= 1 for piece in pieces):
        unit = Loop(1, math.prod(new))
        chains.append(_reshape_then_transpose([piece[0] if piece else unit for piece in pieces]))
    chains.append([*_reshape_then_transpose(walk), Move("reshape", new)])
    return sorted(chains, key=len)


def as_move(e: Editor, node: Node) -> Move | None:
    """The node as a link of a chain. Every precondition is checked here."""
    if node.op not in LAYOUT_OPS or not only_moves(node):
        return None
    x, out = node.operands[0], node.output
    if not e.sizes.are_known(x, out) or x.size != out.size or x.size == 0:
        return None
    if node.op != "TRANSPOSE":
        return Move("reshape", out.shape)
    order = e.permutation(node)
    return Move("transpose", tuple(order)) if order else None


def _cost(moves: list[Move]) -> tuple[int, int]:
    return sum(move.kind == "transpose" for move in moves), len(moves)


def _tails(e: Editor, last: Node) -> Iterator[tuple[Tensor, list[Move], list[Move]]]:
    """Ever longer chains up to `last`: the start, the moves, and those that nothing else needs."""
    moves: list[Move] = []
    private, node = 0, last
    while len(moves) < LOOK_BACK and (move := as_move(e, node)):
        if private == len(moves) and (node is last or e.has_one_reader(node.output)):
            private += 1
        moves = [move, *moves]
        yield node.operands[0], moves, moves[len(moves) - private :]
        if (earlier := e.producer(node.operands[0])) is None:
            return
        node = earlier


def _can_emit(e: Editor, chain: list[Move], widest: int) -> bool:
    return all(
        e.sizes.can_reshape_to(numbers) if kind == "reshape" else len(numbers) <= widest
        for kind, numbers in chain
    )


def _walk(e: Editor, start: Tensor, moves: list[Move]) -> Walk | None:
    walk = walk_of(start.shape, moves)
    # What tracing finds may be a coincidence of the sizes, so none may depend on the batch.
    if walk is None and start.size <= LARGEST_TRACED and e.sizes.are_fixed(start):
        return traced_walk(start.shape, moves)
    return walk


def collapse_chain(e: Editor, node: Node) -> Tensor | None:
    best = None
    for start, moves, removed in _tails(e, node):
        walk = _walk(e, start, moves)
        widest = max(WIDEST_TRANSPOSE, start.rank, node.output.rank)
        chains = [] if walk is None else shortest_chains(walk, start.shape, node.output.shape)
        chain = next((chain for chain in chains if _can_emit(e, chain, widest)), None)
        if chain is None:
            continue
        # At equal cost, starting further back may free the nodes in between.
        saved = [old - new for old, new in zip(_cost(removed), _cost(chain), strict=True)]
        gain = (*saved, len(moves) - len(chain))
        if gain > (0, 0, 0) and (best is None or gain > best[0]):
            best = gain, start, chain
    if best is None:
        return None
    _, x, chain = best
    for kind, numbers in chain:
        if kind == "reshape":
            x = e.reshape(x, numbers)
        else:
            x = e.op("TRANSPOSE", x, e.constant(numbers), out=e.like_transposed(x, numbers))
    if not chain and e.is_output(node.output) and (e.is_output(x) or not e.producer(x)):
        return _copy_for_output(e, node, x)
    return x


def _copy_for_output(e: Editor, node: Node, x: Tensor) -> Tensor | None:
    """An output needs a tensor of its own, and a reshape is the cheapest way to one."""
    if (node.op == "RESHAPE" and node.operands[0] is x) or not e.sizes.can_reshape_to(x.shape):
        return None
    return e.reshape(x, x.shape, always=True)


def merge_transposes(e: Editor, node: Node) -> Tensor | None:
    """This much holds whatever the sizes are."""
    order, inner = e.permutation(node), e.producer(node.inputs[0] if node.inputs else None)
    if order and (order == sorted(order) or (inner and e.permutation(inner))):
        return e.transpose(node.operands[0], order)
    return None


PASS = Pass(
    "layout-chains",
    "Collapses any chain of transposes and reshapes to the fewest operators",
    sweeping((LAYOUT_OPS, collapse_chain), (["TRANSPOSE"], merge_transposes)),
)
