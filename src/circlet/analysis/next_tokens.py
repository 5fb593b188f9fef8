"""A language model's network as training sees it: from token ids alone to their logits."""

from circlet.analysis.axes import producer_before_layout
from circlet.analysis.language import TextInputs, scores_tokens, text_inputs
from circlet.analysis.logits import endings
from circlet.analysis.tail import NEXT_TOKENS_NAME
from circlet.ir import FLOAT32, INT32, Graph, Node, Tensor, constant
from circlet.ir.loop import like
from circlet.ops.tracing import make_node
from circlet.support.errors import SettingsError


def _is_capped(graph: Graph, logits: Tensor) -> bool:
    """Whether they are a multiple of a tanh, by which Gemma keeps its logits within bounds."""
    node = producer_before_layout(graph, logits)
    factors = map(graph.producers.get, node.operands) if node and node.op == "MUL" else ()
    return any(source and source.op == "TANH" for source in factors)


def _checked_inputs(graph: Graph) -> TextInputs:
    inputs = text_inputs(graph)
    if inputs is None:
        raise SettingsError(
            "the loss next_token is for a model that takes token ids [batch, positions], and "
            "perhaps their mask, positions and segments; this one takes "
            + ", ".join(f"{each.name!r} {list(each.shape)}" for each in graph.inputs)
        )
    output = graph.outputs[0]
    if not scores_tokens(graph):
        raise SettingsError(
            f"the loss next_token needs a score for each of the {inputs.vocabulary:,} tokens at "
            f"every position, but {output.name!r} is {list(output.shape)}"
        )
    if endings(graph)[output] == "squashed" and not _is_capped(graph, output):
        raise SettingsError(
            f"the loss next_token needs logits, but {output.name!r} holds probabilities; use "
            "cross_entropy, with each position's next token as its label"
        )
    return inputs


def _implied_inputs(graph: Graph, inputs: TextInputs) -> tuple[list[Node], dict[Tensor, Tensor]]:
    """Padding lies to the right, where no earlier token looks. So the mask can be all ones."""
    ids = graph.inputs[inputs.ids]
    shape = Tensor("shape of the ids", (2,), INT32)
    ones, zeros, counted = (Tensor(name, ids.shape) for name in ("ones", "zeros", "positions"))
    nodes = [
        make_node("SHAPE", [ids], [shape]),
        make_node("FILL", [shape, constant(1, FLOAT32)], [ones]),
        make_node("FILL", [shape, constant(0, FLOAT32)], [zeros]),
        make_node("CUMSUM", [ones, constant(1, INT32)], [counted], {"exclusive": True}),
    ]
    made = {}
    for index, values in (
        (inputs.mask, ones),
        (inputs.positions, counted),
        (inputs.segments, zeros),
    ):
        if index is not None:
            given = graph.inputs[index]
            made[given] = like(given)
            nodes.append(make_node("CAST", [values], [made[given]], {"out_data_type": given.dtype}))
    return nodes, made


def with_next_tokens(graph: Graph) -> Graph:
    """It shares the graph's weights, and is never saved."""
    inputs, logits = _checked_inputs(graph), graph.outputs[0]
    opening, made = _implied_inputs(graph, inputs)
    named = Tensor(NEXT_TOKENS_NAME, logits.shape, unknown_axes=logits.unknown_axes)
    closing = make_node("DEQUANTIZE" if logits.quantization else "CAST", [logits], [named])
    nodes = (*opening, *graph.with_tensors(made).nodes, closing)
    return Graph((graph.inputs[inputs.ids],), (named,), nodes).pruned()
