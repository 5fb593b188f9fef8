"""Which constants can leave a model without changing anything that is decided about it."""

from collections.abc import Collection, Iterable

import numpy as np

from circlet.errors import ModelError
from circlet.ir import Graph, Model, Tensor
from circlet.ir.offline import learned_scalars
from circlet.ir.origin import is_made_by_importer
from circlet.ir.storage import holds_reals, real_values
from circlet.ops import COMPOSITES, Builder
from circlet.ops.expand import stand_in
from circlet.ops.layers import find_layers, frozen_constants

MAX_NEW_HEAD = 1 << 24
"""In weights."""


def _read_by_decompositions(graph: Graph) -> set[Tensor]:
    g = Builder()
    results: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        if node.op not in COMPOSITES:
            continue
        inputs = [x and (results.get(x) or stand_in(x)) for x in node.inputs]
        try:
            outputs = g.emit_all(node.op, inputs, node.attrs)
        except ModelError:
            continue  # it cannot run, and its declared outputs will do for those after it
        results.update(zip(node.outputs, outputs, strict=False))
    return g.constants_read


def _is_mask(tensor: Tensor) -> bool:
    """Only its infinities tell a mask from a bias."""
    data = tensor.data
    if data is None or data.dtype.kind != "f":
        return False
    return not (np.isfinite(data.min()) and np.isfinite(data.max()))


def _new_head(graph: Graph) -> list[Tensor]:
    """Only its zeros tell that the last layer is new, which decides how LoRA treats it."""
    roles = [item for layer in find_layers(graph)[-1:] for item in layer.roles.items()]
    weights = [tensor for tensor, role in roles if role == "weight" and tensor.data is not None]
    return [
        tensor for tensor in weights if tensor.size < MAX_NEW_HEAD and not real_values(tensor).any()
    ]


def removable_weights(
    model: Model, unused: Iterable[Tensor], structural: Collection[str] = ()
) -> list[Tensor]:
    """All parameters, and the other real constants whose values only kernels need.

    `unused` are further constants in its file; `structural` names those that its importer read.
    """
    graph, parameters = model.graph, set(model.parameters.values())
    read, learned = _read_by_decompositions(graph), learned_scalars(model)

    new_head = _new_head(graph)
    telling = {tensor for tensor, why in frozen_constants(graph).items() if why.by_values}

    def is_removable(tensor: Tensor) -> bool:
        if tensor.data is None or not holds_reals(tensor) or is_made_by_importer(tensor):
            return False
        if tensor in graph.outputs or tensor.unknown_axes:
            return False  # without data, a file would not show it to be a constant
        if tensor in parameters:
            return tensor not in new_head
        if tensor in read or tensor in telling or tensor.name in structural:
            return False
        return (tensor.size > 1 or tensor in learned) and not _is_mask(tensor)

    return list(filter(is_removable, dict.fromkeys([*graph.tensors, *unused])))
