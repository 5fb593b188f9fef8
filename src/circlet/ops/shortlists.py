"""Keeping the best few candidates: top-k, and the suppression of overlapping boxes.

Shapes never depend on the data, so a list has its greatest length, and is filled up at its end.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from circlet.ir import FLOAT32, INT32, WORD_BYTES, Array, Node, Shape, Tensor, is_integer
from circlet.kernels import KernelCall
from circlet.ops.boxes import corners_of, decoded, overlaps
from circlet.ops.builder import Builder
from circlet.ops.registry import Context, Epilogue, Primitive, composite, primitive, require
from circlet.support.errors import UnsupportedError

DETECTION = "CUSTOM:TFLite_Detection_PostProcess"
ONNX_SUPPRESSION = "ONNX_NON_MAX_SUPPRESSION"

MOST_BOXES = 1 << 24
"""Float32 counts exactly up to here."""


@primitive("top_k")
class TopK(Primitive):
    """The places of the `kept` largest along the last axis, the largest and the earliest first."""

    def shape(self, node: Node) -> Shape:
        return (*node.operands[0].shape[:-1], node.attrs["kept"])

    def dtype(self, node: Node) -> np.dtype[Any]:
        (x,) = node.operands
        require(x.dtype == FLOAT32 or is_integer(x), f"it cannot rank values of {x.dtype}")
        return INT32

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        order = np.argsort(-arrays[0].astype(np.float64), axis=-1, kind="stable")
        return order[..., : node.attrs["kept"]].astype(INT32)

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> None:
        return None

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return math.prod(node.output.shape[:-1]) % samples == 0

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        (x,), kept = node.operands, node.attrs["kept"]
        params = {"count": x.shape[-1], "kept": kept, "reads_integers": int(is_integer(x))}
        operands, rows = epilogue.plain_operands(node, "x"), x.size // x.shape[-1]
        return [KernelCall("top_k", "circlet_top_k", params, operands, rows, x.size)]


@primitive("suppress")
class Suppress(Primitive):
    """From boxes[..., n, 4], scores[..., list, n] and the limits, the best that overlap little.

    It gives [..., list, kept, 2]: each box's place and score, and then -1 and 0. The limits are the
    most overlap, the least score, and a sigma by which overlap lowers the scores that stay.
    """

    def shape(self, node: Node) -> Shape:
        return (*node.operands[1].shape[:-1], node.attrs["kept"], 2)

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        boxes, scores, limits = arrays
        corners = boxes.reshape(*boxes.shape[:-1], 2, 2)
        boxes = np.sort(corners, -2).reshape(boxes.shape)  # they may come in any order
        result = np.zeros(node.output.shape, scores.dtype)
        result[..., 0] = -1
        for index in np.ndindex(scores.shape[:-1]):
            self._fill(node, result[index], boxes[index[:-1]], scores[index], limits)
        return result

    def _fill(self, node: Node, rows: Array, boxes: Array, scores: Array, limits: Array) -> None:
        most_overlap, least_score, sigma = limits
        passes = np.greater_equal if node.attrs["keeps_least_score"] else np.greater
        is_too_much = np.greater_equal if node.attrs["drops_most_overlap"] else np.greater
        is_left = passes(scores, least_score)
        for row in rows:
            if not is_left.any():
                return
            best = np.flatnonzero(is_left)[scores[is_left].argmax()]
            row[:], is_left[best] = (best, scores[best]), False
            (shares,) = overlaps(boxes[best : best + 1], boxes)
            is_left &= ~is_too_much(shares, most_overlap)
            if sigma > 0:
                scores = scores * np.exp(-0.5 / sigma * shares**2)
                is_left &= scores > least_score

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> None:
        raise UnsupportedError("the scores of a soft suppression have no gradient")

    def vmap(
        self, g: Builder, node: Node, inputs: Sequence[Tensor], stacked: Sequence[bool]
    ) -> Tensor | None:
        if stacked[2]:
            return None
        count = inputs[stacked.index(True)].shape[0]
        boxes, scores = (g.broadcast(inputs[i], (count, *node.operands[i].shape)) for i in (0, 1))
        return g.emit(node.op, boxes, scores, inputs[2], **node.attrs)

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        scores = node.operands[1]
        lists, count = scores.shape[-2:]
        params = {"lists": lists, "count": count} | {k: int(v) for k, v in node.attrs.items()}
        operands = epilogue.plain_operands(node, "boxes", "scores", "limits")
        work, scratch = scores.size * node.attrs["kept"], 2 * count * WORD_BYTES
        units = scores.size // count
        return [KernelCall("suppress", "circlet_suppress", params, operands, units, work, scratch)]


def _largest(g: Builder, x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The values and their places."""
    places = g.emit("top_k", x, kept=count)
    return g.take(x, places, -1, batch_dims=x.rank - 1), places


