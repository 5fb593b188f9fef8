"""A tensor as ONNXIFI describes it to an accelerator's back end."""

from dataclasses import dataclass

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
