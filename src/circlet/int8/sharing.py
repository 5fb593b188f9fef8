"""Which quantized tensors runtimes require to have the same scale, or a prescribed one."""

from circlet.ir import Graph, Tensor
from circlet.ir.requantizing import LAYER_INPUTS
from circlet.ir.weight_layouts import REARRANGING
from circlet.ops.activation import CLAMPS
from circlet.ops.int8.fixed_point import Grid
from circlet.ops.int8.operators import PRESCRIBED
from circlet.ops.words import is_byte

RESCALING = {
    *LAYER_INPUTS,
    *(op for op in CLAMPS if op != "RELU6"),  # TFLite Micro's only clamps
    *PRESCRIBED,
    *("QUANTIZE", "BATCH_MATMUL", "ADD", "SUB", "MUL", "DIV", "MEAN", "SUM", "PRELU"),
    *("LEAKY_RELU", "HARD_SWISH", "ELU", "GELU", "EXP", "LOG", "RSQRT", "SQUARED_DIFFERENCE"),
}
"""Their outputs may have any scale."""


class ScaleGroups:
    """Any other operator ties together those of its tensors that the file gives one scale."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._parent: dict[Tensor, Tensor] = {}
        self.followers: set[Tensor] = set()
        """The outputs that take their scale from an input."""
        for node in (node for node in graph.nodes if node.op not in RESCALING):
            for output in filter(is_byte, node.outputs):
                for tensor in filter(is_byte, node.operands):
                    if Grid.of(tensor) == Grid.of(output):
                        self._parent[self.of(output)] = self.of(tensor)
                        self.followers.add(output)

    def of(self, tensor: Tensor) -> Tensor:
        """The tensor that stands for its group."""
        while self._parent.get(tensor, tensor) is not tensor:
            tensor = self._parent[tensor]
        return tensor

    def is_prescribed(self, tensor: Tensor) -> bool:
        producer = self._graph.producers.get(tensor)
        if producer and producer.op == "QUANTIZE" and not is_byte(producer.operands[0]):
            # The function ran in float32, and its range is as fixed as ever.
            producer = self._graph.producers.get(producer.operands[0])
            while producer and producer.op in REARRANGING:
                producer = self._graph.producers.get(producer.operands[0])
        return producer is not None and producer.op in PRESCRIBED
