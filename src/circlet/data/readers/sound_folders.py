"""Folders of recordings: their parts, their classes and the features of their windows."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from circlet.data.anomalies import is_autoencoder
from circlet.data.dataset import Dataset, Split
from circlet.data.front_ends import FrontEnd, front_end, front_end_of
from circlet.data.names import TEST, TRAIN, VALIDATION, Skipped, listed, words_of
from circlet.data.readers import recordings
from circlet.data.readers.encodings import read_lines
from circlet.data.readers.folder_layout import FolderLayout, Sources, counted
from circlet.data.readers.photos import is_photo_by_name
from circlet.data.readers.recordings import DAMAGE, RECORDINGS, Recording, read_recording
from circlet.data.readers.sound_windows import Cutter
from circlet.data.scaling import Given
from circlet.data.sound import Clips, Hearing, Sound
from circlet.data.spool import check_windows, converted, spooled
from circlet.formats.class_names import name_key
from circlet.ir import FLOAT32, Array, Card, InputCard, Model
from circlet.support.arguments import whole_number
from circlet.support.errors import DataError, SettingsError, setting

BACKGROUND = "_background_noise_"
PART_LISTS = {VALIDATION: "validation_list.txt", TEST: "testing_list.txt"}
"""Both, and the folder of noise, are the conventions of Speech Commands."""
QUIET_CLASSES = {"silence", "silent", "quiet", "background", "noise", "ambient", "ambience"}
"""Their pauses are what they are about."""
BRIEF = 4
"""In windows. A longer recording without a class is cut evenly, as an application would hear it."""
FEWEST_RECORDINGS, STRETCHES, SHORTEST_STRETCH = 2, 10, 4
"""A class with fewer recordings is divided by time, so that some of it can be held out."""
FILES_LOOKED_AT = 200

Labelled = list[tuple[str | None, Path]]
"""Files, each with its class if it has one."""

log = logging.getLogger("circlet")


def holds_recordings(folder: Path, skip: Skipped) -> bool:
    """Rather than images. Either may lie among the other, as a cover or a video does."""
    files = FolderLayout(folder, (), skip, RECORDINGS).files(folder)
    media = (p for p in files if recordings.is_recording_by_name(p) or is_photo_by_name(p))
    are_photos = Counter(map(is_photo_by_name, itertools.islice(media, FILES_LOOKED_AT)))
    return are_photos[False] > are_photos[True]


def _front_end(model: Model, spec: str | None, window: int | None) -> FrontEnd:
    """Only a model that takes samples, and any number of them, leaves the window open."""
    tensor, card = model.inputs[0], model.card.input(0)
    if tensor.rank in (1, 2) and any(tensor.unknown_axes[-1:]) and (spec or card.frontend):
        if (window := window or card.window) is None:
            raise SettingsError(
                f"{model.label} takes any number of samples; say how many your application gives "
                f"it, with {setting('window', ...)}"
            )
        sized = replace(tensor, shape=(*tensor.shape[:-1], window))
        return front_end(spec or card.frontend or "", sized)
    found = front_end_of(model, spec)
    if window not in (None, found.samples):
        raise SettingsError(
            f"{model.label} hears {found.samples} samples at a time, which "
            f"{setting('window', window)} cannot change"
        )
    return found


def _hearing(model: Model, spec: str | None, window: int | None, given: Given | None) -> Hearing:
    if given and given.is_pixel_range:
        raise SettingsError(f"{setting('pixels')} is for pictures, and the data is recordings")
    found, card = _front_end(model, spec, window), model.card.input(0)
    if card.frontend not in (None, found.spec):
        log.warning("Hearing by %s, although the model's card says %s", found.spec, card.frontend)
    return Hearing(found, given.scaling if given else card.scaling)


def _without_background(sources: Sources, known: Sequence[str]) -> tuple[Sources, Path | None]:
    """A model may have a class of that name, though."""
    is_class = name_key(BACKGROUND) in map(name_key, known)
    noise = [] if is_class else [each for each in sources if each[1].name.lower() == BACKGROUND]
    classes = [each for each in sources if each not in noise]
    return (classes, noise[0][1]) if noise and classes else (sources, None)


def _labelled(sources: Sources, layout: FolderLayout) -> Labelled:
    found: Labelled = []
    for name, folder in sources:
        for path in layout.files(folder):
            if path != folder and recordings.is_stray(path):
                layout.strays.add(path)
            else:
                found.append((name, path))
    if not found:
        raise DataError(f"{sources[0][1]} holds no recordings")
    return found


def _by_lists(files: Labelled, folder: Path, layout: FolderLayout) -> dict[str, Labelled]:
    """The files that lists beside the classes name are set apart."""
    part_of: dict[Path, str] = {}
    for part, name in PART_LISTS.items():
        if (path := folder / name) in layout.strays:
            named = {folder / line.replace("\\", "/") for line in read_lines(path)}
            if both := named & part_of.keys():
                raise DataError(f"{min(both)} is listed both for validation and in {path}")
            if named.isdisjoint(file for _, file in files):
                raise DataError(
                    f"{path} names none of the recordings beside it, as CLASS/FILE would; mend "
                    f"it, or leave it out with {setting('skip', ...)}"
                )
            part_of |= dict.fromkeys(named, part)
            layout.strays.remove(path)
    parts: dict[str, Labelled] = {part: [] for part in (TRAIN, VALIDATION, TEST)}
    for each in files:
        parts[part_of.get(each[1], TRAIN)].append(each)
    return {part: own for part, own in parts.items() if own}


def _in_stretches(starts: list[int], window: int) -> list[list[int]]:
    """No window of one stretch overlaps a window of another."""
    count = min(max(len(starts) // SHORTEST_STRETCH, 1), STRETCHES)
    stretches: list[list[int]] = []
    for some in np.array_split(starts, count):
        earliest = stretches[-1][-1] + window if stretches else starts[0]
        if kept := some[some >= earliest].tolist():
            stretches.append(kept)
    return stretches


@dataclass
class _Tally:
    """What was done to the recordings, and must not go unsaid. Lengths are in samples."""

    rates: Counter[int] = field(default_factory=Counter)
    padded: int = 0
    longer: int = 0
    windows: int = 0
    """Of the longer ones."""
    left_out: Counter[str] = field(default_factory=Counter)
    silent: list[str] = field(default_factory=list)
    clipped: list[str] = field(default_factory=list)

    def say(self, cutter: Cutter) -> None:
        rate, seconds = cutter.rate, cutter.window / cutter.rate
        if others := sorted(set(self.rates) - {rate}):
            count = sum(self.rates[each] for each in others)
            log.info("Resampled %s from %s Hz to %d Hz", f"{count:,}", listed(others), rate)
        if self.padded:
            log.info("Centred %s shorter than %.3g s in silence", f"{self.padded:,}", seconds)
        if self.longer:
            log.info(
                "Cut %s longer one(s) into %s window(s)", f"{self.longer:,}", f"{self.windows:,}"
            )
        if self.left_out:
            ((name, most),) = self.left_out.most_common(1)
            advice = f"; {setting('hop', ...)} cuts evenly, pauses and all"
            log.info(
                "That leaves out %.2f s of %s, most of it in %s (%.2f s)%s",
                self.left_out.total() / rate,
                "what fills no window" if cutter.hop else "pauses and ends",
                *(name, most / rate, "" if cutter.hop else advice),
            )
        if self.silent:
            log.warning(
                "%d recording(s) hold only zeros: %s", len(self.silent), listed(self.silent)
            )
        if self.clipped:
            count, names = len(self.clipped), listed(self.clipped)
            log.warning("%d recording(s) go beyond full scale, and were clipped: %s", count, names)


class _PartReader:
    """Goes through the files of one part, and remembers where each window came from."""

    def __init__(
        self, layout: FolderLayout, cutter: Cutter, tally: _Tally, is_spooled: bool
    ) -> None:
        self._window_bytes = cutter.window * FLOAT32.itemsize if is_spooled else 0
        self._layout, self._cutter, self._tally = layout, cutter, tally
        self._file_of: list[int] = []
        self._starts: list[int] = []
        self._recordings: list[int] = []

    def _placed(self, recording: Recording, name: str | None, shown: str) -> list[int]:
        cutter, tally, length = self._cutter, self._tally, len(recording.samples)
        is_quiet = name is not None and not QUIET_CLASSES.isdisjoint(words_of(name))
        skips_pauses = length <= BRIEF * cutter.window if name is None else not is_quiet
        starts = cutter.starts(recording.samples, skips_pauses)
        check_windows(len(starts), self._window_bytes, shown)
        tally.rates[recording.own_rate] += 1
        tally.padded += length < cutter.window
        if length > cutter.window:
            tally.longer, tally.windows = tally.longer + 1, tally.windows + len(starts)
        if left_out := cutter.left_out(length, starts):
            tally.left_out[shown] = left_out
        if not recording.peak and not is_quiet:
            tally.silent.append(shown)
        if recording.peak > recordings.OVERSHOOT:
            tally.clipped.append(shown)
        return list(starts)

    def windows(self, files: Labelled, may_divide: bool) -> Iterator[Array]:
        cutter, numbers = self._cutter, itertools.count()
        counts, failures = Counter(name for name, _ in files), dict[Path, Exception]()
        for index, (name, path) in enumerate(files):
            try:
                recording = read_recording(path, cutter.rate)
            except DAMAGE as error:
                failures[path] = error.with_traceback(None)
                continue
            starts = self._placed(recording, name, self._layout.shown(path))
            is_divided = may_divide and counts[name] < FEWEST_RECORDINGS
            for stretch in _in_stretches(starts, cutter.window) if is_divided else [starts]:
                self._starts += stretch
                self._file_of += [index] * len(stretch)
                self._recordings += [next(numbers)] * len(stretch)
                yield from (cutter.cut(recording.samples, start)[None] for start in stretch)
        if failures:
            raise self._layout.unreadable(failures)

    def clips(self, files: Labelled) -> Clips:
        names = [self._layout.shown(path) for _, path in files]
        seconds = np.array(self._starts) / self._cutter.rate
        return Clips(names, np.array(self._file_of), seconds, np.array(self._recordings))


def _features(windows: Iterator[Array], hearing: Hearing) -> Array:
    def chunks() -> Iterator[Array]:
        while some := list(itertools.islice(windows, 16)):
            yield hearing.inputs(np.concatenate(some))

    return spooled(chunks())


def _files_by_part(
    layout: FolderLayout, class_names: Sequence[str]
) -> tuple[dict[str, Labelled], Path | None]:
    """And the folder of noise."""
    found, background = {}, None
    parts = layout.parts()
    for part, sources in parts.items():
        classes, noise = _without_background(sources, class_names)
        found[part] = _labelled(classes, layout)
        background = background or (noise if part == TRAIN else None)
    if list(parts) == [TRAIN]:
        found = _by_lists(found[TRAIN], parts[TRAIN][0][1].parent, layout)
    return found, background


def read_sound(
    path: Path,
    model: Model | None,
    class_names: Sequence[str],
    skip: Skipped,
    *,
    frontend: str | None,
    given: Given | None,
    window: int | None,
    hop: int | None,
    may_train: bool,
) -> Dataset:
    """Only if it `may_train` are the waveforms kept, for augmentation and the report."""
    recordings.require_extra()
    if model is None or len(model.inputs) != 1:
        raise DataError(f"the recordings in {path} take their length from a model's one input")
    for name, value in (("window", window), ("hop", hop)):
        if value is not None:
            whole_number(name, value, 1)
    hearing, hop = _hearing(model, frontend, window, given), hop or model.card.input(0).hop
    cutter = Cutter(hearing.front_end.rate, hearing.front_end.samples, hop, is_autoencoder(model))
    layout = FolderLayout(path, class_names, skip, RECORDINGS)
    files_by_part, background = _files_by_part(layout, class_names)
    splits, clips, provenances, tally = {}, {}, {}, _Tally()
    for part, files in files_by_part.items():
        reader = _PartReader(layout, cutter, tally, is_spooled=may_train)
        windows = reader.windows(files, may_divide=may_train and part == TRAIN)
        if may_train:
            waveforms = spooled(windows)
            x = converted(waveforms, hearing.inputs)
        else:
            waveforms, x = None, _features(windows, hearing)
        clips[part], names = reader.clips(files), [name for name, _ in files]
        splits[part] = Split(x, None if None in names else np.array(names)[clips[part].file_of])
        provenances[part] = clips[part].provenance(waveforms)
    layout.warn_of_skipped()
    counts = counted({part: len(files) for part, files in files_by_part.items()})
    log.info("Read %s recording(s), for the front end %s", counts, hearing.front_end.spec)
    tally.say(cutter)
    if background:
        log.info("%s is noise to mix in, and no class", layout.shown(background))
    used = InputCard(
        scaling=given and given.scaling, window=window, hop=hop, frontend=hearing.front_end.spec
    )
    return Dataset.of(
        str(path),
        splits,
        are_labels_typed=True,
        source="sound",
        card=Card().with_input(0, used),
        provenance=provenances.get(TRAIN),
        validation_provenance=provenances.get(VALIDATION),
        test_provenance=provenances.get(TEST),
        sound=Sound(hearing, clips, background),
    )
