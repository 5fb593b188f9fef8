"""At run time a value is one 32-bit word: a float32, an int32, or for a bool the float 0 or 1.

Only quantized values and float16 weights stay narrower.
"""

from typing import Any

import numpy as np

from circlet.ir import FLOAT32, INT32, Array, Tensor
from circlet.support.errors import UnsupportedError

WORD_BYTES = 4
BOOL = np.dtype(bool)
EXACT_IN_FLOAT = (-(2**24) + 1, 2**24 - 1)


def is_integer(tensor: Tensor) -> bool:
    return tensor.dtype.kind in "iu"


def can_run(tensor: Tensor) -> bool:
    """Whether kernels can compute a tensor of this type."""
    return tensor.dtype in (FLOAT32, BOOL) or (is_integer(tensor) and not tensor.quantization)


def is_byte(tensor: Tensor) -> bool:
    """Whether it holds reals, quantized to int8 or uint8."""
    return tensor.quantization is not None and tensor.dtype.itemsize == 1 and not tensor.encoding


def is_narrow(tensor: Tensor) -> bool:
    """Whether it keeps its own narrow type at run time, as quantized and float16 values do."""
    return tensor.dtype == np.float16 or is_byte(tensor)


def element_bytes(tensor: Tensor) -> int:
    return tensor.dtype.itemsize if is_narrow(tensor) else WORD_BYTES


def word_bytes(tensor: Tensor) -> int:
    """What it takes at run time, in whole words."""
    size = element_bytes(tensor) * tensor.size
    return size + -size % WORD_BYTES


def integer_bounds(dtype: np.dtype[Any]) -> tuple[int, int]:
    """The values of an integer type that a word holds."""
    word = np.iinfo(INT32)
    own = np.iinfo(dtype) if dtype.kind in "iu" else word
    return max(int(own.min), word.min), min(int(own.max), word.max)


def to_words(array: Array, name: str) -> Array:
    if array.dtype.kind not in "iu":
        return array.astype(FLOAT32, copy=False)
    lowest, highest = integer_bounds(INT32)
    if array.size and not lowest <= array.min() <= array.max() <= highest:
        raise UnsupportedError(f"the constant {name!r} holds integers beyond 32 bits")
    return array.astype(INT32, copy=False)


def from_words(words: Array, dtype: np.dtype[Any]) -> Array:
    """`words` is typed as float32, whatever it holds; or as uint8, for quantized values."""
    if words.dtype == np.uint8:
        return words.view(dtype)
    return (words.view(INT32) if dtype.kind in "iu" else words).astype(dtype, copy=False)
