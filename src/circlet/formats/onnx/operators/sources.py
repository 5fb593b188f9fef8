"""Operators whose result follows from attributes and shapes alone."""

import math
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from circlet import limits
from circlet.errors import ModelError, UnsupportedError
from circlet.formats.onnx.emitter import Emitter
from circlet.formats.onnx.operators.table import translates
from circlet.formats.onnx.protos import array_of, dtype_of
from circlet.ir import FLOAT32, Tensor
from circlet.ops.registry import require

LONGEST_RANGE = 1 << 26


@translates("Constant")
def constant(
    e: Emitter,
    *,
    value: TensorProto | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Tensor:
    if value is not None:
        return e.constant(array_of(value))
    for reals in (value_float, value_floats):
        if reals is not None:
            return e.constant(reals, FLOAT32)
    for integers in (value_int, value_ints):
        if integers is not None:
            return e.constant(integers, np.int64)
    raise ModelError("it has no value")


@translates("ConstantOfShape")
def constant_of_shape(e: Emitter, shape: Tensor, *, value: TensorProto | None = None) -> Tensor:
    fill = np.zeros((), FLOAT32) if value is None else array_of(value).reshape(())
    sizes = e.integers(shape, "shape")
    if 0 in sizes:
        return e.constant(np.zeros(sizes, fill.dtype))
    return e.broadcast(e.constant(fill), sizes)


@translates("Shape")
def shape_of(e: Emitter, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return e.constant(x.shape[start:end], np.int64)


@translates("Size")
def size_of(e: Emitter, x: Tensor) -> Tensor:
    return e.constant(x.size, np.int64)


@translates("Range")
def range_(
    e: Emitter, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1
) -> Tensor:
    first, end, step = (e.known(tensor, "bounds").item() for tensor in (start, limit, delta))
    require(step, "its step is 0")
    # Real bounds are divided in their own precision, which decides the count at a tie.
    real = start.dtype.type if start.dtype.kind == "f" else float
    count = max(math.ceil(real(end - first) / real(step)), 0)
    if count > LONGEST_RANGE:
        raise UnsupportedError(f"a range of {count} numbers is too long")
    limits.check_table(count)
    return e.constant(first + step * np.arange(count), start.dtype)


@translates("EyeLike")
def eye_like(e: Emitter, x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = x.shape
    limits.check_table(rows, columns)
    return e.constant(np.eye(rows, columns, k, x.dtype if dtype is None else dtype_of(dtype)))
