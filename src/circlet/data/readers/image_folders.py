"""Folders of images: their parts, their classes and their pixels."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from circlet.data.dataset import Dataset, Split
from circlet.data.names import Skipped
from circlet.data.pixels import PixelRange, picture_layout, stated_range
from circlet.data.preprocessing import applied
from circlet.data.readers.folder_layout import FolderLayout, Medium, Sources, counted
from circlet.data.readers.photos import (
    BYTES,
    DAMAGE,
    FLOATS,
    SHORTS,
    Photo,
    is_photo,
    is_stray,
    read_photo,
)
from circlet.data.scaling import Given, with_pixels
from circlet.data.spool import spooled
from circlet.ir import Array, InputCard, Model, Scaling
from circlet.support.errors import DataError, UnsupportedError, setting

HOLDERS = ("images", "image", "imgs", "img", "photos", "pictures", "pics", "jpegimages", "data")
"""Names that say nothing about what the photos show."""
IMAGES = Medium("image", HOLDERS, is_photo, is_stray)
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
DARKEST = 1 / 16
"""Deep pixels that all stay below this share of white are counted in another range."""

log = logging.getLogger("circlet")


def _scale_advice(above: int) -> str:
    return setting("scale", f"{above}/WHITE", python=f"scale={above}/WHITE")


class _PixelReader:
    """Where only the pictures can tell the range, it leaves the pixels from 0 to 255."""

    def __init__(self, model: Model, given: Given | None) -> None:
        tensor, self._card = model.inputs[0], model.card.input(0)
        layout = picture_layout(tensor)
        if layout is None:
            raise DataError(f"the input {tensor} is no image of 1, 3 or 4 channels")
        self._is_channels_first, self._mode = layout.is_channels_first, MODES[layout.channels]
        self._size = None if any(tensor.unknown_axes) else (layout.width, layout.height)
        """If the model leaves it open, the first image decides."""
        self._given, self._stated = given, None
        self._is_scaling_given = bool(given and not given.is_pixel_range)
        if given:
            self._scaling = given.scaling
        elif self._card.scaling and self._card.raw_mean is None:  # the flags for deep pictures
            self._stated = PixelRange(self._card.scaling, "as the model's card says")
            self._scaling, self._is_scaling_given = self._card.scaling, True
        else:
            self._stated = stated_range(model, layout.channels)
            self._scaling = self._stated.scaling if self._stated else Scaling()
        self._peaks: dict[str, tuple[float, Path]] = {}
        """For each kind of deep photo, the brightest pixel before scaling, and where it is."""

    def with_range(self, data: Dataset) -> Dataset:
        """The data with the range that its pixels were given, if any."""
        if self._stated:
            self._stated.announce()
        if not self._stated and not self._given:
            return data
        if self._is_scaling_given and (self._peaks or not self._given):
            return data.scaled_as(InputCard(scaling=self._scaling))
        return data.scaled_as(with_pixels(self._card, self._scaling))

    def _levels(self, photo: Photo, path: Path) -> float:
        """What to multiply a deep photo's pixels by, so that white is 255."""
        pixels = np.asarray(photo.image)
        low, high = float(pixels.min()), float(pixels.max())
        if not np.isfinite(high - low):
            raise ValueError("some of its pixels are not finite")
        if photo.depth == SHORTS:
            factor = 1 / 257
        else:  # with a scaling, 32 bits count as they are stored
            factor = 255 if photo.depth == FLOATS and not self._is_scaling_given else 1
        if not self._is_scaling_given and (low < 0 or high * factor > 255.5):
            raise DataError(
                f"{path} has pixels of 32 bits from {low:.6g} to {high:.6g}, and nothing says "
                f"which value is white; give {_scale_advice(1)}"
            )
        peak = max(high, -low) * factor, path
        self._peaks[photo.depth] = max(self._peaks.get(photo.depth, peak), peak)
        return factor

    def check_not_black(self) -> None:
        """As a camera's 12 bits would be, in files of 16."""
        gain = np.abs(self._scaling.scale).max() / np.abs(self._scaling.std).min()
        for kind, (peak, path) in self._peaks.items():
            if 0 < peak * (gain if self._is_scaling_given else 1 / 255) < DARKEST:
                raise DataError(
                    f"the images of {kind} would be all but black, even the brightest, {path}; if "
                    f"the value stored for white is WHITE, give "
                    f"{_scale_advice(257 if kind == SHORTS else 1)}"
                )

    def read(self, path: Path) -> Array:
        """Raises one of DAMAGE."""
        from PIL import Image

        photo = read_photo(path, self._mode)
        self._size = self._size or photo.image.size
        pixels = np.atleast_3d(
            np.asarray(photo.image.resize(self._size, Image.Resampling.BILINEAR))
        )
        if photo.depth != BYTES:
            pixels = np.repeat(pixels * np.float64(self._levels(photo, path)), len(self._mode), -1)
            pixels[..., 3:] = 255  # opaque
        if self._card.colour == "bgr" and self._mode != "L":
            pixels = pixels[..., [2, 1, 0, 3][: len(self._mode)]]
        values = applied(self._scaling, pixels)
        return (values.transpose(2, 0, 1) if self._is_channels_first else values)[None]


def _split(sources: Sources, layout: FolderLayout, reader: _PixelReader) -> Split:
    names: list[str | None] = []
    failures: dict[Path, Exception] = {}

    def images() -> Iterator[Array]:
        for name, folder in sources:
            for path in layout.files(folder):
                try:
                    if is_stray(path):
                        layout.strays.add(path)
                    else:
                        yield reader.read(path)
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
    from importlib.util import find_spec

    if find_spec("PIL") is None:
        raise UnsupportedError("folders of images need Pillow: pip install 'circlet[data]'")
    layout = FolderLayout(folder, class_names, skip, IMAGES)
    parts = layout.parts()
    if model is None or len(model.inputs) != 1:
        raise DataError(f"the images in {folder} take their size from a model's one input")
    reader = _PixelReader(model, given)
    splits = {part: _split(sources, layout, reader) for part, sources in parts.items()}
    reader.check_not_black()
    layout.warn_of_skipped()
    log.info("Read %s images", counted({part: len(split.x) for part, split in splits.items()}))
    data = Dataset.of(str(folder), splits, are_labels_typed=True, source="pictures")
    return reader.with_range(data)
