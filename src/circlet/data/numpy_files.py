"""Data in .npz and .npy files. Nothing is ever unpickled."""

from functools import partial
from pathlib import Path

from circlet.data.archives import from_archive
from circlet.data.dataset import Dataset, Split
from circlet.errors import DataError
from circlet.files import PathLike
from circlet.ir import Model

ZIP, NPY = b"PK\x03\x04", b"\x93NUMPY"


def read_numpy(path: PathLike, model: Model | None) -> Dataset:
    import zipfile

    from circlet.data.mapping import map_copy, read_member
    from circlet.unzipping import ZIP_ERRORS

    try:
        with Path(path).open("rb") as file:
            start = file.read(len(NPY))
            if not start.startswith((NPY, ZIP)):
                raise DataError(f"{path} is not a NumPy .npz or .npy file")
            if start == NPY:
                file.seek(0)
                inputs = map_copy(file, Path(path).stat().st_size, path)
                return Dataset(str(path), Split(inputs, None), None)
            with zipfile.ZipFile(file) as archive:
                readers = {
                    member.filename.removesuffix(".npy"): partial(
                        read_member, archive, path, member
                    )
                    for member in archive.infolist()
                }
                return from_archive(readers, str(path), model)
    except ZIP_ERRORS as error:
        raise DataError(f"{path} is damaged, or holds more than plain arrays: {error}") from error
