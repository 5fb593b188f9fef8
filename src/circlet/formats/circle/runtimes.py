"""What the leanest stock runtime of each format cannot run. LiteRT runs all that is listed here."""

from typing import NamedTuple

from circlet.ir import Graph

_IN_NEITHER = (
    *("RELU_N1_TO_1", "RELU_0_TO_1", "REVERSE_SEQUENCE", "CONV_3D", "SCATTER_ND", "SIGN", "ATAN2"),
    *("LOCAL_RESPONSE_NORMALIZATION", "BIDIRECTIONAL_SEQUENCE_LSTM", "RNN"),
    *("UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN", "CUSTOM:FlexErf"),
)


class Runtime(NamedTuple):
    name: str
    lacking: frozenset[str]
    float_only: frozenset[str]
    """It has these, but not for quantized tensors."""

    def lacking_in(self, graph: Graph) -> frozenset[str]:
        return self.lacking.intersection(node.op for node in graph.nodes)

    def to_avoid(self, graph: Graph) -> frozenset[str]:
        """What a rewrite must not add. A graph that cannot run here anyway may get anything."""
        return frozenset() if self.lacking_in(graph) else self.lacking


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
)
"""With its CPU back end, and uint8 as the quantized type."""
RUNTIMES = {"tflite": MICRO, "circle": ONERT}
