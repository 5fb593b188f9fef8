"""The scales and zero points that a file gives its QuantizeLinear and DequantizeLinear nodes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto

from circlet.formats.onnx import protos
from circlet.ir import FLOAT32, INT8, UINT8, Array, Quantization, Shape, Tensor
from circlet.ir.blocks import Store
from circlet.ir.dtypes import DType, storage_of
from circlet.ir.tensor import Origin
from circlet.ops.registry import require
from circlet.support.errors import UnsupportedError

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
BYTE_TYPES = (INT8, UINT8)
DEEPEST_CONSTANT = 16


@dataclass(frozen=True)
class ScaleUsers(Origin):
    """The `origin` of a quantized activation: the nodes that hold its scale, by their outputs."""

    names: tuple[str, ...]


def scale_users(tensor: Tensor) -> tuple[str, ...]:
    return tensor.origin.names if isinstance(tensor.origin, ScaleUsers) else ()


def add_scale_users(tensor: Tensor, *names: str) -> None:
    tensor.origin = ScaleUsers((*scale_users(tensor), *names))


def is_qdq(node: NodeProto) -> bool:
    """onnxruntime has the same two nodes in a domain of its own, for old opsets."""
    is_known = node.domain in (*protos.STANDARD_DOMAINS, "com.microsoft")
    is_whole = len(node.input) in (2, 3) and len(node.output) == 1
    return is_known and is_whole and node.op_type in (QUANTIZE, DEQUANTIZE)


def same_scales(a: Quantization, b: Quantization) -> bool:
    has_same_axis = a.scale.size == 1 or a.axis == b.axis
    is_equal = np.array_equal(a.scale, b.scale) and np.array_equal(a.zero_point, b.zero_point)
    return has_same_axis and is_equal


def check_is_byte(storage: DType) -> None:
    if storage.numpy not in BYTE_TYPES:
        raise UnsupportedError(
            "of the quantized types only int8 and uint8 run, "
            f"and {storage.name} only loads and saves"
        )


def steps_of(
    reals: Array, quantization: Quantization, dtype: np.dtype[Any], store: Store | None = None
) -> Array:
    """What QuantizeLinear gives."""

    def steps(values: Array, scale: Array, zero_point: Array) -> Array:
        with np.errstate(all="ignore"):
            nearest = np.nan_to_num(np.rint(values / scale).astype(np.float64))
        return np.asarray(np.clip(nearest + zero_point, np.iinfo(dtype).min, np.iinfo(dtype).max))

    along = [-1 if axis == quantization.axis else 1 for axis in range(reals.ndim)]
    grid = quantization.scale.reshape(along), quantization.zero_point.reshape(along)
    return (store or Store([reals.size * dtype.itemsize])).computed(steps, dtype, reals, *grid)


class Scales(NamedTuple):
    """A node's parameters. The axis is as the node gives it, so it may count from the end."""

    quantization: Quantization
    dtype: np.dtype[Any] | None
    """None if only the input can tell."""

    def for_shape(self, shape: Shape) -> Quantization:
        count, axis = self.quantization.scale.size, self.quantization.axis
        if count == 1:
            return replace(self.quantization, axis=0)
        fits = -len(shape) <= axis < len(shape) and shape[axis] == count
        require(fits, f"its {count} scales do not fit axis {axis} of {shape}")
        return replace(self.quantization, axis=axis % len(shape))


class ScaleReader:
    def __init__(self, graph: GraphProto, stored: Mapping[str, Tensor]) -> None:
        self._stored = stored
        self.producers = {name: node for node in graph.node for name in node.output}

    def _constant(self, name: str, depth: int = 0) -> Array:
        """Exporters put a few nodes between a stored value and its reader."""
        if tensor := self._stored.get(name):
            if tensor.packed:
                check_is_byte(tensor.packed)
            if tensor.data is None:
                raise UnsupportedError(f"the values of {name!r} are needed, but it is offline")
            return tensor.data
        node = self.producers.get(name)
        if node and node.input and depth < DEEPEST_CONSTANT:
            if protos.is_standard(node, "Identity"):
                return self._constant(node.input[0], depth + 1)
            if protos.is_standard(node, "Cast"):
                dtype = protos.dtype_of(protos.attribute(node, "to", 0))
                return self._constant(node.input[0], depth + 1).astype(dtype)
            if protos.is_standard(node, "ConstantOfShape") and node.attribute:
                return protos.array_of(node.attribute[0].t)
        raise UnsupportedError("its scale and zero point must be stored in the file")

    def output_type(self, node: NodeProto) -> DType:
        """Known even for a node that cannot run."""
        position = 1 if node.op_type == DEQUANTIZE else 2
        if code := protos.attribute(node, "output_dtype", 0):
            return protos.storage_type(code)
        if tensor := self._stored.get([*node.input, ""][position]):
            return tensor.storage
        return storage_of(FLOAT32 if node.op_type == DEQUANTIZE else UINT8)

    def read(self, node: NodeProto) -> Scales:
        scale, zero_name = self._constant(node.input[1]), [*node.input, ""][2]
        zero_point = self._constant(zero_name) if zero_name else np.zeros(1, np.int64)
        if protos.attribute(node, "block_size", 0):
            raise UnsupportedError("scales for blocks only load and save")
        precision = protos.attribute(node, "precision", 0)
        gives_other = node.op_type == DEQUANTIZE and self.output_type(node).name != "float32"
        if scale.dtype != FLOAT32 or precision not in (0, TensorProto.FLOAT) or gives_other:
            raise UnsupportedError("it does not compute in float32")
        require(scale.size and scale.ndim <= 1, f"its scale has the shape {scale.shape}")
        require(zero_point.size in (1, scale.size), "its scales and zero points differ in number")
        require(zero_point.dtype.kind in "iu", f"its zero point is {zero_point.dtype}")
        if not (np.isfinite(scale) & (scale > 0)).all():
            raise UnsupportedError("its scale is not a positive number")
        dtype = zero_point.dtype if zero_name else None
        if node.op_type == QUANTIZE:
            storage = self.output_type(node) if dtype is None else storage_of(dtype)
            check_is_byte(storage)
            dtype = storage.numpy
        zero_points = np.resize(zero_point, scale.size).astype(np.int64)
        axis = protos.attribute(node, "axis", 1)
        return Scales(Quantization(scale.ravel(), zero_points, axis, rounds_as_onnx=True), dtype)
