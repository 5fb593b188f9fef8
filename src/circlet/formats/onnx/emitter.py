"""What operator translations build with, and the table that holds them."""

import inspect
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from circlet.ir import FLOAT16, FLOAT32, INT32, Array, Node, Quantization, Tensor, constant
from circlet.ir.graph import Names
from circlet.ir.tensor import Imported, is_stored
from circlet.ops import traits_of
from circlet.ops.builder import Builder
from circlet.ops.reference import evaluate
from circlet.ops.registry import require
from circlet.ops.tracing import Tracer
from circlet.support import limits
from circlet.support.errors import ModelError, UnsupportedError

LARGEST_FOLDED = 1 << 16
FLOAT64 = np.dtype(np.float64)

Operand = Tensor | float
"""A number stands for a scalar of the other operand's type."""

Function = Callable[..., Tensor | Sequence[Tensor | None]]
_Function = TypeVar("_Function", bound=Function)


def _passes_weights_on(op: str) -> bool:
    traits = traits_of(op)
    return traits.rearranges or traits.movement in ("join", "repeat", "gather")


def _could_train(tensor: Tensor) -> bool:
    is_real = tensor.dtype in (FLOAT32, FLOAT16) or tensor.quantization is not None
    return is_stored(tensor) and is_real


def _can_fold(tensor: Tensor) -> bool:
    is_plain = tensor.quantization is None and tensor.packed is None
    return tensor.is_constant and not _could_train(tensor) and is_plain


