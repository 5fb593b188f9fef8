"""The flags that say how to read DATA."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import circlet
from circlet.cli.groups import flags_under, names_of, numbers_of
from circlet.data import Dataset
from circlet.data.loader import Reading, read_data
from circlet.tools.inputs import labelled_data

_flag = flags_under("Reading DATA")


@dataclass(frozen=True)
class DataFlags:
    label: Annotated[
        str | None,
        _flag(
            "The labels' column or array: a name, a column's number, first, last or none.",
            metavar="NAME",
        ),
    ] = None
    skip: Annotated[
        str | None,
        _flag("Columns, arrays, sheets, folders or files to leave out.", metavar="NAME,..."),
    ] = None
    decimal: Annotated[str | None, _flag("A table's decimal mark, . or ,", metavar="MARK")] = None
    encoding: Annotated[str | None, _flag("A table's, such as cp1250.", metavar="NAME")] = None
    class_names: Annotated[
        str | None, _flag("The order of text labels or folders.", metavar="A,B,C")
    ] = None
    scale: Annotated[str | None, _flag("Multiplies the values, as in 1/255.", metavar="X")] = None
    mean: Annotated[
        str | None, _flag("Is then subtracted: one, or one for each channel.", metavar="X,...")
    ] = None
    std: Annotated[str | None, _flag("Then divides, likewise.", metavar="X,...")] = None

    def reading(self) -> Reading:
        scaling = (
            numbers_of(f"--{name}", getattr(self, name)) for name in ("scale", "mean", "std")
        )
        names = names_of(self.class_names)
        return Reading(self.label, self.skip, names, self.decimal, self.encoding, *scaling)

    def read(self, path: Path, model: circlet.Model) -> Dataset:
        """With the labels as the file has them."""
        return read_data(path, model, self.reading())

    def load(self, path: Path, model: circlet.Model, needs_labels: bool = True) -> Dataset:
        return labelled_data(path, model, self.reading(), needs_labels)
