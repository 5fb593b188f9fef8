"""How the variables divide into output channels, for an update that scales its step by each."""

import contextlib
import math
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np

from circlet.analysis.class_layers import find_class_layers
from circlet.analysis.layers import find_layers
from circlet.ir import Graph, Model, Tensor
from circlet.ir.storage import real_pieces
from circlet.passes.variables import Adapter, LowRank, find_use, is_branch
from circlet.support.errors import UnsupportedError

LEAST_SHARE = 0.1
"""Of a tensor's typical value. It keeps a channel that is almost zero from standing still."""
SAMPLED = 4096


def _typical(weight: Tensor, most_pieces: int | None = None) -> float:
    """A median, since folding leaves a few channels far larger than the rest. 0 if it is blank."""
    if weight.is_offline:
        return 0.0
    stride, pieces = weight.size // SAMPLED | 1, islice(real_pieces(weight), most_pieces)
    sample = np.concatenate([piece.ravel()[::stride].copy() for piece in pieces])
    return float(np.median(np.abs(sample[sample != 0]))) if sample.any() else 0.0


def _channel_axis(graph: Graph, weight: Tensor, variable: Tensor) -> int | None:
    found = find_use(graph, weight)
    axis = found[0].axes[found[0].channel_axis] if found else None
    return variable.axis_order.index(axis) if axis is not None and variable.axis_order else axis


def _geometry(variable: Tensor, axis: int | None, is_layer: bool) -> dict[str, Any]:
    """Whatever has no channels at either end counts as rows, along its last axis."""
    shape = variable.shape or (1,)
    channels, side_by_side = variable.size // shape[-1], False
    if axis is not None and math.prod(shape[:axis]) == 1:
        channels = shape[axis]
    elif axis is not None and math.prod(shape[axis + 1 :]) == 1:
        channels, side_by_side = shape[axis], True
    width = variable.size // channels
    # Inputs share a mean, so steps that agree add up to `width` and others to its root.
    centring = 1 - width**-0.5 if is_layer else 0.0
    return {
        "channels": channels,
        "width": width,
        "side_by_side": int(side_by_side),
        "centring": centring,
    }


def _with_new_classes(model: Model) -> set[Tensor]:
    """A detector's class layers, where new classes lie beside trained channels."""
    with contextlib.suppress(UnsupportedError):
        found = find_class_layers(model, model.graph)
        matrices = {each.weight for each in found.constants if each.role == "matrix"}
        if not any(each.is_offline for each in matrices) and found.blank_classes().any():
            return matrices
    return set()


def channel_attrs(
    model: Model, variables: Mapping[Tensor, Tensor | Adapter], blank_size: float
) -> dict[Tensor, dict[str, Any]]:
    """The attributes of `relative_adam` for each variable."""
    graph, growing = model.graph, _with_new_classes(model)
    weight_beside = {
        bias: weight
        for layer in find_layers(graph)
        for bias in (tensor for tensor, role in layer.roles.items() if role == "bias")
        for weight in [tensor for tensor, role in layer.roles.items() if role == "weight"][:1]
    }
    attrs = {}
    for weight, held in variables.items():
        for variable in held.variables if isinstance(held, Adapter) else (held,):
            is_own = not isinstance(held, LowRank)
            axis = _channel_axis(graph, weight, variable) if is_own else None
            geometry = _geometry(variable, axis, is_layer=axis is not None)
            # A bias may start at zero, whatever its layer's size.
            least = _typical(weight_beside[weight]) if weight in weight_beside else 0.0
            share = 1 if weight in growing else LEAST_SHARE
            least = least or share * _typical(weight, 1 if is_branch(held) else None)
            least = least or (blank_size if axis is not None else 0) or geometry["width"] ** -0.5
            attrs[variable] = geometry | {"least_size": least}
    return attrs
