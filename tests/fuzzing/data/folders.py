"""A folder as one input: a zip archive of its files, and of the keywords to read it with."""

import io
import json
import shutil
import zipfile
from pathlib import PurePosixPath

from fuzzing.container_damage import zipped

KEYWORDS = ".keywords"
"""Hidden, so that no reader takes it for data."""
NAMES = (
    *("train", "val", "test", "unlabelled", "images", "labels", "masks", "data", "unknown"),
    *("_background_noise_", "silence", "0", "1", "7", "-1", "²", " ", "é", "a.b", "x_mask", "A"),
)
SUFFIXES = ("", ".txt", ".xml", ".json", ".yaml", ".png", ".jpg", ".wav", ".csv", ".npy", ".bin")


def packed(folder, **keywords):
    """Removes the folder."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    shutil.rmtree(folder)
    return zipped(files | {KEYWORDS: json.dumps(keywords).encode()})


def files_in(content):
    """Empty for what is no archive, such as the fuzzer's first inputs."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    except zipfile.BadZipFile:
        return {}


def unpacked(path):
    """The folder, and its keywords."""
    folder, files = path.with_name("unpacked"), files_in(path.read_bytes())
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    keywords = json.loads(files.pop(KEYWORDS, b"{}"))
    for name, content in files.items():
        if not any(str(above) in files for above in PurePosixPath(name).parents):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    return folder, keywords


def _rearrange(files, name, rng):
    """Removes, copies or moves a file, or a folder that holds it."""
    parts = PurePosixPath(name).parts
    old = PurePosixPath(*parts[: rng.randint(1, len(parts))])
    word = rng.choice(NAMES)
    new = rng.choice(
        [
            old.with_name(word + old.suffix),
            old.with_name(old.stem + rng.choice(SUFFIXES)),
            old.parent / word / old.name,
            old.parent.parent / old.name,
        ]
    )
    removes, adds = rng.choice([(True, False), (False, True), (True, True), (True, True)])
    for each in [each for each in files if PurePosixPath(each).is_relative_to(old)]:
        content = files.pop(each) if removes else files[each]
        if adds:
            files[str(new / PurePosixPath(each).relative_to(old))] = content


def damage_folder(damages, content, rng):
    """`damages` has a function for each ending of a name. Other files only move."""
    files = files_in(content)
    names = [name for name in files if name != KEYWORDS]
    found = {end: [name for name in files if name.endswith(end)] for end in damages}
    endings = [end for end in found if found[end]]
    if names and (rng.random() < 0.2 or not endings):
        _rearrange(files, rng.choice(names), rng)
    elif endings:
        end = rng.choice(endings)
        name = rng.choice(found[end])
        files[name] = damages[end](files[name], rng)
    return zipped(files)
