"""What the leanest stock runtime of each format cannot run. LiteRT runs all that is listed here."""

from collections.abc import Callable
from typing import NamedTuple

from circlet.ir import Graph, Node

_IN_NEITHER = (
    *("RELU_N1_TO_1", "RELU_0_TO_1", "REVERSE_SEQUENCE", "CONV_3D", "SCATTER_ND", "SIGN", "ATAN2"),
    *("LOCAL_RESPONSE_NORMALIZATION", "BIDIRECTIONAL_SEQUENCE_LSTM", "RNN"),
    *("UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN", "CUSTOM:FlexErf"),
)


def _is_uncommon_reduction(node: Node) -> bool:
    """Of four axes, onert drops the height, the width, both, or the channels. It goes by sizes."""
    if "keep_dims" not in node.attrs or not (node.operands and node.outputs):
        return False
    if node.operands[0].rank != 4:
        return False
    (n, h, w, c), out = node.operands[0].shape, node.output
    return out.rank in (2, 3) and out.shape not in ((n, c), (n, h, w), (n, h, c), (n, w, c))


class Runtime(NamedTuple):
    name: str
    lacking: frozenset[str]
    float_only: frozenset[str]
    """It has these, but not for quantized tensors."""
    refuses: Callable[[Node], bool] = lambda node: False
    """Whether it has the operator, but not in this form."""

    def lacking_in(self, graph: Graph) -> frozenset[str]:
        return self.lacking.intersection(node.op for node in graph.nodes)

    def to_avoid(self, graph: Graph) -> frozenset[str]:
        """What a rewrite must not add. A graph that cannot run here anyway may get anything."""
        is_beyond = self.lacking_in(graph) or any(map(self.refuses, graph.nodes))
        return frozenset() if is_beyond else self.lacking


MICRO = Runtime(
    "TFLite Micro",
    frozenset(
        {
            *_IN_NEITHER,
            *("GELU", "ERF", "CUSTOM:Erf", "POW", "TILE", "ONE_HOT", "RANGE", "RANK", "SELECT"),
            *("REDUCE_PROD", "REDUCE_ANY", "LSTM"),
        }
    ),
    frozenset(),
)
ONERT = Runtime(
    "onert",
    frozenset(
        {
            *_IN_NEITHER,
            *("PRELU", "HARD_SWISH", "INSTANCE_NORM", "TRANSPOSE_CONV", "RESIZE_NEAREST_NEIGHBOR"),
            *("MIRROR_PAD", "EMBEDDING_LOOKUP", "GATHER_ND", "CEIL", "CUMSUM", "L2_POOL_2D", "GRU"),
        }
    ),
    frozenset(
        {
            *("RELU", "RELU6", "LEAKY_RELU", "ELU", "GELU", "ABS", "SQUARED_DIFFERENCE"),
            *("BATCH_MATMUL", "REDUCE_MAX", "REDUCE_MIN", "SELECT", "SELECT_V2", "STRIDED_SLICE"),
            *("PACK", "UNPACK", "SPLIT_V", "TILE", "BROADCAST_TO", "REVERSE_V2"),
        }
    ),
    _is_uncommon_reduction,
)
"""With its CPU back end, and uint8 as the quantized type."""
RUNTIMES = {"tflite": MICRO, "circle": ONERT}
