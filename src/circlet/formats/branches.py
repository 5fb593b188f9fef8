"""Giving a model side branches. The weights that they lie beside stay as they are."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from circlet.analysis.branches import Factors, branch_input, factor_names
from circlet.analysis.layers import stored_weight, with_graph
from circlet.analysis.quantized import is_quantized_graph
from circlet.ir import Model, Node, Tensor, constant
from circlet.ir.blocks import Store
from circlet.ir.graph import Names
from circlet.ops.activation import ACTIVATION, activation_of
from circlet.ops.tracing import make_node

DENSE = "FULLY_CONNECTED"


def _follows_onnx(model: Model) -> bool:
    return model.source is not None and model.source.format == "onnx" and not model.restructured


def _dense_layers(model: Model) -> dict[Node, Tensor]:
    graph = model.graph
    found = {node: stored_weight(graph, node.inputs[1]) for node in graph.nodes if node.op == DENSE}
    return {node: weight for node, weight in found.items() if weight}


def _file_obstacles(model: Model, weights: list[Tensor]) -> dict[Tensor, str]:
    if _follows_onnx(model):
        from circlet.formats.onnx.branches import weights_with_places

        placed = weights_with_places(model)
        reason = "the ONNX graph does not read it in a plain MatMul, Gemm or MatMulNBits"
        return {weight: reason for weight in weights if weight.name not in placed}
    from circlet.formats import circle

    if circle.is_too_new_to_rewrite(model):
        return dict.fromkeys(weights, "the file has fields that rewriting it would lose")
    shared = circle.shared_with_other_subgraphs(model)
    return dict.fromkeys(shared, "another signature of the file reads it too, and would get none")


def branch_obstacles(model: Model) -> dict[Tensor, str]:
    """The constants that cannot get a side branch, each with the reason."""
    weights = [tensor for tensor in model.graph.tensors if tensor.is_constant]
    if is_quantized_graph(model.graph):
        return dict.fromkeys(weights, "the model's activations are quantized")
    dense = set(_dense_layers(model).values())
    reason = "it is not the matrix of a dense layer outside a loop"
    others = {weight: reason for weight in weights if weight not in dense or weight.rank != 2}
    return _file_obstacles(model, weights) | others


def _branched(layer: Node, x: Tensor, a: Tensor, b: Tensor, names: Names) -> Iterator[Node]:
    """The layer's activation moves behind the sum."""
    y = layer.output

    def result(part: str, size: int) -> Tensor:
        name = names.claim(f"{y.name}/{part}")
        shape = (*y.shape[:-1], size) if y.shape else ()  # a file need not state it
        return Tensor(name, shape, y.dtype, unknown_axes=y.unknown_axes)

    units = layer.operands[1].shape[0]
    base, narrow = result("base", units), result("lora_a", a.shape[0])
    change = result("lora_b", units)
    attrs = {"keep_num_dims": layer.attrs.get("keep_num_dims", False)}
    yield replace(layer, outputs=(base,), attrs={**layer.attrs, ACTIVATION: "NONE"})
    yield make_node(DENSE, (x, a, None), (narrow,), attrs)
    yield make_node(DENSE, (narrow, b, None), (change,), attrs)
    yield make_node("ADD", (base, change), (y,), {ACTIVATION: activation_of(layer)})


def with_branches(model: Model, branches: Mapping[Tensor, Factors]) -> Model:
    """It takes copies of the factors, which are on disk if they are large."""
    if _follows_onnx(model):
        from circlet.formats.onnx import branches as onnx_branches

        return onnx_branches.with_branches(model, branches)
    store = Store(factor.nbytes for factors in branches.values() for factor in factors)
    stored = {
        weight: [
            constant(store.copy(values), name=name)
            for name, values in zip(factor_names(weight.name), factors, strict=True)
        ]
        for weight, factors in branches.items()
    }
    layers, names = _dense_layers(model), Names(model.graph.tensors)
    nodes: list[Node] = []
    for node in model.graph.nodes:
        if node in layers and layers[node] in stored:
            a, b = stored[layers[node]]
            nodes += _branched(node, branch_input(model.graph, node), a, b, names)
        else:
            nodes.append(node)
    return with_graph(model, replace(model.graph, nodes=tuple(nodes)))
