"""A folder of images, with a subfolder for each class."""

import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from circlet.data.dataset import Dataset, Split
from circlet.data.scaling import Scaling
from circlet.data.spool import spooled
from circlet.errors import DataError, UnsupportedError
from circlet.ir import Array, Model, Tensor
from circlet.ir.storage import real_limits

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
TRAIN_FOLDERS = ("train", "training")
TEST_FOLDERS = ("test", "testing", "val", "valid", "validation")
USUAL_RANGES = ((0, 1), (-1, 1), (0, 255), (-128, 127))
RANGE_SLACK = 0.02
LEAST_SPAN = 16
"""Of pixels that count in whole numbers. Less is taken for normalized ones."""
NAMES_SHOWN = 3

log = logging.getLogger("circlet")


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _entries(folder: Path) -> list[Path]:
    """A file stands for a folder that holds only it."""
    paths = folder.iterdir() if folder.is_dir() else [folder]
    return sorted(path for path in paths if not _is_hidden(path.name))


def _files_under(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if (real := folder.resolve()) not in above:  # a link may lead back up
        for path in _entries(folder):
            yield from _files_under(path, above | {real}) if path.is_dir() else [path]


def _usual_scaling(tensor: Tensor) -> Scaling:
    if not tensor.quantization:
        return Scaling.of(1 / 255 if tensor.dtype.kind == "f" else 1, None, None)
    low, high = (float(limits[0]) for limits in real_limits(tensor))
    for black, white in USUAL_RANGES:
        slack = RANGE_SLACK * (white - black)
        if low >= black - slack and high <= white + slack and high - low > LEAST_SPAN * (white > 1):
            if low > black + slack or high < white - slack:  # it was calibrated on dull images
                low, high = black, white
            break
    return Scaling.of((high - low) / 255, -low, None)


class _Reader:
    def __init__(self, tensor: Tensor, scaling: Scaling | None) -> None:
        shape = tensor.shape[1:] if tensor.rank != 3 else (*tensor.shape[1:], 1)
        is_series = tensor.rank == 3 and not tensor.unknown_axes and min(shape[:2]) <= max(MODES)
        if len(shape) != 3 or is_series or not MODES.keys() & {shape[0], shape[2]}:
            raise DataError(f"the input {tensor} is no image of 1, 3 or 4 channels")
        is_open = [axis + 1 in tensor.unknown_axes for axis in range(3)]
        self._is_channels_first = shape[2] not in MODES or is_open[2]
        *size, channels = (*shape[1:], shape[0]) if self._is_channels_first else shape
        self._size = None if any(is_open) else (size[1], size[0])
        """If the model leaves it open, the first image decides."""
        self._mode, self._scaling = MODES[channels], scaling or _usual_scaling(tensor)
        self.skipped: list[Path] = []
        self.lowest, self.highest = np.inf, -np.inf

    def _in_mode(self, image: Any) -> Any:
        from PIL import Image

        if image.mode[0] in "IF":  # converting would cut the values off at 255
            pixels = np.asarray(image)
            if image.mode == "F" or pixels.min() < 0 or pixels.max() > 65535:
                raise ValueError("its pixels have 32 bits, and no known range; use an .npz file")
            image = Image.fromarray(np.rint(pixels / 257).astype(np.uint8))
        if self._mode != "RGBA" and ("A" in image.mode.upper()[-1] or "transparency" in image.info):
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        return image.convert(self._mode)

    def read(self, path: Path) -> Array | None:
        from PIL import Image, ImageOps, UnidentifiedImageError

        try:
            if not path.is_file():
                raise UnidentifiedImageError
            with (
                warnings.catch_warnings(action="ignore"),
                Image.open(path, formats=FORMATS) as file,
            ):
                image = self._in_mode(ImageOps.exif_transpose(file))
        except UnidentifiedImageError:
            self.skipped.append(path)
            return None
        except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
            raise DataError(f"cannot read the image {path}: {error}") from error
        self._size = self._size or image.size
        pixels = np.atleast_3d(np.asarray(image.resize(self._size, Image.Resampling.BILINEAR)))
        values = self._scaling.applied(pixels)
        self.lowest, self.highest = min(self.lowest, values.min()), max(self.highest, values.max())
        return (values.transpose(2, 0, 1) if self._is_channels_first else values)[None]

    def split(self, folder: Path) -> Split:
        classes = [path for path in _entries(folder) if path.is_dir()]
        if classes:
            self.skipped += [path for path in _entries(folder) if not path.is_dir()]
        counts = dict.fromkeys(classes or [folder], 0)

        def images() -> Iterator[Array]:
            for each in counts:
                for image in map(self.read, _files_under(each)):
                    if image is not None:
                        counts[each] += 1
                        yield image

        x = spooled(images())
        if not len(x):
            raise DataError(f"{folder} holds no images")
        for empty in (each for each, count in counts.items() if not count):
            log.warning("Skipped %s, which holds no images", empty)
        names = np.repeat([each.name for each in counts], list(counts.values()))
        return Split(x, names if classes else None)


def read_images(folder: Path, model: Model | None, scaling: Scaling | None) -> Dataset:
    from importlib.util import find_spec

    if find_spec("PIL") is None:
        raise UnsupportedError("folders of images need Pillow: pip install 'circlet[data]'")
    if model is None or len(model.inputs) != 1:
        raise DataError(f"the images in {folder} take their size from a model's one input")
    reader = _Reader(model.inputs[0], scaling)
    parts = {path.name.lower(): path for path in _entries(folder) if path.is_dir()}
    # A class may be called "train" too, but then it has other classes beside it.
    training = [parts[name] for name in TRAIN_FOLDERS if name in parts]
    if len(training) == 1 and parts.keys() <= {*TRAIN_FOLDERS, *TEST_FOLDERS}:
        held_out = [parts[name] for name in TEST_FOLDERS if name in parts]
        for unused in held_out[1:]:
            log.warning("Skipped %s, since %s is the test data", unused, held_out[0].name)
        train, test = reader.split(training[0]), reader.split(held_out[0]) if held_out else None
    else:
        train, test = reader.split(folder), None
    if reader.skipped:
        shown = ", ".join(str(path.relative_to(folder)) for path in reader.skipped[:NAMES_SHOWN])
        log.warning("Skipped %d stray file(s), such as %s", len(reader.skipped), shown)
    count = len(train.x) + (len(test.x) if test else 0)
    log.info("Read %d images, with values from %.4g to %.4g", count, reader.lowest, reader.highest)
    return Dataset(str(folder), train, test, are_labels_typed=True)
