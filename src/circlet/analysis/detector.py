"""A detector's layout: where its candidates' boxes and scores lie, and how they are written.

Nothing is assumed of names or sizes. What follows the last layers is computed as if those gave
nothing, which leaves each candidate's starting box, and shows which columns are scores.
"""

import weakref
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from circlet.analysis.decoding import Decoding, after_last_layers, decoding_of
from circlet.analysis.tail import is_real, without_tail
from circlet.ir import Array, Graph, Model, Node, Tensor
from circlet.ops import COMPOSITES, traits_of
from circlet.ops.candidates import CANDIDATES, Form
from circlet.ops.shortlists import DETECTION
from circlet.support.errors import CircletError, UnsupportedError

Scoring = Literal["softmax", "logistic", "objectness"]
"""A softmax has the background first. An objectness comes before logistic scores of classes."""

LOOKED_FOR = (
    "Circlet looks for an SSD that ends in TFLite_Detection_PostProcess; for one that gives "
    "decoded boxes [1, N, 4] and probabilities [1, N, classes]; and for YOLO's one table of "
    "decoded boxes and probabilities, [1, N, 5 + classes] or [1, 4 + classes, N]"
)
FEWEST_CANDIDATES = 4
RESOLUTION = 256
"""Starting boxes that differ by less than a picture's side over this count as one."""


@dataclass(frozen=True)
class Suppression:
    """How candidates become detections. The defaults are for a file that leaves that open."""

    most_overlap: float = 0.45
    least_score: float = 0.01
    most: int = 300
    is_by_class: bool = True
    """Otherwise a candidate has only its best class, and suppresses those of any other too."""
    is_in_file: bool = False


@dataclass(frozen=True)
class Scores:
    """All that the loss and the metric have to know."""

    classes: int
    """Of objects, so without a background."""
    scoring: Scoring
    step: float
    """To which the file rounds its probabilities, or 0."""
    suppression: Suppression = Suppression()


class Table(NamedTuple):
    """A tensor with a row for each candidate."""

    tensor: Tensor
    is_transposed: bool

    def of(self, values: Array) -> Array:
        """The first sample's, as [candidate, column]."""
        rows: Array = values[0].reshape(self.tensor.shape[1], -1)
        return rows.T if self.is_transposed else rows


@dataclass(frozen=True)
class Detector:
    box_table: Table
    """Boxes are its first four columns."""
    score_table: Table
    first_score: int
    """The column of the first score that counts, be it a softmax's background or an objectness."""
    has_background: bool
    scores: Scores
    form: Form
    is_y_first: bool
    divisors: tuple[float, ...]
    anchors: Tensor | None = None

    @property
    def classes(self) -> int:
        return self.scores.classes

    @property
    def is_yolo(self) -> bool:
        return self.box_table.tensor is self.score_table.tensor


class _Unlike(Exception):
    """Says what is different about a model."""


def _picture_size(graph: Graph) -> tuple[int, int]:
    """The width and the height."""
    if len(graph.inputs) != 1 or graph.inputs[0].rank != 4:
        raise _Unlike("it does not take one picture")
    _, *sizes = graph.inputs[0].shape
    height, width = sizes[1:] if sizes[0] <= 4 < sizes[2] else sizes[:2]
    return width, height


def _is_table(tensor: Tensor) -> bool:
    return tensor.size > 0 and (tensor.rank == 3 or tensor.shape[2:] == (1, 4))


def _step_of(graph: Graph, scores: Tensor) -> float:
    node = graph.producers.get(scores)
    if node and traits_of(node.op).widens:
        scores = node.operands[0]
    return float(scores.quantization.scale[0]) if scores.quantization else 0.0


