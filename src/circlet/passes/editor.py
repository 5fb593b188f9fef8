"""Editing a graph in sweeps. A rule looks back from a node and offers new nodes.

Declared shapes are not trusted, but inferred again. An unknown batch size is replaced by a prime
that divides no other size, so that any size shows whether it follows the batch, and an identity
between sizes that holds for the prime holds for every batch. With any other unknown axis, only the
ranks of the tensors that depend on it are reliable.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from circlet.ir import FLOAT32, INT32, Array, Graph, Node, Shape, Tensor, constant
from circlet.ops import COMPOSITES
from circlet.ops.tracing import folded_values, infer_shapes, make_node
from circlet.support.errors import ModelError

OPEN_END = 2**30
"""Converters write a slice without an end as one with a huge end."""

Rule = Callable[["Editor", Node], Tensor | Sequence[Tensor] | None]

SMALL_CONSTANT_BYTES = 256
"""Folding may always produce this much: a node costs about as much in a file."""
OPAQUE_BUT_PURE = ("QUANTIZE", "CUSTOM:FlexErf", "CUSTOM:Erf")
"""Operators that Circlet cannot run, but knows to be elementwise functions."""


class Sizes:
    def __init__(self, batch: int | None = None, unreliable: set[Tensor] | None = None) -> None:
        self.batch = batch
        self._unreliable = unreliable or set()

    def follows_batch(self, size: int) -> bool:
        return bool(self.batch and size and size % self.batch == 0)

    def are_known(self, *tensors: Tensor) -> bool:
        """Whether their shapes are exact, up to the batch size."""
        return self._unreliable.isdisjoint(tensors)

    def are_fixed(self, tensor: Tensor) -> bool:
        return self.are_known(tensor) and not any(map(self.follows_batch, tensor.shape))

    def can_reshape_to(self, shape: Shape) -> bool:
        return sum(map(self.follows_batch, shape)) <= 1

    def derived(self, tensor: Tensor, model: Tensor) -> Tensor:
        if model in self._unreliable:
            self._unreliable.add(tensor)
        return tensor

    def restored(self, graph: Graph) -> Graph:
        """The graph with the batch size back at 1, and marked as unknown."""
        if self.batch is None:
            return graph
        changed = {}
        for tensor in graph.tensors:
            axes = tuple(axis for axis, size in enumerate(tensor.shape) if self.follows_batch(size))
            if axes and not tensor.is_constant:
                shape = list(tensor.shape)
                for axis in axes:
                    shape[axis] //= self.batch
                changed[tensor] = replace(tensor, shape=tuple(shape), unknown_axes=axes)
        return graph.with_tensors(changed)


def _largest_slice_bound(graph: Graph) -> int:
    """A slice clips its bounds, so a batch below them would hide that it cuts larger ones."""
    slices = [node for node in graph.nodes if node.op == "STRIDED_SLICE"]
    bounds = [t.data for node in slices for t in node.operands[1:] if t.data is not None]
    magnitudes = [abs(bound) for array in bounds for bound in array.ravel().tolist()]
    return int(max((bound for bound in magnitudes if bound < OPEN_END), default=0))


def _prime_dividing_none(sizes: set[int], above: int) -> int:
    for n in itertools.count(max(above + 1, 11)):
        is_prime = all(n % divisor for divisor in range(2, math.isqrt(n) + 1))
        if is_prime and all(size % n for size in sizes if size):
            break
    return n


def _probe_batch(
    graph: Graph, shapes: Mapping[Tensor, Shape], without_rule: int
) -> tuple[int, dict[Tensor, Shape]] | None:
    """None unless each size either stays or grows in proportion to the batch."""
    sizes = {size for tensor in graph.tensors for size in shapes.get(tensor, tensor.shape)}
    batch = _prime_dividing_none(sizes, _largest_slice_bound(graph))
    batched = [(batch, *t.shape[1:]) if t.unknown_axes else t.shape for t in graph.inputs]
    probed, failed = infer_shapes(graph, batched)
    if len(failed) != without_rule:
        return None
    for tensor, shape in shapes.items():
        if len(probed[tensor]) != len(shape):
            return None
        if any(new not in (n, n * batch) for n, new in zip(shape, probed[tensor], strict=True)):
            return None
    return batch, probed


def _with_shapes(
    graph: Graph, shapes: Mapping[Tensor, Shape]
) -> tuple[Graph, dict[Tensor, Tensor]]:
    changed = {t: replace(t, shape=shape) for t, shape in shapes.items() if shape != t.shape}
    return graph.with_tensors(changed) if changed else graph, changed


def with_checked_sizes(graph: Graph) -> tuple[Graph, Sizes]:
    open_inputs = [tensor for tensor in graph.inputs if tensor.unknown_axes]
    shapes, failed = infer_shapes(graph, [tensor.shape for tensor in graph.inputs])
    declared = [tensor for node in failed for tensor in node.outputs]
    # An operator without a shape rule is taken at its word only if its inputs are fixed.
    opened = graph.downstream_of(open_inputs)
    doubtful = [t for t in declared if t in opened or t.unknown_axes or not t.shape]

    only_batch_is_open = all(t.unknown_axes == (0,) and t.shape[0] == 1 for t in open_inputs)
    can_probe = bool(open_inputs) and only_batch_is_open and not doubtful
    if can_probe and (probe := _probe_batch(graph, shapes, len(failed))):
        batch, probed = probe
        return _with_shapes(graph, probed)[0], Sizes(batch)

    unreliable = graph.downstream_of([*open_inputs, *doubtful])
    # Placeholders stay as the file has them, unless it has not even the rank.
    shapes = {t: s for t, s in shapes.items() if t not in unreliable or len(s) != t.rank}
    graph, changed = _with_shapes(graph, shapes)
    return graph, Sizes(None, {changed.get(tensor, tensor) for tensor in unreliable})


@dataclass(frozen=True)
class Goal:
    """What the rewritten graph is for."""

    format: str | None = None
    """For a file, circle or tflite. None is the compiler: weights are then never read, and
    work on them stays in the graph as nodes."""
    unread: frozenset[Tensor] = frozenset()
    """Scalars that count as weights, so that a skeleton is rewritten as its whole model is."""
    avoids: Callable[[Node], bool] = lambda node: False
    """Whether the file's runtime could not run a node. A rewrite that needs it is left out."""


