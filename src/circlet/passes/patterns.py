"""Replacing spelled-out activations, norms and rotary embeddings by the operators for them."""

import math

import numpy as np

from circlet.ir import FLOAT32, Node, Tensor, constant
from circlet.ops import Builder, operators_with
from circlet.ops.activation import CLAMPS, activation_of
from circlet.passes.editor import Editor, Pass, Rule, sweeping
from circlet.passes.norm_patterns import (
    instance_norm,
    instance_norm_scale_or_shift,
    rms_norm,
    rms_norm_scale,
)
from circlet.passes.terms import (
    beside,
    both_orders,
    factors_of,
    in_place_of,
    is_about,
    is_float,
    number,
    polynomial,
    product_of,
    reduced_axes,
    source,
)
from circlet.support.errors import ModelError

ERFS = ("ERF", "CUSTOM:FlexErf", "CUSTOM:Erf")
ERF_ARGUMENT = (0.0, math.sqrt(0.5))
TANH_ARGUMENT = (0.0, math.sqrt(2 / math.pi), 0.0, 0.044715 * math.sqrt(2 / math.pi))

CUTTERS = operators_with(lambda traits: traits.movement == "cut")

__all__ = [
    "PASS",
    "any_rope",
    "divide_by_sqrt",
    "gelu",
    "instance_norm",
    "instance_norm_scale_or_shift",
    "mean_of_mean",
    "prelu",
    "relu",
    "relu6",
    "rms_norm",
    "rms_norm_scale",
    "rope",
    "rsqrt",
]


def _gate(e: Editor, tensor: Tensor) -> tuple[float, Node] | None:
    """k and f, if the tensor is k + k * f, and f is an error function or a tanh."""
    total = source(e, tensor, "ADD")
    for offset, term in both_orders(total.operands) if total else ():
        scale, factors = factors_of(e, term)
        curve = source(e, factors[0], "TANH", *ERFS) if len(factors) == 1 else None
        if curve and number(e, offset) == scale:
            return scale, curve
    return None


def gelu(e: Editor, node: Node) -> Tensor | None:
    """x * (1 + erf(x / sqrt 2)) / 2, or its approximation with tanh."""
    if not is_float(node, "MUL", "DIV"):
        return None
    coefficient, factors = product_of(e, node)
    for x, gate in both_orders(factors) if len(factors) == 2 else ():
        found = _gate(e, gate)
        if found is None or x.shape != node.output.shape:
            continue
        scale, curve = found
        expected = TANH_ARGUMENT if curve.op == "TANH" else ERF_ARGUMENT
        argument = polynomial(e, curve.operands[0], x)
        if argument is None or len(argument) != len(expected):
            continue
        if is_about(coefficient * scale, 0.5) and all(map(is_about, argument, expected)):
            y = e.op("GELU", x, out=e.like(node.output), approximate=curve.op == "TANH")
            return in_place_of(e, node, y)
    return None


def _rectified(e: Editor, tensor: Tensor) -> Tensor | None:
    """x, if the tensor is max(x, 0)."""
    relu = source(e, tensor, "RELU")
    return relu.operands[0] if relu else beside(e, source(e, tensor, "MAXIMUM"), 0)


def _multiple_of_negative_part(e: Editor, tensor: Tensor, x: Tensor) -> float | None:
    """k, if the tensor is k * min(x, 0)."""
    if beside(e, source(e, tensor, "MINIMUM"), 0) is x:
        return 1
    inner = _rectified(e, tensor)
    negation = inner and source(e, inner, "NEG")
    if negation and negation.operands[0] is x:
        return -1
    difference = source(e, tensor, "SUB")
    if difference is None or difference.operands[0] is not x:
        return None
    magnitude = source(e, difference.operands[1], "ABS")
    if magnitude and magnitude.operands[0] is x:
        return 2
    return 1 if _rectified(e, difference.operands[1]) is x else None


