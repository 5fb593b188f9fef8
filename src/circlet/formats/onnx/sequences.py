"""Sequences of tensors. Their lengths follow from shapes, so they leave no trace in the graph."""

from collections.abc import Callable, Sequence
from functools import cached_property

from circlet.formats.onnx.emitter import Emitter, axis_in
from circlet.formats.onnx.operators.movement import gather, sequence_at, split_to_sequence
from circlet.formats.onnx.version_1 import is_version_1
from circlet.ir import Tensor
from circlet.ir.dtypes import dtype_named
from circlet.ops.registry import require
from circlet.support import limits
from circlet.support.errors import UnsupportedError


class TensorList(Tensor):
    """It passes for a tensor, of a type that every other operator refuses.

    It is given as its parts, or as a stack of them, and makes the other form when that is needed.
    """

    def __init__(
        self,
        e: Emitter,
        parts: Sequence[Tensor] = (),
        stack: Callable[[], Tensor] | Tensor | None = None,
    ) -> None:
        super().__init__("", (), packed=dtype_named("sequence"))
        self._e, self._parts, self._stack = e, list(parts), stack
        self.length = stack.shape[0] if isinstance(stack, Tensor) else len(parts)

    @cached_property
    def parts(self) -> list[Tensor]:
        if isinstance(self._stack, Tensor) and self.length:
            return self._e.unstack(self._stack)
        return self._parts

    @property
    def is_even(self) -> bool:
        return len({part.shape for part in self._parts}) <= 1

    def stacked(self) -> Tensor:
        require(self.length, "its sequence is empty")
        if not self.is_even:
            raise UnsupportedError("it needs a sequence whose parts all have one shape")
        if isinstance(self._stack, Tensor):
            return self._stack
        return self._stack() if self._stack else self._e.stack(self._parts, 0)

    def followed_by(self, stack: Tensor) -> "TensorList":
        e = self._e
        if not (self.length and stack.shape[0]):
            return self if self.length else TensorList(e, stack=stack)
        if self.is_even and self.stacked().shape[1:] == stack.shape[1:]:
            return TensorList(e, stack=e.concatenate([self.stacked(), stack], 0))
        return TensorList(e, [*self.parts, *e.unstack(stack)])


def tensors_in(value: Tensor) -> list[Tensor]:
    """What a graph can hold of it. A sequence exists only during the import."""
    return value.parts if isinstance(value, TensorList) else [value]


def _listed(sequence: Tensor) -> TensorList:
    require(isinstance(sequence, TensorList), "its first input is not a sequence")
    assert isinstance(sequence, TensorList)
    return sequence


def _empty(e: Emitter, *, dtype: int = 1) -> Tensor:
    return TensorList(e)


def _construct(e: Emitter, *parts: Tensor) -> Tensor:
    return TensorList(e, parts)


def _split(
    e: Emitter, x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> Tensor:
    if split and is_version_1():
        keepdims = 1
    parts = split_to_sequence(e, x, split, axis=axis, keepdims=keepdims)
    along = axis_in(axis, x.rank)

    def stack() -> Tensor:
        blocks = (*x.shape[:along], len(parts), x.shape[along] // len(parts), *x.shape[along + 1 :])
        return e.reshape(e.move_axis(e.reshape(x, blocks), along, 0), (len(parts), *parts[0].shape))

    return TensorList(e, parts, stack)


def _length(e: Emitter, sequence: Tensor) -> Tensor:
    return e.constant(_listed(sequence).length, "int64")


def _at(e: Emitter, sequence: Tensor, position: Tensor) -> Tensor:
    if e.value(position) is None:
        return gather(e, _listed(sequence).stacked(), e.reshape(position, ()))
    return sequence_at(e, _listed(sequence).parts, position)


def _insert(e: Emitter, sequence: Tensor, x: Tensor, position: Tensor | None = None) -> Tensor:
    parts = list(_listed(sequence).parts)
    (index,) = e.integers(position, "position") if position else [len(parts)]
    require(abs(index) <= len(parts), f"a sequence of {len(parts)} has no position {index}")
    limits.check_pieces(len(parts) + 1, "parts")
    parts.insert(index, x)
    return TensorList(e, parts)


def _erase(e: Emitter, sequence: Tensor, position: Tensor | None = None) -> Tensor:
    parts = list(_listed(sequence).parts)
    (index,) = e.integers(position, "position") if position else [-1]
    require(-len(parts) <= index < len(parts), f"a sequence of {len(parts)} has no part {index}")
    del parts[index]
    return TensorList(e, parts)


def _concat(e: Emitter, sequence: Tensor, *, axis: int, new_axis: int = 0) -> Tensor:
    listed = _listed(sequence)
    if not (new_axis or listed.is_even):
        return e.concatenate(listed.parts, axis_in(axis, listed.parts[0].rank))
    stack = listed.stacked()
    along = axis_in(axis, stack.rank - (not new_axis))
    x = e.move_axis(stack, 0, along)
    if new_axis:
        return x
    before, (count, size, *after) = x.shape[:along], x.shape[along:]
    return e.reshape(x, (*before, count * size, *after))


SEQUENCE_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "SequenceEmpty": _empty,
    "SequenceConstruct": _construct,
    "SplitToSequence": _split,
    "SequenceLength": _length,
    "SequenceAt": _at,
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "ConcatFromSequence": _concat,
}
