"""Which operators of a float graph become int8, and why the others do not."""

from circlet.formats.circle.runtimes import Runtime
from circlet.ir import FLOAT32, Graph, Node, Tensor
from circlet.ops.activation import CLAMPS
from circlet.ops.registry import pole_of
from circlet.quant.fixed_point import LARGEST_VALUE
from circlet.quant.integer.operators import ACTIVATION, PRESCRIBED
from circlet.quant.rounding import LAYER_INPUTS
from circlet.tools.quantize.calibration import Bounds

SAME_SCALE = {
    *("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "BROADCAST_TO", "TILE", "REVERSE_V2"),
    *("SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "UNPACK", "CONCATENATION", "PACK"),
    *("SPACE_TO_DEPTH", "DEPTH_TO_SPACE", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"),
    *("PAD", "PADV2", "MIRROR_PAD", "GATHER", "GATHER_ND", "EMBEDDING_LOOKUP"),
    *("MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
    *("MAXIMUM", "MINIMUM", "REDUCE_MAX", "REDUCE_MIN", "SELECT", "SELECT_V2"),
    "RELU6",  # TFLite Micro only clamps, and never rescales
}
"""Runtimes take all their real inputs and outputs to have one scale and zero point."""
ANY_SCALE = {
    *("ADD", "SUB", "MUL", "SQUARED_DIFFERENCE", "BATCH_MATMUL", "MEAN", "SUM"),
    *("RELU", "RELU_N1_TO_1", "RELU_0_TO_1", "LEAKY_RELU", "PRELU", "HARD_SWISH", "ELU", "GELU"),
    *("ABS", "ARG_MAX", "ARG_MIN", "SHAPE", "RANK"),
}
IN_INT8 = {*LAYER_INPUTS, *PRESCRIBED, *SAME_SCALE, *ANY_SCALE}
COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
UNUSED_KERNELS = {
    **dict.fromkeys(("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"), "its int8 form needs int16 state"),
    **dict.fromkeys(COMPARISONS, "its int8 kernel takes only some scales"),
    **dict.fromkeys(("DIV", "FLOOR_DIV", "FLOOR_MOD"), "a divisor could round to zero"),
    **dict.fromkeys(("LOG", "SQRT", "RSQRT"), "a small input could round to zero"),
    "EXP": "TFLite Micro has it only in float32",
    "REDUCE_PROD": "its int8 kernel rounds after every factor",
}
"""LiteRT has int8 kernels for these, which Circlet chooses not to use."""
NO_KERNEL = "LiteRT has no int8 kernel for it"

WIDEST_LOGITS = 5000
"""A softmax's input is wider only where a mask was added, such as BERT's -10000."""


def real_operands(node: Node) -> list[Tensor]:
    return list(dict.fromkeys(tensor for tensor in node.operands if tensor.dtype == FLOAT32))


def real_outputs(node: Node) -> list[Tensor]:
    return [tensor for tensor in node.outputs if tensor.dtype == FLOAT32]


def layer_operands(node: Node) -> tuple[Tensor, Tensor, Tensor | None]:
    """The data, the weights and the bias."""
    inputs = (*node.inputs, None)
    x, weights, bias = (inputs[index] for index in LAYER_INPUTS[node.op])
    assert x and weights
    return x, weights, bias if bias and bias.size else None


def unbounded_tensors(graph: Graph, bounds: Bounds) -> set[Tensor]:
    """Those whose ordinary values would all round to the same step."""
    found = {tensor for tensor, ends in bounds.items() if not (ends < LARGEST_VALUE).all()}
    for node in graph.nodes:
        is_softmax = node.op in ("SOFTMAX", "LOG_SOFTMAX")
        if is_softmax and bounds[node.operands[0]].max() > WIDEST_LOGITS:
            found.add(node.operands[0])
    return found


def _is_clamped(node: Node | None) -> bool:
    return node is not None and (node.op in CLAMPS or node.attrs.get(ACTIVATION) in CLAMPS)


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
            if is_magnitude or (is_signed and node.op in SAME_SCALE):
                found.add(x)
    inverses: set[Tensor] = set()
    for node in graph.nodes:
        sources = varying.intersection(real_operands(node))
        inverts = node in poles and node.op not in ("LOG", "SQRT") and sources == {poles[node]}
        scales = node.op in (*SAME_SCALE, "MUL") and sources and inverses.issuperset(sources)
        if inverts or scales:
            inverses.update(real_outputs(node))
    return found | inverses.difference(graph.outputs)


def _reason_for_float(
    node: Node, runtime: Runtime, unbounded: set[Tensor], small_valued: set[Tensor]
) -> str | None:
    if node.op in runtime.float_only:
        return f"{runtime.name} has it only in float32"
    if node.op not in IN_INT8:
        return UNUSED_KERNELS.get(node.op, NO_KERNEL)
    if not unbounded.isdisjoint((*node.operands, *node.outputs)):
        return "its values are masked, or not finite"
    if not small_valued.isdisjoint((*node.operands, *node.outputs)):
        return "it is part of a norm, a division or a logarithm, which magnifies rounding"
    if node.op == "SPACE_TO_BATCH_ND" and not node.operands[2].is_constant:
        return "TFLite Micro would not pad it with the zero point"
    if node.op in LAYER_INPUTS:
        _, weights, bias = layer_operands(node)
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
        if node.op in SAME_SCALE and sources and fed.issuperset(sources):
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
    spelled = [node for node in on_reals if node.op in lacking]
    reasons |= dict.fromkeys(spelled, f"{runtime.name} lacks it, so it is spelled out")
    stranded = _stranded_moves(graph, set(reasons))
    return reasons | dict.fromkeys(stranded, "it lies between float operators")