def prelu(e: Editor, node: Node) -> Tensor | None:
    """max(x, 0) + slope * min(x, 0). With one slope for all, it is a LEAKY_RELU."""
    if not is_float(node, "ADD", "SUB"):
        return None
    orders = both_orders(node.operands)
    sign = 1 if node.op == "ADD" else -1
    for positive, negative in orders if node.op == "ADD" else orders[:1]:
        x = _rectified(e, positive)
        if x is None or x.shape != node.output.shape:
            continue
        coefficient, factors = factors_of(e, negative)
        slopes = [factor for factor in factors if e.can_rework(factor)]
        parts = [factor for factor in factors if factor not in slopes]
        multiple = _multiple_of_negative_part(e, parts[0], x) if len(parts) == 1 else None
        if multiple and len(slopes) <= 1:
            y = _with_slope(e, x, sign * coefficient * multiple, slopes)
            return in_place_of(e, node, y)
    return None


def _with_slope(e: Editor, x: Tensor, scale: float, slopes: list[Tensor]) -> Tensor:
    if not slopes:
        return e.op("LEAKY_RELU", x, out=e.like(x), alpha=scale)
    slope = e.op("MUL", slopes[0], e.constant(scale, FLOAT32), out=e.like(slopes[0]))
    return e.op("PRELU", x, slope, out=e.like(x))


def _bounded(e: Editor, node: Node | None) -> tuple[Tensor, float, float] | None:
    """x, low and high, if the node clamps x between them."""
    if node is None or not is_float(node, "MAXIMUM", "MINIMUM", *CLAMPS):
        return None
    if node.op in CLAMPS:
        return node.operands[0], *CLAMPS[node.op]
    for x, other in both_orders(node.operands):
        bound = number(e, other)
        if bound is not None and not math.isnan(bound) and x.shape == node.output.shape:
            return (x, bound, math.inf) if node.op == "MAXIMUM" else (x, -math.inf, bound)
    return None


# onert has no kernel for the other clamps.
CLAMP_OF_BOUNDS = {CLAMPS[op]: op for op in ("RELU", "RELU6")}


def relu6(e: Editor, node: Node) -> Tensor | None:
    """Two bounds in a row that together make ReLU6, or just ReLU."""
    outer = _bounded(e, node)
    inner = outer and _bounded(e, e.producer(outer[0]))
    if outer is None or inner is None:
        return None
    op = CLAMP_OF_BOUNDS.get((max(inner[1], outer[1]), min(inner[2], outer[2])))
    return e.op(op, inner[0], out=e.like(node.output)) if op else None


def relu(e: Editor, node: Node) -> Tensor | None:
    """max(x, 0)."""
    bounded = _bounded(e, node) if node.op == "MAXIMUM" else None
    if bounded is None or bounded[1] != 0:
        return None
    return e.op("RELU", bounded[0], out=e.like(node.output))


def _is_half(e: Editor, piece: Tensor, x: Tensor, which: int) -> bool:
    """Decided by cutting numbered elements, which covers every way to write the bounds."""
    cutter = e.producer(piece, *CUTTERS)
    if cutter is None or x not in cutter.operands:
        return False
    positions = np.arange(x.size, dtype=np.int32).reshape(x.shape)
    g, numbered = Builder(), constant(positions)
    try:
        inputs = [numbered if tensor is x else tensor for tensor in cutter.inputs]
        pieces = g.emit_all(cutter.op, inputs, cutter.attrs)
    except ModelError:
        return False
    taken = g.value(pieces[cutter.outputs.index(piece)])
    return taken is not None and np.array_equal(taken, np.split(positions, 2, -1)[which])


def _is_quarter_turn(e: Editor, turned: Tensor, x: Tensor) -> bool:
    """Whether it is x's second half negated, followed by its first."""
    join = e.producer(turned, "CONCATENATION")
    if join is None or len(join.operands) != 2 or activation_of(join) != "NONE":
        return False
    if not x.rank or turned.shape != x.shape or x.shape[-1] % 2 or not e.sizes.are_known(x):
        return False
    sign, factors = factors_of(e, join.operands[0])
    if sign != -1 or len(factors) != 1:
        return False
    return _is_half(e, factors[0], x, 1) and _is_half(e, join.operands[1], x, 0)


def _operands(e: Editor, node: Node) -> tuple[Tensor, Tensor, Tensor] | None:
    """x, the sines and the cosines."""
    if e.goal.format != "circle" or not is_float(node, "ADD"):
        return None
    for first, second in both_orders(node.operands):
        straight, crossed = source(e, first, "MUL"), source(e, second, "MUL")
        if straight is None or crossed is None:
            continue
        for x, cosines in both_orders(straight.operands):
            for turned, sines in both_orders(crossed.operands):
                if x.shape == node.output.shape and _is_quarter_turn(e, turned, x):
                    return x, sines, cosines
    return None


