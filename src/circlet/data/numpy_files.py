"""Data in .npz and .npy files. Nothing is ever unpickled."""

import itertools
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from circlet.data.dataset import Dataset, Split
from circlet.errors import DataError
from circlet.files import PathLike
from circlet.ir import Array

ZIP, NPY = b"PK", b"\x93NUMPY"
Archive = Mapping[str, Callable[[], Array]]


def load_data(path: PathLike) -> Dataset:
    """Read an .npy of inputs; or an .npz with x and y, or x_train, y_train, x_test and y_test.

    Several inputs or outputs are numbered from 0: x0, x1, or x0_train, x1_train.
    """
    import zipfile

    from circlet.archives import ZIP_ERRORS
    from circlet.data.mapping import map_array, read_member

    try:
        with Path(path).open("rb") as file:
            start = file.read(len(NPY))
            if start == NPY:
                inputs = map_array(file, 0, Path(path).stat().st_size)
                return Dataset(str(path), Split(inputs, None), None)
            if not start.startswith(ZIP):
                raise DataError(f"{path} is not a NumPy .npz or .npy file")
            with zipfile.ZipFile(file) as archive:
                readers = {
                    member.filename.removesuffix(".npy"): partial(
                        read_member, archive, file, member
                    )
                    for member in archive.infolist()
                }
                return _from_archive(readers, str(path))
    except OSError as error:
        raise DataError(f"cannot read the data {path}: {error.strerror or error}") from error
    except ZIP_ERRORS as error:
        raise DataError(f"{path} is damaged, or holds more than plain arrays: {error}") from error


def _arrays(archive: Archive, letter: str, suffix: str) -> Array | list[Array] | None:
    keys = {key.lower(): key for key in archive}
    if letter + suffix in keys:
        return archive[keys[letter + suffix]]()
    numbered = (f"{letter}{index}{suffix}" for index in itertools.count())
    return [
        archive[keys[key]]() for key in itertools.takewhile(keys.__contains__, numbered)
    ] or None


def _split(archive: Archive, suffix: str) -> Split | None:
    x = _arrays(archive, "x", suffix)
    return None if x is None else Split(x, _arrays(archive, "y", suffix))


def _from_archive(archive: Archive, path: str) -> Dataset:
    train, test = _split(archive, "_train") or _split(archive, ""), _split(archive, "_test")
    if train is None and test is None:
        raise DataError(
            f"{path} holds {', '.join(archive) or 'nothing'}; expected x and y, or x_train, "
            "y_train, x_test and y_test"
        )
    return Dataset(path, train, test)
