"""Reshapes and shape arithmetic, which cost nothing at run time, and strided copies."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from circlet.ir import INT32, Array, Node, Shape, Tensor, is_byte
from circlet.ir.dtypes import to_words
from circlet.kernels import Axis, KernelCall, Operand, coalesce, constants, strides_of
from circlet.ops.activation import activate
from circlet.ops.builder import Builder, axis_from_end, broadcast_shape
from circlet.ops.registry import Context, Epilogue, Primitive, composite, primitive, require
from circlet.ops.rows import Band, Rows, RowsRead, same_rows
from circlet.ops.traits import Traits
from circlet.support import limits
from circlet.support.errors import UnsupportedError

MAX_RANGE = 1 << 26

# A unit of the copy kernel has about this many elements, in a whole number of register squares.
BAND_ELEMENTS = 4096
SQUARE = 16


@primitive("reshape")
class Reshape(Primitive):
    is_view = True
    traits = Traits(movement="reshape")

    def shape(self, node: Node) -> Shape:
        old, new = node.operands[0].shape, tuple(node.attrs["shape"])
        require(math.prod(old) == math.prod(new), f"shape {old} cannot become {new}")
        return new

    def dtype(self, node: Node) -> np.dtype[Any]:
        return node.operands[0].dtype

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return arrays[0].reshape(node.output.shape)

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor:
        return g.reshape(dy, node.operands[0].shape)

    def vmap(
        self, g: Builder, node: Node, inputs: Sequence[Tensor], stacked: Sequence[bool]
    ) -> Tensor:
        return g.reshape(inputs[0], (inputs[0].shape[0], *node.output.shape))

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return True

    def rows_read(self, node: Node, axis: int) -> RowsRead | None:
        old, new = node.operands[0].shape, node.output.shape
        for source in range(-len(old), 0):
            if old[source] == new[axis] and math.prod(old[:source]) == math.prod(new[:axis]):
                return [Rows(source)]
        return None

    def band_attrs(self, node: Node, band: Band) -> Mapping[str, Any]:
        return {"shape": band.shape}


@primitive("stop_gradient")
class StopGradient(Primitive):
    is_view = True

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return arrays[0]

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> None:
        return None

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return True

    def rows_read(self, node: Node, axis: int) -> RowsRead | None:
        return same_rows(node, axis)


@composite("RESHAPE", movement="reshape", keeps_nonnegative=True)
def reshape(
    g: Builder, x: Tensor, shape: Tensor | None = None, *, new_shape: Sequence[int] | None = None
) -> Tensor:
    if shape is not None and (shape.rank == 1 or new_shape is None):
        sizes = g.integers(shape, "shape")
    else:
        sizes = list(new_shape or ())
        if sizes == [0] and x.size == 1:  # how old converters wrote a scalar's shape
            sizes = []
    require(min(sizes, default=0) >= -1 and sizes.count(-1) <= 1, f"{sizes} is not a shape")
    if -1 in sizes:
        known = -math.prod(sizes)
        require(known and x.size % known == 0, f"shape {x.shape} cannot become {tuple(sizes)}")
        sizes[sizes.index(-1)] = x.size // known
    return g.reshape(x, sizes)


@composite("SQUEEZE", movement="reshape", keeps_nonnegative=True)
def squeeze(g: Builder, x: Tensor, *, squeeze_dims: Sequence[int] | None = None) -> Tensor:
    axes = {axis_from_end(axis, x.rank) + x.rank for axis in squeeze_dims or ()}
    axes = axes or {axis for axis, size in enumerate(x.shape) if size == 1}
    require(all(x.shape[axis] == 1 for axis in axes), f"axes {sorted(axes)} of {x.shape} are not 1")
    return g.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


@composite("EXPAND_DIMS", movement="reshape", keeps_nonnegative=True)
def expand_dims(g: Builder, x: Tensor, axis: Tensor) -> Tensor:
    position = g.axis(axis, x.rank + 1) + x.rank + 1
    return g.reshape(x, (*x.shape[:position], 1, *x.shape[position:]))


@composite("SHAPE", reads_shape=True, scaling="own")
def shape(g: Builder, x: Tensor, *, out_type: np.dtype[Any] = INT32) -> Tensor:
    return g.constant(x.shape, out_type)


@composite("RANK", reads_shape=True, scaling="own")
def rank(g: Builder, x: Tensor) -> Tensor:
    return g.constant(x.rank, INT32)


@composite("BROADCAST_ARGS")
def broadcast_args(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return g.constant(broadcast_shape(g.shape_from(a), g.shape_from(b)), a.dtype)


@composite("FILL")
def fill(g: Builder, dimensions: Tensor, value: Tensor) -> Tensor:
    require(value.size == 1, "its value is not a scalar")
    return g.broadcast(g.reshape(value, ()), g.shape_from(dimensions))


@composite("ZEROS_LIKE", is_elementwise=True)
def zeros_like(g: Builder, x: Tensor) -> Tensor:
    return g.broadcast(g.constant(0, x.dtype), x.shape)


@composite("RANGE")
def range_(g: Builder, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    require(start.size == limit.size == delta.size == 1, "its bounds are not scalars")
    is_signed = all(x.dtype.kind in "if" for x in (start, limit, delta))
    require(is_signed, "its bounds are neither floats nor signed integers")
    first, stop, step = (g.known(x, "bound").item() for x in (start, limit, delta))
    require(step and math.isfinite((stop - first) / step), f"it cannot count in steps of {step}")
    count = max(math.ceil((stop - first) / step), 0)
    if count > MAX_RANGE:
        raise UnsupportedError(f"a range of {count:,} values is too long")
    limits.check_table(count)
    return g.constant(first + step * np.arange(count), start.dtype)


def copy_calls(
    source: Operand | None, destination: Operand, loops: Iterable[Axis], fill: float = 0.0
) -> list[KernelCall]:
    """Copy along `loops`, whose `a` steps the source and `c` the destination; or fill."""
    axes = coalesce(loops, at_least=2)
    if any(axis.size == 0 for axis in axes):
        return []
    if axes[-1].a != 1:
        # The kernel transposes in registers when the source runs along the axis before the last.
        axes[:-1] = sorted(axes[:-1], key=lambda axis: axis.a == 1)
    extra, axes = axes[: -constants.CIRCLET_MAX_AXES], axes[-constants.CIRCLET_MAX_AXES :]
    band = SQUARE * math.ceil(BAND_ELEMENTS / axes[-1].size / SQUARE)
    units = math.prod(axis.size for axis in axes[:-2]) * math.ceil(axes[-2].size / band)
    bits = int(to_words(np.array(fill, destination.tensor.dtype), "fill").view(np.uint32))
    kernel = "copy_bytes" if is_byte(destination.tensor) else "copy"
    params = {"rank": len(axes), "band": band, "axis": axes, "fill": bits}

    calls = []
    for index in itertools.product(*(range(axis.size) for axis in extra)):
        read = sum(i * axis.a for i, axis in zip(index, extra, strict=True))
        written = sum(i * axis.c for i, axis in zip(index, extra, strict=True))
        operands = {
            "x": source and Operand(source.tensor, source.offset + read),
            "out": Operand(destination.tensor, destination.offset + written),
        }
        calls.append(KernelCall(kernel, "circlet_copy", params, operands, units))
    return calls


def _loops(shape: Shape, read: Sequence[int], written: Sequence[int]) -> list[Axis]:
    return [Axis(size, a=a, c=c) for size, a, c in zip(shape, read, written, strict=True)]


def _offset(corner: Sequence[int], strides: Sequence[int]) -> int:
    return sum(index * stride for index, stride in zip(corner, strides, strict=True))


def _place(x: Tensor, out: Tensor, out_shape: Shape, corner: Sequence[int]) -> list[KernelCall]:
    """Copy `x` into the box of `out` that starts at `corner`."""
    strides = strides_of(out_shape)
    loops = _loops(x.shape, strides_of(x.shape), strides)
    return copy_calls(Operand(x), Operand(out, _offset(corner, strides)), loops)


def _margins(node: Node) -> list[tuple[int, int]]:
    """A pad's (before, after) for every axis."""
    amounts = list(node.attrs["amounts"])
    return [(0, 0)] * (node.operands[0].rank - len(amounts)) + amounts


