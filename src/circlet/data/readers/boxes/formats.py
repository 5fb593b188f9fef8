"""Telling from a few files' content which kind of annotations some data has."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from circlet.data.names import Skipped
from circlet.data.readers.boxes.yolo import is_label_file
from circlet.data.readers.picture_tree import walk

VOC, COCO, YAML, TEXT = "xml", "json", "yaml", "txt"
SNIFFED_BYTES, SNIFFED_FILES = 1 << 15, 32


def _ends(path: Path) -> bytes:
    """Without the zeros of UTF-16."""
    with path.open("rb") as file:
        start = file.read(SNIFFED_BYTES)
        file.seek(max(path.stat().st_size - SNIFFED_BYTES, len(start)))
        return (start + file.read()).replace(b"\0", b"")


def _is_coco(path: Path) -> bool:
    text = _ends(path)
    has_list = re.search(rb'"(images|annotations|categories)"\s*:\s*\[', text)
    return bool(has_list and re.search(rb'"(file_name|bbox|category_id)"', text))


def _is_data_yaml(path: Path) -> bool:
    text = _ends(path)
    keys = (rb"\b(names|nc)[\"']?\s*:", rb"\b(train|val)[\"']?\s*:")
    return all(re.search(key, text) for key in keys)


KINDS: dict[str, tuple[str, Callable[[Path], bool]]] = {
    ".xml": (VOC, lambda path: re.search(rb"<annotation[\s>]", _ends(path)) is not None),
    ".json": (COCO, _is_coco),
    ".yaml": (YAML, _is_data_yaml),
    ".yml": (YAML, _is_data_yaml),
    ".txt": (TEXT, is_label_file),
}


def annotation_files(folders: Iterable[tuple[Path, list[str]]]) -> dict[str, list[Path]]:
    """By kind. Of many files in one folder, only some from all over it are looked at."""
    found: dict[str, list[Path]] = {}
    for folder, names in folders:
        for suffix, (kind, is_of_kind) in KINDS.items():
            alike = [name for name in names if name.lower().endswith(suffix)]
            for name in alike[:: len(alike) // SNIFFED_FILES + 1]:
                if (folder / name).is_file() and is_of_kind(folder / name):
                    found.setdefault(kind, []).append(folder / name)
    return found


def has_annotations(path: Path, skip: Skipped) -> bool:
    if path.is_dir():
        return any(annotation_files([each]) for each in walk(path, skip))
    kind, _ = KINDS.get(path.suffix.lower(), (None, None))
    return path.is_file() and (kind == YAML or (kind == COCO and _is_coco(path)))
