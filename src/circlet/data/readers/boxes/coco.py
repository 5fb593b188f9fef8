"""COCO: a JSON file for each part, which lists pictures, categories and boxes."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from circlet.data.names import listed, parsed
from circlet.data.readers.boxes.annotation import Annotation, Annotations, Box, stated_size
from circlet.data.readers.encodings import read_text
from circlet.data.readers.picture_tree import PictureTree
from circlet.formats.class_names import name_key
from circlet.support.errors import DataError

LARGEST_FILE = 512 << 20
KEYS = frozenset(
    {"images", "categories", "annotations", "id", "file_name", "width", "height", "name"}
    | {"supercategory", "image_id", "category_id", "bbox", "iscrowd"}
)
BACKGROUND = ("background", "__background__", "_background_")

log = logging.getLogger("circlet")


class _File(NamedTuple):
    annotations: list[Annotation]
    categories: list[dict[str, Any]]
    """In the order of their ids."""


def _needed(entry: dict[str, Any]) -> dict[str, Any]:
    """Outlines are most of a file, and go as soon as each is parsed."""
    return {key: value for key, value in entry.items() if key in KEYS}


def _entries(content: Any, key: str, fields: Sequence[str], path: Path) -> list[dict[str, Any]]:
    entries = content.get(key) if isinstance(content, dict) else None
    if not isinstance(entries, list):
        raise DataError(f"{path} is no COCO file: it has no list {key!r}")
    for number, entry in enumerate(entries, 1):
        for field in fields:
            if not isinstance(entry, dict) or not isinstance(entry.get(field), str | int | float):
                raise DataError(f"{path}: entry {number} of {key!r} has no {field!r}")
    return entries


def _key(identity: str | float) -> str:
    """Converters write one id as 7, 7.0 and "7"."""
    return str(identity).removesuffix(".0")


def _by_id(entries: list[dict[str, Any]], what: str, path: Path) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for entry in entries:
        if found.setdefault(_key(entry["id"]), entry) != entry:
            raise DataError(f"{path} has two {what} with the id {entry['id']!r}")
    return found


def _box(entry: dict[str, Any], name: str, where: str, path: Path) -> Box:
    numbers = entry.get("bbox")
    try:
        left, top, width, height = map(float, numbers if isinstance(numbers, list) else ())
    except (TypeError, ValueError, OverflowError):
        raise DataError(f"{path}, {where}: its bbox is not left, top, width and height") from None
    is_crowd = entry.get("iscrowd") in (1, "1")
    return Box(name, (left, top, left + width, top + height), is_crowd, where)


def _picture(name: str, path: Path, tree: PictureTree) -> Path | None:
    stated = PureWindowsPath(name)
    beside = path.parent / stated.as_posix()
    if tree.is_skipped(beside):
        return None
    if not stated.anchor and tree.reaches(beside) and beside.is_file():
        return beside
    found = tree.pictures_called(stated.stem, path.parent, parsed(path.stem).part)
    return tree.the_picture(found, name, path)


def _read_file(path: Path, tree: PictureTree) -> _File:
    try:
        content = json.loads(read_text(path, LARGEST_FILE), object_hook=_needed)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is broken JSON: {error}") from None
    images = _by_id(_entries(content, "images", ("id", "file_name"), path), "images", path)
    categories = _by_id(_entries(content, "categories", ("id", "name"), path), "categories", path)
    boxes: dict[str, list[Box]] = {key: [] for key in images}
    is_labelled = bool(content.get("annotations"))
    fields = ("image_id", "category_id")
    entries = _entries(content, "annotations", fields, path) if is_labelled else []
    for number, entry in enumerate(entries, 1):
        where = f"annotation {entry.get('id', number)}"
        for field, known in zip(fields, (images, categories), strict=True):
            if _key(entry[field]) not in known:
                raise DataError(
                    f"{path}, {where}: its {field} {entry[field]!r} is not listed; the ids are "
                    f"{listed(known)}"
                )
        name = str(categories[_key(entry["category_id"])]["name"])
        boxes[_key(entry["image_id"])].append(_box(entry, name, where, path))
    annotations = []
    for key, image in images.items():
        if picture := _picture(str(image["file_name"]), path, tree):
            size = stated_size(image.get("width"), image.get("height"))
            annotations.append(Annotation(picture, path, boxes[key] if is_labelled else None, size))
    order = sorted(categories, key=lambda key: (len(key), key))
    return _File(annotations, [categories[key] for key in order])


def _class_names(files: Sequence[_File]) -> tuple[str, ...]:
    """Without what only stands above the classes, as in Roboflow's files, or for the background."""
    categories = [each for file in files for each in file.categories]
    annotations = (each for file in files for each in file.annotations)
    used = {name_key(box.name) for each in annotations for box in each.boxes or ()}
    parents = {
        name_key(str(each.get("supercategory")))
        for each in categories
        if each.get("supercategory") != each["name"]
    }
    names: dict[str, str] = {}
    for each in categories:
        key = name_key(str(each["name"]))
        if key in parents and each.get("supercategory") == "none":
            continue  # a class below it may have the same name
        if key in used or key not in (*parents, *BACKGROUND):
            names.setdefault(key, str(each["name"]))
    missing = (each for each in categories if name_key(str(each["name"])) in used - names.keys())
    return (*names.values(), *dict.fromkeys(str(each["name"]) for each in missing))


def _warn_of_unlisted(tree: PictureTree, paths: Sequence[Path], files: Sequence[_File]) -> None:
    used = {each.picture for file in files for each in file.annotations}
    folders = {path.parent for path in used}
    if others := [path for path in tree.pictures() if path.parent in folders and path not in used]:
        message = "Left out %d picture(s) without an entry in %s: %s"
        log.warning(message, len(others), tree.shown(paths), tree.shown(others))


def read_coco(tree: PictureTree, paths: Sequence[Path]) -> Annotations:
    # COCO itself keeps captions and key points of the same pictures beside the boxes.
    paths = [path for path in paths if path.name.startswith("instances")] or paths
    files = [_read_file(path, tree) for path in paths]
    _warn_of_unlisted(tree, paths, files)

    def items() -> Iterator[tuple[str | None, Path, Annotation]]:
        for path, file in zip(paths, files, strict=True):
            part = parsed(path.stem).part or tree.part_of(path.parent)
            for each in file.annotations:
                yield part or tree.part_of(each.picture.parent), each.picture, each

    return Annotations("COCO", dict(tree.by_part(items())), _class_names(files))
