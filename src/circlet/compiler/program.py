"""A compiled step, as plain data."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from circlet.compiler.constants import recipes_of
from circlet.compiler.graph.phases import lies_in_file
from circlet.compiler.memory.placement import Footprint
from circlet.compiler.options import CompileOptions
from circlet.ir import Graph, Tensor, run_time_bytes
from circlet.kernels import KernelCall, Target
from circlet.ops.registry import Roots

Region = Literal["state", "workspace", "constant"]
PortKind = Literal["floats", "indices", "bytes", "weights", "output", "losses"]


class Address(NamedTuple):
    region: Region
    offset: int
    """In bytes."""
    worker_stride: int = 0
    """Bytes from one worker's copy to the next; 0 where the workers share one."""
    constant: int = 0
    """Which of the Program's constants, in that region."""
    strides: tuple[int, ...] = ()
    """Bytes from one step to the next, in the loops around the call. The outermost is first."""

    def moved(self, distance: int) -> "Address":
        return self._replace(offset=self.offset + distance) if distance else self


@dataclass(frozen=True, slots=True)
class Call:
    kernel: KernelCall
    operands: tuple[Address | None, ...]
    scratch: Address | None
    scratch_stride: int
    tasks: int
    """How many pieces the threads share."""
    layer: str
    bytes_touched: int
    shares: Sequence[tuple[int, int]] = ()
    """Each task's units, where they are not equal shares in order."""
    repeats: int = 1
    """How often the loops around it run it."""

    @property
    def flops(self) -> int:
        return self.repeats * self.kernel.flops


@dataclass(frozen=True, kw_only=True)
class LoopCall(Call):
    """Runs the calls that follow it, `length` in all, once for each of its kernel's units."""

    length: int
    depth: int
    """How many loops are around it."""

    def strides(self, following: Sequence[Call]) -> list[list[int]]:
        """For each operand of each call of its body."""

        def stride(address: Address | None) -> int:
            return address.strides[self.depth] if address and address.strides[self.depth :] else 0

        return [list(map(stride, call.operands)) for call in following[: self.length]]


@dataclass(frozen=True)
class Port:
    """A buffer that is filled before each micro-batch, or read after it."""

    kind: PortKind
    address: Address
    sample_bytes: int
    bounds: tuple[int, int] = (0, 0)
    """The lowest and highest value, for indices and bytes."""
    scale: float = 0.0
    zero_point: int = 0
    """With the scale, how floats become bytes. An output of bytes has a scale too."""
    rounds_as_onnx: bool = False


class Effect(NamedTuple):
    """What the calls for one node read, and where they leave its results."""

    calls: range
    """Counted through `body`, and on through `update` where that is fused."""
    reads: tuple[Tensor, ...]
    writes: Mapping[Tensor, Address]


@dataclass(frozen=True, eq=False)
class Program:
    """A batch runs `prepare`, then `body` for each micro-batch, then `gather` and `update`.

    Where the update is fused, `update` holds the backward pass from the first write on.
    """

    options: CompileOptions
    micro_batch: int
    prepare: Sequence[Call]
    body: Sequence[Call]
    ports: list[Port]
    constants: Graph
    """Its outputs are the constants. They are evaluated when the Program is bound."""
    workspace_bytes: int
    footprint: Footprint
    cycles: float
    """The estimated time of a step."""
    repeated_flops: int
    """What each micro-batch spends on computing results again."""
    calls_until_loss: int = 0
    """How many of `body` give the loss. They write nothing that outlasts the micro-batch."""
    gather: Sequence[Call] = ()
    update: Sequence[Call] = ()
    accumulate: Address | None = None
    fault: Address | None = None
    gradients: Address | None = None
    gradient_squares: Address | None = None
    scalars: Address | None = None
    """The learning rate and the step count, which the update reads."""
    effects: Sequence[Effect] = ()
    """For a board, which may run a part alone. The first and the last have no calls: they stand
    for filling the ports, and for reading them."""
    roots: Roots = field(default_factory=dict)
    """For a board, the result that each view looks at."""

    @property
    def target(self) -> Target:
        return self.options.target

    @property
    def workers(self) -> int:
        """How many micro-batches run side by side, each on a thread of its own."""
        return self.options.batching.workers

    @property
    def takes_turns(self) -> bool:
        """Whether several workers add to one set of gradients."""
        return self.accumulate is not None and self.options.gradient_copies < self.workers

    @cached_property
    def constant_bytes(self) -> int:
        """Frozen weights that are used as they lie."""
        return sum(t.nbytes for t in self.constants.outputs if lies_in_file(self.constants, t))

    @cached_property
    def prepared_bytes(self) -> int:
        """Packed, widened or folded copies of frozen weights."""
        copies = (t for t in self.constants.outputs if not lies_in_file(self.constants, t))
        return sum(map(run_time_bytes, copies))

    @cached_property
    def prepared_copies(self) -> dict[Hashable, int]:
        """The bytes of those, by how each is made."""
        graph, recipes = self.constants, recipes_of(self.constants)
        copies = (t for t in graph.outputs if not lies_in_file(graph, t))
        return {recipes.get(t, t): run_time_bytes(t) for t in copies}

    @property
    def ram_bytes(self) -> int:
        """All that it needs but the state."""
        return self.workspace_bytes + (0 if self.target.has_flash else self.prepared_bytes)
