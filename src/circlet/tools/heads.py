"""Giving a model a last layer for another set of classes, in the place of its own or after it."""

from dataclasses import replace
from numbers import Integral

import numpy as np

from circlet.analysis.class_axis import class_axes
from circlet.analysis.layers import Layer, find_layers, stored_weight, with_graph
from circlet.ir import (
    FLOAT32,
    INT32,
    Array,
    Graph,
    Model,
    Node,
    Quantization,
    Shape,
    Tensor,
    constant,
)
from circlet.ir.model import check_is_model
from circlet.ir.storage import along_axis, real_values, stored_values, with_values
from circlet.ops.activation import CLAMPS
from circlet.ops.tracing import Tracer
from circlet.quant.expansion import expand
from circlet.quant.fixed_point import INT8, Grid
from circlet.quant.integer.operators import PRESCRIBED
from circlet.quant.rounding import bias_scale
from circlet.support.errors import SettingsError, UnsupportedError, setting

# New classes start with zero weights. Behind a ReLU, only a bias above zero lets them learn.
BIAS_BEFORE_RELU = 0.1
MAX_HEAD_WEIGHTS = 2**29

# What may follow the head: operators that treat each class alone, and softmax.
PER_CLASS = {
    *CLAMPS,
    *("SOFTMAX", "LOG_SOFTMAX", "LOGISTIC", "TANH", "ADD", "SUB", "MUL", "DIV"),
    *("MEAN", "SUM", "AVERAGE_POOL_2D", "MAX_POOL_2D", "RESHAPE", "SQUEEZE", "EXPAND_DIMS"),
    *("QUANTIZE", "DEQUANTIZE"),
}

FIRST_LOGITS = Grid(1 / 16, 0)
FIRST_WEIGHT_SCALE = 1e-3
"""Both hold only until training fits others."""


def replace_head(model: Model, classes: int, keep: bool = False) -> Model:
    """A model whose last dense or 1x1 convolution layer gives `classes` scores.

    The layer starts from zero. With `keep` it grows instead, and the old classes keep their logits.
    """
    check_is_model(model)
    check_classes(classes)
    old = model.class_names if keep else None
    names = (*old, *map(str, range(len(old), classes))) if old else None
    return replace(_with_resized_head(model, classes, keep), class_names=names)


