"""Running a model on a data file, and scoring it there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from circlet.data.loader import read_data
from circlet.data.samples import outputs_left_out
from circlet.ir import Model
from circlet.runtime.session import Session
from circlet.support.errors import OutputError, named_errors
from circlet.support.files import atomic_write, check_writable
from circlet.tools.copied_labels import check_not_copied
from circlet.tools.inputs import (
    Reading,
    check_output,
    labelled_data,
    network_for_data,
    outputs_for_data,
)
from circlet.training.metrics import ALL, evaluate, numbered, scalars, scores_by_output
from circlet.training.metrics import OutputScores as OutputScores
from circlet.training.step.outputs import outputs_for, training_interface


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, Any]
    outputs: list[OutputScores]

    @property
    def totals(self) -> dict[str, float]:
        return scalars(self.scores)

    @property
    def classifiers(self) -> dict[int, OutputScores]:
        """The outputs that have classes, by their index."""
        return {index: output for index, output in enumerate(self.outputs) if output.class_names}

    def as_json(self) -> dict[str, Any]:
        plain, count = dict(self.scores), len(self.outputs)
        for index, output in self.classifiers.items():
            plain.pop(numbered("confusion_pairs", index, count), None)
            plain[numbered("classes", index, count)] = output.class_names
        return plain


def score(
    model: Model,
    path: Path,
    reading: Reading,
    loss: str | Sequence[str] | None = None,
    top_k: Sequence[int] = (),
    threads: int | None = None,
    ignore_label: int | None = None,
    outputs: Sequence[str] | None = None,
) -> Evaluation:
    """Every metric, on the data's test part if it has one."""
    outputs = outputs_for_data(model, outputs_for(loss, outputs), path, reading)
    data = labelled_data(path, model, reading, ignore_label=ignore_label, outputs=outputs)
    check_not_copied(data, network_for_data(model, outputs), ignore_label)
    split = data.for_evaluation()
    metrics = [*(f"top_{k}" for k in top_k), ALL]
    with named_errors(path):
        scores = evaluate(
            model,
            *split,
            loss,
            threads,
            metrics=metrics,
            ignore_label=ignore_label,
            outputs=outputs,
        )
    named = replace(model, card=model.card.with_class_names(data.class_names))
    left_out = outputs_left_out(training_interface(named, outputs), *split)
    scored = training_interface(named, outputs, left_out=left_out)
    return Evaluation(scores, scores_by_output(scored, scores))


def save_outputs(
    model: Model, path: Path, output: Path, reading: Reading, threads: int | None = None
) -> list[dict[str, Any]]:
    """Write the model's answers as an .npz file. Returns each array's key, name and shape."""
    session = Session(model, threads)
    if output.suffix.lower() != ".npz":
        raise OutputError(f"cannot write {output}: the outputs go in an .npz file")
    check_writable(output)
    check_output(output, model, path)
    data = read_data(path, model, reading, labels="unused")
    with named_errors(path):
        results = session.run(data.for_prediction().x)
    arrays: dict[str, Any] = {f"output_{index}": array for index, array in enumerate(results)}
    names = [tensor.name for tensor in model.outputs]
    if data.sound:
        clips = data.sound.predicted
        arrays |= {"files": np.array(clips.files)[clips.file_of], "seconds": clips.seconds}
        names += ["the recording of each row", "where in it the row's window starts"]
    with atomic_write(output) as file:
        np.savez(file, **arrays)
    return [
        {"key": key, "name": name, "shape": array.shape}
        for (key, array), name in zip(arrays.items(), names, strict=True)
    ]
