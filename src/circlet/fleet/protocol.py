"""What the server and the devices send each other, and the checks on what comes back.

An exception's own text may quote cells, labels and paths, so it stays in the device's log.
"""

import contextlib
import hashlib
import json
import logging
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from flwr.app import Array as FlowerArray
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from circlet.fleet.recipe import Recipe
from circlet.formats import load, save
from circlet.ir import FLOAT32, Array, Model
from circlet.support.errors import BudgetError, DataError, ModelError, NumericalError, OutputError
from circlet.training.fit.loop import SHARES
from circlet.training.settings import Settings, resolve_settings

# The records of a message.
WEIGHTS = "arrays"
RANGES = "ranges"
"""An int8 model's activation ranges: the name of the record, and of its one array."""
ORDER = "order"
METRICS = "metrics"
SCORES = "scores/"
"""Followed by one of the models below."""

# The models that devices score: the server's newest weights, its best so far, the model that it
# started from, and the one before that got a new head of the same size.
LAST, BEST, START, ORIGINAL = "last", "best", "start", "original"

OF_BEST = "best/"
"""Before WEIGHTS and RANGES, in the message that ends a run."""

JUDGE = "judge"
"""The action of the message that ends a run, which asks for scores alone."""

# The entries of an order, and of the metrics.
DIGEST = "digest"
ROUND = "round"
ROUNDS = "rounds"
EXAMPLES = "num-examples"
# By class: the held-out samples, the answers, and whether there are any samples to train on.
SUPPORT, ANSWERED, PRESENT = "support", "answered", "present"

# Error codes, well clear of Flower's own.
NEEDS_PAYLOAD = 1000
FAILED = 1001

# As a child of Flower's logger, its lines show in `flwr run --stream`.
log = logging.getLogger("flwr.circlet")

Expected = Mapping[str, Mapping[str, Array]]
"""By record and by name, arrays like those that a reply must hold."""

Scores = dict[str, dict[str, Any]]
"""A device's, by model and by name."""

FILES, MANIFEST = "circlet.files", "circlet.manifest"


class HeldOut(NamedTuple):
    """Which of its samples a device never trains on."""

    share: float
    seed: int


def to_record(arrays: Mapping[str, Array]) -> ArrayRecord:
    return ArrayRecord({name: FlowerArray(array) for name, array in arrays.items()})


def from_record(record: ArrayRecord) -> dict[str, Array]:
    return {name: array.numpy() for name, array in record.items()}


class Failure(Enum):
    STRANGER = "circlet.fleet.client_app takes messages only from circlet.fleet's server"
    NO_PAYLOAD = "it lacks the model"
    MODEL = "it cannot load the model"
    NO_DATA = 'its node config needs a path, as in data="/path/to/data"'
    READING = "it cannot read its data"
    CLASSES = (
        "its data has labels that the model does not name; list all classes in the run config, "
        'as in class-names="cat,dog"'
    )
    SETUP = "it cannot set up training with the run's settings and its own memory and threads"
    BUDGET = "a step does not fit its memory budget"
    MEMORY = "it ran out of memory"
    MISFIT = "its data does not fit the model"
    DIVERGED = "its loss or gradient was not finite; try a lower learning rate"
    OTHER = "it failed"