class Movement(Primitive):
    def dtype(self, node: Node) -> np.dtype[Any]:
        types = {tensor.dtype for tensor in node.operands}
        require(len(types) == 1, "its inputs have different types")
        return types.pop()


class Gathering(Movement):
    """The output is a strided view of the input."""

    def view(self, node: Node) -> tuple[int, list[int]]:
        """The view's offset and strides."""
        raise NotImplementedError

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        offset, strides = self.view(node)
        loops = _loops(node.output.shape, strides, strides_of(node.output.shape))
        return copy_calls(Operand(node.operands[0], offset), Operand(epilogue.output), loops)


@primitive("transpose")
class Transpose(Gathering):
    traits = Traits(movement="transpose")

    def shape(self, node: Node) -> Shape:
        return tuple(node.operands[0].shape[axis] for axis in node.attrs["permutation"])

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return arrays[0].transpose(node.attrs["permutation"])

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor:
        return g.transpose(dy, np.argsort(node.attrs["permutation"]).tolist())

    def vmap(
        self, g: Builder, node: Node, inputs: Sequence[Tensor], stacked: Sequence[bool]
    ) -> Tensor:
        return g.transpose(inputs[0], [0, *(axis + 1 for axis in node.attrs["permutation"])])

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return node.attrs["permutation"][0] == 0 and node.output.shape[0] % samples == 0

    def rows_read(self, node: Node, axis: int) -> RowsRead | None:
        return [Rows(node.attrs["permutation"][axis] - node.output.rank)]

    def view(self, node: Node) -> tuple[int, list[int]]:
        strides = strides_of(node.operands[0].shape)
        return 0, [strides[axis] for axis in node.attrs["permutation"]]


