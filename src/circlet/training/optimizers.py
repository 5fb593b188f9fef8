"""The optimizers' settings. Their state belongs to a Trainer."""

import math
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, ClassVar

from circlet.compiler import UpdateRule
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


OPTIMIZERS: dict[str, type[Optimizer]] = {
    kind.name: kind for kind in (SGD, Adam, AdamW, OnertMicroAdam)
}


def optimizer_class(name: Any) -> type[Optimizer]:
    if not isinstance(name, str) or name.lower() not in OPTIMIZERS:
        raise SettingsError(
            f"unknown optimizer {name!r}; choose from {', '.join(OPTIMIZERS)}, or pass one such "
            "as circlet.Adam(lr=1e-3)"
        )
    return OPTIMIZERS[name.lower()]