class Editor:
    """New nodes go right before the node being visited, so the order stays valid."""

    def __init__(self, graph: Graph, sizes: Sizes, goal: Goal) -> None:
        self.sizes, self.goal = sizes, goal
        self.inputs, self.outputs = graph.inputs, list(graph.outputs)
        self._output_places: dict[Tensor, list[int]] = {}
        for place, tensor in enumerate(graph.outputs):
            self._output_places.setdefault(tensor, []).append(place)
        self._nodes = [replace(node) for node in graph.nodes]
        self._varying = graph.downstream_of(
            [*graph.inputs, *(t for t in graph.tensors if t.is_state)]
        )
        self._producers: dict[Tensor, Node] = {}
        self._readers: dict[Tensor, dict[Node, None]] = {}
        self._new: list[Node] = []
        self._visiting: Node | None = None
        for node in self._nodes:
            self._link(node)

    # Questions

    def producer(self, tensor: Tensor | None, *ops: str) -> Node | None:
        """The node that computes `tensor`, if it is one of `ops` or none are given."""
        node = self._producers.get(tensor) if tensor else None
        return node if node and (not ops or node.op in ops) else None

    def readers(self, tensor: Tensor) -> list[Node]:
        return list(self._readers.get(tensor, ()))

    def is_output(self, tensor: Tensor) -> bool:
        return tensor in self._output_places

    def has_one_reader(self, tensor: Tensor) -> bool:
        return len(self._readers.get(tensor, ())) == 1 and not self.is_output(tensor)

    def private_producer(self, tensor: Tensor | None, *ops: str) -> Node | None:
        """Its producer, if that would die along with the tensor's one reader."""
        node = self.producer(tensor, *ops)
        is_private = node and len(node.outputs) == 1 and self.has_one_reader(node.output)
        return node if is_private else None

    def varies(self, tensor: Tensor) -> bool:
        """Whether it depends on the data."""
        return tensor in self._varying

    def value(self, tensor: Tensor | None) -> Array | None:
        """A plain constant's values. For the compiler, only those of integers and scalars."""
        if tensor is None or tensor.data is None or not tensor.storage.is_word:
            return None
        is_weight = (tensor.dtype == FLOAT32 and tensor.size > 1) or tensor in self.goal.unread
        return None if is_weight and self.goal.format is None else tensor.data

    def integers(self, tensor: Tensor | None) -> list[int] | None:
        values = self.value(tensor)
        return values.ravel().tolist() if values is not None and values.dtype.kind == "i" else None

    def scalar(self, tensor: Tensor | None) -> float | None:
        """The value of a constant whose elements are all equal."""
        values = self.value(tensor)
        if values is None or values.size == 0 or (values != values.flat[0]).any():
            return None
        return float(values.flat[0])

    def can_rework(self, tensor: Tensor) -> bool:
        """Whether arithmetic on this weight costs nothing at run time, and no bytes in a file."""
        if self.goal.format is None:
            return not self.varies(tensor) and tensor.dtype == FLOAT32
        is_cheap = self.has_one_reader(tensor) or tensor.nbytes <= SMALL_CONSTANT_BYTES
        return tensor.dtype == FLOAT32 and self.value(tensor) is not None and is_cheap

    def nodes(self) -> list[Node]:
        return [node for node in self._nodes if self._is_alive(node)]

    def graph(self) -> Graph:
        return Graph(self.inputs, tuple(self.outputs), tuple(self.nodes()))

    # Building

    def constant(self, values: ArrayLike, dtype: DTypeLike = INT32) -> Tensor:
        return constant(values, dtype, f"{self._stem()}/constant")

    def like(self, model: Tensor, shape: Iterable[int] | None = None) -> Tensor:
        """A new tensor of the same type and quantization."""
        shape = model.shape if shape is None else tuple(shape)
        unknown = model.unknown_axes if shape == model.shape else ()
        tensor = Tensor(model.name, shape, model.dtype, quantization=model.quantization)
        tensor.unknown_axes = unknown
        return self.sizes.derived(tensor, model)

    def op(self, op: str, *inputs: Tensor | None, out: Tensor, **attrs: Any) -> Tensor:
        """Add an operator whose result is described by `out`, from `like`."""
        trains = self._visiting is not None and self._visiting.trains
        return self.add(make_node(op, inputs, [out], attrs, trains))[0]

    def redo(
        self,
        node: Node,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor] | None = None,
        **attrs: Any,
    ) -> tuple[Tensor, ...]:
        """Add a copy of `node` on other inputs, with some attributes changed."""
        made = tuple(outputs or map(self.like, node.outputs))
        changed = {**node.attrs, **attrs} if attrs else node.attrs
        return self.add(replace(node, inputs=tuple(inputs), outputs=made, attrs=changed))

    def add(self, node: Node) -> tuple[Tensor, ...]:
        """Add a node; or, where it works on constants of a file, its results."""
        folded = self.folded(node)
        if folded and sum(t.size for t in folded) <= sum(t.size for t in node.operands):
            return folded
        if any(map(self.varies, node.operands)):
            self._varying.update(node.outputs)
        self._link(node)
        self._new.append(node)
        return node.outputs

    def folded(self, node: Node) -> tuple[Tensor, ...] | None:
        """The node's results as constants, with the name and role of the largest input."""
        operands = node.operands
        is_constant = bool(operands) and all(self.value(t) is not None for t in operands)
        if node.op not in COMPOSITES or not is_constant:
            return None
        try:
            # Infinities and NaNs are what a runtime would compute too.
            with np.errstate(all="ignore"):
                results = [constant(values) for values in folded_values(node, node.inputs)]
        except ModelError:
            return None
        are_words = all(tensor.storage.is_word for tensor in (*results, *node.outputs))
        if len(results) != len(node.outputs) or not are_words:
            return None
        largest = max(operands, key=lambda t: (t.dtype == FLOAT32, t.size, t.role != "fixed"))
        return tuple(replace(t, name=largest.name, role=largest.role) for t in results)

    def reshape(self, x: Tensor, shape: Shape, always: bool = False) -> Tensor:
        """`shape` may have one axis that depends on the batch size."""
        if shape == x.shape and not always:
            return x
        target = tuple(-1 if self.sizes.follows_batch(size) else size for size in shape)
        return self.op(
            "RESHAPE", x, self.constant(target), out=self.like(x, shape), new_shape=target
        )

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        """It merges with a transpose that produced `x`."""
        inner = self.producer(x, "TRANSPOSE")
        if inner and (first := self.permutation(inner)):
            x, order = inner.operands[0], [first[axis] for axis in order]
        if list(order) == sorted(order):
            return x
        return self.op("TRANSPOSE", x, self.constant(order), out=self.like_transposed(x, order))

    def like_transposed(self, x: Tensor, order: Sequence[int]) -> Tensor:
        out = self.like(x, [x.shape[axis] for axis in order])
        out.unknown_axes = tuple(i for i, axis in enumerate(order) if axis in x.unknown_axes)
        return out

    def permutation(self, node: Node) -> list[int] | None:
        """A TRANSPOSE's order of axes, if it is valid and the node does nothing else."""
        if node.op != "TRANSPOSE" or len(node.operands) != 2 or not only_moves(node):
            return None
        rank, listed = node.operands[0].rank, self.integers(node.operands[1]) or []
        order = [axis + rank if axis < 0 else axis for axis in listed]
        return order if order and sorted(order) == list(range(rank)) else None

    # Sweeping

    def sweep(self, rules: Mapping[str | None, Sequence[Rule]]) -> int:
        """Offer each node to the rules for its operator, then to those under None.
        Returns how many nodes were replaced."""
        kept, changes = [], 0
        for node in self._nodes:
            if not self._is_alive(node):
                continue
            self._visiting = node
            for rule in (*rules.get(node.op, ()), *rules.get(None, ())):
                result = rule(self, node)
                results = [result] if isinstance(result, Tensor) else result
                can_run_there = not any(map(self.goal.avoids, self._new))
                is_replaced = bool(results and can_run_there and self._replace(node, results))
                new, self._new = self._new, []
                for made in new:
                    self._remove_if_unread(made)
                kept += new
                if is_replaced:
                    changes += 1
                    break
            kept.append(node)
        self._nodes, self._visiting = kept, None
        return changes

    def rewire(self, node: Node, inputs: Sequence[Tensor | None]) -> None:
        """Give a node other inputs of the same values."""
        for tensor in node.operands:
            self._readers[tensor].pop(node, None)
        node.inputs = tuple(inputs)
        self._link(node)

    def _replace(self, node: Node, results: Sequence[Tensor]) -> bool:
        pairs = list(zip(node.outputs, results, strict=True))
        # An output needs a tensor of its own, to carry its name.
        if any(self.is_output(old) and not self._can_become_output(new) for old, new in pairs):
            return False
        for old, new in pairs:
            if self.producer(new) in self._new and not self._readers.get(new):
                new.name, new.origin = old.name, old.origin
                new.unknown_axes = old.unknown_axes
            for reader in self.readers(old):
                self.rewire(reader, [new if tensor is old else tensor for tensor in reader.inputs])
            for place in self._output_places.pop(old, ()):
                self.outputs[place] = new
                self._output_places.setdefault(new, []).append(place)
        self._new = [made for made in self._new if self._is_alive(made)]
        self._remove_if_unread(node)
        return True

    def _can_become_output(self, tensor: Tensor) -> bool:
        return tensor in self._producers and not self.is_output(tensor)

    def _stem(self) -> str:
        return self._visiting.output.name if self._visiting and self._visiting.outputs else ""

    def _link(self, node: Node) -> None:
        self._producers.update(dict.fromkeys(node.outputs, node))
        for tensor in node.operands:
            self._readers.setdefault(tensor, {})[node] = None

    def _is_alive(self, node: Node) -> bool:
        return not node.outputs or self._producers.get(node.output) is node

    def _remove_if_unread(self, first: Node) -> None:
        pending = [first]
        while pending:
            node = pending.pop()
            is_read = any(self._readers.get(t) or self.is_output(t) for t in node.outputs)
            if is_read or not self._is_alive(node) or has_effects(node):
                continue
            for tensor in node.outputs:
                del self._producers[tensor]
            for tensor in node.operands:
                self._readers[tensor].pop(node, None)
            pending += filter(None, map(self.producer, node.operands))

    def remove_dead_nodes(self) -> int:
        before = self.nodes()
        for node in reversed(before):
            self._remove_if_unread(node)
        return len(before) - len(self.nodes())


