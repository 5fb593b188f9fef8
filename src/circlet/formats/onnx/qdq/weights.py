"""Giving the file's constants the scales of the nodes that read them.

Such a constant is one quantized tensor under its own name, and those nodes do nothing more. That
also holds for a float weight that passes through QuantizeLinear, and for its layer's float bias.
"""

import contextlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from onnx import GraphProto, NodeProto

from circlet.formats.onnx import protos
from circlet.formats.onnx.qdq.scales import (
    BYTE_TYPES,
    DEQUANTIZE,
    QUANTIZE,
    ScaleReader,
    is_qdq,
    same_scales,
    steps_of,
)
from circlet.ir import FLOAT32, INT32, Quantization, Tensor
from circlet.ir.blocks import Store
from circlet.ir.tensor import Imported
from circlet.quant.rounding import LARGEST_BIAS, product_scale
from circlet.support.errors import ModelError

RESHAPING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")

State = Literal["unrounded", "steps", "reals"]
Axes = tuple[int, ...] | None
"""For each axis of a rearranged constant, the stored axis that it is. None after a reshape."""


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
    return search.result
