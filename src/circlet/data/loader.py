"""Reading any kind of data into a Dataset that fits a model."""

import contextlib
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from circlet.analysis.language import scores_tokens
from circlet.analysis.state import state_outputs
from circlet.analysis.tail import network_of, without_state_outputs
from circlet.data.anomalies import ANOMALOUS, NORMAL, is_anomaly_detector, with_marks
from circlet.data.dataset import Dataset
from circlet.data.front_ends import front_end_of
from circlet.data.kinds import is_text, kind_of, kind_of_annotated, not_one_file
from circlet.data.labels import in_models_order, known_names, with_indices
from circlet.data.names import Skipped
from circlet.data.pixels import named_range
from circlet.data.preprocessing import check_ranges, scaling_of, shaped
from circlet.data.readers.array_files import (
    read_hdf5,
    read_numpy,
    read_raw,
    read_safetensors,
)
from circlet.data.scaling import Given, with_scaling
from circlet.formats.class_names import name_key
from circlet.ir import Model
from circlet.ir.blocks import open_unchanging
from circlet.ir.model import check_is_model
from circlet.support.errors import DataError, SettingsError, setting
from circlet.support.files import PathLike
from circlet.support.limits import give_back_memory

LabelUse = Literal["needed", "sorted", "optional", "unused"]
"""Labels that are "sorted" are needed, but the model's answers may not put them in order."""
Numbers = float | Sequence[float] | None
FOR_TEXT = ("tokenizer", "max_tokens", "truncate")
FOR_ANY_TABLE = ("label", "skip", "class_names", "encoding")
ARCHIVE_READERS = {"numpy": read_numpy, "hdf5": read_hdf5, "safetensors": read_safetensors}

log = logging.getLogger("circlet")


@dataclass(frozen=True)
class Reading:
    """How to read data; see `load_data`."""

    label: str | None = None
    skip: str | Sequence[str] | None = None
    class_names: Sequence[str] | None = None
    decimal: str | None = None
    encoding: str | None = None
    scale: Numbers = None
    mean: Numbers = None
    std: Numbers = None
    pixels: str | None = None
    window: int | None = None
    hop: int | None = None
    frontend: str | None = None
    channels: str | None = None
    sample_rate: float | None = None
    normal: str | Sequence[str] | None = None
    tokenizer: PathLike | None = None
    max_tokens: int | None = None
    truncate: bool | None = None

    def normal_labels(self) -> list[str]:
        given = [self.normal] if isinstance(self.normal, str | int) else self.normal
        return list(map(str, given or ()))

    def scaling(self) -> Given | None:
        values = self.scale, self.mean, self.std
        if all(value is None for value in values):
            return None if self.pixels is None else Given(named_range(self.pixels), True)
        if self.pixels is not None:
            raise SettingsError(
                f"{setting('pixels')} is short for {setting('scale')}, {setting('mean')} and "
                f"{setting('std')}; give one or the other"
            )
        return Given(scaling_of(*values), False, self.scale is not None)


def load_data(
    path: PathLike,
    model: Model | None = None,
    *,
    label: str | None = None,
    skip: str | Sequence[str] | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    class_names: Sequence[str] | None = None,
    scale: Numbers = None,
    mean: Numbers = None,
    std: Numbers = None,
    pixels: str | None = None,
    window: int | None = None,
    hop: int | None = None,
    frontend: str | None = None,
    channels: str | None = None,
    sample_rate: float | None = None,
    normal: str | Sequence[str] | None = None,
    tokenizer: PathLike | None = None,
    max_tokens: int | None = None,
    truncate: bool | None = None,
) -> Dataset:
    """Read arrays, a table, raw files, images, recordings or text. The content decides.

    The model gives the shapes, and its card the scaling, the columns and the order of the classes.
    """
    if model is not None:
        check_is_model(model)
    reading = Reading(
        label,
        skip,
        class_names,
        decimal,
        encoding,
        scale,
        mean,
        std,
        pixels,
        window=window,
        hop=hop,
        frontend=frontend,
        channels=channels,
        sample_rate=sample_rate,
        normal=normal,
        tokenizer=tokenizer,
        max_tokens=max_tokens,
        truncate=truncate,
    )
    return read_data(path, model, reading)


def read_data(
    path: PathLike,
    model: Model | None,
    reading: Reading,
    labels: LabelUse = "needed",
    ignore_label: int | None = None,
) -> Dataset:
    model = model and network_of(model)
    data = _as_stored(path, model, reading, labels)
    return fitted(data, model and for_targets_of(data, model), reading, labels, ignore_label)


