"""A trainer's state, what it must fit, and the digests that tie it to its model."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from circlet.ir import Array, Graph, Model, Node, Quantization, Tensor
from circlet.ir.blocks import byte_blocks, holds_everywhere
from circlet.ir.storage import holds_reals, real_pieces, real_values, stored_values
from circlet.ops import COMPOSITES
from circlet.quant.ranges import IMPLIED
from circlet.support.errors import CheckpointError, DamagedCheckpointError

WEIGHTS = "weight"
FEWEST_COMPARED = 64
LEAST_CORRELATION = 0.9


class Fingerprint(NamedTuple):
    """Digests of a model's operators, and of its constants that do not train."""

    graph: str
    frozen: str


class Origin(NamedTuple):
    """Which of the model's weights a tensor in training is, or is a part of."""

    weight: Tensor
    label: str
    """The same for a weight and any share of it."""
    axis: int | None = None
    """For a part, the axis that counts the layer's channels, if it has one."""
    first: int = 0
    """The channel that it begins with."""
    grid: Quantization | None = None
    """If the state holds it as int8 codes."""

    @property
    def is_share(self) -> bool:
        return self.label == self.weight.name and self.axis is not None

    @property
    def is_whole(self) -> bool:
        return self.label == self.weight.name and self.axis is None


class Setup(NamedTuple):
    """How the trainer that wrote a checkpoint was set up."""

    version: int
    settings: Mapping[str, Any]
    trained: tuple[str, ...]


@dataclass(frozen=True)
class Run:
    """What ties the checkpoints of a folder to one run. The strings are digests."""

    data: str
    start: str
    """Of the weights that the run began with."""
    joined: str
    """Of the weights with which another trainer last took it up."""
    first_epoch: int
    """The epochs that the trainer had finished before the run."""


@dataclass(frozen=True)
class Best:
    """The weights that have scored best so far in a run, and the epoch that ended with them."""

    epoch: int
    model_values: Mapping[str, Array]
    """The weights, and any ranges."""


@dataclass(frozen=True)
class Snapshot:
    weights: Mapping[str, Array]
    moments: Mapping[str, Mapping[str, Array]]
    step: int
    epoch: int = 0
    position: int = 0
    """Samples used of the current epoch."""
    epoch_data: int = 0
    """A tag of the data that the position refers to."""
    loss_sum: float = 0.0
    seed: int | None = None
    """With the epoch, it decides the order of the samples."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    run: Run | None = None
    best: Best | None = None
    ranges: Mapping[str, Array] = field(default_factory=dict)
    """Of a quantized model's activations."""

    @property
    def model_values(self) -> dict[str, Array]:
        return {**self.weights, **self.ranges}

    def rows(self) -> dict[str, dict[str, Array]]:
        """As files hold the slots: the ranges follow the weights, and zeros each moment."""
        unused = {name: np.zeros_like(table) for name, table in self.ranges.items()}
        moments = {kind: {**moment, **unused} for kind, moment in self.moments.items()}
        return {WEIGHTS: self.model_values, **moments}

    def check_values(self) -> None:
        best = self.best.model_values if self.best else {}
        for kind, arrays in {**self.rows(), "best weight": best}.items():
            for name, array in arrays.items():
                if not holds_everywhere(_could_be_square if kind == "v" else np.isfinite, array):
                    raise DamagedCheckpointError(f"its {kind} for {name!r} has impossible values")
        tables = (*self.ranges.values(), *(best[name] for name in self.ranges if name in best))
        if not all(map(_could_be_ranges, tables)):
            raise DamagedCheckpointError("its activation ranges have impossible values")


@dataclass(frozen=True, eq=False)
class CheckpointSpec:
    """The trainer that a checkpoint is written from or read into."""

    model: Model
    trained: tuple[Tensor, ...]
    optimizer: str
    moments: tuple[str, ...]
    averaged_over: int
    """The batch size if gradients are means, or 1 if they are sums."""
    ranges: Tensor | None = None
    channels: tuple[range, ...] = ()
    """Of each weight that trains only some."""
    origins: tuple[Origin, ...] = ()
    """Of each tensor in training."""
    range_rows: Mapping[str, bool] = field(default_factory=dict)
    """By the tensor that each row is the range of, whether training may widen it."""
    first_values: Callable[[], Iterable[tuple[str, Array]]] = tuple
    """Of each stored tensor, by name."""

    @property
    def stored(self) -> tuple[Tensor, ...]:
        """What each of a file's rows holds."""
        return (*self.trained, self.ranges) if self.ranges else self.trained

    def snapshot_of(self, rows: Mapping[str, Mapping[str, Array]], **fields: Any) -> Snapshot:
        """The reverse of `Snapshot.rows`."""
        slots = {kind: {t.name: row[t.name] for t in self.trained} for kind, row in rows.items()}
        ranges = {self.ranges.name: rows[WEIGHTS][self.ranges.name]} if self.ranges else {}
        return Snapshot(slots.pop(WEIGHTS), slots, ranges=ranges, **fields)

    @cached_property
    def fingerprints(self) -> tuple[Fingerprint, ...]:
        """The source file's comes first. For ONNX that of its translation follows, which a
        conversion to another format may share."""
        kinds = (_of_onnx_file, _of_graph)
        return tuple(filter(None, (kind(self.model, self.trained) for kind in kinds)))

    @cached_property
    def all_fingerprints(self) -> tuple[Fingerprint, ...]:
        """The last is the one that version 1 stored. It can take long, so only readers ask."""
        is_translated = len(self.fingerprints) > 1
        older = _of_version_1(self.model, self.trained) if is_translated else None
        return (*self.fingerprints, older) if older else self.fingerprints

    def is_retranslated_from(self, weights: Mapping[str, Array]) -> bool:
        """Whether a checkpoint that knows only an earlier translation is plainly this file's.

        Fine-tuning leaves a weight close to where it began, and no other model's is."""
        is_translated = len(self.fingerprints) > 1
        matrices = [t for t in self.trained if t.is_constant and t.rank > 1]
        telling = [t for t in matrices if np.ptp(real_values(t))]  # a new head is all zeros
        if not is_translated or sum(tensor.size for tensor in telling) < FEWEST_COMPARED:
            return False
        likenesses = (_correlation(real_values(t), weights[t.name]) for t in telling)
        return all(likeness > LEAST_CORRELATION for likeness in likenesses)

    def check_optimizer(self, name: str, moments: Collection[str], must_match: bool) -> None:
        """ONE's formats do not name the optimizer, so there the same moments have to do."""
        if set(moments) != set(self.moments) or (must_match and name != self.optimizer):
            theirs, ours = _describe(name, moments), _describe(self.optimizer, self.moments)
            raise CheckpointError(f"it is for the optimizer {theirs}, but the trainer has {ours}")

    def check_trained(self, names: Collection[str]) -> None:
        ours = [tensor.name for tensor in self.stored]
        if extra := [name for name in names if name not in ours]:
            raise CheckpointError(
                f"it trains {extra[0]!r}, which this trainer does not; is it another model's, or "
                "made with another `trainable`?"
            )
        if missing := [name for name in ours if name not in names]:
            raise CheckpointError(
                f"it has no state for {missing[0]!r}; it was made with another `trainable`"
            )


