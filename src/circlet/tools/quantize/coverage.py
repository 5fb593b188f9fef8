"""Which operators of a float graph become int8, and why the others do not."""

from circlet.analysis.detector import decoding_nodes
from circlet.formats.circle.runtimes import Runtime
from circlet.ir import FLOAT32, Graph, Node, Tensor
from circlet.ops import traits_of
from circlet.ops.activation import CLAMPS, activation_of
from circlet.ops.registry import layer_operands, pole_of
from circlet.quant.fixed_point import LARGEST_VALUE
from circlet.tools.quantize.calibration import Bounds
from circlet.tools.quantize.exactness import exact_part

WIDEST_LOGITS = 5000
"""A softmax's input is wider only where a mask was added, such as BERT's -10000."""
DECODES_BOXES = "it is part of decoding a detector's boxes and scores"
LEADS_TO_IDS = "it leads to an integer, an index or a comparison, and must stay exact"


def real_operands(node: Node) -> list[Tensor]:
    return list(dict.fromkeys(tensor for tensor in node.operands if tensor.dtype == FLOAT32))


def real_outputs(node: Node) -> list[Tensor]:
    return [tensor for tensor in node.outputs if tensor.dtype == FLOAT32]


def unbounded_tensors(graph: Graph, bounds: Bounds) -> set[Tensor]:
    """Those whose ordinary values would all round to the same step."""
    found = {tensor for tensor, ends in bounds.items() if not (ends < LARGEST_VALUE).all()}
    for node in graph.nodes:
        if traits_of(node.op).is_softmax and bounds[node.operands[0]].max() > WIDEST_LOGITS:
            found.add(node.operands[0])
    return found


def _is_clamped(node: Node | None) -> bool:
    return node is not None and (node.op in CLAMPS or activation_of(node) in CLAMPS)


def small_valued_tensors(graph: Graph, bounds: Bounds) -> set[Tensor]:
    """Those whose smallest values matter most: what leads to a root, a logarithm or a divisor,
    back to where it could be negative or was clamped; and the inverses that come of it."""
    poles = {node: node.operands[i] for node in graph.nodes if (i := pole_of(node)) is not None}
    varying = graph.downstream_of(graph.inputs)
    found = varying.intersection(poles.values())
    for node in reversed(graph.nodes):
        if found.isdisjoint(node.outputs):
            continue
        is_signed = any(bounds[tensor][0] for tensor in real_outputs(node))
        for x in varying.intersection(real_operands(node)):
            is_magnitude = not bounds[x][0] and not _is_clamped(graph.producers.get(x))
            if is_magnitude or (is_signed and traits_of(node.op).shares_scale):
                found.add(x)
    inverses: set[Tensor] = set()
    for node in graph.nodes:
        sources = varying.intersection(real_operands(node))
        traits = traits_of(node.op)
        inverts = node in poles and not traits.has_mild_pole and sources == {poles[node]}
        is_scaling = traits.shares_scale or node.op == "MUL"
        scales = is_scaling and sources and inverses.issuperset(sources)
        if inverts or scales:
            inverses.update(real_outputs(node))
    return found | inverses.difference(graph.outputs)


def _reason_for_float(
    node: Node, runtime: Runtime, unbounded: set[Tensor], small_valued: set[Tensor]
) -> str | None:
    if node.op in runtime.float_only:
        return f"{runtime.name} has it only in float32"
    traits = traits_of(node.op)
    if traits.stays_float or not traits.has_int8_kernel:
        return traits.stays_float or "LiteRT has no int8 kernel for it"
    if not unbounded.isdisjoint((*node.operands, *node.outputs)):
        return "its values are masked, or not finite"
    if not small_valued.isdisjoint((*node.operands, *node.outputs)):
        return "it is part of a norm, a division or a logarithm, which magnifies rounding"
    if node.op == "SPACE_TO_BATCH_ND" and not node.operands[2].is_constant:
        return "TFLite Micro would not pad it with the zero point"
    if layer := layer_operands(node):
        _, weights, bias = layer
        if not weights.is_constant or (bias and not bias.is_constant):
            return "its weights or bias are computed"
        if node.attrs.get("weights_format", "DEFAULT") not in ("DEFAULT", 0):
            return "its weights are shuffled"
    return None


def _stranded_moves(graph: Graph, floats: set[Node]) -> list[Node]:
    """Operators that would be quantized only to move values from one float operator to the next."""
    fed = set(floats)
    for node in graph.nodes:
        sources = [graph.producers.get(t) for t in real_operands(node) if not t.is_constant]
        if traits_of(node.op).shares_scale and sources and fed.issuperset(sources):
            fed.add(node)
    stranded, staying = [], set(floats)
    for node in reversed(graph.nodes):
        readers = [reader for tensor in node.outputs for reader in graph.consumers.get(tensor, ())]
        if node in fed and node not in floats and readers and staying.issuperset(readers):
            stranded.append(node)
            staying.add(node)
    return stranded


def float_nodes(
    graph: Graph, bounds: Bounds, runtime: Runtime, lacking: frozenset[str]
) -> dict[Node, str]:
    """The operators on real numbers that stay in float32, each with its reason."""
    special = unbounded_tensors(graph, bounds), small_valued_tensors(graph, bounds)
    on_reals = [node for node in graph.nodes if real_operands(node) or real_outputs(node)]
    reasons = {
        node: why for node in on_reals if (why := _reason_for_float(node, runtime, *special))
    }
    exact = exact_part(graph).nodes.difference(reasons)
    reasons |= {node: LEADS_TO_IDS for node in on_reals if node in exact}
    decoding = set(decoding_nodes(graph)).difference(reasons)
    reasons |= {node: DECODES_BOXES for node in on_reals if node in decoding}
    spelled = [node for node in on_reals if node.op in lacking]
    reasons |= dict.fromkeys(spelled, f"{runtime.name} lacks it, so it is spelled out")
    stranded = _stranded_moves(graph, set(reasons))
    return reasons | dict.fromkeys(stranded, "it lies between float operators")
