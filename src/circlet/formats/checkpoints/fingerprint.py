"""Digests that tie a checkpoint to its model. docs/formats.md fixes what goes into them."""

import hashlib
import json
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from circlet.formats.checkpoints.snapshot import Fingerprint
from circlet.ir import Graph, Model, Node, Tensor
from circlet.ir.blocks import byte_blocks
from circlet.ir.storage import holds_reals, real_pieces, stored_values
from circlet.ops import COMPOSITES
from circlet.quant.ranges import IMPLIED


def _plain(value: Any) -> Any:
    """An option as a file stores it, so that a save and a load do not change the digest."""
    if isinstance(value, np.dtype | type):
        return np.dtype(value).name
    return np.float32(value).tobytes().hex() if isinstance(value, float) else value


def _options(node: Node) -> dict[str, Any]:
    """Those that affect the result and are not at their defaults."""
    defaults = COMPOSITES[node.op].defaults if node.op in COMPOSITES else {}
    options = {name: node.attrs.get(name, default) for name, default in defaults.items()}
    if IMPLIED in node.attrs:
        options["fused_activation_function"] = node.attrs[IMPLIED]
    return {name: _plain(value) for name, value in options.items() if value != defaults[name]}


def _structure(graph: Graph) -> list[Any]:
    numbers: dict[Tensor | None, int] = {tensor: i for i, tensor in enumerate(graph.tensors)}
    return [
        [tensor.shape for tensor in graph.tensors if tensor.is_constant or tensor in graph.inputs],
        [[n.op, [numbers.get(tensor) for tensor in n.inputs], _options(n)] for n in graph.nodes],
        [numbers[tensor] for tensor in graph.outputs],
    ]


def _fingerprint(structure: list[Any], frozen: Iterable[Tensor]) -> Fingerprint:
    text = json.dumps(structure, sort_keys=True, separators=(",", ":"), default=repr)
    values = hashlib.sha256()
    for tensor in frozen:
        for piece in real_pieces(tensor) if holds_reals(tensor) else [stored_values(tensor)]:
            for block in byte_blocks(piece):
                values.update(block)
    return Fingerprint(hashlib.sha256(text.encode()).hexdigest(), values.hexdigest())


def of_graph(model: Model, trained: Collection[Tensor]) -> Fingerprint:
    """Of the graph in Circle's operators, which a .circle or .tflite file holds as it is."""
    in_training = set(trained)
    frozen = (t for t in model.graph.tensors if t.is_constant and t not in in_training)
    return _fingerprint(_structure(model.graph), frozen)


def of_onnx_file(model: Model, trained: Collection[Tensor]) -> Fingerprint | None:
    """Of the file's own nodes and tensors, which no change to their translation can touch."""
    if model.source is None or model.source.format != "onnx" or model.restructured:
        return None
    from circlet.formats.onnx.document import current_tensors, structure_of

    document, in_training = model.source.document, {tensor.name for tensor in trained}
    tensors = current_tensors(model, document)
    names = sorted(tensors.keys() - in_training)
    frozen = (tensors[name] for name in names if not tensors[name].is_offline)
    return _fingerprint(structure_of(document), frozen)