@primitive("broadcast")
class Broadcast(Gathering):
    def shape(self, node: Node) -> Shape:
        old, new = node.operands[0].shape, tuple(node.attrs["shape"])
        require(broadcast_shape(old, new) == new, f"shape {old} cannot be broadcast to {new}")
        return new

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return np.broadcast_to(arrays[0], node.output.shape)

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor:
        return g.unbroadcast(dy, node.operands[0].shape)

    def vmap(
        self, g: Builder, node: Node, inputs: Sequence[Tensor], stacked: Sequence[bool]
    ) -> Tensor:
        x, _ = g.align_stacked([inputs[0], node.output], [True, False])
        return g.broadcast(x, (x.shape[0], *node.output.shape))

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        x = node.operands[0]
        return x.rank == node.output.rank and x.shape[0] % samples == 0

    def rows_read(self, node: Node, axis: int) -> RowsRead | None:
        return same_rows(node, axis)

    def band_attrs(self, node: Node, band: Band) -> Mapping[str, Any]:
        return {"shape": band.shape}

    def view(self, node: Node) -> tuple[int, list[int]]:
        return 0, strides_of(node.operands[0].shape, node.output.shape)


def _ranges(node: Node, whole: Shape) -> list[range]:
    """A slice's range for every axis."""
    ranges = list(node.attrs["ranges"])
    return [*map(range, whole[: len(whole) - len(ranges)]), *ranges]


def _as_index(ranges: Sequence[range]) -> tuple[slice, ...]:
    return tuple(slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in ranges)


def _sliced_view(ranges: Sequence[range], whole: Shape) -> tuple[int, list[int]]:
    strides = strides_of(whole)
    steps = [r.step * stride for r, stride in zip(ranges, strides, strict=True)]
    return _offset([r.start for r in ranges], strides), steps


@primitive("slice")
class Slice(Gathering):
    """Takes `ranges` of the last axes."""

    def shape(self, node: Node) -> Shape:
        return tuple(map(len, _ranges(node, node.operands[0].shape)))

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return arrays[0][_as_index(_ranges(node, arrays[0].shape))]

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor:
        ranges, whole = node.attrs["ranges"], node.operands[0].shape
        if any(r.step != 1 for r in ranges):
            return g.emit("unslice", dy, ranges=ranges, shape=whole)
        sizes = whole[len(whole) - len(ranges) :]
        return g.pad(dy, [(r.start, n - r.stop) for r, n in zip(ranges, sizes, strict=True)])

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        whole = node.operands[0].shape
        return _ranges(node, whole)[0] == range(whole[0]) and whole[0] % samples == 0

    def rows_read(self, node: Node, axis: int) -> RowsRead | None:
        taken = _ranges(node, node.operands[0].shape)[axis]
        return [Rows(axis, taken.step, before=-taken.start)] if taken.step > 0 else None

    def band_attrs(self, node: Node, band: Band) -> Mapping[str, Any]:
        ranges = _ranges(node, node.operands[0].shape)
        ranges[band.axis] = range(0, band.input_shape[band.axis], ranges[band.axis].step)
        return {"ranges": tuple(ranges[1:])}

    def view(self, node: Node) -> tuple[int, list[int]]:
        whole = node.operands[0].shape
        return _sliced_view(_ranges(node, whole), whole)


@primitive("unslice")
class Unslice(Movement):
    """Puts its input at `ranges` of a zero tensor of `shape`."""

    def shape(self, node: Node) -> Shape:
        return tuple(node.attrs["shape"])

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        whole = np.zeros(node.output.shape, arrays[0].dtype)
        whole[_as_index(_ranges(node, whole.shape))] = arrays[0]
        return whole

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        x, whole = node.operands[0], node.output
        offset, steps = _sliced_view(_ranges(node, whole.shape), whole.shape)
        loops = _loops(x.shape, strides_of(x.shape), steps)
        zeroing = copy_calls(None, Operand(epilogue.output), [Axis(whole.size, c=1)])
        return zeroing + copy_calls(Operand(x), Operand(epilogue.output, offset), loops)


