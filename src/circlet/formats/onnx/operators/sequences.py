"""The one use of sequences that exporters make: a split whose parts are picked by position."""

from collections.abc import Sequence

from circlet import limits
from circlet.formats.onnx.emitter import Emitter, axis_in
from circlet.ir import Tensor
from circlet.ops.registry import require


def split_to_sequence(
    e: Emitter, x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    axis = axis_in(axis, x.rank)
    total, sizes = x.shape[axis], e.integers(split, "sizes") if split else [1]
    if split is None or split.rank == 0:
        require(sizes[0] > 0, f"its parts have the size {sizes[0]}")
        limits.check_pieces(total // sizes[0], "parts")
        sizes = [min(sizes[0], total - start) for start in range(0, total, sizes[0])]
    require(min(sizes) >= 0 and sum(sizes) == total, f"parts {sizes} do not add up to {total}")
    parts = e.split(x, sizes, axis)
    if split or keepdims:
        return parts
    return [e.reshape(part, x.shape[:axis] + x.shape[axis + 1 :]) for part in parts]


def sequence_at(e: Emitter, parts: Sequence[Tensor], position: Tensor) -> Tensor:
    (index,) = e.integers(position, "position")
    require(-len(parts) <= index < len(parts), f"a sequence of {len(parts)} has no part {index}")
    return parts[index]
