"""What the compiler is asked to build."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from circlet.ir import WORD_BYTES, Graph, Tensor


class StateLayout:
    """Where each trainable weight lies in one flat vector. Moments and gradients follow suit."""

    def __init__(self, weights: Iterable[Tensor] = (), ranges: Tensor | None = None) -> None:
        self.weights = tuple(weights)
        self.ranges = ranges
        """Those of a quantized model. They come last, and are not the optimizer's to update."""
        self.offsets: dict[Tensor, int] = {}
        self.count = 0
        # Sizes with more factors of two go first, which aligns most tensors with no gaps.
        for weight in sorted(self.weights, key=lambda t: -min(t.size & -t.size, 16)):
            self.offsets[weight] = self.count
            self.count += weight.size
        self.learned = self.count
        """How much of the vector the optimizer updates."""
        if ranges:
            self.weights += (ranges,)
            self.offsets[ranges] = self.count
            self.count += ranges.size


@dataclass(frozen=True)
class UpdateRule:
    op: str
    attrs: Mapping[str, Any]
    moments: tuple[str, ...]
    """The names of the vectors that follow the weights in the state."""
    is_fused: bool = False
    """Each weight is updated as soon as its gradient is known, so a step is one micro-batch."""


@dataclass(frozen=True, eq=False)
class Task:
    graph: Graph
    """Primitives for one group of samples: as many as the file's own batch size.
    Its inputs are the data; its outputs are handed to the caller."""
    group_size: int = 1
    state: StateLayout = field(default_factory=StateLayout)
    """The weights that the graph reads from the state."""
    has_loss: bool = False
    """The graph's last output is the loss of each sample, and is summed instead of handed over."""
    differentiates: bool = False
    """Accumulate the gradients of the state's weights."""
    input_gradients: tuple[int, ...] = ()
    """The inputs whose gradients become further outputs."""
    update: UpdateRule | None = None
    index_limits: Mapping[int, int] = field(default_factory=dict)
    """For each input of indices, the number of values that they may take."""
    reserved_bytes: int = 0
    """At the start of the workspace, where another task's gradients wait."""

    @property
    def fuses_update(self) -> bool:
        return self.update is not None and self.update.is_fused

    @property
    def gradient_bytes(self) -> int:
        """What each worker keeps until the update. A fused one takes each gradient as it comes."""
        return 0 if self.fuses_update else WORD_BYTES * self.state.count

    @property
    def state_slots(self) -> int:
        return 1 + len(self.update.moments if self.update else ())
