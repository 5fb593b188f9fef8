"""Pictures with masks. The targets are int16 [picture, row, column], in the size of the output."""

import logging
import math
from pathlib import Path

import numpy as np

from circlet.analysis.segmenter import map_size
from circlet.data.dataset import IGNORED, Dataset, Split
from circlet.data.names import Skipped, listed
from circlet.data.readers.folder_layout import counted
from circlet.data.readers.masks.mask_file import read_label_map, read_mask
from circlet.data.readers.masks.pairs import Pair, pairs_by_part, pictures_and_masks
from circlet.data.readers.photos import QUARTER_TURNS
from circlet.data.readers.picture_tree import PictureTree
from circlet.data.readers.pixel_reader import SAME_PROPORTIONS, Picture, PixelReader, check_pillow
from circlet.data.scaling import Given
from circlet.data.spool import spooling
from circlet.formats.class_names import class_count
from circlet.ir import Array, Model
from circlet.runtime.session import Session
from circlet.support.errors import DataError

log = logging.getLogger("circlet")


def has_masks(path: Path, skip: Skipped) -> bool:
    return all(pictures_and_masks(PictureTree(path.resolve(), skip)))


def _nearest(mask: Array, frame: tuple[float, ...], size: tuple[int, int]) -> Array:
    """The class under the centre of each cell. The bars of a letterbox have none."""
    left, top, width, height = frame
    rows = ((np.arange(size[0]) + 0.5) / size[0] - top) / height
    columns = ((np.arange(size[1]) + 0.5) / size[1] - left) / width
    places = (
        (shares * side).astype(np.int64).clip(0, side - 1)
        for shares, side in zip((rows, columns), mask.shape, strict=True)
    )
    resized = mask[np.ix_(*places)]
    resized[(rows < 0) | (rows >= 1)] = resized[:, (columns < 0) | (columns >= 1)] = IGNORED
    return resized


class _MaskReader:
    def __init__(self, tree: PictureTree, model: Model) -> None:
        self._model, self._classes = model, class_count(model)
        self._size = None if any(model.inputs[0].unknown_axes) else map_size(model.graph)
        self.label_map = read_label_map(tree)
        self.origins: dict[str, str] = {}
        self._turned: list[str] = []
        self._resized: list[str] = []

    def _upright(self, mask: Array, path: Path, picture: Picture) -> Array:
        from PIL import Image

        (rows, columns), (width, height) = mask.shape, picture.size
        if (columns, rows) == picture.size:
            return mask
        if picture.turn in QUARTER_TURNS and (rows, columns) == picture.size:
            self._turned.append(path.name)
            image = Image.fromarray(mask.astype(np.int32))
            return np.asarray(image.transpose(Image.Transpose[str(picture.turn)]), np.int16)
        if not math.isclose(columns / rows, width / height, rel_tol=SAME_PROPORTIONS):
            raise DataError(
                f"the mask {path} has {columns}x{rows} pixels, but its picture has "
                f"{width}x{height}; crop or resize both alike"
            )
        self._resized.append(path.name)
        return mask

    def read(self, path: Path, picture: Picture) -> Array:
        """A batch of one."""
        if self._size is None:  # the model leaves it open, and all pictures get the first's size
            scores = Session(self._model, threads=1).run(picture.values)[0]
            self._size = map_size(self._model.graph, scores.shape)
        assert self._size
        mask = self._upright(read_mask(path, self.label_map, self._classes), path, picture)
        mask = _nearest(mask, picture.frame, self._size)
        for value in np.flatnonzero(np.bincount(mask[mask >= 0])):
            self.origins.setdefault(str(value), str(path))
        return mask[None]

    def conclude(self) -> None:
        notes = {
            "Turned %d mask(s), as the EXIF data of their pictures asks: %s": self._turned,
            "Resized %d mask(s), whose size is not that of their pictures: %s": self._resized,
        }
        for note, names in notes.items():
            if names:
                log.warning(note, len(names), listed(names))


def _split(pairs: list[Pair], pixels: PixelReader, masks: _MaskReader) -> Split:
    with spooling() as x, spooling() as y:
        for path, mask in pairs:
            picture = pixels.read_or_refuse(path)
            x.add(picture.values)
            if mask:
                y.add(masks.read(mask, picture))
        return Split(x.joined(), y.joined() if pairs[0][1] else None)


def read_masks(
    path: Path, model: Model, given: Given | None, skip: Skipped, needs_masks: bool
) -> Dataset:
    """The masks keep the numbers of their files, until `with_indices` makes classes of them."""
    check_pillow()
    tree = PictureTree(path.resolve(), skip)
    pixels, masks = PixelReader(path, model, given), _MaskReader(tree, model)
    parts = pairs_by_part(tree, needs_masks)
    splits = {part: _split(pairs, pixels, masks) for part, pairs in parts.items()}
    pixels.check_not_black()
    masks.conclude()
    sizes = counted({part: len(split.x) for part, split in splits.items()})
    log.info("Read %s images%s", sizes, " with masks" if needs_masks else "")
    names = masks.label_map.names if masks.label_map else None
    facts = {"class_names": names, "source": "masks", "label_origins": masks.origins}
    return pixels.with_range(Dataset.of(str(path), splits, **facts))
