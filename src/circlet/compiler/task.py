"""What the compiler is asked to build."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from circlet.ir import WORD_BYTES, Graph, Tensor, is_byte, run_time_bytes

FLOATS_ALIGNMENT = 4
"""In words, after the codes."""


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
    """Among the gradients."""
    size: int
    rule: UpdateRule | None = None
    """None stands for the task's optimizer, whose moments belong to this slot too."""


class StateLayout:
    """Where each slot's tensors lie in one flat vector. Moments and gradients follow suit.

    Only codes differ: they take a byte each in the state, and a float among the gradients. A state
    with codes has no moments."""

    def __init__(
        self,
        weights: Iterable[Tensor] = (),
        ranges: Tensor | None = None,
        widening: Mapping[str, Any] | None = None,
        code_attrs: Mapping[Tensor, Mapping[str, Any]] | None = None,
    ) -> None:
        self.offsets: dict[Tensor, int] = {}
        """Of each tensor's gradient, in floats."""
        self.places: dict[Tensor, int] = {}
        """Of its values in the state, in words."""
        self.count = self.words = 0
        self.learned = tuple(weights)
        """All that the optimizer updates. Their gradients are the first `learned_count`."""
        self.code_attrs = code_attrs or {}
        stepping = UpdateRule("sgd_codes", {}, by_tensor=self.code_attrs)
        self.codes = self._add_slot("codes", tuple(filter(is_byte, self.learned)), stepping)
        """The weights that train as int8."""
        self.words += -self.words % FLOATS_ALIGNMENT
        self.weights = self._add_slot("weights", tuple(t for t in self.learned if not is_byte(t)))
        self.learned_count = self.count
        rule = UpdateRule("widen_ranges", widening or {})
        self.ranges = self._add_slot("ranges", (ranges,) if ranges else (), rule)
        """Of a quantized model's activations."""
        self.slots = [slot for slot in (self.codes, self.weights, self.ranges) if slot.tensors]
        self.tensors = (*self.learned, *self.ranges.tensors)

    @property
    def vector_bytes(self) -> int:
        """Of the values, or of one moment."""
        return WORD_BYTES * self.words

    def _add_slot(
        self, name: str, tensors: tuple[Tensor, ...], rule: UpdateRule | None = None
    ) -> Slot:
        start = self.count
        # Sizes with more factors of two go first, which aligns most tensors with no gaps.
        for tensor in sorted(tensors, key=lambda t: -min(t.size & -t.size, 16)):
            self.offsets[tensor], self.places[tensor] = self.count, self.words
            self.count += tensor.size
            self.words += run_time_bytes(tensor) // WORD_BYTES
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
    prepared_room: float = 0
    """The bytes in which what it makes of the weights alone outlasts a call, under any policy."""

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
            assert rule and self.update
            if slot is self.state.codes:
                rule = replace(rule, attrs={"weight_decay": self.update.attrs["weight_decay"]})
            if rule.by_tensor is None:
                found.append((slot, rule))
                continue
            for tensor, attrs in rule.by_tensor.items():
                if slot is self.state.codes:
                    attrs = {**attrs, "first": self.state.offsets[tensor]}
                part = Slot(tensor.name, (tensor,), self.state.offsets[tensor], tensor.size)
                found.append((part, replace(rule, attrs={**rule.attrs, **attrs})))
        return found

    @property
    def state_vectors(self) -> int:
        return 1 + len(self.update.moments if self.update else ())
