"""The choices that turn one task into different Programs."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from circlet.kernels import Target
from circlet.ops import MemoryPolicy


class Batching(NamedTuple):
    file_batches: int
    """In one micro-batch."""
    workers: int
    """With one worker, threads share each kernel. With more, each runs micro-batches of its own."""
    rounds: int
    """Micro-batches per worker in a full batch."""


@dataclass(frozen=True)
class CompileOptions:
    """With its task, they decide a Program entirely. The defaults spare no memory."""

    target: Target
    batching: Batching
    policy: MemoryPolicy = field(default_factory=MemoryPolicy)
    limit: int | None = None
    """The bytes that a worker may hold at once, which recomputation keeps it to."""
    is_bounded: bool = False
    """No step has more samples than the batching was chosen for."""

    @property
    def gradient_copies(self) -> int:
        return 1 if self.policy.shares_gradients else self.batching.workers

    @property
    def worker_target(self) -> Target:
        """With the threads that share each of a worker's kernels."""
        is_shared = self.batching.workers == 1 and self.policy.shares_kernels
        return self.target if is_shared else replace(self.target, threads=1)
