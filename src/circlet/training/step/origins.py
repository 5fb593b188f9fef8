"""What a checkpoint needs to know of where the tensors in training come from."""

from collections.abc import Iterator

from circlet.formats.checkpoints import Origin
from circlet.ir import Quantization, Tensor
from circlet.passes.variables import LowRank, SomeChannels
from circlet.quant.codes import grid_in_file_layout
from circlet.training.select.selection import Trained


def _grid(trained: Trained, variable: Tensor) -> Quantization | None:
    return grid_in_file_layout(variable) if variable in trained.code_limits else None


def origins(trained: Trained) -> Iterator[Origin]:
    for weight, variable in trained.variables.weights.items():
        if isinstance(variable, LowRank):
            a, b = (f"{part.name}:{variable.rank}" for part in variable.parts)
            yield from (Origin(weight, a), Origin(weight, b, axis=0))
        elif isinstance(variable, SomeChannels):
            grid = _grid(trained, variable.variables[0])
            yield Origin(weight, weight.name, variable.axis, variable.channels.start, grid)
        else:
            assert isinstance(variable, Tensor)
            yield Origin(weight, weight.name, grid=_grid(trained, variable))


def range_rows(trained: Trained) -> dict[str, bool]:
    """By the tensor that each row is the range of, whether the step reads it from the state."""
    simulation = trained.variables.simulation
    owners = sorted(simulation.owners, key=simulation.rows.__getitem__)
    read = simulation.rows.values() if simulation.reads_all_rows else simulation.widening
    return {name: simulation.rows[name] in read for name in owners}
