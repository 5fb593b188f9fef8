"""Reductions over axes, and running sums."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from circlet.ir import BOOL, FLOAT32, INT32, Array, Node, Shape, Tensor, is_integer
from circlet.ir.dtypes import EXACT_IN_FLOAT
from circlet.kernels import KernelCall, constants
from circlet.ops.builder import Builder, axis_from_end
from circlet.ops.logic import truth
from circlet.ops.registry import Context, Epilogue, Fusion, Primitive, composite, primitive, require
from circlet.ops.rows import RowsRead, same_rows
from circlet.support import limits


def _axes(node: Node) -> range:
    rank = node.operands[0].rank
    return range(rank + node.attrs["first"], rank + node.attrs["last"] + 1)


def _extents(node: Node) -> tuple[int, dict[str, Any]]:
    """The number of outer indices, and the kernel's `count` and `inner`."""
    shape, axes = node.operands[0].shape, _axes(node)
    count, inner = math.prod(shape[axes.start : axes.stop]), math.prod(shape[axes.stop :])
    return math.prod(shape[: axes.start]), {"count": count, "inner": inner}


class AlongAxes(Primitive):
    """Works along the neighbouring axes `first` to `last`, which a reduction leaves with size 1."""

    def shape(self, node: Node) -> Shape:
        axes = _axes(node)
        return tuple(1 if axis in axes else n for axis, n in enumerate(node.operands[0].shape))

    def dtype(self, node: Node) -> np.dtype[Any]:
        return node.operands[0].dtype if is_integer(node.operands[0]) else super().dtype(node)

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return _extents(node)[0] % samples == 0

    def rows_read(self, node: Node, axis: int) -> RowsRead | None:
        return same_rows(node, axis) if axis < node.attrs["first"] else None

    def legalize(self, g: Builder, node: Node, context: Context) -> Tensor | None:
        """Integers go through the float kernels, within the range where those are exact."""
        x = node.operands[0]
        if not is_integer(x):
            return None
        result = g.emit(node.op, g.cast(x, FLOAT32, EXACT_IN_FLOAT), **node.attrs)
        return g.cast(g.cast(result, INT32, EXACT_IN_FLOAT), x.dtype)


@primitive("sum")
class Sum(AlongAxes):
    """Times `scale`."""

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        total = arrays[0].sum(tuple(_axes(node)), keepdims=True)
        return np.asarray(total if node.attrs["scale"] == 1 else total * node.attrs["scale"])

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor:
        return g.broadcast(g.affine(dy, node.attrs["scale"]), node.operands[0].shape)

    def fusions(self, node: Node) -> frozenset[Fusion]:
        return frozenset({"accumulate"})

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        x, (outer, params) = node.operands[0], _extents(node)
        units = outer * math.ceil(params["inner"] / constants.CIRCLET_REDUCE_COLUMNS)
        operands, params["scale"] = {"a": x, **epilogue.operands()}, node.attrs["scale"]
        return [KernelCall("reduce", "circlet_reduce", params, operands, units, x.size)]


FOLDS = {
    "maximum": (np.maximum, -math.inf),
    "minimum": (np.minimum, math.inf),
    "mul": (np.multiply, 1),
}


@primitive("fold")
class Fold(AlongAxes):
    """Reduces by the elementwise `function`: maximum, minimum or mul."""

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        function, identity = FOLDS[node.attrs["function"]]
        if arrays[0].size == 0:
            return np.full(node.output.shape, identity).astype(arrays[0].dtype)
        return np.asarray(function.reduce(arrays[0], tuple(_axes(node)), keepdims=True))

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor:
        x, axes = node.operands[0], _axes(node)
        if node.attrs["function"] != "mul":
            winners = g.emit("equal", x, node.output)
            return g.mul(winners, g.div(dy, g.sum(winners, axes)))
        # The product of the others, without dividing by a zero.
        zeros = g.emit("equal", x, g.scalar(0))
        nonzero = g.add(x, zeros)
        others = g.div(g.emit(node.op, nonzero, **node.attrs), nonzero)
        return g.mul(dy, g.keep(others, g.emit("equal", zeros, g.sum(zeros, axes))))

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        x, (outer, params), name = node.operands[0], _extents(node), node.attrs["function"]
        params |= {
            "function": getattr(constants, f"CIRCLET_{name.upper()}"),
            "identity": FOLDS[name][1],
        }
        operands = {"x": x, "out": epilogue.output}
        return [KernelCall("fold", "circlet_fold", params, operands, outer, x.size)]


