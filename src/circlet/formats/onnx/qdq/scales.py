"""The scales of a file's QuantizeLinear and DequantizeLinear nodes, and the constants they read.

A constant that they read is one quantized tensor under its own name, and they do nothing more. That
also holds for a float weight that passes through QuantizeLinear, and for its layer's float bias.
"""

import contextlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from circlet.formats.onnx import protos
from circlet.formats.onnx.messages import GraphProto, NodeProto, TensorProto
from circlet.ir import FLOAT32, INT8, INT32, UINT8, Array, Quantization, Shape, Tensor
from circlet.ir.blocks import Store, extremes
from circlet.ir.dtypes import DType, storage_of
from circlet.ir.tensor import Imported, Origin
from circlet.ops.registry import require
from circlet.quant.rounding import LARGEST_BIAS, SMALLEST_REACH, product_scale
from circlet.support.errors import ModelError, UnsupportedError

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
BYTE_TYPES = (INT8, UINT8)
DEEPEST_CONSTANT = 16

RESHAPING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
KEEPING_STEPS = (*RESHAPING, "Identity", "Transpose", "MaxPool", "Slice", "Split")
"""They may stand between a QuantizeLinear and its DequantizeLinear."""
COPYING_STEPS = (
    *("Concat", "Tile", "Expand", "DepthToSpace", "SpaceToDepth"),
    *("Gather", "GatherND", "GatherElements"),
)
"""So may these. Nothing would fuse their float forms, so they are translated on bytes."""
SCALE_TOLERANCE = 1e-5
"""Quantizers round the product of two scales in different ways."""

State = Literal["unrounded", "steps", "reals"]
Axes = tuple[int, ...] | None
"""For each axis of a rearranged constant, the stored axis that it is. None after a reshape."""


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


@dataclass
class QuantizedWeights:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    owners: dict[str, str] = field(default_factory=dict)
    """By the output of a quantizing or dequantizing node, the constant whose scale it holds."""


@dataclass
class _Found:
    dtype: np.dtype[Any] | None
    quantization: Quantization | None = None
    users: list[str] = field(default_factory=list)


