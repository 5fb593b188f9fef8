"""Running a model on a data file, and scoring it there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from circlet.analysis.tail import network_of
from circlet.data.anomalies import is_anomaly_detector, is_for_anomalies
from circlet.data.dataset import Dataset, rows_where
from circlet.data.loader import read_data
from circlet.data.samples import Part, outputs_left_out, with_provenance
from circlet.ir import Array, Model
from circlet.runtime.session import Session
from circlet.support.errors import OutputError, named_errors
from circlet.support.files import atomic_write, check_writable
from circlet.tools.copied_labels import check_not_copied
from circlet.tools.inputs import Reading, labelled_data, network_for_data, outputs_for_data
from circlet.tools.overwriting import check_output
from circlet.training.anomalies import anomaly_scores, detection_on
from circlet.training.metrics import ALL, evaluate, numbered, scalars, scores_by_output
from circlet.training.metrics import OutputScores as OutputScores
from circlet.training.step.outputs import outputs_for, training_interface

Described = dict[str, tuple[str, Array]]
"""Arrays by their keys, each with what it is."""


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
    detected: dict[str, float] = {}
    if outputs is None and is_for_anomalies(data, network_of(model)):
        marks = data.marks_of(split)
        with named_errors(path):
            detected = detection_on(model, split.x, marks, threads).metrics()
        if marks is not None:  # a loss on anomalies is no fault
            split = rows_where(split, ~marks) or split
        if model.card.threshold is not None:
            detected["threshold"] = model.card.threshold
    metrics = [*(f"top_{k}" for k in top_k), ALL]
    with named_errors(path):
        samples: Part = split
        if data.source == "text":  # with its lengths, so that little padding runs
            interface = training_interface(model, outputs)
            samples = with_provenance(interface, split, data.provenance_of(split))
        scores = evaluate(
            model,
            *samples,
            loss,
            threads,
            metrics=metrics,
            ignore_label=ignore_label,
            outputs=outputs,
        )
    named = replace(model, card=model.card.with_class_names(data.class_names))
    left_out = outputs_left_out(training_interface(named, outputs), *split)
    scored = training_interface(named, outputs, left_out=left_out)
    return Evaluation(scores | detected, scores_by_output(scored, scores))


def _about_anomalies(model: Model, inputs: Any, threads: int | None) -> Described:
    if not is_anomaly_detector(network_of(model)):
        return {}
    scores, threshold = anomaly_scores(model, inputs, threads), model.card.threshold
    found: Described = {"scores": ("the mean squared difference from the input", scores)}
    if threshold is not None:
        alarms = scores > threshold
        found["is_anomalous"] = f"{alarms.sum():,} score(s) above {threshold:.6g}", alarms
    return found


def _about_origins(data: Dataset) -> Described:
    if data.sound:
        clips = data.sound.predicted
        return {
            "files": ("the recording of each row", np.array(clips.files)[clips.file_of]),
            "seconds": ("where in it the row's window starts", clips.seconds),
        }
    if (origins := data.origins) is None:
        return {}
    found: Described = {"rows": ("where each window starts in its log", origins.rows)}
    if len(origins.paths) > 1:
        found["files"] = "that log", np.array(origins.paths)[origins.files]
    return found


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
    inputs = data.for_prediction().x
    with named_errors(path):
        results = zip(model.outputs, session.run(inputs), strict=True)
        named = {f"output_{n}": (tensor.name, array) for n, (tensor, array) in enumerate(results)}
        named |= _about_anomalies(model, inputs, threads) | _about_origins(data)
    arrays: dict[str, Any] = {key: array for key, (_, array) in named.items()}
    with atomic_write(output) as file:
        np.savez(file, **arrays)
    return [{"key": key, "name": name, "shape": each.shape} for key, (name, each) in named.items()]
