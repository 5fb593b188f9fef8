"""The files of a data set whose pictures have labels in other files, and which belong together."""

import functools
import itertools
import logging
import operator
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from circlet.data.names import TEST, TRAIN, VALIDATION, Skipped, listed, parsed
from circlet.data.readers.encodings import read_lines
from circlet.data.readers.folder_layout import walk
from circlet.data.readers.image_folders import HOLDERS
from circlet.data.readers.photos import is_photo_by_name
from circlet.support.errors import DataError, setting

LABEL_WORDS = frozenset(
    {"annotations", "annotation", "anns", "ann", "labels", "label", "xml", "xmls", "txt"}
    | {"masks", "mask", "segmentation", "segmentations", "segmentationclass", "seg", "class"}
    | {"gt", "ground", "truth", "groundtruth", "targets", "trimaps"}
)
ROLE_WORDS = LABEL_WORDS | {*HOLDERS, "jpeg", "jpg", "png", "dir"}
"""In a folder's name they say what kind of file it holds, and nothing about which samples."""

Item = TypeVar("Item")

log = logging.getLogger("circlet")


def part_lists(folder: Path) -> dict[str, Path]:
    """Its files such as train.txt, by their parts. VOC's trainval.txt has a key of its own."""
    found = {}
    for path in sorted(folder.glob("*.[tT][xX][tT]")):
        part, rest = parsed(path.stem)
        if part and not rest:
            found[part] = path
        elif path.stem.lower() == "trainval":
            found["trainval"] = path
    return found


def without_repeats(parts: Mapping[str, Mapping[Any, Item]]) -> dict[str, list[Item]]:
    """A picture stays in the first part that has it, as it could not be unseen in another."""
    seen: set[Any] = set()
    result = {}
    for part in (part for part in (TRAIN, VALIDATION, TEST) if part in parts):
        kept = [item for key, item in parts[part].items() if key not in seen]
        if repeats := len(parts[part]) - len(kept):
            log.warning("Left out %d %s picture(s), which another part has too", repeats, part)
        seen.update(parts[part])
        if kept:
            result[part] = kept
    return result


def _shared(one: Sequence[str], other: Sequence[str]) -> int:
    """How many names both start with."""
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))


