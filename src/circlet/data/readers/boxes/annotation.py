"""What every format says of one picture, and how its boxes become fractions of the input."""

import logging
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from circlet.data.names import listed
from circlet.data.readers.pixel_reader import SAME_PROPORTIONS, Picture
from circlet.ir import Array
from circlet.support.errors import DataError

MOST_BOXES = 1000
"""In one picture. Every picture gets as many rows as the fullest."""
SLACK_PIXELS, SLACK_SHARE = 2, 0.01
"""Tools count from 0 or from 1, and round, so a box may cross an edge by the larger of these."""
SIDEWAYS: dict[str | None, Callable[..., tuple[Array, Array]]] = {
    "TRANSPOSE": lambda x, y: (y, x),
    "ROTATE_270": lambda x, y: (1 - y, x),
    "TRANSVERSE": lambda x, y: (1 - y, 1 - x),
    "ROTATE_90": lambda x, y: (y, 1 - x),
}
"""Where each of these turns takes a point, in fractions."""

log = logging.getLogger("circlet")


class Box(NamedTuple):
    name: str
    corners: tuple[float, float, float, float]
    """Left, top, right and bottom."""
    is_hard: bool
    """A crowd, or marked as difficult."""
    where: str
    """In its file, as in "line 3"."""


class Annotation(NamedTuple):
    picture: Path
    source: Path
    boxes: list[Box] | None
    """None in a part without labels."""
    size: tuple[float, float] | None = None
    """The width and height that the file states."""
    is_in_fractions: bool = False


class Annotations(NamedTuple):
    format: str
    parts: dict[str, Iterable[Annotation]]
    """Each can be gone through once, and may read its files only then."""
    class_names: tuple[str, ...] | None = None
    """If the data gives them an order."""


def stated_size(width: object, height: object) -> tuple[float, float] | None:
    """Some tools write 0, or nothing."""
    try:
        size = float(str(width)), float(str(height))
    except ValueError:
        return None
    return size if all(0 < side < math.inf for side in size) else None


def _described(box: Box, annotation: Annotation) -> str:
    left, top, right, bottom = box.corners
    return (
        f"{annotation.source}, {box.where}: the box from ({left:g}, {top:g}) to "
        f"({right:g}, {bottom:g})"
    )


class Placer:
    """Checks boxes and moves them with their pictures. It keeps what is to be said at the end."""

    def __init__(self) -> None:
        self._flat: list[str] = []
        self._turned: list[str] = []
        self._resized: list[str] = []
        self._doubt: str | None = None
        """About a picture that is smaller than stated, as its boxes may have shrunk with it."""
        self._are_boxes_as_stated = False

    def _drawn_on(
        self, annotation: Annotation, picture: Picture, corners: Array
    ) -> tuple[tuple[float, float], bool]:
        """The size that the boxes count in, and whether that is of the picture before its turn."""
        stated, (width, height) = annotation.size, picture.size
        if stated is None or np.allclose(stated, picture.size, rtol=0, atol=1):
            return picture.size, False
        if picture.turn in SIDEWAYS and stated == (height, width):
            self._turned.append(annotation.picture.name)
            return stated, True
        problem = (
            f"{annotation.source} says that {annotation.picture.name} has {stated[0]:g}x"
            f"{stated[1]:g} pixels, but it has {width}x{height}"
        )
        if not math.isclose(stated[0] / stated[1], width / height, rel_tol=SAME_PROPORTIONS):
            raise DataError(f"{problem}; if it was cropped or turned, its boxes must be too")
        self._resized.append(annotation.picture.name)
        if stated[0] > width:
            self._doubt = self._doubt or problem
            reach = corners.reshape(-1, 2).max(0) - SLACK_PIXELS
            self._are_boxes_as_stated |= bool((reach > picture.size).any())
        return stated, False

    def _fractions(self, annotation: Annotation, boxes: list[Box], picture: Picture) -> Array:
        """[box, corner, x or y] in the upright picture."""
        corners = np.array([box.corners for box in boxes]).reshape(-1, 2, 2)
        size, is_sideways = self._drawn_on(annotation, picture, corners)
        fractions = corners if annotation.is_in_fractions else corners / size
        slack = np.maximum(np.divide(SLACK_PIXELS, size), SLACK_SHARE)
        extent = "from 0 to 1" if annotation.is_in_fractions else f"of {size[0]:g}x{size[1]:g}"
        faults = {
            "is not finite": ~np.isfinite(corners),
            "is inverted: it ends before it starts": corners[:, 1:] < corners[:, :1],
            f"lies outside its picture, {annotation.picture.name} {extent}": (
                (fractions < -slack) | (fractions > 1 + slack)
            ),
        }
        for fault, has_it in faults.items():
            if has_it.any():
                box = boxes[has_it.any((1, 2)).argmax()]
                raise DataError(f"{_described(box, annotation)} {fault}")
        fractions = fractions.clip(0, 1)
        if is_sideways:
            turned = SIDEWAYS[picture.turn](fractions[..., 0], fractions[..., 1])
            fractions = np.sort(np.stack(turned, -1), axis=1)
        return fractions

    def placed(self, annotation: Annotation, picture: Picture) -> list[tuple[Box, Array]]:
        """Each box that has an area, with its corners as fractions of the input."""
        boxes = annotation.boxes
        if not boxes:
            return []
        if len(boxes) > MOST_BOXES:
            raise DataError(
                f"{annotation.source} gives {annotation.picture.name} {len(boxes):,} boxes, and a "
                f"picture may have {MOST_BOXES:,}; cut it into tiles"
            )
        fractions = self._fractions(annotation, boxes, picture)
        moved = (fractions * picture.frame[2:] + picture.frame[:2]).astype(np.float32)
        has_area = (moved[:, 1] > moved[:, 0]).all(1)
        self._flat += [annotation.picture.name] * int((~has_area).sum())
        return [(boxes[index], moved[index].ravel()) for index in np.flatnonzero(has_area)]

    def conclude(self) -> None:
        if self._doubt and not self._are_boxes_as_stated:
            raise DataError(f"{self._doubt}, and its boxes could count in either; mend the size")
        notes = {
            "Left out %d box(es) without an area, in %s": self._flat,
            "Turned the boxes of %d picture(s), whose stated size is from before the turn that "
            "their EXIF data asks for: %s": self._turned,
            "Resized the boxes of %d picture(s), whose size is not the stated one: %s": (
                self._resized
            ),
        }
        for note, names in notes.items():
            if names:
                log.warning(note, len(names), listed(dict.fromkeys(names)))
