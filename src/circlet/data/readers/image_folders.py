"""Folders of images: their parts and their classes."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from circlet.data.dataset import Dataset, Split
from circlet.data.names import Skipped
from circlet.data.readers.folder_layout import FolderLayout, Medium, Sources, counted
from circlet.data.readers.photos import (
    DAMAGE,
    is_photo,
    is_stray,
)
from circlet.data.readers.pixel_reader import PixelReader, check_pillow
from circlet.data.scaling import Given
from circlet.data.spool import spooled
from circlet.ir import Array, Model
from circlet.support.errors import DataError

HOLDERS = ("images", "image", "imgs", "img", "photos", "pictures", "pics", "jpegimages", "data")
"""Names that say nothing about what the photos show."""
IMAGES = Medium("image", HOLDERS, is_photo, is_stray)

log = logging.getLogger("circlet")


def _split(sources: Sources, layout: FolderLayout, reader: PixelReader) -> Split:
    names: list[str | None] = []
    failures: dict[Path, Exception] = {}

    def images() -> Iterator[Array]:
        for name, folder in sources:
            for path in layout.files(folder):
                try:
                    if is_stray(path):
                        layout.strays.add(path)
                    else:
                        yield reader.read(path).values
                        names.append(name)
                except DAMAGE as error:
                    failures[path] = error.with_traceback(None)

    x = spooled(images())
    if failures:
        raise layout.unreadable(failures)
    if not names:
        raise DataError(f"{sources[0][1]} holds no images")
    return Split(x, None if None in names else np.array(names))


def read_images(
    folder: Path,
    model: Model | None,
    given: Given | None,
    class_names: Sequence[str],
    skip: Skipped,
) -> Dataset:
    check_pillow()
    layout = FolderLayout(folder, class_names, skip, IMAGES)
    parts = layout.parts()
    reader = PixelReader(folder, model, given)
    splits = {part: _split(sources, layout, reader) for part, sources in parts.items()}
    reader.check_not_black()
    layout.warn_of_skipped()
    log.info("Read %s images", counted({part: len(split.x) for part, split in splits.items()}))
    data = Dataset.of(str(folder), splits, are_labels_typed=True, source="pictures")
    return reader.with_range(data)
