"""Nodes of Circle's operators: building them, inferring their shapes and folding them.

A composite has no shape rule of its own. It is decomposed on the side, and its primitives answer.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from circlet.ir import INT32, Array, Graph, Node, Shape, Tensor, constant
from circlet.ir.loop import like
from circlet.ir.storage import real_values, stand_in
from circlet.ops.builder import Builder
from circlet.ops.loops import Axes, Results, Step, traced_loop
from circlet.ops.registry import COMPOSITES, require
from circlet.support.errors import ModelError, UnsupportedError


def make_node(
    op: str,
    inputs: Iterable[Tensor | None],
    outputs: Iterable[Tensor],
    attrs: Mapping[str, Any] | None = None,
    trains: bool = False,
) -> Node:
    """A node for outputs that are known already. Attributes left out get their defaults."""
    defaults = COMPOSITES[op].defaults if op in COMPOSITES else {}
    return Node(op, tuple(inputs), tuple(outputs), {**defaults, **(attrs or {})}, trains=trains)


def folded_values(node: Node, constants: Sequence[Tensor | None]) -> list[Array]:
    """What the node gives for these inputs."""
    g = Builder()
    results = g.emit_all(node.op, constants, node.attrs)
    return [np.asarray(g.known(result, "result"), result.dtype) for result in results]


def float_twin(tensor: Tensor) -> Tensor:
    """What stands for a tensor in a shape rule: quantized operators have their float forms'."""
    if tensor.quantization and tensor.data is not None and tensor.size == 1:
        return constant(real_values(tensor))  # it may be a fill value
    is_half_weight = tensor.storage.held == "narrow" and tensor.is_constant
    if tensor.storage.is_word or is_half_weight:
        return stand_in(tensor)
    return Tensor(tensor.name, tensor.shape)


class Inferred(NamedTuple):
    shapes: dict[Tensor, Shape]
    """Of the inputs, and of all that is computed."""
    failures: dict[Node, ModelError]
    """The nodes that were taken at their declared shapes, each with the reason."""


def infer_shapes(graph: Graph, input_shapes: Iterable[Shape]) -> Inferred:
    pairs = zip(graph.inputs, input_shapes, strict=True)
    twins = {tensor: float_twin(replace(tensor, shape=shape)) for tensor, shape in pairs}
    g, failures = Builder(), {}
    for node in graph.nodes:
        operands = [x and (twins.get(x) or float_twin(x)) for x in node.inputs]
        try:
            results = _decomposed(g, node.op, operands, node.attrs)
            require(len(results) == len(node.outputs), f"it has {len(results)} outputs")
        except ModelError as error:
            failures[node], results = error, tuple(map(float_twin, node.outputs))
        twins.update(zip(node.outputs, results, strict=True))
    return Inferred({tensor: twin.shape for tensor, twin in twins.items()}, failures)


def _decomposed(
    g: Builder, op: str, inputs: Sequence[Tensor | None], attrs: Mapping[str, Any]
) -> tuple[Tensor, ...]:
    if op not in COMPOSITES:
        raise UnsupportedError(f"there is no operator {op}")
    return g.emit_all(op, inputs, attrs)


