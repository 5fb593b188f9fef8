"""One call to a kernel, and the strided loops that most kernels take."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from circlet.ir import WORD_BYTES, Array, Shape, Tensor
from circlet.kernels.library import ffi, lib

LINE_BYTES = 64
"""Of a cache line."""
LINE_FLOATS = LINE_BYTES // WORD_BYTES


class Operand(NamedTuple):
    tensor: Tensor
    offset: int = 0
    """In elements."""


Operands = Mapping[str, Tensor | Operand | None]
"""By their names in c/params. One that is left out is null."""


@functools.cache
def operand_names(kernel: str) -> tuple[str, ...]:
    """In the order in which the kernel takes them."""
    enum = ffi.typeof(f"circlet_{kernel}_operands")
    family = enum.cname.removeprefix("circlet_").removesuffix("operands")
    names = (enum.elements[place].lower() for place in range(len(enum.elements)))
    return tuple(name.removeprefix("circlet_").removeprefix(family) for name in names)


@dataclass(frozen=True, slots=True)
class KernelCall:
    kernel: str
    struct: str
    """The parameters' type in c/params."""
    params: Mapping[str, Any]
    operands: Operands
    units: int
    flops: int = 0
    scratch_bytes: int = 0
    """For each thread."""
    isa: str | None = None
    """Where it is not the Target's own."""
    passes: int = 1
    """How often it goes over its output, which holds partial results in between."""
    problem: str = ""
    """What it means if this call faults, where its operator knows better than the kernel."""

    @property
    def ordered_operands(self) -> list[Tensor | Operand | None]:
        """Each in its place, up to the last that is not null."""
        names = operand_names(self.kernel)
        placed = {names.index(name): operand for name, operand in self.operands.items() if operand}
        return [placed.get(place) for place in range(max(placed) + 1)]


def aligned_bytes(size: int) -> Array:
    """They start on a cache line: a vector that spans two takes twice as long to load."""
    block = np.empty(size + LINE_BYTES, np.uint8)
    start = -block.ctypes.data % LINE_BYTES
    return block[start : start + size]


def pieces(count: int) -> int:
    """The units of a flat kernel."""
    return -(-count // int(lib.CIRCLET_PIECE))


class Axis(NamedTuple):
    """A loop, and how many elements each of up to three operands moves per iteration."""

    size: int
    a: int = 0
    b: int = 0
    c: int = 0


def strides_of(shape: Shape, broadcast_to: Shape | None = None) -> list[int]:
    """Row-major strides in elements; 0 along axes that are broadcast."""
    strides = []
    step = 1
    for size in reversed(shape):
        strides.append(step if size != 1 else 0)
        step *= size
    missing = len(broadcast_to) - len(shape) if broadcast_to is not None else 0
    return [0] * missing + strides[::-1]


def coalesce(axes: Iterable[Axis], at_least: int = 0) -> list[Axis]:
    """The fewest loops that visit the same elements in the same order, padded at the front."""
    merged: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        size, a, b, c = axis
        if merged and merged[-1][1:] == (a * size, b * size, c * size):
            merged[-1] = Axis(merged[-1].size * size, a, b, c)
        else:
            merged.append(axis)
    return [Axis(1)] * (at_least - len(merged)) + merged
