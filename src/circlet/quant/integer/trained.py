"""An integer layer in which something trains: its codes, factors and bias, made at run time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from circlet.ir import FLOAT32, INT32, Array, Node, Shape, Tensor
from circlet.kernels import KernelCall
from circlet.ops.builder import Builder
from circlet.ops.quantized import dequantize
from circlet.ops.registry import PRIMITIVES, Context, Epilogue, Primitive, primitive
from circlet.ops.stored import scales_of
from circlet.quant.fixed_point import Grid
from circlet.quant.integer.elementwise import as_signed
from circlet.quant.rounding import LARGEST_BIAS

MOVES = ("reshape", "transpose")


class LayerTerm(Primitive):
    """(the weights' scales, perhaps the real bias), with `channels` and the input's and output's
    `grids`. A scale is raised where the bias would not fit 32 bits otherwise."""

    def dtype(self, node: Node) -> np.dtype[Any]:
        return INT32

    def _scale_for_bias(self, node: Node) -> float:
        return float(FLOAT32.type(1 / (node.attrs["grids"][0].scale * LARGEST_BIAS)))

    def _scales(self, node: Node, scales: Array, bias: Array | None = None) -> Array:
        needed = 0 if bias is None else np.abs(bias.astype(FLOAT32)) * self._scale_for_bias(node)
        return np.broadcast_to(np.maximum(scales.astype(FLOAT32), needed), node.attrs["channels"])

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        (before, after), channels = node.attrs["grids"], node.attrs["channels"]
        params = {
            "channels": channels,
            "scale_stride": int(node.operands[0].size > 1),
            "is_exact": int(node.attrs["exact"]),
            "rounds_as_onnx": int(after.rounds_as_onnx),
            "input_scale": before.scale,
            "output_scale": after.scale,
            "scale_for_bias": self._scale_for_bias(node),
        }
        operands = dict(zip(("scales", "bias"), node.operands, strict=False), out=epilogue.output)
        return [KernelCall(node.op, "circlet_int8_terms", params, operands, 1, 16 * channels)]


@primitive("int8_bias")
class IntegerBias(LayerTerm):
    def shape(self, node: Node) -> Shape:
        return (node.attrs["channels"],)

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        step = self._scales(node, *arrays) * FLOAT32.type(node.attrs["grids"][0].scale)
        with np.errstate(all="ignore"):
            steps = np.rint(arrays[1].astype(FLOAT32) / step)
        return np.where(np.isfinite(steps), steps, 0).astype(INT32)


@primitive("int8_trained_factors")
class TrainedFactors(LayerTerm):
    """Laid out as `int8_factors` are."""

    def shape(self, node: Node) -> Shape:
        return (2 * node.attrs["channels"],)

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        before, after = node.attrs["grids"]
        scales = self._scales(node, *arrays).astype(FLOAT32 if after.rounds_as_onnx else np.float64)
        attrs = {"exact": node.attrs["exact"], "rounds_as_onnx": after.rounds_as_onnx}
        reals = (before.scale * scales / after.scale).astype(np.float64)
        return PRIMITIVES["int8_factors"].evaluate(Node("", (), (), attrs), reals)


class Share(NamedTuple):
    """Some of a layer's output channels, with their filters as the layer reads them."""

    channels: range
    real: Tensor
    codes: Tensor
    scales: Tensor
    """One for each channel, or one for all."""

    def terms(
        self, g: Builder, bias: Tensor | None, grids: tuple[Grid, Grid], is_exact: bool
    ) -> list[Tensor]:
        """The factors, and the int32 bias if there is a real one."""
        attrs = {"channels": len(self.channels), "grids": grids, "exact": is_exact}
        if bias is None:
            return [g.emit("int8_trained_factors", self.scales, **attrs)]
        ops = ("int8_trained_factors", "int8_bias")
        return [g.emit(op, self.scales, bias, **attrs) for op in ops]


def _moved_alike(g: Builder, part: Tensor, axis: int, moves: Sequence[Node]) -> tuple[Tensor, int]:
    """A stretch of one axis, moved as the whole was, and that axis. It is -1 if it gets lost."""
    for node in moves:
        if node.op == "transpose":
            order = node.attrs["permutation"]
            part, axis = g.transpose(part, order), order.index(axis)
            continue
        old, new = node.operands[0].shape, node.output.shape
        places = [i for i in range(len(new)) if np.prod(new[:i]) == np.prod(old[:axis])]
        kept = [i for i in places if new[i] == old[axis]]
        if not kept:
            return part, -1
        part = g.reshape(part, (*new[: kept[0]], part.shape[axis], *new[kept[0] + 1 :]))
        axis = kept[0]
    return part, axis


def _parts(g: Builder, filters: Tensor, channel_axis: int) -> list[Tensor]:
    """Filters that were joined along their channels, apart again."""
    joined, moves = g.way_back(filters, lambda node: node.op in MOVES)
    joining = g.producer(joined)
    if joining is None or joining.op != "concatenate":
        return [filters]
    axis = joining.attrs["axis"] % joining.output.rank
    moved = [_moved_alike(g, part, axis, moves) for part in joining.operands]
    is_along_channels = all(axis == channel_axis for _, axis in moved)
    return [part for part, _ in moved] if is_along_channels else [filters]


def _share(g: Builder, real: Tensor, channels: range, is_whole: bool) -> Share | None:
    through = (*MOVES, "straight_through") if is_whole else (*MOVES, "straight_through", "slice")
    widened, moves = g.way_back(real, lambda node: node.op in through)
    widening = g.producer(widened)
    stored = widening.operands[0] if widening and widening.op == "dequantize" else None
    if not (widening and stored and stored.quantization and stored.dtype.itemsize == 1):
        return None
    count = stored.quantization.scale.size
    scales = widening.operands[1] if len(widening.operands) > 1 else scales_of(stored)
    assert scales is not None
    first = channels.start if count > len(channels) else 0
    scales = g.slice(scales, -1, first, first + min(count, len(channels)))
    codes = as_signed(g, stored)
    for node in (node for node in moves if node.op != "straight_through"):
        codes = g.emit(node.op, codes, **node.attrs)
    if stored.dtype == np.uint8 and count == 1:  # so that flash holds only the signed form
        real = dequantize(g, codes)
    return Share(channels, real, codes, scales)


def shares_of(g: Builder, filters: Tensor, channel_axis: int) -> list[Share] | None:
    """The codes behind a layer's real filters. None unless all of them are widened from codes.

    A layer of which only some channels train has several shares, so no more than those is rounded.
    """
    parts, shares, start = _parts(g, filters, channel_axis), [], 0
    for part in parts:
        channels = range(start, start + part.shape[channel_axis])
        if (share := _share(g, part, channels, is_whole=len(parts) == 1)) is None:
            return None
        shares.append(share)
        start = channels.stop
    return shares
