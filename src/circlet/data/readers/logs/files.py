"""The logs in a folder: each one's part, and the label that its folder or its name gives it."""

import itertools
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from circlet.data.names import TABLE_SUFFIXES, TRAIN, Skipped, listed, words_of
from circlet.data.readers.folder_layout import FolderLayout, Medium
from circlet.formats.class_names import name_key
from circlet.support.errors import DataError, setting

HOLDERS = ("csv", "logs", "log", "recordings", "raw", "samples", "data")
SERIAL_NUMBER = re.compile(r"[\s_(-]*\d[\d\s_:)-]*$")
SENSORS = {
    **dict.fromkeys(("acc", "accel", "accelerometer", "acceleration"), "acceleration"),
    **dict.fromkeys(("gyr", "gyro", "gyroscope"), "rotation"),
    **dict.fromkeys(("mag", "magn", "magnet", "magnetic", "magnetometer"), "magnetism"),
    **{word: word for word in ("gravity", "orientation", "barometer", "compass")},
}
"""By the words in a file's or a folder's name."""
VARIANTS = {"linear", "total", "user", "uncalibrated"}
"""They tell apart a phone's streams of one sensor, such as those with and without gravity."""

log = logging.getLogger("circlet")


class LogFile(NamedTuple):
    path: Path
    folder: str | None
    """The name of its folder, where folders divide the logs."""
    label: str | None = None
    """Of all its rows, unless it has a column for that."""


def is_table_by_name(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES


LOGS = Medium("log", HOLDERS, is_table_by_name, lambda path: not is_table_by_name(path))


def files_by_part(path: Path, names: Sequence[str], skip: Skipped) -> dict[str, list[LogFile]]:
    if not path.is_dir():
        return {TRAIN: [LogFile(path, None)]}
    layout, found = FolderLayout(path, names, skip, LOGS), dict[str, list[LogFile]]()
    for part, sources in layout.parts().items():
        files = [LogFile(each, name, name) for name, top in sources for each in layout.files(top)]
        found[part] = [each for each in files if is_table_by_name(each.path)]
        if not found[part]:
            raise DataError(f"{sources[0][1]} holds no logs")
        layout.strays.update(each.path for each in files if not is_table_by_name(each.path))
    layout.warn_of_skipped()
    return found


def first_file(parts: dict[str, list[LogFile]]) -> Path:
    return next(iter(parts.values()))[0].path


def _sensor_in(name: str) -> frozenset[str]:
    words = set(words_of(name))
    sensors = frozenset(SENSORS[word] for word in words & SENSORS.keys())
    return sensors and sensors | (words & VARIANTS)


def check_one_sensor(root: Path, parts: dict[str, list[LogFile]]) -> None:
    """Apps write a file for each sensor, and the headers of all may be x, y and z."""
    by_label: dict[str | None, dict[frozenset[str], str]] = {}
    for file in itertools.chain(*parts.values()):
        names = file.path.relative_to(root).parts
        for name in (each for each in reversed(names) if each != file.folder):
            if sensor := _sensor_in(name):
                by_label.setdefault(file.label, {}).setdefault(sensor, str(Path(*names)))
                break
    if mixed := next((each for each in by_label.values() if len(each) > 1), None):
        raise DataError(
            f"{root} has logs of several sensors, such as {listed(mixed.values())}. Leave out "
            f"those that the model does not take with {setting('skip', ...)}, which takes names "
            "and patterns such as *gyro*; if it takes several, join their columns in one log"
        )


def _labels_in_names(paths: Sequence[Path], known: Sequence[str], must: bool) -> dict[Path, str]:
    """As in Edge Impulse's walking.anna.csv, or in walking_01.csv."""
    starts = {path: path.name.split(".")[0] for path in paths}
    stems = {path: SERIAL_NUMBER.sub("", start) for path, start in starts.items()}
    keys = set(map(name_key, known))
    for labels in (starts, stems):
        if keys & set(map(name_key, labels.values())) and all(labels.values()):
            return labels
    are_dotted = all("." in path.stem for path in paths)
    labels = starts if are_dotted else stems
    return labels if must and all(labels.values()) and len(set(labels.values())) > 1 else {}


def labelled_by_name(
    parts: dict[str, list[LogFile]], known: Sequence[str], must: bool
) -> dict[str, list[LogFile]]:
    """Names give labels if they start with known ones, or if the logs `must` have some."""
    paths = [each.path for files in parts.values() for each in files if each.label is None]
    if labels := _labels_in_names(paths, known, must):
        log.info(
            "Taking the labels from the files' names: %s", listed(sorted(set(labels.values())))
        )
    return {
        part: [each._replace(label=labels.get(each.path, each.label)) for each in files]
        for part, files in parts.items()
    }
