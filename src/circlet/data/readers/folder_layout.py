"""Which folders of a data set are its parts and its classes, whatever kind of file they hold."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from circlet.data.names import TEST, TRAIN, Name, Skipped, listed, parsed, words_of
from circlet.formats.class_names import name_key
from circlet.support.errors import DataError, setting

NO_CLASS = ("unknown", "unlabeled", "unlabelled", "all")
TO_PREDICT = ("pred", "predict", "prediction", "predictions", "unlabeled", "unlabelled", "unsup")
UNLABELLED = "unlabelled"
DEEPEST = 64
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "__pycache__")

Sources = list[tuple[str | None, Path]]
"""Folders of samples, each with its class if it has one."""

log = logging.getLogger("circlet")


class Medium(NamedTuple):
    """A kind of file, such as images."""

    noun: str
    holders: tuple[str, ...]
    """Names of folders that say nothing about the class of what is in them."""
    is_sample: Callable[[Path], bool]
    is_stray: Callable[[Path], bool]
    """Whether a file surely holds no sample."""


def _part_name(folder: Path, holders: Sequence[str]) -> Name:
    part, stem = parsed(folder.name)
    if part is None and set(words_of(folder.name)) & set(TO_PREDICT):
        part = UNLABELLED
    telling = [word for word in stem.split("_") if word not in holders and not word.isdecimal()]
    return Name(part, "_".join(telling))


def _is_kept(path: Path, root: Path, skip: Skipped) -> bool:
    """Unless it is skipped, hidden, or a link to a folder above it."""
    if skip and skip.has(path.name, str(path.relative_to(root))):
        return False
    if path.name.startswith((".", "~$")) or path.name in SYSTEM_FOLDERS:
        return False
    if len(path.parts) - len(root.parts) > DEEPEST:
        raise DataError(f"{root} has folders within folders beyond the limit of {DEEPEST} levels")
    is_linked_folder = path.is_symlink() and path.is_dir()
    return not (is_linked_folder and any(map(path.samefile, path.absolute().parents)))


def walk(root: Path, skip: Skipped) -> Iterator[tuple[Path, list[str]]]:
    """Each folder, with the names of its files."""

    def fail(error: OSError) -> None:
        raise error

    for top, folders, files in os.walk(root, onerror=fail, followlinks=True):
        folder = Path(top)
        folders[:] = sorted(name for name in folders if _is_kept(folder / name, root, skip))
        yield folder, sorted(name for name in files if _is_kept(folder / name, root, skip))


class FolderLayout:
    def __init__(
        self, root: Path, class_names: Sequence[str], skip: Skipped, medium: Medium
    ) -> None:
        self._root, self._skip, self._medium = root, skip, medium
        self._known = set(map(name_key, class_names))
        self.strays: set[Path] = set()
        """Files beside the folders that are no samples."""
        self.empty: set[Path] = set()

    def shown(self, path: Path) -> str:
        return path.name if path == self._root else str(path.relative_to(self._root))

    def _entries(self, folder: Path) -> list[Path]:
        """A file stands for a folder that holds only it."""
        if not folder.is_dir():
            return [folder]
        paths = sorted(folder.iterdir(), key=lambda path: path.name)
        return [path for path in paths if _is_kept(path, self._root, self._skip)]

    def files(self, folder: Path) -> Iterator[Path]:
        for path in self._entries(folder):
            yield from self.files(path) if path.is_dir() else [path]

    def _folders(self, folder: Path) -> list[Path]:
        """Those with samples."""
        folders = [path for path in self._entries(folder) if path.is_dir()]
        return [each for each in folders if any(map(self._medium.is_sample, self.files(each)))]

    def _samples(self, folder: Path) -> Iterator[Path]:
        return (
            path
            for path in self._entries(folder)
            if not path.is_dir() and self._medium.is_sample(path)
        )

    def _inner_names(self, folder: Path) -> set[str]:
        """Of its folders, if it has no samples of its own."""
        inner = [] if any(self._samples(folder)) else self._folders(folder)
        return {name_key(each.name) for each in inner}

    def _divisions(self, folder: Path) -> list[Path]:
        """The folders among which all its samples are shared out, however deep they lie."""
        inner = [] if any(self._samples(folder)) else self._folders(folder)
        return self._divisions(inner[0]) if len(inner) == 1 else inner

    def _is_known(self, folder: Path) -> bool:
        return name_key(folder.name) in self._known

    def _error(self, paths: Sequence[Path], problem: str) -> DataError:
        return DataError(f"{self._root}: {listed(map(self.shown, paths))} {problem}")

    def _children(self, folder: Path) -> list[Path]:
        """The folders that divide its samples. Nothing may lie unused beside them."""
        folders = self._folders(folder)
        if not folders:
            return []
        if loose := list(self._samples(folder)):
            raise self._error(
                loose,
                f"lie(s) beside the folder(s) {listed(each.name for each in folders)}, in no "
                f"class; move them, or leave the {self._medium.noun}s or the folders out with "
                f"{setting('skip', ...)}",
            )
        for other in (path for path in self._entries(folder) if path not in folders):
            if not other.is_dir():
                self.strays.add(other)
            elif unknown := next(
                itertools.filterfalse(self._medium.is_stray, self.files(other)), None
            ):
                problem = f"holds files such as {unknown.name}, which are no {self._medium.noun}s"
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
            samples = (
                path
                for each in folders
                for path in self.files(each)
                if self._medium.is_sample(path)
            )
            return {(path.relative_to(top), path.stat().st_size) for path in samples}

        if not listing(folder, [folder]) <= listing(folder.parent, others):
            problem = f"repeats the folders beside it, with other {self._medium.noun}s; join them"
            raise self._error([folder], f"{problem}, or leave it out with {setting('skip', ...)}")
        log.info("Skipped %s, a copy of the folders beside it", folder)
        return True

    def _are_parts(self, folders: list[Path]) -> bool:
        """A class may be called train too, or test_tube."""
        if all(map(self._is_known, folders)):
            return False
        named = {
            each: name for each in folders if (name := _part_name(each, self._medium.holders)).part
        }
        if len(folders) == 1:
            return any(not name.stem for name in named.values())
        stems = Counter(name.stem for name in set(named.values()))
        if max(stems.values(), default=0) > 1:
            return True
        return any(self._inner_names(each) for each in named if not self._is_known(each))

    def _by_part(self, folders: list[Path]) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for folder in folders:
            part = _part_name(folder, self._medium.holders).part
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
        """The first folder on the way down that divides its samples, and into which."""
        while len(children := self._children(folder)) == 1:
            (only,) = children
            is_plain = name_key(only.name) in (*self._medium.holders, name_key(folder.name))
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
        if holders := [each for each in children if name_key(each.name) in self._medium.holders]:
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
        """Keras needs a folder even around samples without a class, as in test/unknown."""
        (_, folder), *others = sources
        is_placeholder = (
            name_key(folder.name) in NO_CLASS or _part_name(folder, self._medium.holders).part
        )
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
                log.info("Skipped %s, which has no classes to learn or score", folders[0])
            else:
                raise self._error(
                    folders, f"could be test data too; leave one out with {setting('skip', ...)}"
                )
        return found

    def warn_of_skipped(self) -> None:
        noun = self._medium.noun
        for empty in sorted(self.empty):
            log.warning("Skipped %s, which holds no %ss", empty, noun)
        if self.strays:
            count, shown = len(self.strays), listed(map(self.shown, sorted(self.strays)))
            log.warning("Skipped %d stray file(s), which hold no %s: %s", count, noun, shown)

    def unreadable(self, failures: Mapping[Path, Exception]) -> DataError:
        path, error = next(iter(failures.items()))
        return DataError(
            f"cannot read the {self._medium.noun} {path}: {error}. Mend or remove {len(failures)} "
            f"such file(s), or leave them out with {setting('skip', ...)}: "
            f"{listed(map(self.shown, failures))}"
        )


def counted(counts: Mapping[str, int]) -> str:
    """As in "900 train and 300 test", or for one part "900"."""
    if len(counts) == 1:
        return f"{sum(counts.values()):,}"
    return " and ".join(f"{count:,} {part}" for part, count in counts.items())
