"""Digests that tie a checkpoint to its model. docs/formats.md fixes what goes into them."""

import hashlib
import json
from collections.abc import Collection
from typing import Any

import numpy as np

from circlet.ir import Model, Node, Tensor
from circlet.ir.storage import holds_reals, real_values, stored_values
from circlet.ops import COMPOSITES


def _plain(value: Any) -> Any:
    """An option as a file stores it, so that a save and a load do not change the digest."""
    if isinstance(value, np.dtype | type):
        return np.dtype(value).name
    return np.float32(value).tobytes().hex() if isinstance(value, float) else value


def _options(node: Node) -> dict[str, Any]:
    """Those that affect the result and are not at their defaults."""
    defaults = COMPOSITES[node.op].defaults if node.op in COMPOSITES else {}
    options = {name: node.attrs.get(name, default) for name, default in defaults.items()}
    return {name: _plain(value) for name, value in options.items() if value != defaults[name]}


def fingerprint(model: Model, trained: Collection[Tensor]) -> dict[str, str]:
    graph = model.graph
    numbers: dict[Tensor | None, int] = {tensor: i for i, tensor in enumerate(graph.tensors)}
    structure = [
        [tensor.shape for tensor in graph.tensors if tensor.is_constant or tensor in graph.inputs],
        [[n.op, [numbers.get(tensor) for tensor in n.inputs], _options(n)] for n in graph.nodes],
        [numbers[tensor] for tensor in graph.outputs],
    ]
    text = json.dumps(structure, sort_keys=True, separators=(",", ":"), default=repr)

    frozen, in_training = hashlib.sha256(), set(trained)
    for tensor in graph.tensors:
        if tensor.is_constant and tensor not in in_training:
            values = real_values(tensor) if holds_reals(tensor) else stored_values(tensor)
            frozen.update(np.ascontiguousarray(values).data)
    return {"graph": hashlib.sha256(text.encode()).hexdigest(), "frozen": frozen.hexdigest()}