@primitive("running_sum")
class RunningSum(AlongAxes):
    in_place = True

    def shape(self, node: Node) -> Shape:
        return node.operands[0].shape

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return np.cumsum(arrays[0], node.attrs["first"])

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor:
        axis = node.attrs["first"]
        return g.reverse(g.emit(node.op, g.reverse(dy, axis), **node.attrs), axis)

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        x, (outer, params) = node.operands[0], _extents(node)
        operands = {"x": x, "out": epilogue.output}
        return [KernelCall(node.op, "circlet_fold", params, operands, outer, x.size)]


def fold(g: Builder, x: Tensor, axes: Iterable[int], function: str) -> Tensor:
    for first, last in g.stretches(x.shape, axes):
        x = g.emit("fold", x, first=first, last=last, function=function)
    return x


def _mean(g: Builder, x: Tensor, axes: set[int]) -> Tensor:
    if not is_integer(x):
        return g.mean(x, axes)
    return g.div(g.sum(x, axes), g.constant(math.prod(x.shape[axis] for axis in axes), x.dtype))


def _any_or_all(g: Builder, x: Tensor, axes: set[int], function: str) -> Tensor:
    return g.emit("retype", g.clamp(fold(g, truth(g, x), axes, function), 0, 1))


def _without(g: Builder, x: Tensor, axes: set[int]) -> Tensor:
    return g.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def _define_reduction(name: str, reduce: Callable[..., Tensor], **traits: Any) -> None:
    @composite(name, reduces=True, axis_inputs=(1,), **traits)
    def decompose(g: Builder, x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
        listed = g.integers(axes, "list of axes") if x.rank else []
        reduced = {axis_from_end(axis, x.rank) + x.rank for axis in listed}
        result = reduce(g, x, reduced)
        return result if keep_dims else _without(g, result, reduced)


def _define_search(name: str, function: str) -> None:
    @composite(name, chooses=True, seeks_least=function == "minimum", scaling="own")
    def decompose(
        g: Builder, x: Tensor, axis: Tensor, *, output_type: np.dtype[Any] = INT32
    ) -> Tensor:
        position = g.axis(axis, x.rank) + x.rank
        size = x.shape[position]
        require(0 < size <= EXACT_IN_FLOAT[1], f"it cannot search an axis of size {size}")
        x = truth(g, x) if x.dtype == BOOL else x
        winners = g.emit("equal", x, fold(g, x, [position], function))
        # Counting down from the size makes the first winner the largest.
        limits.check_table(size)
        countdown = np.arange(size, 0, -1).reshape(-1, *[1] * (x.rank - 1 - position))
        first = fold(g, g.mul(winners, g.constant(countdown)), [position], "maximum")
        return _without(
            g, g.cast(g.affine(first, -1, size), output_type, (0, size - 1)), {position}
        )


_define_reduction("SUM", Builder.sum, sums=True, has_slope_at_zero=True, scaling="own")
_define_reduction(
    "MEAN",
    _mean,
    sums=True,
    has_slope_at_zero=True,
    keeps_nonnegative=True,
    scaling="own",
    integer_form="mean",
)
_define_reduction(
    "REDUCE_MAX",
    functools.partial(fold, function="maximum"),
    has_slope_at_zero=True,
    scaling="same",
)
_define_reduction("REDUCE_MIN", functools.partial(fold, function="minimum"), scaling="same")
_define_reduction(
    "REDUCE_PROD",
    functools.partial(fold, function="mul"),
    stays_float="its int8 kernel rounds after every factor",
)
_define_reduction("REDUCE_ANY", functools.partial(_any_or_all, function="maximum"))
_define_reduction("REDUCE_ALL", functools.partial(_any_or_all, function="minimum"))
_define_search("ARG_MAX", "maximum")
_define_search("ARG_MIN", "minimum")


@composite("CUMSUM", axis_inputs=(1,))
def cumsum(
    g: Builder, x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    along = g.axis(axis, x.rank)
    x = g.reverse(x, along) if reverse else x
    if exclusive and x.size:
        x = g.pad(g.slice(x, along, 0, -1), [(1, 0), *[(0, 0)] * (-along - 1)])
    sums = g.emit("running_sum", x, first=along, last=along)
    return g.reverse(sums, along) if reverse else sums
