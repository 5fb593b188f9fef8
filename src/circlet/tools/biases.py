"""Giving dense layers back the biases that the TFLite converter leaves out when they are zeros.

A file does not say whether a bias was dropped or never there, so the layer's place decides.
"""

import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from circlet.analysis.axes import rearranged_input
from circlet.analysis.layers import find_layers, stored_weight, with_graph
from circlet.analysis.quantized import quantized_operands
from circlet.formats.circle import can_gain_tensors, shared_with_other_subgraphs
from circlet.ir import FLOAT32, INT32, Graph, Model, Node, Tensor, constant, is_byte
from circlet.ir.graph import Names
from circlet.ops import traits_of
from circlet.ops.activation import activation_of
from circlet.quant.rounding import bias_scale
from circlet.support.text import first_few
from circlet.training.fit.run_folder import saved_setup
from circlet.training.select.selection import least_trainable, select
from circlet.training.settings import AUTO, Trainable, resolve_settings

log = logging.getLogger("circlet")


def with_restored_biases(
    model: Model, only: Collection[str] | None = None
) -> tuple[Model, list[str]]:
    """A model that computes the same, and the names of its new biases, of which `only` picks."""
    graph = model.graph
    names, biases = Names(graph.tensors), {}
    for node in _layers_that_lost_a_bias(model):
        name = names.claim(f"{node.output.name}/bias")
        if (only is None or name in only) and (bias := _zeros_for(node, name)):
            biases[node] = bias
    if not biases:
        return model, []
    nodes = [
        replace(node, inputs=(*node.inputs[:2], biases[node])) if node in biases else node
        for node in graph.nodes
    ]
    restored = with_graph(model, replace(graph, nodes=tuple(nodes)))
    return restored, [bias.name for bias in biases.values()]


def with_head_and_biases(
    model: Model,
    with_head: Callable[[Model], Model],
    trainable: Trainable | None,
    checkpoint: Path | None,
) -> Model:
    """What a run starts from: the model with its head, and with the lost biases that will train.

    A saved run gets those that it began with. Circle+ settings get none, as in onert.
    """
    if model.settings is not None:
        return with_head(model)

    def start(only: Collection[str] | None) -> tuple[Model, list[str]]:
        # A new head behind a ReLU needs its bias first, and a new head may allow more of them.
        restored, earlier = with_restored_biases(model, only)
        restored, later = with_restored_biases(with_head(restored), only)
        return restored, earlier + later

    with_all, names = start(None)
    if not names:
        return with_all
    if saved := saved_setup(checkpoint) if checkpoint else None:
        # A share of a tensor's channels is named after the tensor.
        wanted = [name for name in names if any(t.startswith(name) for t in saved.trained)]
    else:
        wanted = [tensor.name for tensor in _trained(with_all, trainable) if tensor.name in names]
    if wanted:
        log.info("Restoring the zero biases that the converter left out: %s", first_few(wanted))
    return with_all if wanted == names else start(wanted)[0]


def _trained(model: Model, trainable: Trainable | None) -> Collection[Tensor]:
    if isinstance(trainable, str) and trainable == AUTO:
        trainable = least_trainable(model)
    return select(model, resolve_settings(model, trainable=trainable).trainable, checks=False)


def _layers_that_lost_a_bias(model: Model) -> list[Node]:
    graph = model.graph
    bare = [
        layer.node
        for layer in find_layers(graph)
        if layer.node.op == "FULLY_CONNECTED" and len(layer.node.operands) == 2
        if "bias" not in layer.roles.values()
    ]
    if not bare or not can_gain_tensors(model):
        return []
    varying, shared = graph.downstream_of(graph.inputs), shared_with_other_subgraphs(model)
    return [
        node
        for node in bare
        if node.operands[0] in varying and _owns_its_weights(graph, node, shared)
        if activation_of(node) != "NONE" or _ends_a_layer(graph, node.output, varying)
    ]


def _owns_its_weights(graph: Graph, node: Node, shared: Collection[Tensor]) -> bool:
    """Tied layers, the steps of a loop, and a layer of two signatures must stay alike."""
    tensor: Tensor | None = node.operands[1]
    if stored_weight(graph, tensor) in shared:
        return False
    while tensor and graph.sole_consumer(tensor):
        if tensor.is_constant:
            return True
        tensor = rearranged_input(graph.producers[tensor]) if tensor in graph.producers else None
    return False


def _ends_a_layer(graph: Graph, result: Tensor, varying: Collection[Tensor]) -> bool:
    """Whether it goes only to activations and outputs, as the result of a Keras Dense does.

    What goes into attention, a gate, a sum, a normalization or straight into the next layer is
    often made without a bias, and gains little from one.
    """
    pending, seen = [result], {result}
    while pending:
        for reader in graph.consumers.get(pending.pop(), []):
            traits = traits_of(reader.op)
            is_unary = sum(tensor in varying for tensor in reader.operands) == 1
            is_affine = is_unary and traits.arithmetic in ("shift", "scale")
            if is_affine or traits.movement or traits.changes_precision:
                pending += [tensor for tensor in reader.outputs if tensor not in seen]
                seen.update(reader.outputs)
            elif not (is_unary and (traits.is_elementwise or traits.is_softmax or traits.chooses)):
                return False
    return True


def _zeros_for(node: Node, name: str) -> Tensor | None:
    """In the type that runtimes expect, if there is one."""
    x, weights = node.operands
    zeros = np.zeros(weights.shape[0])
    if x.dtype == FLOAT32:
        return constant(zeros, FLOAT32, name)
    if not quantized_operands(node):
        return None
    bias = constant(zeros, INT32 if is_byte(x) else np.int64, name)
    return replace(bias, quantization=bias_scale(x, weights))
