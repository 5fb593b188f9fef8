"""Where a constant of an imported graph came from."""

from dataclasses import dataclass

from circlet.ir.tensor import Array, Tensor


@dataclass(frozen=True, eq=False)
class Origin:
    """Marks a constant of an imported graph, and outlives training."""

    values: Array | None
    """As they were imported; None if the tensor has been offline."""
    stored: bool
    """Whether the file holds the tensor under its name. If not, the importer made it."""


def is_stored(tensor: Tensor) -> bool:
    return isinstance(tensor.origin, Origin) and tensor.origin.stored


def is_made_by_importer(tensor: Tensor) -> bool:
    return isinstance(tensor.origin, Origin) and not tensor.origin.stored