def _squashing(decoding: Decoding, probabilities: Array) -> Scoring:
    are_softmaxes = {traits_of(node.op).is_softmax for node in decoding.squashings}
    if are_softmaxes == {False}:
        return "logistic"
    is_plain = all(node.attrs.get("beta", 1) == 1 for node in decoding.squashings)
    if are_softmaxes == {True} and is_plain and np.allclose(probabilities.sum(1), 1, atol=1e-3):
        return "softmax"
    raise _Unlike("its scores come neither from one softmax over the classes, nor from sigmoids")


def _post_processed(network: Graph, tail: Node) -> Detector:
    offsets, scores, anchors = tail.operands
    table, decoding, options = Table(scores, False), decoding_of(network, [scores]), tail.attrs
    if not (_is_table(scores) and _is_table(offsets) and decoding.are_scores(scores).all()):
        raise _Unlike("the scores that its post-processing reads are no probabilities")
    read = [options[name] for name in COMPOSITES[DETECTION].defaults]
    if not all(isinstance(each, int | float) and np.isfinite(float(each)) for each in read):
        raise _Unlike("the options of its post-processing are not all finite numbers")
    if offsets.shape[-1] > 4:
        raise _Unlike("it has key points, which boxes alone would spoil")
    scoring = _squashing(decoding, table.of(decoding.values[scores]))
    classes = int(options["num_classes"])
    backgrounds = scores.shape[-1] - classes
    if backgrounds not in ((1,) if scoring == "softmax" else (0, 1)):
        raise _Unlike(f"its post-processing is for {classes} classes, which its scores do not fit")
    suppression = Suppression(
        options["nms_iou_threshold"],
        options["nms_score_threshold"],
        options["max_detections"],
        bool(options["use_regular_nms"]),
        is_in_file=True,
    )
    return Detector(
        Table(offsets, False),
        table,
        0 if scoring == "softmax" else backgrounds,
        bool(backgrounds),
        Scores(classes, scoring, _step_of(network, scores), suppression),
        "offsets",
        True,
        tuple(float(options[f"{side}_scale"]) for side in "yxhw"),
        anchors,
    )


def _one_table(decoding: Decoding, output: Tensor) -> Table:
    for table in (Table(output, False), Table(output, True)):
        marks = table.of(decoding.are_scores(output))
        if marks.shape[1] > 4 and marks[:, 4:].all() and not marks[:, :4].any():
            return table
    raise _Unlike(f"{output} is not four columns of boxes, and then probabilities")


def _two_tables(decoding: Decoding, outputs: list[Tensor]) -> tuple[Table, Table]:
    boxes, scores = sorted(outputs, key=lambda output: bool(decoding.are_scores(output).any()))
    if decoding.are_scores(boxes).any() or not decoding.are_scores(scores).all():
        raise _Unlike("its two outputs are not one of boxes and one of probabilities")
    count = boxes.size // (4 * boxes.shape[0])
    if boxes.shape[1:] not in ((count, 4), (count, 1, 4), (4, count)) or (
        count not in scores.shape[1:]
    ):
        raise _Unlike(f"{boxes} does not hold four numbers for each row of {scores}")
    return Table(boxes, boxes.shape[1] != count), Table(scores, scores.shape[1] != count)


def _has_objectness(decoding: Decoding, table: Table) -> bool:
    """It comes from a layer that gives boxes too, or from one of its own."""
    sources = table.of(decoding.sources(table.tensor))[:, 4:]
    if sources.shape[1] < 2:
        return False
    first = sources[0, 0]
    is_shared = decoding.size_of(first) > np.count_nonzero(sources == first)
    return bool(is_shared or first != sources[0, 1])


def _kinds(pairs: Array) -> int:
    return len(np.unique(np.rint(pairs * RESOLUTION), axis=0))


