"""Several files as one input: an archive, whose first member is the file to open."""

import io
import shutil
import zipfile
from fnmatch import fnmatch

from fuzzing.container_damage import zipped


def _members(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def _emptied(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder


def seed(write):
    """`write` fills a folder, and returns the path to open."""

    def packed(scratch):
        folder = _emptied(scratch / "seed-folder")
        first, files = write(folder), sorted(filter(lambda p: p.is_file(), folder.rglob("*")))
        members = {str(path.relative_to(folder)): path.read_bytes() for path in (first, *files)}
        return zipped(members, zipfile.ZIP_STORED)

    return packed


def damage(by_pattern):
    """Damages one of the files whose names match a pattern, or now and then removes it."""

    def damaged(content, rng):
        members = _members(content)
        fitting = [(name, key) for name in members for key in by_pattern if fnmatch(name, key)]
        name, pattern = rng.choice(fitting)
        if name != next(iter(members)) and len(fitting) > 1 and rng.random() < 0.03:
            del members[name]
        else:
            members[name] = by_pattern[pattern](members[name], rng)
        return zipped(members, zipfile.ZIP_STORED)

    return damaged


def use(use_first):
    def unpacked(path):
        if not zipfile.is_zipfile(path):  # libFuzzer begins with an empty input
            return use_first(path)
        folder = _emptied(_emptied(path.with_name("unpacked")) / "model")
        with zipfile.ZipFile(path) as archive:
            archive.extractall(folder)
            first = archive.namelist()[0]
        return use_first(folder / first)

    return unpacked
