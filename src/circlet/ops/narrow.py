"""Weights of a narrow type, which kernels read where they lie: in the file, or as trained codes.

A layer's operand is float32: a weight that was widened, and perhaps reshaped, transposed or sliced.
`narrow_weight` sees through that, and gives the stored values' strides. The layer's kernel then
widens only what it is about to use, and the nodes in between are left unread.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from circlet.ir import FLOAT32, Array, Node, Tensor
from circlet.kernels import Axis, KernelCall, coalesce
from circlet.ops.builder import Builder
from circlet.ops.movement import Gathering
from circlet.ops.quantized import Dequantize
from circlet.ops.registry import PRIMITIVES, Context
from circlet.ops.stored import channels_of, form_of, scales_of, type_code, widened
from circlet.support.errors import UnsupportedError

SMALLEST = 64
"""In values. A copy of fewer is smaller than the parameters that would describe them."""
LARGEST_COPIED = 64 * 1024
"""In values. Beyond it, a float32 copy is no faster to read than the narrow weight itself."""


class Located(NamedTuple):
    """A loop whose `b` steps the stored values."""

    axis: Axis
    scale_stride: int


@dataclass(frozen=True)
class NarrowWeight:
    """Where each value of a float32 tensor lies in the weight that it comes from."""

    stored: Tensor
    scales: Tensor | None
    offset: int
    digits: Sequence[Axis]
    """The tensor's values in order, as loops: `b` steps the stored values, and `c` the scales."""

    @property
    def operands(self) -> tuple[Tensor, ...]:
        """The values, and their scales if they have any."""
        return (self.stored, self.scales) if self.scales else (self.stored,)

    def _pieces(self, axis: Axis) -> list[tuple[Axis, int, int]] | None:
        """`axis` cut so that each piece steps one digit: with that digit, and how far it steps."""
        pieces: list[tuple[Axis, int, int]] = []
        place = 1
        for index, digit in reversed(list(enumerate(self.digits))):
            if abs(axis.b) < place * digit.size:
                step, rest = divmod(axis.b, place)
                if rest:
                    return None
                if (axis.size - 1) * abs(step) < digit.size:
                    return [(axis, index, step), *pieces]
                count, rest = divmod(digit.size, abs(step))
                if rest or axis.size % count:
                    return None
                pieces.insert(0, (axis._replace(size=count), index, step))
                axis = Axis(axis.size // count, axis.a * count, axis.b * count, axis.c * count)
            place *= digit.size
        return None

    def locate(self, start: int, *nests: Sequence[Axis]) -> tuple[int, list[list[Located]]] | None:
        """Loops whose `b` walks the tensor from `start`, as ones that walk the stored values.

        Gives their start too; or None if no strides can say that.
        """
        if any(axis.size == 0 for nest in nests for axis in nest):
            return 0, [[Located(axis._replace(b=0), 0) for axis in nest] for nest in nests]
        sizes = [digit.size for digit in self.digits]
        first = [int(index) for index in np.unravel_index(start, sizes)]
        lowest, highest, located = list(first), list(first), []
        for nest in nests:
            found = []
            for axis in coalesce(nest):
                if (pieces := self._pieces(axis)) is None:
                    return None
                for piece, index, step in pieces:
                    digit, reach = self.digits[index], (piece.size - 1) * step
                    lowest[index] += min(reach, 0)
                    highest[index] += max(reach, 0)
                    found.append(Located(piece._replace(b=step * digit.b), step * digit.c))
            located.append(found)
        # One digit must never carry into the next.
        if min(lowest) < 0 or any(last >= size for last, size in zip(highest, sizes, strict=True)):
            return None
        moved = sum(index * digit.b for index, digit in zip(first, self.digits, strict=True))
        return self.offset + moved, located


def with_scale_strides(nest: Sequence[Located], at_least: int = 1) -> list[Axis]:
    """The fewest loops, with each one's scale stride as its `c`."""
    return coalesce((axis._replace(c=stride) for axis, stride in nest), at_least)


def reading_stored(
    call: KernelCall, operands: Sequence[Tensor], params: Mapping[str, int]
) -> KernelCall:
    """The call to a kernel's narrow twin, whose b is given by a weight's `operands`."""
    stored, *scales = operands
    return replace(
        call,
        kernel=f"narrow_{call.kernel}",
        struct=f"circlet_narrow_{call.kernel}",
        params={call.kernel: call.params, "form": form_of(stored), **params},
        operands={**call.operands, "b": stored, "scales": scales[0] if scales else None},
    )


def widened_flat(stored: Tensor, like: Array, *arrays: Array) -> Array:
    """For the NumPy meanings: all values in the file's order, in the precision of `like`."""
    return widened(stored, *arrays).ravel().astype(np.result_type(like.dtype, FLOAT32), copy=False)


def _only_widens_or_moves(node: Node) -> bool:
    record = PRIMITIVES[node.op]
    return record.is_view or isinstance(record, Gathering | Dequantize)


def narrow_weight(g: Builder, tensor: Tensor, context: Context) -> NarrowWeight | None:
    """None unless the tensor only rearranges a weight of a type that kernels can widen."""
    stored, nodes = g.way_back(tensor, _only_widens_or_moves)
    is_weight = stored.is_constant or stored in context.steady
    is_narrow = is_weight and type_code(stored) is not None and stored.size >= SMALLEST
    if not (is_narrow and tensor.dtype == FLOAT32 and tensor.size):
        return None
    if stored.blocks and not context.target.runs_here:
        raise UnsupportedError(
            f"{stored.name!r} is quantized in blocks, which exported C cannot read; "
            "export the model's float or int8 form"
        )
    channels, run = channels_of(stored)
    if (channels > 1 or stored.blocks) and not isinstance(PRIMITIVES[nodes[0].op], Dequantize):
        return None  # moved bytes do not take the axis of their scales along
    turns = Axis(stored.size // (channels * run), b=channels * run)
    digits = coalesce([turns, Axis(channels, b=run, c=1), Axis(run, b=1)])
    trained = nodes[0].operands[1:] if isinstance(PRIMITIVES[nodes[0].op], Dequantize) else ()
    weight = NarrowWeight(stored, trained[0] if trained else scales_of(stored), 0, digits)
    for node in nodes:
        if not isinstance(record := PRIMITIVES[node.op], Gathering):
            continue
        start, strides = record.view(node)
        loops = [Axis(size, b=b) for size, b in zip(node.output.shape, strides, strict=True)]
        found = weight.locate(start, loops)
        if found is None or any(axis.size > 1 and not axis.b for axis in loops):
            return None
        weight = replace(weight, offset=found[0], digits=with_scale_strides(found[1][0]))
    return weight


def may_copy(context: Context) -> bool:
    """Whether there is room for a float32 copy of a narrow weight. Flash never has."""
    return context.policy.keeps_copies and not context.target.has_flash


def prefers_copy(weight: Tensor, context: Context) -> bool:
    return may_copy(context) and weight.size <= LARGEST_COPIED
