"""The photos in a folder as a model's input: their size, channels and range."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from circlet.data.dataset import Dataset, Split
from circlet.data.image_folders import Layout, Sources
from circlet.data.names import Skipped, listed
from circlet.data.photos import BYTES, DAMAGE, FLOATS, SHORTS, Photo, is_stray, read_photo
from circlet.data.scaling import Scaling
from circlet.data.spool import spooled
from circlet.errors import DataError, UnsupportedError
from circlet.ir import Array, Model, Tensor
from circlet.ir.storage import real_limits

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
USUAL_RANGES = ((0, 1), (-1, 1), (0, 255), (-128, 127))
RANGE_SLACK = 0.02
LEAST_SPAN = 16
"""Of pixels that count in whole numbers. Less is taken for normalized ones."""
DARKEST = 1 / 16
"""Deep pixels that all stay below this share of white are counted in another range."""

log = logging.getLogger("circlet")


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
        self._is_scaling_given = scaling is not None
        self._peaks: dict[str, tuple[float, Path]] = {}
        """For each kind of deep photo, the brightest pixel before scaling, and where it is."""
        self.lowest, self.highest = np.inf, -np.inf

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
                "which value is white; give --scale 1/WHITE"
            )
        peak = max(high, -low) * factor, path
        self._peaks[photo.depth] = max(self._peaks.get(photo.depth, peak), peak)
        return factor

    def check_not_black(self) -> None:
        """As a camera's 12 bits would be, in files of 16."""
        gain = np.abs(self._scaling.scale / self._scaling.std).max()
        for kind, (peak, path) in self._peaks.items():
            if 0 < peak * (gain if self._is_scaling_given else 1 / 255) < DARKEST:
                raise DataError(
                    f"the images of {kind} would be all but black, even the brightest, {path}; if "
                    f"the value stored for white is WHITE, give --scale "
                    f"{257 if kind == SHORTS else 1}/WHITE"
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
        values = self._scaling.applied(pixels)
        self.lowest, self.highest = min(self.lowest, values.min()), max(self.highest, values.max())
        return (values.transpose(2, 0, 1) if self._is_channels_first else values)[None]


def _split(sources: Sources, layout: Layout, reader: _Reader) -> Split:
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
        path, error = next(iter(failures.items()))
        raise DataError(
            f"cannot read the image {path}: {error}. Mend or remove {len(failures)} such file(s), "
            f"or leave them out with --skip: {listed(map(layout.shown, failures))}"
        )
    if not names:
        raise DataError(f"{sources[0][1]} holds no images")
    return Split(x, None if None in names else np.array(names))


def read_images(
    folder: Path,
    model: Model | None,
    scaling: Scaling | None,
    class_names: Sequence[str],
    skip: Skipped,
) -> Dataset:
    from importlib.util import find_spec

    if find_spec("PIL") is None:
        raise UnsupportedError("folders of images need Pillow: pip install 'circlet[data]'")
    layout = Layout(folder, class_names, skip)
    parts = layout.parts()
    if model is None or len(model.inputs) != 1:
        raise DataError(f"the images in {folder} take their size from a model's one input")
    reader = _Reader(model.inputs[0], scaling)
    splits = {part: _split(sources, layout, reader) for part, sources in parts.items()}
    reader.check_not_black()
    for empty in sorted(layout.empty):
        log.warning("Skipped %s, which holds no images", empty)
    if layout.strays:
        shown = listed(map(layout.shown, sorted(layout.strays)))
        log.warning("Skipped %d stray file(s), which hold no image: %s", len(layout.strays), shown)
    counts = [f"{len(split.x):,} {part}" for part, split in splits.items()]
    count = " and ".join(counts) if len(counts) > 1 else counts[0].split()[0]
    log.info("Read %s images, with values from %.4g to %.4g", count, reader.lowest, reader.highest)
    return Dataset.of(str(folder), splits, are_labels_typed=True)
