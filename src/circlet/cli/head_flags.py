"""The flags that give a model other classes."""

from dataclasses import dataclass
from typing import Annotated

import typer

import circlet
from circlet.cli.groups import flags_under
from circlet.data import Dataset
from circlet.tools.inputs import Head

_flag = flags_under("Classes")


@dataclass(frozen=True)
class HeadFlags:
    classes: Annotated[int | None, _flag("Replace the last layer by one for N classes.")] = None
    add_classes: Annotated[int | None, _flag("Add N classes, and keep the old ones.")] = None
    add_head: Annotated[
        int | None, _flag("Put a pooled classifier for N classes on an embedding model.")
    ] = None

    def __post_init__(self) -> None:
        try:
            Head(**vars(self))
        except circlet.SettingsError as error:
            raise typer.BadParameter(str(error)) from None

    def applied(self, model: circlet.Model) -> circlet.Model:
        return Head(**vars(self)).applied(model)

    def named(self, model: circlet.Model, data: Dataset) -> circlet.Model:
        return Head(**vars(self)).named(model, data)
