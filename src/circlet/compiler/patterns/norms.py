"""Layer and RMS normalization, in whatever order a file does their arithmetic.

Going forward, each tensor that is a step on the way to a normalization gets a `_Step`.
"""

import functools
import math
from typing import Literal, NamedTuple

from circlet.compiler.patterns.surroundings import Surroundings, both_orders
from circlet.ir import FLOAT32, Node, Shape, Tensor
from circlet.ops import Builder

Kind = Literal[
    "mean",
    "centred",
    "drift",  # the mean of that, which only rounding keeps from being 0
    "squared drift",
    "squares",
    "variance",  # or the mean square
    "spread",  # plus epsilon
    "root",
    "inverse",
    "uncentred",  # x * inverse, as TensorFlow has it
    "offset",  # mean * inverse, which is still to be taken from that
    "normal",
]
BINARY = ("add", "sub", "mul", "div")


class _Step(NamedTuple):
    kind: Kind
    x: Tensor
    """What is normalized, before any reshapes."""
    width: int = 0
    centres: bool = False
    epsilon: Tensor | float = 0.0
    gains: tuple[Tensor, ...] = ()
    bias: Tensor | None = None
    is_negated: bool = False
    """Only a mean or an offset can be."""


def _parts(tensor: Tensor, shape: Shape, width: int) -> tuple[int, int] | None:
    """Over how many rows and how many columns it runs, when it is broadcast to that shape."""
    own = (1,) * (len(shape) - tensor.rank) + tensor.shape
    for axis in range(len(shape)):
        if math.prod(shape[axis:]) == width:
            return math.prod(own[:axis]), math.prod(own[axis:])
    return None


class Norms:
    def __init__(self, surroundings: Surroundings) -> None:
        self._s = surroundings
        self._steps: dict[Tensor, _Step] = {}

    def find(self, g: Builder, node: Node) -> Tensor | None:
        """It must be shown all nodes in order. Of the results for one norm only the last is read,
        unless the graph has other readers for an earlier one."""
        step = self._step_of(node) if node.output.dtype == FLOAT32 else None
        if step is None:
            return None
        self._steps[node.output] = step
        return (
            _emit(g, step, node.output.shape)
            if step.kind == "normal" and node.op in BINARY
            else None
        )

    def _step_of(self, node: Node) -> _Step | None:
        if node.op == "sum":
            return self._mean(node)
        if node.op == "square" or (node.op == "mul" and node.operands[0] is node.operands[1]):
            return self._squares(node.operands[0])
        if node.op not in BINARY:
            step = self._steps.get(node.operands[0]) if node.operands else None
            return step and _unary(node, step)
        for index, (first, second) in enumerate(both_orders(node)):
            step = self._steps.get(second)
            if step and (found := self._binary(node, step, second, first, is_second=index == 0)):
                return found
        return None

    def _mean(self, node: Node) -> _Step | None:
        x = node.operands[0]
        width = math.prod(x.shape[node.attrs["first"] :])
        if width < 2 or width * node.output.size != x.size or node.attrs["scale"] != 1 / width:
            return None
        step = self._steps.get(x)
        if step and step.kind == "squares" and step.width in (0, width):
            return step._replace(kind="variance", width=width)
        if step and step.kind == "centred" and step.width == width and not step.gains:
            return step._replace(kind="drift")
        return _Step("mean", self._s.behind(x), width, centres=True)

    def _squares(self, tensor: Tensor) -> _Step:
        step = self._steps.get(tensor)
        if step and step.kind == "drift":
            return step._replace(kind="squared drift")
        if step and step.kind == "centred" and not step.gains:
            return step._replace(kind="squares")
        return _Step("squares", self._s.behind(tensor))

    def _binary(
        self, node: Node, step: _Step, own: Tensor, other: Tensor, is_second: bool
    ) -> _Step | None:
        """`own` is the operand that has the step."""
        shape, width = node.output.shape, step.width
        rows = step.x.size // (width or 1)
        if own.size == node.output.size and self._s.is_setting(other):
            if node.op == "add" and step.kind == "variance":
                return step._replace(kind="spread", epsilon=other)
            if node.op == "div" and is_second and step.kind == "root":
                return step._replace(kind="inverse", gains=(other,))
        if not width or not self._lines_up(own, shape, rows, width):
            return None
        if other not in self._s.data:
            is_by_column = node.output.size > rows and _parts(other, shape, width) == (1, width)
            fits = other.size == 1 or is_by_column
            return _with_term(node.op, step, other, is_second) if fits else None
        if not self._lines_up(other, shape, rows, width):
            return None
        if self._s.behind(other) is step.x and (found := _with_x(node.op, step, is_second)):
            return found
        partner = self._steps.get(other)
        if partner and partner.x is step.x and partner.width == width:
            return _joined(node.op, step, partner, is_second)
        return None

    @staticmethod
    def _lines_up(operand: Tensor, shape: Shape, rows: int, width: int) -> bool:
        """Whether its values meet their own rows in a result of that shape."""
        if math.prod(shape) not in (rows, rows * width):
            return False
        return operand.size == math.prod(shape) or _parts(operand, shape, width) == (rows, 1)