def _with_resized_head(model: Model, classes: int, keep: bool) -> Model:
    graph = model.graph
    expand(graph)  # so that a model that cannot train says so first
    if model.source and model.source.format == "onnx" and not model.restructured:
        from circlet.formats.onnx import Head

        onnx_head = Head(model)
        check_size(classes, onnx_head.features, onnx_head.classes if keep else 0)
        return onnx_head.resized(int(classes), keep, BIAS_BEFORE_RELU)
    head, tail = _find_head(model)
    old_classes = head.node.output.shape[-1]
    check_size(classes, head.node.operands[1].size // old_classes, old_classes if keep else 0)

    changes: dict[Tensor, Tensor] = {}
    for node in (head.node, *tail):
        changes[node.output] = replace(node.output, shape=_resized(node.output.shape, classes))
    weights = {t: _weight_behind(graph, t) for t in _class_constants(graph, head, tail)}
    starts = _starting_values(list(weights.values()), head, tail)
    for operand, weight in weights.items():
        axis = 0 if operand is head.node.inputs[1] else -1
        values = np.full(_resized(weight.shape, classes, axis), starts[weight], np.float32)
        if keep:
            values[tuple(slice(size) for size in weight.shape)] = real_values(weight)
        changes[weight] = _resized_weight(weight, values, axis, keep)
        if operand is not weight:
            changes[operand] = replace(operand, shape=values.shape)

    rewritten = graph.with_tensors(changes)
    reshapes = {changes[node.output] for node in tail if node.op == "RESHAPE"}
    nodes = [_with_new_target(n) if reshapes & set(n.outputs) else n for n in rewritten.nodes]
    return with_graph(model, replace(rewritten, nodes=tuple(nodes)))


def check_classes(classes: int) -> None:
    if not isinstance(classes, Integral) or isinstance(classes, bool) or classes < 1:
        raise SettingsError(f"classes must be a whole number of at least 1, not {classes!r}")


def check_size(classes: int, features: int, kept_classes: int = 0) -> None:
    if features * int(classes) > MAX_HEAD_WEIGHTS:
        raise SettingsError(f"a head for {classes} classes would not fit in a model file")
    if classes < kept_classes:
        raise SettingsError(f"cannot keep all {kept_classes} old classes in a head of {classes}")


def _find_head(model: Model) -> tuple[Layer, list[Node]]:
    """The last layer, and the nodes from it to the output."""
    graph = model.graph
    if len(graph.outputs) != 1:
        raise UnsupportedError(
            f"{model.label} has {len(graph.outputs)} outputs; a head can be replaced only in a "
            "model with one"
        )
    layers = {node: layer for layer in find_layers(graph) for node, _ in layer.uses}
    varying = graph.downstream_of(graph.inputs)
    tail: list[Node] = []
    node = graph.producers.get(graph.outputs[0])
    while node and node.op in PER_CLASS:
        data = [tensor for tensor in node.operands if tensor in varying]
        keeps_classes = len(data) == 1 and data[0].shape[-1:] == node.output.shape[-1:]
        if not keeps_classes or graph.sole_consumer(data[0]) is not node:
            break
        tail.append(node)
        node = graph.producers.get(data[0])
    if node not in layers or not _mixes_channels_only(node):
        raise UnsupportedError(
            f"{model.label} does not end in a dense or 1x1 convolution layer that gives one score "
            f"per class; going back from its output, the first other operator is "
            f"{node.describe() if node else 'the input'}; to give it a head, use "
            f"{setting('add_head', ..., python='circlet.add_head')}"
        )
    return replace(layers[node], node=node), tail[::-1]


def _mixes_channels_only(node: Node) -> bool:
    x, weights = node.operands[0], node.operands[:2][-1]
    is_pointwise = node.op == "CONV_2D" and weights.shape[1:] == (1, 1, x.shape[-1])
    return node.op == "FULLY_CONNECTED" or is_pointwise


def _class_constants(graph: Graph, head: Layer, tail: list[Node]) -> list[Tensor]:
    """The operands that hold something for each class."""
    varying = graph.downstream_of(graph.inputs)
    arithmetic = [node for node in tail if node.op in ("ADD", "SUB", "MUL", "DIV")]
    others = [t for node in arithmetic for t in node.operands if t not in varying and t.size > 1]
    return [tensor for tensor in head.node.operands[1:] if tensor.size] + others


def _weight_behind(graph: Graph, operand: Tensor) -> Tensor:
    weight = stored_weight(graph, operand)
    is_direct = weight is operand or (weight and graph.producers[operand].op == "DEQUANTIZE")
    if weight is None or not is_direct or weight.shape != operand.shape:
        raise UnsupportedError(f"the head's weight {operand.name!r} is computed, not stored")
    if len(graph.consumers[weight]) > 1 or len(graph.consumers[operand]) > 1:
        raise UnsupportedError(f"the head shares its weight {weight.name!r} with another layer")
    return weight


def _resized(shape: Shape, classes: int, axis: int = -1) -> Shape:
    return tuple(int(classes) if i == axis % len(shape) else n for i, n in enumerate(shape))


def _starting_values(weights: list[Tensor], head: Layer, tail: list[Node]) -> dict[Tensor, float]:
    """The value that fills each of the head's constants, the matrix being the first."""
    if strangers := [weight.name for weight in weights if weight not in head.roles]:
        raise UnsupportedError(f"the constant {strangers[0]!r} after the head is not a weight")
    functions = [n.attrs.get("fused_activation_function", n.op) for n in (head.node, *tail)]
    has_relu = any(function in CLAMPS for function in functions)
    if has_relu and "bias" not in head.roles.values():
        raise UnsupportedError("the head has a ReLU and no bias, so new classes could not learn")
    by_role = {"weight": 1.0, "bias": BIAS_BEFORE_RELU if has_relu else 0.0}
    return {weight: by_role[head.roles[weight]] for weight in weights} | {weights[0]: 0.0}


def _resized_weight(weight: Tensor, values: Array, axis: int, keep: bool) -> Tensor:
    """The weight in its own storage type. Kept classes stay on their grid."""
    old = weight.quantization
    if old and old.scale.size > 1 and old.axis == axis % weight.rank:
        count = values.shape[axis]
        old = Quantization(np.resize(old.scale, count), np.resize(old.zero_point, count), old.axis)
    codes = np.zeros(values.shape, weight.dtype)
    if old:
        codes += along_axis(old.zero_point, old.axis, codes.ndim).astype(codes.dtype)
    if keep:
        codes[tuple(slice(size) for size in weight.shape)] = stored_values(weight)
    resized = replace(weight, shape=values.shape, data=codes, master=None, quantization=old)
    return with_values(replace(resized, is_offline=False), values)


def _with_new_target(node: Node) -> Node:
    out = node.output
    target = tuple(-1 if axis == 0 and out.rank > 1 else n for axis, n in enumerate(out.shape))
    shape = constant(target, INT32, f"{out.name}/shape")
    return replace(node, inputs=(node.inputs[0], shape), attrs={"new_shape": target})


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
        from circlet.formats.onnx.head import with_pooled_head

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
