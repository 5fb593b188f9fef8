"""Merging a scale, a shift or an activation into the layer before it."""

from circlet.ir import FLOAT32, Node, Tensor
from circlet.ops import operators_with, traits_of
from circlet.ops.activation import FUSABLE_ACTIVATIONS, activation_of
from circlet.ops.registry import layer_operands
from circlet.passes.editor import Editor, Pass, same_type, sweeping

SCALES_AND_SHIFTS = operators_with(lambda traits: traits.arithmetic in ("scale", "shift"))
LARGEST_SCALE = 1e19
"""About the root of the largest float32."""


def private_layer(e: Editor, x: Tensor | None) -> Node | None:
    """The layer that computes `x` for one reader alone, if it has a channel axis."""
    layer = e.private_producer(x)
    return layer if layer and layer_operands(layer) else None


def _can_absorb(e: Editor, layer: Node, node: Node, factor: Tensor) -> bool:
    """Whether `factor` holds one value, or one per channel, for a plain float layer."""
    out, operands, axis = layer.output, layer_operands(layer), traits_of(layer.op).channel_axis
    if out.dtype != FLOAT32 or activation_of(layer) != "NONE" or layer.attrs.get("weights_format"):
        return False
    if operands is None or not out.rank or layer.trains != node.trains:
        return False
    _, weights, bias = operands
    is_per_channel = factor.size == 1 or factor.shape[-1:] == (factor.size,) == out.shape[-1:]
    fits = is_per_channel and factor.rank <= out.rank and weights.shape[axis:][:1] == out.shape[-1:]
    is_plain = e.can_rework(factor) or e.value(factor) is not None
    if not fits or not is_plain or factor.dtype != FLOAT32 or (bias and not e.can_rework(bias)):
        return False
    if traits_of(node.op).arithmetic == "shift":
        return True
    # In training the weights are scaled in every step, which must cost less than it saves.
    return e.can_rework(weights) and (bool(e.goal.format) or weights.size <= out.size)


def _is_usable_scale(e: Editor, node: Node, factor: Tensor) -> bool:
    """An infinity is a mask: scaled into the weights, it would meet zeros and give NaN."""
    values = e.value(factor)
    if values is None or traits_of(node.op).arithmetic == "shift":
        return True
    magnitudes = abs(values)
    if node.op == "DIV" and (magnitudes < 1 / LARGEST_SCALE).any():
        return False
    return bool((magnitudes < LARGEST_SCALE).all())


def fold_scale_or_shift(e: Editor, node: Node) -> Tensor | None:
    if len(node.operands) != 2 or len(node.outputs) != 1:
        return None
    orders = [node.operands, node.operands[::-1]] if node.op in ("ADD", "MUL") else [node.operands]
    for x, factor in orders:
        layer = private_layer(e, x)
        if layer and _can_absorb(e, layer, node, factor) and _is_usable_scale(e, node, factor):
            return _absorb(e, layer, node, factor)
    return None


def _absorb(e: Editor, layer: Node, node: Node, factor: Tensor) -> Tensor | None:
    traits, operands, activation = traits_of(layer.op), layer_operands(layer), activation_of(node)
    assert operands and traits.layer_inputs and traits.channel_axis is not None
    if activation not in ("NONE", *FUSABLE_ACTIVATIONS):
        return None
    (_, weights, bias), channels = operands, layer.output.shape[-1]
    vector = e.reshape(factor, (factor.size,))
    if traits_of(node.op).arithmetic == "scale":
        along = e.reshape(vector, (factor.size, *[1] * (weights.rank - 1 - traits.channel_axis)))
        weights = e.op(node.op, weights, along, out=e.like(weights))
    elif bias is None:
        bias = e.constant([0.0] * channels, FLOAT32)
        bias.name = f"{weights.name}/bias"
    if bias:
        bias = e.op(node.op, e.reshape(bias, (channels,)), vector, out=e.like(bias, (channels,)))

    inputs = [*layer.inputs[: traits.layer_inputs.bias], bias]
    inputs[traits.layer_inputs.weights] = weights
    if traits.applies_activation:
        return e.redo(layer, inputs, fused_activation_function=activation)[0]
    # Older runtimes ignore an activation fused into a transposed convolution.
    y = e.redo(layer, inputs if bias else inputs[:-1])[0]
    return y if activation == "NONE" else e.op(activation, y, out=e.like(y))


def fuse_activation(e: Editor, node: Node) -> Tensor | None:
    layer = e.private_producer(node.inputs[0] if node.inputs else None)
    if layer is None or not traits_of(layer.op).applies_activation:
        return None
    if activation_of(layer) != "NONE" or len(node.outputs) != 1:
        return None
    holds_reals = node.output.dtype == FLOAT32 or node.output.quantization is not None
    if not holds_reals or not same_type(layer.output, node.output):
        return None
    return e.redo(layer, layer.inputs, fused_activation_function=node.op)[0]


PASSES = [
    Pass(
        "fold-scale-shift",
        "Folds per-channel scales and shifts (BatchNorm) into convolution and dense layers",
        sweeping((SCALES_AND_SHIFTS, fold_scale_or_shift)),
    ),
    Pass(
        "fuse-activations",
        "Moves ReLU, ReLU6 and ReLU-1-to-1 into the operator before them",
        sweeping((FUSABLE_ACTIVATIONS, fuse_activation)),
        serves_compiler=False,
    ),
]
