"""A trainer's state, and what it must be checked against."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from circlet.errors import CheckpointError, DamagedCheckpointError
from circlet.ir import Array, Model, Tensor


@dataclass(frozen=True)
class Run:
    """What ties the checkpoints of a folder to one run. The strings are digests."""

    data: str
    start: str
    """Of the trainer's state when the run began."""
    joined: str
    """Of the state of the last trainer that was let in for holding the run's newest weights."""
    first_epoch: int
    """The epochs that the trainer had finished before the run."""


@dataclass(frozen=True)
class Best:
    """The weights that have scored best so far in a run, and the epoch that ended with them."""

    epoch: int
    weights: Mapping[str, Array]


@dataclass(frozen=True)
class Snapshot:
    weights: Mapping[str, Array]
    moments: Mapping[str, Mapping[str, Array]]
    step: int
    epoch: int = 0
    position: int = 0
    """Samples used of the current epoch."""
    epoch_data: int = 0
    """A tag of the data that the position refers to."""
    loss_sum: float = 0.0
    seed: int | None = None
    """With the epoch, it decides the order of the samples."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    run: Run | None = None
    best: Best | None = None

    def check_values(self) -> None:
        best = self.best.weights if self.best else {}
        for kind, arrays in {"weight": self.weights, "best weight": best, **self.moments}.items():
            for name, array in arrays.items():
                if not np.isfinite(array).all() or (kind == "v" and (array < 0).any()):
                    raise DamagedCheckpointError(f"its {kind} for {name!r} has impossible values")


@dataclass(frozen=True, eq=False)
class Subject:
    """The trainer that a checkpoint is written from or read into."""

    model: Model
    trained: tuple[Tensor, ...]
    optimizer: str
    moments: tuple[str, ...]
    averaged_over: int
    """The batch size if gradients are means, or 1 if they are sums."""

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        from circlet.formats.checkpoints.fingerprint import fingerprint

        return fingerprint(self.model, self.trained)

    def check_optimizer(self, name: str, moments: Collection[str], must_match: bool) -> None:
        """ONE's formats do not name the optimizer, so there the same moments have to do."""
        if set(moments) != set(self.moments) or (must_match and name != self.optimizer):
            theirs, ours = _describe(name, moments), _describe(self.optimizer, self.moments)
            raise CheckpointError(f"it is for the optimizer {theirs}, but the trainer has {ours}")

    def check_trained(self, names: Collection[str]) -> None:
        ours = [tensor.name for tensor in self.trained]
        if extra := [name for name in names if name not in ours]:
            raise CheckpointError(
                f"it trains {extra[0]!r}, which this trainer does not; is it another model's, or "
                "made with another `trainable`?"
            )
        if missing := [name for name in ours if name not in names]:
            raise CheckpointError(
                f"it has no state for {missing[0]!r}; it was made with another `trainable`"
            )


def _describe(optimizer: str, moments: Collection[str]) -> str:
    return f"{optimizer} with momentum" if "velocity" in moments else optimizer
