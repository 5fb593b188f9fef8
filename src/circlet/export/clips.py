"""Data for an export that holds clips of sound, in the place of their features."""

from typing import Any

import numpy as np

from circlet.data.front_ends import front_end_in_c
from circlet.data.front_ends.base import FULL_SCALE, as_int16
from circlet.data.sound import Hearing
from circlet.data.spool import converted
from circlet.ir import Array, Model
from circlet.support.errors import DataError

Pair = tuple[Any, Any]
LOUDEST = 2
"""Resampling overshoots a little. Floats beyond this are in another unit."""


def clips_in(model: Model, pair: Pair) -> Array | None:
    """No input that these front ends feed has the length of a clip."""
    front_end = front_end_in_c(model)
    x = pair[0] if isinstance(pair, tuple | list) and pair else None
    if front_end and isinstance(x, np.ndarray) and x.shape[1:] == (front_end.samples,):
        return x
    return None


def microphone_samples(clips: Array) -> Array:
    if clips.dtype == np.int16:
        return clips
    if clips.dtype.kind != "f" or not abs(clips).max(initial=0) <= LOUDEST:
        raise DataError("clips of sound must be int16, or finite floats in -1 to 1")
    return as_int16(clips)


def as_features(model: Model, pair: Pair) -> Pair:
    """Other data stays as it is."""
    clips, front_end = clips_in(model, pair), front_end_in_c(model)
    if clips is None or front_end is None:
        return pair
    hearing = Hearing(front_end, model.card.input(0).scaling)
    x = converted(clips, lambda some: hearing.inputs(microphone_samples(some) / FULL_SCALE))
    return x, pair[1]