def has_effects(node: Node) -> bool:
    """Whether it may do more than compute its outputs from its inputs, for all that is known."""
    is_pure = node.op in COMPOSITES or node.op in OPAQUE_BUT_PURE
    return not is_pure or not node.outputs or any(tensor.is_state for tensor in node.operands)


def same_type(a: Tensor, b: Tensor) -> bool:
    """Whether equal bytes mean equal values, wherever in the tensors they lie."""
    if a.dtype != b.dtype or a.packed or b.packed:
        return False
    first, second = a.quantization, b.quantization
    if first is None or second is None:
        return first is second
    pairs = ((first.scale, second.scale), (first.zero_point, second.zero_point))
    return first.scale.size == 1 and all(np.array_equal(x, y) for x, y in pairs)


def only_moves(node: Node) -> bool:
    """Whether its one output holds values of its first input, stored in the same way."""
    x = node.inputs[0] if node.inputs else None
    return x is not None and len(node.outputs) == 1 and same_type(x, node.output)


@dataclass(frozen=True)
class Pass:
    name: str
    summary: str
    run: Callable[[Editor], int]
    """Returns how much it changed."""
    serves_compiler: bool = True


def sweeping(*rules: tuple[Sequence[str] | None, Rule]) -> Callable[[Editor], int]:
    """A pass that offers each node to the rules for its operator; None stands for any."""
    by_op: dict[str | None, list[Rule]] = {}
    for ops, rule in rules:
        keys: Sequence[str | None] = ops if ops else (None,)
        for op in keys:
            by_op.setdefault(op, []).append(rule)
    return lambda editor: editor.sweep(by_op)
