"""The optimizers' settings, and how their learning rate changes over a run."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, ClassVar

from circlet.compiler import UpdateRule
from circlet.support.arguments import finite_number
from circlet.support.errors import SettingsError, setting

FLOAT32_MAX = 3.4e38
FLOAT32_TINY = 1.2e-38
MOMENTS = ("m", "v")

# Each setting's lowest value, the value it must stay below, and that range in words.
FRACTION = (0.0, 1.0, "at least 0 and below 1")
POSITIVE = (FLOAT32_TINY, FLOAT32_MAX, "above 0")
NOT_NEGATIVE = (0.0, FLOAT32_MAX, "at least 0")
RANGES = {
    "lr": NOT_NEGATIVE,
    "momentum": FRACTION,
    "beta1": FRACTION,
    "beta2": FRACTION,
    "eps": POSITIVE,
    "weight_decay": NOT_NEGATIVE,
    "blank_size": NOT_NEGATIVE,
}

Shape = Callable[[float, float], float]
"""From the epochs done and the epochs in all, both without the warm-up, to a factor."""

STEP_SCHEDULE = re.compile(r"step:(\d{1,9})(?::(0?\.\d+))?")
STEP_FACTOR = 0.1
SCHEDULES: dict[str, Shape] = {
    "constant": lambda done, epochs: 1.0,
    "cosine": lambda done, epochs: (1 + math.cos(math.pi * done / epochs)) / 2,
    "step": lambda done, epochs: STEP_FACTOR ** ((2 * done >= epochs) + (4 * done >= 3 * epochs)),
}


@dataclass(frozen=True)
class Optimizer:
    lr: float = 1e-3

    name: ClassVar[str]

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            low, high, words = RANGES[field.name]
            if not isinstance(value, Real) or math.isnan(value) or not low <= float(value) < high:
                raise SettingsError(
                    f"{setting(field.name)} must be a finite number {words}, not {value!r}"
                )
            object.__setattr__(self, field.name, float(value))

    def rule(self, averaged_over: int) -> UpdateRule:
        """The update, for gradients that are means over that many samples."""
        raise NotImplementedError


@dataclass(frozen=True)
class SGD(Optimizer):
    """velocity = momentum * velocity + gradient; w -= lr * (velocity + weight_decay * w)."""

    momentum: float = 0.0
    weight_decay: float = 0.0

    name = "sgd"

    def rule(self, averaged_over: int) -> UpdateRule:
        attrs = {"momentum": self.momentum, "weight_decay": self.weight_decay}
        return UpdateRule("sgd", attrs, ("velocity",) if self.momentum else ())


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam as Keras and onert have it: `eps` joins the root of the uncorrected second moment."""

    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-7

    name = "adam"

    def _attrs(self) -> dict[str, Any]:
        rates = {"rate1": 1 - self.beta1, "rate2": 1 - self.beta2}
        return {**rates, "epsilon": self.eps, "root_epsilon": 0.0, "weight_decay": 0.0}

    def rule(self, averaged_over: int) -> UpdateRule:
        return UpdateRule("adam", self._attrs(), MOMENTS)


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam, with every trained weight also shrinking by lr * weight_decay of itself each step."""

    weight_decay: float = 0.01

    name = "adamw"

    def _attrs(self) -> dict[str, Any]:
        return super()._attrs() | {"weight_decay": self.weight_decay}


@dataclass(frozen=True)
class OnertMicroAdam(Adam):
    """Adam as onert-micro has it: on summed gradients, with `eps` inside the corrected root."""

    name = "onert-micro-adam"

    def rule(self, averaged_over: int) -> UpdateRule:
        # The floor keeps it from being flushed to zero once the kernel has scaled it.
        inside = max(self.eps / averaged_over**2, FLOAT32_TINY * 1e6)
        return UpdateRule("adam", self._attrs() | {"epsilon": 0.0, "root_epsilon": inside}, MOMENTS)


@dataclass(frozen=True)
class RelativeAdam(Adam):
    """Adam for networks whose BatchNorm is folded in: `lr` is a share of each channel's size, and
    most of what would move all of a channel's weights the same way is left out."""

    lr: float = 2e-3
    blank_size: float = 0.0
    """The size that a layer of zeros is taken to have. With 0, one over the root of its inputs."""

    name = "relative-adam"

    def rule(self, averaged_over: int) -> UpdateRule:
        attrs = {"rate1": 1 - self.beta1, "rate2": 1 - self.beta2, "epsilon": self.eps}
        return UpdateRule("relative_adam", attrs, MOMENTS)


OPTIMIZERS: dict[str, type[Optimizer]] = {
    kind.name: kind for kind in (SGD, Adam, AdamW, RelativeAdam, OnertMicroAdam)
}


def optimizer_class(name: Any) -> type[Optimizer]:
    if not isinstance(name, str) or name.lower() not in OPTIMIZERS:
        raise SettingsError(
            f"unknown optimizer {name!r}; choose from {', '.join(OPTIMIZERS)}, or pass one such "
            "as circlet.Adam(lr=1e-3)"
        )
    return OPTIMIZERS[name.lower()]


def _shape_of(given: Any) -> Shape:
    if callable(given):
        return lambda done, epochs: finite_number("a schedule's factor", given(done, epochs))
    if isinstance(given, str) and given in SCHEDULES:
        return SCHEDULES[given]
    if isinstance(given, str) and (match := STEP_SCHEDULE.fullmatch(given)) and int(match[1]):
        every, factor = int(match[1]), float(match[2] or STEP_FACTOR)
        return lambda done, epochs: float(factor ** (done // every))
    raise SettingsError(
        f"unknown schedule {given!r}; choose from {', '.join(SCHEDULES)}, step:EPOCHS and "
        "step:EPOCHS:FACTOR, with a factor below 1"
    )


class RateSchedule:
    """It depends only on how far the run has come, so a resumed run follows it too."""

    def __init__(self, shape: Any, warmup: Any, epochs: int) -> None:
        self._shape, self._epochs = _shape_of("constant" if shape is None else shape), epochs
        self._warmup = finite_number("warmup", warmup)
        if 0 < epochs <= self._warmup:
            raise SettingsError(
                f"{setting('warmup')} is in epochs, and must be below the run's {epochs}"
            )

    def factor(self, start: float, end: float) -> float:
        """For the step between those points of the run, in epochs."""
        if start < self._warmup:
            return min(end / self._warmup, 1.0)
        return self._shape(start - self._warmup, self._epochs - self._warmup)
