"""Checking the caller's arrays and bringing them into the form that the runner reads."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from circlet.ir import BOOL, FLOAT32, Array, Shape, Tensor, has_grid, is_wide
from circlet.ir.dtypes import integer_bounds
from circlet.ir.storage import widen
from circlet.support.errors import DataError, RowError

ELEMENTS_PER_SCAN = 1 << 20
ONE_LENGTH = "samples need one length, so pad the inputs, and give padded labels -100"


def one_each(values: Any, tensors: Sequence[Tensor], kind: str) -> list[Any]:
    """One value per tensor, from a list of them, a dict by name, or a lone array."""
    if len(tensors) == 1 and isinstance(values, np.ndarray):  # the usual case, in every step
        return [values]
    names = [tensor.name for tensor in tensors]
    if isinstance(values, Mapping):
        if set(values) != set(names):
            raise DataError(f"the model's {kind}s are named {names}, but got {list(values)}")
        return [values[name] for name in names]
    is_list = isinstance(values, list | tuple)
    if len(tensors) == 1:
        wraps_array = is_list and len(values) == 1 and getattr(values[0], "ndim", 0) > 0
        return list(values) if wraps_array else [values]
    if not is_list or len(values) != len(tensors):
        raise DataError(
            f"the model has {len(tensors)} {kind}s ({', '.join(map(repr, names))}), so it takes a "
            f"list of {len(tensors)} arrays, but got {len(values) if is_list else 1}"
        )
    return list(values)


def is_ragged(value: Any) -> bool:
    """Whether it is a list, or an array of objects, of sequences that differ in length."""
    is_objects = isinstance(value, np.ndarray) and value.dtype.hasobject and value.ndim > 0
    if not (is_objects or isinstance(value, list | tuple)):
        return False
    rows = (row for row in value if isinstance(row, list | tuple) or getattr(row, "ndim", 0) > 0)
    return len(set(map(len, rows))) > 1


def as_numbers(value: Any, what: str) -> Array:
    """A mapped file stays one, so that it can be streamed."""
    try:
        array = value if isinstance(value, np.memmap) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        is_pair = isinstance(value, tuple) and len(value) == 2
        cause = ONE_LENGTH if is_ragged(value) else error
        cause = "give x and y as two arguments" if is_pair else cause
        raise DataError(f"{what} is not an array of numbers: {cause}") from None
    if array.dtype.kind not in "fiub":
        if is_ragged(array):
            raise DataError(f"{what} is not an array of numbers: {ONE_LENGTH}")
        found = "None" if value is None else f"values of type {array.dtype}"
        raise DataError(f"{what} must hold real numbers, not {found}")
    return array


def as_float32(array: Array) -> Array:
    if array.dtype == FLOAT32 and array.flags.c_contiguous and array.flags.aligned:
        return array
    with np.errstate(over="ignore"):  # the infinity that results is reported with its row
        return np.array(array, FLOAT32, order="C")


def as_type_of(array: Array, tensor: Tensor, what: str) -> Array:
    """Contiguous data for an input: int64 for integers, bytes as they are, and else float32."""
    if has_grid(tensor) and array.dtype.kind != "f":
        if array.dtype != tensor.dtype:
            raise DataError(
                f"{what} is {array.dtype}, but takes real values as floats, or {tensor.dtype} "
                "values that are quantized already; say which by converting it with astype"
            )
        return np.ascontiguousarray(widen(array, tensor.quantization) if is_wide(tensor) else array)
    if tensor.dtype == FLOAT32 or has_grid(tensor):
        return as_float32(array)
    lowest, highest = (0, 1) if tensor.dtype == BOOL else integer_bounds(tensor.dtype)
    is_right = (array >= lowest) & (array <= highest)
    if array.dtype.kind == "f":
        is_right &= array == np.rint(array)
    if not is_right.all():
        index = np.unravel_index(is_right.argmin(), array.shape)
        rule = f"takes whole numbers from {lowest} to {highest}"
        raise wrong_value(what, array[index], int(index[0]), rule)
    return np.require(array, FLOAT32 if tensor.dtype == BOOL else np.int64, ["C", "A"])


def check_finite(array: Array, what: str) -> None:
    flat = array.reshape(-1)
    for start in range(0, flat.size, ELEMENTS_PER_SCAN):
        is_finite = np.isfinite(flat[start : start + ELEMENTS_PER_SCAN])
        if not is_finite.all():
            position = start + int(is_finite.argmin())
            index = tuple(int(i) for i in np.unravel_index(position, array.shape))
            found = "NaN" if np.isnan(flat[position]) else "infinity (or exceeds float32)"
            raise _not_finite(f"{what} holds {found}", index)


def _not_finite(problem: str, index: tuple[int, ...]) -> DataError:
    advice = "; remove or replace it"
    if not index:
        return DataError(problem + advice)
    return RowError.at(
        index[0], lambda row: f"{problem} in row {row}, at index {(row, *index[1:])}{advice}"
    )


def wrong_value(what: str, value: object, row: int, rule: str) -> RowError:
    return RowError.at(row, lambda row: f"{what} holds {value} in row {row}, but {rule}")


def without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def describe_batch(sample_shape: Sequence[object]) -> str:
    return f"({', '.join(map(str, ['N', *sample_shape]))}{'' if sample_shape else ','})"


def mismatch_hint(given: Shape, sample: Shape) -> str:
    """Names the usual ways in which a batch has the wrong shape."""
    if len(sample) == 3 and given[1:] == (sample[2], *sample[:2]):
        return "; it looks like NCHW, but the model takes NHWC: use x.transpose(0, 2, 3, 1)"
    if len(sample) == 3 and given[1:] == (*sample[1:], sample[0]):
        return "; it looks like NHWC, but the model takes NCHW: use x.transpose(0, 3, 1, 2)"
    if without_ones(given) == without_ones(sample):
        return "; for a single sample, add a first axis: x[None]"
    return ""
