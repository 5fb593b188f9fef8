"""Dropping the samples of which every label is ignored.

They teach nothing, and a recipe counts, holds out and judges by samples.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from circlet.data import Dataset, Split
from circlet.data.provenance import Provenance
from circlet.data.samples import as_arrays
from circlet.data.splits import split_of
from circlet.data.spool import chunks_of
from circlet.ir import Array, Model
from circlet.support.errors import named_errors
from circlet.training.metrics import scoring_objective
from circlet.training.settings import Settings
from circlet.training.step.ignoring import IGNORED, has_ignored
from circlet.training.step.objective import Batch
from circlet.training.step.outputs import training_interface
from circlet.training.streaming import take_data


def _may_hold_ignored(y: Any) -> bool:
    arrays = y.values() if isinstance(y, Mapping) else y if isinstance(y, list) else [y]
    signed = (each for each in map(np.atleast_1d, arrays) if each.dtype.kind in "fi")
    return any(has_ignored(rows) for each in signed for rows in chunks_of(each))


def _is_labelled(batch: Batch) -> Array:
    found = np.zeros(batch.samples, bool)
    for term, taken in zip(batch.tasks.terms, batch.targets, strict=True):
        found |= (taken != IGNORED).reshape(batch.samples, -1).any(1) if term.ignores else True
    return found


def without_unlabelled(data: Dataset, model: Model, settings: Settings) -> Dataset:
    if data.text:  # its reader refuses such samples
        return data
    kept: dict[int, Array] = {}

    def labelled(part: Split) -> Split:
        if part.y is None or (settings.ignore_label is None and not _may_hold_ignored(part.y)):
            return part
        interface = training_interface(model, settings.outputs)
        objective = scoring_objective(interface, settings.loss, None, settings.ignore_label)
        with named_errors(data.path):
            samples = as_arrays(interface, *part)
            chunks = take_data(objective, samples).chunks()
            is_labelled = np.concatenate([_is_labelled(chunk) for chunk in chunks])
        rows = kept[id(part)] = np.flatnonzero(is_labelled)
        return part if is_labelled.all() else split_of(samples, rows)

    def following(provenance: Provenance | None, part: Split | None) -> Provenance | None:
        return provenance and provenance.read(kept.get(id(part), slice(None)))

    return replace(
        data.mapped(labelled),
        provenance=following(data.provenance, data.train),
        validation_provenance=following(data.validation_provenance, data.for_validation()),
        test_provenance=following(data.test_provenance, data.test),
    )
