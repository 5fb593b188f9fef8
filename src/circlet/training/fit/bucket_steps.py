"""The steps through text, each at the length of its samples' bucket."""

import math
from collections.abc import Sequence

import numpy as np

from circlet.ir import Array
from circlet.training.lengths import grouped
from circlet.training.step.features import Features
from circlet.training.step.ignoring import IGNORED
from circlet.training.step.objective import Batch
from circlet.training.step.runner import Runner
from circlet.training.streaming import Bucketed


def _kept_labels(data: Bucketed) -> Array:
    """[sample, output]; 1 for an output that ignores none."""

    def count(labels: Array) -> Array:
        return np.asarray((labels != IGNORED).reshape(len(labels), -1).sum(1))

    chunks = [np.stack(list(map(count, chunk.targets)), axis=1) for chunk in data.chunks()]
    return np.where([term.ignores for term in data.tasks.terms], np.concatenate(chunks), 1)


class BucketSteps:
    def __init__(
        self,
        runner: Runner,
        data: Bucketed,
        features: Sequence[Features],
        order: Array,
        is_shuffled: bool,
    ) -> None:
        self._runner, self._data, self._features = runner, data, features
        settings = runner.spec.settings
        self._order = grouped(order, data.buckets, settings.batch_size) if is_shuffled else order
        self._rows_in = [data.rows_in(bucket) for bucket in range(len(data.parts))]
        self._shares: Array | None = None
        """Each sample's kept labels, over the mean of all samples'."""
        if is_shuffled and data.tasks.ignores and settings.reduction == "mean":
            kept = _kept_labels(data)
            usual = kept[order].mean(0)
            self._shares = kept / np.where(usual, usual, 1)
        for parts in (data.parts, features):
            runner.compile_buckets([part.tasks.train for part in parts])

    def _weights(self, rows: Array) -> list[float]:
        """By its own mean, a step of short samples would make each of its tokens count more."""
        if self._runner.spec.settings.reduction == "sum":  # of each sample's mean over positions
            own = self._data.parts[int(self._data.buckets[rows].max())].tasks.targets
            pairs = zip(own, self._data.tasks.targets, strict=True)
            return [math.prod(short.sample) / math.prod(long.sample) for short, long in pairs]
        return [] if self._shares is None else list(self._shares[rows].mean(0).tolist())

    def _kept_features(self, rows: Array) -> Batch | None:
        """The few steps that mix buckets run the whole model."""
        buckets = self._data.buckets[rows]
        if not self._features or np.ptp(buckets):
            return None
        bucket = int(buckets[0])
        return self._features[bucket].read(np.searchsorted(self._rows_in[bucket], rows))

    def update(self, start: int, stop: int, rate_factor: float) -> float:
        runner, rows = self._runner, self._order[start:stop]
        places, weights = np.arange(len(rows), dtype=np.int64), self._weights(rows)
        if features := self._kept_features(rows):
            loss = runner.update_from(features, places, rate_factor, weights)
        else:
            batch = self._data.shortest_batch(rows)
            loss = runner.update(batch, len(rows), places, rate_factor, weights)
        is_reweighted = self._shares is not None and len(weights) == 1 and weights[0]
        return loss / weights[0] if is_reweighted else loss
