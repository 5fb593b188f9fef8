"""ONE's raw files: bare samples in the model's own types, as in train.input.1000.bin."""

import math
from pathlib import Path

import numpy as np

from circlet.data.dataset import Dataset, Split
from circlet.data.names import TEST, TRAIN, VALIDATION, Skipped, listed
from circlet.ir import FLOAT32, Array, Model, Shape
from circlet.support.errors import DataError, setting

SUFFIXES = (".bin", ".raw")
PREFIXES = {"train": TRAIN, "val": VALIDATION, "test": TEST}


def raw_inputs(folder: Path, part: str) -> list[Path]:
    return sorted(path for path in folder.glob(f"{part}.input*") if path.suffix in SUFFIXES)


def targets_for(path: Path) -> Path:
    return path.with_name(path.name.replace("input", "output"))


def _samples(path: Path, dtype: np.dtype[np.generic], shape: Shape) -> Array:
    from circlet.data.readers.array_files import map_bytes

    content = map_bytes(path)
    size, each = content.size, math.prod(shape) * dtype.itemsize
    if not size or not each or size % each:
        raise DataError(f"{path} has {size:,} bytes, which are not {dtype} samples of {shape}")
    return content.view(dtype).reshape(size // each, *shape)


def _split(path: Path, model: Model | None) -> Split:
    if model is None or len(model.inputs) != 1:
        raise DataError(f"{path} is raw, so its shape has to come from a model with one input")
    x = _samples(path, model.inputs[0].dtype, model.inputs[0].shape[1:])
    expected = targets_for(path)
    if expected == path or not expected.exists():
        return Split(x, None)
    y = _samples(expected, FLOAT32, model.outputs[0].shape[1:])
    if len(y) != len(x):
        raise DataError(f"{path} holds {len(x):,} samples, but {expected.name} holds {len(y):,}")
    return Split(x, y)


def _check_all_used(folder: Path, inputs: list[Path], skip: Skipped) -> None:
    names = {name for path in inputs for name in (path.name, targets_for(path).name)}
    files = (path.name for path in folder.glob("[!.]*") if path.suffix in SUFFIXES)
    if spare := sorted(name for name in files if name not in names and not skip.has(name)):
        raise DataError(
            f"{folder} also holds {listed(spare)}; name outputs like their inputs, or leave "
            f"files out with {setting('skip', ...)}"
        )


def read_raw(path: Path, model: Model | None, skip: Skipped) -> Dataset:
    if not path.is_dir():
        return Dataset(str(path), _split(path, model), None)
    found = {
        part: [file for file in raw_inputs(path, prefix) if not skip.has(file.name)]
        for prefix, part in PREFIXES.items()
    }
    if several := next((files for files in found.values() if len(files) > 1), None):
        raise DataError(f"{path} holds {' and '.join(file.name for file in several)}; name one")
    inputs = {part: files[0] for part, files in found.items() if files}
    if not inputs:
        raise DataError(f"{path} holds no inputs besides those that are skipped")
    _check_all_used(path, list(inputs.values()), skip)
    return Dataset.of(str(path), {part: _split(file, model) for part, file in inputs.items()})
