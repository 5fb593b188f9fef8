"""Stopping a run whose data breaks an assumption that the graph was built on."""

from collections.abc import Sequence
from dataclasses import replace

from circlet.ir import INT32, Node, Tensor
from circlet.kernels import KernelCall
from circlet.ops.builder import Builder
from circlet.ops.indexing import Gather
from circlet.ops.registry import Context, Epilogue, composite, primitive, require


@primitive("checked")
class Checked(Gather):
    """A look-up in a table of one row. Any index but 0 is a fault, which `problem` explains."""

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor:
        return g.unbroadcast(dy, node.operands[0].shape)

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return not varies[1]

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        calls = super().lower(node, epilogue, context)
        return [replace(call, problem=node.attrs["problem"]) for call in calls]


@composite("CHECK", is_elementwise=True)
def check(g: Builder, x: Tensor, condition: Tensor, *, problem: str = "") -> Tensor:
    """Passes its input on, but stops the run if an If takes a side that does not fit."""
    require(condition.size == 1, f"its condition has the shape {condition.shape}")
    index = g.reshape(g.cast(g.emit("LOGICAL_NOT", condition), INT32), (1, 1))
    row = g.emit("checked", g.reshape(x, (1, 1, 1, x.size)), index, problem=problem)
    return g.reshape(row, x.shape)