def _box_form(boxes: Array, size: tuple[int, int]) -> tuple[Form, bool, tuple[float, ...]]:
    """Candidates start from a few sizes at many places, row by row all over the picture."""
    extent = np.abs(boxes).max() or 1.0
    first, second = boxes[:, :2] / extent, boxes[:, 2:] / extent
    form: Form = "corners" if _kinds(second - first) < _kinds(second) else "centres"
    centres = (first + second) / 2 if form == "corners" else first
    moves = np.count_nonzero(np.abs(np.diff(centres, axis=0)) * RESOLUTION > 0.5, axis=0)
    is_y_first = bool(moves[1] > moves[0])
    sides = np.array(size[::-1] if is_y_first else size, np.float64)
    middle = centres.mean(0) * extent
    for unit in (np.ones(2), sides):
        if _kinds(centres) >= FEWEST_CANDIDATES and np.allclose(middle / unit, 0.5, atol=0.15):
            return form, is_y_first, tuple(np.tile(unit, 2).tolist())
    raise _Unlike("its boxes are not decoded in the file, so their anchors are unknown")


def _decoded_in_file(network: Graph, size: tuple[int, int]) -> Detector:
    outputs = list(network.outputs)
    if len(outputs) > 2 or not all(is_real(each) and _is_table(each) for each in outputs):
        raise _Unlike(f"it gives {', '.join(str(list(each.shape)) for each in outputs)}")
    decoding = decoding_of(network, outputs)
    if len(outputs) == 1:
        boxes = scores = _one_table(decoding, outputs[0])
    else:
        boxes, scores = _two_tables(decoding, outputs)
    first = 4 if boxes is scores else 0
    probabilities = scores.of(decoding.values[scores.tensor])[:, first:]
    scoring = _squashing(decoding, probabilities)
    if boxes is scores and scoring == "logistic" and _has_objectness(decoding, scores):
        scoring = "objectness"
    classes = probabilities.shape[1] - (scoring != "logistic")
    if not classes:
        raise _Unlike("its softmax has only one class")
    found = Scores(classes, scoring, _step_of(network, scores.tensor))
    form = _box_form(boxes.of(decoding.values[boxes.tensor])[:, :4], size)
    return Detector(boxes, scores, first, scoring == "softmax", found, *form)


def _search(graph: Graph) -> Detector:
    size, network = _picture_size(graph), without_tail(graph)
    tails = [node for node in graph.nodes if node.op == DETECTION]
    if tails and len(tails[0].operands) == 3 and len(network.outputs) == 2:
        options = COMPOSITES[DETECTION].defaults | dict(tails[0].attrs)
        return _post_processed(network, replace(tails[0], attrs=options))
    return _decoded_in_file(network, size)


_FOUND: weakref.WeakKeyDictionary[Graph, Detector | str] = weakref.WeakKeyDictionary()


def _detector_or_reason(graph: Graph) -> Detector | str:
    if graph not in _FOUND:
        try:
            _FOUND[graph] = _search(graph)
        except (_Unlike, CircletError) as reason:
            _FOUND[graph] = str(reason)
    return _FOUND[graph]


def find_detector(graph: Graph) -> Detector | None:
    """`graph` is a whole model's, with any tail."""
    found = _detector_or_reason(graph)
    return found if isinstance(found, Detector) else None


def why_no_detector(graph: Graph) -> str | None:
    found = _detector_or_reason(graph)
    return found if isinstance(found, str) else None


def require_detector(graph: Graph, label: str = "the model") -> Detector:
    found = _detector_or_reason(graph)
    if isinstance(found, str):
        raise UnsupportedError(f"{label} cannot learn from boxes: {found}. {LOOKED_FOR}")
    return found


def decoding_nodes(graph: Graph) -> list[Node]:
    """All that follows a detector's last layers. Other models have none."""
    return after_last_layers(graph, graph.outputs)[0] if find_detector(graph) else []


def candidate_scores(graph: Graph) -> Scores | None:
    """If the graph ends in a detector's candidates."""
    node = graph.producers.get(graph.outputs[0]) if graph.outputs else None
    return node.attrs["scores"] if node and node.op == CANDIDATES else None


def object_classes(model: Model) -> int | None:
    """Of a detector, or of its candidates."""
    found = candidate_scores(model.graph) or find_detector(model.graph)
    return found.classes if found else None
