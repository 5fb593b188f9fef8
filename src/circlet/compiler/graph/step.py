"""The graph of one step: a micro-batch forward and backward, then the update."""

from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace

from circlet.compiler.graph.autodiff import differentiate
from circlet.compiler.memory.placement import align
from circlet.compiler.schedule.jobs import find_roots
from circlet.compiler.task import Task
from circlet.ir import Graph, Node, Tensor
from circlet.ops import PRIMITIVES, Builder
from circlet.ops.pooling import MAX_CHOICES
from circlet.support.errors import UnsupportedError
from circlet.support.limits import MAX_ELEMENTS

SMALLEST_WORTHWHILE = 64
"""In values."""


def _hinted_operand(node: Node) -> int | None:
    """The operand of a gradient node for which a mask or the winners' positions would do."""
    if node.op == "pass_between" and node.operands[0].size == node.operands[1].size:
        return 1 if node.operands[0].shape == node.output.shape else None
    if node.op == "max_pool_gradient":
        down, across = node.attrs["window"]
        return 0 if down.taps * across.taps <= MAX_CHOICES else None
    return None


def _replaceable(graph: Graph, forward: Collection[Node]) -> dict[Tensor, list[Node]]:
    """The forward tensors that are kept for nothing but hints, with the nodes that want those."""
    roots, varying = find_roots(graph.nodes), graph.downstream_of(graph.inputs)
    wanting: dict[Tensor, list[Node]] = defaultdict(list)
    needed = {roots.get(tensor, tensor) for tensor in graph.outputs}
    for node in graph.nodes:
        if node in forward or PRIMITIVES[node.op].is_view:
            continue
        hinted = _hinted_operand(node)
        for index, tensor in enumerate(node.operands):
            if index == hinted:
                wanting[roots.get(tensor, tensor)].append(node)
            else:
                needed.add(roots.get(tensor, tensor))
    return {
        tensor: nodes
        for tensor, nodes in wanting.items()
        if tensor in varying
        and tensor not in needed
        and tensor.size >= SMALLEST_WORTHWHILE
        and graph.producers.get(tensor) in forward
    }


def _emit_hint(g: Builder, tensor: Tensor, reader: Node) -> Tensor:
    if reader.op == "pass_between":
        return g.emit("mask", tensor, low=reader.attrs["alpha"], high=reader.attrs["beta"])
    images = g.reshape(tensor, reader.operands[0].shape)
    return g.emit("max_pool_choice", images, **reader.attrs)


def with_early_masks(graph: Graph) -> Graph:
    """A mask that a gradient rule asks for is computed as soon as its tensor is."""
    masks: dict[Tensor, list[Node]] = defaultdict(list)
    nodes = []
    for node in graph.nodes:
        if node.op == "mask_in_range" and node.operands[0] in graph.producers:
            masks[node.operands[0]].append(node)
        else:
            nodes.append(node)
    return replace(graph, nodes=tuple(n for node in nodes for n in (node, *masks[node.output])))


def with_hints(graph: Graph, forward: Collection[Node]) -> Graph:
    """One-bit masks for activations and one-byte positions for max pooling, where they free a
    tensor. Each is computed as soon as its tensor is."""
    wanting = _replaceable(graph, forward)
    g = Builder()
    rewritten: dict[Node, Node] = {}
    for node in graph.nodes:
        g.nodes.append(rewritten.get(node, node))
        g.scope = node.output.name
        hints: dict[Hashable, Tensor] = {}
        for reader in wanting.get(node.output, ()):
            kind = (reader.op, reader.output.shape, *reader.attrs.values())
            hint = hints[kind] = hints.get(kind) or _emit_hint(g, node.output, reader)
            if reader.op == "pass_between":
                inputs = (reader.operands[0], hint)
                rewritten[reader] = replace(reader, op="pass_masked", inputs=inputs, attrs={})
            else:
                inputs = (reader.operands[1], hint)
                rewritten[reader] = replace(reader, op="max_pool_route", inputs=inputs)
    return g.graph(graph.inputs, graph.outputs) if wanting else graph


@dataclass(frozen=True)
class MicroBatchGraph:
    graph: Graph
    data: tuple[Tensor, ...]
    sample_weights: Tensor | None
    outputs: tuple[Tensor, ...]
    losses: Tensor | None
    gradients: tuple[Tensor, ...]
    """One for each weight of the state; accumulated, unless the update is fused."""


def _quantizing_on_entry(graph: Graph) -> Graph:
    """An input that is only quantized needs no room as floats: its port can do that."""
    entering = {
        node: tensor
        for tensor in graph.inputs
        if (node := graph.sole_consumer(tensor)) and node.op == "quantize"
    }
    replaced = {tensor: node.output for node, tensor in entering.items()}
    inputs = tuple(replaced.get(tensor, tensor) for tensor in graph.inputs)
    return Graph(inputs, graph.outputs, tuple(n for n in graph.nodes if n not in entering))


def micro_batch_graph(task: Task, batched: Graph) -> MicroBatchGraph:
    batched = _quantizing_on_entry(batched)
    if not task.has_loss:
        return MicroBatchGraph(batched, batched.inputs, None, batched.outputs, None, ())
    *outputs, losses = batched.outputs
    sample_weights = Tensor("sample weights", losses.shape)
    g = Builder(batched.nodes)
    accumulated, forward = [], set(g.nodes)
    if task.differentiates:
        weights = task.state.weights
        wrt = [*weights, *(batched.inputs[index] for index in task.input_gradients)]
        gradients = differentiate(g, {losses: sample_weights}, wrt)
        for weight, gradient in zip(weights, gradients, strict=False):
            g.scope = weight.name
            accumulated.append(gradient if task.fuses_update else g.emit("accumulate", gradient))
        outputs += gradients[len(weights) :]
    graph = g.graph([*batched.inputs, sample_weights], [*outputs, losses, *accumulated])
    forward.update(node for node in graph.nodes if node.op == "mask_in_range")
    graph = with_hints(with_early_masks(graph), forward)
    return MicroBatchGraph(
        graph, batched.inputs, sample_weights, tuple(outputs), losses, tuple(accumulated)
    )


@dataclass(frozen=True)
class UpdateGraph:
    graph: Graph
    gradients: Tensor
    """Every worker's."""
    squares: Tensor
    """Their total's sum of squares, which is finite only if all of it is."""
    state: Tensor
    schedule: Tensor
    next_state: Tensor | None


def update_graph(task: Task, workers: int, alignment: int) -> UpdateGraph:
    count = task.state.count
    if count > MAX_ELEMENTS:
        raise UnsupportedError(f"{count:,} weights would train, but at most {MAX_ELEMENTS:,} can")
    gradients = Tensor("gradients", (workers, align(4 * count, alignment) // 4))
    state = Tensor("state", (task.state_slots, count))
    schedule = Tensor("schedule", (2,))
    g = Builder()
    g.scope = "optimizer"
    squares = g.sum(g.emit("gather_gradients", gradients, count=task.state.learned), [0])
    next_state = None
    if task.update:
        # Not emitted, since the state as a whole may be larger than a kernel could index.
        next_state = Tensor(g.scope, state.shape)
        inputs = (state, gradients, schedule)
        attrs = {**task.update.attrs, "count": task.state.learned}
        g.nodes.append(Node(task.update.op, inputs, (next_state,), attrs))
    graph = g.graph([gradients, state, schedule], filter(None, [squares, next_state]))
    return UpdateGraph(graph, gradients, squares, state, schedule, next_state)