class Failed(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure


BY_TYPE = {
    BudgetError: Failure.BUDGET,
    MemoryError: Failure.MEMORY,
    NumericalError: Failure.DIVERGED,
}


@contextlib.contextmanager
def failing_as(failure: Failure, bad_data: Failure | None = None) -> Iterator[None]:
    """Sorts any exception by its type and by where it arose. Its text is never read."""
    try:
        yield
    except Failed:
        raise
    except Exception as error:
        kinds = {**BY_TYPE, DataError: bad_data or failure}
        fitting = (sort for kind, sort in kinds.items() if isinstance(error, kind))
        raise Failed(next(fitting, failure)) from error


def _checked_array(name: str, sent: FlowerArray, like: Array) -> Array:
    try:
        array = np.asarray(sent.numpy())
    except Exception:  # NumPy's reader has many ways to fail on damaged bytes
        raise DataError(f"{name!r} is not a readable array") from None
    if array.dtype != FLOAT32:
        raise DataError(f"{name!r} is {array.dtype}, not float32")
    if array.shape != like.shape:
        raise DataError(f"{name!r} has shape {array.shape}, not {like.shape}")
    if not np.isfinite(array).all():
        raise DataError(f"{name!r} holds values that are not finite")
    return array


def _checked_arrays(content: RecordDict, key: str, like: Mapping[str, Array]) -> dict[str, Array]:
    """In the server's order, since some strategies pair arrays by position."""
    sent = content.array_records.get(key) or ArrayRecord()
    if missing := [name for name in like if name not in sent]:
        raise DataError(f"it lacks {missing[0]!r}")
    if extra := [name for name in sent if name not in like]:
        raise DataError(f"it holds {extra[0]!r}, which is not in training")
    return {name: _checked_array(name, sent[name], like[name]) for name in like}


def _check_examples(metrics: MetricRecord, max_examples: int) -> None:
    if EXAMPLES not in metrics:
        raise DataError(f"it lacks {EXAMPLES}")
    count = metrics[EXAMPLES]
    if not isinstance(count, int) or not 1 <= count <= max_examples:
        raise DataError(
            f"its {EXAMPLES} is {count!r}, not a whole number from 1 to max-examples, "
            f"{max_examples}"
        )


def _checked_metrics(content: RecordDict, max_examples: int) -> MetricRecord:
    metrics = content.metric_records.get(METRICS) or MetricRecord()
    _check_examples(metrics, max_examples)
    for name, value in metrics.items():
        if isinstance(value, list) or not math.isfinite(value):
            raise DataError(f"its metric {name!r} is not a finite number")
    return metrics


def _check_score(name: str, value: Any, max_examples: int) -> None:
    if name in (SUPPORT, ANSWERED):
        is_sound = isinstance(value, list) and all(0 <= each <= max_examples for each in value)
    elif name in SHARES:
        is_sound = not isinstance(value, list) and 0 <= value <= 1
    else:
        is_sound = not isinstance(value, list) and math.isfinite(value)
    if not is_sound:
        raise DataError(f"its held-out {name!r} is impossible")


def checked_scores(content: RecordDict, models: Sequence[str], max_examples: int) -> Scores:
    """Empty from a device that holds nothing out."""
    if not any(SCORES + model in content for model in models):
        return {}
    scores = {}
    for model in models:
        record = content.metric_records.get(SCORES + model) or MetricRecord()
        _check_examples(record, max_examples)
        scores[model] = dict(record)
        for name in sorted({"loss", *record}):
            _check_score(name, record.get(name, math.nan), max_examples)
    return scores


def checked_classes(content: RecordDict) -> list[Any]:
    """Whether a device has samples of each class. Empty if its labels are no classes."""
    present: Any = (content.metric_records.get(METRICS) or MetricRecord()).get(PRESENT, [])
    if not isinstance(present, list) or not set(present) <= {0, 1}:
        raise DataError("its list of classes is impossible")
    return present


def checked_content(content: RecordDict, expected: Expected, max_examples: int) -> RecordDict:
    """Just the records that were asked for. A DataError says what is wrong with them."""
    checked = RecordDict({METRICS: _checked_metrics(content, max_examples)})
    for key, like in expected.items():
        arrays = _checked_arrays(content, key, like)
        if key == RANGES and (arrays[key] < 0).any():
            raise DataError("it holds a negative activation range")
        checked[key] = to_record(arrays)
    return checked


def keep_common_metrics(replies: Sequence[Message]) -> None:
    """Flower would end the run if one reply had a metric that another lacks."""
    records = [reply.content.metric_records[METRICS] for reply in replies]
    for record in records:
        for name in [name for name in record if not all(name in other for other in records)]:
            del record[name]


def _files_of(model: Model, stem: str) -> tuple[str, dict[str, bytes]]:
    """The name of the file to load, and all files by name."""
    assert model.source is not None
    name = f"{stem}.{'zip' if model.source.package else model.source.format}"
    with tempfile.TemporaryDirectory(prefix="circlet-") as folder:
        save(model, Path(folder, name))
        return name, {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@dataclass(frozen=True)
class Payload:
    """The model's files and the training settings, which a device is sent only once."""

    files: Mapping[str, bytes]
    """By name. An ONNX model may have its weights in a second file."""
    manifest: str
    """JSON: which file is the model, its signature, the settings, how data is read, and what
    `for_run` adds."""

    @classmethod
    def pack(
        cls,
        model: Model,
        signature: str | None,
        settings: Mapping[str, Any],
        reading: Mapping[str, Any],
    ) -> Self:
        name, files = _files_of(model, "model")
        manifest = {"model": name, "signature": signature, "settings": settings, "reading": reading}
        return cls(files, json.dumps(manifest, sort_keys=True))

    def for_run(
        self,
        settings: Mapping[str, Any],
        recipe: Recipe | None,
        held_out: HeldOut | None,
        original: Model | None,
    ) -> Self:
        """With what is known only once a saved run has been taken up; `settings` are added."""
        name, files = _files_of(original, ORIGINAL) if original else (None, {})
        manifest = json.loads(self.manifest)
        manifest["settings"] |= settings
        manifest |= {"recipe": recipe and asdict(recipe), "held_out": held_out, ORIGINAL: name}
        text = json.dumps(manifest, sort_keys=True)
        return replace(self, files={**self.files, **files}, manifest=text)

    @classmethod
    def found_in(cls, records: RecordDict) -> Self | None:
        """In a message's content, or in a device's state."""
        if FILES not in records:
            return None
        arrays = from_record(records.array_records[FILES])
        files = {name: array.tobytes() for name, array in arrays.items()}
        return cls(files, str(records.config_records[MANIFEST]["json"]))

    def put_in(self, records: RecordDict) -> None:
        records.update(self._records)

    @cached_property
    def _records(self) -> RecordDict:
        # As arrays, since those are what Flower cuts into chunks when they are large.
        arrays = {name: np.frombuffer(content, np.uint8) for name, content in self.files.items()}
        manifest = ConfigRecord({"json": self.manifest})
        return RecordDict({FILES: to_record(arrays), MANIFEST: manifest})

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(self.manifest.encode())
        for name in sorted(self.files):
            digest.update(hashlib.sha256(self.files[name]).digest())
        return digest.hexdigest()

    @property
    def reading(self) -> dict[str, Any]:
        return dict(json.loads(self.manifest)["reading"])

    @property
    def recipe(self) -> Recipe | None:
        entry = json.loads(self.manifest)["recipe"]
        return Recipe(**entry) if entry else None

    @property
    def held_out(self) -> HeldOut | None:
        entry = json.loads(self.manifest)["held_out"]
        return HeldOut(*entry) if entry else None

    @property
    def has_original(self) -> bool:
        return json.loads(self.manifest)[ORIGINAL] is not None

    def unpack(self) -> tuple[Model, Settings]:
        model = self.load("model")
        return model, resolve_settings(model, **json.loads(self.manifest)["settings"])

    def load(self, entry: str) -> Model:
        manifest = json.loads(self.manifest)
        for name in (manifest[entry], *self.files):
            if Path(name).name != name:
                raise ModelError(f"the server's model has a file with a folder in its name: {name}")
        try:
            with tempfile.TemporaryDirectory(prefix="circlet-") as folder:
                for name, content in self.files.items():
                    Path(folder, name).write_bytes(content)
                path = Path(folder, manifest[entry])
                model = load(path, signature=manifest["signature"], mapped=False)
        except OSError as error:
            raise OutputError(
                f"cannot put the model in a temporary folder: {error.strerror}; set TMPDIR"
            ) from error
        assert model.source is not None
        # Errors should not speak of a temporary file.
        return replace(model, source=replace(model.source, path="the fleet's model"))
