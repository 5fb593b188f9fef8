"""YOLO: a text file for each picture, and a YAML file that names the classes and the parts."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from circlet.data.names import TEST, TRAIN, Skipped, listed, parsed
from circlet.data.readers.boxes.annotation import Annotation, Annotations, Box
from circlet.data.readers.encodings import read_lines, read_text
from circlet.data.readers.folder_layout import walk
from circlet.data.readers.photos import is_photo_by_name
from circlet.data.readers.picture_tree import PictureTree, part_lists, without_repeats
from circlet.support.errors import DataError, UnsupportedError, setting

LARGEST_YAML, LARGEST_LABELS = 256 << 10, 4 << 20
NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "labels.txt")
NOTHING = ("", "~", "null", "None")
LONGEST_PATH = 4096
MOST_CLASSES = 100_000
LARGEST_FRACTION = 1.5
"""Anything above is meant as pixels, rather than a little outside."""

log = logging.getLogger("circlet")


class _Classes(NamedTuple):
    names: tuple[str, ...] | None = None
    source: Path | None = None
    has_key_points: bool = False
    """They follow a box, where other long lines are polygons."""


def _settings(path: Path) -> dict[str, Any]:
    try:
        import yaml
    except ImportError:
        raise UnsupportedError(f"{path} needs PyYAML: pip install 'circlet[data]'") from None
    try:
        # This loader keeps a class called "no" as text, and never copies what an alias stands for.
        content = yaml.load(read_text(path, LARGEST_YAML), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(f"{path} is broken YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise DataError(f"{path} is no YOLO data set: it has no 'train' and 'names'")
    return {key: value for key, value in content.items() if value not in NOTHING}


def _texts(value: Any, key: str, path: Path) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) and each.strip() for each in values):
        raise DataError(f"{path}: {key!r} must hold plain texts, none of them empty")
    return values


def _stated_classes(settings: dict[str, Any], path: Path) -> _Classes:
    names, has_key_points = settings.get("names"), "kpt_shape" in settings
    if names is None:
        return _Classes(has_key_points=has_key_points)
    if isinstance(names, dict):
        if set(names) != set(map(str, range(len(names)))):
            raise DataError(f"{path}: 'names' must count from 0 without gaps, not {listed(names)}")
        names = [names[str(index)] for index in range(len(names))]
    if not isinstance(names, list):
        raise DataError(f"{path}: 'names' must be a list, as in [cat, dog]")
    if _texts(settings.get("nc", str(len(names))), "nc", path) != [str(len(names))]:
        raise DataError(f"{path} has {len(names)} names, but 'nc' is {settings['nc']}")
    return _Classes(tuple(_texts(names, "names", path)), path, has_key_points)


def _listed_classes(tree: PictureTree) -> _Classes:
    paths = (path for path in tree.files(*NAME_FILES) if path.name.lower() in NAME_FILES)
    lists = {tuple(read_lines(path)): path for path in paths}
    longest = max(lists, key=len, default=())
    if other := next((each for each in lists if each != longest[: len(each)]), None):
        raise DataError(f"{lists[other]} and {lists[longest]} list different classes")
    return _Classes(longest, lists[longest]) if longest else _Classes()


def _located(entry: str, bases: Sequence[Path]) -> Path | None:
    """Paths are often another machine's, or start with ../ as Roboflow's do; their ends count."""
    if len(entry) > LONGEST_PATH:
        return None
    stated = PureWindowsPath(entry)
    steps = [step for step in stated.parts if step not in (stated.anchor, "..")]
    whole = [base / stated.as_posix() for base in bases]
    ends = [base.joinpath(*steps[start:]) for start in range(len(steps)) for base in bases]
    # A copy of a data set must not be read from where its original lies.
    tried = [*ends[: len(bases)], *whole, *ends]
    return next((Path(os.path.normpath(each)) for each in tried if each.exists()), None)


def _reached(place: Path, tree: PictureTree) -> Path:
    if not tree.reaches(place):
        raise DataError(
            f"{tree.root} names {place}, which lies outside it; to read that, give a YAML file "
            "that names it as the data"
        )
    return place


def _pictures_in(place: Path, bases: Sequence[Path], tree: PictureTree) -> Iterator[Path]:
    """Of a folder, or of a file that lists them."""
    if _reached(place, tree).is_dir():
        paths = (folder / name for folder, names in walk(place, Skipped(None)) for name in names)
        yield from filter(is_photo_by_name, paths)
        return
    for line in read_lines(place):
        if picture := _located(line, [place.parent, *bases]):
            yield _reached(picture, tree)
        elif not tree.is_skipped(place.parent / line):
            raise DataError(f"{place} lists the picture {line}, which is missing")


def _stated_parts(settings: dict[str, Any], path: Path, tree: PictureTree) -> dict[str, list[Path]]:
    bases = [path.parent]
    for stated in _texts(settings.get("path", []), "path", path):
        found = _located(stated, bases)
        if found and (found.is_relative_to(path.parent) or not any(tree.pictures())):
            bases.insert(0, found)
        elif found:  # the pictures beside the file come first
            bases.append(found)
    parts: dict[str, list[Path]] = {}
    for key, value in settings.items():
        part, rest = parsed(key)
        if not part or rest:
            continue
        for entry in dict.fromkeys(_texts(value, key, path)):
            if place := _located(entry, bases):
                parts.setdefault(part, []).extend(_pictures_in(place, bases, tree))
            elif key.lower().startswith("train"):
                raise DataError(f"{path} has {key}: {entry}, which is not in {bases[0]}")
            else:  # Roboflow names all three parts, whichever it exports
                log.warning("Left out the %s part of %s, since %s is missing", part, path, entry)
    if not parts:
        raise DataError(f"{path} is no YOLO data set: it names no pictures under 'train' or 'val'")
    return parts


def _describes(settings: dict[str, Any], path: Path, folder: Path) -> bool:
    """Whether one of its parts has pictures in the folder."""
    roots = _texts(settings.get("path", []), "path", path)
    bases = [path.parent, *filter(None, (_located(root, [path.parent]) for root in roots))]
    keys = [key for key in settings if parsed(key).part and not parsed(key).stem]
    for entry in (entry for key in keys for entry in _texts(settings[key], key, path)):
        place = _located(entry, bases)
        if place and place.is_file():
            listed_pictures = (_located(line, [place.parent, *bases]) for line in read_lines(place))
            if any(each and each.resolve().is_relative_to(folder) for each in listed_pictures):
                return True
        elif place and (
            place.resolve().is_relative_to(folder) or folder.is_relative_to(place.resolve())
        ):
            return True
    return False


def _classes_above(folder: Path, candidates: Sequence[Path]) -> _Classes:
    """For one part of an export, whose names lie beside it or further up."""
    found = {}
    for path in candidates:
        try:
            settings = _settings(path)
            is_own = _describes(settings, path, folder)
        except DataError:
            if parsed(folder.name).part and path.parent == folder.parent:
                raise
            continue  # it is most likely of other data
        if is_own and (classes := _stated_classes(settings, path)).names:
            found[classes.names] = classes
    if not found and parsed(folder.name).part:
        for path in filter(Path.is_file, (folder.parent / name for name in NAME_FILES)):
            if names := tuple(read_lines(path)):
                found[names] = _Classes(names, path)
    first, *others = found.values() or [_Classes()]
    if others:
        raise DataError(
            f"{first.source} and {others[0].source} list different classes for {folder}; put the "
            "right names in a classes.txt in that folder, one on each line"
        )
    if first.source:
        log.info("Taking the names of the classes from %s", first.source)
    return first


def _found_parts(tree: PictureTree) -> dict[str, list[Path]]:
    lists = part_lists(tree.root)
    lists.pop("trainval", None)
    if lists:
        return {part: list(_pictures_in(path, [], tree)) for part, path in lists.items()}
    return tree.by_part((tree.part_of(path.parent), path, path) for path in tree.pictures())


def _box(line: str, where: str, path: Path, classes: _Classes) -> Box:
    try:
        index, *numbers = map(float, line.split())
    except ValueError:
        raise DataError(f"{path}, {where}: {line[:60]!r} is not numbers with spaces") from None
    numbers = numbers[:4] if classes.has_key_points else numbers
    if len(numbers) < 4 or len(numbers) % 2:
        raise DataError(
            f"{path}, {where}: a class is followed by {len(numbers)} numbers, which are neither "
            "a box's centre, width and height nor a polygon's points"
        )
    if max(numbers) > LARGEST_FRACTION:
        raise DataError(
            f"{path}, {where}: {max(numbers):g} looks like pixels, but YOLO's coordinates are "
            "fractions from 0 to 1; divide them by the picture's width and height"
        )
    count = len(classes.names) if classes.names else MOST_CLASSES
    if not (index.is_integer() and 0 <= index < count):
        known = f"{classes.source} lists" if classes.names else "classes count from"
        raise DataError(f"{path}, {where}: there is no class {index:g}; {known} 0 to {count - 1}")
    if len(numbers) == 4:
        x, y, width, height = numbers
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    else:
        xs, ys = numbers[::2], numbers[1::2]
        corners = min(xs), min(ys), max(xs), max(ys)
    name = classes.names[int(index)] if classes.names else str(int(index))
    return Box(name, corners, False, where)


def _annotation(picture: Path, path: Path | None, classes: _Classes) -> Annotation:
    if path is None:
        return Annotation(picture, picture, [])
    lines = enumerate(map(str.strip, read_text(path, LARGEST_LABELS).splitlines()), 1)
    boxes = [_box(line, f"line {number}", path, classes) for number, line in lines if line]
    return Annotation(picture, path, boxes, is_in_fractions=True)


class _LabelFiles:
    def __init__(self, tree: PictureTree) -> None:
        self._tree = tree
        self._by_place = {
            (tree.place_of(path.parent), path.stem): path for path in tree.files(".txt")
        }

    def of(self, picture: Path) -> Path | None:
        """In labels/ for images/, or beside it, or in another folder that mirrors its own."""
        beside = picture.with_suffix(".txt")
        before, images, after = f"/{beside.as_posix()}".rpartition("/images/")
        usual = [Path(f"{before}/labels/{after}"[1:])] if images else []
        found = next(filter(Path.is_file, [*usual, beside]), None)
        return found or self._by_place.get((self._tree.place_of(picture.parent), picture.stem))

    def check_all_have_pictures(self, used: set[Path]) -> None:
        tree, folders = self._tree, {path.parent for path in used}
        for path in self._by_place.values():
            if path.parent not in folders or path in used:
                continue
            if tree.pictures_called(path.stem, path.parent) or not is_label_file(path):
                continue
            if not any(tree.is_skipped(path.with_suffix(each)) for each in (".jpg", ".png")):
                raise DataError(f"{path} has boxes, but its picture is missing")


def is_label_file(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(256).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    fields = start.split(b"\n")[0].split()[:5]
    return len(fields) == 5 and not b"".join(fields).strip(b"0123456789.,eE+-")


def read_yolo(tree: PictureTree, path: Path | None, above: Sequence[Path] = ()) -> Annotations:
    """`path` is the YAML file, if there is one. Those `above` the tree may describe it too."""
    settings = _settings(path) if path else {}
    classes = _stated_classes(settings, path) if path else _Classes()
    if not classes.names:
        classes = _listed_classes(tree)._replace(has_key_points=classes.has_key_points)
    if not classes.names and not path:
        classes = _classes_above(tree.root, above)
    stated = _stated_parts(settings, path, tree) if path else _found_parts(tree)
    if stated.get(TRAIN) == []:  # another part would pass for it
        raise DataError(f"{path or tree.root} names a training part, but that has no pictures")
    kept = {
        part: {each: each for each in pictures if not tree.is_skipped(each)}
        for part, pictures in stated.items()
    }
    labels = _LabelFiles(tree)
    used: set[Path] = set()

    def annotations(part: str, pictures: list[Path]) -> Iterator[Annotation]:
        files = {picture: labels.of(picture) for picture in pictures}
        used.update(filter(None, files.values()))
        bare = [picture for picture, file in files.items() if file is None]
        if len(bare) == len(files):
            if part != TEST:
                raise DataError(
                    f"no {part} picture in {tree.root} has a label file; that of images/a.jpg is "
                    f"labels/a.txt, and none was found for {tree.shown(bare[:1])}"
                )
            return (Annotation(picture, picture, None) for picture in bare)
        if 2 * len(bare) > len(files):
            raise DataError(
                f"{len(bare):,} of the {len(files):,} {part} pictures in {tree.root} have no label "
                f"file: {tree.shown(bare)}. If they show no objects, give each an empty one; if "
                f"they are not labelled yet, leave them out with {setting('skip', ...)}"
            )
        if bare:
            message = "%d %s picture(s) have no label file, so they show no objects: %s"
            log.warning(message, len(bare), part, tree.shown(bare))
        files = {key: file for key, file in files.items() if not (file and tree.is_skipped(file))}
        return (_annotation(picture, file, classes) for picture, file in files.items())

    parts = {part: annotations(part, each) for part, each in without_repeats(kept).items()}
    labels.check_all_have_pictures(used)
    return Annotations("YOLO", dict(parts), classes.names)
