"""The Fourier transform of audio front ends.

No kernel meets a complex number. A complex tensor stands for its two real parts, and whatever
reads it takes those, so that it drops out of the graph.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from circlet.ir import FLOAT32, Array, Node, Tensor
from circlet.ops.builder import Builder
from circlet.ops.dense import matmul
from circlet.ops.registry import Primitive, composite, primitive, require
from circlet.ops.traits import NONNEGATIVE
from circlet.support import limits
from circlet.support.errors import UnsupportedError

COMPLEX64 = np.dtype(np.complex64)
LONGEST_DIRECT = 64
"""A longer transform is split in two, so that its tables grow with its length, not the square."""


class Parts(NamedTuple):
    real: Tensor
    imaginary: Tensor


@primitive("complex")
class Complex(Primitive):
    """(the real part, the imaginary part)."""

    def dtype(self, node: Node) -> np.dtype[Any]:
        return COMPLEX64

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return np.asarray(arrays[0] + 1j * arrays[1])


def parts_of(g: Builder, z: Tensor) -> Parts:
    """Each part goes through the moves that the complex tensor has gone through."""
    if z.dtype != COMPLEX64:
        raise UnsupportedError(f"its input is {z.dtype}, not complex64")
    z, moves = g.way_back(z, lambda node: len(node.operands) == 1)
    node = g.producer(z)
    if z.data is not None:
        parts = [g.constant(z.data.real), g.constant(z.data.imag)]
    elif node and node.op == "complex":
        parts = node.operands
    else:
        raise UnsupportedError("its input does not come straight from a Fourier transform")
    for move in moves:
        parts = [g.emit(move.op, part, **move.attrs) for part in parts]
    return Parts(*parts)


def _roots(g: Builder, rows: int, columns: int, period: int) -> Parts:
    """The table of exp(-2 pi i * row * column / period)."""
    limits.check_table(rows, columns)
    steps = np.outer(np.arange(rows), np.arange(columns)) % period
    roots = np.exp(-2j * np.pi * steps / period)
    return Parts(g.constant(roots.real), g.constant(roots.imag))


def _product(g: Builder, op: str, a: Parts, b: Parts, **attrs: Any) -> Parts:
    """A complex product, from the real product `op`."""
    (real, real_imaginary), (imaginary_real, imaginary) = (
        [g.emit(op, left, right, **attrs) for right in b] for left in a
    )
    return Parts(g.sub(real, imaginary), g.add(real_imaginary, imaginary_real))


def _transform_rows(g: Builder, x: Tensor) -> Parts:
    """The frequencies up to half the length, for each row of a real matrix."""
    rows, length = x.shape
    bins = length // 2 + 1
    height = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if length <= LONGEST_DIRECT or height == 1:
        return Parts(*(matmul(g, x, table) for table in _roots(g, length, bins, length)))
    # One step of Cooley and Tukey: fold each row into a grid, and transform down, then across.
    width, kept = length // height, math.ceil(bins / height)
    grid = g.reshape(x, (rows, height, width))
    down = Parts(*(matmul(g, table, grid) for table in _roots(g, height, height, height)))
    turned = _product(g, "mul", down, _roots(g, height, width, length))
    tables = _roots(g, width, kept, width)
    across = _product(g, "matmul", turned, tables, transpose_a=False, transpose_b=False)
    ordered = (g.reshape(g.transpose(part, (0, 2, 1)), (rows, kept * height)) for part in across)
    return Parts(*(g.slice(part, -1, 0, bins) for part in ordered))


@composite("RFFT2D", gives_complex=True)
def rfft_2d(g: Builder, x: Tensor, lengths: Tensor) -> Tensor:
    """Its result may be reshaped, transposed and sliced on its way to one of the other three."""
    sizes = g.integers(lengths, "lengths")
    require(len(sizes) == 2 and min(sizes) > 0, f"its lengths {sizes} are not two positive sizes")
    require(x.rank >= 2 and x.dtype == FLOAT32, f"its input {x.shape} is not float32 matrices")
    (height, width), leading = sizes, x.shape[:-2]
    x = g.slices(x, map(range, map(min, x.shape[-2:], sizes)))
    x = g.pad(x, [(0, height - x.shape[-2]), (0, width - x.shape[-1])])
    rows = _transform_rows(g, g.reshape(x, (math.prod(leading) * height, width)))
    parts = Parts(*(g.reshape(part, (*leading, height, part.shape[-1])) for part in rows))
    if height > 1:
        tables = _roots(g, height, height, height)
        parts = _product(g, "matmul", tables, parts, transpose_a=False, transpose_b=False)
    return g.emit("complex", *parts)


@composite("COMPLEX_ABS", bounds=NONNEGATIVE, reads_complex=True)
def complex_abs(g: Builder, z: Tensor) -> Tensor:
    """At zero, as in silence, its gradient is 0."""
    power = g.add(*(g.emit("square", part) for part in parts_of(g, z)))
    is_zero = g.cast(g.emit("EQUAL", power, g.scalar(0)), FLOAT32)
    return g.keep(g.emit("sqrt", g.add(power, is_zero)), is_zero, where=False)


@composite("REAL", reads_complex=True)
def real_part(g: Builder, z: Tensor) -> Tensor:
    return parts_of(g, z).real


@composite("IMAG", reads_complex=True)
def imaginary_part(g: Builder, z: Tensor) -> Tensor:
    return parts_of(g, z).imaginary
