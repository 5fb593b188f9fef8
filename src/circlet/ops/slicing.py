"""Operators that cut, join or repeat tensors."""

import itertools

import numpy as np

from circlet.ir import Tensor
from circlet.ops.builder import Builder, axis_from_end
from circlet.ops.registry import composite, require
from circlet.support import limits


@composite("SLICE", movement="cut", per_axis_inputs=(1, 2))
def slice_(g: Builder, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    starts, sizes = g.integers(begin, "start"), g.integers(size, "size")
    require(len(starts) == len(sizes) == x.rank, f"{starts} and {sizes} do not fit shape {x.shape}")
    ranges = []
    for start, count, whole in zip(starts, sizes, x.shape, strict=True):
        stop = whole if count == -1 else start + count
        require(0 <= start <= stop <= whole, f"{starts} and {sizes} do not fit shape {x.shape}")
        ranges.append(range(start, stop))
    return g.slices(x, ranges)


@composite("STRIDED_SLICE", movement="cut", per_axis_inputs=(1, 2, 3))
def strided_slice(
    g: Builder,
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Tensor:
    starts, stops, steps = (g.integers(bound, "bounds") for bound in (begin, end, strides))
    require(len(starts) == len(stops) == len(steps), "its bounds have different lengths")
    bits = [1 << index for index in range(len(starts))]
    named = sum(not (ellipsis_mask | new_axis_mask) & bit for bit in bits)
    require(named <= x.rank and ellipsis_mask.bit_count() <= 1, f"its bounds do not fit {x.shape}")

    ranges: list[range] = []
    shape: list[int] = []
    for bit, start, stop, step in zip(bits, starts, stops, steps, strict=True):
        if ellipsis_mask & bit:
            skipped = x.shape[len(ranges) :][: x.rank - named]
            ranges += map(range, skipped)
            shape += skipped
        elif new_axis_mask & bit:
            shape.append(1)
        elif shrink_axis_mask & bit:
            whole, index = x.shape[len(ranges)], 0 if begin_mask & bit else start
            require(-whole <= index < whole, f"index {index} is outside an axis of size {whole}")
            ranges.append(range(index % whole, index % whole + 1))
        else:
            require(step != 0, "it has a stride of 0")
            whole = x.shape[len(ranges)]
            first = None if begin_mask & bit else start
            if offset:
                stop += range(whole)[first::step].start
            ranges.append(range(whole)[first : None if end_mask & bit else stop : step])
            shape.append(len(ranges[-1]))
    rest = x.shape[len(ranges) :]
    return g.reshape(g.slices(x, [*ranges, *map(range, rest)]), [*shape, *rest])


def _pieces(g: Builder, x: Tensor, axis: int, sizes: list[int]) -> list[Tensor]:
    fits = min(sizes, default=-1) >= 0 and sum(sizes) == x.shape[axis]
    require(fits, f"an axis of size {x.shape[axis]} cannot be split into {sizes}")
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [g.slice(x, axis, start, stop) for start, stop in bounds]


@composite("SPLIT", data_input=1, movement="cut", axis_inputs=(0,))
def split(g: Builder, axis: Tensor, x: Tensor, *, num_splits: int = 1) -> list[Tensor]:
    along = g.axis(axis, x.rank)
    require(1 <= num_splits <= max(x.shape[along], 1), f"it cannot make {num_splits} pieces")
    limits.check_pieces(num_splits, "parts")
    return _pieces(g, x, along, [x.shape[along] // num_splits] * num_splits)


@composite("SPLIT_V", movement="cut", axis_inputs=(2,))
def split_v(g: Builder, x: Tensor, size_splits: Tensor, axis: Tensor) -> list[Tensor]:
    along, sizes = g.axis(axis, x.rank), g.integers(size_splits, "list of sizes")
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = x.shape[along] - sum(sizes) - 1
    return _pieces(g, x, along, sizes)


@composite("UNPACK", movement="cut")
def unpack(g: Builder, x: Tensor, *, axis: int = 0) -> list[Tensor]:
    along = axis_from_end(axis, x.rank) + x.rank
    shape = (*x.shape[:along], *x.shape[along + 1 :])
    limits.check_pieces(x.shape[along], "parts")
    return [g.reshape(piece, shape) for piece in _pieces(g, x, along, [1] * x.shape[along])]


@composite("PACK", movement="join")
def pack(g: Builder, first: Tensor, *more: Tensor, axis: int = 0) -> Tensor:
    require(all(x.shape == first.shape for x in more), "its inputs have different shapes")
    along = axis_from_end(axis, first.rank + 1) + first.rank + 1
    shape = (*first.shape[:along], 1, *first.shape[along:])
    return g.concatenate([g.reshape(x, shape) for x in (first, *more)], along)


@composite("REVERSE_V2", movement="reorder", axis_inputs=(1,))
def reverse(g: Builder, x: Tensor, axes: Tensor) -> Tensor:
    flipped = {axis_from_end(axis, x.rank) + x.rank for axis in g.integers(axes, "list of axes")}
    return g.slices(
        x, [range(n)[:: -1 if axis in flipped else 1] for axis, n in enumerate(x.shape)]
    )


@composite("TILE", movement="repeat", per_axis_inputs=(1,))
def tile(g: Builder, x: Tensor, multiples: Tensor) -> Tensor:
    counts = g.integers(multiples, "list of multiples")
    require(len(counts) == x.rank and min(counts, default=0) >= 0, f"{counts} do not fit {x.shape}")
    spread = g.reshape(x, [n for size in x.shape for n in (1, size)])
    repeated = g.broadcast(
        spread, tuple(n for pair in zip(counts, x.shape, strict=True) for n in pair)
    )
    return g.reshape(repeated, np.multiply(counts, x.shape, dtype=object).tolist())


@composite("BROADCAST_TO", movement="repeat")
def broadcast_to(g: Builder, x: Tensor, shape: Tensor) -> Tensor:
    return g.broadcast(x, g.shape_from(shape))
