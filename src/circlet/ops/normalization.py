"""Normalizations, and the rotary position embedding."""

import functools
import math
from collections.abc import Sequence

from circlet.ir import Tensor
from circlet.ops.activation import activate
from circlet.ops.builder import Builder, broadcast_shape
from circlet.ops.quantized import layer_weights
from circlet.ops.registry import composite, require
from circlet.support import limits

SMALLEST_L2_NORM = 1e-6  # fixed in LiteRT's kernel
GPT_NEOX, GPT_J = 0, 1


def _to_unit_rms(g: Builder, x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    require(0 <= epsilon < math.inf, f"its epsilon {epsilon} is negative or not finite")
    mean_square = g.mean(g.emit("square", x), axes)
    return g.mul(x, g.emit("rsqrt", g.affine(mean_square, 1, epsilon)))


def standardize(g: Builder, x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    """Zero mean and unit variance over `axes`."""
    return _to_unit_rms(g, g.sub(x, g.mean(x, axes)), axes, epsilon)


def _per_channel(g: Builder, values: Tensor, x: Tensor, axis: int, meaning: str) -> Tensor:
    """A value for each channel, or one for all, shaped to broadcast along a negative axis."""
    # ONE's converter leaves axes of size 1 on some.
    fits = values.size in (1, x.shape[axis]) and values.size == max(values.shape, default=1)
    require(fits, f"{meaning} {values.shape} does not fit input {x.shape}")
    return g.reshape(layer_weights(g, values), (values.size, *[1] * (-axis - 1)))


@composite("INSTANCE_NORM", roles={1: "weight", 2: "bias"}, applies_activation=True)
def instance_norm(
    g: Builder,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    epsilon: float = 0.0,
    fused_activation_function: str = "NONE",
) -> Tensor:
    """An input of three axes is (batch, channels, length), as in ONE's compiler."""
    require(x.rank in (3, 4), f"input {x.shape} must have 3 or 4 axes")
    channel_axis, spatial_axes = (-1, [-3, -2]) if x.rank == 4 else (-2, [-1])
    y = standardize(g, x, spatial_axes, epsilon)
    y = g.mul(y, _per_channel(g, gamma, x, channel_axis, "gamma"))
    y = g.add(y, _per_channel(g, beta, x, channel_axis, "beta"))
    return activate(g, y, fused_activation_function)


@composite("RMS_NORM", roles={1: "weight"})
def rms_norm(g: Builder, x: Tensor, gamma: Tensor, *, epsilon: float = 0.0) -> Tensor:
    require(x.rank, "its input is a scalar")
    return g.mul(_to_unit_rms(g, x, [-1], epsilon), _per_channel(g, gamma, x, -1, "gamma"))


@composite("L2_NORMALIZATION", learned_operands="first", bounds=(-1, 1), output_grid=(1 / 128, 0))
def l2_normalization(g: Builder, x: Tensor, *, fused_activation_function: str = "NONE") -> Tensor:
    require(x.rank, "its input is a scalar")
    # Bounding the square, not the root, keeps the gradient of a zero vector finite.
    squared_norm = g.clamp(g.sum(g.emit("square", x), [-1]), SMALLEST_L2_NORM**2)
    return activate(g, g.mul(x, g.emit("rsqrt", squared_norm)), fused_activation_function)


@composite("LOCAL_RESPONSE_NORMALIZATION", works_along=(-1,))
def local_response_normalization(
    g: Builder,
    x: Tensor,
    *,
    radius: int = 0,
    bias: float = 0.0,
    alpha: float = 0.0,
    beta: float = 0.0,
) -> Tensor:
    """As LiteRT's default kernel. Its reference kernel leaves out the window's last channel."""
    require(x.rank == 4 and x.size, f"input {x.shape} is not a batch of NHWC images")
    require(radius >= 0, f"its radius {radius} is negative")
    channels = x.shape[-1]
    reach = min(radius, channels - 1)
    squares = g.pad(g.emit("square", x), [(reach, reach)])
    limits.check_pieces(2 * reach + 1, "channels in its window")
    shifted = (g.slice(squares, -1, start, start + channels) for start in range(2 * reach + 1))
    energy = g.affine(functools.reduce(g.add, shifted), alpha, bias)
    return g.mul(x, g.emit("pow", energy, g.scalar(-beta)))


@composite("ROPE")
def rope(g: Builder, x: Tensor, sines: Tensor, cosines: Tensor, *, mode: int = GPT_NEOX) -> Tensor:
    """The tables broadcast. ONE's kernels read only their first row, and lack the GPT_J mode."""
    require(mode in (GPT_NEOX, GPT_J), f"its mode {mode} is unknown")
    require(x.rank and x.shape[-1] % 2 == 0, f"the last axis of input {x.shape} is not even")
    for table in (sines, cosines):
        fits = table.shape[-1:] == x.shape[-1:] and broadcast_shape(x.shape, table.shape) == x.shape
        require(fits, f"table {table.shape} does not fit input {x.shape}")
    # GPT-NeoX pairs the two halves of a vector, and GPT-J its neighbouring values.
    half = x.shape[-1] // 2
    split, axis = ((2, half), -2) if mode == GPT_NEOX else ((half, 2), -1)
    pairs = g.reshape(x, (*x.shape[:-1], *split))
    first, second = g.slice(pairs, axis, 0, 1), g.slice(pairs, axis, 1, 2)
    turned = g.reshape(g.concatenate([g.affine(second, -1), first], axis), x.shape)
    return g.add(g.mul(x, cosines), g.mul(turned, sines))
