"""What a streaming model carries from one call to the next."""

from typing import NamedTuple

import numpy as np

from circlet.ir.dtypes import Array
from circlet.ir.graph import NEXT_STATE, Graph, Node
from circlet.ir.loop import like
from circlet.ir.tensor import Tensor

GIVES_STATE = "gives_state"
"""The attribute that lists the inputs whose last values a recurrent operator gives as well."""


class Carried(NamedTuple):
    """One part of a model's state."""

    before: Tensor
    """What a call reads."""
    after: Tensor
    """What the next call will read in its place."""
    first: Array | None = None
    """What the first call reads, in the type of `before`. None stands for real zeros."""

    def first_values(self, shape: tuple[int, ...]) -> Array:
        if self.first is not None:
            return self.first.reshape(shape)
        scales = self.before.quantization
        zero = np.array(scales.zero_point[0] if scales else 0, self.before.dtype)
        return np.broadcast_to(zero, shape)

    def at_first(self) -> Tensor:
        """The constant that stands for `before` in the first call."""
        before = self.before
        values = self.first_values(before.shape)
        return Tensor(before.name, before.shape, before.dtype, values, None, before.quantization)


def is_variable(graph: Graph, tensor: Tensor) -> bool:
    """As opposed to the state of one recurrent operator."""
    return any(node.op == NEXT_STATE for node in graph.consumers.get(tensor, ()))


def state_in_variables(graph: Graph) -> list[Carried]:
    """A NEXT_STATE's result is its second input again, and stands for that among the outputs."""
    return [
        Carried(
            node.operands[0],
            node.output if node.output in graph.outputs else node.operands[1],
            node.attrs["first"],
        )
        for node in graph.nodes
        if node.op == NEXT_STATE
    ]


def next_state(before: Tensor, after: Tensor) -> Node:
    """For state that starts at zero."""
    result = like(after, name=f"{before.name}/next")
    return Node(NEXT_STATE, (before, after), (result,), {"first": None})
