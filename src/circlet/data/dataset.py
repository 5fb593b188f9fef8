"""Samples and their labels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from circlet.errors import DataError
from circlet.ir import Array


class Split(NamedTuple):
    x: Array | list[Array]
    """A list for a model with several inputs."""
    y: Array | list[Array] | None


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

    def mapped(self, change: Callable[[Split], Split]) -> "Dataset":
        train, test = (None if part is None else change(part) for part in (self.train, self.test))
        return replace(self, train=train, test=test)

    def without_labels(self) -> "Dataset":
        return self.mapped(lambda split: Split(split.x, None))

    def for_training(self) -> Split:
        if self.train is None:
            raise DataError(f"{self.path} has only test data; training needs x or x_train")
        return self.train

    def for_evaluation(self) -> Split:
        """The test part if there is one, else all."""
        split = self.test or self.train
        assert split is not None
        return split
