"""Telling the kinds of files apart, and reading each into a Dataset."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from circlet.data.dataset import Dataset
from circlet.data.labels import known_names, with_classes
from circlet.data.names import Skipped, listed
from circlet.data.preprocessing import Scaling, scaled, shaped, warn_of_ranges
from circlet.data.readers import photos
from circlet.data.readers.array_files import (
    HDF5,
    LONGEST_PREAMBLE,
    NPY,
    RAW_PREFIXES,
    RAW_SUFFIXES,
    ZIP,
    is_hdf5,
    npy_files,
    raw_inputs,
    read_hdf5,
    read_numpy,
    read_raw,
    read_safetensors,
)
from circlet.formats.weights.safetensors_file import is_safetensors
from circlet.ir import Model
from circlet.ir.blocks import open_unchanging
from circlet.ir.model import check_is_model
from circlet.support.errors import DataError, SettingsError, setting
from circlet.support.files import PathLike

Numbers = float | Sequence[float] | None
ARCHIVE_READERS = {"numpy": read_numpy, "hdf5": read_hdf5, "safetensors": read_safetensors}
DATA_SUFFIXES = (".csv", ".tsv", ".xlsx", ".npz", ".h5", ".hdf5", ".safetensors")
OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an Excel file of the old or the encrypted kind; save it as .xlsx or CSV",
    b"PAR1": "a Parquet file; save it as CSV or .npz",
    b"\x1f\x8b": "compressed; unpack it",
    b"MATLAB 5": "a MATLAB file of the old kind; save it with -v7.3, or as .npz",
}


@dataclass(frozen=True)
class Reading:
    """How to read data; see `load_data`."""

    label: str | None = None
    skip: str | Sequence[str] | None = None
    class_names: Sequence[str] | None = None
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
    skip: str | Sequence[str] | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    class_names: Sequence[str] | None = None,
    scale: Numbers = None,
    mean: Numbers = None,
    std: Numbers = None,
) -> Dataset:
    """Read arrays, a table, raw files or a folder of images. The content decides.

    The model gives the shapes, the names of the inputs, and the order of the classes.
    """
    if model is not None:
        check_is_model(model)
    known = known_names(model, class_names)
    reading = Reading(label, skip, known, decimal, encoding, scale, mean, std)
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
        warn_of_ranges(data.parts[0], model)
    return data


def _kind_of_folder(path: Path, skip: Skipped) -> str:
    if any(raw_inputs(path, prefix) for prefix in RAW_PREFIXES):
        return "raw"
    if any(photos.is_photo_by_name(each) and not skip.has(each.name) for each in path.rglob("*")):
        return "images"
    if npy_files(path):
        return "numpy"
    files = sorted(each.name for each in path.iterdir() if each.suffix in DATA_SUFFIXES)
    if files and not any(each.is_dir() for each in path.iterdir()):
        raise DataError(f"{path} holds no images; name one of its files: {listed(files)}")
    return "images"


def _kind_of(path: Path, skip: Skipped) -> str:
    from circlet.data.readers.tables.cells import is_workbook

    if path.is_dir():
        return _kind_of_folder(path, skip)
    if path.exists() and not path.is_file():
        raise DataError(f"{path} is a pipe or a device, but data is read more than once")
    with path.open("rb") as file:
        start, suffix = file.read(LONGEST_PREAMBLE + len(HDF5)), path.suffix.lower()
    if start.startswith(ZIP) and is_workbook(path):
        return "table"
    if start.startswith((NPY, ZIP)) or suffix in (".npy", ".npz"):
        return "numpy"
    if is_hdf5(start):
        return "hdf5"
    if photos.is_photo_by_name(path):
        return "images"
    if suffix in RAW_SUFFIXES:
        return "raw"
    if is_safetensors(start):
        return "safetensors"
    for signature, advice in OTHER_FORMATS.items():
        if start.startswith(signature):
            raise DataError(f"{path} is {advice}")
    return "table"


def _read(path: Path, model: Model | None, reading: Reading) -> Dataset:
    scaling, skip = reading.scaling(), Skipped(reading.skip)
    kind = _kind_of(path, skip)
    label = None if reading.label is None else str(reading.label)
    if kind == "table":
        from circlet.data.readers.tables import read_table

        data = read_table(path, model, label, skip, reading.decimal, reading.encoding)
    elif reading.decimal is not None or reading.encoding is not None:
        raise SettingsError(
            f"{setting('decimal')} and {setting('encoding')} are for tables, and {path} is none"
        )
    elif kind in ARCHIVE_READERS:
        data = ARCHIVE_READERS[kind](path, model, label, skip)
    elif label not in (None, "none"):
        raise SettingsError(
            f"{setting('label')} names a column or an array, and {path} has neither"
        )
    elif kind == "images":
        from circlet.data.readers.image_folders import read_images

        names = reading.class_names or (model and model.class_names) or ()
        data, scaling = read_images(path, model, scaling, names, skip), None
    else:
        data = read_raw(path, model, skip)
    skip.check_all_met(path)
    data = data.mapped(lambda split: shaped(split, model, path))
    data = data.mapped(lambda split: scaled(split, scaling)) if scaling else data
    return data.without_labels() if label == "none" and kind != "table" else data
