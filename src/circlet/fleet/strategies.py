"""Flower's stock strategies by name, with what they carry from round to round."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord
from flwr.serverapp import strategy as stock
from flwr.serverapp.strategy import FedAvgM, Strategy
from flwr.serverapp.strategy.fedopt import FedOpt
from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords

from circlet.fleet import protocol
from circlet.ir import Array
from circlet.runtime.arrays import as_float32
from circlet.support.errors import SettingsError

Weights = Mapping[str, Array]
LEAST_STRIDE = 1e-12
"""Until a weight has moved. At 0, an adaptive step would be 0 / 0."""

# Those that ask nothing of a device but its weights and its number of examples.
NAMES = (
    *("FedAvg", "FedAvgM", "FedAdam", "FedAdagrad", "FedYogi"),
    *("FedMedian", "FedTrimmedAvg", "Krum", "MultiKrum", "Bulyan"),
)
# With Flower's own minimum of two, a fleet that is down to one device would stand still.
PRESETS = {
    "min_train_nodes": 1,
    "min_evaluate_nodes": 1,
    "min_available_nodes": 1,
    "fraction_evaluate": 0.0,
}
# An adaptive strategy moves each weight by about eta, however little the devices moved it, so no
# fixed rate suits all models and settings. These multiples of the devices' own stride make its
# steps about as long as FedAvg's.
IN_STRIDES = {
    "FedAdam": {"eta": 2.0, "tau": 0.1},
    "FedAdagrad": {"eta": 5.0, "tau": 2.0},
    "FedYogi": {"eta": 1.0, "tau": 0.4},
}
# Flower's 0.9 takes ten rounds to gather speed, which is a whole run.
SHORT_MOMENTUM = {"FedAdam": {"beta_1": 0.5}, "FedYogi": {"beta_1": 0.5}}


class Memory(NamedTuple):
    moments: Mapping[str, Weights]
    stride: float | None
    """How far the devices' average moved a weight in the first round: the root mean square."""


BLANK = Memory({}, None)


def _stride(weights: Weights, replies: Sequence[Message]) -> float | None:
    """Weights that no sample reached, as in most rows of an embedding, do not count."""
    mean = aggregate_arrayrecords([reply.content for reply in replies], protocol.EXAMPLES)
    squares, count = 0.0, 0
    for name, array in weights.items():
        move = np.abs(mean[name].numpy() - array)
        # Averaging equal values may change their last bits.
        moved = move[move > len(replies) * np.abs(np.spacing(array))]
        squares += float(np.square(moved, dtype=np.float64).sum())
        count += moved.size
    return (squares / count) ** 0.5 if count else None


class Aggregator:
    def __init__(
        self,
        strategy: Strategy,
        in_strides: Mapping[str, float] | None = None,
        selects_all_sound: bool = False,
    ) -> None:
        """`in_strides` has the strategy's options that are multiples of the stride.
        `selects_all_sound` makes MultiKrum drop only as many replies as may be malicious."""
        self.strategy = strategy
        self._in_strides, self._selects_all_sound = in_strides or {}, selects_all_sound
        self._stride: float | None = None
        self.pace: Callable[[int], float] = lambda number: 1.0
        """The share of their first rate at which the devices train in a round."""
        self._core: Any = strategy
        while isinstance(inner := getattr(self._core, "strategy", None), Strategy):
            self._core = inner  # Flower's wrappers for differential privacy

    @property
    def name(self) -> str:
        return type(self._core).__name__

    def aggregate(
        self, number: int, weights: Weights, replies: Sequence[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if self._in_strides:
            self._stride = self._stride or _stride(weights, replies)
        for option, factor in self._in_strides.items():
            setattr(self._core, option, factor * self.pace(number) * (self._stride or LEAST_STRIDE))
        if self._selects_all_sound:
            self._core.num_nodes_to_select = max(1, len(replies) - self._core.num_malicious_nodes)
        return self.strategy.aggregate_train(number, replies)

    def memory(self, names: Sequence[str]) -> Memory:
        moments, core = {}, self._core
        if isinstance(core, FedOpt):
            moments = {"m": core.m_t, "v": core.v_t}
        elif isinstance(core, FedAvgM) and core.momentum_vector:
            moments = {"velocity": dict(zip(names, core.momentum_vector, strict=True))}
        arrays = {
            kind: {name: as_float32(np.asarray(moment[name])) for name in names}
            for kind, moment in moments.items()
            if moment
        }
        return Memory(arrays, self._stride)

    def restore(self, memory: Memory, names: Sequence[str]) -> None:
        moments = {
            kind: {name: moment[name] for name in names} for kind, moment in memory.moments.items()
        }
        self._stride, core = memory.stride, self._core
        if isinstance(core, FedOpt):
            core.m_t, core.v_t = moments.get("m"), moments.get("v")
        elif isinstance(core, FedAvgM):
            core.momentum_vector = list(moments.get("velocity", {}).values()) or None
            core.current_arrays = None  # it takes them from the next round


def _check_option(kind: type[Strategy], option: str, value: Any) -> None:
    defaults = {name: each.default for name, each in inspect.signature(kind).parameters.items()}
    numeric = [name for name, default in defaults.items() if isinstance(default, int | float)]
    label = option.replace("_", "-")
    if option not in numeric:
        known = ", ".join(numeric).replace("_", "-")
        raise SettingsError(f"{kind.__name__} has no option {label}; it takes {known}")
    is_count = isinstance(defaults[option], int)
    if type(value) not in ((int,) if is_count else (int, float)) or not 0 <= value < math.inf:
        wanted = "a whole number" if is_count else "a number"
        raise SettingsError(f"{label} must be {wanted} of at least 0, not {value!r}")
    if option.startswith("fraction_") and value > 1:
        raise SettingsError(f"{label} must be at most 1, not {value!r}")


def choose_strategy(choice: Strategy | str | None, options: Mapping[str, Any]) -> Aggregator:
    if isinstance(choice, Strategy):
        if options:
            raise SettingsError("strategy-options go with a strategy's name, not with an object")
        return Aggregator(choice)
    by_name = {name.lower(): getattr(stock, name) for name in NAMES}
    name = NAMES[0] if choice is None else choice
    if not isinstance(name, str) or name.lower() not in by_name:
        raise SettingsError(
            f"unknown strategy {name!r}; choose from {', '.join(NAMES)}, or pass an object such as "
            "FedAvg() to make_server_app"
        )
    kind: type[Strategy] = by_name[name.lower()]
    for option, value in options.items():
        _check_option(kind, option, value)
    presets, in_strides = PRESETS, {}
    if "eta" not in options:
        presets = presets | SHORT_MOMENTUM.get(kind.__name__, {})
        factors = IN_STRIDES.get(kind.__name__, {})
        in_strides = {option: factors[option] for option in factors if option not in options}
    # Flower's MultiKrum selects one reply, which makes it Krum.
    selects_all_sound = kind is stock.MultiKrum and "num_nodes_to_select" not in options
    try:
        return Aggregator(kind(**{**presets, **options}), in_strides, selects_all_sound)
    except ValueError as error:
        raise SettingsError(f"{kind.__name__}: {error}") from None