def _unary(node: Node, step: _Step) -> _Step | None:
    if node.op == "reshape":
        return step
    if step.kind == "spread" and node.op in ("sqrt", "rsqrt"):
        return step._replace(kind="root" if node.op == "sqrt" else "inverse")
    if step.kind == "variance" and node.op == "clamp":
        return step if (node.attrs["alpha"], node.attrs["beta"]) == (0, math.inf) else None
    if node.op != "affine":
        return None
    alpha, beta = node.attrs["alpha"], node.attrs["beta"]
    if step.kind == "variance" and alpha == 1:
        return step._replace(kind="spread", epsilon=beta)
    if step.kind == "mean" and (alpha, beta) == (-1, 0):
        return step._replace(is_negated=not step.is_negated)
    return None


def _with_term(op: str, step: _Step, term: Tensor, is_second: bool) -> _Step | None:
    """With a gain or a bias."""
    if step.bias:
        return None
    if op == "mul" and step.kind in ("centred", "inverse", "normal"):
        return step._replace(gains=(*step.gains, term))
    if op == "add" and step.kind in ("offset", "normal"):
        return step._replace(bias=term)
    if op == "sub" and is_second and step.kind == "offset":
        return step._replace(bias=term, is_negated=not step.is_negated)
    return None


def _subtracts(op: str, step: _Step, is_second: bool) -> bool:
    """Whether a mean or an offset is taken from the other operand."""
    return op == "add" if step.is_negated else op == "sub" and is_second and not step.bias


def _divides(op: str, step: _Step, is_second: bool) -> bool:
    """Whether the other operand is divided by the root."""
    return (
        op == "mul"
        if step.kind == "inverse"
        else (op, step.kind, is_second) == ("div", "root", True)
    )


def _with_x(op: str, step: _Step, is_second: bool) -> _Step | None:
    if step.kind == "mean" and _subtracts(op, step, is_second):
        return step._replace(kind="centred", is_negated=False)
    if _divides(op, step, is_second):
        return step._replace(kind="uncentred" if step.centres else "normal")
    return None


def _joined(op: str, step: _Step, partner: _Step, is_second: bool) -> _Step | None:
    if (op, step.kind, partner.kind) == ("sub", "squared drift", "variance") and is_second:
        return partner  # as Keras corrects it
    if step.centres and _divides(op, step, is_second):
        if partner.kind == "centred":
            return step._replace(kind="normal", gains=step.gains + partner.gains)
        if partner.kind == "mean":
            return step._replace(kind="offset", is_negated=partner.is_negated)
    if (step.kind, partner.kind) == ("offset", "uncentred") and _subtracts(op, step, is_second):
        is_alike = (step.epsilon, step.gains) == (partner.epsilon, partner.gains)
        return partner._replace(kind="normal", bias=step.bias) if is_alike else None
    return None


def _emit(g: Builder, step: _Step, shape: Shape) -> Tensor:
    def flat(tensor: Tensor) -> Tensor:
        return g.reshape(tensor, (tensor.size,))

    terms = {}
    if step.gains:
        terms["gain"] = functools.reduce(g.mul, map(flat, step.gains))
    if step.bias:
        terms["bias"] = flat(step.bias)
    vectors = [g.broadcast(term, (step.width,)) for term in terms.values()]
    epsilon = step.epsilon if isinstance(step.epsilon, Tensor) else g.scalar(step.epsilon)
    rows = shape if shape[-1] == step.width else (step.x.size // step.width, step.width)
    inputs = g.reshape(step.x, rows), g.reshape(epsilon, ()), *vectors
    return g.emit("normalize", *inputs, centres=step.centres, terms=tuple(terms))
