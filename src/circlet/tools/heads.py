"""Giving a model a last layer for another set of classes, in the place of its own or after it."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

import numpy as np

from circlet.analysis.class_layers import cut_positions, find_class_layers
from circlet.analysis.detector import find_detector, why_no_detector
from circlet.analysis.head import first_result, through_tail, why_no_added_head
from circlet.analysis.language import text_inputs
from circlet.analysis.layers import with_graph
from circlet.analysis.logits import class_axes
from circlet.analysis.resizing import Resizing
from circlet.analysis.state import state_outputs
from circlet.analysis.tail import without_tail
from circlet.ir import (
    FLOAT32,
    INT8,
    INT32,
    INT64,
    Graph,
    Model,
    Node,
    Quantization,
    Tensor,
    constant,
    is_wide,
)
from circlet.ir.model import check_is_model
from circlet.ir.storage import along_axis, real_values, stored_values, with_values
from circlet.ops.registry import traits_of
from circlet.ops.shortlists import DETECTION
from circlet.ops.tracing import Tracer, make_node
from circlet.passes.expansion import expand
from circlet.quant.fixed_point import Grid
from circlet.quant.rounding import bias_scale
from circlet.support.arguments import whole_number
from circlet.support.errors import SettingsError, UnsupportedError
from circlet.tools.detector_heads import detector_resizing, with_room_for_classes

# New classes start with zero weights. Behind a ReLU, only a bias above zero lets them learn.
BIAS_BEFORE_RELU = 0.1
MAX_HEAD_WEIGHTS = 2**29

FIRST_LOGITS = Grid(1 / 16, 0)
FIRST_WIDE_LOGITS = Grid.wide(8)
FIRST_WEIGHT_SCALE = 1e-3
"""These hold only until training fits others."""


def replace_head(model: Model, classes: int, keep: bool = False) -> Model:
    """A model whose last dense or 1x1 convolution layer gives `classes` scores.

    The layer starts from zero. With `keep` it grows instead, and the old classes keep their logits.
    A detector gets that many classes of objects in all of its class layers, and keeps its boxes.
    """
    check_is_model(model)
    whole_number("classes", classes, 1)
    old = model.class_names if keep else None
    names = (*old, *map(str, range(len(old), classes))) if old else None
    resized = _with_resized_head(model, int(classes), keep)
    if detector := find_detector(model.graph):
        resized = with_room_for_classes(resized, detector, keep)
    return _with_card(resized, model, names, "replaced")


def _with_card(
    new: Model, old: Model, names: tuple[str, ...] | None, how: Literal["replaced", "added"]
) -> Model:
    source = new.source
    if source and old.source:
        how = "added" if old.source.new_head == "added" else how
        gives_labels = old.source.gives_labels and how == "replaced"
        source = replace(source, card=old.source.card, new_head=how, gives_labels=gives_labels)
    return replace(new, card=old.card.with_class_names(names), source=source)


def _with_resized_head(model: Model, classes: int, keep: bool) -> Model:
    expand(without_tail(model.graph))  # so that a model that cannot train says so first
    if _is_onnx(model) and not model.restructured:
        from circlet.formats.onnx.head import HeadEditor

        editor = HeadEditor(model)
        return editor.resized(_resizing(model, editor.graph, classes, keep, editor.labels))
    return with_graph(
        model, _resized_graph(model.graph, _resizing(model, model.graph, classes, keep))
    )


def _is_onnx(model: Model) -> bool:
    return model.source is not None and model.source.format == "onnx"


def check_size(classes: int, features: int, kept_classes: int = 0) -> None:
    if features * int(classes) > MAX_HEAD_WEIGHTS:
        raise SettingsError(f"a head for {classes} classes would not fit in a model file")
    if classes < kept_classes:
        raise SettingsError(f"cannot keep all {kept_classes} old classes in a head of {classes}")


def _check_not_in_blocks(weights: Iterable[Tensor]) -> None:
    if names := [weight.name for weight in weights if weight.blocks]:
        raise UnsupportedError(
            f"the head's weight {names[0]!r} is quantized in blocks, so it cannot get other "
            "classes; add a head after it instead"
        )


def _resizing(
    model: Model, graph: Graph, classes: int, keep: bool, labels: Iterable[Tensor] = ()
) -> Resizing:
    if find_detector(model.graph):
        found = find_class_layers(model, graph)
        _check_not_in_blocks(each.weight for each in found.constants)
        weights = sum(layer.operands[1].size for layer in found.layers)
        check_size(classes, weights // found.run_length, found.detector.classes if keep else 0)
        return detector_resizing(model, found, classes, keep)
    try:
        head = through_tail(model, graph, classes, labels)
    except UnsupportedError as error:
        results = without_tail(graph).outputs
        has_tables = len(results) > 1 or results[0].rank == 3
        if has_tables and [tensor.rank for tensor in graph.inputs] == [4]:
            reason = why_no_detector(model.graph)
            raise UnsupportedError(f"{error}. Nor can it learn as a detector: {reason}") from None
        raise
    _check_not_in_blocks(each.weight for each in head.constants)
    check_size(classes, head.features, head.classes if keep else 0)
    axes = head.axes | {form: axis for each in head.constants for form, axis in each.forms.items()}
    bias = BIAS_BEFORE_RELU if head.is_clamped else 0.0
    first_values = {"matrix": 0.0, "scale": 1.0, "bias": bias, "filler": 0.0}
    return Resizing(axes, head.constants, head.classes, classes, keep, first_values)


def _resized_graph(graph: Graph, resizing: Resizing) -> Graph:
    changes = {tensor: _resized(tensor, resizing) for tensor in resizing.axes}
    for role, weight, _ in resizing.constants:
        if weight not in changes:
            raise UnsupportedError(f"the head's weight {weight.name!r} has no axis of classes")
        changes[weight] = _resized_weight(weight, changes[weight], resizing, role)
    nodes = []
    for old in graph.nodes:
        node = _with_new_sizes(old, resizing)
        nodes += _with_turn(node, changes[node.operands[0]]) if old in resizing.turning else [node]
    return replace(graph, nodes=tuple(nodes)).with_tensors(changes)


def _resized(tensor: Tensor, resizing: Resizing) -> Tensor:
    """Without its values. Kept classes keep their scales."""
    axis, scales = resizing.axes[tensor] % tensor.rank, tensor.quantization
    if scales and scales.scale.size > 1 and scales.axis == axis:
        scale, zero_point = (resizing.spread(tensor, x) for x in (scales.scale, scales.zero_point))
        scales = Quantization(scale, zero_point, axis)
    shape = resizing.shape(tensor)
    return replace(tensor, shape=shape, quantization=scales, data=None, master=None)


def _resized_weight(old: Tensor, new: Tensor, resizing: Resizing, role: str) -> Tensor:
    """`new` with its values, in its own storage type. What is kept stays on its grid."""
    codes, values = np.zeros(new.shape, new.dtype), np.zeros(old.shape, FLOAT32)
    if scales := new.quantization:
        codes += along_axis(scales.zero_point, scales.axis, codes.ndim).astype(codes.dtype)
    if (is_kept := resizing.is_kept(old)).any():
        kept = resizing.spread(old, stored_values(old), resizing.axes[old])
        codes, values = np.where(is_kept, kept, codes), real_values(old)
    values = resizing.values(old, values, role)
    return with_values(replace(new, data=codes, is_offline=False), values)


def _with_new_sizes(node: Node, resizing: Resizing) -> Node:
    """The node for resized tensors, if an input or an option states the number of classes."""
    if resizing.axes.keys().isdisjoint(node.operands):
        return node
    if node.op == DETECTION:
        classes = int(node.attrs["num_classes"]) + resizing.new - resizing.old
        return replace(node, attrs={**node.attrs, "num_classes": classes})
    if node.op == "RESHAPE" and (out := node.output) in resizing.axes:
        target = list(resizing.shape(out))
        if out.rank > 1:
            target[max(set(out.unknown_axes) - {resizing.axes[out] % out.rank}, default=0)] = -1
        shape = constant(target, INT32, f"{out.name}/shape")
        return replace(node, inputs=(node.inputs[0], shape), attrs={"new_shape": tuple(target)})
    if (traits := traits_of(node.op)).movement == "cut":
        return _resized_slice(node, resizing) if traits.per_axis_inputs else _split(node, resizing)
    return node


def _with_turn(reshape: Node, x: Tensor) -> list[Node]:
    """The reshape, behind a transpose that brings the last axis of its input to the front."""
    order = (0, x.rank - 1, *range(1, x.rank - 1))
    name, shape = f"{x.name}/classes_first", tuple(x.shape[axis] for axis in order)
    unknown = tuple(sorted(map(order.index, x.unknown_axes)))
    turned = replace(x, name=name, shape=shape, unknown_axes=unknown, origin=None)
    transpose = make_node("TRANSPOSE", [x, constant(order, INT32, f"{name}/order")], [turned])
    return [transpose, replace(reshape, inputs=(turned, *reshape.inputs[1:]))]


def _resized_slice(node: Node, resizing: Resizing) -> Node:
    x, starts, ends, *steps = node.operands
    axis = resizing.axes[x]
    entry = axis if node.attrs.get("ellipsis_mask") else axis + x.rank
    if not -starts.size <= entry < starts.size:
        return node
    start, end = (int(stored_values(bounds)[entry]) for bounds in (starts, ends))
    new_start = resizing.moved(x, start)
    if steps:
        new_end = resizing.moved(x, end)
    else:  # it is a size, or -1 for the rest
        new_end = end if end < 0 else resizing.moved(x, start + end) - new_start

    def restated(bounds: Tensor, value: int, name: str) -> Tensor:
        values = stored_values(bounds).copy()
        values[entry] = value
        is_same = np.array_equal(values, stored_values(bounds))
        return bounds if is_same else constant(values, name=f"{node.output.name}/{name}")

    bounds = restated(starts, new_start, "starts"), restated(ends, new_end, "ends")
    return replace(node, inputs=(x, *bounds, *steps))


def _split(node: Node, resizing: Resizing) -> Node:
    """Parts that were equal may no longer be."""
    traits = traits_of(node.op)
    x = node.operands[traits.data_input]
    axis = resizing.axes[x]
    sizes = list(map(len, cut_positions(node, axis)))
    if sum(sizes) != x.shape[axis] or not traits.axis_inputs:
        return node
    parts = constant(resizing.parts(x, sizes), INT32, f"{node.output.name}/sizes")
    return replace(node, op="SPLIT_V", inputs=(x, parts, node.operands[traits.axis_inputs[0]]))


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
    is_onnx = _is_onnx(model)
    usual = 1 if is_onnx and features.rank > 3 else -1
    axis = class_axes(model.graph).get(features, usual) % features.rank or features.rank - 1
    if axis in features.unknown_axes:
        raise UnsupportedError(f"the number of features in {features} is not fixed")
    check_size(classes, features.shape[axis])
    pooled = [each for each in range(1, features.rank) if each != axis]
    mask = _mask_of(model, features) if pooled == [1] else None
    if is_onnx and not model.restructured:
        from circlet.formats.onnx.head import with_pooled_head

        headed = with_pooled_head(model, int(classes), axis, pooled, mask.name if mask else None)
    else:
        headed = with_graph(model, _with_head(model.graph, int(classes), pooled, mask))
    return _with_card(headed, model, None, "added")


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
