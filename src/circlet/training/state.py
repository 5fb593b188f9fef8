"""What training changes: the slots of the state, and the progress."""

import contextlib
import logging
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from circlet.compiler import StateLayout
from circlet.formats.checkpoints import Snapshot
from circlet.ir import FLOAT32, INT8, Array, Model, Tensor
from circlet.ir.blocks import copy_into, holds_everywhere
from circlet.ir.storage import widen
from circlet.kernels.library import ffi
from circlet.passes.variables import in_file_layout
from circlet.quant.codes import grid_in_file_layout, nearest_steps
from circlet.runtime import arrays
from circlet.runtime.executable import Arena
from circlet.support.arguments import whole_number
from circlet.support.errors import DataError, NumericalError, SettingsError
from circlet.training.step.spec import StepSpec

MAX_STEP = 2**62
"""Leaves the native 64-bit counter room to count on."""

Views = dict[str, Array]
"""A slot's tensors by name, each in the file's layout."""

log = logging.getLogger("circlet")


def _views(layout: StateLayout, variables: Iterable[Tensor], vector: Array) -> Views:
    """Of a vector of the state. Those of codes are int8."""
    flat = {t: vector[layout.places[t] :].view(t.dtype)[: t.size] for t in variables}
    return {variable.name: in_file_layout(variable, values) for variable, values in flat.items()}


def views_by_name(layout: StateLayout, vector: Array) -> Views:
    """Each weight's part of a vector with a float for each value, as the gradients are."""
    return {
        variable.name: in_file_layout(variable, vector[layout.offsets[variable] :][: variable.size])
        for variable in layout.learned
    }


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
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


def _fitting(theirs: Views, ours: Views) -> Views:
    return {n: theirs[n] for n in ours.keys() & theirs.keys() if theirs[n].shape == ours[n].shape}


def _checked(given: Any, slot: Views, what: str) -> dict[str, Array]:
    """Arrays that are sure to fit, so that writing them cannot stop halfway."""
    if not isinstance(given, Mapping):
        raise DataError(f"{what} must be a dict of arrays by name, not a {type(given).__name__}")
    if unknown := [name for name in given if name not in slot]:
        raise DataError(f"{what}: {', '.join(map(repr, unknown))} is not a weight in training")
    checked = {}
    for name, value in given.items():
        label = f"{what} {name!r}"
        array, shape = arrays.as_numbers(value, label), slot[name].shape
        if array.shape != shape:
            raise DataError(f"{label} has shape {array.shape}, but the model's is {shape}")
        checked[name] = arrays.as_float32(array)
        arrays.check_finite(checked[name], label)
    return checked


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
        self.counters = ffi.new("circlet_progress *", [step, position, loss_sum, seed % 2**32])


