"""Rearrangements on any `Tracer`."""

import numpy as np

from circlet.ir import INT32, Array, Tensor
from circlet.ops.registry import require
from circlet.ops.tracing import Tracer


def rows_at(t: Tracer, x: Tensor, rows: Array) -> Tensor:
    """x[rows]. A run of neighbours, in either direction, needs no table."""
    require(((rows >= 0) & (rows < x.shape[0])).all(), "an index is out of range")
    flat = rows.ravel()
    strides = set(np.diff(flat).tolist()) or {1}
    if strides not in ({1}, {-1}) or not flat.size:
        return t.op("GATHER", x, t.constant(rows, INT32), axis=0)
    if flat.size < x.shape[0]:
        begin, size = [flat.min(), *[0] * (x.rank - 1)], [flat.size, *[-1] * (x.rank - 1)]
        x = t.op("SLICE", x, t.constant(begin, INT32), t.constant(size, INT32))
    if strides == {-1}:
        x = t.op("REVERSE_V2", x, t.constant([0], INT32))
    return t.reshape(x, (*rows.shape, *x.shape[1:]))


def varying(t: Tracer) -> set[Tensor]:
    """The tensors traced so far that do not follow from constants and weights alone."""
    fixed: set[Tensor] = set()
    others: set[Tensor] = set()
    for node in t.nodes:
        sources = [x for x in node.operands if not x.is_constant and x not in fixed]
        others.update(sources)
        (others if sources else fixed).update(node.outputs)
    return others
