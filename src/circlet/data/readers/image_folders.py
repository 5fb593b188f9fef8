"""Folders of images: their parts, their classes and their pixels."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from circlet.data.dataset import Dataset, Split
from circlet.data.names import TEST, TRAIN, Name, Skipped, listed, parsed, words_of
from circlet.data.pixels import PixelRange, picture_layout, stated_range
from circlet.data.preprocessing import applied
from circlet.data.readers.photos import (
    BYTES,
    DAMAGE,
    FLOATS,
    SHORTS,
    Photo,
    is_photo,
    is_stray,
    read_photo,
)
from circlet.data.scaling import Given, with_pixels
from circlet.data.spool import spooled
from circlet.formats.class_names import name_key
from circlet.ir import Array, InputCard, Model, Scaling
from circlet.support.errors import DataError, UnsupportedError, setting

HOLDERS = ("images", "image", "imgs", "img", "photos", "pictures", "pics", "jpegimages", "data")
"""Names that say nothing about what the photos show."""
NO_CLASS = ("unknown", "unlabeled", "unlabelled", "all")
TO_PREDICT = ("pred", "predict", "prediction", "predictions", "unlabeled", "unlabelled", "unsup")
UNLABELLED = "unlabelled"
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "__pycache__")

Sources = list[tuple[str | None, Path]]
"""Folders of photos, each with its class if it has one."""

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
DARKEST = 1 / 16
"""Deep pixels that all stay below this share of white are counted in another range."""

log = logging.getLogger("circlet")


def _part_name(folder: Path) -> Name:
    part, stem = parsed(folder.name)
    if part is None and set(words_of(folder.name)) & set(TO_PREDICT):
        part = UNLABELLED
    telling = [word for word in stem.split("_") if word not in HOLDERS and not word.isdecimal()]
    return Name(part, "_".join(telling))


class FolderLayout:
    def __init__(self, root: Path, class_names: Sequence[str], skip: Skipped) -> None:
        self._root, self._skip = root, skip
        self._known = set(map(name_key, class_names))
        self.strays: set[Path] = set()
        """Files beside the folders that are no photos."""
        self.empty: set[Path] = set()

    def shown(self, path: Path) -> str:
        return path.name if path == self._root else str(path.relative_to(self._root))

    def _entries(self, folder: Path) -> list[Path]:
        """A file stands for a folder that holds only it."""
        if not folder.is_dir():
            return [folder]
        return [
            path
            for path in sorted(folder.iterdir(), key=lambda path: path.name)
            if not (self._skip and self._skip.has(path.name, self.shown(path)))
            and not (path.name.startswith(".") or path.name in SYSTEM_FOLDERS)
            and not (path.is_symlink() and self._leads_up(path))
        ]

    @staticmethod
    def _leads_up(link: Path) -> bool:
        return link.is_dir() and any(link.samefile(above) for above in link.parents)

    def files(self, folder: Path) -> Iterator[Path]:
        for path in self._entries(folder):
            yield from self.files(path) if path.is_dir() else [path]

    def _folders(self, folder: Path) -> list[Path]:
        """Those with photos."""
        folders = [path for path in self._entries(folder) if path.is_dir()]
        return [each for each in folders if any(map(is_photo, self.files(each)))]

    def _photos(self, folder: Path) -> Iterator[Path]:
        return (path for path in self._entries(folder) if not path.is_dir() and is_photo(path))

    def _inner_names(self, folder: Path) -> set[str]:
        """Of its folders, if it has no photos of its own."""
        inner = [] if any(self._photos(folder)) else self._folders(folder)
        return {name_key(each.name) for each in inner}

    def _divisions(self, folder: Path) -> list[Path]:
        """The folders among which all its photos are shared out, however deep they lie."""
        inner = [] if any(self._photos(folder)) else self._folders(folder)
        return self._divisions(inner[0]) if len(inner) == 1 else inner

    def _is_known(self, folder: Path) -> bool:
        return name_key(folder.name) in self._known

    def _error(self, paths: Sequence[Path], problem: str) -> DataError:
        return DataError(f"{self._root}: {listed(map(self.shown, paths))} {problem}")

    def _children(self, folder: Path) -> list[Path]:
        """The folders that divide its photos. Nothing may lie unused beside them."""
        folders = self._folders(folder)
        if not folders:
            return []
        if loose := list(self._photos(folder)):
            raise self._error(
                loose,
                f"lie(s) beside the folder(s) {listed(each.name for each in folders)}, in no "
                "class; move them, or leave the photos or the folders out with "
                f"{setting('skip', ...)}",
            )
        for other in (path for path in self._entries(folder) if path not in folders):
            if not other.is_dir():
                self.strays.add(other)
            elif unknown := next(itertools.filterfalse(is_stray, self.files(other)), None):
                problem = f"holds files such as {unknown.name}, which are no images"
                raise self._error([other], f"{problem}; leave it out with {setting('skip', ...)}")
            else:
                self.empty.add(other)
        return [each for each in folders if not self._is_copy(each, folders)]

    def _is_copy(self, folder: Path, beside: list[Path]) -> bool:
        """Archives often hold everything once more, a level down."""
        others = [each for each in beside if each != folder]
        inner = self._inner_names(folder)
        if len(others) < 2 or not inner or inner != {name_key(each.name) for each in others}:
            return False

        def listing(top: Path, folders: list[Path]) -> set[tuple[Path, int]]:
            photos = (path for each in folders for path in self.files(each) if is_photo(path))
            return {(path.relative_to(top), path.stat().st_size) for path in photos}

        if not listing(folder, [folder]) <= listing(folder.parent, others):
            problem = "repeats the folders beside it, with other photos; join them"
            raise self._error([folder], f"{problem}, or leave it out with {setting('skip', ...)}")
        log.info("Skipped %s, a copy of the folders beside it", folder)
        return True

    def _are_parts(self, folders: list[Path]) -> bool:
        """A class may be called train too, or test_tube."""
        if all(map(self._is_known, folders)):
            return False
        named = {each: name for each in folders if (name := _part_name(each)).part}
        if len(folders) == 1:
            return any(not name.stem for name in named.values())
        stems = Counter(name.stem for name in set(named.values()))
        if max(stems.values(), default=0) > 1:
            return True
        return any(self._inner_names(each) for each in named if not self._is_known(each))

    def _by_part(self, folders: list[Path]) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for folder in folders:
            part = _part_name(folder).part
            if part is None:
                raise self._error(
                    [folder],
                    "lies beside training or test data, and is neither; leave it out with "
                    f"{setting('skip', ...)}, or if all these folders are classes, list them with "
                    f"{setting('class_names', ...)}",
                )
            if part in found:
                problem = (
                    f"could both be the {part} data; leave one out with {setting('skip', ...)}"
                )
                raise self._error([found[part], folder], problem)
            found[part] = folder
        return found

    def _unwrapped(self, folder: Path) -> tuple[Path, list[Path]]:
        """The first folder on the way down that divides its photos, and into which."""
        while len(children := self._children(folder)) == 1:
            (only,) = children
            is_plain = name_key(only.name) in (*HOLDERS, name_key(folder.name))
            if self._is_known(only) or not (is_plain or self._folders(only)):
                break
            if not is_plain and self._are_parts(children):
                break
            folder = only
        return folder, children

    def _classes(self, folder: Path) -> Sources:
        folder, children = self._unwrapped(folder)
        if not children:
            return [(None, folder)]
        if self._are_parts(children):
            if len(children) == 1:
                return self._classes(children[0])
            raise self._error(children, "divide a part once more; name their folder as the data")
        if any(map(self._is_known, children)):
            for each in children:
                if len(inner := self._folders(each)) > 1 and self._are_parts(inner):
                    problem = "divide one class into parts, but not all; divide them alike"
                    raise self._error(inner, problem)
            return [(each.name, each) for each in children]
        if holders := [each for each in children if name_key(each.name) in HOLDERS]:
            raise self._error(
                children,
                f"are hardly classes, with {holders[0].name!r} among them; leave some out with "
                f"{setting('skip', ...)}, or if they are, list them with "
                f"{setting('class_names', ...)}",
            )
        inner = [division for each in children for division in self._divisions(each)]
        if any(map(self._is_known, inner)):
            return self._joined(children)
        if inner:
            names = listed(dict.fromkeys(each.name for each in inner))
            raise self._error(
                children,
                f"could be the classes, or could hold them, as in {names}; list the classes with "
                f"{setting('class_names', ...)}, or name an inner folder as the data",
            )
        return [(each.name, each) for each in children]

    def _joined(self, groups: list[Path]) -> Sources:
        log.info("Joining the classes in %s", listed(map(self.shown, groups)))
        sources = [source for each in groups for source in self._classes(each)]
        if classless := [folder for name, folder in sources if name is None]:
            raise self._error(
                classless, f"lie(s) in no class; leave that out with {setting('skip', ...)}"
            )
        return sources

    def _has_own_parts(self, folder: Path) -> bool:
        """As the class in cats/train and cats/test has."""
        inner = self._folders(folder)
        is_class = self._is_known(folder) or not any(map(self._folders, inner))
        return is_class and self._are_parts(inner)

    def _without_placeholder(self, sources: Sources) -> Sources:
        """Keras needs a folder even around photos without a class, as in test/unknown."""
        (_, folder), *others = sources
        is_placeholder = name_key(folder.name) in NO_CLASS or _part_name(folder).part
        if is_placeholder and not others and not self._is_known(folder):
            return [(None, folder)]
        return sources

    def _sources_by_part(self) -> dict[str, Sources]:
        folder, children = self._unwrapped(self._root)
        found: dict[str, Sources] = {}
        if self._are_parts(children):
            by_part = self._by_part(children)
            for part in sorted(by_part, key=lambda part: part != TRAIN):
                found[part] = self._without_placeholder(self._classes(by_part[part]))
                self._known |= {name_key(name) for name, _ in found[part] if name}
        elif children and all(map(self._has_own_parts, children)):
            for each in children:
                for part, inner in self._by_part(self._children(each)).items():
                    found.setdefault(part, []).append((each.name, inner))
        else:
            found[TRAIN] = self._without_placeholder(self._classes(folder))
        return found

    def parts(self) -> dict[str, Sources]:
        found = self._sources_by_part()
        if unlabelled := found.pop(UNLABELLED, None):
            folders = [each for _, each in unlabelled]
            if TEST not in found:
                found[TEST] = unlabelled
            elif unlabelled[0][0] is None and found[TEST][0][0] is not None:
                log.info("Skipped %s, whose photos have no classes to learn or score", folders[0])
            else:
                raise self._error(
                    folders, f"could be test data too; leave one out with {setting('skip', ...)}"
                )
        return found


def _scale_advice(above: int) -> str:
    return setting("scale", f"{above}/WHITE", python=f"scale={above}/WHITE")


class _PixelReader:
    """Where only the pictures can tell the range, it leaves the pixels from 0 to 255."""

    def __init__(self, model: Model, given: Given | None) -> None:
        tensor, self._card = model.inputs[0], model.card.input(0)
        layout = picture_layout(tensor)
        if layout is None:
            raise DataError(f"the input {tensor} is no image of 1, 3 or 4 channels")
        self._is_channels_first, self._mode = layout.is_channels_first, MODES[layout.channels]
        self._size = None if any(tensor.unknown_axes) else (layout.width, layout.height)
        """If the model leaves it open, the first image decides."""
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
        """The data with the range that its pixels were given, if any."""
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
        if self._card.colour == "bgr" and self._mode != "L":
            pixels = pixels[..., [2, 1, 0, 3][: len(self._mode)]]
        values = applied(self._scaling, pixels)
        return (values.transpose(2, 0, 1) if self._is_channels_first else values)[None]


def _split(sources: Sources, layout: FolderLayout, reader: _PixelReader) -> Split:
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
            f"or leave them out with {setting('skip', ...)}: {listed(map(layout.shown, failures))}"
        )
    if not names:
        raise DataError(f"{sources[0][1]} holds no images")
    return Split(x, None if None in names else np.array(names))


def read_images(
    folder: Path,
    model: Model | None,
    given: Given | None,
    class_names: Sequence[str],
    skip: Skipped,
) -> Dataset:
    from importlib.util import find_spec

    if find_spec("PIL") is None:
        raise UnsupportedError("folders of images need Pillow: pip install 'circlet[data]'")
    layout = FolderLayout(folder, class_names, skip)
    parts = layout.parts()
    if model is None or len(model.inputs) != 1:
        raise DataError(f"the images in {folder} take their size from a model's one input")
    reader = _PixelReader(model, given)
    splits = {part: _split(sources, layout, reader) for part, sources in parts.items()}
    reader.check_not_black()
    for empty in sorted(layout.empty):
        log.warning("Skipped %s, which holds no images", empty)
    if layout.strays:
        shown = listed(map(layout.shown, sorted(layout.strays)))
        log.warning("Skipped %d stray file(s), which hold no image: %s", len(layout.strays), shown)
    counts = [f"{len(split.x):,} {part}" for part, split in splits.items()]
    count = " and ".join(counts) if len(counts) > 1 else counts[0].split()[0]
    log.info("Read %s images", count)
    data = Dataset.of(str(folder), splits, are_labels_typed=True, source="pictures")
    return reader.with_range(data)
