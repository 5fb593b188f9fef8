"""Telling masks from pictures by their names, and which belongs to which."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from circlet.data.names import TEST, parsed
from circlet.data.readers.picture_tree import LABEL_WORDS, ROLE_WORDS, PictureTree
from circlet.support.errors import DataError, setting

MASK_ENDING = re.compile(r"[_. -](mask|seg|segmentation|gt|label)$", re.IGNORECASE)

Pair = tuple[Path, Path | None]
"""A picture and its mask."""

log = logging.getLogger("circlet")


def _role_words(folder: Path, tree: PictureTree) -> set[str]:
    """All words of the innermost name that says what the folder holds."""
    names = reversed(folder.relative_to(tree.root).parts)
    words = (set(parsed(name).stem.split("_")) for name in names)
    return next((each for each in words if each & ROLE_WORDS), set())


def pictures_and_masks(tree: PictureTree) -> tuple[list[Path], list[Path]]:
    """Beside plain masks, those of another sort are neither, such as VOC's SegmentationObject."""
    roles = {folder: _role_words(folder, tree) for folder in tree.folders}
    pictures: list[Path] = []
    plain: list[Path] = []
    others: list[Path] = []
    for path in tree.pictures():
        words = roles[path.parent]
        if words & LABEL_WORDS:
            (plain if words <= ROLE_WORDS else others).append(path)
        else:
            pictures.append(path)
    if pictures and (plain or others):
        return pictures, plain or others
    stems = {path.parent / path.stem: path for path in tree.pictures()}
    beside = {
        path
        for path in tree.pictures()
        if MASK_ENDING.search(path.stem) and path.parent / MASK_ENDING.sub("", path.stem) in stems
    }
    return [path for path in tree.pictures() if path not in beside], sorted(beside)


class _Masks:
    def __init__(self, tree: PictureTree, paths: list[Path]) -> None:
        self._tree = tree
        self._by_name: dict[tuple[tuple[str, ...], str], list[Path]] = {}
        for path in paths:
            for stem in {path.stem, MASK_ENDING.sub("", path.stem)}:
                key = tree.place_of(path.parent), stem.casefold()
                self._by_name.setdefault(key, []).append(path)

    def of(self, picture: Path) -> Path | None:
        """In the folder that mirrors the picture's, or in one for all parts."""
        place = self._tree.place_of(picture.parent)
        for each in (place, ("", *place[1:])):
            for stem in (picture.stem, picture.name):
                found = self._by_name.get((each, stem.casefold()), [])
                if len(found) > 1:
                    raise DataError(
                        f"{picture} has several masks: {self._tree.shown(found)}; leave all but "
                        f"one out with {setting('skip', ...)}"
                    )
                if found:
                    return found[0]
        return None


def _with_parts(
    tree: PictureTree, pictures: list[Path], folder: Path
) -> Iterator[tuple[str | None, Path]]:
    lists = tree.listed_parts(folder, "Segmentation")
    if not lists:
        yield from ((tree.part_of(path.parent), path) for path in pictures)
    by_stem = {path.stem: path for path in pictures}
    for part, (source, stems) in lists.items():
        for stem in dict.fromkeys(stems):
            if stem in by_stem:
                yield part, by_stem[stem]
            elif not tree.is_skipped(folder / f"{stem}.png"):
                raise DataError(f"{source} lists the picture {stem}, which is missing")


def pairs_by_part(tree: PictureTree, needs_masks: bool) -> dict[str, list[Pair]]:
    pictures, paths = pictures_and_masks(tree)
    found = _with_parts(tree, pictures, paths[0].parent)
    parts = tree.by_part((part, path, path) for part, path in found)
    if not needs_masks:
        return {part: [(path, None) for path in each] for part, each in parts.items()}
    masks = _Masks(tree, paths)
    pairs = {part: [(path, masks.of(path)) for path in each] for part, each in parts.items()}
    owners: dict[Path, Path] = {}
    for part, each in pairs.items():
        bare = [picture for picture, mask in each if mask is None]
        if bare and not (part == TEST and len(bare) == len(each) and len(pairs) > 1):
            raise DataError(
                f"{tree.root} has no mask for {tree.shown(bare)}; that of images/a.jpg is "
                f"masks/a.png. Add it, or leave the picture out with {setting('skip', ...)}"
            )
        for picture, mask in each:
            if mask and owners.setdefault(mask, picture) != picture:
                raise DataError(
                    f"{mask} could be the mask of either of {tree.shown([owners[mask], picture])}"
                )
    if spare := [path for path in paths if path not in owners]:
        log.warning("Left out %d mask(s) without a picture: %s", len(spare), tree.shown(spare))
    return pairs
