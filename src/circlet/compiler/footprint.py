"""What a Program's workspace holds, where and when."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from circlet.compiler.placement import Buffer, live_bytes

Kind = Literal["gradients", "activations", "scratch"]


class Block(NamedTuple):
    kind: Kind
    layer: str
    buffer: Buffer


@dataclass(frozen=True)
class Footprint:
    gradient_bytes: int
    """The accumulated gradients, with which the workspace starts."""
    first_lane: int
    """Before it lie the weights prepared for the step, which count as scratch."""
    lanes: int
    lane_stride: int
    blocks: Sequence[Block]
    """Of one lane."""

    def fullest(self) -> list[Block]:
        """The blocks in use when most bytes are."""
        peak = int(live_bytes([block.buffer for block in self.blocks]).argmax()) - 1
        return [block for block in self.blocks if block.buffer.first <= peak <= block.buffer.last]

    def at_peak(self) -> dict[Kind, int]:
        """No placement of these buffers could take fewer bytes."""
        sums: dict[Kind, int] = {
            "gradients": self.gradient_bytes,
            "activations": 0,
            "scratch": self.first_lane - self.gradient_bytes,
        }
        for kind, _, buffer in self.fullest():
            sums[kind] += self.lanes * buffer.size
        return sums
