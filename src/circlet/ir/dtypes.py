"""The storage types, one record each.

At run time most values are one 32-bit word: a float32, an int32, or for a bool the float 0 or 1.
Only quantized bytes and 16-bit float weights stay narrower.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from circlet.support.errors import UnsupportedError

Array = NDArray[Any]

FLOAT32 = np.dtype(np.float32)
FLOAT16 = np.dtype(np.float16)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
INT16 = np.dtype(np.int16)
INT8 = np.dtype(np.int8)
UINT8 = np.dtype(np.uint8)
BOOL = np.dtype(bool)

WORD_BYTES = 4
EXACT_IN_FLOAT = (-(2**24) + 1, 2**24 - 1)

Kind = Literal["float", "int", "uint", "bool", "complex", "opaque"]
Holding = Literal["word", "steps", "reals", "narrow"]


@dataclass(frozen=True, eq=False)
class Blocks:
    """How one matrix's codes lie, and what they stand for. `block_weights` makes and checks it."""

    shape: tuple[int, int]
    stride: int
    """From one row to the next, in codes. Rows may be padded."""
    size: tuple[int, int]
    """The rows and the columns that share a scale."""
    table: Array | None
    """[1 or 2, blocks down, blocks across]: the scales, and any zero points. None if the scales lie
    among the codes. All zero points are for codes that count up from 0."""
    zero_point: int
    """Where the table has none."""


@dataclass(frozen=True)
class DType:
    name: str
    bits: int
    """Of one value; or of one block, with its scale."""
    kind: Kind
    numpy: np.dtype[Any] | None = None
    """Without one, a tensor's data is raw bytes."""
    held: Holding | None = None
    """How kernels get it: as a "word"; as the "steps" of a quantized tensor, which they read and
    write; as the float32 "reals" that wider steps stand for;
    as a "narrow" weight, which they only read; or not at all."""
    block: int = 1
    """How many values share a scale that is stored among them."""
    circle: int | None = None
    """Its code in Circle and TFLite. Those below zero are Circle's own."""
    onnx: int | None = None
    onnxifi: int | None = None
    safetensors: str | None = None
    blocks: Blocks | None = None
    """Of a weight that is quantized in blocks, whose type is therefore its own."""

    @property
    def is_word(self) -> bool:
        return self.held == "word"

    @property
    def is_narrow(self) -> bool:
        """Whether it keeps its own width at run time."""
        return self.held in ("steps", "narrow")

    @property
    def run_time_type(self) -> np.dtype[Any]:
        if self.is_narrow:
            return self.numpy or UINT8
        return INT32 if self.kind in ("int", "uint") and self.held != "reals" else FLOAT32

    def stored_bytes(self, count: int) -> int:
        if self.blocks:
            count = count // self.blocks.shape[1] * self.blocks.stride
        blocks = -(-count // self.block)
        return -(-blocks * self.bits // 8)

    def run_time_bytes(self, count: int) -> int:
        return self.stored_bytes(count) if self.is_narrow else WORD_BYTES * count


def _plain(name: str, kind: Kind, held: Holding | None = None, **codes: Any) -> DType:
    dtype = np.dtype(name)
    return DType(name, 8 * dtype.itemsize, kind, dtype, held, **codes)


DTYPES = (
    _plain("float32", "float", "word", circle=0, onnx=1, onnxifi=1, safetensors="F32"),
    _plain("float16", "float", "narrow", circle=1, onnx=10, onnxifi=10, safetensors="F16"),
    _plain("float64", "float", circle=10, onnx=11, onnxifi=11, safetensors="F64"),
    _plain("bool", "bool", "word", circle=6, onnx=9, safetensors="BOOL"),
    _plain("int8", "int", "word", circle=9, onnx=3, onnxifi=3, safetensors="I8"),
    _plain("int16", "int", "word", circle=7, onnx=5, onnxifi=5, safetensors="I16"),
    _plain("int32", "int", "word", circle=2, onnx=6, onnxifi=6, safetensors="I32"),
    _plain("int64", "int", "word", circle=4, onnx=7, onnxifi=7, safetensors="I64"),
    _plain("uint8", "uint", "word", circle=3, onnx=2, onnxifi=2, safetensors="U8"),
    _plain("uint16", "uint", "word", circle=16, onnx=4, onnxifi=4, safetensors="U16"),
    _plain("uint32", "uint", "word", circle=15, onnx=12, onnxifi=12, safetensors="U32"),
    _plain("uint64", "uint", "word", circle=12, onnx=13, onnxifi=13, safetensors="U64"),
    _plain("complex64", "complex", circle=8, onnx=14, onnxifi=14),
    _plain("complex128", "complex", circle=11, onnx=15, onnxifi=15),
    DType(
        "bfloat16", 16, "float", held="narrow", circle=18, onnx=16, onnxifi=16, safetensors="BF16"
    ),
    DType("int4", 4, "int", circle=17, onnx=22),
    DType("uint4", 4, "uint", circle=-1, onnx=21),
    DType("ggml_q4_0", 16 + 32 * 4, "int", block=32, circle=-2),
    DType("ggml_q4_1", 32 + 32 * 4, "uint", block=32, circle=-3),
    DType("ggml_q8_0", 16 + 32 * 8, "int", block=32, circle=-4),
)

_BY_NAME = {each.name: each for each in DTYPES}
_BY_NUMPY = {each.numpy: each for each in DTYPES if each.numpy is not None}
_HELD_WITH_SCALES: dict[np.dtype[Any], Holding] = {INT8: "steps", UINT8: "steps", INT16: "reals"}
_WITH_SCALES = {
    numpy: replace(each, held=_HELD_WITH_SCALES.get(numpy))
    for numpy, each in _BY_NUMPY.items()
    if each.kind in ("int", "uint")
}


def dtype_named(name: str) -> DType:
    """Messages spell it as its format does. An unknown type only loads and saves."""
    return replace(_BY_NAME.get(name.lower(), DType(name, 8, "opaque")), name=name)


def storage_of(dtype: np.dtype[Any], is_quantized: bool = False) -> DType:
    if is_quantized and dtype in _WITH_SCALES:
        return _WITH_SCALES[dtype]
    return _BY_NUMPY.get(dtype) or dtype_named(dtype.name)


def numpy_types(format_name: Literal["circle", "onnx", "safetensors"]) -> dict[Any, np.dtype[Any]]:
    """By a format's codes, those of its types that NumPy has."""
    codes = {numpy: getattr(each, format_name) for numpy, each in _BY_NUMPY.items()}
    return {code: numpy for numpy, code in codes.items() if code is not None}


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
    if words.dtype == UINT8:
        return words.view(dtype)
    return (words.view(INT32) if dtype.kind in "iu" else words).astype(dtype, copy=False)
