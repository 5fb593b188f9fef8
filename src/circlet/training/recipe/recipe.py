"""What was chosen for a run, as the plain data that its checkpoints keep."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

from circlet.formats.checkpoints import Setup
from circlet.support.errors import DamagedCheckpointError

KEY = "recipe"
"""Its place among a checkpoint's settings, which hold the rate and the batch size themselves."""


@dataclass(frozen=True)
class Recipe:
    epochs: int
    schedule: str | None = None
    warmup: float = 0.0
    keeps_best: bool = False
    sets_share_aside: bool | None = None
    """Whether the run began by splitting the data as `validation_split=0.2` does."""
    absent_classes: list[int] = field(default_factory=list)
    """Those that the data lacks, and that are rehearsed."""
    is_task_new: bool = False
    """Otherwise the original knows much that a few samples cannot teach again."""
    head_start: str | None = None
    """How the last layer was fitted before the run: "solved", "stepped", or not at all."""
    penalty: list[float] | None = None
    """Of a solved head."""
    cross_validation: dict[str, float] | None = None
    """On few samples, of a solved head or else of the run: the "loss" and any "accuracy", and the
    "gain" on the original in standard errors, also with all classes counting alike."""
    trials: list[list[float]] = field(default_factory=list)
    """Pairs of a rate and the held-out loss after a brief run at it."""
    has_usual_rate: bool = False
    """Trials would have cost too much, so the rate is one that suits such models."""
    is_head_enough: bool = False
    """No trial improved on the head's start, so the run has to prove itself."""
    held_rows: list[int] = field(default_factory=list)
    """The samples that the recipe itself set aside."""
    twin_rows: list[int] = field(default_factory=list)
    """Near copies of those, which are left out with them."""
    rare_classes: list[int] = field(default_factory=list)
    """Known ones that the held-out samples cannot watch over, so that only the head may change."""
    all_data_after: int | None = None
    """The epoch after which those samples train too."""
    changes: dict[str, Any] | None = None
    """How samples are augmented, as far as that can be chosen."""

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def of_run(cls, saved: Setup, epochs: int) -> Self:
        """A run that kept none, such as a Trainer's, has the plainest, with that many `epochs`."""
        try:
            return cls(**saved.settings.get(KEY, {"epochs": epochs}))
        except TypeError:
            raise DamagedCheckpointError("the saved run's recipe is damaged") from None
