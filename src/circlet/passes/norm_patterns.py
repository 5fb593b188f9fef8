"""Recognizing normalizations that were spelled out. Only Circle has operators for them."""

import math
from typing import NamedTuple

import numpy as np

from circlet.ir import FLOAT32, Node, Tensor
from circlet.ops.activation import activation_of
from circlet.passes.editor import Editor
from circlet.passes.terms import (
    Monomial,
    both_orders,
    factors_of,
    in_place_of,
    is_float,
    number,
    product_of,
    reduced_axes,
    source,
)

IMAGE_AXES = {1, 2}
RMS_NORM_RANKS = (3, 4)
"""All that ONE's kernels take."""


class _Spread(NamedTuple):
    """mean(squares) + epsilon."""

    squares: Tensor
    axes: set[int]
    epsilon: float


class _Scaling(NamedTuple):
    """x * scale / sqrt(spread), where the scale is a product of constants."""

    x: Tensor
    spread: _Spread
    scale: Monomial


def _mean(e: Editor, tensor: Tensor) -> tuple[Tensor, set[int]] | None:
    """What the tensor is the mean of, and over which axes, if it keeps them."""
    mean = source(e, tensor, "MEAN")
    axes = mean and reduced_axes(e, mean)
    if mean is None or not axes or tensor.rank != mean.operands[0].rank:
        return None
    return mean.operands[0], axes


def _spread_under(e: Editor, root: Node | None) -> _Spread | None:
    total = root and source(e, root.operands[0], "ADD")
    for statistic, offset in both_orders(total.operands) if total else ():
        mean, epsilon = _mean(e, statistic), number(e, offset)
        if mean and epsilon is not None and 0 < epsilon < math.inf:
            return _Spread(*mean, epsilon)
    return None


def _is_per_channel(e: Editor, values: Tensor, x: Tensor) -> bool:
    data = e.value(values)
    if data is None or values.dtype != FLOAT32 or values.rank > x.rank:
        return False
    if not np.isfinite(data).all():  # a mask
        return False
    return values.size == 1 or values.size == values.shape[-1] == x.shape[-1]


def _has_fixed_channels(e: Editor, x: Tensor) -> bool:
    return e.sizes.are_known(x) and not e.sizes.follows_batch(x.shape[-1])


def _scaling(e: Editor, product: Monomial, spread: _Spread | None = None) -> _Scaling | None:
    """Without a `spread`, one of the factors must be the inverse root of one."""
    constants = [factor for factor in product.factors if factor.is_constant]
    rest = [factor for factor in product.factors if not factor.is_constant]
    for x, root in both_orders(rest) if spread is None and len(rest) == 2 else ():
        if spread := _spread_under(e, source(e, root, "RSQRT")):
            rest = [x]
            break
    if spread is None or len(rest) != 1 or not rest[0].rank:
        return None
    if not all(_is_per_channel(e, values, rest[0]) for values in constants):
        return None
    return _Scaling(rest[0], spread, Monomial(product.coefficient, constants))


def _scaling_by(e: Editor, node: Node) -> _Scaling | None:
    if not is_float(node, "MUL", "DIV"):
        return None
    if node.op == "MUL":
        found = _scaling(e, product_of(e, node))
    else:
        spread = _spread_under(e, source(e, node.operands[1], "SQRT"))
        found = _scaling(e, factors_of(e, node.operands[0]), spread) if spread else None
    return found if found and found.x.shape == node.output.shape else None


def _squared(e: Editor, tensor: Tensor) -> Tensor | None:
    """x, if the tensor is x * x."""
    node = source(e, tensor, "SQUARE", "MUL", "POW")
    if node is None:
        return None
    x, other = node.operands[0], node.operands[-1]
    return x if (number(e, other) == 2 if node.op == "POW" else other is x) else None


def _vector(e: Editor, scale: Monomial, channels: int, name: str) -> Tensor:
    """The product as one value per channel, under the name of the parameter in it."""
    values = np.full(channels, scale.coefficient)
    for factor in scale.factors:
        values = values * np.ravel(np.asarray(factor.data))
    vector = e.constant(values, FLOAT32)
    vector.name = scale.factors[0].name if scale.factors else name
    return vector


def rms_norm(e: Editor, node: Node) -> Tensor | None:
    """x / sqrt(mean(x * x) + epsilon), over the last axis."""
    found = _scaling_by(e, node) if e.goal.format == "circle" else None
    if found is None:
        return None
    x, spread, scale = found
    if x.rank not in RMS_NORM_RANKS or not _has_fixed_channels(e, x):
        return None
    if spread.axes != {x.rank - 1} or _squared(e, spread.squares) is not x:
        return None
    gamma = _vector(e, scale, x.shape[-1], f"{node.output.name}/gamma")
    y = e.op("RMS_NORM", x, gamma, out=e.like(node.output), epsilon=spread.epsilon)
    return in_place_of(e, node, y)


