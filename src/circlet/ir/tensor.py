"""Tensors. They are compared by identity, and treated as constant once they are in a graph."""

import math
from dataclasses import dataclass, fields, replace
from operator import attrgetter
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from circlet.ir.dtypes import FLOAT32, WORD_BYTES, Array, Blocks, DType, storage_of
from circlet.support.errors import UnsupportedError

Shape = tuple[int, ...]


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
    blank_reach: int | None = None
    """Of all-zero weights, the largest code that they may come to use, if not their type's."""


class Origin:
    """What a file format needs to write a tensor or a node back. Each format has its own kinds."""


@dataclass(frozen=True, eq=False)
class Imported(Origin):
    """Marks a constant of a translated graph, and outlives training."""

    values: Array | None
    """As they were imported; None if the tensor has been offline."""
    stored: bool
    """Whether the file holds the tensor under its name. If not, the importer made it."""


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
    packed: DType | None = None
    """The storage type, if NumPy has none for it. `data` is then raw bytes."""
    is_state: bool = False
    """A recurrent operator's state. It starts at zero for each sample."""
    role: Literal["weight", "bias", "fixed", "neutral", "cache"] | None = None
    """What a constant is, where its importer knows better than a search of the graph. The ones and
    zeros of a normalization without weights are "neutral". An output that holds a decoder's keys or
    values is "cache"."""
    origin: Origin | None = None
    axis_order: tuple[int, ...] | None = None
    """For a weight in training that is held transposed: the file's axis that each axis is."""
    is_offline: bool = False
    """A constant whose values are elsewhere; `data` is None until they are bound."""

    @property
    def is_constant(self) -> bool:
        return self.data is not None or self.is_offline

    @property
    def storage(self) -> DType:
        return self.packed or storage_of(self.dtype, self.quantization is not None)

    @property
    def blocks(self) -> Blocks | None:
        """Set for a weight that is quantized in blocks. It is a matrix, and never trains."""
        return self.packed.blocks if self.packed else None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        if self.packed and self.packed.is_narrow:
            return self.packed.stored_bytes(self.size)
        return self.size * self.dtype.itemsize

    def descriptor(self) -> TensorDescriptor:
        type_name, code = self.storage.name.lower(), self.storage.onnxifi
        if code is None:
            raise UnsupportedError(f"{self.name!r} is {type_name}, for which ONNXIFI has no code")
        plain = TensorDescriptor(self.name, code, self.shape, self.is_offline)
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
        return f"Tensor({self.name!r}, {self.shape}, {self.storage.name})"


_ALL_FIELDS = attrgetter(*(field.name for field in fields(Tensor)))


def renewed(tensor: Tensor) -> Tensor:
    """An equal tensor of its own. A loop's are renewed so often that `replace` is too slow."""
    return Tensor(*_ALL_FIELDS(tensor))


def constant(values: ArrayLike, dtype: DTypeLike | None = None, name: str = "") -> Tensor:
    data = np.asarray(values, dtype, order="C")
    return Tensor(name, data.shape, data.dtype, data)


def is_integer(tensor: Tensor) -> bool:
    return tensor.dtype.kind in "iu"


def is_byte(tensor: Tensor) -> bool:
    """Whether it holds reals, quantized to int8 or uint8."""
    return tensor.storage.held == "steps"


def is_wide(tensor: Tensor) -> bool:
    """Whether it holds reals, quantized to int16. Kernels get them as float32."""
    return tensor.storage.held == "reals"


def has_grid(tensor: Tensor) -> bool:
    """Whether it is quantized to a type that activations may have."""
    return tensor.quantization is not None and (is_byte(tensor) or is_wide(tensor))


def same_grid(a: Tensor, b: Tensor) -> bool:
    """Whether both have the same scales and zero points, or neither has any."""
    ours, theirs = a.quantization, b.quantization
    if ours is None or theirs is None or ours is theirs:
        return ours is theirs
    same_scale = np.array_equal(ours.scale, theirs.scale)
    return same_scale and np.array_equal(ours.zero_point, theirs.zero_point)


def is_packed_weight(tensor: Tensor) -> bool:
    """Whether it is a whole constant of a type that NumPy lacks and kernels widen: bfloat16, or
    codes in blocks."""
    if tensor.packed is None or tensor.data is None or not tensor.packed.is_narrow:
        return False
    return tensor.data.nbytes == tensor.packed.stored_bytes(tensor.size)


def run_time_bytes(tensor: Tensor) -> int:
    """Rounded up to whole words."""
    size = tensor.storage.run_time_bytes(tensor.size)
    return size + -size % WORD_BYTES


def is_stored(tensor: Tensor) -> bool:
    return isinstance(tensor.origin, Imported) and tensor.origin.stored


def is_made_by_importer(tensor: Tensor) -> bool:
    return isinstance(tensor.origin, Imported) and not tensor.origin.stored
