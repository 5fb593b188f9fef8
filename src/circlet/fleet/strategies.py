"""Flower's stock strategies, by name."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

from flwr.serverapp import strategy as stock
from flwr.serverapp.strategy import Strategy

from circlet.errors import SettingsError
from circlet.fleet.aggregator import Aggregator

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
