"""GELU and SiLU. The passes have made one operator of a GELU that its file spells out."""

from circlet.compiler.patterns.surroundings import Surroundings, both_orders
from circlet.ir import Node, Tensor
from circlet.ops import Builder


def _odd_cubic(s: Surroundings, tensor: Tensor, x: Tensor) -> tuple[float, float] | None:
    """a and b, if the tensor is a x^3 + b x."""
    if tensor is x:
        return 0.0, 1.0
    product = s.source(tensor, "mul")
    for first, second in both_orders(product) if product else ():
        factor = s.source(second, "affine")
        square = factor and s.source(factor.operands[0], "square")
        if factor and square and first is x and square.operands[0] is x:
            return factor.attrs["alpha"], factor.attrs["beta"]
    return None


def smooth_relu(s: Surroundings, g: Builder, node: Node) -> Tensor | None:
    learns = node.output in s.learning
    # Where memory is short the input is worth more than the slope: the output follows from it.
    if node.op not in ("gelu", "mul") or (learns and not s.options.policy.keeps_copies):
        return None

    def emit(x: Tensor, cubic: float = 0.0, linear: float = 0.0) -> Tensor:
        form = {"is_normal": node.op == "gelu", "cubic": cubic, "linear": linear}
        return g.emit("smooth_relu", x, **form, gives_slope=learns)

    if node.op == "gelu":
        return emit(node.operands[0]) if learns else None
    for x, gate in both_orders(node):
        logistic = s.source(gate, "logistic") if s.graph.sole_consumer(gate) else None
        if form := logistic and _odd_cubic(s, logistic.operands[0], x):
            return emit(x, *form)
    return None
