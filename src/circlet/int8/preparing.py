"""The float model that is calibrated: float32 weights, optimized, in the operators of its file."""

from dataclasses import replace

from circlet.errors import ModelError
from circlet.formats.circle.adapting import adapt
from circlet.ir import FLOAT32, Graph, Model, Node, Tensor, constant
from circlet.ir.model import check_is_model
from circlet.ir.offline import require_weights
from circlet.ir.storage import holds_reals, real_values
from circlet.ops.layers import with_graph
from circlet.passes.optimize import optimize

HYBRID_OPTION = "asymmetric_quantize_inputs"


def check_quantizable(model: Model) -> None:
    check_is_model(model)
    require_weights(model)
    varying = model.graph.downstream_of(model.inputs)
    for tensor in model.graph.tensors:
        if tensor in varying and tensor.quantization and tensor.dtype.kind != "f":
            raise ModelError(
                f"{model.label} is quantized already ({tensor.name!r} is {tensor.dtype}); "
                "quantize the float model that it was made from"
            )


def _widened(tensor: Tensor) -> Tensor:
    return replace(constant(real_values(tensor), FLOAT32, tensor.name), role=tensor.role)


def _without_hybrid_form(node: Node) -> Node:
    attrs = {name: value for name, value in node.attrs.items() if name != HYBRID_OPTION}
    return replace(node, attrs=attrs, origin=None)


def _with_float_weights(graph: Graph) -> Graph:
    narrow = [t for t in graph.tensors if t.is_constant and holds_reals(t) and t.dtype != FLOAT32]
    widened = {tensor: _widened(tensor) for tensor in narrow}
    nodes = []
    for node in graph.nodes:
        if widened.keys().isdisjoint(node.operands):
            nodes.append(node)
        elif node.op == "DEQUANTIZE":
            widened[node.output] = widened[node.operands[0]]
        else:
            nodes.append(_without_hybrid_form(node))
            # Whatever moves narrow weights about now moves float32.
            for output in node.outputs:
                if holds_reals(output) and output.dtype != FLOAT32:
                    widened[output] = replace(output, dtype=FLOAT32, quantization=None, origin=None)
    return replace(graph, nodes=tuple(nodes)).with_tensors(widened) if widened else graph


def prepared(model: Model, format_name: str) -> Model:
    widened = with_graph(model, _with_float_weights(model.graph).pruned())
    # Adapting may spell operators out, and the tensors between their parts need ranges too.
    return adapt(optimize(widened, format=format_name), format_name)
