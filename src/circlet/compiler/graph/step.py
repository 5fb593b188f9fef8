"""The graph of one step, and the stages that build it from a task's forward pass."""

from dataclasses import dataclass, replace

from circlet.compiler.bands.choice import BandChoice
from circlet.compiler.bands.rewrite import banded
from circlet.compiler.batching import outgrows_cache
from circlet.compiler.graph.autodiff import differentiate
from circlet.compiler.graph.cut import handed_out
from circlet.compiler.graph.gates import with_gates
from circlet.compiler.graph.stand_ins import delayed, without_stand_ins
from circlet.compiler.graph.vmap import vmap
from circlet.compiler.loops.arrangement import arranged
from circlet.compiler.loops.token_loss import with_chunked_losses
from circlet.compiler.options import CompileOptions
from circlet.compiler.task import Task
from circlet.ir import Graph, Node, Tensor
from circlet.ir.loop import has_loops, needed_nodes
from circlet.ops import Builder, Context


@dataclass(frozen=True, eq=False)
class StepGraph:
    """What a worker does with one micro-batch, and what its inputs and outputs stand for."""

    task: Task
    options: CompileOptions
    graph: Graph
    sample_weights: Tensor | None = None
    """The last input, if there is a loss."""
    losses: Tensor | None = None
    gradients: tuple[Tensor, ...] = ()
    """One for each weight of the state; accumulated, unless the update is fused."""
    forward: frozenset[Node] = frozenset()
    """The nodes that were there before autodiff."""

    @property
    def context(self) -> Context:
        """For a worker's nodes."""
        options = self.options
        is_cold = outgrows_cache(self.task, options)
        return Context(options.worker_target, options.policy, outgrows_cache=is_cold)

    @property
    def data(self) -> tuple[Tensor, ...]:
        return self.graph.inputs[: len(self.task.graph.inputs)]

    @property
    def learning(self) -> list[Tensor]:
        """The tensors whose gradients are wanted."""
        inputs = (self.graph.inputs[index] for index in self.task.input_gradients)
        return [*self.task.state.tensors, *inputs] if self.task.differentiates else []

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """Those for the caller. The losses and the gradients follow them in the graph's."""
        return self.graph.outputs[: -1 - len(self.gradients)] if self.losses else self.graph.outputs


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


def stack_micro_batch(step: StepGraph) -> StepGraph:
    """If some node cannot take a stack, each micro-batch is one file batch, and there are more."""
    options, (file_batches, _, rounds) = step.options, step.options.batching
    if not step.task.differentiates:
        nodes = without_stand_ins(step.graph.nodes, step.graph.outputs)
        step = replace(step, graph=replace(step.graph, nodes=tuple(nodes)))
    graph = vmap(step.graph, file_batches)
    if graph is None:
        graph = step.graph
        batching = options.batching._replace(file_batches=1, rounds=rounds * file_batches)
        options = replace(options, batching=batching)
    return replace(step, options=options, graph=_quantizing_on_entry(graph))


def arrange_loops(step: StepGraph) -> StepGraph:
    graph = step.graph
    if has_loops(graph):
        graph = arranged(graph, step.options.policy.cuts_loops)
    return replace(step, graph=with_chunked_losses(graph, step.learning, step.options))


def append_backward_pass(step: StepGraph) -> StepGraph:
    task, forward = step.task, step.graph
    if not task.has_loss:
        return step
    *outputs, losses = forward.outputs
    sample_weights = Tensor("sample weights", losses.shape)
    g = Builder(forward.nodes)
    kept = []
    if task.differentiates:
        weights = task.state.tensors
        gradients = differentiate(g, {losses: sample_weights}, step.learning)
        for weight, gradient in zip(weights, gradients, strict=False):
            g.scope = weight.name
            kept.append(gradient if task.fuses_update else g.emit("accumulate", gradient))
        outputs += gradients[len(weights) :]
    results = (*outputs, losses, *kept)
    computed = {tensor for node in g.nodes[: len(forward.nodes)] for tensor in node.outputs}
    nodes = without_stand_ins(g.nodes, results)
    early = frozenset(Graph((), forward.outputs, tuple(nodes)).pruned().nodes)
    late = {node for node in nodes if node.output in computed and node not in early}
    if step.options.target.runs_here and step.options.policy.keeps_copies:  # reals may live longer
        nodes = list(needed_nodes(with_gates(nodes, late), results))
    return replace(
        step,
        graph=Graph((*forward.inputs, sample_weights), results, tuple(delayed(nodes, late))),
        sample_weights=sample_weights,
        losses=losses,
        gradients=tuple(kept),
        forward=early,
    )


def band_choice(step: StepGraph) -> BandChoice:
    task, graph, features = step.task, step.graph, handed_out(step.task, step.options)
    if not task.differentiates:
        return BandChoice(graph, (), features)
    return BandChoice(graph, [*step.learning, *filter(None, [step.sample_weights])], features)


def run_in_bands(step: StepGraph) -> StepGraph:
    limit = step.options.policy.band_limit
    if limit is None:
        return step
    return replace(step, graph=banded(step.graph, band_choice(step).within(limit)))
