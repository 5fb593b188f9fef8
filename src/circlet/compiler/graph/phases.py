"""Sorting a step's nodes by how often they run: once, once per step, or for each micro-batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from circlet.compiler.graph.step import StepGraph
from circlet.ir import FLOAT32, INT32, Graph, Node, Tensor
from circlet.ir.loop import loop_results
from circlet.ops import PRIMITIVES, Context, Epilogue
from circlet.ops.movement import Gathering
from circlet.ops.narrow import prefers_copy

# What turns a frozen weight into the form that its layer reads.
DEFERRABLE = {
    *("reshape", "transpose", "slice", "concatenate", "pad", "broadcast", "product"),
    *("add", "sub", "mul", "div", "affine"),
}
SMALLEST_DEFERRED = 64
"""In values."""


class FusedNode(NamedTuple):
    """A node, and the following ones that its kernel does on the way out."""

    node: Node
    epilogue: Epilogue

    @property
    def extra_reads(self) -> list[Tensor]:
        e = self.epilogue
        return [tensor for tensor in (e.bias, e.addend, e.gate, e.accumulate) if tensor]

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.epilogue.output, *self.node.outputs[1:])


@dataclass(frozen=True, eq=False)
class Phases:
    step: StepGraph
    on_constants: Sequence[Node]
    """NumPy evaluates these when the Program is bound."""
    on_weights: Sequence[FusedNode]
    on_data: Sequence[FusedNode]
    accumulate: Tensor
    """The flag that is set for all but a worker's first micro-batch."""


def _takes_whole_rows(node: Node) -> bool:
    if node.op != "slice" or any(indices.step != 1 for indices in node.attrs["ranges"]):
        return False
    return node.output.shape[1:] == node.operands[0].shape[1:]


def stretch_of(graph: Graph, tensor: Tensor) -> tuple[Tensor, int]:
    """The tensor of which this one is a stretch, and the value at which that begins."""
    start = 0
    while node := graph.producers.get(tensor):
        record = PRIMITIVES[node.op]
        if isinstance(record, Gathering) and _takes_whole_rows(node):
            start += record.view(node)[0]
        elif not record.is_view:
            break
        tensor = node.operands[0]
    return tensor, start


def lies_in_file(graph: Graph, tensor: Tensor) -> bool:
    """Whether kernels can read a frozen tensor where its file has it."""
    tensor, _ = stretch_of(graph, tensor)
    return tensor.is_constant and (tensor.dtype in (FLOAT32, INT32) or tensor.storage.is_narrow)


def can_fault(node: Node) -> bool:
    return PRIMITIVES[node.op].can_fault(node)


def _can_defer(graph: Graph, node: Node) -> bool:
    if node.op == "dequantize":
        has_kernel = node.operands[0].storage.is_narrow
    elif node.op == "int8_table":
        has_kernel = True
    else:
        has_kernel = node.op in DEFERRABLE and all(t.dtype == FLOAT32 for t in node.operands)
    is_copy = node.output.size >= SMALLEST_DEFERRED and not lies_in_file(graph, node.output)
    return has_kernel and is_copy


def _deferred(graph: Graph, on_constants: list[Node]) -> set[Node]:
    """The nodes on frozen weights that kernels can run whenever their result is wanted."""
    folded_reads: set[Tensor] = set()
    deferred = set()
    for node in reversed(on_constants):
        if node.output not in folded_reads and _can_defer(graph, node):
            deferred.add(node)
        else:
            folded_reads.update(node.operands)
    return deferred


def _widened_to_compose(step: StepGraph, changing: set[Tensor], varying: set[Tensor]) -> set[Node]:
    """What widens a frozen weight only to add a trained change to it, such as LoRA's.

    The sum takes that room in the workspace anyway, so a lasting copy would gain nothing.
    """
    graph, context = step.graph, Context(step.options.target, step.options.policy)
    return {
        node
        for node in graph.nodes
        if node.op == "dequantize"
        and node.output not in changing
        and _can_defer(graph, node)
        and not prefers_copy(node.output, context)
        and all(
            reader.output in changing and reader.output not in varying
            for reader in graph.consumers.get(node.output, ())
        )
    }


def split_phases(step: StepGraph) -> Phases:
    """Where no copies of frozen weights are kept, work on them joins that on the other weights."""
    graph = step.graph
    accumulated = [node.output for node in graph.nodes if node.op == "accumulate"]
    # A loop always runs with the micro-batch, whatever it reads.
    each_time = [*graph.inputs, *accumulated, *loop_results(graph)]
    changing = graph.downstream_of([*each_time, *step.task.state.tensors])
    if not (step.options.policy.keeps_copies or step.options.target.has_flash):
        deferred = _deferred(graph, [node for node in graph.nodes if node.output not in changing])
    else:
        deferred = _widened_to_compose(step, changing, graph.downstream_of(each_time))
    changing.update(node.output for node in deferred)
    # Only a worker can report a fault.
    checked = [node.output for node in graph.nodes if node.output in changing and can_fault(node)]
    varying = graph.downstream_of([*each_time, *checked])

    flag = Tensor("accumulate", (), INT32)
    on_constants: list[Node] = []
    on_weights: list[FusedNode] = []
    on_data: list[FusedNode] = []
    for node in graph.nodes:
        if node.output not in changing:
            on_constants.append(node)
            continue
        epilogue = Epilogue(node.output, accumulate=flag if node.op == "accumulate" else None)
        (on_data if node.output in varying else on_weights).append(FusedNode(node, epilogue))
    return Phases(step, on_constants, on_weights, on_data, flag)
