"""Bringing values into the range that a model expects."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from circlet.data.spool import read_rows
from circlet.ir import FLOAT32, Array, Graph, Tensor
from circlet.ir.storage import real_limits
from circlet.support.errors import SettingsError, setting

ROWS_LOOKED_AT = 64
MOST_CLIPPED = 0.05
LEAST_USED = 1 / 16

log = logging.getLogger("circlet")


def _numbers(name: str, given: Any, default: float) -> Array:
    try:
        values = np.array(default if given is None else given, np.float64).ravel()
    except (TypeError, ValueError):
        values = np.empty(0)
    if not values.size or not np.isfinite(values).all() or (default and not values.all()):
        rule = "finite numbers other than 0" if default else "finite numbers"
        raise SettingsError(f"{name} takes {rule}, not {given!r}")
    return values


@dataclass(frozen=True)
class Scaling:
    """(value * scale - mean) / std"""

    scale: Array
    mean: Array
    std: Array

    @classmethod
    def of(cls, scale: Any, mean: Any, std: Any) -> "Scaling":
        return cls(_numbers("scale", scale, 1), _numbers("mean", mean, 0), _numbers("std", std, 1))

    def applied(self, values: Array, channel_axis: int = -1) -> Array:
        channels = values.shape[channel_axis] if values.ndim > 1 else 1
        if misfits := {each.size for each in vars(self).values()} - {1, channels}:
            raise SettingsError(f"got {min(misfits)} values to scale {channels} channel(s) by")
        scale, mean, std = (
            each.reshape(-1, *[1] * (-channel_axis - 1)) for each in vars(self).values()
        )
        with np.errstate(over="ignore"):  # the infinity is reported later, with its row
            return np.asarray((values * scale - mean) / std, FLOAT32)


def some_rows(array: Array) -> Array:
    return read_rows(array, np.arange(0, len(array), len(array) // ROWS_LOOKED_AT + 1))


def warn_of_range(array: Array, tensor: Tensor, graph: Graph) -> None:
    """If real values are far from what a quantized input holds."""
    readers = [node for node in graph.nodes if tensor in node.inputs]
    if tensor.dtype.kind == "f" and [node.op for node in readers] == ["QUANTIZE"]:
        tensor = replace(readers[0].outputs[0], name=tensor.name)
    if not tensor.quantization or array.dtype.kind != "f" or not array.size:
        return
    values = some_rows(array).astype(np.float64)
    low, high = (float(limits[0]) for limits in real_limits(tensor))
    margin, found = (high - low) / 100, values[np.isfinite(values)]
    if not found.size:
        return
    clipped = np.mean((found < low - margin) | (found > high + margin))
    if clipped > MOST_CLIPPED or np.ptp(found) < LEAST_USED * (high - low):
        log.warning(
            "The data runs from %.4g to %.4g, but the quantized input %r holds %.4g to %.4g; "
            "does it need %s, %s or %s?",
            *(found.min(), found.max(), tensor.name, low, high),
            *(setting(name, ...) for name in ("scale", "mean", "std")),
        )
