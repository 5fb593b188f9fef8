"""The flags of train that shape the run, as opposed to one step."""

from dataclasses import dataclass
from typing import Annotated, Any

import circlet
from circlet.cli.groups import flags_under
from circlet.data import Dataset, Split
from circlet.support.text import note

DEFAULT_SHARE = 0.2


_flag = flags_under("The run")


@dataclass(frozen=True)
class Parts:
    training: Split
    validation: Split | None
    scored: Split
    """What the scores before and after are from."""
    scored_name: str


@dataclass(frozen=True)
class RunFlags:
    validation_split: Annotated[
        float | None, _flag("Set this share of each class aside.", metavar="0.2")
    ] = None
    patience: Annotated[
        int | None, _flag("Stop after N epochs without a better score.", metavar="N")
    ] = None
    keep_best: Annotated[
        bool | None,
        _flag(
            "Write the best epoch; or nothing, with status 3, if none beats MODEL. With "
            "--no-keep-best, write the last epoch even if it is plainly worse.",
            "--keep-best/--no-keep-best",
        ),
    ] = None
    schedule: Annotated[
        str | None, _flag("Lowers the rate: cosine, step, or step:EPOCHS:FACTOR.")
    ] = None
    warmup: Annotated[float, _flag("First raise the rate from 0.", metavar="EPOCHS")] = 0.0
    flip: Annotated[str | None, _flag("At random: horizontal, vertical or both.")] = None
    shift: Annotated[int, _flag("At random, by up to N pixels or time steps.", metavar="N")] = 0
    noise: Annotated[float, _flag("Add noise of this standard deviation.")] = 0.0

    def parts(self, data: Dataset, seed: int) -> Parts:
        training, share = data.for_training(), self.validation_split
        test, validation = data.scorable(data.test), data.scorable(data.validation)
        if data.test and not test:
            note("The test data has no labels, so it is not scored")
        if share is None and not (test or validation) and (self.keep_best or self.patience):
            share = DEFAULT_SHARE
            note(f"Setting {share:.0%} of the data aside for validation")
        if share is not None:
            training, validation = circlet.split(*training, share, seed)
        name = "test" if test else "validation" if validation else "training"
        return Parts(training, validation or test, test or validation or training, name)

    def arguments(self) -> dict[str, Any]:
        """For `Trainer.fit`."""
        augments = self.flip is not None or self.shift or self.noise
        return {
            "schedule": self.schedule,
            "warmup": self.warmup,
            "augment": circlet.Augment(self.flip, self.shift, self.noise) if augments else None,
            "patience": self.patience,
            "keep_best": bool(self.keep_best),
        }
