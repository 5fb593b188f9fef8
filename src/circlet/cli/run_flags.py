"""The flags of train that shape the run, as opposed to one step."""

from dataclasses import dataclass
from typing import Annotated

from circlet.cli.groups import flags_under

_flag = flags_under("The run")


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
