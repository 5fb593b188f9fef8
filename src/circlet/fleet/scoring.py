"""A device's scores on the samples that it holds out."""

from typing import Any

import numpy as np
from flwr.app import MetricRecord

from circlet.data import Dataset, Split
from circlet.data.samples import Arrays
from circlet.data.splits import divisible, split, split_part
from circlet.fleet.protocol import ANSWERED, EXAMPLES, PRESENT, SUPPORT, HeldOut
from circlet.ir import Model
from circlet.quant.rounding import rounded_model
from circlet.support.errors import DataError
from circlet.training.fit.loop import SHARES
from circlet.training.trainer import Trainer, score_like


def _divided(data: Dataset, held_out: HeldOut) -> tuple[Split, Split]:
    """The windows of one recording stay on one side."""
    x, y = data.for_training()
    if data.provenance is None:
        return split(x, y, held_out.share, held_out.seed)
    inputs, targets = x if isinstance(x, list) else [x], [] if y is None else [np.asanyarray(y)]
    whole = divisible((Arrays(inputs, targets, provenance=data.provenance), None))
    (kept, _), (held, _) = split_part(whole, held_out.share, held_out.seed)
    return kept.as_pair(), held.as_pair()


def parts_of(data: Dataset, held_out: HeldOut | None) -> tuple[Split, Split | None]:
    """What to train on, and what to judge by. Test data is neither."""
    training = data.for_training()
    if held_out is None:
        return training, None
    if validation := data.for_validation():
        return training, validation
    try:
        return _divided(data, held_out)
    except DataError:  # it has too few samples, so the others judge
        return training, None


def _has_one_class_per_sample(scores: dict[str, Any]) -> bool:
    return "confusion_pairs" in scores and scores["support"].sum() == scores["samples"]


def score(trainer: Trainer, model: Model, data: Split, counts_classes: bool) -> MetricRecord:
    """Of the model as a file rounds it."""
    metrics = "all" if counts_classes else "samples"
    scores = score_like(trainer, rounded_model(model), *data, metrics)
    record = MetricRecord({EXAMPLES: int(scores["samples"]), "loss": float(scores["loss"])})
    for share in SHARES:
        by_output = [value for name, value in scores.items() if name.startswith(share)]
        if by_output and np.isfinite(by_output).all():
            record[share] = float(np.mean(by_output))
    if _has_one_class_per_sample(scores):
        _, answers, counts = scores["confusion_pairs"].T
        answered = np.bincount(answers, counts, len(scores["support"]))
        record[SUPPORT], record[ANSWERED] = scores["support"].tolist(), list(map(int, answered))
    return record


def classes_in(trainer: Trainer, model: Model, data: Split) -> MetricRecord:
    """1 for each class that has samples. Scoring is what knows every form of labels."""
    support = score(trainer, model, data, counts_classes=True).get(SUPPORT)
    if not isinstance(support, list):
        return MetricRecord()
    return MetricRecord({PRESENT: [int(count > 0) for count in support]})
