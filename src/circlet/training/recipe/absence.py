"""What a run does about the model's classes that its data lacks: rehearse them, or decline."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from circlet.data.samples import Part
from circlet.formats.weights import safetensors_file
from circlet.ir import Model
from circlet.ir.blocks import byte_blocks, read_or_map
from circlet.support.errors import CheckpointError, ModelError
from circlet.support.files import atomic_write
from circlet.support.text import first_few
from circlet.training.fit.run_folder import CheckpointFolder
from circlet.training.recipe.guard import Objection, class_names, objection
from circlet.training.recipe.tuner import Tuner
from circlet.training.rehearsal import CannotRehearse, Rehearsal, rehearse, retreat
from circlet.training.trainer import score_like

RATE, STEPS = 1e-2, 150
"""For the head alone. Other layers would learn to tell made-up samples from real ones."""
LEAST_RECALL = 0.5
"""Of added classes. The estimate of what is forgotten holds only for models that reach it."""
FILE = "rehearsal.safetensors"


def epochs_for(samples: int, batch_size: int) -> int:
    return max(math.ceil(STEPS * batch_size / samples), 2)


@dataclass(frozen=True)
class Absence:
    names: list[str]
    rehearsal: Rehearsal | None
    obstacle: str = ""
    """Why there is no rehearsal."""

    @classmethod
    def of(
        cls,
        classes: list[int],
        original: Model,
        start: Model,
        training: Part | None,
        **options: Any,
    ) -> "Absence":
        """`training` is None unless each sample has one label. `options` are `rehearse`'s."""
        names = class_names(start, classes)
        if training is None:
            return cls(names, None, "the model does not give each sample just one class")
        try:
            return cls(names, rehearse(original, start, *training, classes, **options))
        except CannotRehearse as error:
            return cls(names, None, str(error))

    def kept_in(self, folder: Path, is_resumed: bool) -> "Absence":
        """A run must go on with the very samples that it began with, on any machine."""
        path, rehearsal = folder / FILE, self.rehearsal
        if rehearsal and is_resumed:
            try:
                saved = safetensors_file.read(read_or_map(path))
                return replace(self, rehearsal=replace(rehearsal, x=saved["x"], y=saved["y"]))
            except (OSError, ModelError, KeyError):
                raise CheckpointError(f"{path} is missing or damaged; use another folder") from None
        if rehearsal:
            header, arrays = safetensors_file.encode({"x": rehearsal.x, "y": rehearsal.y}, {})
            with CheckpointFolder(folder), atomic_write(path) as file:
                file.writelines(byte_blocks(header, *arrays))
        return self

    def _objection(self, cause: str) -> Objection:
        return Objection(
            f"The data lacks the classes {first_few(self.names)}, and {cause}",
            "Add three or more samples of each, or give the model a new head if it may forget them",
        )

    def judged(
        self, tuner: Tuner, trained: Model, original: Model
    ) -> tuple[Model, Objection | None]:
        """The trained model, with as much of its change taken back as keeping the classes needs."""
        kept = self._kept(tuner, trained)
        if isinstance(kept, Objection):
            return trained, kept
        found = objection(tuner, kept, original)
        return kept, found and found._replace(
            advice=f"{found.advice}. The data also lacks the classes {first_few(self.names)}"
        )

    def _kept(self, tuner: Tuner, trained: Model) -> Model | Objection:
        if self.rehearsal is None:
            return self._objection(f"they cannot be rehearsed, since {self.obstacle}")
        if tuner.held_out is None:
            return self._objection("too few of the others to judge a rehearsal by")
        model = retreat(self.rehearsal, trained, tuner.held_out, None)
        if model is None or self._recall_of_added(tuner, model) < LEAST_RECALL:
            return self._objection("training could not keep them while it learned the others")
        return model

    def _recall_of_added(self, tuner: Tuner, model: Model) -> float:
        added = tuner.blank_classes
        if not added.any():
            return 1.0
        scores = score_like(tuner, model, tuner.held_out, metrics="all")
        support = scores["support"][added]
        return float(np.nan_to_num(scores["recall"][added]) @ support / max(support.sum(), 1))
