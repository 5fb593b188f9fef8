"""What a Trainer holds: the weights in training, the optimizer's moments, and its progress."""

import contextlib
import signal
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from circlet.compiler import StateLayout
from circlet.ir import Array
from circlet.ir.blocks import copy_into
from circlet.kernels.library import ffi
from circlet.passes.variables import in_file_layout
from circlet.runtime import arrays
from circlet.support.arguments import whole_number
from circlet.support.errors import DataError, SettingsError
from circlet.training.streaming import Data

TAGGED_ROWS = 64

MAX_STEP = 2**62
"""Leaves the native 64-bit counter room to count on."""


def views_by_name(layout: StateLayout, vector: Array) -> dict[str, Array]:
    """Each weight's part of the vector, seen in the file's layout."""
    return {
        variable.name: in_file_layout(variable, vector[layout.offsets[variable] :][: variable.size])
        for variable in layout.weights
    }


class State:
    def __init__(self, layout: StateLayout, memory: Array, moments: Sequence[str]) -> None:
        self._layout = layout
        self.vectors = memory.view(np.float32).reshape(1 + len(moments), layout.count)
        self.weights = views_by_name(layout, self.vectors[0])
        self.ranges = self.weights[layout.ranges.name] if layout.ranges else None
        self.moments = {
            name: views_by_name(layout, vector)
            for name, vector in zip(moments, self.vectors[1:], strict=True)
        }

    def learned(self, views: Mapping[str, Array]) -> dict[str, Array]:
        """Copies, without the entry for the ranges."""
        ranges = self._layout.ranges
        return {name: v.copy() for name, v in views.items() if not ranges or name != ranges.name}

    def checked_ranges(self, given: Any) -> Array:
        assert self._layout.ranges is not None
        (values,) = self.checked({self._layout.ranges.name: given}, "the").values()
        if (values < 0).any():
            raise DataError("the activation ranges are distances from 0, so none can be negative")
        return values

    def load(self, weights: Iterable[tuple[str, Array]]) -> None:
        for name, values in weights:
            copy_into(self.weights[name], values)

    def replace_all(
        self, weights: Mapping[str, Array], moments: Mapping[str, Mapping[str, Array]]
    ) -> None:
        """Call it `uninterrupted`, with values that are sure to fit."""
        assign(self.weights, weights)
        for name, views in self.moments.items():
            assign(views, moments[name])

    def checked(self, given: Any, what: str) -> dict[str, Array]:
        """Arrays that are sure to fit, so that writing them cannot stop halfway."""
        if not isinstance(given, Mapping):
            raise DataError(
                f"{what} must be a dict of arrays by name, not a {type(given).__name__}"
            )
        unknown = [name for name in given if name not in self.weights]
        if unknown:
            raise DataError(f"{what}: {', '.join(map(repr, unknown))} is not a weight in training")
        checked = {}
        for name, value in given.items():
            label = f"{what} {name!r}"
            array, shape = arrays.as_numbers(value, label), self.weights[name].shape
            if array.shape != shape:
                raise DataError(f"{label} has shape {array.shape}, but the model's is {shape}")
            checked[name] = arrays.as_float32(array)
            arrays.check_finite(checked[name], label)
        return checked


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Python's signal handlers, which may raise, wait until the state is whole again."""
    handlers: dict[int, Any] = {}
    received: list[int] = []
    number: int
    try:
        if threading.current_thread() is threading.main_thread():
            for number in signal.valid_signals():
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    signal.signal(number, lambda number, _: received.append(number))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in received:
            signal.raise_signal(number)


def copies(views: Mapping[str, Array]) -> dict[str, Array]:
    return {name: view.copy() for name, view in views.items()}


def assign(views: Mapping[str, Array], values: Mapping[str, Array]) -> None:
    for name, array in values.items():
        copy_into(views[name], array)


def data_tag(data: Data, shuffle: bool) -> int:
    """Cheaply tells whether a position within an epoch refers to this data, in this order."""
    tag = zlib.crc32(f"{data.samples} {bool(shuffle)}".encode())
    batch, rows = data.pick(np.arange(0, data.samples, data.samples // TAGGED_ROWS + 1))
    for array in batch.arrays:
        for row in rows:
            tag = zlib.crc32(array[row : row + 1].tobytes(), tag)
    return tag


class Progress:
    """The native runner advances `counters` with the update itself, so that not even a
    KeyboardInterrupt can come between the two."""

    def __init__(
        self,
        seed: int,
        step: int = 0,
        epoch: int = 0,
        position: int = 0,
        epoch_data: int = 0,
        loss_sum: float = 0.0,
    ) -> None:
        self.seed = seed
        self.epoch = epoch
        """Epochs finished."""
        self.epoch_data = epoch_data
        self.counters = ffi.new("circlet_progress *", [step, position, loss_sum])

    def starting_epoch(self, epoch: int, data: int) -> "Progress":
        return Progress(self.seed, self.counters.step, epoch, epoch_data=data)


def read_optimizer_state(state: State, progress: Progress) -> dict[str, Any]:
    moments = {name: state.learned(views) for name, views in state.moments.items()}
    ranges = {} if state.ranges is None else {"ranges": state.ranges.copy()}
    return {"step": progress.counters.step, **moments, **ranges}


def write_optimizer_state(state: State, progress: Progress, given: Any) -> None:
    """All of it is checked before any is written."""
    known = ["step", *state.moments, *([] if state.ranges is None else ["ranges"])]
    if not isinstance(given, Mapping) or not set(given) <= set(known):
        found = list(given) if isinstance(given, Mapping) else type(given).__name__
        raise DataError(f"this optimizer's state is a dict with {known}, not {found}")
    step = whole_number("step", given.get("step", progress.counters.step), 0)
    if step > MAX_STEP:
        raise SettingsError(f"step must be at most {MAX_STEP}, not {step}")
    moments = {k: state.checked(v, f"moment {k}") for k, v in given.items() if k in state.moments}
    for name, values in moments.get("v", {}).items():
        if (values < 0).any():
            raise DataError(f"moment v {name!r} is a mean of squares, but holds negative values")
    if state.ranges is not None and "ranges" in given:
        state.ranges[...] = state.checked_ranges(given["ranges"])
    for name, by_weight in moments.items():
        assign(state.moments[name], by_weight)
    progress.counters.step = step
