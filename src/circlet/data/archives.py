"""Finding the inputs and targets among named arrays, as .npz and HDF5 files hold them."""

import itertools
import logging
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from circlet.data.dataset import Dataset, Split
from circlet.errors import DataError
from circlet.ir import Array, Model, Tensor

Archive = Mapping[str, Callable[[], Array]]
CLASS_KEYS = ("classes", "class_names")
HELD_OUT = ("_test", "_val", "_valid", "_validation")

log = logging.getLogger("circlet")


def _arrays(
    archive: Archive, letter: str, suffix: str, tensors: Sequence[Tensor]
) -> Array | list[Array] | None:
    named = [tensor.name + suffix for tensor in tensors]
    if len(named) > 1 and all(key in archive for key in named):
        return [archive[key]() for key in named]
    keys = {key.lower(): key for key in archive}
    if letter + suffix in keys:
        return archive[keys[letter + suffix]]()
    if len(named) == 1 and named[0] in archive:
        return archive[named[0]]()
    numbered = (f"{letter}{index}{suffix}" for index in itertools.count())
    found = itertools.takewhile(keys.__contains__, numbered)
    return [archive[keys[key]]() for key in found] or None


def _split(archive: Archive, suffix: str, model: Model | None) -> Split | None:
    inputs, outputs = (model.inputs, model.outputs) if model else ([], [])
    x = _arrays(archive, "x", suffix, inputs)
    return None if x is None else Split(x, _arrays(archive, "y", suffix, outputs))


def _class_names(archive: Archive) -> tuple[str, ...] | None:
    for key in filter(archive.__contains__, CLASS_KEYS):
        if (names := archive[key]()).dtype.kind in "US" and names.ndim == 1:
            return tuple(as_text(names).tolist())
    return None


def as_text(array: Array) -> Array:
    return np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array


def from_archive(archive: Archive, path: str, model: Model | None) -> Dataset:
    train = _split(archive, "_train", model) or _split(archive, "", model)
    held_out = [split for suffix in HELD_OUT if (split := _split(archive, suffix, model))]
    test = held_out[0] if held_out else None
    if len(held_out) > 1:
        log.warning("Skipped the validation arrays in %s, since it has test data", path)
    if train is None and test is None:
        names = f"; or the inputs by name: {[t.name for t in model.inputs]}" if model else ""
        raise DataError(
            f"{path} holds {', '.join(archive) or 'nothing'}; expected x and y, or x_train, "
            f"y_train, x_test and y_test{names}"
        )
    spare = [key for key in archive if key.lower().startswith(("label", "target"))]
    if spare and all(split.y is None for split in (train, test) if split):
        log.warning("Skipped %r in %s; labels are called y, or y_train and y_test", spare[0], path)
    return Dataset(path, train, test, _class_names(archive))
