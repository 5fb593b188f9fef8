"""Noticing a log in another unit than the model was tuned on, such as g for mg."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from circlet.data.readers.logs.rows import Stretch
from circlet.data.spool import read_rows
from circlet.ir import Array, InputCard, Scaling
from circlet.support.errors import DataError, setting

FAR = 30
WINDOWS_LOOKED_AT, FEW = 256, 0.1
STEADY_SHARE = 0.25
"""An offset of this share of the values' size, in nearly every window, stays there at rest, as
gravity does."""


class Sizes(NamedTuple):
    """Root mean squares of the raw values, for windows from all over some logs."""

    whole: Array
    steady: Array
    """Of the channels' means."""

    @classmethod
    def of(cls, values: Array, stretches: Sequence[Stretch], window: int) -> "Sizes":
        starts = np.concatenate([range(s.start, s.stop - window + 1, window) for s in stretches])
        whole, steady = [], []
        for start in starts[:: len(starts) // WINDOWS_LOOKED_AT + 1].tolist():
            rows = read_rows(values, slice(start, start + window)).astype(np.float64)
            whole.append(np.square(rows).mean())
            steady.append(np.square(rows.mean(0)).mean())
        return cls(np.sqrt(whole), np.sqrt(steady))

    def for_card(self) -> tuple[float, ...] | None:
        size, steady = np.sqrt(np.square(self.whole).mean()), np.quantile(self.steady, FEW)
        if not 0 < size < np.inf:
            return None
        return float(f"{size:.3g}"), float(f"{steady:.3g}") if steady > STEADY_SHARE * size else 0.0


def check_unit(sizes: Sizes, card: InputCard, path: str) -> None:
    """Small values prove nothing for a sensor without a steady offset, which may be at rest."""
    if card.raw_sizes is None or len(card.raw_sizes) != 2:
        return
    usual, steady = card.raw_sizes
    low, high = np.quantile(sizes.whole, [FEW, 1 - FEW])
    if not (low > FAR * usual > 0 or 0 < FAR * high < steady):
        return
    size = float(np.median(sizes.whole[sizes.whole > 0]))
    factor = 10.0 ** round(np.log10(usual / size))
    raise DataError(
        f"{path} has values of about {size:.3g}, but the model was tuned on values of about "
        f"{usual:.3g}, so it seems to be in another unit. Convert it, or say how to scale it, as "
        f"with {_flags(card, factor)}; if it is right as it is, give {_flags(card, 1)}"
    )


def _flags(card: InputCard, factor: float) -> str:
    """The card's scaling, for values that are multiplied by the factor first."""
    scaling = card.scaling or Scaling()
    parts = {"scale": tuple(factor * each for each in scaling.scale)}
    for name in ("mean", "std"):
        if getattr(scaling, name) != getattr(Scaling(), name):
            parts[name] = getattr(scaling, name)
    return " ".join(
        setting(name, ",".join(f"{v:.9g}" for v in numbers), python=f"{name}={list(numbers)}")
        for name, numbers in parts.items()
    )
