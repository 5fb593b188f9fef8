"""Arrays for a detector are targets for each anchor, unless the loss says that they are boxes."""

import numpy as np

from circlet.analysis.tail import is_real, network_of
from circlet.data import Dataset
from circlet.ir import Array, Model, Tensor
from circlet.ops import traits_of
from circlet.runtime.arrays import describe_batch
from circlet.support.errors import DataError, setting


def _fits(target: Array, output: Tensor) -> bool:
    """With the output's values, or with a class index in the place of one axis."""
    size = int(np.prod(target.shape[1:]))
    whole = output.size // output.shape[0]
    is_open = any(output.unknown_axes)
    return is_open or any(size * each == whole for each in (1, *output.shape[1:]))


def check_anchor_targets(data: Dataset, model: Model) -> None:
    network, y = network_of(model), data.parts[0].y
    if network is model or y is None or isinstance(y, dict):
        return
    tail = (traits_of(node.op) for node in set(model.graph.nodes) - set(network.graph.nodes))
    suppresses = any(traits.shortlists and not traits.works_along for traits in tail)
    outputs = [tensor for tensor in network.outputs if is_real(tensor)]
    if not suppresses or not all(tensor.rank > 2 and tensor.size for tensor in outputs):
        return
    targets = y if isinstance(y, list) else [y]
    if len(targets) == len(outputs) and all(map(_fits, targets, outputs)):
        return
    wanted = " and ".join(f"{describe_batch(t.shape[1:])} for {t.name!r}" for t in outputs)
    given = " and ".join(str(np.shape(target)) for target in targets)
    raise DataError(
        f"{model.label} is a detector, and the labels of {data.path} are {given}. If they list "
        "each picture's objects, as a class and then left, top, right and bottom in fractions of "
        f"the picture, add {setting('loss', 'detection')}. Else it needs targets for each anchor: "
        f"{wanted}; name the arrays in that order with {setting('label', ...)}"
    )
