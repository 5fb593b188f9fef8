"""GELU, SiLU and gated units. The passes have made one operator of a spelled-out GELU."""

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


def _smooth(s: Surroundings, node: Node) -> tuple[Tensor, dict[str, float]] | None:
    """The input and the form of the function that the node ends."""
    if node.op == "gelu":
        return node.operands[0], {"is_normal": True, "cubic": 0.0, "linear": 0.0}
    for x, gate in both_orders(node) if node.op == "mul" else ():
        logistic = s.source(gate, "logistic") if s.graph.sole_consumer(gate) else None
        if form := logistic and _odd_cubic(s, logistic.operands[0], x):
            return x, {"is_normal": False, "cubic": form[0], "linear": form[1]}
    return None


def smooth_relu(s: Surroundings, g: Builder, node: Node) -> Tensor | None:
    learns = node.output in s.learning
    # Where memory is short the input is worth more than the slope: the output follows from it.
    if (learns and not s.options.policy.keeps_copies) or (node.op == "gelu" and not learns):
        return None
    found = _smooth(s, node)
    return found and g.emit("smooth_relu", found[0], **found[1], gives_slope=learns)


def gated_unit(s: Surroundings, g: Builder, node: Node) -> Tensor | None:
    for activated, factor in both_orders(node) if node.op == "mul" else ():
        source = s.graph.producers.get(activated) if s.graph.sole_consumer(activated) else None
        fits = activated.shape == factor.shape and activated in s.data and factor in s.data
        # The factor's gradient is what makes the input worth more than the slope.
        fits = fits and (factor in s.learning or activated not in s.learning)
        if source and fits and (found := _smooth(s, source)):
            return g.emit("gated_unit", found[0], factor, **found[1])
    return None
