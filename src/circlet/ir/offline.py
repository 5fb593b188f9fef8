"""Whether a model's weights are at hand, or offline."""

from collections.abc import Sequence
from dataclasses import replace

from circlet.errors import ModelError
from circlet.ir.graph import Graph
from circlet.ir.model import Model
from circlet.ir.origin import Origin, is_stored
from circlet.ir.storage import HOW_TO_BIND
from circlet.ir.tensor import Tensor

NAMES_SHOWN = 3


def missing_weights(graph: Graph) -> list[Tensor]:
    return [tensor for tensor in graph.tensors if tensor.is_offline]


def first_few(names: Sequence[str]) -> str:
    listed = ", ".join(map(repr, names[:NAMES_SHOWN]))
    return listed if len(names) <= NAMES_SHOWN else f"{listed} and {len(names) - NAMES_SHOWN} more"


def require_weights(model: Model) -> None:
    if missing := [tensor.name for tensor in missing_weights(model.graph)]:
        raise ModelError(
            f"{model.label} has no data for its offline weights {first_few(missing)}; {HOW_TO_BIND}"
        )


def taken_offline(tensor: Tensor) -> Tensor:
    origin = Origin(None, stored=True) if is_stored(tensor) else tensor.origin
    return replace(tensor, data=None, master=None, is_offline=True, origin=origin)


def learned_scalars(model: Model) -> frozenset[Tensor]:
    """Parameters and statistics of one element. Unlike other scalars, they can go offline."""
    statistics = [t for t in model.graph.tensors if t.role == "fixed" and is_stored(t)]
    return frozenset(t for t in (*model.parameters.values(), *statistics) if t.size == 1)
