"""Computing ahead what an imported graph does to its weights, such as changing their layout."""

from collections.abc import Container
from dataclasses import replace

import numpy as np

from circlet.formats.names import Names
from circlet.ir import FLOAT32, Graph, Node, Tensor, constant
from circlet.ir.blocks import Store
from circlet.ir.mapped_file import release
from circlet.ir.storage import holds_reals, stored_values
from circlet.ops import COMPOSITES, Builder

# A larger result is stored only if it takes no more room than what it is made from.
ALWAYS_STORED_ELEMENTS = 1 << 16


def _can_fold(node: Node, known: Container[Tensor]) -> bool:
    if node.op not in COMPOSITES or not all(tensor in known for tensor in node.operands):
        return False
    if any(tensor.quantization or tensor.encoding for tensor in node.operands):
        return False
    room = max(ALWAYS_STORED_ELEMENTS, sum(tensor.size for tensor in node.operands))
    return sum(tensor.size for tensor in node.outputs) <= room


def _foldable(graph: Graph) -> list[Node]:
    known, nodes = {tensor for tensor in graph.tensors if tensor.data is not None}, []
    for node in graph.nodes:
        if _can_fold(node, known):
            known.update(node.outputs)
            nodes.append(node)
    return nodes


def _evaluate(node: Node, known: dict[Tensor, Tensor], store: Store) -> dict[Tensor, Tensor]:
    operands = [stored_values(known[tensor]) for tensor in node.operands]
    if node.op == "TRANSPOSE":  # as a view: nearly every weight goes through one
        results = [operands[0].transpose(operands[1].ravel().tolist())]
    elif node.op == "RESHAPE":
        results = [operands[0].reshape(node.output.shape)]
    else:
        g = Builder()
        emitted = g.emit_all(node.op, [t and known[t] for t in node.inputs], node.attrs)
        results = [g.known(result, "result") for result in emitted]
    folded = {
        output: constant(store.copy(np.asarray(result, output.dtype)), name=output.name)
        for output, result in zip(node.outputs, results, strict=True)
    }
    for operand in operands:
        release(operand)
    return folded


def _as_float16(folded: Tensor, name: str) -> Tensor | None:
    """The same values in half the room, if none is lost."""
    assert folded.data is not None
    with np.errstate(over="ignore"):
        narrow = constant(folded.data, np.float16, name)
    assert narrow.data is not None
    return narrow if np.array_equal(narrow.data, folded.data) else None


def fold_constants(graph: Graph) -> Graph:
    """A result made from a single weight takes over its name, and float16 stays float16."""
    known = {tensor: tensor for tensor in graph.tensors if tensor.data is not None}
    made_from = {t: {t} if holds_reals(t) and t.role != "fixed" else set() for t in known}
    foldable = dict.fromkeys(_foldable(graph))
    store = Store(tensor.nbytes for node in foldable for tensor in node.outputs)
    for node in foldable:
        known |= _evaluate(node, known, store)
        weights = {weight for tensor in node.operands for weight in made_from[tensor]}
        made_from |= dict.fromkeys(node.outputs, weights)

    kept = [node for node in graph.nodes if node not in foldable]
    remaining = replace(graph, nodes=tuple(kept))
    names = Names(remaining.tensors)
    replacements, widenings = {}, []
    for tensor in remaining.tensors:
        if tensor not in known or tensor.is_constant:
            continue
        folded, sources = known[tensor], list(made_from[tensor])
        # A batch normalization's shift is made from its scale too.
        namesakes = [source for source in sources if source.role == "bias"] or sources
        if len(namesakes) == 1 and tensor not in graph.outputs:
            folded = replace(folded, name=names.claim(namesakes[0].name))
        was_float16 = sources and all(source.dtype == np.float16 for source in sources)
        name = names.claim(f"{tensor.name}/float16") if folded.name == tensor.name else folded.name
        if was_float16 and folded.dtype == FLOAT32 and (narrow := _as_float16(folded, name)):
            widenings.append(Node("DEQUANTIZE", (narrow,), (tensor,)))
        else:
            replacements[tensor] = folded
    return replace(graph, nodes=(*widenings, *kept)).with_tensors(replacements)
