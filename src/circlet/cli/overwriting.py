"""Keeping what a command writes off the files that it reads."""

from collections.abc import Iterable
from pathlib import Path

from circlet.data.readers import raw
from circlet.data.readers.photos import is_photo_by_name
from circlet.ir import Model
from circlet.ir.model import files_of
from circlet.support.files import PathLike, check_spares


def _data_files(path: Path) -> list[Path]:
    """A folder may also hold an earlier run's results, which the next one replaces."""
    if not path.is_dir():
        return [path, raw.targets_for(path)] if path.suffix in raw.SUFFIXES else [path]
    found = (each for pattern in ("*", "*/*", "*/**/*") for each in path.glob(pattern))
    suffixes = (".npy", *raw.SUFFIXES)
    return [each for each in found if is_photo_by_name(each) or each.suffix.lower() in suffixes]


def check_output(
    output: Path,
    model: Model,
    data: Path | None = None,
    is_model: bool = False,
    **others: Iterable[PathLike | None],
) -> None:
    """An output that `is_model` may replace the model, and nothing else. `others` are by role."""
    check_spares(output, files_of(model, is_replaced=is_model))
    check_spares(output, {role: filter(None, paths) for role, paths in others.items()})
    if data and output.exists():
        check_spares(output, {"data": _data_files(data)})
