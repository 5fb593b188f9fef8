"""Describing a model: what it takes, what it holds, and whether it can run and train."""

from collections import Counter
from typing import Any

from circlet.analysis.layers import find_layers, frozen_constants
from circlet.export import plan
from circlet.formats.cards.entry import as_plain
from circlet.formats.circle import signatures_of
from circlet.ir import Model, Tensor
from circlet.ir.model import missing_weights
from circlet.runtime.interface import Interface
from circlet.support.errors import CircletError
from circlet.tools.configure import configuration


def describe_tensor(tensor: Tensor) -> dict[str, Any]:
    shape = [-1 if axis in tensor.unknown_axes else size for axis, size in enumerate(tensor.shape)]
    described = {"name": tensor.name, "shape": shape, "dtype": tensor.storage.name}
    return described | ({"block": list(tensor.blocks.size)} if tensor.blocks else {})


def _problem(model: Model) -> str | None:
    try:
        shapes = {tensor.name: tensor.shape for tensor in model.inputs if any(tensor.unknown_axes)}
        group = Interface(model).file_batch_size
        plan(
            model,
            loss="mse",
            optimizer="sgd",
            batch_size=group,
            trainable="all",
            input_shapes=shapes,
        )
    except CircletError as error:
        return str(error)
    return None


def summarize(model: Model) -> dict[str, Any]:
    """Plain data. Unknown sizes are -1; "problem" says why the model cannot run or train."""
    layers = [
        {
            "operator": layer.node.op,
            "output": describe_tensor(layer.node.output),
            "parameters": [describe_tensor(tensor) for tensor in layer.roles],
        }
        for layer in find_layers(model.graph)
    ]
    offline = missing_weights(model.graph)
    signatures, signature = signatures_of(model)
    return {
        "format": model.source.format if model.source else None,
        "signatures": signatures,
        "signature": signature,
        "inputs": [describe_tensor(tensor) for tensor in model.inputs],
        "outputs": [describe_tensor(tensor) for tensor in model.outputs],
        "class_names": model.class_names,
        "card": as_plain(model.card),
        "operators": dict(Counter(node.op for node in model.graph.nodes).most_common()),
        "layers": layers,
        "parameter_count": sum(tensor.size for tensor in model.parameters.values()),
        "frozen": [
            describe_tensor(tensor) | {"reason": why.reason}
            for tensor, why in frozen_constants(model.graph).items()
        ],
        "offline": [tensor.name for tensor in offline],
        "offline_bytes": sum(tensor.nbytes for tensor in offline),
        "settings": configuration(model),
        "problem": _problem(model),
    }