class Tracer:
    """Builds a graph of whole nodes, with shapes and constant values known along the way."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._shadow = Builder()
        self._twins: dict[Tensor, Tensor] = {}
        self._made: dict[Tensor, str] = {}
        """The tensors that were made here, with a stem for a name."""
        self.loop_depth = 0

    def _twin(self, tensor: Tensor) -> Tensor:
        if tensor not in self._twins:
            self._twins[tensor] = stand_in(tensor)
        return self._twins[tensor]

    def constant(self, values: ArrayLike, dtype: DTypeLike | None = None, name: str = "") -> Tensor:
        tensor = constant(values, dtype, name)
        self._made[tensor] = "constant"
        return tensor

    def op(self, op: str, *inputs: Tensor | None, **attrs: Any) -> Tensor:
        """As `op_all`, for an operator with one output."""
        return self.op_all(op, *inputs, **attrs)[0]

    def op_all(
        self, op: str, *inputs: Tensor | None, name: str = "", **attrs: Any
    ) -> tuple[Tensor, ...]:
        self._shadow.scope = name
        results = _decomposed(self._shadow, op, [x and self._twin(x) for x in inputs], attrs)
        outputs = tuple(Tensor(name, result.shape, result.dtype) for result in results)
        self._twins.update(zip(outputs, results, strict=True))
        self._made.update(dict.fromkeys(outputs, op.lower()))
        self.add_node(op, inputs, outputs, **attrs)
        return outputs

    def repeat(self, node: Node, inputs: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
        """What the node gives for other inputs."""
        return self.op_all(node.op, *inputs, **node.attrs)

    def add_node(
        self, op: str, inputs: Iterable[Tensor | None], outputs: Iterable[Tensor], /, **attrs: Any
    ) -> Tensor:
        """For outputs that are known already: nothing is inferred or checked. Gives the first."""
        self.nodes.append(make_node(op, inputs, outputs, attrs))
        return self.nodes[-1].output

    def scan(
        self,
        step: Step,
        carries: Sequence[Tensor],
        sequences: Sequence[Tensor],
        steps: int,
        backward: bool = False,
        axes: Axes = 0,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """As `loops.scan`, for a step that adds whole nodes. They become the body of a SCAN."""

        def trace(befores: list[Tensor], parts: list[Tensor]) -> tuple[Sequence[Node], Results]:
            start = len(self.nodes)
            self._enter_loop([*befores, *parts])
            results = step(befores, parts)
            body = self.nodes[start:]
            del self.nodes[start:]
            return body, results

        closed = traced_loop(trace, carries, sequences, steps, backward, axes, "").closed("SCAN")
        if not closed:
            return [], []
        *invariant, loop = closed
        self.nodes += invariant
        outputs = self.op_all("SCAN", *loop.inputs, **loop.attrs)
        return list(outputs[: len(carries)]), list(outputs[len(carries) :])

    def _enter_loop(self, changing: Sequence[Tensor]) -> None:
        """These stand for what differs from step to step."""
        self._twins.update({tensor: like(tensor) for tensor in changing})

    def reshape(self, x: Tensor, shape: Iterable[int]) -> Tensor:
        sizes = tuple(shape)
        if sizes == x.shape:
            return x
        return self.op("RESHAPE", x, self.constant(sizes, INT32), name=x.name)

    def transpose(self, x: Tensor, order: Iterable[int]) -> Tensor:
        axes = list(order)
        if axes == list(range(x.rank)):
            return x
        return self.op("TRANSPOSE", x, self.constant(axes, INT32))

    def move_axis(self, x: Tensor, source: int, destination: int) -> Tensor:
        order = [axis for axis in range(x.rank) if axis != source % x.rank]
        order.insert(destination % x.rank, source % x.rank)
        return self.transpose(x, order)

    def value(self, tensor: Tensor) -> Array | None:
        """The tensor's values, if they depend only on constants and shapes."""
        return self._shadow.value(self._twin(tensor))

    @property
    def constants_read(self) -> set[Tensor]:
        return self._shadow.constants_read

    def check_not_offline(self, tensor: Tensor) -> None:
        self._shadow.check_not_offline(self._twin(tensor))

    def graph(self, inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> Graph:
        """The nodes that the outputs need. Tensors made here get unique names."""
        graph = Graph(tuple(inputs), tuple(outputs), tuple(self.nodes)).pruned()
        taken = {tensor.name for tensor in graph.tensors if tensor not in self._made} | {""}
        for number, tensor in enumerate(dict.fromkeys([*graph.outputs, *graph.tensors])):
            if tensor in self._made:
                while tensor.name in taken:
                    tensor.name = f"{tensor.name or self._made[tensor]}_{number}"
                taken.add(tensor.name)
        return graph
