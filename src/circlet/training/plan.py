"""What a step needs, known before it runs."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from circlet.compiler import Program, Task
from circlet.compiler.footprint import Footprint
from circlet.files import PathLike
from circlet.runtime.planner import Planner


@dataclass(frozen=True)
class LayerCost:
    name: str
    flops: int
    """In one step, forward and backward."""
    bytes: int
    """What it holds in the workspace when that is fullest."""


@dataclass(frozen=True)
class Plan:
    """The first five sizes add up to `arena_bytes`."""

    weight_bytes: int
    """Of the weights in training."""
    optimizer_bytes: int
    gradient_bytes: int
    activation_bytes: int
    """With their gradients, the current samples, and any gaps between buffers."""
    scratch_bytes: int
    """The kernels' own, and copies of weights that last a step at most."""
    constant_bytes: int
    """Frozen weights, used as they lie."""
    prepared_bytes: int
    """Packed, widened or folded copies of frozen weights."""
    ram_bytes: int
    """What a budget bounds: the arena, and on a host the prepared copies."""
    lower_bound_bytes: int
    """The most of the arena that is in use at once."""
    micro_batch: int
    lanes: int
    """How many micro-batches run side by side."""
    flops: int
    """Of one step."""
    repeated_flops: int
    """The part of them that computes results again, to save memory."""
    layers: tuple[LayerCost, ...] = field(repr=False, compare=False)
    """Those with the most work first."""
    _footprint: Footprint = field(repr=False, compare=False)
    _find_smallest: Callable[[], int] = field(repr=False, compare=False)

    @property
    def state_bytes(self) -> int:
        return self.weight_bytes + self.optimizer_bytes

    @property
    def workspace_bytes(self) -> int:
        return self.gradient_bytes + self.activation_bytes + self.scratch_bytes

    @property
    def arena_bytes(self) -> int:
        return self.state_bytes + self.workspace_bytes

    @property
    def smallest_bytes(self) -> int:
        """The smallest budget that works for these settings. Finding it takes a search."""
        return self._find_smallest()

    def as_dict(self) -> dict[str, Any]:
        totals = ["arena_bytes", "state_bytes", "workspace_bytes", "smallest_bytes"]
        names = totals + [entry.name for entry in fields(self) if entry.repr]
        return {name: getattr(self, name) for name in names} | {
            "layers": [asdict(layer) for layer in self.layers]
        }

    def plot(self, path: PathLike) -> None:
        """Draw the arena over the time of one micro-batch, as a .png, .svg or .pdf file."""
        from circlet.training.plan_picture import save_picture

        save_picture(path, self.weight_bytes, self.optimizer_bytes, self._footprint)


def _layer_costs(program: Program, micro_batches: int) -> tuple[LayerCost, ...]:
    flops: Counter[str] = Counter()
    for call in (*program.prepare, *program.gather, *program.update):
        flops[call.layer] += call.kernel.flops
    for call in program.body:
        flops[call.layer] += micro_batches * call.kernel.flops
    held: Counter[str] = Counter()
    for block in program.footprint.fullest():
        held[block.layer] += program.lanes * block.buffer.size
    return tuple(LayerCost(name, count, held[name]) for name, count in flops.most_common())


def plan_of(planner: Planner, task: Task, others: Sequence[Task]) -> Plan:
    """A budget has to fit the `others` too."""
    program = planner.program(task, planner.batch_size)
    micro_batches = math.ceil(planner.batch_size / program.micro_batch)
    layers, live = _layer_costs(program, micro_batches), program.footprint.at_peak()
    return Plan(
        weight_bytes=4 * task.state.count,
        optimizer_bytes=planner.state_bytes - 4 * task.state.count,
        gradient_bytes=live["gradients"],
        activation_bytes=program.workspace_bytes - live["gradients"] - live["scratch"],
        scratch_bytes=live["scratch"],
        constant_bytes=program.constant_bytes,
        prepared_bytes=program.prepared_bytes,
        ram_bytes=planner.state_bytes + program.ram_bytes,
        lower_bound_bytes=planner.state_bytes + sum(live.values()),
        micro_batch=program.micro_batch,
        lanes=program.lanes,
        flops=sum(layer.flops for layer in layers),
        repeated_flops=micro_batches * program.repeated_flops,
        layers=layers,
        _footprint=program.footprint,
        _find_smallest=functools.partial(planner.smallest_bytes, [task, *others]),
    )
