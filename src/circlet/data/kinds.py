"""Telling the kinds of data apart, by their content."""

from pathlib import Path

from circlet.analysis.language import text_inputs
from circlet.analysis.segmenter import map_size
from circlet.data.names import JSON_LINES_SUFFIXES, TABLE_SUFFIXES, Skipped, listed
from circlet.data.readers import photos, recordings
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
)
from circlet.formats.weights.safetensors_file import is_safetensors
from circlet.ir import Model
from circlet.support.errors import DataError

DATA_SUFFIXES = (*TABLE_SUFFIXES, ".npz", ".h5", ".hdf5", ".safetensors")
OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an Excel file of the old or the encrypted kind; save it as .xlsx or CSV",
    b"PAR1": "a Parquet file; save it as CSV or .npz",
    b"\x1f\x8b": "compressed; unpack it",
    b"MATLAB 5": "a MATLAB file of the old kind; save it with -v7.3, or as .npz",
}


def _holds_boxes(path: Path, skip: Skipped) -> bool:
    """Whether it has annotations of Pascal VOC, COCO or YOLO. Only a few files are opened."""
    from circlet.data.readers.boxes.formats import has_annotations

    try:
        return has_annotations(path, skip)
    except OSError:  # reading it will say why
        return False


def kind_of_annotated(
    path: Path, model: Model | None, skip: Skipped, uses_labels: bool = True
) -> str | None:
    """For pictures whose labels are in other files. A classifier takes no notice of those."""
    if path.is_dir():
        outputs = model.outputs if model else ()
        if len(outputs) == 1 and sum(size > 1 for size in outputs[0].shape[1:]) < 2:
            return None
        if not uses_labels and not any(each.is_dir() for each in path.iterdir()):
            return None
        if model and map_size(model.graph):
            from circlet.data.readers.masks import has_masks

            if has_masks(path, skip):
                return "masks"
    elif path.suffix.lower() not in (".json", ".yaml", ".yml"):
        return None
    return "boxes" if _holds_boxes(path, skip) else None


def _data_files(folder: Path) -> list[str]:
    return sorted(each.name for each in folder.iterdir() if each.suffix in DATA_SUFFIXES)


def not_one_file(folder: Path, wanted: str) -> DataError:
    files = f": {listed(names)}" if (names := _data_files(folder)) else ""
    return DataError(f"{folder} holds no {wanted}; name one of its files{files}")


def _is_mostly_tables(folder: Path, skip: Skipped) -> bool:
    """A table may also describe pictures or arrays, and a picture may be a plot of logs."""
    files = (each for each in folder.rglob("*") if not skip.has(each.name))
    lead = 0
    for path in files:
        suffix = path.suffix.lower()
        lead += (suffix in TABLE_SUFFIXES) - (photos.is_photo_by_name(path) or suffix == ".npy")
    return lead > 0


def _kind_of_folder(path: Path, skip: Skipped) -> str:
    from circlet.data.readers.sound_folders import holds_recordings

    if any(raw_inputs(path, prefix) for prefix in RAW_PREFIXES):
        return "raw"
    if holds_recordings(path, skip):
        return "sound"
    if _is_mostly_tables(path, skip):
        return "table"
    if any(photos.is_photo_by_name(each) and not skip.has(each.name) for each in path.rglob("*")):
        return "images"
    if npy_files(path):
        return "numpy"
    if _data_files(path) and not any(each.is_dir() for each in path.iterdir()):
        raise not_one_file(path, "images")
    return "images"


def kind_of(path: Path, skip: Skipped) -> str:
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
    if recordings.is_recording(path):
        return "sound"
    if suffix in RAW_SUFFIXES:
        return "raw"
    if is_safetensors(start):
        return "safetensors"
    for signature, advice in OTHER_FORMATS.items():
        if start.startswith(signature):
            raise DataError(f"{path} is {advice}")
    if suffix in JSON_LINES_SUFFIXES:
        raise DataError(f"{path} holds text, which is read only for a model that takes token ids")
    return "table"


def is_text(
    path: Path, model: Model, skip: Skipped, encoding: str | None, has_tokenizer: bool
) -> bool:
    """Only a model that takes token ids reads text, and it may be given the ids instead."""
    if text_inputs(model.graph) is None:
        return False
    if path.is_dir():
        if npy_files(path) or any(raw_inputs(path, prefix) for prefix in RAW_PREFIXES):
            return False
    elif path.suffix.lower() in JSON_LINES_SUFFIXES and path.is_file():
        return True
    elif kind_of(path, skip) != "table":
        return False
    from circlet.data.readers.texts import holds_text

    return has_tokenizer or holds_text(path, skip, encoding)