class PictureTree:
    def __init__(self, root: Path, skip: Skipped, reach: Path | None = None) -> None:
        """Annotations may name pictures anywhere in `reach`, which by default is the root."""
        self.root, self.skip, self._reach = root, skip, reach or root
        self.folders = {folder: names for folder, names in walk(root, skip) if names}
        self._top = self._unwrapped()
        self._parts: dict[Path, str | None] = {}
        self._places: dict[Path, tuple[str, ...]] = {}

    def _unwrapped(self) -> Path:
        """The name of a folder around all pictures, as in road_test, does not make them a part."""
        holders = [
            folder
            for folder, names in self.folders.items()
            if any(is_photo_by_name(Path(name)) for name in names)
        ]
        top = self.root
        for name in Path(os.path.commonpath(holders or [top])).relative_to(top).parts:
            if parsed(name).part and not self._telling_words(name):
                break
            top /= name
        return top

    @staticmethod
    def _telling_words(name: str) -> list[str]:
        return [word for word in parsed(name).stem.split("_") if word and word not in ROLE_WORDS]

    def shown(self, paths: Iterable[Path]) -> str:
        return listed(os.path.relpath(path, self.root) for path in paths)

    def files(self, *suffixes: str) -> Iterator[Path]:
        for folder, names in self.folders.items():
            yield from (folder / name for name in names if name.lower().endswith(suffixes))

    def pictures(self) -> Iterator[Path]:
        return filter(is_photo_by_name, self.files(""))

    def reaches(self, path: Path) -> bool:
        """By its name alone, as the links in a data set are the user's own."""
        return Path(os.path.normpath(path)).is_relative_to(self._reach)

    def is_skipped(self, path: Path) -> bool:
        """For a file that a list or an annotation names."""
        if not self.skip:
            return False
        inner = Path(os.path.relpath(path, self.root))
        return any(self.skip.has(each.name, str(each)) for each in (inner, *inner.parents[:-1]))

    def part_of(self, folder: Path) -> str | None:
        """By the innermost name that tells."""
        if folder not in self._parts:
            names = Path(os.path.relpath(folder, self._top)).parts
            parts = (parsed(name).part for name in reversed(names))
            self._parts[folder] = next(filter(None, parts), None)
        return self._parts[folder]

    def place_of(self, folder: Path) -> tuple[str, ...]:
        """The same for images/train and labels/train, or for val_images and val_masks."""
        if folder not in self._places:
            names = Path(os.path.relpath(folder, self.root)).parts
            words = (word for name in names for word in self._telling_words(name))
            self._places[folder] = (self.part_of(folder) or "", *words)
        return self._places[folder]

    @functools.cached_property
    def _by_stem(self) -> dict[str, dict[tuple[str, ...], list[Path]]]:
        found: dict[str, dict[tuple[str, ...], list[Path]]] = defaultdict(dict)
        for path in self.pictures():
            found[path.stem.casefold()].setdefault(self.place_of(path.parent), []).append(path)
        return dict(found)

    def pictures_called(self, stem: str, near: Path, part: str | None = None) -> list[Path]:
        """Those that an annotation in the folder `near` could mean."""
        places = self._by_stem.get(stem.casefold(), {})
        if not part and (beside := places.get(self.place_of(near))):
            return beside
        part = part or self.part_of(near)
        found = [path for paths in places.values() for path in paths]
        own = [path for path in found if self.part_of(path.parent) == part]
        return own or [path for path in found if not (part and self.part_of(path.parent))]

    def the_picture(self, found: Sequence[Path], name: str, source: Path) -> Path:
        """The one that suits best the name that `source` gives it, which may have folders."""
        wanted = name.replace("\\", "/").casefold().split("/")[::-1]

        def likeness(path: Path) -> tuple[int, bool, int]:
            own = [each.casefold() for each in reversed(path.parts)]
            is_held = path.parent.name.casefold() in HOLDERS
            return _shared(wanted, own), is_held, _shared(path.parts, source.parts)

        if not found:
            raise DataError(f"{source} is about the picture {name}, which {self.root} lacks")
        if len(found) == 1:
            return found[0]
        best, second, *_ = sorted(found, key=likeness, reverse=True)
        if likeness(best) == likeness(second):
            raise DataError(
                f"{source} could be about either of {self.shown([best, second])}; leave one out "
                f"with {setting('skip', ...)}"
            )
        return best

    def by_part(self, items: Iterable[tuple[str | None, Path, Item]]) -> dict[str, list[Item]]:
        """Each item comes with its part, if anything names one, and its picture."""
        parts: dict[str | None, dict[Path, Item]] = defaultdict(dict)
        for part, picture, item in items:
            if picture in parts[part]:
                raise DataError(
                    f"{picture} is labelled twice; leave one of the files out with "
                    f"{setting('skip', ...)}"
                )
            parts[part][picture] = item
        if None in parts and TRAIN in parts:
            raise DataError(
                f"{self.root}: {self.shown(parts[None])} lie(s) beside the training data, in no "
                f"part; move that, or leave it out with {setting('skip', ...)}"
            )
        return without_repeats({part or TRAIN: each for part, each in parts.items()})

    def listed_parts(self, folder: Path, kind: str) -> dict[str, tuple[Path, list[str]]]:
        """What the nearest ImageSets/`kind` above the folder lists for each part, and where."""
        above = (each for each in (folder, *folder.parents) if each.is_relative_to(self.root))
        sets = (each / "ImageSets" / kind for each in above)
        lists = next((part_lists(each) for each in sets if each in self.folders), {})
        found = {
            part: (path, read_lines(path))
            for part, path in lists.items()
            if path.name in self.folders[path.parent]
        }
        if (both := found.pop("trainval", None)) and TRAIN not in found:
            held_out = set(found[VALIDATION][1] if VALIDATION in found else ())
            found[TRAIN] = both[0], [name for name in both[1] if name not in held_out]
        return found
