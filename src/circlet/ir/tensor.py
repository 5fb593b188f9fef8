"""Tensors. They are compared by identity, and treated as constant once they are in a graph."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from circlet.support.errors import UnsupportedError

TYPE_CODES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "uint16": 4,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    "float16": 10,
    "float64": 11,
    "uint32": 12,
    "uint64": 13,
    "complex64": 14,
    "complex128": 15,
    "bfloat16": 16,
}

Array = NDArray[Any]
Shape = tuple[int, ...]

FLOAT32 = np.dtype(np.float32)
INT32 = np.dtype(np.int32)


@dataclass(frozen=True)
class TensorDescriptor:
    """The fields of `onnxTensorDescriptorV1` that do not depend on where the data lies."""

    name: str
    data_type: int
    shape: tuple[int, ...]
    is_offline: bool
    quantization_axis: int = 0
    quantization_params: int = 0
    """The number of scales: 0 without quantization, 1 for the whole tensor, else one per index."""
    scales: tuple[float, ...] = ()
    biases: tuple[int, ...] = ()
    """The zero points."""


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = scale * (stored - zero_point), with one pair per tensor or per index of `axis`."""

    scale: Array
    zero_point: Array
    axis: int = 0
    rounds_as_onnx: bool = False
    """Values get onto these steps as in onnxruntime: scaled in float32, with ties to even."""


@dataclass(eq=False, slots=True, repr=False)
class Tensor:
    name: str
    shape: Shape
    dtype: np.dtype[Any] = FLOAT32
    data: Array | None = None
    """A constant's values, as its file stores them."""
    master: Array | None = None
    """Float values that supersede `data`, until saving rounds them to `dtype`."""
    quantization: Quantization | None = None
    unknown_axes: tuple[int, ...] = ()
    """Axes whose size the data decides; `shape` holds a placeholder there."""
    encoding: str | None = None
    """Names a storage form that Circlet carries but cannot read; `data` is then raw bytes."""
    is_state: bool = False
    """A recurrent operator's state. It starts at zero for each sample."""
    role: Literal["weight", "bias", "fixed", "neutral"] | None = None
    """What a constant is, where its importer knows better than a search of the graph. The ones and
    zeros of a normalization without weights are "neutral"."""
    origin: Any = None
    """What the file format needs to write the tensor back."""
    is_offline: bool = False
    """A constant whose values are elsewhere; `data` is None until they are bound."""

    @property
    def is_constant(self) -> bool:
        return self.data is not None or self.is_offline

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def descriptor(self) -> TensorDescriptor:
        type_name = (self.encoding or self.dtype.name).lower()
        if type_name not in TYPE_CODES:
            raise UnsupportedError(f"{self.name!r} is {type_name}, for which ONNXIFI has no code")
        plain = TensorDescriptor(self.name, TYPE_CODES[type_name], self.shape, self.is_offline)
        if self.quantization is None:
            return plain
        scales = tuple(self.quantization.scale.tolist())
        return replace(
            plain,
            quantization_axis=self.quantization.axis if len(scales) > 1 else 0,
            quantization_params=len(scales),
            scales=scales,
            biases=tuple(self.quantization.zero_point.tolist()),
        )

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.shape}, {self.encoding or self.dtype})"


def constant(values: ArrayLike, dtype: DTypeLike | None = None, name: str = "") -> Tensor:
    data = np.asarray(values, dtype, order="C")
    return Tensor(name, data.shape, data.dtype, data)


@dataclass(frozen=True, eq=False)
class Origin:
    """Marks a constant of an imported graph, and outlives training."""

    values: Array | None
    """As they were imported; None if the tensor has been offline."""
    stored: bool
    """Whether the file holds the tensor under its name. If not, the importer made it."""


def is_stored(tensor: Tensor) -> bool:
    return isinstance(tensor.origin, Origin) and tensor.origin.stored


def is_made_by_importer(tensor: Tensor) -> bool:
    return isinstance(tensor.origin, Origin) and not tensor.origin.stored
