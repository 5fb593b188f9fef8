"""The few lengths at which padded text runs, and cutting its samples to those."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from circlet.analysis.language import text_inputs
from circlet.data.samples import Arrays
from circlet.data.spool import read_rows, rows_per_chunk
from circlet.ir import Array, Graph
from circlet.ops import traits_of
from circlet.support.errors import DataError
from circlet.training.step.ignoring import IGNORED
from circlet.training.step.objective import Objective
from circlet.training.step.spec import StepSpec
from circlet.training.step.tokens import predicts_tokens

MOST_BUCKETS = 4
SHORTEST = 4
"""Less gains nothing, and an axis of 1 would broadcast."""
MOST_CANDIDATES = 256
WORTHWHILE = 0.05
"""The share of the work that a further bucket has to save."""
FLOPS_PER_NODE = 1e8
"""What the kernels compute in the time that one of the model's nodes is imported and compiled."""
MOST_NODES = 2000
"""In all buckets together, beyond two. The first step waits for them."""
TRAINING_PASSES = 10
"""The work of a short run, in forward passes over its data."""
LEAST_ROUNDING, ROUNDINGS_PER_OCTAVE = 8, 4


def _flops_per_token(graph: Graph) -> int:
    varying = graph.downstream_of(graph.inputs)
    products = (node for node in graph.nodes if traits_of(node.op).linear == "product")
    weights = (node.operands[1] for node in products)
    return 2 * sum(weight.size for weight in weights if weight not in varying)


def least_padded(lengths: Array, most: int) -> list[tuple[int, tuple[int, ...]]]:
    """For 1 to `most` buckets: the fewest tokens that hold all samples, and the lengths for it."""
    lengths = np.sort(lengths)
    candidates = np.unique(lengths)
    if len(candidates) > MOST_CANDIDATES:
        candidates = candidates[np.linspace(0, len(candidates) - 1, MOST_CANDIDATES).astype(int)]
    up_to = np.searchsorted(lengths, candidates, side="right")
    # [i, j] is a bucket of candidate j that follows one of candidate i.
    added = (up_to - up_to[:, None]) * candidates.astype(float)
    added[np.tril_indices(len(candidates))] = np.inf
    tokens = (up_to * candidates).astype(float)
    chosen: list[tuple[int, ...]] = [(int(length),) for length in candidates]
    found = [(int(tokens[-1]), chosen[-1])]
    for _ in range(1, min(most, len(candidates))):
        totals = tokens[:, None] + added
        pairs = zip(totals.argmin(0), candidates, strict=True)
        tokens, chosen = totals.min(0), [(*chosen[before], int(own)) for before, own in pairs]
        found.append((int(tokens[-1]), chosen[-1]))
    return found


