"""Telling the kinds of data apart, and fitting what was read to a model."""

import contextlib
import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from circlet.data import hdf5, raw
from circlet.data.dataset import Dataset, Split
from circlet.data.labels import known_names, with_classes
from circlet.data.numpy_files import NPY, ZIP, read_numpy
from circlet.data.scaling import Scaling, warn_of_range
from circlet.data.spool import converted
from circlet.errors import DataError, SettingsError
from circlet.files import PathLike
from circlet.ir import Array, Model, Tensor
from circlet.ir.mapped_file import open_unchanging
from circlet.ir.model import check_is_model

Numbers = float | Sequence[float] | None
MOST_COLOURS = 4
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm")

log = logging.getLogger("circlet")


@dataclass(frozen=True)
class Reading:
    """How to read data; see `load_data`."""

    label: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    scale: Numbers = None
    mean: Numbers = None
    std: Numbers = None

    def scaling(self) -> Scaling | None:
        values = self.scale, self.mean, self.std
        return None if all(value is None for value in values) else Scaling.of(*values)


def load_data(
    path: PathLike,
    model: Model | None = None,
    *,
    label: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    class_names: Sequence[str] | None = None,
    scale: Numbers = None,
    mean: Numbers = None,
    std: Numbers = None,
) -> Dataset:
    """Read NumPy, HDF5, raw, CSV or TSV data, or a folder of images. The content decides.

    The model gives the shapes, the names of the inputs, and the order of the classes.
    """
    if model is not None:
        check_is_model(model)
    known = known_names(model, class_names)
    reading = Reading(label, decimal, encoding, scale, mean, std)
    return with_classes(read_data(path, model, reading), model, known)


def read_data(path: PathLike, model: Model | None, reading: Reading) -> Dataset:
    """With the labels as the file has them."""
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"expected the path of some data, not a {type(path).__name__}")
    try:
        with open_unchanging(path) if Path(path).is_file() else contextlib.nullcontext():
            data = _read(Path(path), model, reading)
    except OSError as error:
        raise DataError(f"cannot read the data {path}: {error.strerror or error}") from error
    if model:
        for array, tensor in _paired(data.train or data.test, model):
            warn_of_range(array, tensor, model.graph)
    return data


def _kind_of(path: Path) -> str:
    if path.is_dir():
        return "raw" if raw.raw_inputs(path, "train") or raw.raw_inputs(path, "test") else "images"
    if path.exists() and not path.is_file():
        raise DataError(f"{path} is a pipe or a device, but data is read more than once")
    with path.open("rb") as file:
        start, suffix = file.read(hdf5.LONGEST_PREAMBLE + len(hdf5.SIGNATURE)), path.suffix.lower()
    if start.startswith((NPY, ZIP)) or suffix in (".npy", ".npz"):
        return "numpy"
    if hdf5.is_hdf5(start):
        return "hdf5"
    if suffix in IMAGE_SUFFIXES:
        return "images"
    return "raw" if suffix in raw.SUFFIXES else "table"


def _read(path: Path, model: Model | None, reading: Reading) -> Dataset:
    scaling, kind = reading.scaling(), _kind_of(path)
    drops_labels = kind != "table" and reading.label == "none"
    for_tables = None if drops_labels else reading.label, reading.decimal, reading.encoding
    if kind == "table":
        from circlet.data.tables import read_table

        data = read_table(path, model, *for_tables)
    elif any(setting is not None for setting in for_tables):
        raise SettingsError(f"label, decimal and encoding are for tables, and {path} is none")
    elif kind == "images":
        from circlet.data.images import read_images

        data, scaling = read_images(path, model, scaling), None
    else:
        data = {"numpy": read_numpy, "hdf5": hdf5.read_hdf5, "raw": raw.read_raw}[kind](path, model)
    data = data.mapped(lambda split: _shaped(split, model, path))
    data = data.mapped(lambda split: _scaled(split, scaling)) if scaling else data
    return data.without_labels() if drops_labels else data


def _paired(split: Split | None, model: Model | None) -> list[tuple[Array, Tensor]]:
    """Nothing if the counts differ, which whatever takes the data will say."""
    if split is None or model is None:
        return []
    arrays = split.x if isinstance(split.x, list) else [split.x]
    return list(zip(arrays, model.inputs, strict=True)) if len(arrays) == len(model.inputs) else []


def _unflattened(array: Array, tensor: Tensor, path: Path) -> Array:
    sample = tensor.shape[1:]
    sizes = [size for size in sample if size > 1]
    if array.shape[1:] != (math.prod(sample),) or len(sizes) < 2 or any(tensor.unknown_axes):
        return array
    if len(sizes) > 2:
        raise DataError(
            f"{path} has flat rows of {array.shape[1]} values, which could fill {sample} pixel by "
            "pixel or channel by channel; save the samples in that shape"
        )
    log.info("Reading each row as %d groups of %d values", *sizes)
    return array.reshape(len(array), *sample)


def _shaped(split: Split, model: Model | None, path: Path) -> Split:
    arrays = [_unflattened(array, tensor, path) for array, tensor in _paired(split, model)]
    return split._replace(x=arrays if len(arrays) > 1 else arrays[0]) if arrays else split


def _scaled(split: Split, scaling: Scaling) -> Split:
    """Only the first input."""
    first, *others = split.x if isinstance(split.x, list) else [split.x]
    if first.dtype.kind not in "fiub" or not first.ndim:
        raise DataError(f"values of type {first.dtype} and shape {first.shape} cannot be scaled")
    is_channels_first = first.ndim == 4 and first.shape[1] <= MOST_COLOURS < first.shape[3]
    first = converted(first, lambda rows: scaling.applied(rows, -3 if is_channels_first else -1))
    return split._replace(x=[first, *others] if others else np.asanyarray(first))
