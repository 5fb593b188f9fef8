"""Samples and their labels."""

from dataclasses import dataclass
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

    def for_training(self) -> Split:
        if self.train is None:
            raise DataError(f"{self.path} has only test data; training needs x or x_train")
        return self.train

    def for_inference(self) -> Split:
        """The test part if there is one, else all."""
        split = self.test or self.train
        assert split is not None
        return split

    def for_evaluation(self) -> Split:
        return self.for_inference()
