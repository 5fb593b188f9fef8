"""Names for results that say how they are computed, and hold from one graph to another."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from circlet.ir import Graph, Quantization, Tensor
from circlet.ir.storage import bytes_of

Describe = Callable[[Tensor], Any]
"""What stands for a constant or a variable, beside its shape and type."""


def _digest(value: Any, describe: Describe) -> str:
    import hashlib

    def text(part: Any) -> str:
        if isinstance(part, Graph):
            found = digests_of(part, describe)
            return text([found[tensor] for tensor in part.outputs])
        if isinstance(part, Tensor):
            return text((part.shape, part.storage.name, part.quantization, describe(part)))
        if isinstance(part, Quantization):
            return text((part.scale, part.zero_point, part.axis, part.rounds_as_onnx))
        if isinstance(part, np.ndarray):
            return hashlib.sha256(bytes_of(part).data).hexdigest()
        if isinstance(part, Mapping):
            return text(sorted(part.items()))
        if isinstance(part, tuple | list):
            return f"({','.join(map(text, part))})"
        return str(part)

    return hashlib.sha256(text(value).encode()).hexdigest()


def digests_of(graph: Graph, describe: Describe) -> dict[Tensor, str]:
    """Two are equal if the same nodes lead to them, from the same inputs and constants."""
    found = {
        tensor: _digest((index, tensor.shape, tensor.storage.name, tensor.quantization), describe)
        for index, tensor in enumerate(graph.inputs)
    }
    for tensor in graph.tensors:
        if tensor not in found and tensor not in graph.producers:
            found[tensor] = _digest(tensor, describe)
    for node in graph.nodes:
        recipe = _digest((node.op, node.attrs, [found[t] for t in node.operands]), describe)
        found |= {tensor: f"{recipe}.{index}" for index, tensor in enumerate(node.outputs)}
    return found
