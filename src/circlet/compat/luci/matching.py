"""What the rules have in common."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from circlet.ir import FLOAT32, Array, Node, Tensor
from circlet.ops.activation import activation_of
from circlet.passes.editor import Editor, Rule


def when(condition: Callable[[Editor, Node], object], rule: Rule) -> Rule:
    def restricted(e: Editor, node: Node) -> Tensor | Sequence[Tensor] | None:
        return rule(e, node) if condition(e, node) else None

    return restricted


def after(op: str, rule: Rule) -> Rule:
    """The rule, for nodes that read the result of an `op`."""
    return when(lambda e, node: any(e.producer(tensor, op) for tensor in node.operands), rule)


def is_float(node: Node, operands: int) -> bool:
    """Whether it computes one float32 tensor from that many."""
    tensors = (*node.operands, *node.outputs)
    has_form = len(node.operands) == operands and len(node.outputs) == 1
    return has_form and all(tensor.dtype == FLOAT32 for tensor in tensors)


def plain_producer(e: Editor, tensor: Tensor | None, op: str) -> Node | None:
    """Its producer, if that is an `op` with no activation and no other reader."""
    node = e.private_producer(tensor, op)
    return node if node and activation_of(node) == "NONE" else None


def finite_values(e: Editor, tensor: Tensor | None) -> Array | None:
    """A float constant in float64. An infinity is a mask, and must stay where it is."""
    values = e.value(tensor)
    if values is None or values.dtype != FLOAT32 or not np.isfinite(values).all():
        return None
    return values.astype(np.float64)


def with_constant(e: Editor, node: Node | None) -> Iterator[tuple[Tensor, Array]]:
    """The ways to read a commutative node as data and a constant that does not enlarge it."""
    if node and is_float(node, 2):
        for x, other in (node.operands, node.operands[::-1]):
            values = finite_values(e, other)
            keeps_shape = x.shape == node.output.shape
            if values is not None and keeps_shape and (values.size == 1 or e.sizes.are_known(x)):
                yield x, values


def fits_float32(values: Array) -> bool:
    return bool((np.abs(values) <= np.finfo(FLOAT32).max).all())


def weight(e: Editor, values: ArrayLike, name: str) -> Tensor:
    tensor = e.constant(values, FLOAT32)
    tensor.name = name
    return tensor
