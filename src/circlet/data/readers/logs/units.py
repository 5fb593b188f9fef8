"""Noticing a log in another unit than the model was tuned on, such as g for mg."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from circlet.data.preprocessing import as_flags
from circlet.data.readers.logs.rows import Stretch
from circlet.data.spool import read_rows
from circlet.ir import Array, InputCard, Scaling
from circlet.support.errors import DataError

FAR, QUIETER = 30, 3
"""Factors on the usual size of the values, and on their size in the quietest windows."""
WINDOWS_LOOKED_AT, FEW, FEWEST = 256, 0.1, 0.01


def window_sizes(values: Array, stretches: Sequence[Stretch], window: int) -> Array:
    """Root mean squares of the raw values, from all over some logs. Zeros have no unit."""
    starts = np.concatenate([range(s.start, s.stop - window + 1, window) for s in stretches])
    chosen = starts[:: len(starts) // WINDOWS_LOOKED_AT + 1].tolist()
    windows = (read_rows(values, slice(start, start + window)) for start in chosen)
    sizes = np.sqrt([np.square(rows, dtype=np.float64).mean() for rows in windows])
    return np.asarray(sizes[sizes > 0])


def sizes_for_card(sizes: Array) -> tuple[float, ...] | None:
    if not len(sizes):
        return None
    usual, quietest = np.sqrt(np.square(sizes).mean()), np.quantile(sizes, FEWEST, method="lower")
    return float(f"{usual:.3g}"), float(f"{quietest:.3g}")


def check_unit(sizes: Array, card: InputCard, path: str) -> None:
    """Small values may be a sensor at rest, unless the model has never seen any so small."""
    if card.raw_sizes is None or len(card.raw_sizes) != 2 or not len(sizes):
        return
    usual, quietest = card.raw_sizes
    low, high = np.quantile(sizes, [FEW, 1 - FEW])
    is_too_small = FAR * high < usual and QUIETER * low < quietest
    if not (low > FAR * usual > 0 or is_too_small):
        return
    size = float(np.sqrt(np.square(sizes).mean()))
    factor, scaling = 10.0 ** round(np.log10(usual / size)), card.scaling or Scaling()
    converting = replace(scaling, scale=tuple(factor * each for each in scaling.scale))
    raise DataError(
        f"{path} has values of about {size:.3g}, but the model was tuned on values of about "
        f"{usual:.3g}, so it seems to be in another unit. Convert it, or say how to scale it, as "
        f"with {as_flags(converting)}; if it is right as it is, give {as_flags(scaling)}"
    )
