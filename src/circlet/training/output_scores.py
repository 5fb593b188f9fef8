"""What `evaluate` returns, sorted by output and with names for the classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from circlet.errors import SettingsError
from circlet.ir import Model
from circlet.runtime.interface import Interface

OF_THE_WHOLE = ("loss", "samples")


@dataclass(frozen=True)
class OutputScores:
    name: str
    metrics: dict[str, Any]
    """Without the output's number in the keys."""
    class_names: list[str]
    """Empty unless there are metrics per class."""

    def weakest_first(self) -> list[int]:
        """The classes by recall, then the larger first. Those without samples come last."""
        order = np.lexsort((-self.metrics["support"], self.metrics["recall"]))
        return [int(index) for index in order]


def checked_class_names(names: Any) -> list[str] | None:
    if names is None:
        return None
    if isinstance(names, str | bytes | Mapping) or not hasattr(names, "__len__"):
        raise SettingsError(f"class_names must be a list with a name per class, not {names!r}")
    return [str(name) for name in names]


def scores_by_output(
    model: Model, scores: Mapping[str, Any], class_names: Sequence[str] | None = None
) -> list[OutputScores]:
    """Names, by default the model's, go to the one output with that many classes."""
    outputs = Interface(model).real_outputs
    groups: list[dict[str, Any]] = [{} for _ in outputs]
    for key, value in scores.items():
        if key not in OF_THE_WHOLE:
            name, index = key.rsplit("_", 1) if len(outputs) > 1 else (key, "0")
            groups[int(index)][name] = value

    counts = [len(group.get("support", ())) for group in groups]
    names = [[str(index) for index in range(count)] for count in counts]
    known = class_names or model.class_names
    if known and counts.count(len(known)) == 1:
        names[counts.index(len(known))] = list(known)
    elif class_names and len(class_names) not in counts:
        found = " and ".join(str(count) for count in counts if count) or "no"
        raise SettingsError(f"got {len(class_names)} class names for a model with {found} classes")
    return [
        OutputScores(output.name, group, labels)
        for output, group, labels in zip(outputs, groups, names, strict=True)
    ]


def scalars(scores: Mapping[str, Any]) -> dict[str, float]:
    """The metrics that are one number each, without the count of samples."""
    return {name: value for name, value in scores.items() if isinstance(value, float)}
