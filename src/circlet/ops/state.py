"""The node that ties a variable to the value which the next call will find in it."""

from circlet.ir import Tensor
from circlet.ir.graph import NEXT_STATE
from circlet.ops.builder import Builder
from circlet.ops.registry import composite, require


@composite(NEXT_STATE)
def next_state(g: Builder, before: Tensor, after: Tensor) -> Tensor:
    """What a file's READ_VARIABLE and ASSIGN_VARIABLE become where they hold state."""
    require(before.shape == after.shape, f"it turns a state of {before.shape} into {after.shape}")
    return after
