"""Checks of numbers and switches. A `name` is a keyword, or words for the value."""

from numbers import Integral, Real
from typing import Any

import numpy as np

from circlet.support.errors import SettingsError, setting


def whole_number(name: str, value: Any, lowest: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < lowest:
        raise SettingsError(
            f"{setting(name)} must be a whole number of at least {lowest}, not {value!r}"
        )
    return int(value)


def finite_number(name: str, value: Any, below: float = 1e30) -> float:
    """From 0 up to `below`."""
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 <= float(value) < below:
        limit = f" and below {below:g}" if below < 1e30 else ""
        raise SettingsError(
            f"{setting(name)} must be a finite number of at least 0{limit}, not {value!r}"
        )
    return float(value)


def proper_fraction(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise SettingsError(f"{setting(name)} must be above 0 and below 1, not {value!r}")
    return float(value)


def check_switches(**switches: Any) -> None:
    """Text such as "no" would count as true."""
    for name, value in switches.items():
        if value is not None and not isinstance(value, bool | np.bool_):
            raise SettingsError(f"{setting(name)} must be True or False, not {value!r}")
