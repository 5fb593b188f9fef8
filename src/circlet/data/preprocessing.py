"""Bringing what was read into the shapes and the range that a model expects."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from circlet.data.dataset import Dataset, Split
from circlet.data.names import listed
from circlet.data.spool import converted, read_rows
from circlet.ir import FLOAT32, Array, Graph, Model, Scaling, Tensor
from circlet.ir.card import can_scale
from circlet.ops import traits_of
from circlet.quant.fixed_point import real_limits
from circlet.support.errors import DataError, SettingsError, setting

MOST_COLOURS = 4
ROWS_LOOKED_AT = 64
MOST_CLIPPED = 0.05
LEAST_USED = 1 / 16
"""Beyond these shares, a quantized input gets a warning."""
MOSTLY_CLIPPED, FEWEST_STEPS, FEWEST_ROWS = 0.25, 4, 16
"""Beyond these, little is left of the data. A few rows may be alike by chance."""
MOST_CHANNELS, CLEAR_RATIO = 16, 3

log = logging.getLogger("circlet")


def _numbers(name: str, given: Any, default: float) -> tuple[float, ...]:
    try:
        values = np.array(default if given is None else given, np.float64).ravel()
    except (TypeError, ValueError):
        values = np.empty(0)
    if not can_scale(values.tolist(), is_factor=bool(default)):
        rule = "finite numbers other than 0" if default else "finite numbers"
        raise SettingsError(f"{name} takes {rule} that float32 holds, not {given!r}")
    return tuple(values.tolist())


def scaling_of(scale: Any = None, mean: Any = None, std: Any = None) -> Scaling:
    return Scaling(_numbers("scale", scale, 1), _numbers("mean", mean, 0), _numbers("std", std, 1))


def applied(scaling: Scaling, values: Array, channel_axis: int = -1) -> Array:
    channels = values.shape[channel_axis] if values.ndim > 1 else 1
    if misfits := set(map(len, vars(scaling).values())) - {1, channels}:
        raise SettingsError(f"got {min(misfits)} values to scale {channels} channel(s) by")
    scale, mean, std = (
        np.reshape(each, (-1, *[1] * (-channel_axis - 1))) for each in vars(scaling).values()
    )
    with np.errstate(over="ignore"):  # the infinity is reported later, with its row
        return np.asarray((values * scale - mean) / std, FLOAT32)


def spelled(scaling: Scaling) -> str:
    scale, mean, std = (
        f"{each[0]:.4g}" if len(each) == 1 else f"[{listed(f'{value:.4g}' for value in each)}]"
        for each in vars(scaling).values()
    )
    return f"(x * {scale} - {mean}) / {std}"


def as_flags(scaling: Scaling) -> str:
    return " ".join(
        setting(name, ",".join(f"{v:.9g}" for v in numbers), python=f"{name}={list(numbers)}")
        for name, numbers in vars(scaling).items()
        if name == "scale" or numbers != getattr(Scaling(), name)
    )


def is_channels_first(images: Array) -> bool:
    return images.ndim == 4 and images.shape[1] <= MOST_COLOURS < images.shape[3]


def channel_axis_of(array: Array) -> int:
    return -3 if is_channels_first(array) else -1


def first_input(split: Split) -> Array:
    return split.x[0] if isinstance(split.x, list) else split.x


def some_rows(array: Array) -> Array:
    return read_rows(array, np.arange(0, len(array), len(array) // ROWS_LOOKED_AT + 1))


def on_grid(tensor: Tensor, graph: Graph) -> Tensor:
    """A float input that is only quantized stands for the result."""
    readers = graph.consumers.get(tensor, [])
    if tensor.dtype.kind == "f" and len(readers) == 1 and traits_of(readers[0].op).rounds:
        return replace(readers[0].outputs[0], name=tensor.name)
    return tensor


def _check_range(array: Array, tensor: Tensor, path: str, is_settled: bool) -> None:
    """If real values are far from what a quantized input holds."""
    if not tensor.quantization or array.dtype.kind != "f" or not array.size:
        return
    values = some_rows(array).astype(np.float64)
    low, high = (float(limits[0]) for limits in real_limits(tensor))
    margin, found = (high - low) / 100, values[np.isfinite(values)]
    if not found.size:
        return
    clipped = np.mean((found < low - margin) | (found > high + margin))
    if clipped <= MOST_CLIPPED and np.ptp(found) >= LEAST_USED * (high - low):
        return
    problem = (
        f"runs from {found.min():.4g} to {found.max():.4g}, but the quantized input "
        f"{tensor.name!r} holds {low:.4g} to {high:.4g}"
    )
    flags = "{}, {} or {}".format(*(setting(name, ...) for name in ("scale", "mean", "std")))
    steps = np.ptp(found) / tensor.quantization.scale[0]
    is_lost = clipped > MOSTLY_CLIPPED or (0 < steps < FEWEST_STEPS and len(array) >= FEWEST_ROWS)
    if is_lost and not is_settled:
        raise DataError(
            f"{path} {problem}; say how your application scales it with {flags}, or if it does "
            f"not, give {setting('scale', 1)}"
        )
    log.warning("The data %s; does it need %s?", problem, flags)


def _paired(split: Split, model: Model | None) -> list[tuple[Array, Tensor]]:
    """Nothing if the counts differ, which whatever takes the data will say."""
    if model is None:
        return []
    arrays = split.x if isinstance(split.x, list) else [split.x]
    return list(zip(arrays, model.inputs, strict=True)) if len(arrays) == len(model.inputs) else []


def _are_transposed(rows: Array, groups: int, width: int) -> bool:
    """Whether flat rows of a few channels plainly have their two axes in the other order."""
    channels, length = sorted((groups, width))
    if rows.dtype.kind not in "fiu" or channels > MOST_CHANNELS or length < 2 * channels:
        return False
    rows = rows[np.isfinite(rows).all(1)].astype(np.float64)
    if not len(rows):
        return False
    steps = np.abs(np.diff(rows)).mean(0)
    if groups == channels:  # channels that take turns are nearer to themselves than to the next
        own_steps = np.abs(rows[:, channels:] - rows[:, :-channels])
        return bool(np.median(steps) > CLEAR_RATIO * own_steps.mean())
    # Whole channels one after the other leave seams, where single moments would not.
    seams, between_moments = steps[length - 1 :: length], steps[channels - 1 :: channels]
    usual = max(np.quantile(steps, 0.9), np.quantile(between_moments, 0.75))
    return bool(np.median(seams) > CLEAR_RATIO * usual)


def _unflattened(array: Array, tensor: Tensor, path: Path) -> Array:
    sample = tensor.shape[1:]
    sizes = [size for size in sample if size > 1]
    if array.shape[1:] != (math.prod(sample),) or len(sizes) < 2 or any(tensor.unknown_axes):
        return array
    if len(sizes) > 2:
        raise DataError(
            f"{path} has flat rows of {array.shape[1]} values, which could fill {sample} pixel by "
            "pixel or channel by channel; save the samples in that shape"
        )
    if _are_transposed(some_rows(array), *sizes):
        raise DataError(
            f"{path} has flat rows that seem to hold {sizes[1]} groups of {sizes[0]} values, but "
            f"the model takes {sizes[0]} groups of {sizes[1]}; save the samples in its shape, or "
            "in a table name each column's channel, as in x0, x1, ..., y0, y1, ..."
        )
    log.info("Reading each row as %d groups of %d values", *sizes)
    return array.reshape(len(array), *sample)


def shaped(split: Split, model: Model | None, path: Path) -> Split:
    arrays = [_unflattened(array, tensor, path) for array, tensor in _paired(split, model)]
    return split._replace(x=arrays if len(arrays) > 1 else arrays[0]) if arrays else split


def scaled(split: Split, scaling: Scaling, channel_axis: int | None = None) -> Split:
    """Only the first input."""
    first, *others = split.x if isinstance(split.x, list) else [split.x]
    if first.dtype.kind not in "fiub" or not first.ndim:
        raise DataError(f"values of type {first.dtype} and shape {first.shape} cannot be scaled")
    axis = channel_axis or channel_axis_of(first)
    first = converted(first, lambda rows: applied(scaling, rows, axis))
    return split._replace(x=[first, *others] if others else np.asanyarray(first))


def check_ranges(data: Dataset, model: Model) -> None:
    """Only the first input can be scaled, and a scaling that is known settles it."""
    is_known = bool(data.is_scaled or data.sound or model.card.input(0).scaling)
    for index, (array, tensor) in enumerate(_paired(data.parts[0], model)):
        _check_range(array, on_grid(tensor, model.graph), data.path, is_known or index > 0)
