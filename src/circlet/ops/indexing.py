"""Looking up and scattering by index. An index out of range is an error, never a stray access."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from circlet.ir import FLOAT32, INT32, Array, Node, Shape, Tensor, is_integer
from circlet.kernels import Axis, KernelCall, coalesce, constants, strides_of
from circlet.ops import narrow
from circlet.ops.builder import Builder, axis_from_end, broadcast_shape
from circlet.ops.dense import transposed_from
from circlet.ops.product_loops import visited
from circlet.ops.quantized import dequantize
from circlet.ops.registry import Context, Epilogue, Fusion, Primitive, composite, primitive, require
from circlet.ops.stored import form_of, widened
from circlet.support.errors import UnsupportedError


def _batch_axes(table: Shape, indices: Shape) -> list[Axis]:
    """Their `a` steps the table, and their `b` the indices."""
    batch = broadcast_shape(table[:-3], indices[:-1])
    in_table = strides_of(table, (*batch, *table[-3:]))
    in_indices = strides_of(indices, (*batch, indices[-1]))
    return list(map(Axis, batch, in_table, in_indices))


def _params(table: Shape, indices: Shape) -> dict[str, Any]:
    axes = coalesce(_batch_axes(table, indices), constants.CIRCLET_PRODUCT_AXES)
    if len(axes) > constants.CIRCLET_PRODUCT_AXES:
        raise UnsupportedError("a look-up broadcasts over too many separate axes")
    sizes = dict(zip(("outer", "rows", "inner"), table[-3:], strict=True))
    return {"batch": axes, "count": indices[-1], "tables": math.prod(table[:-2]), **sizes}


def _positions(table: Shape, indices: Array) -> tuple[Array, ...]:
    """NumPy's index for the rows that are looked up."""
    leading = np.indices(table[:-2], sparse=True)
    return (*(axis[..., None] for axis in leading), indices[..., None, :])


def _with_leading_axes(g: Builder, node: Node, x: Tensor, is_stack: bool, own: int) -> Tensor:
    """A stack's axis must come before all of the node's leading ones, not broadcast with them."""
    missing = node.output.rank - 3 - (x.rank - 1 - own)
    return g.reshape(x, (x.shape[0], *[1] * missing, *x.shape[1:])) if is_stack else x


@primitive("gather")
class Gather(Primitive):
    """table[..., outer, row, inner] at indices[..., count]. The leading axes broadcast."""

    def shape(self, node: Node) -> Shape:
        table, indices = (tensor.shape for tensor in node.operands)
        return (*broadcast_shape(table[:-3], indices[:-1]), table[-3], indices[-1], table[-1])

    def dtype(self, node: Node) -> np.dtype[Any]:
        return node.operands[0].dtype

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return np.asarray(arrays[0][_positions(arrays[0].shape, arrays[1])])

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor:
        return g.emit("scatter", dy, node.operands[1], shape=node.operands[0].shape)

    def vmap(
        self, g: Builder, node: Node, inputs: Sequence[Tensor], stacked: Sequence[bool]
    ) -> Tensor:
        table = _with_leading_axes(g, node, inputs[0], stacked[0], own=3)
        indices = _with_leading_axes(g, node, inputs[1], stacked[1], own=1)
        return g.emit(node.op, table, indices, **node.attrs)

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        batch, outer, count, _ = node.output.shape
        if not varies[0] and batch == outer == 1:
            return count % samples == 0
        return (batch if varies[1] else batch * outer) % samples == 0

    def can_fault(self, node: Node) -> bool:
        return True

    def legalize(self, g: Builder, node: Node, context: Context) -> Tensor | None:
        """A narrow table is never widened whole, whatever room there is."""
        table, indices = node.operands
        if context.spares_weights and (rows := _from_columns(g, node)):
            return rows
        weight = narrow.narrow_weight(g, table, context)
        walk = weight and _over_stored(weight, table.shape, indices.shape)
        if not (weight and walk):
            return None
        return g.emit("narrow_gather", indices, *weight.operands, shape=node.output.shape, **walk)

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        table, indices = node.operands
        operands = {
            "table": table,
            "indices": indices,
            "out": epilogue.output,
            "fault": context.fault,
        }
        rows = math.prod(node.output.shape[:-1])
        return [
            KernelCall(
                "gather", "circlet_gather", _params(table.shape, indices.shape), operands, rows
            )
        ]