def _could_be_square(values: Array) -> Array:
    return np.asarray(np.isfinite(values) & (values >= 0))


def _could_be_ranges(table: Array) -> bool:
    """Each row has two distances from 0, and their sum is a float32."""
    spans = table.astype(np.float64).sum(-1)
    return bool((table >= 0).all() and (spans <= np.finfo(np.float32).max).all())


def _describe(optimizer: str, moments: Collection[str]) -> str:
    return f"{optimizer} with momentum" if "velocity" in moments else optimizer


def _correlation(a: Array, b: Array) -> float:
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.corrcoef(a.ravel(), b.ravel())[0, 1]))


# docs/reference/checkpoint-formats.md fixes what goes into a fingerprint.


def _plain(value: Any) -> Any:
    """An option as a file stores it, so that a save and a load do not change the digest."""
    if isinstance(value, Graph):
        return structure(value)
    if isinstance(value, np.dtype | type):
        return np.dtype(value).name
    return np.float32(value).tobytes().hex() if isinstance(value, float) else value


def _options(node: Node) -> dict[str, Any]:
    """Those that affect the result and are not at their defaults."""
    defaults = COMPOSITES[node.op].defaults if node.op in COMPOSITES else {}
    options = {name: node.attrs.get(name, default) for name, default in defaults.items()}
    if IMPLIED in node.attrs:
        options["fused_activation_function"] = node.attrs[IMPLIED]
    return {name: _plain(value) for name, value in options.items() if value != defaults[name]}


def structure(graph: Graph) -> list[Any]:
    numbers: dict[Tensor | None, int] = {tensor: i for i, tensor in enumerate(graph.tensors)}
    return [
        [tensor.shape for tensor in graph.tensors if tensor.is_constant or tensor in graph.inputs],
        [[n.op, [numbers.get(tensor) for tensor in n.inputs], _options(n)] for n in graph.nodes],
        [numbers[tensor] for tensor in graph.outputs],
    ]


def _digested(tensor: Tensor) -> Iterable[Array]:
    """Weights in blocks count as they are stored, since widening them all would take seconds."""
    if blocks := tensor.blocks:
        table = [] if blocks.table is None else [blocks.table]
        return [stored_values(tensor), *table, np.array(blocks.zero_point, np.int64)]
    return real_pieces(tensor) if holds_reals(tensor) else [stored_values(tensor)]


def fingerprint_of(outline: list[Any], frozen: Iterable[Tensor]) -> Fingerprint:
    import hashlib

    text = json.dumps(outline, sort_keys=True, separators=(",", ":"), default=repr)
    values = hashlib.sha256()
    for tensor in frozen:
        for piece in _digested(tensor):
            for block in byte_blocks(piece):
                values.update(block)
    return Fingerprint(hashlib.sha256(text.encode()).hexdigest(), values.hexdigest())


def _of_graph(model: Model, trained: Collection[Tensor]) -> Fingerprint:
    """Of the graph in Circle's operators, which a .circle or .tflite file holds as it is."""
    in_training = set(trained)
    frozen = (t for t in model.graph.tensors if t.is_constant and t not in in_training)
    return fingerprint_of(structure(model.graph), frozen)


def _of_version_1(model: Model, trained: Collection[Tensor]) -> Fingerprint | None:
    from circlet.formats.onnx.reader import version_1_graph

    graph = version_1_graph(model)
    if graph is None:
        return None
    names = {tensor.name for tensor in trained}
    return _of_graph(replace(model, graph=graph), [t for t in graph.tensors if t.name in names])


def _of_onnx_file(model: Model, trained: Collection[Tensor]) -> Fingerprint | None:
    """Of the file's own nodes and tensors, which no change to their translation can touch."""
    if model.source is None or model.source.format != "onnx" or model.restructured:
        return None
    from circlet.formats.onnx.document import current_tensors, structure_of

    document, in_training = model.source.document, {tensor.name for tensor in trained}
    tensors = current_tensors(model, document)
    names = sorted(tensors.keys() - in_training)
    frozen = (tensors[name] for name in names if not tensors[name].is_offline)
    return fingerprint_of(structure_of(document), frozen)
