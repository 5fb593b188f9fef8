"""Giving a model a last layer for another set of classes, in the place of its own."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

import numpy as np

from circlet.analysis.class_layers import cut_positions, find_class_layers
from circlet.analysis.detector import find_detector, why_no_detector
from circlet.analysis.head import through_tail
from circlet.analysis.layers import with_graph
from circlet.analysis.resizing import Resizing
from circlet.analysis.tail import without_tail
from circlet.formats.class_names import class_count
from circlet.ir import FLOAT32, INT32, Graph, Model, Node, Quantization, Tensor, constant
from circlet.ir.model import check_is_model
from circlet.ir.storage import along_axis, real_values, stored_values, with_values
from circlet.ops.registry import traits_of
from circlet.ops.shortlists import DETECTION
from circlet.ops.tracing import make_node
from circlet.passes.expansion import expand
from circlet.support.arguments import whole_number
from circlet.support.errors import SettingsError, UnsupportedError
from circlet.tools.detector_heads import detector_resizing, with_room_for_classes

# New classes start with zero weights. Behind a ReLU, only a bias above zero lets them learn.
BIAS_BEFORE_RELU = 0.1
MAX_HEAD_WEIGHTS = 2**29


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
    return with_head_card(resized, model, names, "replaced", keep)


def with_head_card(
    new: Model,
    old: Model,
    names: tuple[str, ...] | None,
    how: Literal["replaced", "added"],
    keep: bool = False,
) -> Model:
    source = new.source
    if source and old.source:
        how = "added" if old.source.new_head == "added" else how
        gives_labels = old.source.gives_labels and how == "replaced"
        kept = old.source.kept_classes if old.source.new_head else class_count(old)
        source = replace(source, card=old.source.card, new_head=how, gives_labels=gives_labels)
        source = replace(source, kept_classes=kept if keep else 0)
    return replace(new, card=old.card.with_class_names(names), source=source)


def _with_resized_head(model: Model, classes: int, keep: bool) -> Model:
    expand(without_tail(model.graph))  # so that a model that cannot train says so first
    if is_onnx(model) and not model.restructured:
        from circlet.formats.onnx.head import HeadEditor

        editor = HeadEditor(model)
        return editor.resized(_resizing(model, editor.graph, classes, keep, editor.labels))
    return with_graph(
        model, _resized_graph(model.graph, _resizing(model, model.graph, classes, keep))
    )


def is_onnx(model: Model) -> bool:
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
