"""TopK and NonMaxSuppression."""

from collections.abc import Sequence

import numpy as np

from circlet.formats.onnx.emitter import Emitter, axis_in, translates
from circlet.ir import FLOAT32, INT64, Tensor
from circlet.ops.registry import require
from circlet.ops.shortlists import ONNX_SUPPRESSION


@translates("TopK")
def top_k(
    e: Emitter,
    x: Tensor,
    count: Tensor | None = None,
    *,
    axis: int = -1,
    k: int = 0,
    largest: int = 1,
    sorted: int = 1,
) -> Sequence[Tensor]:
    """Where the file leaves the order open, it is sorted too."""
    axis, k = axis_in(axis, x.rank), e.integers(count, "k")[0] if count else k
    rows = e.move_axis(x, axis, -1)
    values, places = e.op_all("TOPK_V2", rows if largest else e.op("NEG", rows), e.indices(k))
    values = values if largest else e.op("NEG", values)
    return e.move_axis(values, -1, axis), e.cast(e.move_axis(places, -1, axis), INT64)


@translates("NonMaxSuppression")
def non_max_suppression(
    e: Emitter,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    most_overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    require(scores.rank == 3, f"its scores have the shape {scores.shape}")
    kept = min(e.integers(most, "number of boxes")[0] if most else 0, scores.shape[2])
    if kept <= 0:
        return e.constant(np.zeros((0, 3)), INT64)
    limits = [most_overlap or e.constant(0, FLOAT32), *filter(None, [least_score])]
    attrs = {"kept": kept, "is_centred": bool(center_point_box)}
    return e.cast(e.op(ONNX_SUPPRESSION, boxes, scores, *limits, **attrs), INT64)
