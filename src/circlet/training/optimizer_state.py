"""What a Trainer holds besides its weights, as plain data."""

from collections.abc import Mapping
from typing import Any

from circlet.errors import DataError, SettingsError
from circlet.training.progress import Progress
from circlet.training.settings import whole_number
from circlet.training.state import State, assign

MAX_STEP = 2**62
"""Leaves the native 64-bit counter room to count on."""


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