def for_targets_of(data: Dataset, network: Model) -> Model:
    """Without the outputs that hand on its state, unless the data has targets for them too."""
    results = without_state_outputs(network.graph).outputs
    counts = [len(part.y) for part in data.parts if isinstance(part.y, list | dict)]
    if len(results) == len(network.outputs) or max(counts, default=1) > len(results):
        return network
    return network_of(network, [tensor.name for tensor in results])


def network_for_file(path: PathLike, network: Model, reading: Reading) -> Model:
    if not state_outputs(network.graph):
        return network

    def is_no_note(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO

    log.addFilter(is_no_note)  # the notes come when the data is read for use
    try:
        return for_targets_of(_as_stored(path, network, reading, "optional"), network)
    finally:
        log.removeFilter(is_no_note)


def _as_stored(path: PathLike, model: Model | None, reading: Reading, labels: LabelUse) -> Dataset:
    known = known_names(model, reading.class_names)
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"expected the path of some data, not a {type(path).__name__}")
    try:
        with open_unchanging(path) if Path(path).is_file() else contextlib.nullcontext():
            return _read(Path(path), model, reading, known or (), labels)
    except OSError as error:
        raise DataError(f"cannot read the data {path}: {error.strerror or error}") from error


def fitted(
    data: Dataset,
    model: Model | None,
    reading: Reading,
    labels: LabelUse,
    ignore_label: int | None = None,
) -> Dataset:
    """With the model's scaling and class indices. Labels that are not needed may be left out."""

    def with_labels(step: Callable[[], Dataset]) -> Dataset:
        try:
            return step()
        except DataError as error:
            if labels in ("needed", "sorted"):
                raise
            if labels == "optional":
                log.warning("The labels are left out: %s", error)
            return replace(data.without_labels(), class_names=None, is_order_assumed=False)

    if data.text and model and scores_tokens(model.graph):  # its labels are no classes
        return data
    known = known_names(model, reading.class_names)
    data = with_labels(lambda: with_marks(data, model, reading.normal))
    data = with_labels(lambda: with_indices(data, model, known, ignore_label))
    if not (data.sound or data.text):  # features have had their scaling, and ids need none
        data = with_scaling(data, model, reading.scaling())
    if model:
        check_ranges(data, model)
    if labels in ("sorted", "unused"):
        return data
    return with_labels(lambda: in_models_order(data, model))


def is_read_as_boxes(path: PathLike, model: Model, reading: Reading) -> bool:
    return kind_of_annotated(Path(path), network_of(model), Skipped(reading.skip)) == "boxes"


def is_read_as_text(path: Path, model: Model, reading: Reading) -> bool:
    has_tokenizer = reading.tokenizer is not None
    return is_text(path, model, Skipped(reading.skip), reading.encoding, has_tokenizer)


def _as_features(data: Dataset, model: Model | None, frontend: str) -> Dataset:
    """Arrays may hold what a front end made, and the card should then name it."""
    if model is None or data.holds_pictures:
        raise SettingsError(f"{setting('frontend')} is for recordings, and {data.path} is none")
    spec = front_end_of(model, frontend).spec
    log.info("%s holds no recordings, so it is taken for what %s makes of them", data.path, spec)
    return replace(data, card=data.card.with_input(0, replace(data.card.input(0), frontend=spec)))


def with_cutting(model: Model, reading: Reading) -> Model:
    """With the given windows and normal labels on its card, where no data is at hand."""
    from circlet.data.readers.logs import Cutting, card_for_logs

    cutting = Cutting(reading.window, reading.hop, reading.channels, reading.sample_rate)
    card = card_for_logs(model) if cutting.window else model.card.input(0)
    given = {name: value for name, value in vars(cutting).items() if value is not None}
    if normal := reading.normal_labels():
        given["normal_labels"] = tuple(map(name_key, normal))
    if not given:
        return model
    return replace(model, card=model.card.with_input(0, replace(card, **given)))