def _from_columns(g: Builder, node: Node) -> Tensor | None:
    """The look-up in a table that its file holds transposed, as one tied to an output layer."""
    table, indices = node.operands
    source = g.producer(table)
    matrix = source.operands[0] if source and source.op == "reshape" else table
    stored = transposed_from(g, matrix)
    if stored is None or table.shape[-2:] != matrix.shape:
        return None
    width, count = stored.shape[0], indices.size
    columns = g.reshape(stored, (1, *stored.shape, 1))
    picked = g.emit("gather", columns, g.reshape(indices, (1, count)))
    rows = g.transpose(g.reshape(picked, (width, count)), (1, 0))
    return g.emit("reshape", rows, shape=node.output.shape)


def _over_stored(
    weight: narrow.NarrowWeight, table: Shape, indices: Shape
) -> dict[str, Any] | None:
    """The attributes of a `narrow_gather`, if the kernel can walk the stored values so."""
    outer, rows, inner = table[-3:]
    batch = [Axis(size, a=b, b=a) for size, a, b, _ in _batch_axes(table, indices)]
    nests = [*batch, Axis(outer, b=rows * inner)], [Axis(rows, b=inner)], [Axis(inner, b=1)]
    if (found := weight.locate(0, *nests)) is None:
        return None
    offset, (lists, down, along) = found
    row = coalesce((axis for axis, _ in down), at_least=1)
    walk = {
        "lists": coalesce((axis for axis, _ in lists), constants.CIRCLET_MAX_AXES),
        "inner": narrow.with_scale_strides(along, constants.CIRCLET_PRODUCT_AXES),
    }
    sizes = len(walk["lists"]), len(row), len(walk["inner"])
    if sizes != (constants.CIRCLET_MAX_AXES, 1, constants.CIRCLET_PRODUCT_AXES):
        return None
    return {**walk, "offset": offset, "rows": rows, "row_stride": row[0].b, "count": indices[-1]}


@primitive("narrow_gather")
class NarrowGather(Primitive):
    """(indices, a frozen table as it is stored, its scales if it has any). Gives float32 rows."""

    def shape(self, node: Node) -> Shape:
        return tuple(node.attrs["shape"])

    def dtype(self, node: Node) -> np.dtype[Any]:
        return FLOAT32

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        attrs, table = node.attrs, widened(node.operands[1], *arrays[1:]).ravel()
        listed = np.add.outer(visited(attrs["lists"], "a"), np.arange(attrs["count"]))
        starts = visited(attrs["lists"], "b")[:, None] + attrs["offset"]
        starts = starts + arrays[0].ravel()[listed].astype(np.intp) * attrs["row_stride"]
        rows = table[np.add.outer(starts, visited(attrs["inner"], "b"))]
        return np.asarray(rows.reshape(node.output.shape))

    def can_fault(self, node: Node) -> bool:
        return True

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        params = {**node.attrs, "form": form_of(node.operands[1])}
        rows = math.prod(params.pop("shape")[:-1])
        operands = dict(zip(("indices", "table", "scales"), node.operands, strict=False))
        placed = {**operands, "out": epilogue.output, "fault": context.fault}
        return [KernelCall(node.op, "circlet_narrow_gather", params, placed, rows)]


@primitive("scatter")
class Scatter(Primitive):
    """Adds rows into a zero table of `shape`: the transpose of `gather`."""

    def shape(self, node: Node) -> Shape:
        return tuple(node.attrs["shape"])

    def dtype(self, node: Node) -> np.dtype[Any]:
        return FLOAT32

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        table = np.zeros(node.output.shape, arrays[0].dtype)
        np.add.at(table, _positions(table.shape, arrays[1]), arrays[0])
        return table

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor:
        return g.emit("gather", dy, node.operands[1])

    def vmap(
        self, g: Builder, node: Node, inputs: Sequence[Tensor], stacked: Sequence[bool]
    ) -> Tensor:
        count = inputs[stacked.index(True)].shape[0]
        rows = g.broadcast(inputs[0], (count, *node.operands[0].shape))
        indices = _with_leading_axes(g, node, inputs[1], stacked[1], own=1)
        return g.emit(node.op, rows, indices, shape=(count, *node.output.shape))

    def can_fault(self, node: Node) -> bool:
        return True

    def fusions(self, node: Node) -> frozenset[Fusion]:
        return frozenset({"accumulate"})

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        (rows, indices), shape = node.operands, node.output.shape
        operands = {"rows": rows, "indices": indices, "fault": context.fault, **epilogue.operands()}
        params = _params(shape, indices.shape)
        return [KernelCall("scatter", "circlet_gather", params, operands, shape[-2], rows.size)]


