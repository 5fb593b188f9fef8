"""Which files hold text for a model, and the part that each belongs to."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from circlet.data.names import JSON_LINES_SUFFIXES, TABLE_SUFFIXES, TRAIN, Skipped, listed, parsed
from circlet.data.readers.folder_layout import walk
from circlet.formats.text_files import OF_THE_TOKENIZER
from circlet.support.errors import DataError, setting

PLAIN_SUFFIXES = (".txt", ".md")
SUFFIXES = (*JSON_LINES_SUFFIXES, ".json", *PLAIN_SUFFIXES, *TABLE_SUFFIXES)
ABOUT_THE_DATA = re.compile(r"readme|licen[cs]e|notice", re.IGNORECASE)
MOST_FILES = 100_000


def is_plain(path: Path) -> bool:
    return path.suffix.lower() in PLAIN_SUFFIXES


def _part_of(path: Path, folder: Path) -> str | None:
    names = (*path.relative_to(folder).parts[:-1], path.stem)
    return next(filter(None, (parsed(name).part for name in names)), None)


def _is_title(path: Path, folder: Path) -> bool:
    """A document may be called "training day", but not just "test"."""
    is_in_part = any(parsed(name).part for name in path.relative_to(folder).parts[:-1])
    return is_plain(path) and bool(parsed(path.stem).stem) and not is_in_part


def class_folder(path: Path, top: Path) -> str | None:
    """The name of the file's folder, unless that is the data's own or a part's."""
    name = path.parent.name
    return None if top in (path, path.parent) or parsed(name).part else name


def _is_data(path: Path, folder: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix == ".json":  # most are settings
        return _part_of(path, folder) is not None
    is_other = ABOUT_THE_DATA.fullmatch(path.stem) or path.name in OF_THE_TOKENIZER
    return suffix in SUFFIXES and not is_other


def text_files_in(top: Path, skip: Skipped) -> Iterator[Path]:
    paths = (folder / name for folder, names in walk(top, skip) for name in names)
    return (p for p in paths if not skip.has(p.stem) and p.is_file() and _is_data(p, top))


def files_by_part(path: Path, skip: Skipped) -> dict[str, list[Path]]:
    """The training part comes first."""
    if not path.is_dir():
        return {TRAIN: [path]}
    found = sorted(itertools.islice(text_files_in(path, skip), MOST_FILES + 1))
    if len(found) > MOST_FILES:
        raise DataError(f"{path} has more than {MOST_FILES:,} files of text; join them")
    if not found:
        raise DataError(f"{path} holds no files of text ({listed(SUFFIXES)})")
    parts: dict[str | None, list[Path]] = {}
    for file in found:
        parts.setdefault(_part_of(file, path), []).append(file)
    if None in parts:
        named = [file for part, files in parts.items() if part for file in files]
        if all(_is_title(file, path) for file in named):
            return {TRAIN: found}
        raise DataError(
            f"{path} has {named[0].relative_to(path)}, but {parts[None][0].relative_to(path)} "
            "belongs to none of train, valid and test; rename it, or leave it out with "
            f"{setting('skip', ...)}"
        )
    in_order = sorted(filter(None, parts), key=lambda part: (part != TRAIN, part))
    return {part: parts[part] for part in in_order}
