"""Writing the scales that training has moved into a copy of the user's graph."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from circlet.formats.onnx import protos
from circlet.formats.onnx.document import Apart, Document
from circlet.formats.onnx.messages import ModelProto, NodeProto
from circlet.formats.onnx.qdq.scales import ScaleReader, is_qdq, scale_users, steps_of
from circlet.ir import INT32, Array, Graph, Quantization, Tensor
from circlet.ir.storage import bytes_of, real_values
from circlet.quant.rounding import LARGEST_BIAS, product_scale

SCALE, ZERO_POINT = 1, 2
"""Positions among a node's inputs."""

Change = tuple[NodeProto, int, Array]


def activation_scales(graph: Graph) -> dict[str, Quantization]:
    """By the output of each node that holds one."""
    return {
        name: t.quantization for t in graph.tensors if t.quantization for name in scale_users(t)
    }


class ScalePatch:
    """`tensors` are the file's constants as they must be stored beside the new scales."""

    def __init__(self, document: Document, graph: Graph, tensors: Mapping[str, Tensor]) -> None:
        self._document, self.tensors = document, dict(tensors)
        self._reader = ScaleReader(document.proto.graph, document.stored)
        self._activations = activation_scales(graph)
        nodes = document.proto.graph.node
        self._uses = Counter(name for node in nodes for name in protos.names_read(node))
        for node in nodes:
            if protos.is_standard(node, "Conv", "ConvTranspose", "Gemm") and len(node.input) == 3:
                self._fit_bias(node)

    def _current(self, name: str) -> Quantization | None:
        owner = self._document.scale_owners.get(name)
        return self.tensors[owner].quantization if owner else self._activations.get(name)

    def _has_moved(self, name: str) -> bool:
        current = self._current(name)
        return current is not None and bool(self._changes(self._reader.producers[name], current))

    def _fit_bias(self, layer: NodeProto) -> None:
        """A layer that stayed float here may still run in integers elsewhere."""
        x, weights, own = map(self._current, layer.input)
        name = self._document.scale_owners.get(layer.input[2], "")
        if not (x and weights and own and name and any(map(self._has_moved, layer.input))):
            return
        bias, needed = self.tensors[name], product_scale(x, weights)
        is_private = self._uses[name] == self._uses[layer.input[2]] == 1
        if bias.dtype != INT32 or bias.is_offline or not is_private or bias.rank != 1:
            return
        if own.scale.size != needed.scale.size or np.array_equal(own.scale, needed.scale):
            return
        values = real_values(bias)
        if (np.abs(values) < LARGEST_BIAS * needed.scale).all():
            steps = steps_of(values, needed, INT32)
            self.tensors[name] = replace(bias, data=steps, quantization=needed)

    def _changes(self, node: NodeProto, new: Quantization) -> list[Change]:
        old, dtype = self._reader.read(node)
        changes: list[Change] = []
        if not np.array_equal(old.scale, new.scale):
            changes.append((node, SCALE, new.scale))
        if not np.array_equal(old.zero_point, new.zero_point):
            changes.append((node, ZERO_POINT, new.zero_point.astype(dtype or self._type(node))))
        scale = self._document.stored.get(node.input[SCALE])
        shape = scale.shape if scale else () if new.scale.size == 1 else (-1,)
        return [(node, position, values.reshape(shape)) for _, position, values in changes]

    def _type(self, node: NodeProto) -> np.dtype[np.generic]:
        """Of the integers that a DequantizeLinear without a zero point reads."""
        if owner := self._document.scale_owners.get(node.output[0]):
            return self.tensors[owner].dtype
        while (dtype := self._reader.read(node).dtype if is_qdq(node) else None) is None:
            node = self._reader.producers[node.input[0]]
        return dtype

    def apply(self, proto: ModelProto, apart: Apart) -> None:
        """A stored value changes in place if all its readers change; else they get a new one."""
        by_name: dict[str, list[Change]] = defaultdict(list)
        for node in filter(is_qdq, proto.graph.node):
            current = self._current(node.output[0])
            for change in self._changes(node, current) if current else ():
                by_name[[*node.input, ""][change[1]]].append(change)
        messages, taken = protos.stored_tensors(proto.graph), protos.names_in(proto.graph)
        outputs = {value.name for value in proto.graph.output}
        for old, changes in by_name.items():
            names: dict[tuple[bytes, str, tuple[int, ...]], str] = {}
            is_free = old in messages and len(changes) == self._uses[old] and old not in outputs
            for node, position, values in changes:
                key = (values.tobytes(), values.dtype.name, values.shape)
                if is_free and not names and values.size == np.prod(messages[old].dims):
                    protos.clear_data(messages[old])
                    names[key], apart[old] = old, bytes_of(values)
                elif key not in names:
                    suffix = "scale" if position == SCALE else "zero_point"
                    names[key] = protos.claim_name(f"{node.output[0]}_{suffix}", taken)
                    protos.add_initializer(proto, names[key], values)
                node.input.extend([""] * (position + 1 - len(node.input)))
                node.input[position] = names[key]
        for name in protos.remove_unused(proto.graph, set(by_name) - {""}):
            apart.pop(name, None)
