"""Samples and their labels."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from circlet.data.names import TEST, TRAIN, VALIDATION
from circlet.data.provenance import Provenance
from circlet.data.spool import spooled_rows
from circlet.ir import Array, Card, InputCard
from circlet.support.errors import DataError, setting

if TYPE_CHECKING:
    from circlet.data.sound import Sound
    from circlet.data.tokenizer import Text

log = logging.getLogger("circlet")

IGNORED = -100
"""A label that cross-entropies always leave out. The caller's own such label becomes this one."""
SCALING = ("pixels", "scaling", "raw_mean", "raw_std")
"""The fields of a card that change only together."""
SourceKind = Literal["arrays", "table", "pictures", "boxes", "masks", "sound", "log", "text"]


class Split(NamedTuple):
    x: Array | list[Array]
    """A list for a model with several inputs."""
    y: Array | list[Array] | None


class Marks(NamedTuple):
    """For each part that had labels, a mask of its anomalous samples."""

    train: Array | None
    test: Array | None
    validation: Array | None


class Origins(NamedTuple):
    """Where each window starts."""

    paths: list[str]
    files: Array
    """Indices into `paths`."""
    rows: Array


def rows_where(part: Split | None, mask: Array) -> Split | None:
    """Of an autoencoder's samples. None if there are no such rows."""
    if part is None or not mask.any():
        return None
    if mask.all():
        return part
    return Split(spooled_rows(np.asanyarray(part.x), np.flatnonzero(mask)), None)


def _scaled_as(card: InputCard, used: InputCard) -> InputCard:
    return replace(
        card,
        pixels=used.pixels or card.pixels,
        scaling=used.scaling,
        raw_mean=used.raw_mean,
        raw_std=used.raw_std,
    )


@dataclass(frozen=True)
class Dataset:
    path: str
    train: Split | None
    test: Split | None
    class_names: tuple[str, ...] | None = None
    """What the labels, which are indices, stand for."""
    is_order_assumed: bool = False
    """The names were sorted, as nothing gave their order."""
    are_labels_typed: bool = False
    """By a person, in a table or as folders, so that a number may be a name."""
    validation: Split | None = None
    """Only beside a test part. Alone, validation data is the test part."""
    is_test_validation: bool = False
    """The test part is such validation data, so it may be used to choose."""
    source: SourceKind = "arrays"
    card: Card = field(default_factory=Card)
    """How the inputs were read, as far as a model has to remember it."""
    provenance: Provenance | None = None
    """Of the training part."""
    validation_provenance: Provenance | None = None
    """Of the part that `for_validation` gives."""
    test_provenance: Provenance | None = None
    label_origins: Mapping[str, str] = field(default_factory=dict)
    """Where a label was first met, if labels are spread over many files."""
    sound: "Sound | None" = None
    text: "Text | None" = None
    marks: Marks | None = None
    """In the place of an autoencoder's labels."""
    origins: Origins | None = None
    """Of the part that `for_prediction` gives, if it is of logs."""

    @classmethod
    def of(cls, path: str, parts: Mapping[str, Split], **facts: Any) -> "Dataset":
        test, validation = parts.get(TEST), parts.get(VALIDATION)
        if test is None and validation is not None:
            return cls(path, parts.get(TRAIN), validation, is_test_validation=True, **facts)
        return cls(path, parts.get(TRAIN), test, validation=validation, **facts)

    @property
    def parts(self) -> list[Split]:
        return [part for part in (self.train, self.test, self.validation) if part]

    def origin_of(self, label: str) -> str:
        return self.label_origins.get(label, self.path)

    @property
    def holds_pictures(self) -> bool:
        return self.source in ("pictures", "boxes", "masks")

    @property
    def is_scaled(self) -> bool:
        return bool(self.card.input(0).pixels or self.card.input(0).scaling)

    def scaled_as(self, used: InputCard) -> "Dataset":
        return replace(self, card=self.card.with_input(0, _scaled_as(self.card.input(0), used)))

    def completing(self, card: Card) -> Card:
        """A model's card, with all that this data was read by."""
        for index, used in enumerate(self.card.inputs):
            own = card.input(index)
            own = _scaled_as(own, used) if used.pixels or used.scaling else own
            facts = {name: value for name, value in vars(used).items() if name not in SCALING}
            facts = {name: value for name, value in facts.items() if value}
            card = card.with_input(index, replace(own, **facts))
        return card.with_class_names(self.class_names or card.class_names)

    def mapped(self, change: Callable[[Split], Split]) -> "Dataset":
        train, test, validation = (
            part and change(part) for part in (self.train, self.test, self.validation)
        )
        return replace(self, train=train, test=test, validation=validation)

    def marks_of(self, part: Split | None) -> Array | None:
        pairs = zip((self.train, self.test, self.validation), self.marks or (), strict=False)
        return next((marks for own, marks in pairs if part is not None and own is part), None)

    def provenance_of(self, part: Split) -> Provenance | None:
        if part is self.train:
            return self.provenance
        return self.test_provenance if part is self.test else self.validation_provenance

    def without_labels(self) -> "Dataset":
        return self.mapped(lambda split: Split(split.x, None))

    def for_training(self) -> Split:
        """Without any samples that are marked as anomalous."""
        if self.train is None:
            raise DataError(f"{self.path} has only test data; training needs x or x_train")
        if self.train.y is None and any(part.y is not None for part in self.parts):
            raise DataError(
                f"{self.path} has labels, but none for its training part; add them, or to train "
                f"without any, use {setting('label', 'none')}"
            )
        if (marks := self.marks_of(self.train)) is None:
            return self.train
        if (normal := rows_where(self.train, ~marks)) is None:
            raise DataError(f"{self.path} has no normal samples to train on")
        return normal

    def scorable(self, part: Split | None) -> Split | None:
        """The part, unless it lacks the labels that others have."""
        is_labelled = any(each.y is not None for each in self.parts)
        return None if part is None or (is_labelled and part.y is None) else part

    def for_validation(self) -> Split | None:
        """The part that choices may rest on, if there is one that can be scored."""
        return self.scorable(self.test if self.is_test_validation else self.validation)

    def for_testing(self) -> Split | None:
        """The part that no choice may rest on, if there is one that can be scored."""
        return None if self.is_test_validation else self.scorable(self.test)

    def for_evaluation(self) -> Split:
        """The first of the test, validation and training parts that can be scored."""
        split = self.scorable(self.test) or self.scorable(self.validation) or self.train
        assert split is not None
        if self.test and split is not self.test:
            name = "training" if split is self.train else "validation"
            log.warning("The test data has no labels, so the %s data is scored", name)
        return split

    def for_evidence(self) -> Split:
        """What decides how all is read. It is a test part only if there is no other."""
        return self.train or self.validation or self.parts[0]

    def for_prediction(self) -> Split:
        """The test part if there is one, else all."""
        return self.test or self.parts[0]
