"""What the compiler is asked to build."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from circlet.ir import WORD_BYTES, Graph, Tensor


@dataclass(frozen=True)
class UpdateRule:
    op: str
    attrs: Mapping[str, Any]
    moments: tuple[str, ...] = ()
    """The names of the vectors that follow the first one in the state."""
    is_fused: bool = False
    """Each weight is updated as soon as its gradient is known, so a step is one micro-batch."""
    by_tensor: Mapping[Tensor, Mapping[str, Any]] | None = None
    """More attributes, for a rule that updates one tensor at a time."""


class Slot(NamedTuple):
    """A stretch of the state's vectors that one rule updates."""

    name: str
    tensors: tuple[Tensor, ...]
    start: int
    size: int
    rule: UpdateRule | None = None
    """None stands for the task's optimizer, whose moments belong to this slot too."""


class StateLayout:
    """Where each slot's tensors lie in one flat vector. Moments and gradients follow suit."""

    def __init__(
        self,
        weights: Iterable[Tensor] = (),
        ranges: Tensor | None = None,
        widening: Mapping[str, Any] | None = None,
    ) -> None:
        self.offsets: dict[Tensor, int] = {}
        self.count = 0
        self.weights = self._add_slot("weights", tuple(weights))
        rule = UpdateRule("widen_ranges", widening or {})
        self.ranges = self._add_slot("ranges", (ranges,) if ranges else (), rule)
        """Of a quantized model's activations."""
        self.slots = [slot for slot in (self.weights, self.ranges) if slot.tensors]
        self.tensors = tuple(tensor for slot in self.slots for tensor in slot.tensors)

    def _add_slot(
        self, name: str, tensors: tuple[Tensor, ...], rule: UpdateRule | None = None
    ) -> Slot:
        start = self.count
        # Sizes with more factors of two go first, which aligns most tensors with no gaps.
        for tensor in sorted(tensors, key=lambda t: -min(t.size & -t.size, 16)):
            self.offsets[tensor] = self.count
            self.count += tensor.size
        return Slot(name, tensors, start, self.count - start, rule)


@dataclass(frozen=True, eq=False)
class Task:
    graph: Graph
    """Primitives for one file batch: as many samples as the model's file has in a batch.
    Its inputs are the data; its outputs are handed to the caller."""
    file_batch_size: int = 1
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
    def updates(self) -> list[tuple[Slot, UpdateRule]]:
        """Each slot with its rule, if the task updates at all."""
        found: list[tuple[Slot, UpdateRule]] = []
        for slot in self.state.slots if self.update else ():
            rule = slot.rule or self.update
            assert rule
            if rule.by_tensor is None:
                found.append((slot, rule))
                continue
            for tensor, attrs in rule.by_tensor.items():
                part = Slot(tensor.name, (tensor,), self.state.offsets[tensor], tensor.size)
                found.append((part, replace(rule, attrs={**rule.attrs, **attrs})))
        return found

    @property
    def state_vectors(self) -> int:
        return 1 + len(self.update.moments if self.update else ())