class _Search:
    def __init__(self, graph: GraphProto, stored: Mapping[str, Tensor]) -> None:
        self._stored, self._scales = stored, ScaleReader(graph, stored)
        self._outputs = {value.name for value in graph.output}
        self._readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in protos.names_read(node):
                self._readers[name].append(node)
        self._store = Store(tensor.size for tensor in stored.values() if tensor.dtype == FLOAT32)
        self.result = QuantizedWeights()

    def _joins(self, node: NodeProto, tensor: Tensor, axes: Axes, found: _Found) -> bool:
        """Whether the node has the same scales as those before it."""
        try:
            scales = self._scales.read(node)
            if axes is None and scales.quantization.scale.size > 1:
                return False
            own = scales.for_shape(tuple(tensor.shape[axis] for axis in axes or ()))
        except ModelError:
            return False  # the translation of the node says why
        if axes and own.scale.size > 1:
            own = replace(own, axis=axes[own.axis])
        if found.dtype is not None and scales.dtype is not None and found.dtype != scales.dtype:
            return False
        if found.quantization and not same_scales(found.quantization, own):
            return False
        found.quantization = own
        found.dtype = scales.dtype if found.dtype is None else found.dtype
        found.users.append(node.output[0])
        return True

    def _follow(self, tensor: Tensor) -> _Found | None:
        """None unless all that computes with the constant sees it dequantized."""
        is_float = tensor.dtype == FLOAT32
        found, seen = _Found(None if is_float else tensor.dtype), set()
        pending: list[tuple[str, State, Axes]] = [
            (tensor.name, "unrounded" if is_float else "steps", tuple(range(tensor.rank)))
        ]
        while pending:
            name, state, axes = pending.pop()
            if name in seen or (name in self._outputs and state != "reals"):
                return None
            seen.add(name)
            for node in self._readers[name]:
                is_data = node.input[:1] == [name] and len(node.output) == 1
                expected = DEQUANTIZE if state == "steps" else QUANTIZE
                is_next = is_data and is_qdq(node) and node.op_type == expected
                if is_next and self._joins(node, tensor, axes, found):
                    pending.append((node.output[0], "reals" if state == "steps" else "steps", axes))
                elif is_data and protos.is_standard(node, "Identity", "Transpose", *RESHAPING):
                    pending.append((node.output[0], state, _axes_after(node, axes)))
                elif is_data and state == "steps" and protos.is_standard(node, "Gather"):
                    pending.append((node.output[0], state, None))
                elif state != "reals":
                    return None
        return found

    def _keep(self, tensor: Tensor, quantization: Quantization, dtype: np.dtype[Any]) -> None:
        if tensor.dtype != dtype and tensor.data is not None:
            steps = steps_of(tensor.data, quantization, dtype, self._store)
            tensor = replace(tensor, data=steps, origin=Imported(steps, stored=True))
        self.result.tensors[tensor.name] = replace(tensor, dtype=dtype, quantization=quantization)

    def visit_constant(self, tensor: Tensor) -> None:
        if tensor.packed or tensor.dtype not in (FLOAT32, INT32, *BYTE_TYPES):
            return
        found = self._follow(tensor)
        if found and found.quantization and found.dtype is not None:
            self._keep(tensor, found.quantization, found.dtype)
            self.result.owners |= dict.fromkeys(found.users, tensor.name)

    def _ends_quantized(self, layer: NodeProto) -> bool:
        readers = self._readers[layer.output[0]]
        if len(readers) == 1 and protos.is_standard(readers[0], "Relu", "Clip"):
            readers = self._readers[readers[0].output[0]]
        return bool(readers) and all(map(is_qdq, readers))

    def visit_layer(self, layer: NodeProto) -> None:
        """Integer kernels need an int32 bias, and onnxruntime rounds a float one likewise."""
        bias = self._stored.get(layer.input[2])
        if bias is None or bias.dtype != FLOAT32 or self._readers[bias.name] != [layer]:
            return
        sources = [self._scales.producers.get(name) for name in layer.input[:2]]
        nodes = [node for node in sources if node and is_qdq(node)]
        if len(nodes) < 2 or bias.rank != 1 or not self._ends_quantized(layer):
            return
        x, weights = (self._scales.read(node).quantization for node in nodes)
        if x.scale.size > 1 or weights.scale.size not in (1, bias.size):
            return
        quantization = product_scale(x, weights)
        if bias.data is None or (np.abs(bias.data) / LARGEST_BIAS < quantization.scale).all():
            self._keep(bias, quantization, INT32)


def _axes_after(node: NodeProto, axes: Axes) -> Axes:
    if axes is None or node.op_type in RESHAPING:
        return None
    if node.op_type == "Identity":
        return axes
    order = protos.attribute(node, "perm", range(len(axes))[::-1])
    return tuple(axes[axis] for axis in order) if sorted(order) == [*range(len(axes))] else None


def _with_reach_for_blanks(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A new head is all zeros, so only the other weights show whether the file keeps to 7 bits.

    Without VNNI, onnxruntime's products saturate with 8. So 7 it is, too, where there are none."""
    reaches = {}
    for name, tensor in tensors.items():
        is_symmetric = tensor.quantization and not tensor.quantization.zero_point.any()
        if tensor.dtype == INT8 and is_symmetric and tensor.rank > 1 and tensor.data is not None:
            ends = extremes(tensor.data) if tensor.size else ()
            reaches[name] = max((abs(int(end.item())) for end in ends), default=0)
    used = set(reaches.values()) - {0}
    if used and min(used) > SMALLEST_REACH + 1:
        return dict(tensors)
    marked = dict(tensors)
    for name, reach in reaches.items():
        if not reach and (old := tensors[name].quantization):
            marked[name] = replace(
                tensors[name], quantization=replace(old, blank_reach=SMALLEST_REACH)
            )
    return marked


def find_quantized_weights(graph: GraphProto, stored: Mapping[str, Tensor]) -> QuantizedWeights:
    if not any(map(is_qdq, graph.node)):
        return QuantizedWeights()
    search = _Search(graph, stored)
    for tensor in stored.values():
        search.visit_constant(tensor)
    for node in graph.node:
        if protos.is_standard(node, "Conv", "Gemm") and len(node.input) == 3:
            with contextlib.suppress(ModelError):  # the translation of the node says why
                search.visit_layer(node)
    return replace(search.result, tensors=_with_reach_for_blanks(search.result.tensors))