def _image_of_mean(e: Editor, tensor: Tensor) -> Tensor | None:
    mean = _mean(e, tensor)
    return mean[0] if mean and mean[1] == IMAGE_AXES and tensor.rank == 4 else None


def _centred_image(e: Editor, node: Node | None) -> Tensor | None:
    """x, if the node's operands are x and its mean over height and width."""
    image = node and _image_of_mean(e, node.operands[1])
    return image if node and image is node.operands[0] else None


def _is_variance_of(e: Editor, spread: _Spread, x: Tensor) -> bool:
    deviation = _squared(e, spread.squares)
    if deviation:
        difference = source(e, deviation, "SUB")
    else:
        difference = source(e, spread.squares, "SQUARED_DIFFERENCE")
    return spread.axes == IMAGE_AXES and _centred_image(e, difference) is x


def _centred_then_scaled(e: Editor, node: Node) -> tuple[_Scaling, Monomial] | None:
    """(x - mean) * inverse."""
    found = _scaling_by(e, node)
    x = found and _centred_image(e, source(e, found.x, "SUB"))
    return (found._replace(x=x), Monomial(0.0, [])) if found and x else None


def _scaled_then_shifted(e: Editor, node: Node) -> tuple[_Scaling, Monomial] | None:
    """x * inverse + (beta - mean * inverse), as TensorFlow writes it."""
    for first, second in both_orders(node.operands) if is_float(node, "ADD") else ():
        scaled, shift = source(e, first, "MUL"), source(e, second, "SUB")
        scaled_mean = shift and source(e, shift.operands[1], "MUL")
        if scaled is None or shift is None or scaled_mean is None:
            continue
        for mean, inverse in both_orders(scaled_mean.operands):
            x, beta = _image_of_mean(e, mean), shift.operands[0]
            if x is None or set(scaled.operands) != {x, inverse}:
                continue
            with_gamma = source(e, inverse, "MUL")
            product = product_of(e, with_gamma) if with_gamma else Monomial(1.0, [inverse])
            found = _scaling(e, Monomial(product.coefficient, [x, *product.factors]))
            if found and found.x is x and _is_per_channel(e, beta, x):
                return found, Monomial(1.0, [beta])
    return None


def instance_norm(e: Editor, node: Node) -> Tensor | None:
    """Standardizing each channel of an NHWC image."""
    if e.goal.format != "circle":
        return None
    found = _centred_then_scaled(e, node) or _scaled_then_shifted(e, node)
    if found is None:
        return None
    (x, spread, scale), shift = found
    if x.shape != node.output.shape or not _has_fixed_channels(e, x):
        return None
    if not _is_variance_of(e, spread, x):
        return None
    gamma = _vector(e, scale, x.shape[-1], f"{node.output.name}/gamma")
    beta = _vector(e, shift, x.shape[-1], f"{node.output.name}/beta")
    y = e.op("INSTANCE_NORM", x, gamma, beta, out=e.like(node.output), epsilon=spread.epsilon)
    return in_place_of(e, node, y)


def _norm_before(e: Editor, node: Node, op: str, inputs: int) -> tuple[Node, Tensor] | None:
    """The normalization that only this node reads, and the node's per-channel constant."""
    for x, values in both_orders(node.operands):
        norm = e.private_producer(x, op)
        if norm is None or len(norm.operands) != inputs or norm.trains != node.trains:
            continue
        if not x.rank or activation_of(norm) != "NONE" or not _has_fixed_channels(e, x):
            continue
        if all(_is_per_channel(e, tensor, x) for tensor in (values, *norm.operands[1:])):
            return norm, values
    return None


def rms_norm_scale(e: Editor, node: Node) -> Tensor | None:
    """A scale after RMS_NORM joins its gamma."""
    found = _norm_before(e, node, "RMS_NORM", 2) if is_float(node, "MUL") else None
    if found is None:
        return None
    norm, scale = found
    x, gamma = norm.operands
    scaled = _vector(e, Monomial(1.0, [scale, gamma]), x.shape[-1], gamma.name)
    return in_place_of(e, node, e.redo(norm, [x, scaled])[0])


def instance_norm_scale_or_shift(e: Editor, node: Node) -> Tensor | None:
    """A scale or a shift after INSTANCE_NORM joins its gamma and beta."""
    is_on_image = is_float(node, "MUL", "ADD") and node.output.rank == 4
    found = _norm_before(e, node, "INSTANCE_NORM", 3) if is_on_image else None
    if found is None:
        return None
    norm, values = found
    x, gamma, beta = norm.operands
    channels = x.shape[-1]
    if node.op == "MUL":
        gamma = _vector(e, Monomial(1.0, [values, gamma]), channels, gamma.name)
        beta = _vector(e, Monomial(1.0, [beta, values]), channels, beta.name)
    else:
        shift = _vector(e, Monomial(1.0, [values]), channels, beta.name)
        beta = e.op("ADD", shift, e.reshape(beta, (beta.size,)), out=e.like(shift))
    return in_place_of(e, node, e.redo(norm, [x, gamma, beta])[0])
