"""The flags that say how to read DATA."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import circlet
from circlet.cli.groups import flags_under, numbers_of
from circlet.data import Dataset

_flag = flags_under("Reading DATA")


@dataclass(frozen=True)
class DataFlags:
    label: Annotated[
        str | None,
        _flag("A table's label: a name, a column's number, first, last or none.", metavar="COLUMN"),
    ] = None
    decimal: Annotated[str | None, _flag("A table's decimal mark, . or ,", metavar="MARK")] = None
    class_names: Annotated[
        str | None, _flag("The order of text labels or folders.", metavar="A,B,C")
    ] = None
    scale: Annotated[str | None, _flag("Multiplies the values, as in 1/255.", metavar="X")] = None
    mean: Annotated[
        str | None, _flag("Is then subtracted: one, or one for each channel.", metavar="X,...")
    ] = None
    std: Annotated[str | None, _flag("Then divides, likewise.", metavar="X,...")] = None

    def load(self, path: Path, model: circlet.Model) -> Dataset:
        names = self.class_names
        return circlet.load_data(
            path,
            model,
            label=self.label,
            decimal=self.decimal,
            class_names=None if names is None else [name.strip() for name in names.split(",")],
            scale=numbers_of("--scale", self.scale),
            mean=numbers_of("--mean", self.mean),
            std=numbers_of("--std", self.std),
        )