@composite("TOPK_V2", shortlists=True, works_along=(-1,), scaling="same")
def top_k(g: Builder, x: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Of equal values, the earlier comes first."""
    require(x.rank and k.size == 1, "it takes at least one axis, and one number for k")
    (count,) = g.integers(k, "k")
    require(0 < count <= x.shape[-1] and x.size, f"it cannot take {count} of {x.shape}")
    return _largest(g, x, count)


def _suppressed(
    g: Builder,
    boxes: Tensor,
    scores: Tensor,
    kept: int,
    limits: Sequence[Tensor],
    keeps_least_score: bool = False,
    drops_most_overlap: bool = False,
) -> tuple[Tensor, Tensor]:
    """The places, as floats, and the scores."""
    fits = boxes.shape == (*scores.shape[:-2], scores.shape[-1], 4) and scores.size
    require(fits and scores.shape[-1] <= MOST_BOXES, f"boxes {boxes.shape} do not fit the scores")
    require(kept > 0, "it must keep at least one box")
    require(all(each.size == 1 for each in limits), "its thresholds must be single numbers")
    joined = g.concatenate([g.reshape(each, (1,)) for each in limits], 0)
    rules = {"keeps_least_score": keeps_least_score, "drops_most_overlap": drops_most_overlap}
    pairs = g.emit("suppress", boxes, scores, joined, kept=kept, **rules)
    places = g.cast(g.cast(_column(g, pairs, 0), INT32), FLOAT32)  # gradients stop at integers
    sigma = g.value(limits[2])
    if sigma is None or sigma.item() > 0:
        return places, _column(g, pairs, 1)
    looked_up = g.take(scores, _usable(g, places), -1, batch_dims=scores.rank - 1)
    return places, g.keep(looked_up, _is_found(g, places))


def _column(g: Builder, x: Tensor, index: int) -> Tensor:
    return g.reshape(g.slice(x, -1, index, index + 1), x.shape[:-1])


def _is_found(g: Builder, places: Tensor) -> Tensor:
    return g.clamp(g.affine(places, 1, 1), 0, 1)


def _usable(g: Builder, places: Tensor) -> Tensor:
    return g.cast(g.clamp(places, 0), INT32)


def _count_of(g: Builder, tensor: Tensor) -> int:
    require(tensor.size == 1, "its number of boxes must be a single number")
    return g.integers(tensor, "number of boxes")[0]


@composite("NON_MAX_SUPPRESSION_V5", shortlists=True)
def soft_suppression(
    g: Builder,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor,
    most_overlap: Tensor,
    least_score: Tensor,
    sigma: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """As V4, with the scores. Those have no gradient if sigma is above 0."""
    kept, limits = _count_of(g, most), (most_overlap, least_score, sigma)
    lists = g.reshape(scores, (1, scores.size))
    places, best = _suppressed(g, boxes, lists, kept, limits, drops_most_overlap=True)
    count = g.cast(g.reshape(g.sum(_is_found(g, places), [1]), ()), INT32)
    return g.reshape(_usable(g, places), (kept,)), g.reshape(best, (kept,)), count


@composite("NON_MAX_SUPPRESSION_V4", shortlists=True)
def suppression(
    g: Builder,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor,
    most_overlap: Tensor,
    least_score: Tensor,
) -> tuple[Tensor, Tensor]:
    """Zeros follow the boxes that it found, as in LiteRT. The last output counts those."""
    limits = (most_overlap, least_score, g.scalar(0))
    places, _, count = soft_suppression(g, boxes, scores, most, *limits)
    return places, count


@composite(ONNX_SUPPRESSION, shortlists=True, fills_up=True)
def suppression_by_class(
    g: Builder,
    boxes: Tensor,
    scores: Tensor,
    most_overlap: Tensor,
    least_score: Tensor | None = None,
    *,
    kept: int = 1,
    is_centred: bool = False,
) -> Tensor:
    """ONNX's, which no Circle file can hold. Rows of -1 follow those of (image, class, box)."""
    require(boxes.rank == scores.rank == 3, f"boxes {boxes.shape} do not fit the scores")
    if is_centred:
        boxes = corners_of(g, g.slice(boxes, -1, 0, 2), g.slice(boxes, -1, 2, None))
    limits = (most_overlap, least_score or g.scalar(-math.inf), g.scalar(0))
    places, _ = _suppressed(g, boxes, scores, kept, limits, keeps_least_score=not least_score)
    images, classes = (g.constant(each) for each in np.indices((*scores.shape[:2], 1))[:2])
    columns = (g.broadcast(each, places.shape) for each in (images, classes, places))
    rows = g.concatenate([g.reshape(each, (places.size, 1)) for each in columns], 1)
    is_found, order = _largest(g, g.reshape(_is_found(g, places), (places.size,)), places.size)
    raised = g.mul(g.affine(g.take(rows, order, 0), 1, 1), g.reshape(is_found, (places.size, 1)))
    return g.cast(g.affine(raised, 1, -1), INT32)


_Detections = tuple[Tensor, Tensor, Tensor]
"""[detection, class of it]: the boxes' places or -1, the classes and the scores."""


def _by_best_class(
    g: Builder, boxes: Tensor, scores: Tensor, limits: Sequence[Tensor], kept: int, classes: int
) -> _Detections:
    best = g.emit("REDUCE_MAX", scores, g.constant([1], INT32))
    lists = g.reshape(best, (1, best.size))
    places, _ = _suppressed(g, boxes, lists, kept, limits, keeps_least_score=True)
    rows = g.take(scores, _usable(g, g.reshape(places, (kept,))), 0)
    values, labels = _largest(g, rows, min(classes, scores.shape[1]))
    return g.broadcast(g.reshape(places, (kept, 1)), values.shape), labels, values


def _class_by_class(
    g: Builder, boxes: Tensor, scores: Tensor, limits: Sequence[Tensor], kept: int, each: int
) -> _Detections:
    each, classes = min(each, kept), scores.shape[1]
    lists = g.transpose(scores, (1, 0))
    found = _suppressed(g, boxes, lists, each, limits, keeps_least_score=True)
    places, values = (g.reshape(part, (part.size,)) for part in found)
    is_missing = g.emit("LESS", places, g.scalar(0))
    merits = g.emit("SELECT_V2", is_missing, g.scalar(-math.inf), values)
    order = g.emit("top_k", merits, kept=min(kept, merits.size))
    order = g.reshape(order, (order.size, 1))
    labels = g.constant(np.arange(classes).repeat(each), INT32)
    return g.take(places, order, 0), g.take(labels, order, 0), g.take(values, order, 0)


@composite(DETECTION, shortlists=True)
def detection(
    g: Builder,
    offsets: Tensor,
    scores: Tensor,
    anchors: Tensor,
    *,
    max_detections: int = 0,
    max_classes_per_detection: int = 0,
    detections_per_class: int = 100,
    use_regular_nms: bool = False,
    nms_score_threshold: float = 0.0,
    nms_iou_threshold: float = 0.0,
    num_classes: int = 0,
    y_scale: float = 0.0,
    x_scale: float = 0.0,
    h_scale: float = 0.0,
    w_scale: float = 0.0,
) -> tuple[Tensor, ...]:
    """Boxes, classes and scores, which zeros fill up, and the number of detections."""
    counts = (max_detections, max_classes_per_detection, detections_per_class, num_classes)
    reals = (nms_iou_threshold, nms_score_threshold, y_scale, x_scale, h_scale, w_scale)
    require(all(isinstance(n, int) and n > 0 for n in counts), "its counts must be positive")
    require(all(isinstance(n, int | float) for n in reals), "its options must be numbers")
    fits = offsets.rank == scores.rank == 3 and offsets.shape[:2] == scores.shape[:2]
    fits = fits and offsets.shape[0] == 1 and anchors.shape == (offsets.shape[1], 4)
    fits = fits and offsets.shape[2] >= 4 and scores.shape[2] - num_classes in (0, 1)
    require(fits, f"boxes {offsets.shape}, scores {scores.shape} and anchors do not fit")
    boxes = decoded(g, g.reshape(offsets, offsets.shape[1:]), anchors, reals[2:])
    scores = g.slice(g.reshape(scores, scores.shape[1:]), -1, -num_classes, None)  # no background
    limits = [g.scalar(each) for each in (nms_iou_threshold, nms_score_threshold, 0)]
    if use_regular_nms:
        found = _class_by_class(g, boxes, scores, limits, max_detections, detections_per_class)
    else:
        found = _by_best_class(g, boxes, scores, limits, max_detections, max_classes_per_detection)
    places, labels, values = found

    is_found, total = _is_found(g, places), max_detections * max_classes_per_detection
    slots = 1 if use_regular_nms else max_classes_per_detection

    def listed(part: Tensor, *tail: int) -> Tensor:
        part = g.reshape(part, (*places.shape, math.prod(tail)))
        part = g.keep(part, g.reshape(is_found, (*places.shape, 1)))
        missing = ((0, total // slots - places.shape[0]), (0, slots - places.shape[1]), (0, 0))
        return g.reshape(g.pad(part, missing), (1, total, *tail))

    count = g.reshape(g.sum(g.slice(is_found, -1, 0, 1), [0]), (1,))
    corners = g.take(boxes, _usable(g, places), 0)
    return listed(corners, 4), listed(g.cast(labels, FLOAT32)), listed(values), count
