"""Pascal VOC: an XML file for each picture, and perhaps lists of the parts."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

from circlet.data.names import TEST
from circlet.data.readers.boxes.annotation import Annotation, Annotations, Box, stated_size
from circlet.data.readers.encodings import read_text
from circlet.data.readers.picture_tree import PictureTree
from circlet.support.errors import DataError

LARGEST_FILE = 4 << 20
CORNERS = ("xmin", "ymin", "xmax", "ymax")

log = logging.getLogger("circlet")


def _root_of(path: Path) -> ElementTree.Element:
    text = read_text(path, LARGEST_FILE)
    if "<!ENTITY" in text:  # they can expand without bounds, and no labelling tool writes any
        raise DataError(f"{path} declares XML entities, which annotations may not have")
    try:
        root = ElementTree.fromstring(text.lstrip())
    except (ElementTree.ParseError, ValueError) as error:
        raise DataError(f"{path} is broken XML: {error}") from None
    if root.tag != "annotation":
        raise DataError(f"{path} is no Pascal VOC file: it holds <{root.tag}>, not <annotation>")
    return root


def _text(element: ElementTree.Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _box(element: ElementTree.Element, where: str, path: Path) -> Box:
    def corner(tag: str) -> float:
        text = _text(element, f"bndbox/{tag}")
        try:
            return float(text)
        except ValueError:
            problem = f"its <{tag}> is {text!r}, which is no number"
            problem = problem if text else f"it has no <bndbox> with <{tag}>"
            raise DataError(f"{path}, {where}: {problem}") from None

    if not (name := _text(element, "name")):
        raise DataError(f"{path}, {where}: it has no <name>")
    left, top, right, bottom = map(corner, CORNERS)
    is_hard = _text(element, "difficult").lower() in ("1", "true")
    return Box(name, (left, top, right, bottom), is_hard, where)


def _annotation(path: Path, picture: Path) -> Annotation:
    root = _root_of(path)
    objects = enumerate(root.findall("object"), 1)
    boxes = [_box(element, f"object {number}", path) for number, element in objects]
    size = stated_size(_text(root, "size/width"), _text(root, "size/height"))
    return Annotation(picture, path, boxes, size)


def _picture_of(path: Path, tree: PictureTree) -> Path | None:
    """The file's own name counts first, since renaming leaves <filename> behind."""
    found = tree.pictures_called(path.stem, path.parent)
    if len(found) == 1:
        return found[0]
    name = _text(_root_of(path), "filename") or path.stem
    stated = PureWindowsPath(name)
    found = found or tree.pictures_called(stated.stem, path.parent)
    if not found and tree.is_skipped(path.with_name(stated.name or path.name)):
        return None
    return tree.the_picture(found, name, path)


def _files_by_part(tree: PictureTree) -> Iterator[tuple[str | None, Path]]:
    """XML files; or for a test part without any, its pictures."""
    folders: dict[Path, dict[str, Path]] = defaultdict(dict)
    for path in tree.files(".xml"):
        folders[path.parent][path.stem] = path
    for folder, files in folders.items():
        lists = {} if tree.part_of(folder) else tree.listed_parts(folder, "Main")
        if not lists:
            yield from ((tree.part_of(folder), path) for path in files.values())
            continue
        unlisted = dict(files)
        for part, (source, lines) in lists.items():
            names = [PureWindowsPath(line) for line in dict.fromkeys(lines)]
            stems = [name.name if name.name in files else name.stem for name in names]
            if part == TEST and files.keys().isdisjoint(stems):
                for stem in stems:
                    yield part, tree.the_picture(tree.pictures_called(stem, folder), stem, source)
                continue
            for stem in stems:
                unlisted.pop(stem, None)
                if stem in files:
                    yield part, files[stem]
                elif not tree.is_skipped(folder / f"{stem}.xml"):
                    raise DataError(f"{source} lists {stem}, but {folder} has no {stem}.xml")
        if unlisted:
            shown = tree.shown(unlisted.values())
            log.warning(
                "Left out %d file(s) that ImageSets does not list: %s", len(unlisted), shown
            )


def _warn_of_unlabelled(tree: PictureTree, used: set[Path]) -> None:
    """Unlike in YOLO's layout, nothing says that such pictures were ever looked at."""
    folders, stems = {path.parent for path in used}, {path.stem for path in tree.files(".xml")}
    places = set(map(tree.place_of, folders))
    others = [
        path
        for path in tree.pictures()
        if path not in used
        and (path.parent in folders or tree.place_of(path.parent) not in places)
        and (path.stem not in stems or tree.part_of(path.parent))
    ]
    if others:
        log.warning(
            "Left out %d picture(s) without an XML file: %s", len(others), tree.shown(others)
        )


def read_voc(tree: PictureTree) -> Annotations:
    def pairs() -> Iterator[tuple[str | None, Path, tuple[Path, Path]]]:
        for part, path in _files_by_part(tree):
            is_xml = path.suffix.lower() == ".xml"
            if picture := _picture_of(path, tree) if is_xml else path:
                yield part or tree.part_of(picture.parent), picture, (path, picture)

    def annotations(files: list[tuple[Path, Path]]) -> Iterator[Annotation]:
        for path, picture in files:
            yield Annotation(path, path, None) if path == picture else _annotation(path, picture)

    parts = tree.by_part(pairs())
    _warn_of_unlabelled(tree, {picture for files in parts.values() for _, picture in files})
    return Annotations("Pascal VOC", {part: annotations(files) for part, files in parts.items()})
