"""Between the type that a file stores a weight in, and float32."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from circlet.ir.block_weights import real_rows
from circlet.ir.blocks import Index, block_indices, holds_everywhere, release
from circlet.ir.dtypes import FLOAT32, Array
from circlet.ir.tensor import Quantization, Tensor, constant
from circlet.support.errors import ModelError

HOW_TO_BIND = "give the weights with `circlet bind`, circlet.bind or circlet.load(path, weights)"


def holds_reals(tensor: Tensor) -> bool:
    """Whether the values stand for real numbers, as opposed to shapes, indices or flags."""
    if tensor.packed:
        return tensor.blocks is not None
    return tensor.dtype.kind == "f" or bool(tensor.quantization)


def along_axis(values: Array, axis: int, rank: int) -> Array:
    if values.size == 1:
        return values.reshape(())
    return values.reshape([-1 if i == axis else 1 for i in range(rank)])


def widen(stored: Array, quantization: Quantization | None) -> Array:
    # A file's values and scales may be anything. Whoever needs finite ones checks them.
    with np.errstate(over="ignore", invalid="ignore"):
        if quantization is None or stored.dtype.kind == "f":
            return stored.astype(FLOAT32, copy=False)
        scale = along_axis(quantization.scale, quantization.axis, stored.ndim)
        zero_point = along_axis(quantization.zero_point, quantization.axis, stored.ndim)
        return np.asarray((stored.astype(np.int64) - zero_point).astype(FLOAT32) * scale, FLOAT32)


def offline_error(tensor: Tensor) -> ModelError:
    return ModelError(f"the values of {tensor.name!r} are needed, but it is offline; {HOW_TO_BIND}")


def stored_values(tensor: Tensor) -> Array:
    """A constant's values as its file stores them."""
    if tensor.is_offline:
        raise offline_error(tensor)
    assert tensor.data is not None, f"{tensor} has no value"
    return tensor.data


def bytes_of(array: Array) -> Array:
    """A flat view, if the array is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def same_bytes(a: Array, b: Array) -> bool:
    """In pieces, since either may be larger than memory."""
    if a is b:
        return True
    first, second = bytes_of(a), bytes_of(b)
    return first.size == second.size and holds_everywhere(np.equal, first, second)


def real_values(tensor: Tensor) -> Array:
    """A constant's current values in float32."""
    if tensor.master is not None:
        return tensor.master
    if tensor.blocks:
        return real_rows(tensor, stored_values(tensor))
    return widen(stored_values(tensor), tensor.quantization)


def real_part(tensor: Tensor, index: Index) -> Array:
    """A copy of `real_values(tensor)[index]`, for which no more than that is read."""
    if tensor.blocks:
        return real_rows(tensor, stored_values(tensor), index[0])[:, index[1]]
    part = (stored_values(tensor) if tensor.master is None else tensor.master)[index]
    scales = tensor.quantization
    if scales and scales.scale.size > 1:
        channels = index[scales.axis]
        scales = Quantization(scales.scale[channels], scales.zero_point[channels], scales.axis)
    values = np.array(widen(part, scales))
    release(part)
    return values


def real_pieces(tensor: Tensor) -> Iterator[Array]:
    """`real_values` in blocks, so that a large narrow tensor is never widened whole."""
    return (real_part(tensor, index) for index in block_indices(tensor.shape))


def with_values(tensor: Tensor, values: Array) -> Tensor:
    """The same constant with other float32 values, not yet rounded to its storage type."""
    if tensor.blocks:
        raise ModelError(f"{tensor.name!r} is quantized in blocks; only LoRA can change its layer")
    if tensor.dtype == FLOAT32:
        return replace(tensor, data=values, is_offline=False)
    # Rounding needs old bytes to compare with. Nothing else reads them, since the master counts.
    data = np.zeros(tensor.shape, tensor.dtype) if tensor.is_offline else tensor.data
    return replace(tensor, data=data, master=values, is_offline=False)


def has_moved(tensor: Tensor) -> bool:
    """Whether its master differs from what it stores."""
    if tensor.master is None:
        return False
    stored = replace(tensor, master=None)
    return not all(
        np.array_equal(real_part(tensor, index), real_part(stored, index))
        for index in block_indices(tensor.shape)
    )


def stand_in(tensor: Tensor) -> Tensor:
    """What primitives read in the tensor's place."""
    if tensor.is_state:
        zeros = np.broadcast_to(np.float32(0), tensor.shape)
        return Tensor(tensor.name, tensor.shape, data=zeros)
    return tensor if tensor.master is None else constant(tensor.master, name=tensor.name)