def _read_tables(
    path: Path,
    model: Model | None,
    reading: Reading,
    skip: Skipped,
    names: Sequence[str],
    labels: LabelUse,
) -> Dataset:
    """One table with a sample in each row; or a log, or a folder of logs."""
    from circlet.data.readers.logs import Cutting, LogReader, is_log
    from circlet.data.readers.logs.files import files_by_part, first_file
    from circlet.data.readers.tables import open_table, read_table

    label = None if reading.label is None else str(reading.label)
    cutting = Cutting(reading.window, reading.hop, reading.channels, reading.sample_rate)
    needs_labels = labels in ("needed", "sorted") and label != "none"
    is_detector = bool(model and is_anomaly_detector(model))
    if model and is_detector:
        normal = reading.normal_labels() or model.card.input(0).normal_labels or ()
        names = [*NORMAL, *ANOMALOUS, *normal]
    parts = files_by_part(path, names, skip)
    table = open_table(first_file(parts), skip, reading.decimal, reading.encoding)
    if is_log(table, model, cutting):
        text = reading.decimal, reading.encoding
        reader = LogReader(model, cutting, label, skip, *text, needs_labels)
        must_have_labels = needs_labels and not is_detector
        return reader.read(path, parts, table, reading.scaling(), names, must_have_labels)
    if path.is_dir():
        raise not_one_file(path, "images, and no logs that suit the model")
    return read_table(table, model, label, skip, reading.decimal, needs_labels=needs_labels)


def _read_text(
    path: Path, model: Model, reading: Reading, skip: Skipped, labels: LabelUse
) -> Dataset:
    from circlet.data.readers.texts import TextOptions, TextReader

    for name, value in vars(reading).items():
        if value is not None and name not in (*FOR_TEXT, *FOR_ANY_TABLE):
            raise SettingsError(f"{setting(name)} is not for text, which {path} holds")
    label = None if reading.label is None else str(reading.label)
    options = TextOptions(
        reading.tokenizer, reading.max_tokens, reading.truncate, label, reading.encoding
    )
    data = TextReader(model, options, skip, "unused" if label == "none" else labels).read(path)
    give_back_memory()  # the tokenizer's
    skip.check_all_met(path)
    return data


def _read(
    path: Path, model: Model | None, reading: Reading, names: Sequence[str], labels: LabelUse
) -> Dataset:
    given, skip = reading.scaling(), Skipped(reading.skip)
    if model and is_read_as_text(path, model, reading):
        return _read_text(path, model, reading, skip, labels)
    for name in FOR_TEXT:
        if getattr(reading, name) is not None:
            raise SettingsError(f"{setting(name)} is for text, and {path} is not read as text")
    kind = kind_of_annotated(path, model, Skipped(reading.skip), labels != "unused")
    kind = kind or kind_of(path, skip)
    label = None if reading.label is None else str(reading.label)
    if kind == "table":
        data = _read_tables(path, model, reading, skip, names, labels)
    elif reading.channels is not None or reading.sample_rate is not None:
        raise SettingsError(
            f"{setting('channels')} and {setting('sample_rate')} are for logs, and {path} is none"
        )
    elif kind != "sound" and (reading.window is not None or reading.hop is not None):
        raise SettingsError(
            f"{setting('window')} and {setting('hop')} cut logs and sound, and {path} is neither"
        )
    elif reading.decimal is not None or reading.encoding is not None:
        raise SettingsError(
            f"{setting('decimal')} and {setting('encoding')} are for tables, and {path} is none"
        )
    elif kind in ARCHIVE_READERS:
        data = ARCHIVE_READERS[kind](path, model, label, skip)
    elif label not in (None, "none"):
        raise SettingsError(
            f"{setting('label')} names a column or an array, and {path} has neither"
        )
    elif kind == "boxes":
        from circlet.data.readers.boxes import read_boxes

        data = read_boxes(path, model, given, skip)
    elif kind == "sound":
        from circlet.data.readers.sound_folders import read_sound

        data = read_sound(
            path,
            model,
            names,
            skip,
            frontend=reading.frontend,
            given=given,
            window=reading.window,
            hop=reading.hop,
            may_train=labels != "unused",
        )
    elif kind == "masks" and model:
        from circlet.data.readers.masks import read_masks

        data = read_masks(path, model, given, skip, labels != "unused" and label != "none")
    elif kind == "images":
        from circlet.data.readers.image_folders import read_images

        data = read_images(path, model, given, names, skip)
    else:
        data = read_raw(path, model, skip)
    skip.check_all_met(path)
    if reading.frontend is not None and not data.sound:
        data = _as_features(data, model, reading.frontend)
    data = data.mapped(lambda split: shaped(split, model, path))
    return data.without_labels() if label == "none" else data
