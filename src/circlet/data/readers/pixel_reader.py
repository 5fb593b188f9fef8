"""A picture file as a model's input: its size, its channels and the range of its pixels."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from circlet.analysis.detector import find_detector
from circlet.data.dataset import Dataset
from circlet.data.pixels import PixelRange, picture_layout, stated_range
from circlet.data.preprocessing import applied
from circlet.data.readers.photos import BYTES, DAMAGE, FLOATS, SHORTS, Photo, read_photo
from circlet.data.scaling import Given, with_pixels
from circlet.ir import Array, InputCard, Model, Scaling
from circlet.support.errors import DataError, UnsupportedError, setting

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
DARKEST = 1 / 16
"""Deep pixels that all stay below this share of white are counted in another range."""
LETTERBOX_GREY = 114
YOLO_SIDE, LONGEST_SIDE = 640, 8192
SAME_PROPORTIONS = 0.02
"""By how much those of a picture and of its labels may differ."""

log = logging.getLogger("circlet")


class Picture(NamedTuple):
    values: Array
    """A batch of one."""
    size: tuple[int, int]
    """The width and height of the upright picture in the file."""
    turn: str | None
    """What made it upright."""
    frame: tuple[float, float, float, float]
    """Its left, top, width and height, as fractions of the input."""


def check_pillow() -> None:
    from importlib.util import find_spec

    if find_spec("PIL") is None:
        raise UnsupportedError("folders of images need Pillow: pip install 'circlet[data]'")


def _is_letterboxed(model: Model) -> bool:
    if stated := model.card.input(0).resize:
        return stated == "letterbox"
    detector = find_detector(model.graph)
    return bool(detector and detector.is_yolo)


def _open_size(model: Model) -> tuple[int, int] | None:
    """The width and height, for an input that takes many. A YOLO's must suit its strides."""
    size = model.card.input(0).size
    if size is None and not _is_letterboxed(model):
        return None
    if size and (len(size) != 2 or not all(0 < side <= LONGEST_SIDE for side in size)):
        raise DataError(f"{model.label} states {list(size)} for the size of its pictures")
    height, width = size or (YOLO_SIDE, YOLO_SIDE)
    source = "as its card says" if size else "as is usual for a YOLO"
    log.info("The model takes any size, so pictures get %d x %d, %s", width, height, source)
    return width, height


def _scale_advice(above: int) -> str:
    return setting("scale", f"{above}/WHITE", python=f"scale={above}/WHITE")


class PixelReader:
    """Where only the pictures can tell the range, it leaves the pixels from 0 to 255."""

    def __init__(self, path: Path, model: Model | None, given: Given | None) -> None:
        if model is None or len(model.inputs) != 1:
            raise DataError(f"the images in {path} take their size from a model's one input")
        tensor, self._card = model.inputs[0], model.card.input(0)
        layout = picture_layout(tensor)
        if layout is None:
            raise DataError(f"the input {tensor} is no image of 1, 3 or 4 channels")
        self._is_channels_first, self._mode = layout.is_channels_first, MODES[layout.channels]
        self._is_letterboxed = _is_letterboxed(model)
        self._size = (
            _open_size(model) if any(tensor.unknown_axes) else (layout.width, layout.height)
        )
        """If nothing tells it, the first image decides."""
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
        """The data with the range that its pixels were given, if any, and how they were resized."""
        if self._is_letterboxed:
            log.info("Letterboxing the pictures: they keep their proportions, between grey bars")
            card = replace(data.card.input(0), resize="letterbox")
            data = replace(data, card=data.card.with_input(0, card))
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

    def _resized(self, image: Any, size: tuple[int, int]) -> Array:
        from PIL import Image

        if self._is_letterboxed:
            zoom = min(size[0] / image.width, size[1] / image.height)
            size = max(round(image.width * zoom), 1), max(round(image.height * zoom), 1)
        return np.atleast_3d(np.asarray(image.resize(size, Image.Resampling.BILINEAR)))

    def read(self, path: Path) -> Picture:
        """Raises one of DAMAGE."""
        photo = read_photo(path, self._mode)
        width, height = self._size = self._size or photo.image.size
        pixels = self._resized(photo.image, self._size)
        if photo.depth != BYTES:
            pixels = np.repeat(pixels * np.float64(self._levels(photo, path)), len(self._mode), -1)
            pixels[..., 3:] = 255  # opaque
        if self._card.colour == "bgr" and self._mode != "L":
            pixels = pixels[..., [2, 1, 0, 3][: len(self._mode)]]
        rows, columns, channels = pixels.shape
        left, top = (width - columns) // 2, (height - rows) // 2
        if (rows, columns) != (height, width):
            canvas = np.full((height, width, channels), LETTERBOX_GREY, pixels.dtype)
            canvas[..., 3:] = 255
            canvas[top : top + rows, left : left + columns] = pixels
            pixels = canvas
        values = applied(self._scaling, pixels)
        values = values.transpose(2, 0, 1) if self._is_channels_first else values
        frame = left / width, top / height, columns / width, rows / height
        return Picture(values[None], photo.image.size, photo.turn, frame)

    def read_or_refuse(self, path: Path) -> Picture:
        try:
            return self.read(path)
        except DAMAGE as error:
            raise DataError(f"cannot read the image {path}: {error}") from None
