"""Sizes for an ONNX file's symbols that agree with each other.

Exporters name a size by a formula, such as "past_sequence_length + 1", or give the length of a
decoder's mask a name of its own, although it is that of the past and the new tokens together.
"""

import ast
import operator
from collections.abc import Callable, Collection, Mapping

from circlet.formats.onnx import protos
from circlet.formats.onnx.caches import appends, growing_inputs
from circlet.formats.onnx.messages import GraphProto

LONGEST_FORMULA = 200
ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def _value(term: ast.expr, size_of: Callable[[str], int]) -> int:
    if isinstance(term, ast.Name):
        return size_of(term.id)
    if isinstance(term, ast.Constant) and isinstance(term.value, int):
        return term.value
    if isinstance(term, ast.BinOp) and type(term.op) in ARITHMETIC:
        return ARITHMETIC[type(term.op)](_value(term.left, size_of), _value(term.right, size_of))
    raise ValueError


def _by_formula(symbol: str, sizes: Mapping[str, int], other: int) -> int | None:
    """`other` is the size of a name that the formula alone mentions."""
    try:
        formula = ast.parse(symbol.strip(), mode="eval").body if _may_be_formula(symbol) else None
        if not isinstance(formula, ast.BinOp):
            return None
        size = _value(formula, lambda name: sizes.get(name, other))
    except (SyntaxError, ValueError, ZeroDivisionError):
        return None
    return size if size > 0 else None


def _may_be_formula(symbol: str) -> bool:
    return len(symbol) <= LONGEST_FORMULA and any(sign in symbol for sign in "+-*/")


class Relations:
    def __init__(self, graph: GraphProto) -> None:
        inputs = {v.name: protos.declared_dimensions(v) or [] for v in protos.data_inputs(graph)}
        growing = growing_inputs(graph)
        self._pasts = {name: str(inputs[name][axis]) for name, axis in growing.items()}
        others = {name: each for name, each in inputs.items() if name not in growing and each[1:]}
        tokens = [shape for name, shape in others.items() if "mask" not in name.lower()]
        self._new = tokens[0][1] if tokens and growing else None
        """How many positions one run adds."""
        taken = {size for shape in tokens for size in shape} | set(self._pasts.values())
        masks = [name for name in others if "encoder" not in name.lower()]
        self._totals = {others[name][-1] for name in masks} - taken
        # An output that the past grows into shows the total, whatever the mask is called.
        outputs = {value.name: protos.declared_dimensions(value) for value in graph.output}
        for name, axis, results in appends(graph):
            shapes = filter(None, map(outputs.get, results)) if name in growing else ()
            self._totals.update(shape[axis] for shape in shapes if abs(axis) < len(shape))
        self._totals -= {self._new, *self._pasts.values()}

    @property
    def has_past(self) -> bool:
        return self._new is not None

    def solved(
        self, sizes: Mapping[str, int], other: int, empty: Collection[str]
    ) -> dict[str, int]:
        """`sizes`, with those that follow from others put right. `empty` names empty pasts."""
        lengths = {symbol: 0 for name, symbol in self._pasts.items() if name in empty}
        solved = {**sizes, **lengths}
        if self._new is not None:
            new = self._new if isinstance(self._new, int) else solved[self._new]
            past = solved[next(iter(self._pasts.values()))]
            solved |= {symbol: past + new for symbol in self._totals if isinstance(symbol, str)}
        # A formula may use other names than the inputs' own for the same sizes.
        formulas = {s: _by_formula(s, solved, other) for s in sizes if s not in lengths}
        return solved | {
            symbol: size
            for symbol, size in formulas.items()
            if size is not None and not (self.has_past and symbol in self._totals)
        }
