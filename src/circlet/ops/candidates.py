"""A detector's candidates in one form, and matching them to a picture's true boxes."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from circlet.ir import WORD_BYTES, Array, Node, Shape, Tensor
from circlet.kernels import KernelCall
from circlet.ops.boxes import corners_of, decoded, overlaps
from circlet.ops.builder import Builder
from circlet.ops.registry import Context, Epilogue, Primitive, composite, primitive

CANDIDATES = "CANDIDATES"
Form = Literal["corners", "centres", "offsets"]

PER_BOX, NEGATIVES_PER_POSITIVE = 6, 3
NEGATIVE, UNUSED = -1, -2
MOSTLY = 0.5
FLOPS_PER_PAIR = 16


def _by_row(g: Builder, table: Tensor, is_transposed: bool) -> Tensor:
    if is_transposed:
        return g.transpose(table, (0, 2, 1))
    return g.reshape(table, (table.shape[0], table.shape[1], table.shape[-1]))


@composite(CANDIDATES)
def candidates(
    g: Builder,
    boxes: Tensor,
    logits: Tensor,
    anchors: Tensor | None = None,
    *,
    are_transposed: tuple[bool, bool] = (False, False),
    form: Form = "corners",
    is_y_first: bool = False,
    divisors: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0),
    first_logit: int = 0,
) -> Tensor:
    """What a detector trains by: each candidate's left, top, right and bottom as
    fractions of the picture, and then its logits. No file holds it."""
    boxes = g.slice(_by_row(g, boxes, are_transposed[0]), -1, 0, 4)
    boxes = decoded(g, boxes, anchors, divisors) if anchors else g.div(boxes, g.constant(divisors))
    if form == "centres":
        boxes = corners_of(g, g.slice(boxes, -1, 0, 2), g.slice(boxes, -1, 2, 4))
    if is_y_first:
        boxes = g.concatenate([g.slice(boxes, -1, side, side + 1) for side in (1, 0, 3, 2)], -1)
    logits = g.slice(_by_row(g, logits, are_transposed[1]), -1, first_logit, None)
    return g.concatenate([boxes, logits], -1)


def _owners(boxes: Array, scores: Array, truths: Array) -> Array:
    """For each candidate the row of its true box, or NEGATIVE, or UNUSED inside a crowd."""
    is_crowd, is_listed = truths[:, 5] > 0, truths[:, 0] >= 0
    fits = overlaps(boxes, truths[:, 1:5], is_crowd)
    owners = np.where((fits[:, is_crowd & is_listed] > MOSTLY).any(1), UNUSED, NEGATIVE)
    for row in np.flatnonzero(is_listed & ~is_crowd):
        label, truth = min(int(truths[row, 0]), scores.shape[1] - 1), truths[row, 1:5]
        distances = np.square(boxes[:, :2] + boxes[:, 2:] - truth[:2] - truth[2:]).sum(1)
        merits = np.where(fits[:, row] > 0, fits[:, row] ** 8 * scores[:, label], -distances)
        for place in np.argsort(-merits, kind="stable")[:PER_BOX]:
            if owners[place] < 0 or fits[place, row] > fits[place, owners[place]]:
                owners[place] = row
    return owners


@primitive("match")
class Match(Primitive):
    """From boxes[..., n, 4], scores[..., n, class] and truths[..., row, 6], the candidates that
    learn: pairs of a candidate's place and the row of its true box, NEGATIVE or UNUSED.

    Each true box takes the few with the highest IoU^4 * sqrt(score), or else the nearest, and one
    that is wanted twice goes to the box that it fits better. The negatives are the others that
    score highest. A picture without objects has as many of those as one with a single object.
    """

    def shape(self, node: Node) -> Shape:
        boxes, _, truths = node.operands
        most = truths.shape[-2] * PER_BOX * (1 + NEGATIVES_PER_POSITIVE)
        return (*boxes.shape[:-2], min(most, boxes.shape[-2]), 2)

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        result = np.zeros(node.output.shape, arrays[0].dtype)
        result[..., 1] = UNUSED
        for index in np.ndindex(result.shape[:-2]):
            boxes, scores, truths = (array[index] for array in arrays)
            owners = _owners(boxes, scores, truths)
            positives, others = np.flatnonzero(owners >= 0), np.flatnonzero(owners == NEGATIVE)
            hardest = others[np.argsort(-scores[others].sum(1), kind="stable")]
            count = NEGATIVES_PER_POSITIVE * max(len(positives), PER_BOX)
            places = np.concatenate([positives, hardest[:count]])
            result[index][: len(places)] = np.stack([places, owners[places]], 1)
        return result

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> None:
        return None

    def vmap(
        self, g: Builder, node: Node, inputs: Sequence[Tensor], stacked: Sequence[bool]
    ) -> Tensor | None:
        return g.emit(node.op, *inputs) if all(stacked) else None

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return all(varies) and node.output.shape[0] % samples == 0

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        _, scores, truths = node.operands
        (count, classes), rows, kept = scores.shape[-2:], truths.shape[-2], node.output.shape[-2]
        params = {"count": count, "classes": classes, "rows": rows, "kept": kept}
        params |= {"per_box": PER_BOX, "negatives": NEGATIVES_PER_POSITIVE}
        operands = epilogue.plain_operands(node, "boxes", "scores", "truths")
        units, scratch = scores.size // (count * classes), (2 * count + kept) * WORD_BYTES
        work = scores.size + units * count * rows * FLOPS_PER_PAIR
        return [KernelCall("match", "circlet_match", params, operands, units, work, scratch)]
