"""The lowest and highest value of each float tensor, on real inputs."""

from dataclasses import replace

import numpy as np

from circlet.int8.samples import Samples
from circlet.ir import FLOAT32, Array, Model, Tensor
from circlet.ir.storage import real_values
from circlet.runtime.interface import Interface
from circlet.runtime.session import Session

Bounds = dict[Tensor, Array]
"""(-lowest, highest), with 0 included. Not finite for a tensor that held infinity or NaN."""

BYTES_AT_ONCE = 16 << 20
MOST_GROUPS_AT_ONCE = 16


def bounds_of(values: Array) -> Array:
    return np.array([-values.min(initial=0), values.max(initial=0)], FLOAT32)


def groups_at_once(model: Model) -> int:
    activation_bytes = sum(tensor.nbytes for tensor in (*model.inputs, *model.graph.producers))
    return min(max(BYTES_AT_ONCE // max(activation_bytes, 1), 1), MOST_GROUPS_AT_ONCE)


def calibrate(model: Model, samples: Samples, threads: int | None) -> Bounds:
    graph = model.graph
    reals = [tensor for tensor in graph.tensors if tensor.dtype == FLOAT32]
    bounds = {t: bounds_of(real_values(t) if t.is_constant else np.zeros(0)) for t in reals}
    computed = [tensor for tensor in reals if tensor in graph.producers and tensor.size]
    outputs = tuple(dict.fromkeys([*graph.outputs, *computed]))
    probe = replace(model, graph=replace(graph, outputs=outputs))
    session, interface = Session(probe, threads), Interface(probe)
    # If an inner tensor has another first axis, a batch of the model is one sample of the probe.
    is_regrouped = interface.group_size != Interface(model).group_size
    for batch in samples.batches(groups_at_once(model)):
        if is_regrouped:
            pairs = zip(batch, graph.inputs, strict=True)
            batch = [
                array.reshape(-1, tensor.shape[0], *array.shape[1:]) for array, tensor in pairs
            ]
        results = session.run(*batch)
        for tensor, values in zip((*graph.inputs, *outputs), (*batch, *results), strict=True):
            if tensor in bounds:
                bounds[tensor] = np.maximum(bounds[tensor], bounds_of(values))
    return bounds