class State:
    """It begins with the model's weights, in `memory` that is all zeros or in its own."""

    def __init__(self, spec: StepSpec, memory: Array | None = None) -> None:
        self._trained, layout, moments = spec.trained, spec.layout, spec.rule.moments
        shape = (1 + len(moments), layout.words)
        if memory is None:
            memory = Arena(shape[0] * shape[1] * FLOAT32.itemsize).state
        self._vectors = memory.view(FLOAT32).reshape(shape)
        first, *others = self._vectors
        self._held = _views(layout, layout.learned, first)
        self._codes = {variable.name: variable for variable in layout.codes.tensors}
        self.moments = {
            name: _views(layout, layout.learned, vector)
            for name, vector in zip(moments, others, strict=True)
        }
        self.ranges = _views(layout, layout.ranges.tensors, first)
        """Of a quantized model's activations. It is one table, or empty."""
        self.progress = Progress(spec.settings.seed)
        self._hold_first_values()

    @property
    def weights(self) -> Views:
        """Their real values, to read. Those of codes are copies."""
        grids = {name: grid_in_file_layout(variable) for name, variable in self._codes.items()}
        return self._held | {name: widen(self._held[name], grids[name]) for name in grids}

    @property
    def model_values(self) -> Views:
        """All that a saved model depends on."""
        return self.weights | self.ranges

    def _put(self, model_values: Mapping[str, Array]) -> None:
        """Real values become the nearest codes, where the state holds codes."""
        for name, values in model_values.items():
            view = self._held[name] if name in self._held else self.ranges[name]
            copy_into(view, self._nearest_codes(name, values) if name in self._codes else values)

    def _nearest_codes(self, name: str, values: Array) -> Array:
        variable = self._codes[name]
        steps = nearest_steps(values, grid_in_file_layout(variable))
        codes = np.clip(steps, *self._trained.code_limits[variable])
        if beyond := np.count_nonzero(codes != steps):
            log.warning("%d values of %r lie beyond its int8 scales, and saturate", beyond, name)
        return np.asarray(codes, INT8)

    def _hold_first_values(self) -> None:
        for name, values in self._trained.first_values(self.progress.seed):
            self._put({name: values})

    def start_over(self) -> None:
        """As if it had never trained."""
        self._vectors[1:] = 0
        self.progress = Progress(self.progress.seed)
        self._hold_first_values()

    @property
    def range_table(self) -> Array | None:
        return next(iter(self.ranges.values()), None)

    def model(self) -> Model:
        values = self.model_values
        if broken := [name for name, v in values.items() if not holds_everywhere(np.isfinite, v)]:
            raise NumericalError(f"training has diverged: {broken[0]!r} is no longer finite")
        return self._trained.model_with(self.weights, self.ranges)

    def start_epoch(self, epoch: int, data_tag: int) -> None:
        seed, step = self.progress.seed, self.progress.counters.step
        self.progress = Progress(seed, step, epoch, epoch_data=data_tag)

    def set_weights(self, given: Any, what: str = "weight") -> None:
        self._put(_checked(given, self._held, what))

    def hold(self, model_values: Mapping[str, Array]) -> None:
        """Take values that are sure to fit."""
        with _uninterrupted():
            self._put(model_values)

    def take_over(self, other: "State") -> None:
        """From a state of another layout, as far as it has the same weights and moments."""
        self._put(_fitting(other.weights, self._held))
        for name, slot in self.moments.items():
            assign(slot, _fitting(other.moments.get(name, {}), slot))
        if self._held.keys() == other.weights.keys():
            assign(self.ranges, _fitting(other.ranges, self.ranges))
        self.progress = other.progress

    @contextlib.contextmanager
    def undone_afterwards(self) -> Iterator[None]:
        vectors, progress = self._vectors.copy(), self.progress
        try:
            self.progress = Progress(progress.seed, progress.counters.step)
            yield
        finally:
            self._vectors[...] = vectors
            self.progress = progress

    def snapshot(self, settings: Mapping[str, Any]) -> Snapshot:
        """It holds views, and copies only of codes."""
        progress, counters = self.progress, self.progress.counters
        return Snapshot(
            self.weights,
            self.moments,
            step=counters.step,
            epoch=progress.epoch,
            position=counters.position,
            epoch_data=progress.epoch_data,
            loss_sum=counters.loss_sum,
            seed=progress.seed,
            settings=settings,
            ranges=self.ranges,
        )

    def restore(self, snapshot: Snapshot, seed: int) -> None:
        """The `seed` applies if the snapshot has none. Moments that the state lacks are left."""
        progress = Progress(
            seed if snapshot.seed is None else snapshot.seed,
            snapshot.step,
            snapshot.epoch,
            snapshot.position,
            snapshot.epoch_data,
            snapshot.loss_sum,
        )
        with _uninterrupted():
            self._put(snapshot.model_values)
            for name, slot in self.moments.items():
                assign(slot, snapshot.moments[name])
            self.progress = progress

    def reset_optimizer(self) -> None:
        self._vectors[1:] = 0
        self.progress.counters.step = 0

    def optimizer_state(self) -> dict[str, Any]:
        moments = {name: copies(slot) for name, slot in self.moments.items()}
        ranges = {} if self.range_table is None else {"ranges": self.range_table.copy()}
        return {"step": self.progress.counters.step, **moments, **ranges}

    def set_optimizer_state(self, given: Any) -> None:
        """All of it is checked before any is written."""
        known = ["step", *self.moments, *(["ranges"] if self.ranges else [])]
        if not isinstance(given, Mapping) or not set(given) <= set(known):
            found = list(given) if isinstance(given, Mapping) else type(given).__name__
            raise DataError(f"this optimizer's state is a dict with {known}, not {found}")
        step = whole_number("step", given.get("step", self.progress.counters.step), 0)
        if step > MAX_STEP:
            raise SettingsError(f"step must be at most {MAX_STEP}, not {step}")
        moments = {
            kind: _checked(given[kind], slot, f"moment {kind}")
            for kind, slot in self.moments.items()
            if kind in given
        }
        for name, values in moments.get("v", {}).items():
            if (values < 0).any():
                raise DataError(
                    f"moment v {name!r} is a mean of squares, but holds negative values"
                )
        if "ranges" in given:
            self.set_ranges(given["ranges"])
        for kind, by_weight in moments.items():
            assign(self.moments[kind], by_weight)
        self.progress.counters.step = step

    def set_ranges(self, table: Any) -> None:
        checked = _checked(dict.fromkeys(self.ranges, table), self.ranges, "the")
        if any((values < 0).any() for values in checked.values()):
            raise DataError("the activation ranges are distances from 0, so none can be negative")
        assign(self.ranges, checked)
