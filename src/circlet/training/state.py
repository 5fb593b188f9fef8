"""The trainable weights and the optimizer's moments, by name."""

import contextlib
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from circlet.compiler import StateLayout
from circlet.errors import DataError
from circlet.ir import Array
from circlet.ir.blocks import copy_into
from circlet.passes.variables import in_file_layout
from circlet.runtime import arrays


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
