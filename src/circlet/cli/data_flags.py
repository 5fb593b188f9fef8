"""The flags that say how to read DATA."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import circlet
from circlet.cli.groups import flags_under, names_of, numbers_of
from circlet.data import Dataset
from circlet.data.labels import known_names, with_classes
from circlet.data.loader import Reading, read_data
from circlet.support.text import note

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

    def read(self, path: Path, model: circlet.Model) -> Dataset:
        """With the labels as the file has them."""
        scaling = (
            numbers_of(f"--{name}", getattr(self, name)) for name in ("scale", "mean", "std")
        )
        names = names_of(self.class_names)
        reading = Reading(self.label, self.skip, names, self.decimal, self.encoding, *scaling)
        return read_data(path, model, reading)

    def load(self, path: Path, model: circlet.Model, needs_labels: bool = True) -> Dataset:
        known = known_names(model, names_of(self.class_names))
        data = self.read(path, model)
        try:
            return with_classes(data, model, known)
        except circlet.DataError as error:
            if needs_labels:
                raise
            note(f"The labels are left out: {error}")
            return data.without_labels()