@primitive("pad")
class Pad(Movement):
    def shape(self, node: Node) -> Shape:
        pairs = zip(node.operands[0].shape, _margins(node), strict=True)
        return tuple(size + sum(margin) for size, margin in pairs)

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return np.pad(arrays[0], _margins(node), constant_values=node.attrs["value"])

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor:
        pairs = zip(node.operands[0].shape, _margins(node), strict=True)
        return g.slices(dy, [range(before, before + size) for size, (before, _) in pairs])

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return _margins(node)[0] == (0, 0) and node.output.shape[0] % samples == 0

    def rows_read(self, node: Node, axis: int) -> RowsRead | None:
        return [Rows(axis, before=_margins(node)[axis][0])]

    def band_attrs(self, node: Node, band: Band) -> Mapping[str, Any]:
        margins = _margins(node)
        margins[band.axis] = band.before, band.after
        return {**node.attrs, "amounts": tuple(margins)}

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        x, shape, margins = node.operands[0], node.output.shape, _margins(node)
        strides = strides_of(shape)
        corner = [before for before, _ in margins]
        calls = _place(x, epilogue.output, shape, corner)
        # Each margin spans the input along earlier axes and the output along later ones.
        for axis, (before, after) in enumerate(margins):
            for start, width in ((0, before), (shape[axis] - after, after)):
                box = (*x.shape[:axis], width, *shape[axis + 1 :])
                offset = _offset([*corner[:axis], start], strides[: axis + 1])
                loops = _loops(box, [0] * x.rank, strides)
                destination = Operand(epilogue.output, offset)
                calls += copy_calls(None, destination, loops, node.attrs["value"])
        return calls


@primitive("concatenate")
class Concatenate(Movement):
    def shape(self, node: Node) -> Shape:
        shapes = [tensor.shape for tensor in node.operands]
        axis = len(shapes[0]) + node.attrs["axis"]
        rest = {(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}
        require(len(rest) == 1, f"shapes {shapes} cannot be joined along axis {axis}")
        return (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return np.concatenate(arrays, node.attrs["axis"])

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor:
        axis = node.attrs["axis"]
        sizes = [tensor.shape[axis] for tensor in node.operands]
        return g.slice(dy, axis, sum(sizes[:index]), sum(sizes[: index + 1]))

    def vmap(
        self, g: Builder, node: Node, inputs: Sequence[Tensor], stacked: Sequence[bool]
    ) -> Tensor:
        count = inputs[stacked.index(True)].shape[0]
        pairs = zip(inputs, node.operands, strict=True)
        stacks = [g.broadcast(x, (count, *single.shape)) for x, single in pairs]
        return g.emit(node.op, *stacks, **node.attrs)

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return math.prod(node.output.shape[: node.attrs["axis"]]) % samples == 0

    def rows_read(self, node: Node, axis: int) -> RowsRead | None:
        return None if axis == node.attrs["axis"] else same_rows(node, axis)

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        corner = [0] * node.output.rank
        calls = []
        for x in node.operands:
            calls += _place(x, epilogue.output, node.output.shape, corner)
            corner[node.attrs["axis"]] += x.shape[node.attrs["axis"]]
        return calls


@composite("TRANSPOSE", movement="transpose", keeps_nonnegative=True)
def transpose(g: Builder, x: Tensor, permutation: Tensor) -> Tensor:
    order = [
        axis_from_end(axis, x.rank) + x.rank for axis in g.integers(permutation, "permutation")
    ]
    require(sorted(order) == list(range(x.rank)), f"{order} does not permute shape {x.shape}")
    return g.transpose(x, order)


@composite("PAD", movement="pad", per_axis_inputs=(1,), keeps_nonnegative=True, integer_form="pad")
@composite("PADV2", movement="pad", per_axis_inputs=(1,), integer_form="pad")
def pad(g: Builder, x: Tensor, paddings: Tensor, fill: Tensor | None = None) -> Tensor:
    require(paddings.shape == (x.rank, 2), f"paddings {paddings.shape} do not fit shape {x.shape}")
    amounts = g.integers(paddings, "paddings")
    require(min(amounts, default=0) >= 0, f"paddings {amounts} are negative")
    value = 0.0
    if fill is not None:
        require(fill.size == 1, "its fill value is not a scalar")
        value = g.known(fill, "fill value").item()
    return g.pad(x, zip(amounts[::2], amounts[1::2], strict=True), value)


@composite("CONCATENATION", movement="join", learned_operands="all")
def concatenation(
    g: Builder, first: Tensor, *more: Tensor, axis: int = 0, fused_activation_function: str = "NONE"
) -> Tensor:
    joined = g.concatenate([first, *more], axis)
    return activate(g, joined, fused_activation_function)
