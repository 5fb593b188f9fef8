"""Building graphs of primitives, with shapes inferred as nodes are added."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from circlet.ir import BOOL, FLOAT32, INT32, Array, Graph, Node, Shape, Tensor, constant, is_integer
from circlet.ir.state import GIVES_STATE
from circlet.ir.storage import offline_error
from circlet.ops.reference import KnownValues
from circlet.ops.registry import COMPOSITES, PRIMITIVES, require
from circlet.support import limits
from circlet.support.errors import ModelError, UnsupportedError


class Builder:
    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.nodes = list(nodes)
        self._known = KnownValues(self.nodes)
        self.scope = ""
        """Names the tensors that are emitted: the layer that they belong to."""
        self.last_states: dict[Tensor, Tensor] = {}
        """For each state that a recurrent layer started from, the one that it ended in."""

    def graph(self, inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> Graph:
        return Graph(tuple(inputs), tuple(outputs), tuple(self.nodes)).pruned()

    def emit(self, op: str, *inputs: Tensor | None, **attrs: Any) -> Tensor:
        """Add an operator with one output. A composite is decomposed on the spot."""
        return self.emit_all(op, inputs, attrs)[0]

    def emit_all(
        self, op: str, inputs: Sequence[Tensor | None], attrs: Mapping[str, Any]
    ) -> tuple[Tensor, ...]:
        if op in COMPOSITES:
            for tensor in inputs:
                if tensor and not tensor.is_constant:
                    limits.check_runnable(tensor.shape)
            results = COMPOSITES[op].apply(self, inputs, attrs)
            states = (inputs[index] for index in attrs.get(GIVES_STATE, ()))
            return (*results, *(self._last_state(state) for state in states if state))
        record = PRIMITIVES[op]
        node = Node(op, tuple(inputs), (), attrs)
        dtype = record.dtype(node)
        output = Tensor(
            self.scope, record.shape(node), dtype, quantization=record.quantization(node)
        )
        limits.check_runnable(output.shape)
        limits.check_count(len(self.nodes) + 1, limits.MAX_PRIMITIVES, "primitives or more")
        further = (Tensor(self.scope, shape, dtype) for shape in record.further_shapes(node))
        node.outputs = (output, *further)
        self.nodes.append(node)
        return node.outputs

    def take_back(self, start: int) -> list[Node]:
        """Remove the nodes from that position on, and give them."""
        taken = self.nodes[start:]
        del self.nodes[start:]
        self._known.forget_from(start)
        return taken

    def _last_state(self, state: Tensor) -> Tensor:
        for first, last in self.last_states.items():
            node = self.producer(first)
            if first is state or (node and node.op == "reshape" and node.inputs[0] is state):
                return self.reshape(last, state.shape)
        raise UnsupportedError(f"its state {state.name!r} cannot be carried from call to call")

    def producer(self, tensor: Tensor) -> Node | None:
        return self._known.producer(tensor)

    def way_back(self, tensor: Tensor, passes: Callable[[Node], bool]) -> tuple[Tensor, list[Node]]:
        """The tensor's source behind such nodes, by their first inputs, and those in order."""
        nodes: list[Node] = []
        while (node := self.producer(tensor)) and passes(node):
            nodes.insert(0, node)
            tensor = node.operands[0]
        return tensor, nodes

    def value(self, tensor: Tensor) -> Array | None:
        """The tensor's values, if they follow from constants alone."""
        return self._known.value(tensor)

    @property
    def constants_read(self) -> set[Tensor]:
        """Those whose values `value` has given or computed with."""
        return self._known.constants_read

    def check_not_offline(self, tensor: Tensor) -> None:
        if offline := self._known.offline_behind(tensor):
            raise offline_error(offline)

    def known(self, tensor: Tensor, meaning: str) -> Array:
        """The values of an input that decides shapes, and so must be known when compiling."""
        values = self.value(tensor)
        if values is None:
            self.check_not_offline(tensor)
            raise UnsupportedError(f"its {meaning} depends on the data; it must be a constant")
        return values

    def integers(self, tensor: Tensor, meaning: str) -> list[int]:
        require(is_integer(tensor), f"its {meaning} must be integers, not {tensor.dtype}")
        return [int(value) for value in self.known(tensor, meaning).ravel()]

    def axis(self, tensor: Tensor, rank: int) -> int:
        """An input that names one axis, counted from the end."""
        require(tensor.size == 1, "it takes exactly one axis")
        return axis_from_end(self.integers(tensor, "axis")[0], rank)

    def shape_from(self, tensor: Tensor) -> Shape:
        sizes = tuple(self.integers(tensor, "shape"))
        require(min(sizes, default=0) >= 0, f"{sizes} is not a shape")
        return sizes

    def constant(self, values: ArrayLike, dtype: DTypeLike = FLOAT32) -> Tensor:
        try:
            return constant(values, dtype, self.scope)
        except OverflowError:
            raise UnsupportedError(f"it needs a number too large for {np.dtype(dtype)}") from None

    def scalar(self, value: float) -> Tensor:
        return self.constant(value)

    def full(self, shape: Shape, value: float) -> Tensor:
        return self.broadcast(self.scalar(value), shape)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self.emit("add", a, b)

    def sub(self, a: Tensor, b: Tensor) -> Tensor:
        return self.emit("sub", a, b)

    def mul(self, a: Tensor, b: Tensor) -> Tensor:
        return self.emit("mul", a, b)

    def div(self, a: Tensor, b: Tensor) -> Tensor:
        return self.emit("div", a, b)

    def affine(self, x: Tensor, scale: float, shift: float = 0.0) -> Tensor:
        if scale == 1 and shift == 0:
            return x
        return self.emit("affine", x, alpha=scale, beta=shift)

    def clamp(self, x: Tensor, low: float, high: float = math.inf) -> Tensor:
        return self.emit("clamp", x, alpha=low, beta=high)

    def reshape(self, x: Tensor, shape: Iterable[int]) -> Tensor:
        shape = tuple(shape)
        return x if shape == x.shape else self.emit("reshape", x, shape=shape)

    def broadcast(self, x: Tensor, shape: Shape) -> Tensor:
        if x.size == math.prod(shape) and broadcast_shape(x.shape, shape) == shape:
            return self.reshape(x, shape)
        return self.emit("broadcast", x, shape=shape)

    def transpose(self, x: Tensor, permutation: Iterable[int]) -> Tensor:
        permutation = tuple(permutation)
        moved = [axis for axis in permutation if x.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(x, [x.shape[axis] for axis in permutation])
        return self.emit("transpose", x, permutation=permutation)

    def pad(self, x: Tensor, amounts: Iterable[tuple[int, int]], value: float = 0.0) -> Tensor:
        """Pad the last axes by (before, after) each."""
        amounts = tuple(amounts)
        if not any(before or after for before, after in amounts):
            return x
        return self.emit("pad", x, amounts=amounts, value=value)

    def slices(self, x: Tensor, ranges: Iterable[range]) -> Tensor:
        """Take `ranges` of the last axes."""
        # Ranges that take the same indices get the same form.
        ranges = tuple(
            r if len(r) > 1 else range(r[0], r[0] + 1) if r else range(0) for r in ranges
        )
        if ranges == tuple(map(range, x.shape[x.rank - len(ranges) :])):
            return x
        return self.emit("slice", x, ranges=ranges)

    def slice(
        self, x: Tensor, axis: int, start: int | None, stop: int | None, step: int = 1
    ) -> Tensor:
        """x[start:stop:step] along one axis."""
        sizes = x.shape[axis:]
        return self.slices(x, [range(sizes[0])[start:stop:step], *map(range, sizes[1:])])

    def split(self, x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
        ends = itertools.accumulate(sizes)
        return [self.slice(x, axis, end - size, end) for size, end in zip(sizes, ends, strict=True)]

    def reverse(self, x: Tensor, axis: int) -> Tensor:
        return self.slice(x, axis, None, None, -1)

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        return self.emit("concatenate", *parts, axis=axis_from_end(axis, parts[0].rank))

    def keep(self, x: Tensor, test: Tensor, where: bool = True) -> Tensor:
        """`x` where the float 0 or 1 `test` equals `where`, and elsewhere 0, even for a NaN."""
        return self.emit("pass_between", x, test, alpha=where - 0.5, beta=where + 0.5)

    def cast(self, x: Tensor, dtype: DTypeLike, bounds: tuple[int, int] | None = None) -> Tensor:
        """An integer outside `bounds`, or outside the new type, is a fault at run time."""
        dtype = np.dtype(dtype)
        if x.dtype == dtype and bounds is None:
            return x
        if x.dtype == BOOL:
            return self.cast(self.emit("retype", x), dtype)
        if dtype == BOOL:
            return self.emit("NOT_EQUAL", x, self.constant(0, x.dtype))
        require(is_integer(x) or dtype.kind in "iu", f"it needs an integer type, not {dtype}")
        return self.emit("cast", x, dtype=dtype, bounds=bounds)

    def checked_indices(self, indices: Tensor, size: int, at_run_time: bool = False) -> Tensor:
        """Constant indices are checked now; others, if asked, when they are known."""
        require(is_integer(indices), f"its indices are {indices.dtype}, not integers")
        values = self.value(indices)
        if values is None:
            return self.cast(indices, INT32, (0, size - 1)) if at_run_time else indices
        inside = ((values >= 0) & (values < size)).all()
        require(inside, f"its indices reach outside an axis of size {size}")
        return indices

    def take(self, x: Tensor, indices: Tensor | Array, axis: int, batch_dims: int = 0) -> Tensor:
        """As numpy.take, except that the first `batch_dims` axes of both go together."""
        axis %= x.rank
        listed = indices if isinstance(indices, Tensor) else self.constant(indices, INT32)
        listed = self.checked_indices(listed, x.shape[axis])
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        batch, picked = math.prod(before[:batch_dims]), listed.shape[batch_dims:]
        table = (batch, math.prod(before[batch_dims:]), x.shape[axis], math.prod(after))
        flat = self.reshape(listed, (batch, math.prod(picked)))
        return self.reshape(
            self.emit("gather", self.reshape(x, table), flat), before + picked + after
        )

    @staticmethod
    def stretches(shape: Shape, axes: Iterable[int]) -> list[tuple[int, int]]:
        """`axes` as runs (first, last) of neighbours, from the end: a kernel call takes one."""
        left = {axis % len(shape) - len(shape) for axis in axes if shape[axis] != 1}
        runs = []
        while left:
            first = last = max(left)
            while first > min(left) and (first - 1 in left or shape[first - 1] == 1):
                first -= 1
            left -= set(range(first, last + 1))
            runs.append((first, last))
        return runs

    def sum(self, x: Tensor, axes: Iterable[int], scale: float = 1.0) -> Tensor:
        """The scaled sum over `axes`, which stay with size 1."""
        for first, last in self.stretches(x.shape, axes):
            x, scale = self.emit("sum", x, first=first, last=last, scale=scale), 1.0
        return self.affine(x, scale)

    def mean(self, x: Tensor, axes: Iterable[int]) -> Tensor:
        unique = {axis % x.rank for axis in axes}
        count = math.prod(x.shape[axis] for axis in unique)
        return self.sum(x, unique, 1 / count if count else math.nan)

    def unbroadcast(self, gradient: Tensor, shape: Shape) -> Tensor:
        """Sum a gradient down to the shape of the operand that was broadcast."""
        if gradient.size == math.prod(shape):
            return self.reshape(gradient, shape)
        padded = (1,) * (gradient.rank - len(shape)) + shape
        axes = [axis for axis, size in enumerate(padded) if size == 1]
        return self.reshape(self.sum(gradient, axes), shape)

    def align_stacked(self, inputs: Sequence[Tensor], stacked: Sequence[bool]) -> list[Tensor]:
        """Give stacked operands the same rank, so that broadcasting lines their samples up."""
        rank = max(x.rank + (not has) for x, has in zip(inputs, stacked, strict=True))
        return [
            self.reshape(x, (x.shape[0], *[1] * (rank - x.rank), *x.shape[1:])) if has else x
            for x, has in zip(inputs, stacked, strict=True)
        ]


def axis_from_end(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} does not exist in a tensor of rank {rank}")
    return axis % rank - rank


def broadcast_shape(*shapes: Shape) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise ModelError(f"shapes {listed} cannot be broadcast together") from None