def choose_lengths(graph: Graph, lengths: Array, passes: float) -> tuple[int, ...]:
    """By counted work and never by time, so that a resumed run chooses the same."""
    most = min(MOST_BUCKETS, max(MOST_NODES // len(graph.nodes), 2))
    (tokens, chosen), *finer = least_padded(lengths, most)
    compiling = FLOPS_PER_NODE * len(graph.nodes)
    per_token = passes * _flops_per_token(graph)
    for fewer, more in finer:
        saved = tokens - fewer
        if saved < WORTHWHILE * tokens or saved * per_token <= compiling:
            break
        tokens, chosen = fewer, more
    return chosen


def _is_padded_with(array: Array, lengths: Array, marks: Sequence[int]) -> bool:
    stride = rows_per_chunk(array)
    for start in range(0, len(array), stride):
        rows = slice(start, start + stride)
        is_padding = np.arange(array.shape[1]) >= lengths[rows, None]
        if not np.isin(read_rows(array, rows)[is_padding], marks).all():
            return False
    return True


def _at_length(array: Array, length: int, padding: int) -> Array:
    if length <= array.shape[1]:
        return array[:, :length]
    shape = (len(array), length, *array.shape[2:])
    padded = np.full(shape, padding, np.result_type(array, np.min_scalar_type(padding)))
    padded[:, : array.shape[1]] = array
    return padded


@dataclass(frozen=True)
class Padding:
    """Of samples whose losses are the same however much of it they have."""

    lengths: Array
    """What each sample needs."""
    by_position: tuple[bool, ...]
    """For each target, whether it has a label for each token."""

    @classmethod
    def of(cls, objective: Objective, samples: Arrays) -> "Padding | None":
        """None if the samples have to run at the length that they have."""
        lengths = samples.provenance.lengths if samples.provenance else None
        graph = objective.interface.model.graph
        inputs = None if lengths is None else text_inputs(graph)
        if lengths is None or inputs is None or inputs.length or not samples.targets:
            return None
        shape = samples.inputs[inputs.ids].shape
        if objective.interface.file_batch_size > 1:
            return None
        if any(array.shape != shape for array in samples.inputs) or len(lengths) != shape[0]:
            return None
        if inputs.mask is None:
            # A model that predicts the next token sees none of those that follow.
            is_hidden = predicts_tokens(objective.interface.model)
        else:
            is_hidden = _is_padded_with(samples.inputs[inputs.mask], lengths, [0])
        if not is_hidden:
            return None

        positions, by_position = graph.inputs[inputs.ids].shape[1:], []
        ignore_label = objective.builder.weighting.ignore_label
        ignored = [IGNORED] if ignore_label is None else [IGNORED, ignore_label]
        for output, target in zip(objective.interface.real_outputs, samples.targets, strict=True):
            is_open = output.rank > 2 or 1 in output.unknown_axes
            by_position.append(is_open and output.shape[1:2] == positions)
            has_label_each = output.rank > 2 and target.shape[:2] == shape
            if by_position[-1] and not (
                has_label_each and _is_padded_with(target, lengths, ignored)
            ):
                return None
        return cls(np.maximum(lengths, min(SHORTEST, shape[1])), tuple(by_position))

    def cut(self, samples: Arrays, length: int) -> Arrays:
        """Or padded further."""
        inputs = [_at_length(array, length, 0) for array in samples.inputs]
        targets = [
            _at_length(array, length, IGNORED) if is_cut else array
            for array, is_cut in zip(samples.targets, self.by_position, strict=True)
        ]
        return replace(samples, inputs=inputs, targets=targets)

    def buckets(self, objective: Objective) -> list[int]:
        """Those that hold any sample. They are training's if it has any, to share its Programs."""
        graph = objective.interface.model.graph
        offered = objective.lengths or choose_lengths(graph, self.lengths, passes=1)
        with_longest = np.array([*offered, self.lengths.max()])
        used = with_longest[np.searchsorted(offered, self.lengths)]
        return [int(length) for length in np.unique(used)]


def for_training(objective: Objective, samples: Arrays) -> Objective:
    """With the lengths that suit these samples, which alone decide them."""
    padding, graph = Padding.of(objective, samples), objective.interface.model.graph
    lengths = choose_lengths(graph, padding.lengths, TRAINING_PASSES) if padding else ()
    return objective if lengths == objective.lengths else objective.with_lengths(lengths)


def rounded_up(spec: StepSpec, samples: Arrays) -> Arrays:
    """A caller's batch for a language model, padded so that batches of any length share a few
    Programs. A budget or a bound is for the lengths as they are given."""
    settings, network = spec.settings, spec.network
    if not predicts_tokens(network) or 1 not in network.inputs[0].unknown_axes:
        return samples
    if settings.memory is not None or settings.input_shapes or settings.reduction != "mean":
        return samples
    ids, *others = samples.inputs
    labels = samples.targets[0] if samples.targets else ids
    if others or ids.ndim != 2 or labels.shape != ids.shape or not ids.size:
        return samples
    octave = 1 << (ids.shape[1].bit_length() - 1)
    unit = max(octave // ROUNDINGS_PER_OCTAVE, LEAST_ROUNDING)
    length = math.ceil(ids.shape[1] / unit) * unit
    if length == ids.shape[1]:
        return samples
    try:
        spec.objective.builder.shaped(((length,),))
    except DataError:  # the model has fewer positions
        return samples
    return Arrays([_at_length(ids, length, 0)], [_at_length(labels, length, IGNORED)])


def grouped(order: Array, buckets: Array, batch_size: int) -> Array:
    """A shuffled order, with each step's samples from one bucket, or else from neighbouring ones.

    Every sample still comes once, all steps but the last are full, and their order is shuffled.
    """
    full = len(order) - len(order) % batch_size
    steps = order[np.argsort(buckets[order[:full]], kind="stable")].reshape(-1, batch_size)
    np.random.default_rng(order[:64]).shuffle(steps)
    return np.concatenate([steps.ravel(), order[full:]])