class Emitter(Tracer):
    """Adds Circle's operators to a graph. What holds neither data nor weights is folded."""

    def __init__(self, inputs: Iterable[Tensor], reserved_names: Iterable[str]) -> None:
        super().__init__()
        self.varying = set(inputs)
        self.producers: dict[Tensor, Node] = {}
        self.label = ""
        """Prefixes the names of new tensors."""
        self.opset = 0
        self.output_count = 1
        """Of the ONNX node in hand, up to the last output that it names."""
        self.unique_name = Names(reserved_names, separator="_").claim
        self._widened: dict[Tensor, Tensor] = {}
        self._shared: dict[Hashable, tuple[Tensor, int]] = {}
        self.folded_from: dict[Tensor, Tensor] = {}
        """For a folded constant, the node's output that it replaces."""
        self.block_weights: dict[tuple[object, ...], Tensor] = {}

    def constant(self, values: ArrayLike, dtype: DTypeLike | None = None, name: str = "") -> Tensor:
        tensor = constant(values, dtype, self.unique_name(name or f"{self.label}/constant"))
        assert tensor.data is not None
        tensor.origin = Imported(tensor.data, stored=False)
        tensor.role = "fixed"  # the file has no place for trained values of it
        return tensor

    def indices(self, values: ArrayLike) -> Tensor:
        wide = np.asarray(values, np.int64)
        require((wide == wide.astype(INT32)).all(), "a size or index is too large")
        return self.constant(wide, INT32)

    def op_all(self, op: str, *inputs: Tensor | None, **attrs: Any) -> tuple[Tensor, ...]:
        operands = [x for x in inputs if x]
        if any(x.dtype == FLOAT64 for x in operands) and all(map(_can_fold, operands)):
            return self._folded_in_float64(op, inputs, attrs)
        outputs = super().op_all(op, *inputs, **attrs)
        node = self.nodes[-1]
        self._record(node)
        if all(map(_can_fold, node.operands)):
            return tuple(self._folded(tensor) for tensor in outputs)
        return outputs

    def quantize(self, x: Tensor, dtype: np.dtype[Any], quantization: Quantization) -> Tensor:
        result = super().op_all("QUANTIZE", x)[0]
        result.dtype, result.quantization = dtype, replace(quantization, rounds_as_onnx=True)
        self._record(self.nodes[-1])
        return result

    def repeat_on_steps(self, node: Node, steps: Mapping[Tensor, Tensor], like: Tensor) -> Tensor:
        """A node that only moves floats, for the quantized tensors that hold those."""
        result = Tensor("", node.output.shape, like.dtype, quantization=like.quantization)
        self.add_node(node.op, [x and steps.get(x, x) for x in node.inputs], [result], **node.attrs)
        self._record(self.nodes[-1])
        return result

    def opaque(self, op: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Add a node that cannot run. Nothing is known about its values."""
        self.add_node(op, inputs, outputs)
        self._record(self.nodes[-1])
        self.varying.update(outputs)

    def alias(self, x: Tensor, name: str) -> Tensor:
        """The same values in a tensor of their own."""
        self.label = name
        return super().op_all("RESHAPE", x, self.indices(x.shape), name=name, new_shape=x.shape)[0]

    def _enter_loop(self, changing: Sequence[Tensor]) -> None:
        super()._enter_loop(changing)
        self.varying.update(changing)

    def _record(self, node: Node) -> None:
        for tensor in node.outputs:
            tensor.name = self.unique_name(f"{self.label}/{node.op}")
            self.producers[tensor] = node
        if not self.varying.isdisjoint(node.inputs):
            self.varying.update(node.outputs)

    def _folded(self, tensor: Tensor) -> Tensor:
        values = self.value(tensor) if tensor.size <= LARGEST_FOLDED else None
        if values is None:
            return tensor
        folded = self.constant(values, tensor.dtype)
        self.folded_from[folded] = tensor
        return folded

    def _folded_in_float64(
        self, op: str, inputs: Sequence[Tensor | None], attrs: Mapping[str, Any]
    ) -> tuple[Tensor, ...]:
        """No kernel takes float64, so the operator is traced in float32 and evaluated wider."""
        wide = {x: self.known(x, "operand") for x in inputs if x and x.dtype == FLOAT64}
        with np.errstate(over="ignore"):
            twins = {x: constant(values, FLOAT32) for x, values in wide.items()}
        g = Builder()
        outputs = g.emit_all(op, [x and twins.get(x, x) for x in inputs], attrs)
        for tensor in outputs:
            limits.check_table(*tensor.shape)
        self.constants_read.update(x for x in inputs if x)
        feeds = {twins[x]: values for x, values in wide.items()}
        results = evaluate(g.graph((), outputs), feeds, FLOAT64)
        return tuple(self.constant(values, values.dtype) for values in results)

    def value(self, tensor: Tensor) -> Array | None:
        if tensor.is_constant:
            self.constants_read.add(tensor)
            return tensor.data
        with np.errstate(all="ignore"):
            return None if tensor in self.varying else super().value(tensor)

    def known(self, tensor: Tensor, meaning: str) -> Array:
        values = self.value(tensor)
        if values is None:
            self.check_not_offline(tensor)
            raise UnsupportedError(f"its {meaning} must not depend on the data")
        return values

    def integers(self, tensor: Tensor, meaning: str) -> list[int]:
        require(tensor.dtype.kind in "iu", f"its {meaning} must be integers, not {tensor.dtype}")
        return [int(value) for value in self.known(tensor, meaning).ravel()]

    def scalar(self, tensor: Tensor) -> float | None:
        """The value, if it is one known number."""
        values = self.value(tensor) if tensor.size == 1 else None
        return None if values is None else float(values.item())

    def operands_of(self, tensor: Tensor | None, op: str) -> list[Tensor]:
        """What `tensor` was computed from, if by that operator."""
        node = self.producers.get(tensor) if tensor else None
        return node.operands if node and node.op == op else []

    def mark(self, tensor: Tensor | None, role: Literal["weight", "bias", "fixed"]) -> None:
        """Give a role to the file's tensors of which `tensor` is a rearrangement."""
        if tensor is None or tensor in self.varying:
            return
        if _could_train(tensor) and (role == "fixed" or tensor.role not in ("fixed", "neutral")):
            # Exporters merge equal tensors, and a statistic must not train as another's scale.
            tensor.role = role
        node = self.producers.get(tensor)
        if node and _passes_weights_on(node.op):
            for operand in node.operands:
                self.mark(operand, role)

    def _like(self, operand: Operand, *others: Operand) -> Tensor:
        if isinstance(operand, Tensor):
            return operand
        dtype = next((other.dtype for other in others if isinstance(other, Tensor)), FLOAT32)
        return self.constant(operand, dtype)

    def binary(self, op: str, a: Operand, b: Operand) -> Tensor:
        left, right = self._like(a, b), self._like(b, a)
        if left.dtype != right.dtype:
            raise ModelError(f"it mixes {left.dtype} and {right.dtype}")
        return self.op(op, left, right)

    def add(self, a: Operand, b: Operand) -> Tensor:
        return self.binary("ADD", a, b)

    def sub(self, a: Operand, b: Operand) -> Tensor:
        return self.binary("SUB", a, b)

    def mul(self, a: Operand, b: Operand) -> Tensor:
        return self.binary("MUL", a, b)

    def div(self, a: Operand, b: Operand) -> Tensor:
        return self.binary("DIV", a, b)

    def scaled(self, x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else self.mul(x, factor)

    def select(self, condition: Tensor, a: Operand, b: Operand) -> Tensor:
        return self.op("SELECT_V2", condition, self._like(a, b), self._like(b, a))

    def cast(self, x: Tensor, dtype: np.dtype[Any]) -> Tensor:
        if x.dtype == dtype:
            return x
        if _could_train(x) and dtype == FLOAT32:
            return self.op("DEQUANTIZE", x)
        if x.data is not None and not (_could_train(x) and dtype.kind == "f"):
            self.constants_read.add(x)
            with np.errstate(all="ignore"):
                return self.constant(x.data.astype(dtype))
        if dtype == FLOAT16:
            return self.cast(x, FLOAT32)
        if dtype == FLOAT64 and (number := self.scalar(x)) is not None:
            return self.constant(np.full(x.shape, number), dtype)
        if dtype.kind == "f" and dtype != FLOAT32:
            raise UnsupportedError(f"it computes in {dtype}")
        return self.op("CAST", x, in_data_type=x.dtype, out_data_type=dtype)

    def shared(self, make: Callable[..., Tensor], *arguments: Hashable) -> Tensor:
        """`make(self, *arguments)`, once for all the layers that ask for it."""
        key = make, *arguments
        if key in self._shared:
            tensor, count = self._shared[key]
            # A loop takes the nodes of its body away again.
            if tensor.is_constant or self.nodes[count - 1 : count] == [self.producers.get(tensor)]:
                return tensor
        tensor = make(self, *arguments)
        self._shared[key] = tensor, len(self.nodes)
        return tensor

    def widened(self, x: Tensor) -> Tensor:
        """A float16 constant in float32, and any other tensor as it is."""
        if x.dtype == FLOAT16 and x not in self._widened:
            self._widened[x] = self.cast(x, FLOAT32)
        return self._widened.get(x, x)

    def unpacked(self, x: Tensor) -> Tensor:
        """A bfloat16 constant in float32, and any other tensor as it is."""
        if x.packed and x not in self._widened:
            self._widened[x] = self.op("DEQUANTIZE", x)
        return self._widened[x] if x.packed else x

    def reshape(self, x: Tensor, shape: Iterable[int]) -> Tensor:
        sizes = tuple(shape)
        if sizes == x.shape:
            return x
        return self.op("RESHAPE", x, self.indices(sizes), new_shape=sizes)

    def unsqueeze(self, x: Tensor, axis: int) -> Tensor:
        return self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))

    def broadcast(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        if x.size == math.prod(shape):
            return self.reshape(x, shape)
        return self.op("BROADCAST_TO", x, self.indices(shape))

    def take(self, x: Tensor, ranges: dict[int, range]) -> Tensor:
        """The positions that `ranges` lists for some axes."""
        spans = [ranges.get(axis, range(size)) for axis, size in enumerate(x.shape)]
        if all(span == range(size) for span, size in zip(spans, x.shape, strict=True)):
            return x
        if not all(spans):
            return self.constant(np.zeros([len(span) for span in spans], x.dtype))
        backward = [axis for axis, span in enumerate(spans) if span[0] > span[-1]]
        spans = [span[::-1] if axis in backward else span for axis, span in enumerate(spans)]
        begin = self.indices([span[0] for span in spans])
        steps = [span.step if len(span) > 1 else 1 for span in spans]
        if set(steps) == {1}:
            x = self.op("SLICE", x, begin, self.indices([len(span) for span in spans]))
        else:
            end = self.indices([span[-1] + 1 for span in spans])
            x = self.op("STRIDED_SLICE", x, begin, end, self.indices(steps))
        for axis in backward:
            x = self.op("REVERSE_V2", x, self.indices([axis]))
        return x

    def split(self, x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
        if len(sizes) == 1 or 0 in sizes:
            ends = np.cumsum(sizes).tolist()
            spans = [range(end - size, end) for size, end in zip(sizes, ends, strict=True)]
            return [self.take(x, {axis: span}) for span in spans]
        operands = (x, self.indices(sizes), self.indices(axis))
        return list(self.op_all("SPLIT_V", *operands, num_splits=len(sizes)))

    def split_evenly(self, x: Tensor, count: int, axis: int) -> list[Tensor]:
        require(x.shape[axis] % count == 0, f"axis {axis} of {x.shape} has no {count} equal parts")
        return self.split(x, [x.shape[axis] // count] * count, axis)

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        parts = [part for part in parts if part.shape[axis]] or parts[:1]
        return parts[0] if len(parts) == 1 else self.op("CONCATENATION", *parts, axis=axis)

    def stack(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len(parts) == 1:
            return self.unsqueeze(parts[0], axis)
        return self.op("PACK", *parts, values_count=len(parts), axis=axis)

    def unstack(self, x: Tensor) -> list[Tensor]:
        if x.shape[0] == 1:
            return [self.reshape(x, x.shape[1:])]
        return list(self.op_all("UNPACK", x, num=x.shape[0], axis=0))

    def pad(self, x: Tensor, amounts: Sequence[tuple[int, int]], value: float = 0) -> Tensor:
        """Negative amounts cut, and may reach into the padding of the other end."""
        added = np.maximum(amounts, 0)
        if added.any() and value == 0:
            x = self.op("PAD", x, self.indices(added))
        elif added.any():
            x = self.op("PADV2", x, self.indices(added), self.constant(value, x.dtype))
        kept = {
            axis: range(max(-before, 0), size - max(-after, 0))
            for axis, (size, (before, after)) in enumerate(zip(x.shape, amounts, strict=True))
        }
        return self.take(x, kept)

    def reduce(self, op: str, x: Tensor, axes: Iterable[int], keep: bool = True) -> Tensor:
        listed = sorted(axes)
        return self.op(op, x, self.indices(listed), keep_dims=keep) if listed else x


def axis_in(axis: int, rank: int) -> int:
    """The axis, counted from the front."""
    require(-rank <= axis < rank, f"axis {axis} does not exist in a tensor of rank {rank}")
    return axis % rank


def along(values: Array, axis: int, rank: int) -> Array:
    """A vector, shaped to broadcast along `axis`."""
    return values.reshape(len(values), *[1] * (rank - axis - 1))


@dataclass(frozen=True)
class Translation:
    """An operator given as `function(emitter, *inputs, **attributes)`."""

    function: Function
    takes_packed: bool = False
    """Whether its inputs may be constants of a type such as int4."""

    @cached_property
    def _attributes(self) -> set[str]:
        parameters = inspect.signature(self.function).parameters.values()
        return {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}

    def apply(
        self, e: Emitter, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any]
    ) -> Sequence[Tensor | None]:
        # A later opset may add an attribute, and ignoring it would change the numbers.
        if unknown := sorted(set(attributes) - self._attributes):
            raise UnsupportedError(f"its attribute {unknown[0]} is not supported")
        result = self.function(e, *inputs, **attributes)
        return [result] if isinstance(result, Tensor) else result


TRANSLATIONS: dict[str, Translation] = {}
"""Outside the standard domain, an operator's name starts with its domain and a dot."""


def translates(*op_types: str, takes_packed: bool = False) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        TRANSLATIONS.update(dict.fromkeys(op_types, Translation(function, takes_packed)))
        return function

    return register
