"""Seeing to it that nothing which a tool writes replaces one of its inputs."""

from collections.abc import Iterable
from pathlib import Path

from circlet.data.names import JSON_LINES_SUFFIXES, TABLE_SUFFIXES, parsed
from circlet.data.readers.array_files import RAW_SUFFIXES, raw_targets
from circlet.data.readers.photos import is_photo_by_name
from circlet.data.readers.recordings import is_recording_by_name
from circlet.formats.text_files import text_files
from circlet.ir import Model
from circlet.ir.model import files_of
from circlet.support.files import PathLike, check_spares


def _data_files(path: Path) -> list[Path]:
    """A folder may also hold an earlier run's results, which the next one replaces."""
    if not path.is_dir():
        return [path, raw_targets(path)] if path.suffix in RAW_SUFFIXES else [path]
    found = (each for pattern in ("*", "*/*", "*/**/*") for each in path.glob(pattern))
    suffixes = (".npy", ".xml", *RAW_SUFFIXES, *TABLE_SUFFIXES)
    return [
        each
        for each in found
        if is_photo_by_name(each)
        or is_recording_by_name(each)
        or each.suffix.lower() in suffixes
        or (each.suffix.lower() in JSON_LINES_SUFFIXES and parsed(each.stem).part)
    ]


def check_output(
    output: Path,
    model: Model,
    data: Path | None = None,
    is_model: bool = False,
    **others: Iterable[PathLike | None],
) -> None:
    """An output that `is_model` may replace the model, and nothing else. `others` are by role."""
    check_spares(output, files_of(model, is_replaced=is_model))
    check_spares(output, {f"{name} of the model": [at] for name, at in text_files(model).items()})
    check_spares(output, {role: filter(None, paths) for role, paths in others.items()})
    if data and output.exists():
        check_spares(output, {"data": _data_files(data)})
