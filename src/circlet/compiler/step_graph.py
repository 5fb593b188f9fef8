"""The graph of one step: a micro-batch forward and backward, then the update."""

from dataclasses import dataclass

from circlet.compiler.autodiff import differentiate
from circlet.compiler.placement import align
from circlet.compiler.saving import with_early_masks, with_hints
from circlet.compiler.task import Task
from circlet.errors import UnsupportedError
from circlet.ir import Graph, Node, Tensor
from circlet.limits import MAX_ELEMENTS
from circlet.ops import Builder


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


def micro_batch_graph(task: Task, widened: Graph) -> MicroBatchGraph:
    widened = _quantizing_on_entry(widened)
    if not task.has_loss:
        return MicroBatchGraph(widened, widened.inputs, None, widened.outputs, None, ())
    *outputs, losses = widened.outputs
    sample_weights = Tensor("sample weights", losses.shape)
    g = Builder(widened.nodes)
    accumulated, forward = [], set(g.nodes)
    if task.differentiates:
        weights = task.state.weights
        wrt = [*weights, *(widened.inputs[index] for index in task.input_gradients)]
        gradients = differentiate(g, {losses: sample_weights}, wrt)
        for weight, gradient in zip(weights, gradients, strict=False):
            g.scope = weight.name
            accumulated.append(gradient if task.fuses_update else g.emit("accumulate", gradient))
        outputs += gradients[len(weights) :]
    graph = g.graph([*widened.inputs, sample_weights], [*outputs, losses, *accumulated])
    forward.update(node for node in graph.nodes if node.op == "mask_in_range")
    graph = with_hints(with_early_masks(graph), forward)
    return MicroBatchGraph(
        graph, widened.inputs, sample_weights, tuple(outputs), losses, tuple(accumulated)
    )


@dataclass(frozen=True)
class UpdateGraph:
    graph: Graph
    gradients: Tensor
    """Every lane's."""
    squares: Tensor
    """Their total's sum of squares, which is finite only if all of it is."""
    state: Tensor
    schedule: Tensor
    next_state: Tensor | None


def update_graph(task: Task, lanes: int, alignment: int) -> UpdateGraph:
    count = task.state.count
    if count > MAX_ELEMENTS:
        raise UnsupportedError(f"{count:,} weights would train, but at most {MAX_ELEMENTS:,} can")
    gradients = Tensor("gradients", (lanes, align(4 * count, alignment) // 4))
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
