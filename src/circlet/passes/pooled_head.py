"""Making a classifier of a model that gives features: pooling, a dense layer and a softmax."""

from dataclasses import replace

import numpy as np

from circlet.errors import UnsupportedError
from circlet.ir import FLOAT32, INT32, Graph, Model, Quantization, Tensor
from circlet.ir.model import check_is_model
from circlet.ir.requantizing import bias_scale
from circlet.ops.class_axis import class_axes
from circlet.ops.expand import expand
from circlet.ops.int8.fixed_point import INT8, Grid
from circlet.ops.int8.operators import PRESCRIBED
from circlet.ops.layers import with_graph
from circlet.ops.tracing import Tracer
from circlet.passes.head import check_classes, check_size

FIRST_LOGITS = Grid(1 / 16, 0)
FIRST_WEIGHT_SCALE = 1e-3
"""Both hold only until training fits others."""


def add_head(model: Model, classes: int) -> Model:
    """A model that gives `classes` probabilities from the mean of its first output's features.

    The new layer starts from zero. Any other outputs are dropped.
    """
    check_is_model(model)
    check_classes(classes)
    expand(model.graph)  # so that a model that cannot train says so first
    features = model.outputs[0]
    if features.rank < 2 or not (features.dtype == FLOAT32 or features.dtype == INT8):
        raise UnsupportedError(
            f"a head needs float32 or int8 features for each sample, not {features}"
        )
    is_onnx = model.source is not None and model.source.format == "onnx"
    usual = 1 if is_onnx and features.rank > 3 else -1
    axis = class_axes(model.graph).get(features, usual) % features.rank or features.rank - 1
    if axis in features.unknown_axes:
        raise UnsupportedError(f"the number of features in {features} is not fixed")
    check_size(classes, features.shape[axis])
    pooled = [each for each in range(1, features.rank) if each != axis]
    mask = _mask_of(model, features) if pooled == [1] else None
    if is_onnx and not model.restructured:
        from circlet.formats.onnx.pooled_head import with_pooled_head

        return with_pooled_head(model, int(classes), axis, pooled, mask.name if mask else None)
    graph = _with_head(model.graph, int(classes), pooled, mask)
    return replace(with_graph(model, graph), class_names=None)


def _mask_of(model: Model, features: Tensor) -> Tensor | None:
    """The input that tells a text model's tokens from the padding."""
    named = [tensor for tensor in model.inputs if "attention_mask" in tensor.name.lower()]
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
    t, features = Tracer(), graph.outputs[0]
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
        grids = {logits: FIRST_LOGITS, scores: PRESCRIBED["SOFTMAX"], pooled: Grid.of(features)}
        as_int8 = {x: replace(x, dtype=INT8, quantization=g.quantization) for x, g in grids.items()}
        changes = as_int8 | changes
        changes[weights] = _stored_as(weights, INT8, scale)
        changes[bias] = _stored_as(bias, INT32, bias_scale(features, changes[weights]))
    return Graph(graph.inputs, (scores,), tuple(t.nodes)).with_tensors(changes).pruned()


def _stored_as(zeros: Tensor, dtype: np.dtype[np.generic], scale: Quantization) -> Tensor:
    return replace(zeros, dtype=dtype, data=np.zeros(zeros.shape, dtype), quantization=scale)
