"""The number that a mask file gives each pixel."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from circlet.data.mask_classes import VOID
from circlet.data.readers.encodings import read_lines
from circlet.data.readers.photos import DAMAGE, opened_upright
from circlet.data.readers.picture_tree import PictureTree
from circlet.ir import Array
from circlet.support.errors import DataError

LABEL_MAP = "labelmap.txt"
LABEL_LINE = re.compile(r"([^:]+):\s*(\d{1,3})\s*,\s*(\d{1,3})\s*,\s*(\d{1,3})\s*(:.*)?")
DARK = 64
LARGEST_INDEX = np.iinfo(np.int16).max


class LabelMap(NamedTuple):
    """CVAT's list of the classes and their colours."""

    path: Path
    names: tuple[str, ...]
    colours: Array


def _packed(colours: Array) -> Array:
    return np.asarray(colours[..., :3].astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32))


def read_label_map(tree: PictureTree) -> LabelMap | None:
    paths = [path for path in tree.files(LABEL_MAP) if path.name.lower() == LABEL_MAP]
    lists = {tuple(read_lines(path)): path for path in paths}
    if len(lists) > 1:
        raise DataError(f"{tree.root} has lists of colours that differ: {tree.shown(paths)}")
    if not lists:
        return None
    ((lines, path),) = lists.items()
    matches = {line: LABEL_LINE.fullmatch(line) for line in lines if not line.startswith("#")}
    rows = [match.groups() for match in matches.values() if match]
    if not rows:
        return None  # other tools list only names in such a file
    if odd := next((line for line, match in matches.items() if not match), None):
        raise DataError(f"{path}: {odd[:60]!r} is not a name and a colour, as in cat:255,0,0::")
    colours = _packed(np.array([row[1:4] for row in rows], np.int32))
    if len(np.unique(colours)) < len(colours):
        raise DataError(f"{path} gives two classes the same colour")
    return LabelMap(path, tuple(row[0].strip() for row in rows), colours)


def _of_palette(image: Any) -> Array:
    """Its indices. But an optimizer turns a grey mask into a palette of the levels in use."""
    indices = np.asarray(image)
    palette = np.reshape(image.getpalette() or [], (-1, 3))
    levels = palette[:, 0]
    is_grey = (palette == levels[:, None]).all() and len(np.unique(levels)) == len(levels)
    is_for_no_eye = ((levels < DARK) | (levels == VOID)).all()
    return levels[indices] if is_grey and is_for_no_eye and indices.max() < len(levels) else indices


def _of_colours(pixels: Array, path: Path, label_map: LabelMap | None) -> Array:
    if np.ptp(pixels[..., 3]):
        raise DataError(
            f"the mask {path} is partly transparent; save it with a class in each pixel"
        )
    if label_map is None:
        values, is_known = pixels[..., 0], (pixels[..., 1:3] == pixels[..., :1]).all(-1)
        cause = (
            f"which no {LABEL_MAP} explains; put one in the folder that you give as the data, "
            "with a line such as cat:255,0,0:: for each class, the background first, or save "
            "class indices, as a grey or palette PNG"
        )
    else:
        packed, order = _packed(pixels), np.argsort(label_map.colours)
        values = order[np.searchsorted(label_map.colours[order], packed) % len(order)]
        is_known = label_map.colours[values] == packed
        cause = f"which {label_map.path} does not list"
    if not is_known.all():
        colour = tuple(pixels[~is_known][0, :3].tolist())
        raise DataError(f"the mask {path} has the colour {colour}, {cause}")
    return values


def _values(image: Any, path: Path, label_map: LabelMap | None) -> Array:
    if image.mode == "P":
        return _of_palette(image)
    if image.mode == "1":
        return np.asarray(image.convert("L"))
    if len(image.getbands()) > 1:
        return _of_colours(np.asarray(image.convert("RGBA")), path, label_map)
    values = np.asarray(image)
    is_index = (values >= 0) & (values <= LARGEST_INDEX) & (values == np.rint(values))
    if not is_index.all():
        raise DataError(
            f"the mask {path} has the value {values[~is_index][0]:g}, which is no class"
        )
    return values


def read_mask(path: Path, label_map: LabelMap | None, classes: int) -> Array:
    """int16 [height, width]"""
    try:
        with opened_upright(path) as (file, image, _):
            values, is_lossy = _values(image, path, label_map), file.format == "JPEG"
    except DAMAGE as error:
        raise DataError(f"cannot read the mask {path}: {error}") from None
    if is_lossy and (classes > 2 or 0 < values.max() < DARK):
        raise DataError(f"the mask {path} is a JPEG, which blurs class indices; export it as a PNG")
    return values.astype(np.int16)
