"""Pictures with boxes, in the layouts of Pascal VOC, COCO and YOLO.

The targets are float32 [picture, box, 6]: the class; left, top, right and bottom as fractions of
the model's input; and 1 for a crowd or a difficult object, else 0. Unused rows are all -1.
"""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from circlet.data.dataset import Dataset, Split
from circlet.data.names import Skipped
from circlet.data.readers.boxes.annotation import Annotation, Annotations, Box, Placer
from circlet.data.readers.boxes.coco import read_coco
from circlet.data.readers.boxes.formats import (
    COCO,
    CVAT,
    TEXT,
    VOC,
    YAML,
    annotation_files,
    data_yamls_in,
)
from circlet.data.readers.boxes.voc import read_voc
from circlet.data.readers.boxes.yolo import read_yolo
from circlet.data.readers.folder_layout import counted
from circlet.data.readers.picture_tree import ROLE_WORDS, PictureTree
from circlet.data.readers.pixel_reader import PixelReader, check_pillow
from circlet.data.scaling import Given
from circlet.data.spool import read_rows, spooled, spooling
from circlet.formats.class_names import name_key
from circlet.ir import Array, Model
from circlet.support.errors import DataError, setting

COLUMNS = 6
LEVELS_ABOVE = 3
"""How far up a YAML file may lie that describes the given folder."""

log = logging.getLogger("circlet")


class _Part(NamedTuple):
    x: Array
    rows: Array
    """The boxes of all pictures, one after the other."""
    counts: list[int]
    """For each picture; none without labels."""


class _Classes:
    """Numbered as they come."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self.origins: dict[str, str] = {}

    def number(self, box: Box, annotation: Annotation) -> int:
        if box.name not in self.numbers:
            self.numbers[box.name] = len(self.numbers)
            self.origins[box.name] = f"{annotation.source}, {box.where}"
        return self.numbers[box.name]


def _annotations(path: Path, skip: Skipped) -> Annotations:
    if path.is_file():
        folder = path.parent.resolve()
        if path.suffix.lower() != ".json":
            # The user has chosen this file, and its purpose is to say where the data lies.
            return read_yolo(PictureTree(folder, skip, Path(folder.anchor)), folder / path.name)
        root = folder.parent if folder.name.lower() in ROLE_WORDS else folder
        return read_coco(PictureTree(root, skip, folder.parent), [folder / path.name])
    tree = PictureTree(path.resolve(), skip)
    found = annotation_files(tree.folders.items())
    if (unread := found.pop(CVAT, None)) and not found:
        raise DataError(
            f"{unread[0]} is in CVAT's own format; export the task as Pascal VOC, COCO or YOLO"
        )
    if YAML in found:
        found.pop(TEXT, None)
    rivals = [paths[0] for paths in found.values()] + found.get(YAML, [])[1:]
    if len(rivals) > 1:
        raise DataError(
            f"{path} has more than one set of annotations, such as {tree.shown(rivals)}; name a "
            "YAML or JSON file as the data, or leave the others out, as with "
            f"{setting('skip', f'*{rivals[-1].suffix}')}"
        )
    if VOC in found:
        return read_voc(tree)
    if COCO in found:
        return read_coco(tree, found[COCO])
    if YAML in found:
        return read_yolo(tree, found[YAML][0])
    parents = dict.fromkeys([*tree.root.parents[:LEVELS_ABOVE], *path.absolute().parents[:1]])
    return read_yolo(tree, None, [each for folder in parents for each in data_yamls_in(folder)])


def _read_part(
    annotations: Iterable[Annotation], reader: PixelReader, placer: Placer, met: _Classes
) -> _Part:
    counts, bare = [], None
    with spooling() as pictures, spooling() as rows:
        for annotation in annotations:
            picture = reader.read_or_refuse(annotation.picture)
            pictures.add(picture.values)
            if annotation.boxes is None:
                bare = annotation
                continue
            boxes = [
                (met.number(box, annotation), *corners, box.is_hard)
                for box, corners in placer.placed(annotation, picture)
            ]
            rows.add(np.array(boxes, np.float32).reshape(-1, COLUMNS))
            counts.append(len(boxes))
        if bare and counts:
            raise DataError(
                f"{bare.source} has no annotations, unlike the rest of its part; leave it out with "
                f"{setting('skip', ...)}"
            )
        return _Part(pictures.joined(), rows.joined(), counts)


def _padded(part: _Part, most: int, places: Array) -> Iterator[Array]:
    start = 0
    for count in part.counts:
        boxes = np.full((1, most, COLUMNS), -1, np.float32)
        boxes[0, :count] = read_rows(part.rows, slice(start, start + count))
        boxes[0, :count, 0] = places[boxes[0, :count, 0].astype(np.int64)]
        start += count
        yield boxes


def read_boxes(path: Path, model: Model | None, given: Given | None, skip: Skipped) -> Dataset:
    check_pillow()
    reader, placer = PixelReader(path, model, given), Placer()
    found = _annotations(path, skip)
    if not found.parts:
        raise DataError(f"{path} has {found.format} annotations, but no pictures")
    met = _Classes()
    parts = {part: _read_part(each, reader, placer, met) for part, each in found.parts.items()}
    reader.check_not_black()
    placer.conclude()
    spellings = {name_key(name): name for name in reversed(met.numbers)}
    names = found.class_names or tuple(spellings[key] for key in sorted(spellings))
    indices = {name_key(name): index for index, name in enumerate(names)}
    places = np.array([indices[name_key(name)] for name in met.numbers])
    counts = [count for part in parts.values() for count in part.counts]
    if counts and not any(counts):
        raise DataError(f"{path} has {found.format} annotations, but not one box")
    splits = {
        name: Split(part.x, spooled(_padded(part, max(counts), places)) if part.counts else None)
        for name, part in parts.items()
    }
    sizes = counted({name: len(part.x) for name, part in parts.items()})
    log.info("Read %s images with %s boxes, as %s", sizes, f"{sum(counts):,}", found.format)
    data = Dataset.of(
        str(path),
        splits,
        class_names=names or None,
        is_order_assumed=not found.class_names,
        source="boxes",
        label_origins=met.origins,
    )
    return reader.with_range(data)