def _fuse(e: Editor, node: Node, x: Tensor, *tables: Tensor) -> Tensor | None:
    for table in tables:
        fits = table.shape[-1:] == x.shape[-1:] and e.sizes.can_reshape_to(table.shape)
        if not fits or not e.sizes.are_known(table):
            return None
    # ONE's kernels want tables with as many axes as the input.
    whole = [e.reshape(table, (1,) * (x.rank - table.rank) + table.shape) for table in tables]
    return in_place_of(e, node, e.op("ROPE", x, *whole, out=e.like(node.output)))


def rope(e: Editor, node: Node) -> Tensor | None:
    """Only where onert agrees: it takes four axes, and reads one row of each table."""
    found = _operands(e, node)
    if found is None:
        return None
    x, *tables = found
    has_one_row = all(table.size == x.shape[-1] for table in tables)
    return _fuse(e, node, x, *tables) if x.rank == 4 and has_one_row else None


def any_rope(e: Editor, node: Node) -> Tensor | None:
    """Also with a row for each position, for which onert gives wrong results."""
    found = _operands(e, node)
    return _fuse(e, node, *found) if found else None


def _under_divisor_root(e: Editor, node: Node) -> Tensor | None:
    root = source(e, node.operands[1], "SQRT") if is_float(node, "DIV") else None
    return root.operands[0] if root else None


def rsqrt(e: Editor, node: Node) -> Tensor | None:
    """1 / sqrt(y)."""
    y = _under_divisor_root(e, node)
    if y is None or number(e, node.operands[0]) != 1 or y.shape != node.output.shape:
        return None
    return in_place_of(e, node, e.op("RSQRT", y, out=e.like(node.output)))


def divide_by_sqrt(e: Editor, node: Node) -> Tensor | None:
    """x / sqrt(y) becomes x * rsqrt(y)."""
    y = _under_divisor_root(e, node)
    if y is None or not e.has_one_reader(node.operands[1]):
        return None
    x, root = node.operands
    if x is root:
        return None
    inverse = e.op("RSQRT", y, out=e.like(root))
    return e.op(
        "MUL", x, inverse, out=e.like(node.output), fused_activation_function=activation_of(node)
    )


def mean_of_mean(e: Editor, node: Node) -> Tensor | None:
    inner = e.private_producer(node.operands[0]) if is_float(node, "MEAN") else None
    if inner is None or not is_float(inner, "MEAN"):
        return None
    x, first, second = inner.operands[0], reduced_axes(e, inner), reduced_axes(e, node)
    if first is None or second is None:
        return None
    inner_keeps, outer_keeps = (bool(n.attrs.get("keep_dims")) for n in (inner, node))
    if inner_keeps != outer_keeps:
        return None
    axes_between = [axis for axis in range(x.rank) if inner_keeps or axis not in first]
    axes = first | {axes_between[axis] for axis in second}
    return e.redo(node, [x, e.constant(sorted(axes))])[0]


_FOR_FILES: list[tuple[list[str], Rule]] = [
    (["MUL", "DIV"], gelu),
    (["ADD", "SUB"], prelu),
    (["MAXIMUM", "MINIMUM", *CLAMPS], relu6),
    (["MAXIMUM"], relu),
    (["MUL", "DIV", "ADD"], instance_norm),
    (["MUL", "ADD"], instance_norm_scale_or_shift),
    (["MUL", "DIV"], rms_norm),
    (["MUL"], rms_norm_scale),
    (["ADD"], rope),
    (["DIV"], rsqrt),
    (["DIV"], divide_by_sqrt),
    (["MEAN"], mean_of_mean),
]
# The compiler decomposes the others again, and the clamps have other slopes at their corners.
_FOR_COMPILER: list[tuple[list[str], Rule]] = [(["MUL", "DIV"], gelu)]


def recognize_patterns(e: Editor) -> int:
    return sweeping(*(_FOR_FILES if e.goal.format else _FOR_COMPILER))(e)


PASS = Pass(
    "patterns",
    "Recognizes GELU, PReLU, ReLU6, rsqrt and means of means; for Circle also instance norm, "
    "RMS norm and RoPE",
    recognize_patterns,
)
