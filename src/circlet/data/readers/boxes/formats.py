"""Telling from a few files' content which kind of annotations some data has."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from circlet.data.names import Skipped
from circlet.data.readers.boxes.yolo import is_label_file
from circlet.data.readers.folder_layout import walk

VOC, COCO, YAML, TEXT, CVAT = "xml", "json", "yaml", "txt", "cvat"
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


def _is_voc(path: Path) -> bool:
    return re.search(rb"<annotation[\s>]", _ends(path)) is not None


def _is_cvat(path: Path) -> bool:
    return re.search(rb"<annotations>\s*<version>", _ends(path)) is not None


KINDS: dict[str, tuple[tuple[str, ...], Callable[[Path], bool]]] = {
    VOC: ((".xml",), _is_voc),
    CVAT: ((".xml",), _is_cvat),
    COCO: ((".json",), _is_coco),
    YAML: ((".yaml", ".yml"), _is_data_yaml),
    TEXT: ((".txt",), is_label_file),
}


def annotation_files(folders: Iterable[tuple[Path, list[str]]]) -> dict[str, list[Path]]:
    """By kind. Of many files in one folder, only some from all over it are looked at."""
    found: dict[str, list[Path]] = {}
    for folder, names in folders:
        for kind, (suffixes, is_of_kind) in KINDS.items():
            alike = [name for name in names if name.lower().endswith(suffixes)]
            for name in alike[:: len(alike) // SNIFFED_FILES + 1]:
                if (folder / name).is_file() and is_of_kind(folder / name):
                    found.setdefault(kind, []).append(folder / name)
    return found


def data_yamls_in(folder: Path) -> list[Path]:
    """Without looking into its folders."""
    paths = sorted(path for suffix in KINDS[YAML][0] for path in folder.glob(f"*{suffix}"))
    shown = (path for path in paths if not path.name.startswith("."))
    return [
        path
        for path in shown
        if os.access(path, os.R_OK) and path.is_file() and _is_data_yaml(path)
    ]


def has_annotations(path: Path, skip: Skipped) -> bool:
    if path.is_dir():
        return any(annotation_files([each]) for each in walk(path, skip))
    suffix = path.suffix.lower()
    return path.is_file() and (suffix in KINDS[YAML][0] or (suffix == ".json" and _is_coco(path)))
