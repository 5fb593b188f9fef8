"""A classifier's logits for real-valued samples, and their gradient at the input."""

from collections.abc import Iterable

import numpy as np

from circlet.analysis.logits import prediction_of
from circlet.analysis.quantized import is_quantized_graph
from circlet.compiler import Task
from circlet.compiler.graph.vmap import samples_are_independent
from circlet.ir import FLOAT32, Array, Graph, Model, Shape, Tensor
from circlet.kernels import host_target
from circlet.ops import Builder
from circlet.passes.expansion import expand, graph_for_shapes
from circlet.passes.variables import Variables
from circlet.quant.lowering import Simulation
from circlet.runtime.engine import Engine, Planner
from circlet.runtime.interface import Forward, Interface
from circlet.support.errors import UnsupportedError

BATCH = 32


def _in_reals(interface: Interface, sample: Shape) -> Graph:
    """Integer kernels have no gradient, so every layer of a quantized model is simulated."""
    model = interface.model
    if not is_quantized_graph(model.graph):
        return interface.forward((sample,), Variables()).real_part().graph
    shape = model.inputs[0].shape
    graph = graph_for_shapes(model, (shape[: len(shape) - len(sample)] + sample,))
    (given,) = graph.inputs
    simulation = Simulation(changing=frozenset(tensor.name for tensor in graph.producers))
    primitives = expand(graph, {given: Tensor(given.name, given.shape)}, simulation)
    return Forward(primitives, (), can_pad=True).with_real_outputs()


class Scorer:
    """For a model with one input and one output."""

    def __init__(
        self, model: Model, sample: Shape, threads: int | None, memory: int | None
    ) -> None:
        interface = Interface(model)
        graph = _in_reals(interface, sample)
        if not samples_are_independent(graph, interface.file_batch_size):
            raise UnsupportedError("it mixes the samples of a batch")
        prediction = prediction_of(graph, graph.outputs[0], -1)
        file_batch = interface.file_batch_size
        g = Builder(graph.nodes)
        logits = g.reshape(prediction.logits, (file_batch, prediction.logits.size // file_batch))
        if logits.shape[1] == 1:  # one logit for yes stands beside a zero for no
            logits = g.mul(logits, g.constant([[0.0, 1.0]]))
        weights = Tensor("weights", logits.shape)
        total = g.sum(g.mul(logits, weights), [1])
        self._forward = Task(g.graph(graph.inputs, [logits]), file_batch)
        self._backward = Task(
            g.graph([*graph.inputs, weights], [logits, total]),
            file_batch,
            has_loss=True,
            differentiates=True,
            input_gradients=(0,),
        )
        self._engine = Engine(Planner(host_target(threads), BATCH, memory=memory))

    def slope_flops(self) -> float:
        """The work of `slopes` for one sample. A budget that it cannot keep is an error here."""
        self._engine.planner.reserve(self._backward, [self._forward])
        program = Planner(host_target(1), 1).program(self._backward, 1)
        return sum(call.flops for call in program.body) / program.micro_batch

    def logits(self, pieces: Iterable[Array]) -> Array:
        """[sample, class], for all the pieces."""
        batches = ([np.ascontiguousarray(piece, FLOAT32)] for piece in pieces)
        return np.concatenate([self._engine.run(self._forward, each)[0][0] for each in batches])

    def slopes(self, x: Array, weights: Array) -> tuple[Array, Array]:
        """The logits, and for each sample the gradient of their sum under its `weights`."""
        arrays = [np.ascontiguousarray(each, FLOAT32) for each in (x, weights)]
        (logits, gradients), _ = self._engine.run(self._backward, arrays)
        return logits, gradients.reshape(x.shape)


def margins(logits: Array, labels: Array) -> Array:
    """By how much each row's own class leads the best of the others."""
    is_own = np.arange(logits.shape[1]) == labels[:, None]
    return np.asarray(logits[is_own] - np.where(is_own, -np.inf, logits).max(1))


def softmax(logits: Array) -> Array:
    raised = np.exp(logits - logits.max(1, keepdims=True))
    return np.asarray(raised / raised.sum(1, keepdims=True))
