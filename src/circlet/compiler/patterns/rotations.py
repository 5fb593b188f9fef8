"""The rotary embedding: x times the cosines, plus x after a quarter turn times the sines."""

import math

from circlet.compiler.patterns.surroundings import Surroundings, both_orders
from circlet.ir import Node, Tensor
from circlet.kernels import Axis, coalesce
from circlet.ops import Builder
from circlet.ops.views import View

MOST_AXES = 5


def _is_half(s: Surroundings, part: Tensor, x: Tensor, run: int, start: int) -> bool:
    """Whether it is every other run of so many values of x."""
    cut = s.source(s.behind(part), "slice")
    if cut is None or s.behind(cut.operands[0]) is not s.behind(x):
        return False
    view = View.whole(cut.operands[0].shape).after(cut)
    loops = coalesce([Axis(x.size // (2 * run), 2 * run), Axis(run, 1)])
    return view is not None and (list(view.loops), view.offset) == (loops, start)


def _distance(s: Surroundings, turned: Tensor, x: Tensor) -> int | None:
    """How far apart the values of a pair lie, if `turned` holds (-second, first) for each."""
    join = s.source(s.behind(turned), "concatenate")
    if join is None or len(join.operands) != 2 or turned.shape != x.shape:
        return None
    negated, first = join.operands
    run = math.prod(first.shape[join.attrs["axis"] :])
    negation = s.source(s.behind(negated), "affine")
    if negation is None or (negation.attrs["alpha"], negation.attrs["beta"]) != (-1, 0):
        return None
    fits = x.shape[-1] % 2 == 0 and run in (1, x.shape[-1] // 2) and negated.shape == first.shape
    halves = (first, 0), (negation.operands[0], run)
    return run if fits and all(_is_half(s, part, x, run, at) for part, at in halves) else None


def rotation(s: Surroundings, g: Builder, node: Node) -> Tensor | None:
    if node.op != "add" or not node.output.rank:
        return None
    for first, second in both_orders(node):
        straight, crossed = s.source(first, "mul"), s.source(second, "mul")
        if straight is None or crossed is None:
            return None
        for x, cosines in both_orders(straight):
            for turned, sines in both_orders(crossed):
                fits = x.shape == node.output.shape and cosines.shape == sines.shape
                fits = fits and sines.shape[-1:] == x.shape[-1:] and x.rank <= MOST_AXES
                are_fixed = cosines not in s.learning and sines not in s.learning
                if fits and are_fixed and (distance := _distance(s, turned, x)):
                    attrs = {"is_interleaved": distance == 1, "is_gradient": False}
                    return g.emit("rotate", x, cosines, sines, **attrs)
    return None
