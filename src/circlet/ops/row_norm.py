"""Layer and RMS normalization as one primitive. Only a host runs it."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from circlet.ir import Array, Node, Shape, Tensor
from circlet.kernels import KernelCall, Operands
from circlet.ops.builder import Builder
from circlet.ops.registry import Context, Epilogue, Fusion, Primitive, primitive
from circlet.ops.rows import Rows, RowsRead, rows_of_first

SHARE_ROWS = 16
"""So many rows add up their part of the gain's and the bias's gradient in one unit."""
FLOPS_PER_VALUE = 8


def _standardized(node: Node, given: Mapping[str, Array]) -> tuple[Array, Array]:
    """And by what each row was multiplied."""
    x = given["x"]
    x = x - x.mean(-1, keepdims=True) if node.attrs["centres"] else x
    inverse = 1 / np.sqrt(np.square(x).mean(-1, keepdims=True) + given["epsilon"])
    return x * inverse, inverse


def _rows(node: Node) -> int:
    return math.prod(node.operands[0].shape[:-1])


def _call(node: Node, operands: Operands, unit_rows: int) -> KernelCall:
    x, rows = node.operands[0], _rows(node)
    params = {
        "rows": rows,
        "width": x.shape[-1],
        "unit_rows": unit_rows,
        "centres": node.attrs["centres"],
    }
    flops = FLOPS_PER_VALUE * x.size * (2 if "dy" in operands else 1)
    return KernelCall(node.op, "circlet_norm", params, operands, math.ceil(rows / unit_rows), flops)


@primitive("normalize")
class Normalize(Primitive):
    """(x, epsilon), and then the `terms` that it names: a "gain" and a "bias" for each column.

    Each row is divided by the root of epsilon plus its mean square. If it `centres`, it first
    loses its mean.
    """

    in_place = True
    is_cheap = True

    def _inputs(self, node: Node) -> tuple[str, ...]:
        return ("x", "epsilon", *node.attrs["terms"])

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        given = dict(zip(self._inputs(node), arrays, strict=True))
        normal, _ = _standardized(node, given)
        return np.asarray(normal * given.get("gain", 1) + given.get("bias", 0))

    def gradients(
        self, g: Builder, node: Node, indices: Sequence[int], dy: Tensor
    ) -> Iterator[tuple[int, Tensor]]:
        names = self._inputs(node)
        assert 1 not in indices, "an epsilon that learns is left spelled out"
        terms = sorted(index for index in indices if index)
        read = {n: x for n, x in zip(names, node.operands, strict=True) if n != "bias"}
        attrs = {
            "centres": node.attrs["centres"],
            "has_gain": "gain" in read,
            "shares": tuple(names[index] for index in terms),
        }
        dx, *shares = g.emit_all("normalize_gradient", [dy, *read.values()], attrs)
        for index, share in zip(terms, shares, strict=True):
            yield index, g.unbroadcast(share, node.operands[index].shape)
        if 0 in indices:
            yield 0, dx

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return not any(varies[1:]) and _rows(node) % samples == 0

    def rows_read(self, node: Node, axis: int) -> RowsRead | None:
        return rows_of_first(node, Rows(axis)) if axis < -1 else None

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        return [_call(node, epilogue.plain_operands(node, *self._inputs(node)), unit_rows=1)]


@primitive("normalize_gradient")
class NormalizeGradient(Primitive):
    """(dy, x, epsilon), and the gain if it `has_gain`, to the gradient of x. For each of the terms
    named in `shares` it also gives rows that add up to its gradient."""

    in_place = True

    def _inputs(self, node: Node) -> tuple[str, ...]:
        return ("dy", "x", "epsilon", *(["gain"] if node.attrs["has_gain"] else []))

    def further_shapes(self, node: Node) -> Sequence[Shape]:
        shape = (math.ceil(_rows(node) / SHARE_ROWS), node.operands[0].shape[-1])
        return [shape for _ in node.attrs["shares"]]

    def evaluate_all(self, node: Node, *arrays: Array) -> Sequence[Array]:
        given = dict(zip(self._inputs(node), arrays, strict=True))
        (normal, inverse), dy = _standardized(node, given), given["dy"]
        pull = dy * given.get("gain", 1)
        dx = pull - normal * (pull * normal).mean(-1, keepdims=True)
        dx = dx - pull.mean(-1, keepdims=True) if node.attrs["centres"] else dx
        terms, starts = {"gain": dy * normal, "bias": dy}, np.arange(0, _rows(node), SHARE_ROWS)
        rows = (terms[name].reshape(-1, dy.shape[-1]) for name in node.attrs["shares"])
        return [dx * inverse, *(np.add.reduceat(each, starts) for each in rows)]

    def fusions(self, node: Node) -> frozenset[Fusion]:
        return frozenset({"addend"})

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        operands: dict[str, Tensor | None] = {"out": epilogue.output, "addend": epilogue.addend}
        operands.update(zip(self._inputs(node), node.operands, strict=True))
        shares = (f"{name}_shares" for name in node.attrs["shares"])
        operands.update(zip(shares, node.outputs[1:], strict=True))
        return [_call(node, operands, SHARE_ROWS if node.attrs["shares"] else 1)]
