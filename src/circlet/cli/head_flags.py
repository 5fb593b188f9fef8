"""The flags that give a model other classes."""

from dataclasses import dataclass
from typing import Annotated

import typer

import circlet
from circlet.analysis.class_axis import score_count
from circlet.cli.groups import flags_under
from circlet.data import Dataset

_flag = flags_under("Classes")


@dataclass(frozen=True)
class HeadFlags:
    classes: Annotated[int | None, _flag("Replace the last layer by one for N classes.")] = None
    add_classes: Annotated[int | None, _flag("Add N classes, and keep the old ones.")] = None
    add_head: Annotated[
        int | None, _flag("Put a pooled classifier for N classes on an embedding model.")
    ] = None

    def __post_init__(self) -> None:
        if sum(value is not None for value in vars(self).values()) > 1:
            raise typer.BadParameter("give only one of --classes, --add-classes and --add-head")
        if self.add_classes is not None and self.add_classes < 1:
            raise typer.BadParameter("it must be at least 1", param_hint="--add-classes")

    def applied(self, model: circlet.Model) -> circlet.Model:
        if self.add_classes is not None:
            if (old := score_count(model.graph)) == 1:
                raise circlet.SettingsError("a model with a single score cannot gain classes")
            return circlet.replace_head(model, old + self.add_classes, keep=True)
        if self.add_head is not None:
            return circlet.add_head(model, self.add_head)
        return model if self.classes is None else circlet.replace_head(model, self.classes)

    def named(self, model: circlet.Model, data: Dataset) -> circlet.Model:
        """The model with the names of the data's classes, if it has any."""
        if data.class_names is None:
            return model
        if self.add_classes and data.is_order_assumed:
            raise circlet.DataError(
                f"{model.label} does not say which of {', '.join(data.class_names)} are its old "
                "classes; list them in its order, and then the new ones, with --class-names"
            )
        return circlet.with_class_names(model, data.class_names)
