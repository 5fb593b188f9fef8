"""Giving a model that ends in features a pooled classifier after them."""

from dataclasses import replace

import numpy as np

from circlet.analysis.head import first_result, why_no_added_head
from circlet.analysis.language import text_inputs
from circlet.analysis.layers import with_graph
from circlet.analysis.logits import class_axes
from circlet.analysis.state import state_outputs
from circlet.analysis.tail import without_tail
from circlet.ir import FLOAT32, INT8, INT32, INT64, Graph, Model, Quantization, Tensor, is_wide
from circlet.ir.model import check_is_model
from circlet.ops.tracing import Tracer
from circlet.passes.expansion import expand
from circlet.quant.fixed_point import Grid
from circlet.quant.rounding import bias_scale
from circlet.support.arguments import whole_number
from circlet.support.errors import UnsupportedError
from circlet.tools.heads import check_size, is_onnx, with_head_card

FIRST_LOGITS = Grid(1 / 16, 0)
FIRST_WIDE_LOGITS = Grid.wide(8)
FIRST_WEIGHT_SCALE = 1e-3
"""These hold only until training fits others."""


def add_head(model: Model, classes: int) -> Model:
    """A model that gives `classes` probabilities from the mean of its first output's features.

    The new layer starts from zero. Any other outputs are dropped, unless they hand on state.
    """
    check_is_model(model)
    whole_number("classes", classes, 1)
    expand(without_tail(model.graph))  # so that a model that cannot train says so first
    if reason := why_no_added_head(model):
        raise UnsupportedError(f"{model.label} cannot get a further head: {reason}")
    expand(model.graph)
    features = first_result(model.graph)
    if features.rank < 2 or not (features.dtype in (FLOAT32, INT8) or is_wide(features)):
        raise UnsupportedError(
            f"a head needs float32, int8 or int16 features for each sample, not {features}"
        )
    usual = 1 if is_onnx(model) and features.rank > 3 else -1
    axis = class_axes(model.graph).get(features, usual) % features.rank or features.rank - 1
    if axis in features.unknown_axes:
        raise UnsupportedError(f"the number of features in {features} is not fixed")
    check_size(classes, features.shape[axis])
    pooled = [each for each in range(1, features.rank) if each != axis]
    mask = _mask_of(model, features) if pooled == [1] else None
    if is_onnx(model) and not model.restructured:
        from circlet.formats.onnx.head import with_pooled_head

        headed = with_pooled_head(model, int(classes), axis, pooled, mask.name if mask else None)
    else:
        headed = with_graph(model, _with_head(model.graph, int(classes), pooled, mask))
    return with_head_card(headed, model, None, "added")


def _mask_of(model: Model, features: Tensor) -> Tensor | None:
    """The input that tells a text model's tokens from the padding."""
    named = [tensor for tensor in model.inputs if "attention_mask" in tensor.name.lower()]
    if (inputs := text_inputs(model.graph)) and inputs.mask is not None:
        named = [model.inputs[inputs.mask]]
    return next((tensor for tensor in named if tensor.shape == features.shape[:2]), None)


def _pooled(t: Tracer, features: Tensor, axes: list[int], mask: Tensor | None) -> Tensor:
    def mean(x: Tensor) -> Tensor:
        return t.op("MEAN", x, t.constant(axes, INT32), keep_dims=False)

    if mask is None:
        return mean(features) if axes else features
    if features.quantization:
        raise UnsupportedError("quantized features cannot be pooled under a mask")
    kept = mask if mask.dtype == FLOAT32 else t.op("CAST", mask)
    kept = t.op("EXPAND_DIMS", kept, t.constant(2, INT32))
    return t.op("DIV", mean(t.op("MUL", features, kept)), mean(kept))


def _with_head(graph: Graph, classes: int, axes: list[int], mask: Tensor | None) -> Graph:
    t, features = Tracer(), first_result(graph)
    real = Tensor(features.name, features.shape)
    pooled = _pooled(t, features if mask else real, axes, mask)
    weights = t.constant(np.zeros((classes, pooled.shape[1])), FLOAT32, "head/weights")
    bias = t.constant(np.zeros(classes), FLOAT32, "head/bias")
    logits = t.op("FULLY_CONNECTED", pooled, weights, bias, name="head/logits")
    scores = t.op("SOFTMAX", logits, name="head/scores")
    t.nodes[:0] = graph.nodes
    t.graph(graph.inputs, [scores, *graph.outputs])  # names the new tensors apart from the old
    changes = {real: features}
    if features.quantization:
        scale = Quantization(np.array([FIRST_WEIGHT_SCALE], FLOAT32), np.zeros(1, np.int64))
        shares = Grid.prescribed("SOFTMAX")
        assert shares
        grids = {logits: FIRST_LOGITS, scores: shares, pooled: Grid.of(features)}
        if is_wide(features):
            grids |= {logits: FIRST_WIDE_LOGITS, scores: Grid.wide(1)}
        for x, grid in grids.items():
            changes.setdefault(x, replace(x, dtype=features.dtype, quantization=grid.quantization))
        bias_type = INT64 if is_wide(features) else INT32
        changes[weights] = _stored_as(weights, INT8, scale)
        changes[bias] = _stored_as(bias, bias_type, bias_scale(features, changes[weights]))
    outputs = (scores, *state_outputs(graph))
    return Graph(graph.inputs, outputs, tuple(t.nodes)).with_tensors(changes).pruned()


def _stored_as(zeros: Tensor, dtype: np.dtype[np.generic], scale: Quantization) -> Tensor:
    return replace(zeros, dtype=dtype, data=np.zeros(zeros.shape, dtype), quantization=scale)