def _table(g: Builder, x: Tensor) -> Tensor:
    is_narrow = x.quantization or x.blocks or (x.dtype.kind == "f" and x.dtype != FLOAT32)
    return dequantize(g, x) if is_narrow else x


@composite("GATHER", roles={0: "weight"}, linear="lookup", movement="gather")
def gather(g: Builder, x: Tensor, indices: Tensor, *, axis: int = 0, batch_dims: int = 0) -> Tensor:
    along = axis_from_end(axis, x.rank) + x.rank
    batch_dims += indices.rank if batch_dims < 0 else 0
    fits = 0 <= batch_dims <= along and x.shape[:batch_dims] == indices.shape[:batch_dims]
    require(fits, f"{x.shape} and {indices.shape} do not share {batch_dims} batch axes")
    return g.take(_table(g, x), indices, along, batch_dims)


@composite("EMBEDDING_LOOKUP", roles={1: "weight"}, linear="lookup", movement="gather")
def embedding_lookup(g: Builder, indices: Tensor, table: Tensor) -> Tensor:
    require(table.rank >= 2, f"its table has the shape {table.shape}")
    return g.take(_table(g, table), indices, 0)


def _flat_indices(g: Builder, indices: Tensor, shape: Shape) -> Tensor:
    """One index for each tuple along the last axis of `indices`."""
    fits = is_integer(indices) and indices.rank and 1 <= indices.shape[-1] <= len(shape)
    require(fits, f"indices {indices.shape} do not fit shape {shape}")
    shape = shape[: indices.shape[-1]]
    terms = []
    for axis, size in enumerate(shape):
        part = g.checked_indices(g.slice(indices, -1, axis, axis + 1), size, at_run_time=True)
        terms.append(g.mul(g.cast(part, INT32), g.constant(math.prod(shape[axis + 1 :]), INT32)))
    return g.reshape(functools.reduce(g.add, terms), indices.shape[:-1])


@composite("GATHER_ND", movement="gather")
def gather_nd(g: Builder, x: Tensor, indices: Tensor) -> Tensor:
    flat, depth = _flat_indices(g, indices, x.shape), indices.shape[-1]
    rows = g.reshape(_table(g, x), (math.prod(x.shape[:depth]), *x.shape[depth:]))
    return g.take(rows, flat, 0)


@composite("SCATTER_ND")
def scatter_nd(g: Builder, indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    """Float32 only."""
    if updates.dtype != FLOAT32:
        raise UnsupportedError(f"scattering {updates.dtype} is not supported")
    sizes = g.shape_from(shape)
    flat, depth = _flat_indices(g, indices, sizes), indices.shape[-1]
    require(updates.shape == flat.shape + sizes[depth:], f"updates {updates.shape} do not fit")
    inner = math.prod(sizes[depth:])
    rows, listed = g.reshape(updates, (1, 1, flat.size, inner)), g.reshape(flat, (1, flat.size))
    table = g.emit("scatter", rows, listed, shape=(1, 1, math.prod(sizes[:depth]), inner))
    return g.reshape(table, sizes)


@composite("ONE_HOT")
def one_hot(
    g: Builder, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor, *, axis: int = -1
) -> Tensor:
    require(depth.size == on.size == off.size == 1, "its depth and values are not scalars")
    require(is_integer(indices), f"its indices are {indices.dtype}")
    along = axis_from_end(axis, indices.rank + 1) + indices.rank + 1
    zero, one = (g.constant(value, INT32) for value in (0, 1))
    classes = g.emit("RANGE", zero, g.cast(depth, INT32), one)
    spread = g.reshape(indices, (*indices.shape[:along], 1, *indices.shape[along:]))
    classes = g.reshape(classes, (classes.size, *[1] * (indices.rank - along)))
    is_hot = g.emit("EQUAL", g.cast(spread, INT32), classes)
    return g.emit("SELECT_V2", is_hot, g.reshape(on, ()), g.reshape(off, ()))
